"""What a graph is shown to do with its examples, against what NumPy finds by changing one."""

import functools
import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

from dist_train.inspection import flows
from dist_train.inspection.flows import CONSTANT, COUNT, Flow, Kind
from dist_train.inspection.walk import Walk
from dist_train.model import marks
from dist_train.step.random_draws import RandomDraws

layers, ops = keras.layers, keras.ops
B, ZERO = 211, tf.Variable(0.0)
RANDOM = np.random.default_rng(0)


def shown(function, *shapes):
    """`rows`, `sum` or `mean` for the first output of a function of batches, or else `None`."""

    def run(*inputs):
        with marks.known_layers(), RandomDraws(object(), [], None).marking():
            return tf.identity(tf.nest.flatten(function(*inputs))[0])

    specs = [tf.TensorSpec([B, *shape]) for shape in shapes]
    graph = tf.function(run).get_concrete_function(*specs).graph
    walk, given = Walk(B, ()), [Flow(Kind.ROWS, layout=1)] * len(specs)
    for captured in graph.inputs[len(specs) :]:
        given.append(Flow(Kind.HANDLE) if captured.dtype == tf.resource else CONSTANT)
    walk.start(graph.inputs, given)
    walk.follow(graph.get_operations())
    flow = walk[graph.outputs[0]]
    if flow.kind is Kind.ROWS and not flow.scale and flow.layout in (1, None):
        return "rows"
    factor = flows.divisor(flow.scale) if flow.kind is Kind.SHARED else None
    return {flows.ONE: "sum", flows.power(COUNT, -1): "mean"}.get(
        factor, flow.cause and flow.cause.type
    )


def rows_of(x):
    return tf.shape(x)[0]


def two_views(x):
    first, second = tf.split(tf.tanh(tf.concat([x, 2 * x], 0)), 2)
    return first * second


def penalty(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        score = tf.nn.relu(x @ tf.ones((3, 5))) ** 2
    return tf.reduce_mean((tf.norm(tape.gradient(score, x), axis=(1, 2)) - 1) ** 2)


def picked(x):
    return tf.gather_nd(x, tf.stack([tf.range(rows_of(x)), tf.argmax(x[..., 0], 1, tf.int32)], 1))


def count_of_large(x):
    """Only the last of the examples has such a value."""
    return tf.reduce_sum(tf.cast(x > 9, "float32"))


def cancelled(values, x):
    return tf.math.divide_no_nan(tf.reduce_sum(values), count_of_large(x)) * count_of_large(x)


FUNCTIONS = {
    "rows": [
        lambda x: tf.reshape(tf.reshape(x, [-1, 3]) @ tf.ones((3, 2)), [rows_of(x), -1]),
        lambda x: tf.transpose(tf.cumsum(tf.transpose(x, [1, 0, 2])), [1, 0, 2]),
        lambda x: tf.einsum("bid,bjd->bij", x, x),
        lambda x: tf.concat([tf.tile(tf.ones((1, 1, 3)), [rows_of(x), 1, 1]), x], 1)[:, ::-1],
        lambda x: tf.map_fn(lambda one: one / tf.reduce_max(one), x),
        lambda x: tf.reduce_max(tf.reshape(tf.repeat(x, 2, 0), [-1, 2, 12]), 1),
        lambda x: ops.take_along_axis(x, ops.argsort(x, 1), 1),
        lambda x: tf.while_loop(lambda n, _: n < 3, lambda n, v: (n + 1, v * x), (0, x))[1],
        lambda x: tf.switch_case(tf.cast(ZERO, "int32"), [lambda: x, lambda: -x, lambda: x**2]),
        two_views,
        picked,
    ],
    "mean": [
        lambda x: tf.reduce_mean(x**2) + 0.1 * tf.reduce_mean(tf.abs(x)) + 3,
        lambda x: tf.reduce_sum(x) / tf.cast(tf.size(x), "float32"),
        lambda x: tf.reduce_sum(x / x.shape[0]),
        lambda x: tf.reduce_sum(tf.reduce_mean(x, 0) * tf.range(3.0)),
        penalty,
    ],
    "sum": [
        lambda x: tf.reduce_sum(tf.nn.relu(x - 9)) / 32,
        lambda x: tf.reduce_sum(tf.boolean_mask(x, x[:, 0, 0] > 0) ** 2),
        lambda x: tf.matmul(x[:, 0], x[:, 1], transpose_a=True),
        tf.nn.l2_loss,
        lambda x: cancelled(x * tf.cast(x > 9, "float32"), x),
        lambda x: tf.reduce_mean(x) * tf.cast(rows_of(x), "float32"),
    ],
    "neither": [
        lambda x: x - tf.reduce_mean(x, 0),
        lambda x: x / tf.reduce_max(x),
        lambda x: x[::-1] + x,
        lambda x: tf.roll(x, 1, 0),
        lambda x: tf.cumsum(x),
        lambda x: tf.nn.softmax(x, 0),
        lambda x: tf.sort(x, 0),
        lambda x: x + x[0],
        lambda x: tf.reshape(tf.transpose(x), x.shape),
        lambda x: tf.reshape(tf.concat([x, -x], 0), [-1, 2, 12])[:, 1],
        lambda x: tf.concat([x, -x], 0)[1 : x.shape[0] + 1],
        lambda x: tf.reduce_sum(x[:, 0] @ tf.transpose(x[:, 1]), 1),
        lambda x: tf.einsum("bid,cjd->bij", x, x),
        lambda x: x[:, 0, :1] + tf.reduce_mean(x[:, 0, :1] - x[:, 0, 0], 1, True),
        lambda x: tf.gather(x, tf.argmax(x[:, 0], 1)),
        lambda x: x * tf.cast(tf.range(rows_of(x)), "float32")[:, None, None],
        lambda x: x * tf.math.log(tf.cast(rows_of(x), "float32")),
        lambda x: tf.scan(lambda before, one: before + one, x),
        lambda x: tf.cond(tf.reduce_max(x) > 3, lambda: x, lambda: -x),
        lambda x: tf.numpy_function(lambda v: v - v.mean(), [x], tf.float32),
        lambda x: tf.sqrt(tf.reduce_mean(x**2)),
        lambda x: tf.reduce_mean(x) ** 2,
        lambda x: tf.reduce_mean(x) * tf.reduce_mean(x**2),
        lambda x: tf.reduce_mean(x) + tf.reduce_sum(tf.nn.relu(x - 1)),
        lambda x: tf.reduce_sum(x) + 1,
        lambda x: tf.reduce_sum(x) / tf.reduce_sum(tf.cast(x > 0, "float32")),
        lambda x: tf.reduce_mean(tf.boolean_mask(x, x > 0)),
        lambda x: tf.maximum(tf.reduce_mean(x), 1e-6),
        lambda x: tf.math.reduce_variance(x),
        lambda x: cancelled(x, x),
        lambda x: tf.sign(x * count_of_large(x)),
        lambda x: x / (x.shape[0] + 1),
        lambda x: tf.sign(x * tf.reduce_mean(x + 0.5)),
        lambda x: tf.reduce_sum(tf.reshape(tf.tile(x, [1, 25, 1]), [-1])[: 3 * 10**3]),
        lambda x: tf.reduce_sum(tf.boolean_mask(x, x[:, 0, 0] > -3)[:6]),
    ],
}


def measured(function):
    """What a function is found to be, on a batch and on two uneven pieces of it."""
    x = np.float32(RANDOM.normal(size=(12, 4, 3)))
    x[:5] -= 1
    x[-1, 0, 0] = 10
    whole, first, rest = (np.asarray(function(tf.constant(part))) for part in (x, x[:5], x[5:]))
    if whole.shape[:1] == (12,):
        return "rows" if np.allclose(whole, np.concatenate([first, rest]), atol=1e-4) else "neither"
    joined = {"sum": first + rest, "mean": (5 * first + 7 * rest) / 12}
    return next((rule for rule, v in joined.items() if np.allclose(whole, v, 1e-4)), "neither")


@pytest.mark.core
@pytest.mark.parametrize("kind", FUNCTIONS)
def test_the_graph_shows_what_cutting_a_batch_finds(kind):
    found = [shown(function, (4, 3)) for function in FUNCTIONS[kind]]
    found = [own if own in FUNCTIONS or kind != "neither" else "neither" for own in found]
    assert dict(enumerate(found)) == dict.fromkeys(range(len(found)), kind)
    assert [measured(function) for function in FUNCTIONS[kind]] == [kind] * len(found)


SEQUENCE, IMAGE, VOLUME = (6, 4), (8, 8, 3), (4, 4, 4, 2)
STOCK = [
    *((SEQUENCE, layer) for layer in (
        layers.Dense(3, "gelu"), layers.EinsumDense("abc,cd->abd", (6, 2)), layers.Flatten(),
        layers.Conv1D(2, 3, padding="causal", dilation_rate=2), layers.Conv1DTranspose(2, 3),
        layers.SeparableConv1D(2, 3), layers.MaxPooling1D(), layers.GlobalAveragePooling1D(),
        layers.UpSampling1D(), layers.Cropping1D(), layers.Permute((2, 1)), layers.PReLU(),
        layers.LayerNormalization(), layers.GroupNormalization(2), layers.RMSNormalization(),
        layers.UnitNormalization(), layers.Softmax(1), layers.Dropout(0.5), layers.Masking(),
        layers.SpatialDropout1D(0.5), layers.GaussianNoise(1.0), layers.AlphaDropout(0.5),
        layers.Bidirectional(layers.LSTM(2, dropout=0.1)), layers.RNN(layers.GRUCell(2), True),
        layers.TimeDistributed(layers.Dense(2)), layers.SpectralNormalization(layers.Dense(2)),
        layers.Activation("sparsemax"), layers.Discretization([0.0]), layers.Normalization(),
        layers.AdaptiveAveragePooling1D(3),
    )),
    *((IMAGE, layer) for layer in (
        layers.Conv2D(3, 3, groups=3), layers.Conv2D(2, 3, dilation_rate=2), layers.Resizing(5, 5),
        layers.Conv2DTranspose(2, 3, 2), layers.DepthwiseConv2D(3), layers.AveragePooling2D(2),
        layers.UpSampling2D(), layers.UpSampling2D(interpolation="bilinear"), layers.Rescaling(2),
        layers.ZeroPadding2D(), layers.CenterCrop(4, 4), layers.RandomFlip(),
        layers.RandomRotation(0.1), layers.RandomCrop(4, 4), layers.RandomZoom(0.1),
        layers.RandomContrast(0.1), layers.Solarization(), layers.ConvLSTM1D(2, 3),
    )),
    *((VOLUME, layer) for layer in (layers.Conv3D(2, 2), layers.MaxPooling3D())),
]  # fmt: skip


@pytest.mark.core
def test_stock_layers_keep_their_examples_apart():
    found = {}
    for shape, layer in STOCK:
        layer(tf.ones((2, *shape)))
        found[layer.name] = shown(lambda x, layer=layer: layer(x, training=True), shape)
    mask = layers.Masking()
    for layer in (
        layers.MultiHeadAttention(2, 2, dropout=0.1),
        layers.GroupQueryAttention(2, 4, 2),
    ):
        layer(*[tf.ones((2, *SEQUENCE))] * 2)
        call = lambda x, layer=layer: layer(mask(x), mask(x), use_causal_mask=True)  # noqa: E731
        found[layer.name] = shown(call, SEQUENCE)
    for layer in (layers.Attention(), layers.AdditiveAttention(), layers.Dot(2), layers.Maximum()):
        layer([tf.ones((2, *SEQUENCE))] * 2)
        found[layer.name] = shown(lambda x, layer=layer: layer([x, x]), SEQUENCE)
    assert {name: kind for name, kind in found.items() if kind != "rows"} == {}


def test_stock_layers_that_mix_examples_are_not_taken_for_known():
    assert shown(layers.MelSpectrogram(8, 4, num_mel_bins=2), (32,)) != "rows"
    assert shown(functools.partial(layers.RandomFlip(), training=True), (8, 8)) != "rows"
    equalizing = layers.Equalization(), layers.RandAugment()
    mixing = layers.MixUp(), layers.CutMix(), layers.Softmax(0), layers.BatchNormalization()
    for layer in (*mixing, *equalizing):
        layer(tf.ones((2, *IMAGE)))
        assert shown(lambda x, layer=layer: layer(x, training=True), IMAGE) != "rows", layer


@pytest.mark.core
def test_the_image_layers_that_are_taken_for_known_ignore_the_other_examples():
    images = np.float32(RANDOM.uniform(0, 60, (3, *IMAGE)))
    beside_others = np.concatenate([images[:1], 255 - 4 * images[1:]])
    found = {}
    for kind in (k for k in marks.KNOWN if k.__name__.startswith(("Random", "AutoContrast"))):
        needed = inspect.signature(kind).parameters.values()
        given = [
            4 if p.name in ("height", "width") else 0.5 for p in needed if p.default is p.empty
        ]
        options = {"value_range": (0, 255)} if "value_range" in map(str, needed) else {}
        options |= {} if kind is layers.AutoContrast else {"seed": 1}
        given = (
            [4]
            if kind is layers.RandomPosterization
            else given[: len(given) - 1 - ("value_range" in options)]
        )
        one, other = (kind(*given, **options)(x, training=True)[0] for x in (images, beside_others))
        found[kind.__name__] = np.allclose(one, other, atol=1e-3)
    assert len(found) > 15 and all(found.values()), found


def test_stock_losses_are_means_except_those_over_the_whole_batch():
    kinds = [v for v in vars(keras.losses).values() if isinstance(v, type)]
    found = {}
    for kind in (k for k in kinds if k.__name__ not in ("Loss", "Reduction", "CTC")):
        is_sparse = any(word in kind.__name__ for word in ("Sparse", "Generalized", "Circle"))
        found[kind.__name__] = shown(kind(), () if is_sparse else (4,), (4,))
    others = {name for name, rule in found.items() if rule != "mean"}
    # A hinge loss asks whether all of a batch's labels are 0 or 1.
    assert others == {"Circle", "Dice", "Tversky", "Hinge", "SquaredHinge"}
