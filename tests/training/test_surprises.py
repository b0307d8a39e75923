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


def test_a_float16_policy_that_the_task_sets_brings_loss_scaling():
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
        runner = dt.Runner(regression, config(1, batch_size=8))
        with pytest.raises(dt.UsageError, match="global policy is mixed_bfloat16"):
            dt.Runner(regression, config(1, batch_size=8, precision="mixed_float16"))
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert runner.task.model.compute_dtype == "bfloat16"


def test_a_change_that_the_compiled_loop_cannot_see_saves_and_stops(tmp_path):
    def task():
        stack = [layers.Dense(2, trainable=False), layers.Dropout(0.1), layers.Dense(2)]
        return task_of(keras.Sequential(stack), keras.optimizers.SGD(0.1))

    def raise_the_rate(runner, event):
        runner.task.model.layers[2].steps_seen = event.step  # The step does not read this.
        runner.task.model.layers[1].rate = 0.5 if event.step == 3 else 0.1

    settings = config(1, batch_size=8, epochs=5, workdir=tmp_path)
    with pytest.raises(dt.UsageError, match=r"dropout\.rate changed.*rebuild\(\)"):
        dt.Runner(task, settings, hooks=[raise_the_rate]).train()
    runner = dt.Runner(task, settings)
    assert runner.step == 3
    runner.task.model.layers[0].trainable = True
    with pytest.raises(dt.UsageError, match=r"dense/kernel\.trainable"):
        runner.train()


def test_a_monitor_with_no_known_direction_is_refused():
    def task():
        metric = keras.metrics.MeanMetricWrapper(keras.losses.mean_absolute_error, name="skill")
        return task_of(layers.Dense(2), keras.optimizers.SGD(), metrics=[metric], eval_data=DATA)

    with pytest.raises(dt.UsageError, match="monitor_mode"):
        dt.Runner(task, config(1, batch_size=8, monitor="skill"))


def test_a_task_whose_loss_has_been_edited_is_refused_with_the_way_to_go_on(tmp_path):
    def task():
        return task_of(layers.Dense(2), keras.optimizers.SGD(), loss=loss)

    loss = "mse"
    trained(task, config(1, batch_size=8, workdir=tmp_path))
    loss = "mae"
    with pytest.raises(dt.UsageError, match=r"(?s)the loss.*mae.*allow_changes"):
        dt.Runner(task, config(1, batch_size=8, epochs=2, workdir=tmp_path))
    settings = config(1, batch_size=8, epochs=2, workdir=tmp_path, allow_changes=True)
    assert trained(task, settings).step == 2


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


def test_a_schedule_that_has_run_out_names_fresh_optimizer():
    def task(steps: int = 5):
        schedule = keras.optimizers.schedules.CosineDecay(1.0, steps)
        return scalar_task([1], optimizer=lambda: keras.optimizers.SGD(schedule))()

    runner = trained(task, config(1, batch_size=1, steps=3))
    with pytest.raises(dt.UsageError, match="fresh_optimizer=True"):
        runner.rebuild({"steps": 2})
    runner.rebuild({"steps": 2}, fresh_optimizer=True)
    before = w(runner)
    runner.train(1)
    assert w(runner) == pytest.approx(before - 1)
