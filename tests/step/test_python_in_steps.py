"""Steps whose Python code, logs or side effects a cut batch could change, against plain Keras."""

import random

import against_keras
import keras
import numpy as np
import pytest
import tensorflow as tf
from against_keras import check, fitted, level_of, small, under_ours

RANDOM = np.random.default_rng(0)
X, Y = (np.float32(RANDOM.normal(size=(40, width))) for width in (3, 2))
SGD = keras.optimizers.SGD


def mse(y, outputs):
    return tf.reduce_mean((y - outputs) ** 2)


def program(loss=None, step=None, result=lambda model: 0, optimizer=SGD, **options):
    """Trains in batches of 16, 16 and 8, with this `compute_loss` or `train_step`."""

    class Own(keras.Sequential):
        if loss:

            def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
                return loss(self, y, y_pred)

        if step:

            def train_step(self, data):
                return step(self, *data)

    def run():
        model = small(kind=Own, optimizer=optimizer())
        model.mean, model.count = keras.metrics.Mean(), keras.Variable(0.0, trainable=False)
        model.calls = 0
        return fitted(model, X, Y, **{"batch_size": 16} | options), result(model)

    return run


def update(model, x, y, change=lambda loss: loss, variables=None):
    variables = variables or model.trainable_weights
    with tf.GradientTape() as tape:
        target = change(loss := mse(y, model(x)))
    model.optimizer.apply_gradients(zip(tape.gradient(target, variables), variables, strict=True))
    return loss, target


BY_SIZE = {
    "an op": lambda _, y, p: mse(y, tf.tanh(p) if p.shape[0] == 16 else p),
    "a factor": lambda _, y, p: mse(y, p) * (2 if (p.shape[0] or 0) > 12 else 1),
    "a default": lambda _, y, p: tf.reduce_sum((y - p) ** 2) / (p.shape[0] or 16),
}


@pytest.mark.parametrize("name", BY_SIZE)
def test_a_branch_on_the_static_batch_size_is_traced_as_in_keras(name, capsys):
    said = check(program(BY_SIZE[name]), capsys, "uncut")
    assert "static size" in said and f"{__file__}:{BY_SIZE[name].__code__.co_firstlineno}" in said


def test_a_step_that_only_uses_the_static_batch_size_is_cut(capsys):
    def loss(_, y, outputs):
        rows = keras.ops.shape(outputs)[0]
        errors = keras.ops.reshape(y - outputs, (2 * rows,)) + keras.ops.ones((2 * rows,))
        return tf.reduce_sum(errors**2) / tf.cast(y.shape[0] or tf.shape(y)[0], "float32")

    assert "gathered" not in check(program(loss), capsys)


@pytest.mark.parametrize("generator", [np.random.default_rng(0), random.Random(0)])
def test_a_step_that_draws_from_its_own_generator_while_traced_is_uncut(generator, capsys):
    under_ours(program(lambda _, y, p: mse(y, p) * generator.uniform(1, 2)), quiet=False)
    said = capsys.readouterr().err
    assert level_of(said) == "uncut" and "Draw with keras.random" in said


@pytest.mark.parametrize("of_rows", [False, True])
def test_a_loss_that_reads_a_metric_gets_its_present_value(of_rows, capsys):
    def loss(model, y, outputs):
        model.mean.update_state((y - outputs) ** 2 if of_rows else mse(y, outputs))
        return mse(y, outputs) / tf.stop_gradient(1 + model.mean.result())

    assert "metric" in check(program(loss), capsys, "uncut")


def test_the_loss_tracker_keeps_the_weight_that_it_is_given(capsys):
    def step(model, x, y):
        model.metrics[0].update_state(update(model, x, y)[0], sample_weight=1.0)
        return {"loss": model.metrics[0].result()}

    check(program(step=step), capsys)


def test_a_variable_that_is_listed_twice_is_updated_twice(capsys):
    def step(model, x, y):
        return {"error": update(model, x, y, variables=model.trainable_weights * 2)[0]}

    assert "same variable twice" in check(program(step=step), capsys, "uncut")


@pytest.mark.parametrize(("logged", "level"), [(0, "cut"), (1, "uncut")])
def test_a_fixed_loss_scale_stays_set_and_shows_in_a_log_of_the_scaled_loss(logged, level, capsys):
    def step(model, x, y):
        return {"error": update(model, x, y, model.optimizer.scale_loss)[logged]}

    def scale(model):
        return model.optimizer.loss_scale_factor

    check(program(None, step, scale, lambda: SGD(loss_scale_factor=8)), capsys, level)


def test_a_step_that_forgets_to_scale_its_loss_learns_as_little_as_in_keras(capsys):
    def scaling():
        return keras.optimizers.LossScaleOptimizer(SGD(), 4.0)

    run = program(step=lambda *given: {"error": update(*given)[0]}, optimizer=scaling)
    assert "does not call scale_loss" in check(run, capsys, "uncut")


def counting(model, y, outputs):
    model.count.assign_add(1)
    return model.count * mse(y, outputs)


@pytest.mark.parametrize(
    "code", [{"loss": counting}, {"step": lambda *given: {"error": update(*given)[0]}}]
)
def test_batches_are_not_joined_where_each_changes_a_variable_or_a_log(code, capsys):
    run = program(**code, optimizer=lambda: SGD(gradient_accumulation_steps=2), batch_size=10)
    assert "would join several batches" in check(run, capsys, "keras")


def test_python_that_is_called_for_its_effect_sees_each_batch_once(capsys):
    sizes = []

    def loss(_, y, outputs):
        tf.numpy_function(lambda rows: sizes.append(len(rows)), [outputs], [])
        return mse(y, outputs)

    assert "side effect" in check(program(loss), capsys, "uncut")
    assert sizes == [16, 16, 8] * 4


@pytest.mark.parametrize(
    "op, state", [(tf.numpy_function, "list"), (tf.py_function, "generator"), (tf.py_function, "")]
)
def test_python_that_keeps_state_is_called_as_often_as_in_keras(op, state, capsys):
    def run():
        calls, random = [], np.random.default_rng(0)

        def factor():
            if state == "list":
                calls.append(None)
            return np.float32(random.random() if state == "generator" else 1 + (len(calls) > 5))

        def loss(y, outputs):
            return tf.ensure_shape(op(factor, [], tf.float32), []) * (y - outputs) ** 2

        return against_keras.fitted(against_keras.small(loss=loss), epochs=4), len(calls)

    check(run, capsys, "uncut" if state else "cut")


def test_a_python_counter_has_the_values_that_it_has_in_keras(capsys):
    def loss(model, y, outputs):
        model.calls += 1
        return model.calls * mse(y, outputs)

    assert "Own.calls" in check(program(loss, result=lambda model: model.calls), capsys, "keras")


def test_a_metric_starts_from_its_initializer(capsys):
    class Total(keras.Metric):
        def __init__(self):
            super().__init__(name="total")
            self.total = self.add_variable((), "ones")

        def update_state(self, y, outputs, sample_weight=None):
            self.total.assign_add(tf.reduce_sum(outputs))

        def result(self):
            return self.total

    check(lambda: fitted(small(metrics=[Total()])), capsys)
