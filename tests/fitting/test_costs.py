"""What a call of `fit` does not pay for: a second trace, a copy of its arrays, or empty rows."""

import gc
import weakref

import keras
import numpy as np
import pytest
from helpers import assert_close, config, regression_data

import dist_train as dt
from dist_train.compat import cleanup
from dist_train.data import columns
from dist_train.engine.engine import Engine
from dist_train.frontend import kept_engine
from dist_train.frontend.identity.python import Digests

FACTOR = 1.0


@pytest.fixture
def engines(monkeypatch):
    """The shape of a micro-batch's input, for each engine that has been built."""
    built, build = [], Engine.__init__

    def note(engine, *arguments):
        build(engine, *arguments)
        built.append(engine.pipeline.specs()[0].shape)

    monkeypatch.setattr(Engine, "__init__", note)
    return built


def compiled(dropout=0.0):
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dense(4, "tanh"), keras.layers.Dropout(dropout), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((3,)), *stack])
    model.compile(
        keras.optimizers.Adam(0.05), lambda y, out: FACTOR * (y - out) ** 2, metrics=["mae"]
    )
    return model


def three_calls(fit, model, **options):
    """Between the calls, the script changes the data, a weight and the learning rate."""
    found = []
    for seed in range(3):
        data, held_out = regression_data(21 + seed, seed=seed), regression_data(6 + seed, seed=seed)
        history = fit(model, *data, 5, 2, verbose=0, validation_data=held_out, **options).history
        found += list(history.values())
        model.layers[0].kernel.assign(model.layers[0].kernel / 2)
        model.optimizer.learning_rate = 0.01 * (seed + 1)
    return [*found, *model.get_weights(), *(v.numpy() for v in model.optimizer.variables)]


@pytest.mark.core
def test_later_calls_share_the_first_trace_and_train_as_keras_does(engines):
    expected = three_calls(keras.Model.fit, compiled(), shuffle=False)
    with dt.scope(config(2, 2)):
        assert_close(three_calls(dt.fit, compiled(), shuffle=False), expected)
    assert len(engines) == 1


def test_a_later_short_call_collects_garbage_only_if_memory_has_grown(monkeypatch, short_run):
    x, y = regression_data()
    plain, collections, resident = compiled(), [], [0]
    monkeypatch.setattr(cleanup.hardware, "resident_memory", lambda: resident[0])
    monkeypatch.setattr(cleanup, "_resident", [0])
    monkeypatch.setattr(cleanup.runtime, "release_memory", lambda: collections.append(resident[0]))
    with dt.scope(config(2)):
        model = compiled()
    for resident[0] in (0, 2**20, 2**30):
        dt.fit(model, x, y, 4, verbose=0, shuffle=False)
    assert [size for size in collections if size] == [2**30]
    plain.fit(x, y, 4, 3, verbose=0, shuffle=False)
    assert_close(model.get_weights(), plain.get_weights())


@pytest.mark.slow
def test_a_shared_trace_shuffles_and_draws_as_a_new_one_would(engines, monkeypatch):
    found = []
    for _ in range(2):
        with dt.scope(config(2)):
            found.append(three_calls(dt.fit, compiled(dropout=0.5)))
        monkeypatch.setattr(kept_engine, "can_keep", lambda engine: False)
    assert len(engines) == 1 + 3
    assert_close(*found, tolerance=0)


@pytest.mark.slow
def test_a_changed_definition_is_traced_again_and_no_data_or_model_is_held(engines, monkeypatch):
    monkeypatch.setattr(columns, "_LARGEST_COPY", 0)
    x, y = regression_data()
    with dt.scope(config(2)):
        model = compiled()
    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "FACTOR", 2.0),
        lambda: setattr(model.layers[0], "trainable", False),
        lambda: setattr(model.optimizer, "clipnorm", 0.1),
    ]
    for change in changes:
        change()
        dt.fit(model, x, y, 5, verbose=0)
    assert len(engines) == len(changes)
    held = weakref.ref(x), weakref.ref(model)
    x = None
    gc.collect()
    assert held[0]() is None
    model = None
    gc.collect()
    assert held[1]() is None


def test_large_arrays_are_read_in_place_and_a_batch_has_no_more_rows_than_the_data(
    engines, monkeypatch
):
    monkeypatch.setattr(columns, "_LARGEST_COPY", 0)
    x, y = regression_data(96)
    x, plain = np.asfortranarray(x, ">f8"), compiled()
    plain.fit(np.float32(x), y, 100_000, 2, verbose=0, shuffle=False)
    with dt.scope(config(2)):
        model = compiled()
    dt.fit(model, x, y, 100_000, 2, verbose=0, shuffle=False)
    assert_close(model.get_weights(), plain.get_weights())
    assert engines == [(48, 3)]

    lying, copied = (columns.converted((y, y), None, in_place) for in_place in (True, False))
    assert lying[0].array is y
    assert Digests(False).of(lying) == Digests(False).of(copied)  # Stored runs know their data.
