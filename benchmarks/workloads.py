"""The work that every contestant does: the same network, first weights and micro-batches.

Only NumPy is imported at the top, since each contestant has an environment of its own.
"""

import dataclasses
import math
import pydoc_data.topics

import numpy as np

REPLICAS = 2
LEARNING_RATE = 1e-3
EPSILON = 1e-7
LENGTH, WIDTH, HEADS, VOCABULARY = 64, 128, 4, 256
TEXT_LENGTH = 128  # Real text is cut and padded to this many tokens.
ROWS, LOOKUPS, ROW_WIDTH = 1_000_000, 8, 32
SIDE, RANK = 64, 4
PRESETS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "distilbert": "distilbert/distilbert-base-uncased",
    "lora": "distilbert/distilgpt2",
}


@dataclasses.dataclass(frozen=True)
class Workload:
    """A network with its batch.

    Attributes:
        updates: How many make up one pass over the data.
        multiplies: Multiply-adds in one example's forward pass, or 0 if that varies.
        epochs: The passes in one timed round.
        blocks: With `width` and `length`, the size of a made-up transformer.
    """

    name: str
    batch_size: int
    micro_batches: int
    updates: int
    multiplies: int
    epochs: int = 2
    precision: str = "float32"
    blocks: int = 2
    width: int = WIDTH
    length: int = LENGTH

    @property
    def network(self) -> str:
        return self.name.partition("-")[0]

    @property
    def is_text(self) -> bool:
        return self.name.endswith(("-text", "-instruct"))

    @property
    def is_real(self) -> bool:
        return self.network in PRESETS

    @property
    def environment(self) -> str | None:
        """Where a contestant on TensorFlow runs, unless it needs an environment of its own."""
        return "backbones" if self.is_real else None

    @property
    def learning_rate(self) -> float:
        return 1e-5 if self.is_real or self.blocks > 2 else LEARNING_RATE

    @property
    def micro_batch(self) -> int:
        return self.batch_size // self.micro_batches

    @property
    def classifies(self) -> bool:
        return self.name != "tiny"

    @property
    def operations_per_update(self) -> int:
        """Frozen weights need no gradient, which saves one of three products."""
        return (4 if self.network == "lora" else 6) * self.multiplies * self.batch_size

    def shares(self, sorts: bool = False) -> list[tuple[np.ndarray, ...]]:
        """Cuts the data into what one replica takes at once. Text is padded to its longest.

        With `sorts`, each batch is sorted by length and dealt to the replicas there and back.
        """
        data, rows = self.data(), self.micro_batch // REPLICAS
        if sorts:
            lengths = np.count_nonzero(data[0], axis=1).reshape(self.updates, -1)
            order = np.argsort(-lengths) + self.batch_size * np.arange(self.updates)[:, None]
            order = order.reshape(self.updates, self.micro_batches, REPLICAS, rows)
            order[:, 1::2] = order[:, 1::2, ::-1].copy()
            data = tuple(x[order.ravel()] for x in data)
        pieces = list(zip(*(np.split(x, len(x) // rows) for x in data), strict=True))
        if not self.is_text:
            return pieces
        longest = [np.count_nonzero(piece[0], axis=1).max() for piece in pieces]
        return [
            tuple(x[:, :length].copy() if x.ndim > 1 else x for x in piece)
            for piece, length in zip(pieces, longest, strict=True)
        ]

    def data(self) -> tuple[np.ndarray, ...]:
        random, count = np.random.default_rng(0), self.batch_size * self.updates
        if self.is_text:
            tokens = _paragraphs(PRESETS[self.network], count)
            if self.network == "distilbert":
                return tokens, tokens[:, 1] % 10
            labels = np.pad(tokens[:, 1:], [(0, 0), (0, 1)])
            # An update's weights have a mean of 1 for each example, so no peer has to count tokens.
            counts = labels > 0
            if self.name == "lora-instruct":  # The first half of each text is a prompt.
                counts &= np.arange(TEXT_LENGTH) >= counts.sum(1, keepdims=True) // 2
            weights = np.float32(counts).reshape(self.updates, -1)
            weights *= self.batch_size / weights.sum(1, keepdims=True)
            return tokens, labels, weights.reshape(labels.shape)
        if self.network in ("transformer", "lora", "distilbert"):
            words = 30_000 if self.is_real else VOCABULARY
            tokens = random.integers(0, words, (count, self.length))
            tokens = tokens.astype("int32")
            return tokens, tokens[:, 1] % 10 if self.network == "distilbert" else np.roll(
                tokens, 1, 1
            )
        if self.name == "embedding":
            rows = random.integers(0, ROWS, (count, LOOKUPS), "int32")
            return rows, rows[:, 0] % 10
        shapes = {"tiny": (10,), "mlp": (784,), "cnn": (28, 28, 1), "resnet18": (SIDE, SIDE, 3)}
        x = random.standard_normal((count, *shapes[self.network]), "float32")
        return x, x.reshape(count, -1)[:, :10].argmax(1).astype("int32") if self.classifies else x


def _paragraphs(preset, count):
    """Draws paragraphs of Python's language reference, as token ids that are padded with 0."""
    import tokenizers

    pages = pydoc_data.topics.topics.values()
    texts = sorted({" ".join(p.split()) for x in pages for p in x.split("\n\n") if p[:1].isalpha()})
    drawn = np.random.default_rng(0).choice([t for t in texts if "!" not in t], count, False)
    tokenizer = tokenizers.Tokenizer.from_pretrained(preset)  # GPT-2's token 0 is "!".
    tokenizer.enable_truncation(TEXT_LENGTH)
    tokenizer.enable_padding(length=TEXT_LENGTH)
    return np.int32([each.ids for each in tokenizer.encode_batch(drawn.tolist())])


def _blocks(count, width):
    return count * (12 * width**2 + 2 * LENGTH * width)


_MADE_UP = (
    Workload("tiny", 64, 4, 32, 2 * (10 * 32 + 32 * 3), epochs=16),
    Workload("mlp", 256, 8, 8, 784 * 1280 + 1280 * 1280 + 1280 * 10),
    Workload("cnn", 128, 4, 16, 26 * 26 * 9 * 32 + 11 * 11 * 9 * 32 * 64 + 1600 * 128 + 1280),
    Workload("transformer", 32, 4, 8, LENGTH * (_blocks(2, WIDTH) + WIDTH * VOCABULARY)),
    Workload("embedding", 256, 4, 2, LOOKUPS * ROW_WIDTH * 64 + 640),
)
_REAL = (
    Workload("resnet18", 64, 2, 2, 1_814_000_000 * SIDE**2 // 224**2),
    Workload("distilbert", 16, 2, 1, LENGTH * _blocks(6, 768)),
    Workload("lora", 8, 2, 1, LENGTH * (_blocks(6, 768) + 768 * 50257)),
)
_REAL += tuple(
    dataclasses.replace(each, name=f"{each.name}-bf16", precision="mixed_bfloat16")
    for each in _REAL
)
_TEXT = tuple(
    Workload(name, 32, 2, 2, 0, epochs=1)
    for name in ("distilbert-text", "lora-text", "lora-instruct")
)
_DEEP = Workload("transformer-deep", 16, 1, 3, 0, blocks=12, width=512)
_TRANSFER = tuple(Workload(f"mobilenet-{part}", 32, 1, 0, 0) for part in ("head", "top"))
WORKLOADS = {each.name: each for each in (*_MADE_UP, *_REAL, *_TEXT, _DEEP, *_TRANSFER)}
MADE_UP = [workload.name for workload in _MADE_UP]


def weight_shapes(workload):
    """The weights in Keras's order and layout, so that every peer starts from the same values."""

    def dense(*sizes):
        return [shape for pair in zip(sizes, sizes[1:], strict=False) for shape in (pair, pair[1:])]  # noqa: RUF007

    width, heads, words = workload.width, HEADS, VOCABULARY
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
        "transformer": [(words, width), *block * workload.blocks, *dense(width, words)],
        "embedding": [
            (ROWS, ROW_WIDTH),
            *dense(LOOKUPS * ROW_WIDTH, 64, 10),
        ],
    }[workload.network]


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

    if workload.is_real:
        import real_models

        keras.config.set_dtype_policy(workload.precision)
        return real_models.build(workload)
    if workload.network == "transformer":
        model = _transformer(keras, workload.blocks, workload.width, workload.length)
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


def keras_optimizer(workload: Workload, **options):
    import keras

    return keras.optimizers.Adam(workload.learning_rate, epsilon=EPSILON, **options)


def _transformer(keras, blocks, width, length):
    layers = keras.layers
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(VOCABULARY, width)(tokens)
    for _ in range(blocks):
        normal = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(HEADS, width // HEADS, use_bias=False)
        x = x + attention(normal, normal, use_causal_mask=True)
        x = x + layers.Dense(width)(layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, layers.Dense(VOCABULARY)(x))
