"""An allocation that really fails, on any replica and at any point of an update."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, config, scalar_task, trained, w, weights

import dist_train as dt
from dist_train.engine import autotune
from dist_train.engine.step_builder import StepBuilder

pytestmark = pytest.mark.slow


def ballast(fails):
    """Zero, by way of a tensor that no machine can hold if `fails`."""
    size = tf.where(fails, tf.constant(2**45, tf.int64), 1)
    return tf.reduce_max(tf.random.stateless_uniform([size], [0, 0])) * 0


class Heavy(keras.Layer):
    """Fails on more than two examples, if one of them is 15. The second replica gets that one."""

    def call(self, x):
        return x + ballast(tf.reduce_any(x == 15) & (tf.shape(x)[0] > 2))


def heavy_task(norm):
    x = np.arange(24, dtype="float32")[:, None]
    model = keras.Sequential(
        [Heavy(), *[keras.layers.BatchNormalization()] * norm, keras.layers.Dense(1)]
    )
    optimizer = keras.optimizers.AdamW(weight_decay=10.0)  # It has writes that need no gradient.
    return dt.Task(model=model, optimizer=optimizer, loss="mse", train_data=(x, x))


@pytest.mark.parametrize(("on_gpus", "norm"), [(True, False), (False, False), (False, True)])
@pytest.mark.sampled(2)
def test_a_failure_on_the_second_replica_halves_the_micro_batch(on_gpus, norm, gpus):
    settings = {"batch_size": 8, "self_check": False}
    options = {"params": {"norm": norm}, "strategy": gpus if on_gpus else None}
    runner = trained(heavy_task, config(None if on_gpus else 2, "auto", **settings), **options)
    assert (runner.step, runner.engine.pipeline.rows) == (3, 2)

    expected = dt.Runner(heavy_task, config(2, 1, **settings), {"norm": norm})
    expected.train(1)
    expected.engine.recut(2)
    expected.train(2)
    assert_close(weights(runner), weights(expected))


class Greedy(keras.optimizers.SGD):
    """Fails in its second update, once it has written the weight."""

    is_armed = True

    def update_step(self, gradient, variable, rate):
        super().update_step(gradient, variable, rate)
        variable.assign_add(ballast((variable == -2) & self.is_armed))


def test_a_half_applied_update_is_never_saved_and_the_next_start_goes_on(tmp_path, monkeypatch):
    task = scalar_task([1] * 12, optimizer=lambda: Greedy(1.0))
    settings = config(2, "auto", batch_size=4, checkpoint_every=1, workdir=tmp_path)
    with pytest.raises(tf.errors.ResourceExhaustedError) as failure:
        trained(task, settings)
    assert "Run again" in failure.value.__notes__[0]
    monkeypatch.setattr(Greedy, "is_armed", False)
    again = dt.Runner(task, dt.Config(**vars(settings) | {"allow_changes": True}))
    assert (again.step, w(again)) == (1, -1)
    again.train()
    assert (w(again), again.engine.pipeline.rows) == (-3, 1)


@pytest.mark.parametrize(("fits", "k"), [(True, 1), (False, 1), (True, "auto")])
@pytest.mark.sampled(3)
def test_a_model_that_fits_only_with_xla_or_only_without_trains(fits, k, monkeypatch):
    steps = StepBuilder.steps

    def fail(*_):
        with tf.init_scope():
            ballast(True)

    def unless_too_large(builder, pipeline, reader, analyses, jit, *rest, **more):
        made = steps(builder, pipeline, reader, analyses, jit, *rest, **more)
        if jit != fits:
            made[0].accumulator.run = fail
        return made

    monkeypatch.setattr(StepBuilder, "steps", unless_too_large)
    monkeypatch.setattr(autotune, "_LAUNCH_BOUND", 0)
    runner = dt.Runner(
        scalar_task([1, 1]), config(1, k, batch_size=2, steps=1000, jit_compile="auto")
    )
    runner.train(1)
    assert (w(runner), runner.engine.tuned.jit) == (-1, fits)
