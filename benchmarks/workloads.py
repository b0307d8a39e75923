"""The work that every contestant does: the same network, first weights and micro-batches.

Only NumPy is imported at the top, since each contestant has an environment of its own.
"""

import dataclasses
import math

import numpy as np

REPLICAS = 2
LEARNING_RATE = 1e-3
EPSILON = 1e-7
LENGTH, WIDTH, HEADS, VOCABULARY = 64, 128, 4, 256
ROWS, LOOKUPS, ROW_WIDTH = 1_000_000, 8, 32


@dataclasses.dataclass(frozen=True)
class Workload:
    """A network with its batch.

    Attributes:
        updates: How many make up one timed round, and one pass over the data.
        multiplies: Multiply-adds in one example's forward pass.
    """

    name: str
    batch_size: int
    micro_batches: int
    updates: int
    multiplies: int

    @property
    def micro_batch(self) -> int:
        return self.batch_size // self.micro_batches

    @property
    def classifies(self) -> bool:
        return self.name != "tiny"

    @property
    def operations_per_update(self) -> int:
        return 6 * self.multiplies * self.batch_size

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        random, count = np.random.default_rng(0), self.batch_size * self.updates
        if self.name == "transformer":
            tokens = random.integers(0, VOCABULARY, (count, LENGTH), "int32")
            return tokens, np.roll(tokens, 1, axis=1)
        if self.name == "embedding":
            rows = random.integers(0, ROWS, (count, LOOKUPS), "int32")
            return rows, rows[:, 0] % 10
        shape = {"tiny": (10,), "mlp": (784,), "cnn": (28, 28, 1)}[self.name]
        x = random.standard_normal((count, *shape), "float32")
        return x, x if self.name == "tiny" else x.reshape(count, -1)[:, :10].argmax(1).astype(
            "int32"
        )


_BLOCK = 12 * WIDTH**2 + 2 * LENGTH * WIDTH
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("tiny", 64, 4, 256, 2 * (10 * 32 + 32 * 3)),
        Workload("mlp", 256, 8, 12, 784 * 1280 + 1280 * 1280 + 1280 * 10),
        Workload("cnn", 128, 4, 24, 26 * 26 * 9 * 32 + 11 * 11 * 9 * 32 * 64 + 1600 * 128 + 1280),
        Workload("transformer", 32, 4, 8, LENGTH * (2 * _BLOCK + WIDTH * VOCABULARY)),
        Workload("embedding", 256, 4, 4, LOOKUPS * ROW_WIDTH * 64 + 640),
    )
}


def weight_shapes(name):
    """The weights in Keras's order and layout, so that every peer starts from the same values."""

    def dense(*sizes):
        return [shape for pair in zip(sizes, sizes[1:], strict=False) for shape in (pair, pair[1:])]  # noqa: RUF007

    width, heads, words = WIDTH, HEADS, VOCABULARY
    norm, projection = [(width,)] * 2, (width, heads, width // heads)
    block = [
        *norm,
        *[projection] * 3,
        (heads, width // heads, width),
        *norm,
        *dense(width, 4 * width, width),
    ]
    return {
        "tiny": dense(10, 32, 3, 32, 10),
        "mlp": dense(784, 1280, 1280, 10),
        "cnn": [(3, 3, 1, 32), (32,), (3, 3, 32, 64), (64,), *dense(1600, 128, 10)],
        "transformer": [(words, width), *block, *block, *dense(width, words)],
        "embedding": [
            (ROWS, ROW_WIDTH),
            *dense(LOOKUPS * ROW_WIDTH, 64, 10),
        ],
    }[name]


def first_weights(shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """Weights in Keras's order and layout. Vectors start at 0.1, so that gains are not zero."""
    random = np.random.default_rng(1)
    return [
        np.full(shape, 0.1, "float32")
        if len(shape) == 1
        else random.standard_normal(shape, "float32")
        / np.float32(math.sqrt(min(math.prod(shape[:-1]), 2000)))
        for shape in shapes
    ]


def keras_model(workload: Workload):
    import keras
    from keras import layers

    if workload.name == "transformer":
        model = _transformer(keras)
    else:
        body = {
            "tiny": lambda: [
                keras.Input((10,)),
                *(layers.Dense(n, "relu") for n in (32, 3, 32)),
            ],
            "mlp": lambda: [
                keras.Input((784,)),
                *(layers.Dense(1280, "relu") for _ in range(2)),
            ],
            "cnn": lambda: [
                keras.Input((28, 28, 1)),
                *(layers.Conv2D(32, 3, activation="relu"), layers.MaxPooling2D()),
                *(layers.Conv2D(64, 3, activation="relu"), layers.MaxPooling2D()),
                *(layers.Flatten(), layers.Dense(128, "relu")),
            ],
            "embedding": lambda: [
                keras.Input((LOOKUPS,), dtype="int32"),
                layers.Embedding(ROWS, ROW_WIDTH, embeddings_initializer="zeros"),
                *(layers.Flatten(), layers.Dense(64, "relu")),
            ],
        }[workload.name]()
        model = keras.Sequential([*body, layers.Dense(10)])
    model.set_weights(first_weights([tuple(weight.shape) for weight in model.weights]))
    return model


def keras_loss(workload: Workload, **options):
    import keras

    if workload.classifies:
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)
    return keras.losses.MeanSquaredError(**options)


def keras_optimizer(**options):
    import keras

    return keras.optimizers.Adam(LEARNING_RATE, epsilon=EPSILON, **options)


def _transformer(keras):
    layers = keras.layers
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(VOCABULARY, WIDTH)(tokens)
    for _ in range(2):
        normal = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(HEADS, WIDTH // HEADS, use_bias=False)
        x = x + attention(normal, normal, use_causal_mask=True)
        x = x + layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "relu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, layers.Dense(VOCABULARY)(x))
