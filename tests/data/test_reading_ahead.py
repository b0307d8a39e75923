"""A reader goes on into the next pass only where no hook can change what it would find there."""

import numpy as np
import pytest
import tensorflow as tf
from data.feeds import feed_of
from helpers import config, scalar_task, trained, w

import dist_train as dt


def in_a_variable(folder):
    value = tf.Variable(1.0)
    return tf.data.Dataset.range(4).map(lambda _: value.read_value()), value.assign


def in_python(folder):
    values = [1.0]

    def last(_):
        return tf.ensure_shape(tf.numpy_function(lambda: np.float32(values[-1]), [], "float32"), [])

    return tf.data.Dataset.range(4).map(last), values.append


def in_a_file(folder):
    def write(value):
        (folder / "values").write_text(f"{value}\n" * 4)

    write(1.0)
    return tf.data.TextLineDataset(str(folder / "values")).map(tf.strings.to_number), write


@pytest.mark.parametrize("make", [in_a_variable, in_python, in_a_file])
@pytest.mark.slow
def test_what_a_hook_changes_is_seen_in_the_next_pass(make, tmp_path):
    values, change = make(tmp_path)
    data = values.map(lambda x: (x, x))
    runner = dt.Runner(scalar_task(lambda: data, eval_data=data), config(batch_size=4, epochs=9))
    runner.train(1)
    assert (w(runner), runner.evaluate()["loss"]) == (-1, -1)
    change(3.0)
    assert runner.evaluate()["loss"] == -3
    runner.train(1)
    assert w(runner) == -4


def test_constant_data_is_read_through_and_evaluated_alike_each_time():
    def noisy():
        return tf.data.Dataset.range(7).shuffle(7).map(lambda _: (tf.random.uniform([]), 0.0))

    assert feed_of(noisy()).spans_epochs
    task = scalar_task([1, 2], eval_data=noisy())
    runner = trained(task, config(batch_size=2))
    assert len({runner.evaluate()["loss"] for _ in range(3)}) == 1
