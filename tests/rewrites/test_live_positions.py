"""Packed positions, against plain Keras on one device with all of them."""

import drawn_tuning
import keras
import numpy as np
import pytest
import tensorflow as tf
from drawn_models import Applying
from edited_passes import LOSS, trained_like_keras
from helpers import assert_close, config, trained, weights
from keras import layers, ops

import dist_train as dt
from dist_train.rewrites.positions import packing
from dist_train.rewrites.positions.packing import Packings

pytestmark = pytest.mark.usefixtures("small_edits")
LENGTH, WORDS, WIDTH = 40, 9, 8
UNCUT = {"cpu_devices": 1, "accumulation_steps": 1}


def sequences(count=19):
    random = np.random.default_rng(0)
    lengths = np.minimum(random.geometric(0.1, (count, 1)), LENGTH)
    lengths[3] = LENGTH
    return np.int32(random.integers(1, WORDS, (count, LENGTH)) * (np.arange(LENGTH) < lengths))


def answers():
    """Only the second half of each text counts, and none of one text."""
    x = sequences()
    is_answer = (x > 0) & (np.arange(LENGTH) >= (x > 0).sum(1, keepdims=True) // 2)
    is_answer[5] = False
    return x, x * 2 % WORDS, np.float32(is_answer) * 1.5


def labelled(x=None):
    x = sequences() if x is None else x
    return x, x[:, 0]


class Block(keras.Layer):
    """Has a rotation by position, a gated activation, and attention under either mask."""

    def __init__(self, is_causal=False, dropout=0.0):
        super().__init__()
        self.is_causal, self.norm = is_causal, layers.LayerNormalization()
        self.attention, self.drop = layers.MultiHeadAttention(2, 4), layers.Dropout(dropout)
        self.up, self.down = layers.Dense(2 * WIDTH), layers.Dense(WIDTH)

    def call(self, x, tokens, training=False):
        angles = ops.cast(ops.arange(ops.shape(x)[1]), "float32")[:, None] * np.float32([[0.1]])
        normal, mask = self.norm(x) * ops.cos(angles), (tokens > 0)[:, None, :]
        masks = {"use_causal_mask": True} if self.is_causal else {"attention_mask": mask}
        x += self.attention(normal, normal, **masks)
        gate, value = ops.split(tf.ensure_shape(self.up(x), [None, None, 2 * WIDTH]), 2, -1)
        return x + self.drop(self.down(ops.silu(gate) * value), training=training)


def network(head, blocks=1, **options):
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(WORDS, WIDTH)(tokens)
    for _ in range(blocks):
        x = Block(**options)(x, tokens)
    return keras.Model(tokens, layers.Dense(WORDS)(head(x, tokens)))


def language_model(**options):
    return network(lambda x, _: x, is_causal=True, **{"blocks": 2} | options)


def classifier(**options):
    return network(lambda x, _: x[:, 0], **options)


class AttentionPooling(keras.Layer):
    """Its padding holds a large negative number after ops that are packed."""

    def __init__(self):
        super().__init__()
        self.score = layers.Dense(1)

    def call(self, x, tokens):
        closed = ops.cast(tokens == 0, "float32") * -1e9
        shares = ops.softmax(ops.squeeze(self.score(x), -1) + closed)
        return ops.sum(x * shares[..., None], 1)


def pooled():
    return network(AttentionPooling(), blocks=1)


@pytest.fixture
def counts(monkeypatch):
    """The packed rows and all positions, for each packing of each pass that has run."""
    found, new = [], Packings._new
    monkeypatch.setattr(packing, "_UNIT", 1)

    def noting(packings, selection):
        made = new(packings, selection)
        sizes = tf.size(made.places), tf.size(made.slots)
        tf.numpy_function(lambda *given: found.append(tuple(map(int, given))), sizes, [])
        return made

    monkeypatch.setattr(Packings, "_new", noting)
    return found


@pytest.mark.parametrize(
    ("build", "data", "settings"),
    [
        pytest.param(language_model, answers(), {}, marks=pytest.mark.core),
        pytest.param(classifier, labelled(), UNCUT, marks=pytest.mark.slow),
        pytest.param(pooled, labelled(), {}, marks=pytest.mark.slow),
    ],
)
def test_only_live_positions_are_computed(build, data, settings, counts):
    runner = trained_like_keras(build, data, config(2, 2, batch_size=12, epochs=2, **settings))
    assert "live_positions" in runner.engine.rewrites_in_use()
    counts.clear()
    runner.evaluate()
    real, read = (data[0] > 0).sum(), (data[2] > 0).sum() if data[2:] else len(data[0])
    wanted = real if build is pooled else real + read  # The last block computes only what is read.
    assert wanted <= sum(rows for rows, _ in counts) <= wanted + len(counts)


class Twice(keras.Layer):
    """Uses one computed kernel for two products."""

    def build(self, shape):
        self.kernel = self.add_weight((WORDS, WORDS))

    def call(self, x):
        kernel = ops.tanh(self.kernel)
        return ops.matmul(ops.tanh(ops.matmul(x, kernel)), kernel)


@pytest.mark.slow
def test_a_compiled_pass_skips_rows_in_branches():
    def build():
        tokens = keras.Input((LENGTH,), dtype="int32")
        return keras.Model(tokens, Twice()(layers.Embedding(WORDS, WORDS, "he_normal")(tokens)))

    settings = config(1, batch_size=19, epochs=2, jit_compile=True)
    runner = trained_like_keras(build, answers(), settings)
    assert "live_positions" in runner.engine.rewrites_in_use()


class AtPositions(keras.Layer):
    def call(self, x, positions):
        return ops.take_along_axis(x, ops.expand_dims(positions, -1), axis=1)  # As KerasHub has it.


@pytest.mark.slow
def test_a_masked_language_model_computes_its_last_block_at_the_masks(counts):
    def build():
        tokens, positions = (keras.Input((n,), dtype="int32") for n in (LENGTH, 3))
        x = Block()(layers.Embedding(WORDS, WIDTH)(tokens), tokens)
        return keras.Model([tokens, positions], layers.Dense(WORDS)(AtPositions()(x, positions)))

    x = sequences()
    positions = np.int32(np.random.default_rng(0).integers(0, (x > 0).sum(1)[:, None], (len(x), 3)))
    positions[1, 2], positions[2, 0] = LENGTH - 2, -3  # In the padding, which these then keep.
    runner = trained_like_keras(build, ((x, positions), positions % WORDS))
    counts.clear()
    runner.evaluate()
    wanted = (x > 0).sum() + (x[1:3] == 0).sum() + positions.size
    assert wanted <= sum(rows for rows, _ in counts) <= wanted + len(counts)


def test_the_last_position_of_full_sequences(counts):
    data = labelled(np.maximum(sequences(), 1))
    trained_like_keras(lambda: network(lambda x, _: x[:, -1], blocks=1), data)
    assert counts and all(rows == total // LENGTH + 1 for rows, total in counts)


class Policy(keras.Layer):
    """Gives no probability to any action but a token's own and the next."""

    def call(self, logits, tokens):
        allowed = ops.one_hot(tokens, WORDS) + ops.one_hot((tokens + 1) % WORDS, WORDS)
        return ops.softmax(logits - 1e9 * (1 - allowed))


def test_a_dead_position_never_meets_another_ones_row_in_a_logarithm():
    def build():
        tokens = keras.Input((LENGTH,), dtype="int32")
        x = shaped(layers.Dense(WORDS)(layers.Embedding(WORDS, WIDTH)(tokens)))
        return keras.Model(tokens, Policy()(x, tokens))

    def loss(y, shares):
        return -ops.log(ops.take_along_axis(shares, ops.cast(y, "int32")[..., None], -1)[..., 0])

    shaped = Applying(lambda x: tf.ensure_shape(x, [None, LENGTH, WORDS]))
    x = np.maximum(sequences(), 1)
    counted = np.ones(x.shape, "float32")
    counted[14, 3:9] = 0
    trained_like_keras(build, (x, x, counted), loss=loss, metrics=())


def test_an_infinite_loss_that_a_guard_hides_reaches_no_dead_position():
    def guarded(y, logits):
        y, logits = tf.cast(y, tf.int32), logits + np.float32([-np.inf] + [0] * (WORDS - 1))
        return tf.where(y > 0, tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits), 0.0)

    x = np.maximum(sequences(), 1)
    y, counted = x.copy(), np.float32(np.broadcast_to(np.arange(LENGTH) >= 4, x.shape))
    y[12:, 0] = 0
    settings = config(1, batch_size=12, epochs=1)
    trained_like_keras(lambda: language_model(blocks=0), (x, y, counted), settings, guarded, ())


@pytest.mark.slow
def test_a_sharded_gate_that_starts_at_zero_is_no_mask():
    def gated(x, tokens):
        return x + layers.Dense(WIDTH)(x) * layers.Embedding(2**16, 1, "zeros")(tokens)

    x, settings = np.maximum(sequences(), 1), config(2, batch_size=12, epochs=1, shard_weights=True)
    trained_like_keras(lambda: network(gated, blocks=0), (x, x * 2 % WORDS), settings, metrics=())


@pytest.mark.slow
def test_padding_that_other_examples_read_is_computed(counts):
    def mixing(x, tokens):
        x = layers.Dense(WIDTH)(x)
        x = Applying(lambda x: x + ops.mean(x, 0, keepdims=True))(x)
        return AttentionPooling()(x, tokens)

    settings = config(1, batch_size=12, epochs=1)
    runner = trained_like_keras(lambda: network(mixing, blocks=0), labelled(), settings)
    assert runner.engine.pipeline.format.padding and not counts


@pytest.mark.slow
def test_dropout_draws_what_it_would_without_packing():
    def task():
        optimizer, model = keras.optimizers.SGD(0.03), language_model(blocks=1, dropout=0.3)
        return dt.Task(model=model, optimizer=optimizer, loss=LOSS, train_data=answers())

    packed, plain = (
        trained(task, config(2, batch_size=12, epochs=1, disable_rewrites=names))
        for names in (None, "live_positions")
    )
    assert "live_positions" in {*packed.engine.rewrites_in_use()} - {
        *plain.engine.rewrites_in_use()
    }
    assert_close(weights(packed), weights(plain))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(4)
def test_drawn_models_learn_what_keras_does(seed):
    assert drawn_tuning.outcome(seed).startswith("same")
