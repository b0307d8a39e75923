"""Small cases whose answers can be worked out on paper. Each is a fault seen in trainers."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Scalar, batches, config, copies, output_as_loss, scalar_task, trained, w

import dist_train as dt

pytestmark = pytest.mark.core
either_way = pytest.mark.parametrize("jit", [False, True])


@either_way
def test_accumulating_under_a_strategy(jit):
    assert w(trained(scalar_task(range(1, 9)), config(2, 2, batch_size=8, jit_compile=jit))) == -4.5


@either_way
def test_uneven_shares(jit):
    assert w(trained(scalar_task([1, 1, 10]), config(2, batch_size=3, jit_compile=jit))) == -4


@pytest.mark.parametrize(("replicas", "k"), [(1, 2), (2, 1)])
def test_no_mean_of_means(replicas, k):
    assert w(trained(scalar_task([10, 0], [1, 9]), config(replicas, k, batch_size=2))) == -1


def test_nothing_to_learn_from():
    adamw = functools.partial(keras.optimizers.AdamW, weight_decay=0.5)
    task = scalar_task([1, 2, 3, 4], [0] * 4, adamw, functools.partial(Scalar, 2.0))
    runner = trained(task, config(2, 2, batch_size=4))
    assert (w(runner), runner.task.optimizer.iterations.numpy()) == (2, 0)
    assert runner.history[0]["loss"] == 0


def test_short_last_update():
    task = scalar_task(lambda: batches(*[([1], [1])] * 5))
    runner = trained(task, config(2, 2))
    assert (runner.step, w(runner)) == (3, -3)


@either_way
def test_empty_replica(jit):
    class Normalised(Scalar):
        def __init__(self):
            super().__init__()
            self.norm = keras.layers.BatchNormalization(momentum=0.5)

        def call(self, x, training):
            return self.w * x + 0 * self.norm(x[:, None], training=training)[:, 0]

    choice = "local" if jit else "synchronized"
    settings = config(2, batch_size=4, jit_compile=jit, batch_norm=choice)
    runner = trained(scalar_task(range(1, 6), model=Normalised), settings)
    assert w(runner) == -7.5
    assert runner.history[0]["loss"] == pytest.approx(-12.5 / 5)
    assert copies(runner, runner.task.model.norm.moving_mean) == [[3.125], [3.125]]
    assert np.isfinite(runner.task.model.norm.moving_variance.numpy()).all()


def test_optimizer_ticks_once_per_update():
    momentum = functools.partial(keras.optimizers.SGD, 0.1, momentum=0.9)
    runner = trained(scalar_task([1] * 16, optimizer=momentum), config(2, 4, batch_size=8))
    assert w(runner) == pytest.approx(-0.29)
    assert runner.task.optimizer.iterations.numpy() == 2


@either_way
def test_clipping_comes_after_the_reduce(jit):
    clipped = functools.partial(keras.optimizers.SGD, 1.0, global_clipnorm=2)
    task = scalar_task([20, -18], optimizer=clipped)
    assert w(trained(task, config(2, batch_size=2, jit_compile=jit))) == pytest.approx(-1)


@pytest.mark.parametrize(("replicas", "k"), [(1, 1), (2, 3), (4, 2)])
def test_penalty_counts_once(replicas, k):
    def model():
        return Scalar(2.0, regularizer=keras.regularizers.L2(0.1))

    runner = trained(scalar_task([0] * 8, model=model), config(replicas, k, batch_size=8))
    assert w(runner) == pytest.approx(1.6)
    assert runner.history[0]["loss"] == pytest.approx(0.4)
    assert runner.evaluate((np.zeros(11), np.zeros(11)))["loss"] == pytest.approx(0.256)


@pytest.mark.parametrize("replicas", [1, 2, 4])
def test_evaluation_counts_each_example_once(replicas):
    runner = dt.Runner(scalar_task([1], model=lambda: Scalar(1.0)), config(replicas, batch_size=4))
    assert runner.evaluate((np.arange(1.0, 8.0),) * 2) == {"loss": 4.0}


@pytest.mark.parametrize("rows", [3, 2**20])  # A dense accumulator, and one of rows.
@pytest.mark.parametrize(("replicas", "k"), [(1, 1), (2, 2)])
def test_repeated_embedding_rows(rows, replicas, k):
    def task():
        return dt.Task(
            model=keras.layers.Embedding(rows, 1),
            optimizer=keras.optimizers.Adam(),
            loss=lambda y, found: tf.reduce_sum(found, axis=[1, 2]),
            train_data=(np.ones((4, 2), "int32"), np.zeros(4)),
        )

    runner = trained(task, config(replicas, k, batch_size=4))
    assert bool(runner.engine.program.analyses[0].sparse) == (rows > 3)
    second_moment = runner.task.optimizer.variables[-1].numpy()
    np.testing.assert_allclose(second_moment[:3, 0], [0, 0.004, 0], rtol=1e-4)


@either_way
def test_overflow_on_one_replica(jit):
    # Each micro-batch is dealt out in order, so the second example is replica 1's.
    task = scalar_task([0.5, np.inf, 0.5, 0.5, 0.25, 0.5, 0.75, 1.0])
    runner = dt.Runner(task, config(2, 2, batch_size=4, precision="mixed_float16", jit_compile=jit))
    scale = runner.engine.optimizers[0].scaler.dynamic_scale
    assert runner.train(steps=1)[0]["skipped_updates"] == 1
    assert copies(runner, runner.task.model.w) == [0, 0]
    assert copies(runner, scale) == [2**14, 2**14]
    assert runner.task.optimizer.iterations.numpy() == 0
    runner.train(steps=1)
    assert copies(runner, runner.task.model.w) == [-0.625, -0.625]
    assert copies(runner, scale) == [2**14, 2**14]


@either_way
@pytest.mark.slow
def test_dropout_masks_differ_and_repeat(jit):
    class Masks(keras.Layer):
        """Example i's gradient writes its dropout mask into row i of the table."""

        def __init__(self):
            super().__init__()
            self.table = self.add_weight(shape=(4, 64), initializer="zeros")
            self.dropout = keras.layers.Dropout(0.5)

        def call(self, x, training):
            return self.dropout(x @ self.table, training=training)

    def masks(seed):
        task = scalar_task(np.eye(4), model=Masks)
        runner = trained(task, config(2, 2, batch_size=4, seed=seed, jit_compile=jit))
        return [tuple(row) for row in runner.task.model.table.numpy() != 0]

    first = masks(1)
    assert len(set(first)) == 4
    assert masks(1) == first
    assert not set(masks(2)) & set(first)


@pytest.mark.parametrize(("replicas", "k"), [(2, 1), (1, 2)])
def test_batch_norm_does_not_drift(replicas, k):
    task = scalar_task(
        [[0], [0], [10], [10]], model=lambda: keras.layers.BatchNormalization(momentum=0.5)
    )
    runner = trained(task, config(replicas, k, batch_size=4))
    assert copies(runner, runner.task.model.moving_mean) == [[2.5]] * replicas


def test_a_second_model():
    def run(width):
        def task():
            layers = [keras.layers.Dense(width), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
            data = np.arange(24.0).reshape(12, 2), np.ones(12)
            return dt.Task(
                model=keras.Sequential(layers),
                optimizer=keras.optimizers.Adam(),
                loss="mse",
                train_data=data,
            )

        return trained(task, config(2, 2, batch_size=4, shuffle=True)).task.model.get_weights()

    first, _, again = run(3), run(5), run(3)
    assert all(map(np.array_equal, first, again))


def test_a_growing_table():
    def task(rows=4):
        ids = np.arange(4)[:, None]
        return dt.Task(
            model=keras.layers.Embedding(rows, 2),
            optimizer=keras.optimizers.Adam(0.1),
            loss=output_as_loss,
            train_data=(ids, ids),
        )

    runner = trained(task, config(2, batch_size=2))
    before = [v.numpy() for v in (*runner.task.model.weights, *runner.task.optimizer.variables[2:])]
    runner.rebuild(params={"rows": 6})
    after = [v.numpy() for v in (*runner.task.model.weights, *runner.task.optimizer.variables[2:])]
    for old, new in zip(before, after, strict=True):
        assert old.all() and np.array_equal(new[:4], old)
    assert not after[1][4:].any() and not after[2][4:].any()
    runner.train(steps=1)
    assert runner.step == runner.task.optimizer.iterations.numpy() == 3
