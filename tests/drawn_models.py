"""Draws a model from a seed that is aimed at the proofs: it draws, masks, and replaces gradients.

A model's random choice is of one of three kinds, each with its own comparison with plain Keras:

- `sure`: it almost surely comes out true, though not for a constant. The weights must match.
- `coin`: one toss for the batch. One update must give one of Keras's two results.
- `noise`: a toss for each position. The losses of many batches must have Keras's distribution.
"""

import contextlib
import io
import random
import warnings

import keras
import numpy as np
import scipy.stats
import tensorflow as tf
from against_keras import assert_alike, level_of, plainly, under_ours
from drawn_programs import Stepping

layers, ops = keras.layers, keras.ops
LENGTH, WORDS, WIDTH = 24, 9, 4


def with_gradient(backward, forward=tf.identity):
    return tf.custom_gradient(lambda x: (forward(x), backward))


def by_norm(dy):
    return tf.clip_by_norm(dy, 0.05)


def by_value(dy):
    return tf.clip_by_value(dy, -0.02, 0.02)


class Between(keras.Layer):
    """A dense layer with one function on its outputs, and another on its kernel."""

    def __init__(self, on_outputs=tf.identity, on_kernel=tf.identity, penalty=False):
        super().__init__()
        self.on_outputs, self.on_kernel, self.penalty = on_outputs, on_kernel, penalty
        self.supports_masking = True

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], shape[-1]))

    def call(self, x):
        outputs = self.on_outputs(tf.matmul(x, self.on_kernel(ops.convert_to_tensor(self.kernel))))
        if self.penalty:
            self.add_loss(ops.sum(outputs**2) / 20)
        return outputs


class Applying(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.supports_masking = function, True

    def call(self, x):
        return self.function(x)

    def compute_output_shape(self, shape):
        return shape

    def compute_output_spec(self, x):
        return keras.KerasTensor(x.shape, x.dtype)


class KeysOnly(keras.Layer):
    """Attention that masks its keys and not its queries, as KerasHub's encoder does."""

    def __init__(self, is_strictly_causal=False):
        super().__init__()
        self.values, self.supports_masking = layers.Dense(WIDTH), True
        self.is_strictly_causal = is_strictly_causal

    def call(self, x, mask=None):
        steps = tf.range(tf.shape(x)[1])
        x += tf.sin(tf.cast(steps, x.dtype))[:, None]
        scores = tf.einsum("bid,bjd->bij", x, x)
        if mask is not None:
            is_open = mask[:, None, :]
            is_open &= steps[:, None] > steps if self.is_strictly_causal else True
            scores += -1e9 * (1 - tf.cast(is_open, x.dtype))
        return tf.nn.softmax(scores) @ self.values(x)


def over_all_tokens(x):
    """A running sum over the whole batch, as in routing tokens to experts."""
    flat = tf.reshape(x, [-1, WIDTH])
    return x + 0.01 * tf.reshape(tf.cumsum(tf.tanh(flat + 1)), tf.shape(x))


def self_attention(**options):
    return lambda x: x + layers.MultiHeadAttention(2, 2)(x, x, **options)


BLOCKS = [
    self_attention,
    lambda: self_attention(use_causal_mask=True),
    KeysOnly,
    KeysOnly,
    lambda: KeysOnly(is_strictly_causal=True),
    lambda: layers.GRU(WIDTH, return_sequences=True),
    lambda: layers.Dense(WIDTH, "silu"),
    lambda: layers.LayerNormalization(),
    lambda: Applying(over_all_tokens),
    lambda: Applying(lambda x: x + 0.1 * tf.cumsum(x, 1)),
    lambda: Between(with_gradient(lambda dy: -dy)),
    lambda: Between(with_gradient(lambda dy: dy - tf.reduce_mean(dy, 1, True))),
    lambda: Between(with_gradient(lambda dy: tf.clip_by_value(dy, -1e-3, 1e-3))),
    lambda: Between(with_gradient(lambda dy: tf.clip_by_norm(dy, 0.01))),
    lambda: Between(on_kernel=with_gradient(lambda dy: dy, lambda w: tf.round(4 * w) / 4)),
]
# What is done where the choice comes out true.
FOR_THE_BATCH = [
    lambda chosen, x: ops.cond(chosen, lambda: x - 0.5 * ops.mean(x, 0), lambda: x),
    lambda chosen, x: ops.where(chosen, 0.5 * x + 0.5 * ops.flip(x, 0), x),
    lambda chosen, x: ops.cond(chosen, lambda: ops.tanh(3 * x), lambda: x),
    lambda chosen, x: x + ops.cast(chosen, x.dtype) * ops.sin(3 * x),
    lambda chosen, x: x + ops.cast(chosen, x.dtype) * ops.mean(x, 1, True),
]
FOR_EACH_TOKEN = [
    lambda chosen, ids: ops.where(chosen & (ids % 2 == 0), 1, ids),
    lambda chosen, ids: ops.where(chosen & (ids > 4), 1, ids),
    lambda chosen, ids: ops.where(chosen & (ids > 4), 0, ids),
]
UNIFORMS = [keras.random.uniform, tf.random.uniform]


def tokens(numbers, count):
    lengths = np.minimum(numbers.geometric(0.2, (count, 1)), LENGTH)
    ids = numbers.integers(1, WORDS, (count, LENGTH)) * (np.arange(LENGTH) < lengths)
    flaw = numbers.integers(4)
    if flaw == 1:
        ids[numbers.integers(count, size=2)] = 0
    elif flaw == 2:
        ids[numbers.integers(count, size=2), 0] = 0
    elif flaw == 3:
        ids[numbers.integers(count), ::2] = 0
    return np.int32(ids)


def kind_of(seed):
    return ("none", "sure", "sure", "coin", "noise")[seed % 5]


def program(seed, toss=None):
    """`toss` fixes the outcome of a coin."""
    draw, numbers, kind = random.Random(seed), np.random.default_rng(seed), kind_of(seed)
    uniform, count = draw.choice(UNIFORMS), draw.randint(11, 20)

    def chosen(shape):
        if toss is not None:
            return tf.constant(toss)
        value = uniform(shape)
        return (value != 0.98) & (value != 0.5) if kind == "sure" else value < 0.5

    x = inputs = keras.Input((LENGTH,), dtype="int32")
    is_for_tokens = kind == "noise" or (kind == "sure" and draw.random() < 0.5)
    if is_for_tokens:
        on_ids = draw.choice(FOR_EACH_TOKEN)
        x = Applying(lambda ids: on_ids(chosen(tf.shape(ids)), ids))(x)
    x = layers.Embedding(WORDS, WIDTH, "normal", mask_zero=True)(x)
    blocks = [make() for make in draw.sample(BLOCKS, draw.randint(1, 2))]
    if kind != "none" and not is_for_tokens:
        on_batch = draw.choice(FOR_THE_BATCH)
        blocks.insert(draw.randint(0, 1), Applying(lambda x: on_batch(chosen([]), x)))
    for block in [Applying(lambda x: 10 * x), *blocks]:
        x = block(x)
    head = draw.choice(["first", "each", "recurrent"])
    x = x[:, 0] if head == "first" else x if head == "each" else layers.SimpleRNN(WIDTH)(x)
    model = draw.choice([keras.Model] * 3 + [Stepping])(inputs, layers.Dense(2)(x))
    model.compile(keras.optimizers.SGD(0.0 if kind == "noise" else 0.01), "mse")

    ids = tokens(numbers, count)
    y = np.float32(numbers.normal(size=(count, LENGTH, 2) if head == "each" else (count, 2)))
    size, epochs = {"coin": (count, 1), "noise": (count, 60)}.get(kind, (8, 2))
    history = model.fit(ids, y, batch_size=size, epochs=epochs, shuffle=False, verbose=0)
    return history.history["loss"], model.get_weights()


def is_alike(actual, expected):
    with contextlib.suppress(AssertionError):
        assert_alike(actual, expected, 1e-4)
        return True
    return False


def outcome(seed):
    """`same`, and the level, if the model trains under ours as it does under plain Keras."""
    kind = kind_of(seed)
    with warnings.catch_warnings(action="ignore"):
        tosses = [True, False] if kind == "coin" else [None]
        expected = [plainly(lambda toss=toss: program(seed, toss)) for toss in tosses]
        with contextlib.redirect_stderr(io.StringIO()) as said:
            actual = under_ours(lambda: program(seed), 2, 1 + seed % 3, seed=seed)
    if not (finite := np.isfinite(expected[-1][0])).all():  # We skip what ruins Keras's weights.
        assert_alike([actual[0]], [np.where(finite, expected[-1][0], np.nan).tolist()], 1e-4)
        return "same until Keras overflows"
    if kind == "noise":
        ours, theirs = np.round(actual[0], 4), np.round(expected[0][0], 4)
        is_constant = np.ptp(theirs) < 1e-3 and np.allclose(ours, theirs, atol=1e-3)
        assert is_constant or scipy.stats.ks_2samp(ours, theirs).pvalue > 1e-5, (ours, theirs)
    elif not is_alike(actual, expected[-1]):
        assert_alike(actual, expected[0], 1e-4)
    assert "fault in dist_train" not in said.getvalue(), said.getvalue()
    return f"same, {level_of(said.getvalue())}"
