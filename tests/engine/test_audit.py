"""A fault is planted in each rewrite. The audit must find it, and the run must end as Keras's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_keras import assert_alike, fitted, plainly, under_ours
from drawn_models import Applying, Between
from edited_passes import lower_thresholds
from helpers import config

import dist_train as dt
from dist_train.backends import group_of
from dist_train.data.padding import Padding
from dist_train.errors import Error, UsageError
from dist_train.fitting.scope import Scope
from dist_train.rewrites import deferred_matmuls, flat_products, host_copies, onednn, recompute
from dist_train.rewrites.frozen_cache.store import OutputStore
from dist_train.rewrites.positions.packing import Packings
from dist_train.rewrites.sharding import weight_shards

layers = keras.layers
RANDOM = np.random.default_rng(0)
TOKENS = np.int32(
    RANDOM.integers(1, 9, (11, 48)) * (np.arange(48) < RANDOM.integers(9, 20, (11, 1)))
)
Y = np.float32(RANDOM.normal(size=(11, 2)))


def trained(x, *stack):
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype), *stack, layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.05), "mse")
    return fitted(model, x, Y, validation_data=(x, Y))


def on_tokens():
    embedding = layers.Embedding(9, 4, "normal", mask_zero=True)
    return trained(
        TOKENS,
        embedding,
        Between(on_kernel=lambda kernel: 1 * kernel),
        layers.GlobalAveragePooling1D(),
    )


def on_images():
    images = np.float32(TOKENS.reshape(11, 4, 4, 3) / 9)
    return trained(images, layers.Conv2D(2, 2), layers.Flatten())


def wide():
    stack = [layers.Dense(256, "tanh") for _ in range(3)]
    return trained(np.float32(TOKENS / 9), *stack)


def changing(owner, name, change):
    """Returns a function that plants `change` on the results of `owner.name`."""
    original = getattr(owner, name)
    return lambda patch: patch.setattr(owner, name, lambda *a, **o: change(original(*a, **o)))


def with_a_larger_gradient(x):
    return 1.05 * x - tf.stop_gradient(0.05 * x)


def in_flat_products(patch):
    """The values stay right, so only the gradients can show it."""

    def wrapped(owner, name, wrapper, real=flat_products.wrapped):
        return real(owner, name, lambda *a, **o: with_a_larger_gradient(wrapper(*a, **o)))

    patch.setattr(flat_products, "wrapped", wrapped)


def halved(tensors):
    return {name: t / 2 if t.dtype.is_floating else t for name, t in tensors.items()}


FAULTS = {
    "trim_padding": (on_tokens, changing(Padding, "rounded", lambda n: tf.minimum(n, 8)), {}),
    "flat_products": (on_tokens, in_flat_products, {}),
    "unfused_bias": (
        on_images,
        changing(onednn, "unfused", lambda gradient: -gradient),
        {},
    ),
    "deferred_matmuls": (
        wide,
        changing(deferred_matmuls.DeferredSum, "parts", lambda pair: (pair[0][::-1], pair[1])),
        {},
    ),
    "recompute": (wide, changing(recompute._Copier, "_repeat", halved), {"recompute": True}),
}


@pytest.mark.core
@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_rewrite_is_dropped_and_named(name, monkeypatch, capsys):
    program, plant, settings = FAULTS[name]
    expected = plainly(program)
    plant(monkeypatch)
    assert_alike(under_ours(program, **settings), expected)
    said = capsys.readouterr().err
    assert f"{name} changes this model's loss or gradients" in said and said.count("warning") == 1


def on_frozen_images():
    stack = layers.Conv2D(2, 2, trainable=False), layers.Flatten()
    return trained(np.float32(TOKENS.reshape(11, 4, 4, 3) / 9), *stack)


def on_first_tokens():
    stack = layers.Embedding(9, 4, "he_normal"), layers.Dense(4), Applying(lambda x: x[:, 0])
    return trained(TOKENS, *stack)


EDITS = {
    # Only what comes back from the cache is wrong.
    "cache_frozen": (on_frozen_images, changing(OutputStore, "find", lambda found: found[::-1])),
    "live_positions": (on_first_tokens, changing(Packings, "_mask", lambda mask: mask[::-1])),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_faulty_edit_of_the_graph_is_dropped_and_named(name, monkeypatch, capsys):
    program, plant = EDITS[name]
    expected = plainly(program)
    lower_thresholds(monkeypatch.setattr)
    plant(monkeypatch)
    assert_alike(under_ours(program), expected)
    assert f"{name} changes this model's loss or gradients" in capsys.readouterr().err


def test_an_edit_that_fails_leaves_the_pass_as_it_was(monkeypatch, capsys):
    expected = plainly(on_first_tokens)
    lower_thresholds(monkeypatch.setattr)
    changing(Packings, "_mask", lambda mask: mask[0, 0])(monkeypatch)
    assert_alike(under_ours(on_first_tokens), expected)
    assert "live_positions cannot follow this model" in capsys.readouterr().err


def test_a_rewrite_that_is_switched_off_is_not_used(monkeypatch, capsys):
    expected = plainly(wide)
    FAULTS["deferred_matmuls"][1](monkeypatch)
    assert_alike(under_ours(wide, disable_rewrites="host_copies, deferred_matmuls"), expected)
    assert "warning" not in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"cannot name 'flat_product'.*flat_products"):
        dt.Runner(task_with(*WIDE), config(2, batch_size=8, disable_rewrites="flat_product"))


def test_a_faulty_rewrite_for_gpus_is_dropped(gpus, monkeypatch, capsys):
    def replacement(op, _):
        return [tf.cos(op.inputs[0])] if op.type == "Tanh" else None

    expected = plainly(wide)
    monkeypatch.setattr(host_copies, "_replacement", replacement)
    monkeypatch.setattr(Scope, "group", group_of(gpus))
    assert_alike(under_ours(wide, None), expected)
    assert "host_copies changes this model's" in capsys.readouterr().err


def test_faulty_sharding_is_refused_since_the_weights_may_not_fit_without_it(monkeypatch):
    changing(weight_shards.ScatteredSum, "add", lambda total: total[::-1])(monkeypatch)
    with pytest.raises(Error, match="shard_weights changes this model's loss or gradients"):
        under_ours(wide, shard_weights=True, fallback=False)


def task_with(x, *stack, loss="mse", optimizer=keras.optimizers.SGD, **options):
    def task():
        model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype)])
        for layer in [*(make() for make in stack), layers.Dense(2)]:
            model.add(layer)
        return dt.Task(model=model, optimizer=optimizer(), loss=loss, train_data=(x, Y), **options)

    return task


WIDE = np.float32(TOKENS / 9), *[lambda: layers.Dense(256, "tanh")] * 3


def test_a_pass_that_overflows_is_compared_without_its_loss_scale(monkeypatch, capsys):
    def scaled():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**100)

    FAULTS["recompute"][1](monkeypatch)
    task = task_with(*WIDE, loss=lambda y, p: 1e12 * (y - p) ** 2, optimizer=scaled)
    dt.Runner(task, config(2, batch_size=8, recompute=True)).train(1)
    assert "recompute changes this model's loss or gradients" in capsys.readouterr().err


def test_what_cannot_be_compared_is_dropped_or_refused(capsys):
    def noisy(y, outputs):
        factor = tf.numpy_function(lambda: np.float32(next(factors)), [], tf.float32)
        return tf.reshape(factor, []) * (y - outputs) ** 2

    factors, task = iter(range(1, 1000)), task_with(*WIDE, loss=noisy)
    settings = {"batch_size": 8, "self_check": False}
    dt.Runner(task, config(2, recompute=True, **settings)).train(1)
    assert "recompute cannot be checked" in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"shard_weights cannot be checked.*unset shard_weights"):
        dt.Runner(task, config(2, shard_weights=True, **settings)).train(1)


def test_a_trimmed_evaluation_is_audited_too(monkeypatch, capsys):
    stack = lambda: layers.Embedding(9, 4, "normal", mask_zero=True), layers.GlobalAveragePooling1D
    task = task_with(TOKENS, *stack, metrics=["mae"])

    def scores(trims):
        return dt.Runner(task, config(2, batch_size=8, trim_padding=trims)).evaluate((TOKENS, Y))

    expected = scores(False)
    assert scores(True) == pytest.approx(expected, 1e-5)
    assert "warning" not in capsys.readouterr().err
    FAULTS["trim_padding"][1](monkeypatch)
    assert scores(True) == pytest.approx(expected, 1e-5)
    assert "trim_padding changes this model's scores in evaluation" in capsys.readouterr().err


def test_a_model_that_mixes_examples_only_in_evaluation_is_not_scored_in_pieces():
    class Centred(keras.Layer):
        def call(self, x, training=False):
            return x if training else x - tf.reduce_mean(x, 0)

    x = np.float32(TOKENS / 9)
    with pytest.raises(UsageError, match=r"not exact in evaluation.*Give the task eval_data"):
        dt.Runner(task_with(x, Centred), config(2, batch_size=11)).evaluate((x, Y))
    runner = dt.Runner(task_with(x, Centred, eval_data=(x, Y)), config(2, batch_size=11))
    expected = np.mean((runner.task.model(x) - Y) ** 2)
    assert runner.evaluate((x, Y))["loss"] == pytest.approx(expected, 1e-5)
