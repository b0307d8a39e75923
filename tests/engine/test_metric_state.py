"""Metrics equal their value over the whole set, whatever state they keep, or are refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import config, regression_data, trained

import dist_train as dt
from dist_train import hooks

pytestmark = pytest.mark.slow

X, Y = regression_data(23)


class Largest(keras.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.most = self.add_variable((), "zeros")

    def update_state(self, y, output):
        self.most.assign(tf.maximum(self.most, tf.reduce_max(tf.abs(y - output))))

    def result(self):
        return self.most


class Median(keras.Metric):
    def __init__(self):
        super().__init__(name="median")
        self.errors = self.add_variable((64,), "zeros")
        self.count = self.add_variable((), "zeros", "int32")

    def update_state(self, y, output):
        places = self.count + tf.range(tf.shape(y)[0])
        errors = tf.abs(y - output)[:, 0]
        self.errors.assign(tf.tensor_scatter_nd_update(self.errors, places[:, None], errors))
        self.count.assign_add(tf.size(places))

    def result(self):
        return keras.ops.median(self.errors[: tf.maximum(self.count, 1)])


class Raw(keras.Metric):
    def __init__(self):
        super().__init__(name="raw")
        self.total, self.count, self.least = (tf.Variable(0.0) for _ in range(3))

    def update_state(self, y, output):
        errors = tf.abs(y - output)
        self.total.assign_add(tf.reduce_sum(errors))
        self.count.assign_add(tf.cast(tf.size(errors), tf.float32))
        self.least.assign(tf.minimum(self.least, tf.reduce_min(errors)))

    def result(self):
        return {"raw_mae": self.total / self.count, "least": self.least}

    def reset_state(self):
        for variable, value in ((self.total, 0), (self.count, 0), (self.least, np.inf)):
            variable.assign(value)


def task_of(metrics, model=lambda: keras.layers.Dense(2), y=Y, **fields):
    def task():
        optimizer, data = keras.optimizers.SGD(0.0), {"train_data": (X, y), "eval_data": (X, y)}
        return dt.Task(
            model=model(), optimizer=optimizer, loss="mse", metrics=metrics(), **data | fields
        )

    return task


def batch_mean(y, output):
    return tf.reduce_mean(tf.abs(y - output))


@pytest.mark.core
@pytest.mark.parametrize("with_median", [False, True])
def test_any_state_gives_the_whole_sets_value_in_every_epoch(with_median, capsys):
    task = task_of(lambda: [Largest(), Raw(), batch_mean, *[Median() for _ in range(with_median)]])
    runner = trained(task, config(2, 2, batch_size=8, epochs=2, log_every=3))
    errors = np.abs(runner.task.model(X) - Y)
    expected = {"largest": errors.max(), "least": errors.min()}
    expected |= {"raw_mae": errors.mean(), "batch_mean": errors.mean()}
    expected |= {"median": np.median(errors[:, 0])} if with_median else {}
    assert (
        len(runner.history) == 4
        and runner.engine.program.objectives[0].gathers_outputs == with_median
    )
    for record in runner.history:
        assert {name: record[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert not capsys.readouterr().err


def test_a_tracker_of_each_batchs_mean_counts_a_batch_once():
    def task():
        model, tracker = keras.layers.Dense(2), keras.metrics.Mean(name="tracked")

        def loss(batch):
            tracker.update_state(value := batch_mean(batch[1], model(batch[0])))
            return value

        objective = dt.Objective(model, keras.optimizers.SGD(0.0), loss, metrics=[tracker])
        return dt.Task(model=model, objectives=[objective], train_data=(X, Y), eval_data=(X, Y))

    runner = trained(task, config(2, 2, batch_size=9))
    errors = np.abs(runner.task.model(X) - Y)
    expected = np.mean([errors[start : start + 9].mean() for start in (0, 9, 18)])
    assert [record["tracked"] for record in runner.history] == pytest.approx([expected] * 2, 1e-5)


def test_a_state_that_cannot_be_kept_or_merged_is_refused():
    class InPython(keras.Metric):
        def update_state(self, y, output):
            self.seen = [y]

    with pytest.raises(dt.UsageError, match="keeps its state in Python"):
        dt.Runner(task_of(lambda: [InPython()]), config(2, batch_size=8))
    with pytest.raises(dt.UsageError, match=r"'median' is not shown to be a mean or a sum"):
        task = task_of(lambda: [Median()], whole_batch=False)
        dt.Runner(task, config(2, batch_size=8, fallback=False))


def test_dicts_from_two_outputs_are_told_apart():
    def model():
        x = keras.Input((3,))
        return keras.Model(x, {name: keras.layers.Dense(2)(x) for name in "ab"})

    task = task_of(lambda: {"a": Raw(), "b": [Raw()]}, model, {"a": Y, "b": -Y})
    runner = dt.Runner(task, config(2, batch_size=8))
    scores, outputs = runner.evaluate(), runner.task.model(X)
    expected = [np.abs(outputs["a"] - Y).mean(), np.abs(outputs["b"] + Y).mean()]
    assert [scores["a_raw_raw_mae"], scores["b_raw_raw_mae"]] == pytest.approx(expected, 1e-5)


def test_the_last_telling_word_of_a_name_says_which_way_is_better():
    high = "dice psnr auc_1 mean_io_u top5acc r2_score f1_score loss_head_accuracy true_positives"
    low = "decoder2_mae dice_loss accel_mse root_mean_squared_error false_positives perplexity"
    assert {hooks.direction(name) for name in high.split()} == {"max"}
    assert {hooks.direction(name) for name in low.split()} == {"min"}
    assert hooks.direction("previous") is hooks.direction("decoder2") is None


def test_a_monitor_that_cannot_rank_evaluations_is_refused_before_training():
    with pytest.raises(dt.UsageError, match="monitor_mode"):
        dt.Runner(task_of(lambda: [Largest()]), config(1, batch_size=8, monitor="largest"))
    task = task_of(lambda: [keras.metrics.CosineSimilarity("alike")])
    with pytest.raises(dt.UsageError, match="'alike' does not tell which way is better"):
        dt.Runner(task, config(1, batch_size=8, monitor="alike"))
    task = task_of(lambda: [keras.metrics.F1Score(name="f1")], y=np.float32(Y > 0))
    with pytest.raises(dt.UsageError, match="'f1' has 2 values"):
        dt.Runner(task, config(1, batch_size=8, monitor="f1"))
