"""A small byte-level transformer on lines of uneven length.

    dist-train train --task=language_model --cpu_devices=2 [--set=text=book.txt]

docs/recipes/language_model.md has the result.
"""

import keras
import numpy as np

import dist_train as dt
from dist_train.recipes.texts import read_lines

START = 257  # Bytes are 1 to 256, and 0 is padding.
_WORDS = (
    ("the", "one", "that", "every"),
    ("", "small", "quiet", "very patient", "rather forgetful"),
    ("fox", "engineer", "river", "librarian", "comet"),
    ("sees", "follows", "remembers", "outruns"),
    ("it", "the moon", "a long train", "nothing at all"),
)


def generated_lines() -> list[str]:
    random = np.random.default_rng(0)
    choices = ([random.choice(words) for words in _WORDS] for _ in range(4000))
    return [" ".join(filter(None, words)) for words in choices]


def _encode(lines: list[str], length: int) -> tuple[np.ndarray, ...]:
    """Returns inputs, next bytes and token masks as [lines, length], which a TPU can take."""
    ended = [line.encode() + b"\n" for line in lines]
    pieces = [line[at : at + length] for line in ended for at in range(0, len(line), length)]
    targets = np.zeros((len(pieces), length), "int32")
    for row, piece in zip(targets, pieces, strict=True):
        row[: len(piece)] = np.frombuffer(piece, np.uint8).astype("int32") + 1
    inputs = np.pad(targets[:, :-1], [(0, 0), (1, 0)], constant_values=START)
    return inputs, targets, (targets > 0).astype("float32")


def transformer(length: int, width: int, blocks: int, dropout: float = 0.0) -> keras.Model:
    """Builds a causal transformer. Padding comes last, so no real token attends to it."""
    tokens = keras.Input((length,), dtype="int32")
    places = keras.ops.cumsum(keras.ops.ones_like(tokens), axis=1) - 1
    x = keras.layers.Embedding(START + 1, width, name="bytes")(tokens)
    x = x + keras.layers.Embedding(length, width, name="places")(places)
    for _ in range(blocks):
        normal = keras.layers.LayerNormalization()(x)
        attention = keras.layers.MultiHeadAttention(4, width // 4, dropout=dropout)
        x = x + attention(normal, normal, use_causal_mask=True)
        wide = keras.layers.Dense(4 * width, "relu")(keras.layers.LayerNormalization()(x))
        x = x + keras.layers.Dense(width)(wide)
    head = keras.layers.Dense(START + 1, name="head")
    return keras.Model(tokens, head(keras.layers.LayerNormalization()(x)))


@dt.defaults(batch_size=64, accumulation_steps=4, steps=200, log_every=10, eval_every=100)
def language_model(
    text: str | None = None,
    length: int = 64,
    width: int = 64,
    blocks: int = 2,
    lr: float = 3e-3,
    dropout: float = 0.0,
) -> dt.Task:
    data = _encode(read_lines(text) if text else generated_lines(), length)
    if len(data[0]) < 2:
        raise dt.UsageError(
            f"text={text} is too short to train and evaluate on. Give a longer one."
        )
    held_out = max(1, len(data[0]) // 20)
    return dt.Task(
        model=transformer(length, width, blocks, dropout),
        optimizer=keras.optimizers.AdamW(lr, global_clipnorm=1.0),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        train_data=tuple(array[:-held_out] for array in data),
        eval_data=tuple(array[-held_out:] for array in data),
    )
