"""A loss or a metric that reaches outside its arguments finds what it finds under Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_keras import X, Y, assert_alike, check, fitted, plainly, small, under_ours

WEIGHTS = np.linspace(0.5, 2, len(X), dtype="float32")


def test_a_weighted_mean_that_is_also_logged_is_trained_on_once(capsys):
    def program():
        inputs = keras.Input([3])
        heads = [keras.layers.Dense(2, kind, name=kind)(inputs) for kind in ("linear", "sigmoid")]
        model = keras.Model(inputs, heads)
        weighted = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
        model.compile(keras.optimizers.SGD(0.1), [weighted, "dice"])
        return fitted(model, X, [Y, np.float32(Y > 0)], sample_weight=[WEIGHTS, WEIGHTS**0])

    check(program, capsys)


def test_a_metric_that_the_model_does_not_hold_counts_every_example(capsys):
    def program():
        labels, inputs = keras.metrics.Sum(), keras.metrics.Mean()

        def loss(y, output):
            labels.update_state(y)
            return (y - output) ** 2

        def watched(x):
            inputs.update_state(x)
            return x

        model = small(keras.layers.Lambda(watched, lambda shape: shape), loss=loss)
        found = fitted(model, validation_data=(X, Y))
        return found, float(labels.result()), float(inputs.result())

    check(program, capsys)


def test_a_loss_that_adds_the_penalties_itself_gets_them_twice_as_in_keras(capsys):
    def program():
        def loss(y, output):
            return keras.losses.mean_squared_error(y, output) + sum(model.losses)

        model = small(keras.layers.Dense(2, kernel_regularizer="l2"), loss=loss)
        return fitted(model, validation_data=(X, Y))

    check(program, capsys)


@pytest.mark.parametrize("reads", ["rate", "weights"])
def test_a_metric_sees_the_model_after_the_update(reads):
    def program():
        def watched(y, output):
            if reads == "rate":
                return model.optimizer.learning_rate * tf.ones_like(y)
            return tf.reduce_sum(model.weights[0]) * tf.ones_like(y)

        schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
        model = small(optimizer=keras.optimizers.SGD(schedule), metrics=[watched])
        return fitted(model, validation_data=(X, Y))

    assert_alike(under_ours(program), plainly(program))
