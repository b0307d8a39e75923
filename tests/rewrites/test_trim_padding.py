"""`trim_padding`, against plain Keras on one device with all of the padding."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from drawn_models import Applying, Between, KeysOnly, over_all_tokens, with_gradient
from helpers import assert_close, config, cut, trained, weights
from keras import layers, ops

import dist_train as dt
from dist_train.backends import group_of
from dist_train.data.padding import Padding
from dist_train.distribute import strategy as strategies
from dist_train.engine.program import Plan
from dist_train.frontend.tasks import TaskFrontend

LENGTH, WORDS = 40, 9
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def sequences(count=19):
    random = np.random.default_rng(0)
    lengths = np.minimum(random.geometric(0.1, (count, 1)), LENGTH)
    lengths[3] = LENGTH
    return np.int32(random.integers(1, WORDS, (count, LENGTH)) * (np.arange(LENGTH) < lengths))


class Positions(keras.Layer):
    supports_masking = True

    def build(self, shape):
        self.table = self.add_weight((LENGTH, shape[-1]))

    def call(self, x):
        return x + self.table[: ops.shape(x)[1]]


def through(*steps, mask_zero=True, on_tokens=None):
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = Applying(on_tokens)(tokens) if on_tokens else tokens
    x = layers.Embedding(WORDS, 4, mask_zero=mask_zero)(x)
    for step in steps:
        x = step(x)
    return keras.Model(tokens, layers.Dense(WORDS)(x))


def attention(**options):
    return lambda x: layers.MultiHeadAttention(2, 2)(x, x, **options)


def encoder():
    return through(Positions(), attention(), layers.GlobalAveragePooling1D())


def decoder():
    return through(Positions(), attention(use_causal_mask=True), mask_zero=False)


def data_for(model, weighted=True):
    x = sequences()
    if len(model.output.shape) == 2:
        return x, x[:, 0]
    return (x, x * 2 % WORDS, np.float32(x > 0))[: 3 if weighted else 2]


def compiled(build, **options):
    keras.utils.set_random_seed(0)
    model = build()
    model.compile(keras.optimizers.SGD(0.5), LOSS, **{"jit_compile": False} | options)
    return model


def program_of(build, weighted=True, metrics=(), **settings):
    def task():
        model = compiled(build, metrics=list(metrics))
        return dt.Task(model=model, train_data=data_for(model, weighted))

    settings = config(1, batch_size=8, **settings)
    return TaskFrontend(task).build({}, settings, group_of(strategies.create(settings)), Plan())


def passing_masks(layer):
    layer.supports_masking = True  # Keras 3.16's recurrent layers drop their input's mask.
    return layer


def recurrent():
    both_ways = layers.Bidirectional(layers.GRU(3, return_sequences=True))
    return through(passing_masks(both_ways), layers.LSTM(3))


def tagger():
    return through(attention())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "replicas", "count", "settings"),
    [
        pytest.param(decoder, 2, 2, {}, marks=pytest.mark.core),
        (encoder, 3, 1, {}),
        (tagger, 1, 3, {"jit_compile": True}),
        (recurrent, 1, 1, {}),
        (lambda: through(passing_masks(layers.LSTM(3, return_sequences=True))), 2, 1, {}),
    ],
)
def test_a_script_learns_and_logs_what_it_would_with_the_padding(build, replicas, count, settings):
    plain = compiled(build, weighted_metrics=["accuracy"])
    data = data_for(plain, weighted=build is decoder)
    common = {"batch_size": 12, "epochs": 2, "verbose": 0, "shuffle": False}
    common |= {"validation_data": data, "sample_weight": data[2] if data[2:] else None}
    expected = plain.fit(*data[:2], **common).history
    with dt.scope(config(replicas, count, trim_padding=True, **settings)):
        model = compiled(build, weighted_metrics=["accuracy"])
    history = dt.fit(model, *data[:2], **common).history
    assert_close(model.get_weights(), plain.get_weights())
    assert history == {name: pytest.approx(values, 1e-4) for name, values in expected.items()}


@pytest.mark.slow
def test_it_is_on_by_default_in_training_evaluation_and_prediction(gpus):
    lengths = []

    def note(x):
        seen = tf.numpy_function(lambda n: lengths.append(int(n)), [tf.shape(x)[1]], [])
        with tf.control_dependencies(tf.nest.flatten(seen)):
            return tf.identity(x)

    def task():
        noting = layers.Lambda(note, lambda shape: shape, mask=lambda _, mask: mask)
        model = through(noting, attention(), layers.GlobalAveragePooling1D())
        data = data_for(model)
        optimizer = keras.optimizers.SGD(0.5)
        return dt.Task(model=model, optimizer=optimizer, loss=LOSS, train_data=data, eval_data=data)

    common = {"batch_size": 12, "self_check": False}
    plain = trained(task, config(1, trim_padding=False, **common))
    ours, x = trained(task, config(None, 2, **common), strategy=gpus), sequences()
    assert_close(weights(ours), weights(plain))
    assert ours.evaluate() == pytest.approx(plain.evaluate(), 1e-5)
    np.testing.assert_allclose(ours.predict(x), plain.task.model(x), atol=1e-5)
    for work in (lambda: ours.train(2), ours.evaluate, lambda: ours.predict(x)):
        lengths.clear()
        work()
        assert {n % 8 for n in lengths} == {0} and np.mean(lengths) < 0.7 * LENGTH


@pytest.mark.slow
@pytest.mark.parametrize("is_batched", [False, True])
def test_examples_and_batches_whose_lengths_vary_are_regrouped(is_batched):
    def task():
        tokens = keras.Input((None,), dtype="int32")
        x = layers.GlobalAveragePooling1D()(layers.Embedding(WORDS, 4, mask_zero=True)(tokens))
        data = tf.data.Dataset.from_tensor_slices(sequences()).map(lambda x: (x[x > 0], x[0]))
        return dt.Task(
            model=keras.Model(tokens, layers.Dense(WORDS)(x)),
            optimizer=keras.optimizers.SGD(0.5),
            loss=LOSS,
            train_data=data.padded_batch(6) if is_batched else data,
        )

    settings = {"batch_size": None if is_batched else 12}
    ours = trained(task, config(2, 2, **settings))
    assert ours.engine.pipeline.format.padding
    assert_close(
        weights(ours), weights(trained(task, config(1, 2, trim_padding=False, **settings)))
    )


@pytest.mark.parametrize("row", [0, 1], ids=["in the sample", "outside it"])
def test_an_example_that_attends_to_nothing_keeps_its_padding(row):
    def build():
        return through(KeysOnly(), layers.Dropout(1e-9), lambda x: x[:, 0])

    plain, (x, y) = compiled(build), data_for(encoder())
    x[row], x[row + 5, 0] = 0, 0
    common = {"batch_size": 12, "verbose": 0, "shuffle": False, "validation_data": (x, y)}
    expected = plain.fit(x, y, **common).history
    with dt.scope(config(2, 2, trim_padding=True)):
        model = compiled(build)
    history = dt.fit(model, x, y, **common).history
    assert_close(model.get_weights(), plain.get_weights())
    assert history == {name: pytest.approx(values, 1e-5) for name, values in expected.items()}


def length_of(x):
    return ops.cast(ops.shape(x)[1], "float32")


def positions_in(x):
    return ops.cast(tf.range(ops.shape(x)[1]), "float32")[:, None]


def with_varying_lengths(model, each=lambda x: x):
    data = tf.data.Dataset.from_tensor_slices(sequences()).map(lambda x: (each(x[x > 0]), x[0]))
    optimizer = keras.optimizers.SGD()
    return dt.Task(model=model, optimizer=optimizer, loss=LOSS, train_data=data.padded_batch(6))


FURTHER_ON = {
    "Maximum": lambda x: x * ops.maximum(length_of(x) / 99, 1),
    "Minimum": lambda x: x + ops.sin(positions_in(x) * ops.minimum(1.0, 99 / length_of(x))),
    "floordiv": lambda x: x * ops.cast(ops.shape(x)[1] // 99 + 1, "float32"),
    "add": lambda x: x + ops.maximum(0.0 * x[:1], positions_in(x) + length_of(x) - 99),
    "strided_slice": lambda x: x[:, :99],
}


def test_a_mask_that_opens_only_at_a_later_position_is_not_taken_for_padding():
    def with_mask(mask):
        return lambda: task(mask)

    def task(mask):
        tokens = keras.Input((None,), dtype="int32")
        total = Applying(
            lambda x: ops.sum(x * ops.cast(mask(ops.shape(x)[1]), x.dtype)[:, None], 1)
        )
        x = total(layers.Embedding(WORDS, 4)(tokens))
        return with_varying_lengths(keras.Model(tokens, layers.Dense(WORDS)(x)))

    for mask in lambda n: tf.range(n) // 99, lambda n: ~tf.sequence_mask(99, n):
        with pytest.raises(dt.UsageError, match="not shown to ignore the padding"):
            dt.Runner(with_mask(mask), config(2, trim_padding=True))


@pytest.mark.parametrize("op", FURTHER_ON)
def test_what_only_a_later_batch_is_long_enough_for_is_seen(op):
    def task():
        tokens = keras.Input((None,), dtype="int32")
        x = Applying(FURTHER_ON[op])(layers.Embedding(WORDS, 4)(tokens))
        return with_varying_lengths(keras.Model(tokens, layers.Dense(WORDS)(x[:, 0])))

    with pytest.raises(dt.UsageError, match=rf"not shown to ignore the padding.*{op}"):
        dt.Runner(task, config(2, trim_padding=True))


class AttentionPool(keras.Layer):
    """Pools embedded tokens. `scored` gets their scores as [rows, length, 1], and the tokens."""

    def __init__(self, scored=lambda scores, _: scores[..., 0]):
        super().__init__()
        self.embed, self.score, self.scored = layers.Embedding(WORDS, 4), layers.Dense(1), scored

    def call(self, tokens):
        x = self.embed(tokens)
        scores = self.scored(self.score(x), tokens) - 1e9 * ops.cast(tokens == 0, "float32")
        return ops.sum(tf.nn.softmax(scores)[..., None] * x, 1)


def pooled_by(scored):
    tokens = keras.Input((LENGTH,), dtype="int32")
    return keras.Model(tokens, layers.Dense(WORDS)(AttentionPool(scored)(tokens)))


def test_a_second_mask_and_a_static_length_turn_it_off():
    def without_ones(scores, tokens):
        return ops.squeeze(scores - 1e9 * ops.cast(tokens == 1, "float32")[..., None], -1)

    reasons = {
        without_ones: "a mask is not shown to follow from the data",
        lambda scores, _: scores[..., 0] / (scores.shape[1] or 1): "from a static shape",
    }
    for scored, reason in reasons.items():
        assert reason in program_of(lambda scored=scored: pooled_by(scored)).why_untrimmed
    assert program_of(lambda: pooled_by(lambda s, _: s[..., 0] / s.shape[-1])).why_untrimmed is None


@pytest.mark.parametrize("are_tied", [False, True])
def test_masked_inputs_are_trimmed_only_if_they_share_a_length(are_tied):
    def task():
        one, other = inputs = [keras.Input((None,), dtype="int32") for _ in range(2)]
        x = (
            AttentionPool()(ops.minimum(one, other))
            if are_tied
            else AttentionPool()(one) + AttentionPool()(other)
        )
        return with_varying_lengths(keras.Model(inputs, layers.Dense(WORDS)(x)), lambda x: (x, x))

    refused = pytest.raises(dt.UsageError, match="may have different lengths")
    with contextlib.nullcontext() if are_tied else refused:
        dt.Runner(task, config(2, trim_padding=True))


def by_length(x):
    return x / ops.sqrt(ops.cast(ops.shape(x)[1], "float32"))


def by_remainder(x):
    """The two lengths that the proof runs, 5 and 40, give the same."""
    return x * ops.cast(ops.shape(x)[1] % 5 + 1, "float32")


def unknown_words(tokens):
    return ops.where(keras.random.uniform(ops.shape(tokens)) < 0.15, 1, tokens)


def lambda_of(function, shape=(4,)):
    return layers.Lambda(function, shape)


POOL = layers.GlobalAveragePooling1D
# In most of these the padding reaches the result only slightly, or only in some examples.
INEXACT = {
    "an unmasked mean": lambda: through(POOL(), mask_zero=False),
    "an unmasked maximum": lambda: through(layers.GlobalMaxPooling1D()),
    "unmasked attention": lambda: through(attention(), mask_zero=False),
    "the last position": lambda: through(lambda x: x[:, -1]),
    "the fourth position": lambda: through(lambda x: x[:, 3]),
    "a convolution": lambda: through(layers.Conv1D(2, 3, padding="same"), mask_zero=False),
    "reversed steps": lambda: through(lambda x: x[:, ::-1], mask_zero=False),
    "an unmasked recurrence": lambda: through(layers.SimpleRNN(2), mask_zero=False),
    "backward outputs": lambda: through(
        layers.SimpleRNN(2, return_sequences=True, go_backwards=True)
    ),
    "the length as a value": lambda: through(lambda_of(by_length, (LENGTH, 4)), mask_zero=False),
    "a fixed length": lambda: through(layers.Flatten()),
    "a running sum over all tokens": lambda: through(Applying(over_all_tokens)),
    "noise that the examples share": lambda: through(
        Applying(lambda x: x + keras.random.normal([1, ops.shape(x)[1], 4]))
    ),
    "the remainder of the length": lambda: through(Applying(by_remainder)),
    "a window that follows the length": lambda: through(
        Applying(lambda x: x * ops.cast(positions_in(x) < length_of(x) * 0.8 + 1, "float32"))
    ),
    "words that are drawn into the padding": lambda: through(POOL(), on_tokens=unknown_words),
    "a gradient that is centred along the length": lambda: through(
        Between(with_gradient(lambda dy: dy - tf.reduce_mean(dy, 1, True)))
    ),
    "batch norm": lambda: through(POOL(), layers.BatchNormalization()),
}


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("case", INEXACT)
def test_it_is_off_where_the_padding_reaches_the_result(case):
    program = program_of(INEXACT[case])
    assert not program.train_pipeline.format.padding
    others = {"a fixed length": "fails on another length", "batch norm": "the batch norm"}
    assert others.get(case, "is not shown to ignore the padding") in program.why_untrimmed


def test_a_loss_or_a_metric_that_counts_the_padding_is_refused():
    with pytest.raises(dt.UsageError, match="the loss is not shown to ignore the padding"):
        program_of(decoder, weighted=False, trim_padding=True)
    with dt.scope(config(1, trim_padding=True)), pytest.raises(dt.UsageError, match="is not shown"):
        dt.fit(model := compiled(decoder), *data_for(model, weighted=False))
    assert "a metric" in program_of(decoder, metrics=["accuracy"]).why_untrimmed


@pytest.mark.parametrize("keeps_rows", [False, True])
def test_regrouping_keeps_every_example_and_every_real_position(keeps_rows):
    padding = Padding({0: 0.0}, LENGTH, keeps_rows=keeps_rows)
    rows, (x,) = np.int32([[4, 4, 0], [4, 3, 2]]), cut(sequences(24), 24)
    ids = np.arange(24).reshape(2, 3, 4)
    leaves = tf.reshape(x, [2, 3, 4, LENGTH]), tf.constant(ids)
    (_, moved), new_rows, lengths = padding.regrouped(leaves, tf.constant(rows))
    pieces = [moved[at].numpy()[: new_rows[at]] for at in np.ndindex(2, 3)]
    assert sorted(np.concatenate(pieces)) == sorted(ids[np.arange(4) < rows[..., None]])
    for piece, length in zip(pieces, np.ravel(lengths), strict=True):
        longest = np.count_nonzero(x.numpy()[piece], axis=1).max(initial=0)
        assert longest <= length < longest + 8
    assert np.array_equal(new_rows, rows) == keeps_rows
    assert keeps_rows or np.max(new_rows * lengths) < 2 * LENGTH


def test_a_tasks_accuracy_by_token_passes_the_audit_of_a_trimmed_evaluation(capsys):
    def task():
        model = through(mask_zero=False)
        data, optimizer = data_for(model), keras.optimizers.SGD(0.5)
        fields = {"loss": LOSS, "metrics": ["accuracy"], "train_data": data, "eval_data": data}
        return dt.Task(model=model, optimizer=optimizer, **fields)

    runner = dt.Runner(task, config(1, 2, batch_size=12, trim_padding=True))
    x, y, is_real = runner.task.eval_data
    is_right = np.argmax(runner.task.model(x), -1) == y
    assert runner.evaluate()["accuracy"] == pytest.approx(np.average(is_right, weights=is_real))
    assert "warning" not in capsys.readouterr().err
