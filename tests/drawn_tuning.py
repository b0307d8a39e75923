"""Draws models for the rewrites that skip work, and compares each run with plain Keras.

A model has frozen and adapted layers, position-wise and mixing steps, and a head that reads some
positions. Call `edited_passes.lower_thresholds` first.
"""

import contextlib
import io
import random

import keras
import numpy as np
import tensorflow as tf
from drawn_models import Applying
from edited_passes import LOSS, trained_like_keras
from helpers import config
from keras import layers, ops

LENGTH, WORDS, WIDTH, COUNT = 24, 9, 8, 13


class Masking(keras.Layer):
    """Applies `function(x, is_real)`."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x, tokens):
        return self.function(x, tokens > 0)


def floats(mask):
    return ops.cast(mask, "float32")[..., None]


def dense(draw, width=WIDTH):
    kind = draw.choice([{}, {}, {"trainable": False}, {"lora_rank": 2}, {"use_bias": False}])
    return layers.Dense(width, draw.choice([None, "tanh", "gelu", "silu"]), **kind)


def attention(draw, x, tokens):
    grouped = draw.random() < 0.3
    layer = layers.GroupQueryAttention(2, 4, 2) if grouped else layers.MultiHeadAttention(2, 4)
    if draw.random() < 0.5:
        return x + layer(x, x, use_causal_mask=True)
    return x + layer(x, x, attention_mask=(tokens > 0)[:, None, :])


def applying(function):
    return lambda draw, x, _: Applying(function)(dense(draw)(x))


def masking(function):
    return lambda draw, x, tokens: Masking(function)(dense(draw)(x), tokens)


STEPS = [
    *[attention] * 4,
    lambda draw, x, _: x + dense(draw)(dense(draw, 12)(x)),
    lambda draw, x, _: layers.LayerNormalization()(dense(draw)(x)),
    lambda draw, x, _: layers.RMSNormalization()(dense(draw)(x)),
    lambda draw, x, _: dense(draw)(layers.Concatenate()([x, dense(draw)(x)])),
    lambda draw, x, _: layers.Conv1D(WIDTH, 2, padding="causal")(dense(draw)(x)),
    lambda draw, x, _: layers.GRU(WIDTH, return_sequences=True)(dense(draw)(x)),
    applying(lambda x: ops.cumsum(x, 1) / 4),
    applying(lambda x: ops.softmax(x) + ops.flip(x, -1)),
    applying(lambda x: x * ops.stop_gradient(x) + x[:, :1]),
    applying(lambda x: x + ops.sin(ops.cast(ops.arange(ops.shape(x)[1]), "float32"))[:, None]),
    applying(lambda x: tf.reshape(tf.stack([-x[..., 4:], x[..., :4]], -1), tf.shape(x))),
    applying(lambda x: ops.transpose(ops.tanh(ops.transpose(x, (1, 0, 2))), (1, 0, 2))),
    masking(lambda x, real: x * floats(real)),
    masking(lambda x, real: ops.where(real[..., None], x, 0.5)),
    masking(lambda x, real: x + ops.sum(x * floats(real), 1, keepdims=True) / 8),
]
POOLS = [
    lambda x, real: x[:, 0],
    lambda x, real: x[:, 0] + x[:, 1],
    lambda x, real: x[:, -1],
    lambda x, real: ops.sum(x * floats(real), 1) / ops.sum(floats(real), 1),
    lambda x, real: ops.max(ops.where(real[..., None], x, -1e9), 1),
    lambda x, real: ops.mean(x, 1),
    lambda x, real: tf.gather(x, ops.sum(ops.cast(real, "int32"), 1) - 1, batch_dims=1),
]


def model_of(seed, is_by_token):
    draw = random.Random(seed)
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(WORDS, WIDTH, "he_normal", trainable=draw.random() < 0.5)(tokens)
    for step in draw.choices(STEPS, k=draw.randint(1, 3)):
        x = step(draw, x, tokens)
    if not is_by_token:
        x = Masking(draw.choice(POOLS))(x, tokens)
    model = keras.Model(tokens, layers.Dense(WORDS)(x))
    for weight in (weight for weight in model.weights if weight.name.endswith("_b")):
        weight.assign(np.random.default_rng(seed).normal(0, 0.2, weight.shape))
    return model


def outcome(seed):
    draw, numbers = random.Random(-seed), np.random.default_rng(seed)
    is_by_token = draw.random() < 0.5
    longest = draw.choice([LENGTH // 2, LENGTH // 2, 4 * LENGTH])
    lengths = numbers.integers(1, longest, (COUNT, 1))
    x = np.int32(numbers.integers(1, WORDS, (COUNT, LENGTH)) * (np.arange(LENGTH) < lengths))
    data = x, x[:, 0]
    if is_by_token:
        counted = (x > 0) | (draw.random() < 0.2)
        data = x, x * 2 % WORDS, np.float32(counted * numbers.integers(0, 3, x.shape))
    layout = draw.choice([(1, 1), (2, 1), (1, 3), (2, 2)])
    batch_size, recompute = draw.choice([COUNT, 8]), draw.random() < 0.25
    settings = config(*layout, batch_size=batch_size, epochs=2, recompute=recompute)
    loss = draw.choice([LOSS, type(LOSS)(from_logits=True, ignore_class=0)])
    with contextlib.redirect_stderr(io.StringIO()) as said:
        runner = trained_like_keras(lambda: model_of(seed, is_by_token), data, settings, loss)
    if "goes on without" in said.getvalue():
        return said.getvalue()
    edits = {"live_positions", "factored_lora", "cache_frozen", "chunked_loss"}
    return " ".join(["same", *sorted(edits.intersection(runner.engine.rewrites_in_use()))])
