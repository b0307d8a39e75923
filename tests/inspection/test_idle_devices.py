"""A step that can be cut is cut, and the edit that a message names does cut the others."""

import json
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_keras import X, Y, check, fitted, small
from drawn_models import Between, by_norm, with_gradient
from drawn_programs import Largest

layers, ops = keras.layers, keras.ops
TEXTS = ["a b c d e", "b", "", "", "c a", "e e d", "a", "d c", "b b b b", "", "e"]


def on_text(*rest, **options):
    tokens = layers.TextVectorization(vocabulary=list("abcde"), **options)
    model = keras.Sequential([keras.Input((), dtype="string"), tokens, *rest, layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    history, _ = fitted(model, tf.data.Dataset.from_tensor_slices((TEXTS, Y)).batch(8))
    return history, [weight.numpy() for weight in model.trainable_weights]


def masked_text():
    return on_text(layers.Embedding(7, 3, mask_zero=True), layers.GRU(2))


def unmasked_text(**options):
    return on_text(layers.Embedding(7, 3), layers.GlobalAveragePooling1D(), **options)


def second_derivative():
    class Physics(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            with tf.GradientTape() as outer:
                outer.watch(x)
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    u = self(x)[:, 0]
                first, _, _ = tf.unstack(inner.gradient(u, x), axis=1)
                slope = tf.gather(tf.concat([x[:, :1], first[:, None]], 1), [1], axis=1)[:, 0]
            return tf.reduce_mean((outer.gradient(slope, x)[:, 1:2] - y[:, :1]) ** 2)

    return fitted(small(kind=Physics))


def among_five_nearest(y, output):
    nearest = tf.math.top_k(y @ tf.transpose(output), 5).indices
    return tf.cast(tf.reduce_any(nearest == tf.range(tf.shape(y)[0])[:, None], 1), "float32")


def contrastive(y, output):
    return keras.losses.categorical_crossentropy(tf.eye(8), y @ tf.transpose(output), True)


def stateful(rows=1):
    model = keras.Sequential([keras.Input((3, 1), rows), layers.SimpleRNN(2, stateful=True)])
    model.compile("sgd", "mse")
    examples = tf.data.Dataset.from_tensor_slices((X[:8, :, None], Y[:8]))
    return fitted(model, examples.batch(rows, drop_remainder=True))


def squeezing(rows):
    """Some micro-batches have one example, though no batch does."""

    def loss(y, output):
        errors = tf.squeeze((output - y)[:, :, None, None] * [[1.0], [2.0], [3.0]])
        return tf.reduce_mean(tf.reduce_sum(errors, 1) ** 2)

    return fitted(small(loss=loss), X[:rows], Y[:rows], batch_size=min(rows, 8))


class LatestLargest(Largest):
    def update_state(self, y, output, sample_weight=None):
        self.most.assign(ops.max(output))


def mixing_in_validation():
    layer = layers.Lambda(lambda x, training=False: x if training else centred(x))
    return fitted(small(layer), validation_data=(X, Y))


def drawing_in_the_trace(draw):
    return fitted(small(layers.Lambda(lambda x: x * draw())))


def level_of_run(program, capsys, workdir, level):
    said = check(program, capsys, level.replace("gathered", "cut"), workdir=workdir)
    assert json.loads((workdir / "fit-001/run.json").read_text())["level"] == level
    return said


SCRIPTS = {
    "masked text of any length": ("cut", masked_text),
    "a sliced gradient under a second tape": ("cut", second_derivative),
    "a top-5 metric": (
        "gathered",
        lambda: fitted(small(metrics=[among_five_nearest]), X[:8], Y[:8]),
    ),
    "a loss that names its batch size": (
        "gathered",
        lambda: fitted(small(loss=contrastive), X[:8], Y[:8], validation_data=(X[3:], Y[3:])),
    ),
    "a squeeze of a short batch's pieces": ("cut", lambda: squeezing(11)),
    "a squeeze of single examples": ("cut", lambda: squeezing(4)),
    "the latest batch's maximum": ("gathered", lambda: fitted(small(metrics=[LatestLargest()]))),
    "a Lambda that mixes examples in validation": ("uncut", mixing_in_validation),
    "a draw by Python": ("uncut", lambda: drawing_in_the_trace(lambda: random.choice([2.0]))),
    "a draw by NumPy": ("uncut", lambda: drawing_in_the_trace(lambda: np.random.uniform(2, 2))),
    "a stateful layer on single rows": ("uncut", stateful),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gets_the_highest_level_that_is_exact(name, capsys, tmp_path):
    level, program = SCRIPTS[name]
    level_of_run(program, capsys, tmp_path, level)


def centred(x):
    return x - tf.reduce_mean(x, 0)


def with_step(loss=lambda y, output: tf.reduce_mean((y - output) ** 2), edit=list, **options):
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                value = loss(data[1], self(data[0], training=True))
            gradients = edit(tape.gradient(value, self.trainable_weights))
            self.optimizer.apply(gradients, self.trainable_weights)
            return {"error": value}

    return fitted(small(kind=Own, **options), X[:8], Y[:8])


def with_compute_loss(loss):
    class Own(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return loss(y, y_pred)

    return fitted(small(kind=Own))


def spread(y, output):
    return ops.std(y - output)


def clipping():
    return keras.optimizers.SGD(0.1, global_clipnorm=0.05)


def centred_in_the_pipeline():
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    return fitted(small(), data.map(lambda x, y: (layers.Lambda(centred)(x), y)))


def stateless():
    model = keras.Sequential([keras.Input((3, 1)), layers.SimpleRNN(2)])
    model.compile("sgd", "mse")
    return fitted(model, X[:, :, None], Y)


# Each has words from the advice, a script that gets that advice, and the script with it followed.
ADVICE = {
    "output_sequence_length": (unmasked_text, lambda: unmasked_text(output_sequence_length=5)),
    "Compare examples in the loss": (
        lambda: fitted(small(layers.Lambda(centred))),
        lambda: fitted(small(loss=lambda y, output: (y - centred(output)) ** 2)),
    ),
    "in the data's pipeline": (
        lambda: fitted(small(layers.Lambda(centred))),
        centred_in_the_pipeline,
    ),
    "To clip, give the optimizer": (
        lambda: fitted(small(Between(with_gradient(by_norm)))),
        lambda: fitted(small(Between(), optimizer=clipping())),
    ),
    "To clip them, give the optimizer": (
        lambda: with_step(edit=lambda each: tf.clip_by_global_norm(each, 0.05)[0]),
        lambda: with_step(optimizer=clipping()),
    ),
    "to compute_loss": (lambda: with_step(spread), lambda: with_compute_loss(spread)),
    "from tf.shape": (
        lambda: with_step(lambda _, out: tf.reduce_mean(out * tf.ones((8, 2)))),
        lambda: with_step(lambda _, out: tf.reduce_mean(out * tf.ones(tf.shape(out)))),
    ),
    "drop stateful=True": (lambda: stateful(4), stateless),
}


@pytest.mark.slow
@pytest.mark.parametrize("advice", ADVICE)
def test_following_the_advice_uses_every_device(advice, capsys):
    before, after = ADVICE[advice]
    assert advice in check(before, capsys, "uncut")
    check(after, capsys, "cut")
