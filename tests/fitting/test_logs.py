"""The logs of `fit` have Keras's values, in Keras's order."""

import keras
import pytest
import tensorflow as tf
from against_keras import X, Y, assert_alike, fitted, plainly, small, under_ours


def test_every_event_lists_its_logs_in_keras_order():
    def program():
        seen = []

        class Listing(keras.callbacks.Callback):
            def note(self, *arguments, logs=None):
                seen.append(list(arguments[-1] if logs is None else logs))

            on_train_batch_end = on_test_batch_end = on_test_end = on_epoch_end = note

        model = small(metrics=[keras.metrics.MeanAbsoluteError(name) for name in ("z", "a")])
        callbacks = [keras.callbacks.LearningRateScheduler(lambda _, rate: rate), Listing()]
        history, _ = fitted(model, validation_data=(X, Y), callbacks=callbacks)
        return list(history), seen

    assert under_ours(program) == plainly(program)


def test_a_compiled_metric_may_return_a_dict():
    class Two(keras.metrics.MeanAbsoluteError):
        def result(self):
            return {"single": super().result(), "twice": 2 * super().result()}

    def program():
        return fitted(small(metrics=[Two()]), validation_data=(X, Y))

    assert_alike(under_ours(program), plainly(program))


@pytest.mark.parametrize(
    "reshape",
    [
        lambda hidden: tf.reshape(tf.reduce_mean(hidden), [1]),
        tf.transpose,
        lambda hidden: tf.concat([hidden, hidden], 0),
    ],
    ids=["one value", "time first", "two rows for each example"],
)
def test_the_loss_of_an_output_with_another_leading_size_is_logged_as_in_keras(reshape):
    def program():
        inputs = keras.Input((3,))
        first = keras.layers.Dense(2, name="first")(inputs)
        model = keras.Model(inputs, [first, keras.layers.Lambda(reshape, name="second")(first)])
        model.compile("sgd", ["mse", lambda _, output: tf.reduce_mean(output**2)])
        return fitted(model, X, [Y, Y], validation_data=(X, [Y, Y]))

    assert_alike(under_ours(program), plainly(program))
