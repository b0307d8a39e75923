"""The arguments of `compile` and `fit`, and Keras's global settings, mean what they do in Keras."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_keras import ONES, QUIET, ZEROS, X, Y, check, fitted, line, small, under_ours

from dist_train.compat import xla
from dist_train.engine import autotune

callbacks = keras.callbacks


def recorder(events):
    def on(name):
        def note(*given, logs=None):
            events.append([name, *(value for value in given if isinstance(value, int))])
            events.append(dict(logs or next((v for v in given if isinstance(v, dict)), {})))

        return note

    stages = "train", "epoch", "train_batch", "test", "test_batch"
    names = [f"on_{stage}_{end}" for stage in stages for end in ("begin", "end")]
    return callbacks.LambdaCallback(**{name: on(name) for name in names})


def test_batch_events_have_the_numbers_of_steps_per_execution(capsys):
    def program():
        events, model = [], small(steps_per_execution=3)
        options = {"validation_data": (X, Y), "callbacks": [recorder(events)]}
        return fitted(model, batch_size=3, **options), events

    check(program, capsys, log_every=2)


def test_a_callback_stops_an_evaluation(capsys):
    def program():
        model = small()
        stop = lambda *_, **__: setattr(model, "stop_evaluating", True)  # noqa: E731
        stopping = callbacks.LambdaCallback(on_test_batch_end=stop)
        return fitted(model, validation_data=(X, Y), callbacks=[stopping])

    check(program, capsys)


class Rolling(keras.utils.PyDataset):
    def __init__(self, events):
        super().__init__()
        self.events, self.x = events, X

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.x[6 * index :][:6], Y[6 * index :][:6]

    def on_epoch_begin(self):
        self.events.append("data begins")

    def on_epoch_end(self):
        self.events.append("data ends")
        self.x = np.roll(self.x, 1, 0)


def test_a_py_dataset_hears_of_each_epoch_and_each_validation(capsys):
    def program():
        events = []
        options = {"validation_data": Rolling(events), "callbacks": [recorder(events)]}
        return fitted(small(), Rolling(events), **options), events

    check(program, capsys)


def generator():
    return ((X[n : n + 4], Y[n : n + 4]) for n in (0, 4, 8))


def generated():
    spec = tf.TensorSpec([None, 3]), tf.TensorSpec([None, 2])
    return tf.data.Dataset.from_generator(generator, output_signature=spec)


def wide_step():
    class Own(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return tf.cast(tf.reduce_mean((y - tf.cast(y_pred, "float64")) ** 2), "float32")

    return fitted(small(kind=Own), tf.data.Dataset.from_tensors((X, np.float64(Y))))


def unlisted_metric():
    class Own(keras.Sequential):
        metrics = property(lambda self: [self._loss_tracker])

    model = small(kind=Own, metrics=["mae"])
    return fitted(model), model._compile_metrics.result()


CALLS = {
    "numpy numbers": lambda: fitted(small(), batch_size=np.int64(4), epochs=np.int32(2)),
    "all steps": lambda: fitted(small(), generated(), steps_per_epoch=-1, epochs=1),
    "a generator that runs out": lambda: fitted(small(), generator()),
    "a generator beside arrays": lambda: fitted(small(), generated(), validation_data=(X, Y)),
    "shuffled within batches": lambda: fitted(small(), shuffle="batch"),
    "float64 in a dataset": wide_step,
    "a metric that is not reset": unlisted_metric,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_means_what_it_does_in_keras(name, tmp_path, capsys):
    check(CALLS[name], capsys, workdir=tmp_path)


def test_keras_limits_on_epochs_and_steps_hold(capsys):
    keras.config.set_max_epochs(2)
    keras.config.set_max_steps_per_epoch(2)
    try:
        check(lambda: fitted(small(), batch_size=2, epochs=5, validation_data=(X, Y)), capsys)
    finally:
        keras.config.set_max_epochs(None)
        keras.config.set_max_steps_per_epoch(None)


def test_backup_and_restore_goes_on_from_its_epoch(tmp_path, capsys):
    def program():
        def fail(epoch, logs):
            assert epoch < 2

        failing = callbacks.LambdaCallback(on_epoch_begin=fail)
        with pytest.raises(AssertionError):
            fitted(
                small(), epochs=4, callbacks=[callbacks.BackupAndRestore(tmp_path / "b"), failing]
            )
        model = small()
        model.optimizer.build(model.trainable_weights)
        return fitted(model, epochs=4, callbacks=[callbacks.BackupAndRestore(tmp_path / "b")])

    check(program, capsys)


def test_a_run_of_nans_is_reported_as_nan(capsys):
    def program():
        stopping = [callbacks.TerminateOnNaN()]
        return line().fit(ONES * np.nan, ZEROS, epochs=3, callbacks=stopping, **QUIET).history

    check(program, capsys)


@pytest.mark.parametrize("asked", [False, True])
def test_the_jit_compile_of_compile_is_obeyed(asked):
    with xla.recording() as compiled:
        under_ours(lambda: fitted(line(jit_compile=asked), ONES, ZEROS), jit_compile="auto")
    assert bool(compiled) == asked


@pytest.mark.parametrize("kind", ["fixed", "fixed without a seed", "cached"])
def test_held_out_examples_of_a_dataset_are_never_trained_on(kind):
    def program():
        ids = tf.data.Dataset.range(16).map(lambda n: n + tf.cast(tf.random.uniform([]), "int64"))
        if kind == "cached":
            ids = ids.shuffle(16).cache()
        else:
            ids = ids.shuffle(16, 5 if kind == "fixed" else None, reshuffle_each_iteration=False)
        model = keras.Sequential([keras.layers.Embedding(16, 1, "zeros")])
        model.compile("sgd", "mse")
        train, held_out = (
            part.map(lambda n: (n, 1.0)).batch(4) for part in (ids.skip(8), ids.take(8))
        )
        model.fit(train, epochs=2, validation_data=held_out, **QUIET)
        return set(np.flatnonzero(model.get_weights()[0])), {int(n) for n in ids.skip(8)}

    trained, meant = under_ours(program)
    assert trained == meant


def test_a_map_may_hold_imported_functions():
    def augment(image, y):
        image = tf.image.random_flip_left_right(tf.image.random_crop(image, (3, 1, 1)))
        return tf.reshape(image, [3]), y

    data = tf.data.Dataset.from_tensor_slices((X[..., None, None], Y)).map(augment).batch(8)
    ours = under_ours(lambda: fitted(small(), data), fallback=False)[0]
    keras.utils.set_random_seed(0)
    assert ours["loss"] == pytest.approx(fitted(small())[0]["loss"], 1e-5)


def test_arrays_do_not_change_how_the_next_call_reads_a_generator():
    def shuffled():
        for rows in np.random.permutation(8).reshape(2, 4):
            yield rows, np.ones(4, "float32")

    def program():
        with mock.patch.object(autotune, "MEASURE_FROM_UPDATES", 0):  # As in a long run.
            fitted(small())
        model = keras.Sequential([keras.layers.Embedding(8, 1, "zeros")])
        model.compile(keras.optimizers.SGD(4.0), lambda _, output: -output)
        spec = tf.TensorSpec([4], tf.int64), tf.TensorSpec([4])
        data = tf.data.Dataset.from_generator(shuffled, output_signature=spec)
        return fitted(model, data, epochs=3)[1][0]

    assert under_ours(program).ravel().tolist() == [3] * 8
