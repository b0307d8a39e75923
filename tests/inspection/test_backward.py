"""Gradients that are not a plain derivative, and the levels that they get, against plain Keras."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_keras import X, Y, check, fitted, small
from drawn_models import Between, by_norm, by_value, with_gradient
from drawn_programs import Stepping

layers, ops = keras.layers, keras.ops


def in_a_branch(x):
    return tf.cond(tf.random.uniform([]) < 2, lambda: with_gradient(by_norm)(x), lambda: x)


@tf.custom_gradient
def error_with_its_gradient(difference):
    count = tf.cast(tf.size(difference), "float32")
    return tf.reduce_mean(difference**2), lambda dy: dy * 2 * difference / count


def with_a_stopped_divisor(y, output):
    """Its value is a plain sum, and its gradient is not."""
    size = tf.reduce_sum(output**2)
    return tf.reduce_sum((y - output) ** 2) * size / tf.stop_gradient(size)


class Recording(keras.Layer):
    def build(self):
        self.squares = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        def backward(dy):
            self.squares.assign_add(tf.reduce_sum(dy**2))
            return dy

        return with_gradient(backward)(x)


class Gated(keras.Layer):
    def build(self):
        self.gate = self.add_weight((3,), "zeros")

    def call(self, x):
        rows = ops.shape(x)[0]
        return (
            x + self.gate * x * (rows if isinstance(rows, int) else tf.cast(rows, x.dtype)) ** 0.5
        )


MODELS = {
    "a reversed gradient": ("cut", lambda: small(Between(with_gradient(lambda dy: -0.5 * dy)))),
    "a rounded kernel": (
        "cut",
        lambda: small(Between(on_kernel=with_gradient(lambda dy: dy, tf.round))),
    ),
    "silu, recomputed": ("cut", lambda: small(Between(tf.recompute_grad(tf.nn.silu)))),
    "a loss with its own gradient": (
        "cut",
        lambda: small(loss=lambda y, output: error_with_its_gradient(output - y)),
    ),
    "compute_average_loss": (
        "cut",
        lambda: small(loss=lambda y, out: tf.nn.compute_average_loss(keras.losses.huber(y, out))),
    ),
    "a clip by value": ("gathered", lambda: small(Between(with_gradient(by_value)))),
    "a clip by norm in the loss": (
        "gathered",
        lambda: small(loss=lambda y, output: (y - with_gradient(by_norm)(output)) ** 2),
    ),
    "a clip by norm": ("uncut", lambda: small(Between(with_gradient(by_norm)))),
    "one of TensorFlow's functions": (
        "uncut",
        lambda: small(Between(with_gradient(tf.math.l2_normalize))),
    ),
    "a gradient that is recorded": ("uncut", lambda: small(layers.Dense(3), Recording())),
    "a gate before a factor from the batch's size": ("uncut", lambda: small(Gated())),
    "a clip in a branch": ("uncut", lambda: small(Between(in_a_branch))),
    "a clip of the kernel's": ("uncut", lambda: small(Between(on_kernel=with_gradient(by_value)))),
    "a clip below a penalty": (
        "uncut",
        lambda: small(Between(with_gradient(by_value), penalty=True)),
    ),
    "a centred gradient": (
        "uncut",
        lambda: small(Between(with_gradient(lambda dy: dy - tf.reduce_mean(dy, 0)))),
    ),
    "a clip in a step of its own": (
        "uncut",
        lambda: stepping(Between(with_gradient(by_value)), "mse"),
    ),
    "a stopped divisor": ("uncut", lambda: stepping(layers.Dense(3), with_a_stopped_divisor)),
}


def stepping(layer, loss):
    x = keras.Input((3,))
    model = Stepping(x, layers.Dense(2)(layer(x)))
    model.compile(keras.optimizers.SGD(0.01), loss)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_the_weights_are_those_of_keras_at_the_highest_level_that_is_exact(name, capsys, tmp_path):
    level, build = MODELS[name]
    check(lambda: fitted(build()), capsys, level.replace("gathered", "cut"), workdir=tmp_path)
    assert json.loads((tmp_path / "fit-001/run.json").read_text())["level"] == level


def test_one_device_gives_a_custom_gradient_the_upstream_gradient_of_the_mean(capsys):
    check(lambda: fitted(MODELS["a clip by value"][1]()), capsys, replicas=1, k=1)


def test_weights_that_cancel_within_a_micro_batch_still_count(capsys):
    def program():
        model = small(loss=keras.losses.MeanSquaredError(reduction="mean_with_sample_weight"))
        return fitted(model, X, Y, sample_weight=np.float32([2, 1, 1, 2, 3, 1, 1, 1, 1, -1, 1]))

    check(program, capsys, replicas=2, k=1)
