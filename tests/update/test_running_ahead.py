"""The loop that a GPU gets, run for real on CPU replicas with TensorFlow's collectives.

tests/gates/test_first_hour.py takes batch norm and sparse gradients through it too.
"""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gates import gate_tasks
from helpers import assert_close, batches, config, scalar_task, trained, w

import dist_train as dt

pytestmark = pytest.mark.slow


def state(runner):
    return list(runner.engine.state.snapshot().values())


def scores(runner):
    return [value for record in runner.history for value in (record["step"], record["loss"])]


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        pytest.param(gate_tasks.dense, {"shard_optimizer": True}, marks=pytest.mark.core),
        (gate_tasks.dropout, {"jit_compile": True}),
        (gate_tasks.two_objectives, {}),
        (gate_tasks.contrastive, {"epochs": 1}),
        (gate_tasks.uneven_batches, {"batch_size": None}),
    ],
)
@pytest.mark.sampled(2)
def test_it_makes_the_same_updates(gpus, task, settings):
    settings = {"batch_size": 8, "epochs": 2} | settings
    ahead = trained(task, config(None, 2, **settings), strategy=gpus)
    plain = trained(task, config(2, 2, **settings))
    assert_close(state(ahead), state(plain))
    assert_close(scores(ahead), scores(plain))


def test_lengths_that_vary_and_an_end_that_nobody_knew_of(gpus):
    task = scalar_task(lambda: batches(*[([[1.0] * n], [[0.0] * n]) for n in range(1, 6)]))
    runner = dt.Runner(task, config(None, 2, epochs=2), strategy=gpus)
    runner.engine.tuned.updates_per_second = 1000
    runner.train()
    assert (runner.step, w(runner)) == (6, pytest.approx(-6))


@pytest.mark.parametrize("jit", [False, True])
def test_updates_that_were_queued_behind_a_divergence_change_nothing(gpus, jit):
    adam = functools.partial(keras.optimizers.Adam, 0.1)
    task = scalar_task([1, 1, 1, 1, np.inf, 1, np.nan, 1] + [1] * 40, optimizer=adam)
    settings = config(None, batch_size=2, max_nonfinite=2, jit_compile=jit)
    runner = dt.Runner(task, settings, strategy=gpus)
    runner.train(steps=1)
    runner.engine.tuned.updates_per_second = 1000
    with pytest.raises(dt.DivergedError, match="at step 4"):
        runner.train()
    assert (w(runner), runner.task.optimizer.iterations.numpy()) == (pytest.approx(-0.2, 1e-4), 2)
    runner.train(steps=1)  # The data goes on from the update that diverged.
    assert (runner.step, w(runner)) == (5, pytest.approx(-0.3, 1e-4))


def test_a_skipped_update_leaves_a_table_and_statistics_alone(gpus):
    def task():
        layers = keras.layers
        model = keras.Sequential([layers.Embedding(2**20, 1), layers.BatchNormalization()])
        data = np.ones((4, 1), "int32"), tf.fill([4, 1, 1], np.nan)
        return dt.Task(model=model, optimizer=keras.optimizers.SGD(), loss="mse", train_data=data)

    runner = dt.Runner(task, config(None, batch_size=4), strategy=gpus)
    before = [variable.numpy() for variable in runner.weights.values()]
    assert runner.train()[0]["skipped_updates"] == 1
    assert_close([variable.numpy() for variable in runner.weights.values()], before, tolerance=0)
