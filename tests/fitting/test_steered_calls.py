"""An edit to what a callback reads, or can send the model or the data into, is other work."""

import argparse
import dataclasses
import enum
import functools
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_keras import X, Y, small
from helpers import config
from stops import calls_in

from dist_train.fitting import script
from dist_train.frontend.fit_arguments import FitArguments
from dist_train.frontend.fit_data import FitData
from dist_train.frontend.identity import runs
from dist_train.training import read_files

stock = keras.callbacks


def loader(value):
    class Loader(keras.utils.PyDataset):
        is_hard = False

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return X[index::2] * (value if self.is_hard else 1), Y[index::2]

    data = Loader()
    return small(), data, lambda *_: setattr(data, "is_hard", True)


def dormant_loss(value):
    phase = {"is_late": False}
    model = small(loss=lambda y, output: (value if phase["is_late"] else 1) * (y - output) ** 2)
    return model, X, lambda *_: phase.update(is_late=True)


def prediction(value):
    class Model(keras.Sequential):
        def predict_step(self, data):
            return value * self(data)

    model = small(kind=Model)
    return model, X, lambda *_: model.predict(X)


def optimizers_end(value):
    class Shrinking(keras.optimizers.SGD):
        def finalize_variable_values(self, variables):
            variables[0].assign(value * variables[0])

    return small(optimizer=Shrinking()), X, None


def computed_name(value):
    flags = argparse.Namespace(rate_1=value)
    return small(), X, lambda epoch, _: getattr(flags, f"rate_{epoch}")


def special_method(value):
    @dataclasses.dataclass
    class Rate:
        def __post_init__(self):
            self.rate = value

    return small(), X, lambda *_: Rate().rate


def method_of_an_enum(value):
    class Phase(enum.Enum):
        LATE = 1

        def rate(self):
            return value

    phase = Phase.LATE
    return small(), X, lambda *_: phase.rate()


def registered(value):
    rate = functools.singledispatch(lambda _: 0.1)
    rate.register(int, lambda _: value)
    return small(), X, lambda epoch, _: rate(epoch)


def masked(value):
    rates = np.ma.array([0.1, 0.2], mask=[value == 1, False])
    return small(), X, lambda *_: rates.mean()


CASES = [loader, dormant_loss, prediction, optimizers_end, computed_name, special_method]
CASES += [method_of_an_enum, registered, masked]


@pytest.mark.parametrize("case", CASES)
def test_an_edit_that_no_first_trace_or_batch_shows_is_a_change(case):
    def identity(value):
        keras.utils.set_random_seed(0)
        model, x, hook = case(value)
        callbacks = [stock.LambdaCallback(on_epoch_end=hook)] if hook else []
        given = FitArguments(x, Y if x is X else None, callbacks=callbacks)
        return runs.of_call(model, given, FitData(given, 0, 1, 1), {})

    first = identity(1)
    assert not identity(1).compare(first).changes
    assert "the callbacks" in identity(2).compare(first).changes


@pytest.mark.parametrize(
    "read",
    [
        np.loadtxt,
        lambda path: tf.io.gfile.GFile(path).read(),
        lambda path: os.path.exists(f"{path}2"),
        lambda path: os.environ.get("RATE_" + "one".upper()),
    ],
)
def test_what_a_callback_has_read_is_compared(read, tmp_path, monkeypatch):
    (path := tmp_path / ".settings/rate").parent.mkdir()
    path.write_text("1")
    with (record := read_files.ReadFiles({})).watching():
        read(str(path))
    assert not read_files.changed(record.to_json())
    path.write_text("22")
    path.with_name("rate2").touch()
    monkeypatch.setenv("RATE_ONE", "2")
    assert read_files.changed(record.to_json())


def test_a_copy_of_the_environment_does_not_count():
    with (record := read_files.ReadFiles({})).watching():
        assert dict(os.environ)
    assert not record.to_json()


def test_a_renamed_layer_trains_anew(tmp_path):
    for name in ("first", "other", "other"):
        with script.routed(config(1, workdir=tmp_path)):
            keras.utils.set_random_seed(0)
            small(keras.layers.Dense(2, name=name)).fit(X, Y, verbose=0)
    assert calls_in(tmp_path) == ["fit-001", "fit-002"]
