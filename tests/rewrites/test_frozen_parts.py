"""`cache_frozen`, folded batch norm and factored LoRA, against plain Keras on one device."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from drawn_models import Applying
from edited_passes import LOSS, trained_like_keras
from helpers import assert_close, config
from keras import layers, ops

import dist_train as dt
from dist_train.compat import internals
from dist_train.inspection.graphs import sources
from dist_train.inspection.products import is_matrix_product
from dist_train.rewrites.frozen_cache.store import OutputStore, Use

pytestmark = pytest.mark.usefixtures("small_edits")
COUNT = 19


def images():
    random = np.random.default_rng(0)
    return random.standard_normal((COUNT, 6, 6, 2), "float32"), random.integers(0, 3, COUNT)


def frozen_norm():
    drawn = {f"{name}_initializer": "uniform" for name in ("beta", "moving_mean")}
    gains = keras.initializers.RandomUniform(0.5, 2.0)
    return layers.BatchNormalization(gamma_initializer=gains, trainable=False, **drawn)


def transfer(*between, tunes=False):
    return keras.Sequential(
        [
            keras.Input((6, 6, 2)),
            *(layers.Conv2D(8, 3, bias_initializer="uniform", trainable=False), frozen_norm()),
            *(layers.Activation("silu"), *between),
            layers.DepthwiseConv2D(1, depth_multiplier=2, use_bias=False, trainable=tunes),
            *(frozen_norm(), layers.Conv2D(2, 3, 2, "same", trainable=tunes)),
            *(layers.Flatten(), layers.Dense(3)),
        ]
    )


@pytest.fixture
def computed(monkeypatch):
    """The number of examples in each call that the frozen part has run on."""
    found, keep = [], OutputStore.keep

    def noting(store, use, weights, keys, outputs):
        found.append(len(keys))
        keep(store, use, weights, keys, outputs)

    monkeypatch.setattr(OutputStore, "keep", noting)
    return found


@pytest.mark.parametrize("tunes", [pytest.param(False, marks=pytest.mark.core), True])
def test_a_frozen_part_runs_once_for_each_example(tunes, computed):
    settings = config(2, 2, batch_size=12, epochs=2, recompute=tunes)
    runner = trained_like_keras(lambda: transfer(tunes=tunes), images(), settings)
    expected = {"cache_frozen", "folded_norms", *["small_map_gradients"] * tunes}
    assert expected <= set(runner.engine.rewrites_in_use())
    assert sum(computed) == 2 * COUNT  # In training, and in evaluation.


def test_a_frozen_weight_that_a_callback_changes_is_seen():
    def trained_by(fit):
        keras.utils.set_random_seed(0)
        model = transfer()
        model.compile(keras.optimizers.SGD(0.03), LOSS)
        mean = model.layers[1].moving_mean
        swap = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: mean.assign(mean[::-1]))
        fit(model, *images(), batch_size=12, epochs=3, shuffle=False, verbose=0, callbacks=[swap])
        return model.get_weights()

    expected = trained_by(keras.Model.fit)
    with dt.scope(config(2)):
        assert_close(trained_by(dt.fit), expected)


@pytest.mark.parametrize(
    "mixing",
    [
        lambda x: x - ops.mean(x, 0, keepdims=True),
        pytest.param(lambda x: x / ops.cast(tf.shape(x)[0], "float32"), marks=pytest.mark.slow),
        pytest.param(lambda x: x + ops.cumsum(ops.ones_like(x), 0), marks=pytest.mark.slow),
    ],
)
def test_what_depends_on_the_batch_is_computed_anew(mixing):
    x, y = images()
    data = np.concatenate([x[:7], x[::-1]]), np.concatenate([y[:7], y[::-1]])  # In other company.
    trained_like_keras(lambda: transfer(Applying(mixing)), data, config(1, batch_size=12, epochs=1))


def test_a_draw_ends_the_frozen_part():
    def task():
        model, optimizer = transfer(layers.Dropout(0.5)), keras.optimizers.SGD(0.03)
        return dt.Task(model=model, optimizer=optimizer, loss=LOSS, train_data=images())

    runners = [
        dt.Runner(task, config(2, batch_size=12, epochs=3, cache_frozen=is_on, shuffle=True))
        for is_on in (True, False)
    ]
    for runner in runners:
        runner.train()
    assert [r.engine.builder.cache.store.size > 0 for r in runners] == [True, False]
    assert_close(*(runner.task.model.get_weights() for runner in runners))


def test_the_store_keeps_to_its_limit_and_gives_up_where_nothing_comes_back():
    store, rows = OutputStore(limit=10_000), [np.ones((1, 700), "uint8")]
    repeated, augmented = Use(b"", False, 20), Use(b"", True, 20)

    def visit(use, key):
        (found,) = store.find(use, b"weights", [key])
        store.keep(use, b"weights", [key], rows)
        assert store.size <= 10_000
        return found is not None

    assert not any(visit(augmented, bytes([n])) for n in range(40))
    assert not store.is_on(augmented) and store.size == 0
    assert [sum(visit(repeated, bytes([n])) for n in range(20)) for _ in range(3)] == [0, 10, 10]
    assert store.find(repeated, b"others", [bytes([0])]) == [None] and store.size == 0


def adapted():
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(9, 8, trainable=False)(tokens)
    heads = layers.EinsumDense("abc,cde->abde", (None, 2, 8), lora_rank=2, lora_alpha=3)(x)
    heads += layers.EinsumDense("btd,ndh->btnh", (None, 2, 8), lora_rank=2)(x)  # As in Gemma.
    joined = layers.EinsumDense("abcd,cde->abe", (None, 8), "tanh", lora_rank=1)(heads)
    model = keras.Model(tokens, layers.Dense(9, lora_rank=2)(joined))
    for weight in (weight for weight in model.weights if weight.name.endswith("_b")):
        weight.assign(np.random.default_rng(0).normal(0, 0.3, weight.shape))
    return model


def live_products(runner):
    graphs = internals.called_graphs(runner.engine.train_loop.update_graph)
    found = (op for graph in graphs for op in sources(graph.outputs, lambda _: True))
    return list(filter(is_matrix_product, found))


@pytest.mark.core
def test_lora_makes_no_matrix_of_the_kernels_size():
    x = np.random.default_rng(0).integers(0, 9, (COUNT, 5), "int32")
    runner = trained_like_keras(adapted, (x, x * 2 % 9))
    sizes = {op.outputs[0].shape.num_elements() for op in live_products(runner)}
    assert "factored_lora" in runner.engine.rewrites_in_use() and sizes.isdisjoint({128, 72})
