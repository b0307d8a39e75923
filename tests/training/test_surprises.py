"""State that lives outside a run's variables, and changes between its phases."""

import random

import keras
import numpy as np
import pytest
from helpers import config, regression, regression_data, scalar_task, trained, w, weights

import dist_train as dt

pytestmark = pytest.mark.slow

layers = keras.layers
DATA = regression_data(8)


def task_of(model, optimizer, **fields):
    return dt.Task(
        **{"model": model, "optimizer": optimizer, "loss": "mse", "train_data": DATA} | fields
    )


def test_the_logged_rate_is_the_one_that_the_update_used():
    def optimizer():
        schedule = keras.optimizers.schedules.PiecewiseConstantDecay([0, 1], [0.1, 0.01, 0.001])
        return keras.optimizers.SGD(schedule)

    runner = trained(
        scalar_task([1] * 3, optimizer=optimizer), config(1, batch_size=1, log_every=1)
    )
    assert [record["learning_rate"] for record in runner.history] == pytest.approx(
        [0.1, 0.01, 0.001]
    )
    assert w(runner) == pytest.approx(-0.111)


def test_a_programs_own_random_draws_go_on_around_runs():
    def draws(between):
        keras.utils.set_random_seed(5)
        return [(between(), np.random.rand(), random.random())[1:] for _ in range(2)]

    assert draws(lambda: trained(scalar_task([1]), config(1, batch_size=1))) == draws(lambda: None)


def test_a_layer_derives_its_state_from_loaded_weights(tmp_path):
    def task(adapts: bool = True):
        norm = layers.Normalization()
        if adapts:
            norm.adapt(50 + 10 * DATA[0])
        model = keras.Sequential([keras.Input((3,)), norm, layers.Dense(2)])
        return task_of(model, keras.optimizers.SGD(0.1), train_data=(50 + 10 * DATA[0], DATA[1]))

    first = trained(task, config(1, batch_size=8, workdir=tmp_path))
    second = dt.Runner(task, config(2, batch_size=8, init_from=tmp_path), {"adapts": False})
    data = first.task.train_data
    assert second.evaluate(data) == pytest.approx(first.evaluate(data), rel=1e-5)


def test_a_float16_policy_that_the_task_sets_brings_loss_scaling(capsys):
    def task():
        keras.mixed_precision.set_global_policy("mixed_float16")
        loss = lambda y, output: 1e-8 * (y - output) ** 2  # noqa: E731
        return task_of(
            layers.Dense(2, kernel_initializer="zeros"), keras.optimizers.SGD(1e7), loss=loss
        )

    kernel, _ = weights(trained(task, config(2, batch_size=8)))
    np.testing.assert_allclose(kernel, 0.1 * DATA[0].T @ DATA[1] / 8, atol=2e-3)
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    try:
        dt.Runner(regression, config(1, batch_size=8))
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert "global policy is mixed_bfloat16" in capsys.readouterr().err


def test_a_change_that_the_compiled_loop_cannot_see_names_rebuild(capsys):
    def task():
        stack = [layers.Dense(2, trainable=False), layers.Dropout(0.1), layers.Dense(2)]
        return task_of(keras.Sequential(stack), keras.optimizers.SGD(0.1))

    def raise_the_rate(runner, _):
        runner.task.model.layers[1].rate = 0.5

    runner = dt.Runner(task, config(1, batch_size=8), hooks=[raise_the_rate])
    runner.train()
    assert "dropout.rate changed" in capsys.readouterr().err
    runner.task.model.layers[0].trainable = True
    runner.train(1)
    said = capsys.readouterr().err
    assert "dense/kernel.trainable" in said and "rebuild()" in said


def test_an_unfrozen_layer_takes_adams_first_step_even_across_a_resume(tmp_path):
    def task(frozen: bool = True):
        stack = [layers.Dense(2, trainable=not frozen), layers.Dense(2)]
        return task_of(keras.Sequential(stack), keras.optimizers.Adam(1e-4))

    settings = config(2, batch_size=8, workdir=tmp_path)
    runner = dt.Runner(task, settings)
    runner.task.optimizer.iterations.assign(2000)
    runner.rebuild({"frozen": False})
    runner = dt.Runner(task, settings)
    before = weights(runner)[0]
    runner.train(1)
    np.testing.assert_allclose(np.abs(weights(runner)[0] - before), 1e-4, rtol=1e-2)


def test_a_schedule_that_has_run_out_names_fresh_optimizer(capsys):
    def task(steps: int = 5):
        schedule = keras.optimizers.schedules.CosineDecay(1.0, steps)
        return scalar_task([1], optimizer=lambda: keras.optimizers.SGD(schedule))()

    runner = trained(task, config(1, batch_size=1, steps=3))
    runner.rebuild({"steps": 2})
    assert "fresh_optimizer=True" in capsys.readouterr().err
    runner.rebuild(fresh_optimizer=True)
    before = w(runner)
    runner.train(1)
    assert w(runner) == pytest.approx(before - 1)
