"""Each script trains at the first level that is right, and gives plain Keras's result."""

import json
import re
import signal

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from against_keras import X, Y, assert_alike, check, fitted, plainly, small, under_ours
from drawn_programs import Batches, Stepping

import dist_train as dt
from dist_train.engine.engine import Engine
from dist_train.inspection.graphs import nodes

layers = keras.layers
PADDED = np.concatenate([X[:8]] * 2), np.concatenate([np.abs(Y[:8]), np.maximum(Y[:8], 0)])


def masked_mean(y, output):
    mask = tf.cast(y > 0, tf.float32)
    return tf.reduce_sum((y - output) ** 2 * mask) / tf.reduce_sum(mask)


def with_step(loss):
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                value = loss(data[1], self(data[0], training=True))
            self.optimizer.apply(
                tape.gradient(value, self.trainable_weights), self.trainable_weights
            )
            return {"error": value}

    return small(kind=Own)


def batches(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(8)


def level_in(workdir):
    return json.loads((workdir / "fit-001/run.json").read_text())["level"]


def largest_errors(y, output):
    return tf.reduce_mean(tf.math.top_k(tf.reduce_sum((y - output) ** 2, 1), 5).values)


def ragged():
    inputs = keras.Input((None,), dtype="int32", ragged=True)
    pooled = layers.Lambda(lambda v: tf.reduce_mean(tf.cast(v, "float32"), 1)[:, None], (1,))
    model = keras.Model(inputs, layers.Dense(2)(pooled(inputs)))
    model.compile("adam", "mse")
    return fitted(model, tf.ragged.constant([[1] * (1 + n % 3) for n in range(11)]), Y)


def float8():
    model = small()
    model.quantize("float8")
    model.compile("sgd", "mse")
    return fitted(model)


def stateful():
    model = keras.Sequential([keras.Input((3, 1), 4), layers.SimpleRNN(2, stateful=True)])
    model.compile("sgd", "mse")
    return fitted(model, X[:8, :, None], Y[:8], batch_size=4)


def unlabelled_beside_labelled():
    class Both(keras.Sequential):
        def train_step(self, data):
            unlabelled, x, y = data
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self(unlabelled) ** 2) + tf.reduce_mean((self(x) - y) ** 2)
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"error": loss}

    return fitted(small(kind=Both), tf.data.Dataset.from_tensors((X, X[:4], Y[:4])))


def ctc():
    model = keras.Sequential([keras.Input((3,)), layers.Reshape((3, 1)), layers.Dense(4)])
    model.compile("sgd", keras.losses.CTC())
    return fitted(model, X, np.int32(Y > 0) + 1)


def centred(x):
    return x - tf.reduce_mean(x, 0)


def eager_loss(y, output):
    return (y - output) ** 2 * float(y.numpy().max())


SCRIPTS = {
    "a masked mean": ("gathered", lambda: fitted(small(loss=masked_mean), batches(*PADDED))),
    "ctc": ("gathered", ctc),
    "a masked mean in a step": ("uncut", lambda: fitted(with_step(masked_mean), batches(*PADDED))),
    "a step that names its batch size": (
        "uncut",
        lambda: fitted(with_step(lambda _, out: tf.reduce_mean(out * tf.ones((8, 2)))), *PADDED),
    ),
    "the five largest errors": ("gathered", lambda: fitted(small(loss=largest_errors), *PADDED)),
    "a layer that mixes examples": ("uncut", lambda: fitted(small(layers.Lambda(centred)))),
    "a stateful layer": ("uncut", stateful),
    "members of two lengths": ("uncut", unlabelled_beside_labelled),
    "eager code": ("keras", lambda: fitted(small(loss=eager_loss, run_eagerly=True))),
    "ragged input": ("keras", ragged),
    "float8": ("keras", float8),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_takes_the_first_level_that_is_right(name, tmp_path, capsys):
    level, program = SCRIPTS[name]
    said = check(program, capsys, level.replace("gathered", "cut"), workdir=tmp_path)
    assert level_in(tmp_path) == level
    if level in ("uncut", "keras"):
        assert (
            said.count("warning: ") == len(re.findall("the other stays idle|op by op", said)) == 1
        )
        assert re.search(r"/tests/.*\.py:\d+", said)


def test_a_step_that_clips_its_gradients_is_spread_over_the_replicas(monkeypatch, capsys):
    class Clipping(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0], training=True) - data[1]) ** 2)
            gradients, norm = tf.clip_by_global_norm(tape.gradient(loss, self.weights), 0.1)
            self.optimizer.apply(gradients, self.weights)
            return {"norm": norm}

    built, prepare = [], Engine.prepare
    monkeypatch.setattr(
        Engine, "prepare", lambda e, *a: (prepare(e, *a), built.append(e.train_loop))
    )
    said = check(lambda: fitted(small(kind=Clipping)), capsys, "uncut")
    assert said.count("warning: ") == said.count("op by op") == 1
    products = [node for node in nodes(built[-1].update_graph) if node.op == "MatMul"]
    assert {node.device[-5:] for node in products} >= {"CPU:0", "CPU:1"}


def test_the_message_names_the_line_that_mixes_examples_and_the_edit(capsys):
    under_ours(SCRIPTS["a layer that mixes examples"][1])
    line = f"{__file__}:{centred.__code__.co_firstlineno + 1}"
    assert re.search(f"{line}.*Compare examples in the loss", capsys.readouterr().err)


@pytest.mark.parametrize("name", ["a stateful layer", "eager code"])
def test_without_fallback_the_last_two_levels_are_refused(name):
    with pytest.raises(dt.UsageError, match="fallback=False"):
        under_ours(SCRIPTS[name][1], fallback=False)


@pytest.mark.parametrize("level", ["uncut", "keras"])
def test_the_last_two_levels_resume_and_are_restored(level, tmp_path, capsys):
    def program(stops=False):
        def note(epoch, logs):
            print(epoch)
            if stops and epoch == 2:
                signal.raise_signal(signal.SIGTERM)

        callbacks = [
            keras.callbacks.LambdaCallback(on_epoch_begin=note),
            keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2),
        ]
        model = small(layers.Lambda(centred), run_eagerly=level == "keras")
        return fitted(model, epochs=4, callbacks=callbacks, validation_data=(X, Y))

    expected = plainly(program)
    with pytest.raises(dt.Interrupted):
        under_ours(lambda: program(stops=True), workdir=tmp_path)
    # A step that runs eagerly cannot be compared, so a finished call of one trains anew.
    for epochs in ([3], [0, 1, 2, 3]) if level == "keras" else ([3], []):
        capsys.readouterr()
        assert_alike(under_ours(program, workdir=tmp_path), expected)
        assert list(map(int, capsys.readouterr().out.split())) == epochs
        assert level_in(tmp_path) == level


def test_a_loss_that_is_not_reduced_has_kerass_logs(capsys):
    class Unreduced(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return tf.reduce_mean((y - y_pred) ** 2, 1)

    def program():
        stock = small(loss=keras.losses.MeanSquaredError(reduction=None))
        return [fitted(model, validation_data=(X, Y)) for model in (stock, small(kind=Unreduced))]

    check(program, capsys)


def test_keras_loses_no_batch_and_no_event_to_our_attempt(capsys):
    def program():
        events, model = [], small()
        model.trainable = False
        model.compile("sgd", "mse")
        noting = keras.callbacks.LambdaCallback(
            on_train_begin=lambda _: events.append("train"),
            on_epoch_begin=lambda epoch, _: events.append(epoch),
        )
        data = ((X[n : n + 2], Y[n : n + 2]) for n in range(10))
        return fitted(model, data, steps_per_epoch=3, callbacks=[noting]), events

    check(program, capsys, "keras")


def test_a_py_dataset_hears_of_each_epoch_once_though_we_began_on_it(capsys):
    def program():
        model, data = small(), Batches([(X[n : n + 2], Y[n : n + 2]) for n in range(5)])
        model.trainable = False
        model.compile("sgd", "mse")
        return fitted(model, data, steps_per_epoch=1), data.batches[0]

    check(program, capsys, "keras")


def test_a_recurrent_layer_in_a_step_of_its_own_is_cut(capsys):
    def program():
        x = keras.Input((3,))
        model = Stepping(x, layers.SimpleRNN(2)(layers.Reshape((3, 1))(x)))
        model.compile("sgd", "mse")
        return fitted(model)

    check(program, capsys)


@pytest.mark.parametrize("k", [1, 2])
def test_a_gathered_loss_takes_a_batch_that_is_larger_than_the_first(capsys, tmp_path, k):
    def program():
        data = ((X[:rows], Y[:rows]) for rows in (3, 2, 11, 1))
        return fitted(small(loss=lambda y, output: keras.ops.std(y - output)), data, epochs=1)

    check(program, capsys, k=k, workdir=tmp_path)
    assert level_in(tmp_path) == "gathered"


def test_a_models_own_layer_gets_a_sparse_matrix_as_keras_gives_it(capsys):
    class Densifying(keras.Layer):
        def call(self, x):
            return tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else 2 * x

    def program():
        return fitted(small(Densifying()), scipy.sparse.csr_matrix(X), Y, batch_size=8)

    check(program, capsys, "keras")


def test_a_scripts_own_error_is_the_one_that_keras_raises(capsys):
    with pytest.raises(ValueError, match="Data cardinality is ambiguous"):
        under_ours(lambda: fitted(small(), X, Y[:5]))
    assert not capsys.readouterr().err


def test_keras_validates_where_the_model_has_an_evaluate_of_its_own(capsys):
    class Own(keras.Sequential):
        def evaluate(self, *arguments, **options):
            return super().evaluate(*arguments, **options) | {"bonus": 1.0}

    check(lambda: fitted(small(kind=Own), validation_split=0.3), capsys)
