"""`fit` borrows a script's model, and nothing of ours is in the way of the script's own code."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_keras import ONES, QUIET, ZEROS, X, Y, check, fitted, line, small, under_ours
from helpers import config

import dist_train as dt
from dist_train.fitting import script

callbacks = keras.callbacks


@pytest.mark.core
def test_a_model_is_saved_loaded_and_evaluated_under_xla(tmp_path):
    def program():
        model = line(jit_compile=True)
        model.fit(ONES, ZEROS, callbacks=[callbacks.ModelCheckpoint(tmp_path / "m.keras")], **QUIET)
        loaded = keras.saving.load_model(tmp_path / "m.keras")
        return [each.evaluate(ONES, ZEROS, verbose=0) for each in (model, loaded)]

    np.testing.assert_allclose(under_ours(program), [[0.64, 0.8]] * 2, 1e-6)


def test_a_script_trains_without_fit_before_and_after_it(capsys):
    def program():
        model = small(optimizer=keras.optimizers.Adam(0.1), metrics=["mae"])
        found = [model.train_on_batch(X, Y), fitted(model)]
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(X) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights))
        assert all(type(v.value) is type(tf.Variable(0)) for v in model.variables)
        return found, model.train_on_batch(X, Y), model.get_weights()

    check(program, capsys)


def test_keras_is_reset_between_models_and_keeps_the_configs_precision():
    def program():
        for _ in range(2):
            keras.backend.clear_session()
            model = line()
            model.fit(ONES, ZEROS, **QUIET)
            yield model.layers[0].compute_dtype, round(float(model.get_weights()[0][0, 0]), 2)

    found = under_ours(lambda: list(program()), precision="mixed_bfloat16")
    assert found == [("bfloat16", 0.8)] * 2
    assert keras.config.dtype_policy().name == "float32"


@pytest.mark.parametrize("devices", [1, 2])
def test_a_scripts_own_strategy_is_used(devices, capsys):
    names = [f"/CPU:{n}" for n in range(3, 3 + devices)]
    strategy = tf.distribute.MirroredStrategy(names, tf.distribute.ReductionToOneDevice())

    def program():
        with strategy.scope():
            model = line()
            first = model.fit(ONES, ZEROS, **QUIET).history["loss"]
        second = model.fit(ONES, ZEROS, **QUIET).history["loss"]
        copies = strategy.experimental_local_results(model.weights[0].value)
        return [*first, *second, *(float(copy[0, 0]) for copy in copies)], model

    found, model = under_ours(program)
    assert found == pytest.approx([1, 0.64, *[0.64] * devices])
    assert model.evaluate(ONES, ZEROS, verbose=0) == pytest.approx([0.64**2, 0.64])
    said = capsys.readouterr().err
    assert ("uses 1 of the run's 2 devices" in said) == (devices == 1) and "loop" not in said


@pytest.mark.core
def test_a_saved_models_variables_are_trained_once(tmp_path, capsys):
    line().export(tmp_path, verbose=False)

    def program():
        model = keras.Sequential([keras.Input((1,)), keras.layers.TFSMLayer(tmp_path)])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return fitted(model, ONES, ZEROS)

    check(program, capsys)


def test_variables_outside_the_model_are_shared_with_the_replicas(capsys):
    def program():
        factor, seen = tf.Variable(1.0), tf.Variable(0, dtype=tf.int64)
        halve = tf.function(lambda: factor.assign(factor / 2))
        halve()  # It is traced before the loan, and so writes through a captured handle.

        def loss(y, output):
            seen.assign_add(tf.shape(y, tf.int64)[0])
            return factor * tf.reduce_mean((y - output) ** 2, 1)

        each = callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: halve())
        return fitted(small(loss=loss), callbacks=[each]), seen.numpy(), factor.numpy()

    check(program, capsys)


def test_a_steps_own_optimizer_and_its_schedules_variable_are_borrowed(capsys):
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"error": loss}

    def program():
        rate = tf.Variable(0.05)
        with tf.distribute.get_strategy().scope():
            model = small(kind=Own, optimizer=keras.optimizers.Adam(lambda: 1.0 * rate))
            return fitted(model), model.optimizer.iterations.numpy()

    check(program, capsys, jit_compile=True)


class Confusion(keras.Metric):
    def __init__(self):
        super().__init__(name="count")
        self.matrix = self.add_variable((2, 2), "zeros")

    def update_state(self, y, output, sample_weight=None):
        pairs = (tf.argmax(each, 1) for each in (y, output))
        self.matrix.assign_add(tf.math.confusion_matrix(*pairs, 2, dtype=tf.float32))

    def result(self):
        return tf.reduce_sum(self.matrix)


@pytest.mark.parametrize("validates", [False, True])
def test_callbacks_read_merged_metrics_and_their_writes_reach_every_replica(validates, capsys):
    def program():
        metric, found = Confusion(), []
        model = small(metrics=[metric])

        def look(*_, **__):
            found.append([metric.matrix.numpy(), model.predict(X[:2], verbose=0)])
            model.set_weights([0.9 * weight for weight in model.get_weights()])

        def reset(batch, logs):
            metric.matrix.assign_add(tf.eye(2) * batch)

        looking = callbacks.LambdaCallback(on_epoch_end=look, on_train_batch_end=reset)
        held_out = (X[:5], Y[:5]) if validates else None
        return fitted(model, callbacks=[looking], validation_data=held_out), found, metric.result()

    check(program, capsys)


def test_handing_back_copies_only_what_a_callback_uses(monkeypatch):
    written, kind = [], type(tf.Variable(0))
    assign = kind.assign

    def noting(variable, *arguments, **options):
        written.append(variable.name)
        return assign(variable, *arguments, **options)

    class Watching(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            monkeypatch.setattr(kind, "assign", noting)
            assert logs["loss"] > 0 and float(self.model.optimizer.learning_rate) > 0

    under_ours(lambda: fitted(small(), callbacks=[Watching()]))
    assert any("learning_rate" in name for name in written)
    assert not any("kernel" in name or "bias" in name for name in written)


def test_the_model_is_handed_back_after_an_exception():
    def program():
        model = line()
        with pytest.raises(ZeroDivisionError):
            failing = callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
            model.fit(ONES, ZEROS, epochs=3, callbacks=[failing], **QUIET)
        return float(model.metrics[0].result()), *model.evaluate(ONES, ZEROS, verbose=0)

    assert under_ours(program) == pytest.approx((1, 0.64, 0.8))


@pytest.mark.parametrize("event", ["on_train_begin", "on_epoch_begin", "on_train_batch_begin"])
def test_freezing_a_layer_before_the_first_batch_takes_effect(event, capsys):
    def program():
        model = small()
        freeze = lambda *_, **__: setattr(model.layers[0], "trainable", False)  # noqa: E731
        return fitted(model, X[:8], Y[:8], callbacks=[callbacks.LambdaCallback(**{event: freeze})])

    check(program, capsys)


def test_a_callback_compiles_the_model_again_and_a_rerun_repeats_that(tmp_path, capsys):
    def program():
        model = small()
        model.layers[0].trainable = False

        def next_phase(epoch, logs):
            if epoch == 1:
                model.layers[0].trainable = True
                model.compile(keras.optimizers.Adam(0.05), "mae")
                model.make_train_function()

        phases = callbacks.LambdaCallback(on_epoch_end=next_phase)
        return fitted(model, epochs=4, validation_data=(X, Y), callbacks=[phases])

    for _ in range(2):
        check(program, capsys, workdir=tmp_path)


def test_a_model_from_outside_any_scope_trains_and_one_from_a_scope_keeps_its_config(tmp_path):
    outside = line()
    with dt.scope(config(2, 2, workdir=tmp_path)):
        inside = line()
    for model in (outside, inside):
        assert not list(tmp_path.iterdir())
        dt.fit(model, ONES, ZEROS, verbose=0)
        assert model.get_weights()[0] == pytest.approx(0.8)
    assert (tmp_path / "fit-001/run.json").exists()


def test_devices_are_left_to_the_script_until_it_calls_fit(monkeypatch):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: pytest.fail("too early"))
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    with script.routed(dt.Config()):
        monkeypatch.undo()
        assert line().fit(ONES, ZEROS, **QUIET).history["loss"] == [1]
