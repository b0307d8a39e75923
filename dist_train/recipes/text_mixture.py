"""A small byte-level language model on a weighted mixture of text files, packed with Grain.

    dist-train train --task=text_mixture --set=sources='{"books.txt": 3, "code/*.txt": 1}'

docs/recipes/text_mixture.md has the result.
"""

import glob
import os
import pydoc_data.topics
from collections.abc import Iterator, Mapping

import keras
import numpy as np

import dist_train as dt
from dist_train.recipes.language_model import START, generated_lines
from dist_train.recipes.texts import read_lines

Example = dict[str, np.ndarray]


def packed_transformer(length: int, width: int, blocks: int) -> keras.Model:
    """Builds a causal transformer in which a token attends only within its own document."""
    tokens, segments, positions = (
        keras.Input((length,), dtype="int32", name=name)
        for name in ("tokens", "segments", "positions")
    )
    same_document = keras.ops.equal(segments[:, :, None], segments[:, None, :])
    x = keras.layers.Embedding(START + 1, width, name="bytes")(tokens)
    x = x + keras.layers.Embedding(length, width, name="places")(positions)
    for _ in range(blocks):
        normal = keras.layers.LayerNormalization()(x)
        attention = keras.layers.MultiHeadAttention(4, width // 4)
        x = x + attention(normal, normal, attention_mask=same_document, use_causal_mask=True)
        wide = keras.layers.Dense(4 * width, "relu")(keras.layers.LayerNormalization()(x))
        x = x + keras.layers.Dense(width)(wide)
    logits = keras.layers.Dense(START + 1, name="head")(keras.layers.LayerNormalization()(x))
    return keras.Model({"tokens": tokens, "segments": segments, "positions": positions}, logits)


def _pieces(documents: list[str], length: int) -> Iterator[bytes]:
    """Cuts each document, with its closing newline, into pieces that fit one row."""
    for text in (document.encode() + b"\n" for document in documents):
        yield from (text[start : start + length] for start in range(0, len(text), length))


def _encode(piece: bytes) -> Example:
    targets = np.frombuffer(piece, np.uint8).astype("int32") + 1  # 0 is padding.
    return {"tokens": np.concatenate([[START], targets[:-1]], dtype="int32"), "targets": targets}


def _as_example(row: Example) -> tuple[Example, np.ndarray, np.ndarray]:
    """Turns a packed row into inputs, targets and token weights, each of shape [length]."""
    inputs = {"segments": row["tokens_segment_ids"], "positions": row["tokens_positions"]}
    weights = (row["targets"] > 0).astype("float32")
    return inputs | {"tokens": row["tokens"]}, row["targets"], weights


def _documents(sources: Mapping[str, float] | None) -> dict[str, list[str]]:
    """Reads each source's documents, of which a file has one on each line."""
    if not sources:
        reference = "\n".join(pydoc_data.topics.topics.values()).splitlines()
        prose = dict.fromkeys(line for line in reference if line[:1].isalpha())
        return {"sentences": generated_lines(), "reference": list(prose)}
    found = {}
    for pattern, weight in sources.items():
        if not (isinstance(weight, int | float) and weight > 0):
            raise dt.UsageError(
                f"The weight of {pattern} must be a number above 0, not {weight!r}."
            )
        paths = sorted(glob.glob(os.path.expanduser(pattern), recursive=True)) or [pattern]
        found[pattern] = [line for path in paths for line in read_lines(path)]
        if len(found[pattern]) < 20:
            raise dt.UsageError(
                f"{pattern} is too short. Give 20 lines or more, each one document."
            )
    return found


@dt.defaults(batch_size=32, accumulation_steps=2, steps=300, log_every=20, eval_every=100)
def text_mixture(
    sources: dict[str, float] | None = None,
    length: int = 128,
    width: int = 64,
    blocks: int = 2,
    lr: float = 3e-3,
    data_seed: int = 0,
) -> dt.Task:
    try:
        import grain
    except ImportError:
        raise dt.UsageError('This recipe needs Grain. Run `pip install ".[grain]"`.') from None

    def packed(pieces: "grain.MapDataset") -> "grain.IterDataset":
        examples = pieces.map(_encode).to_iter_dataset(
            grain.ReadOptions(0, 0)
        )  # They are in memory.
        lengths = {"tokens": length, "targets": length}
        rows = grain.experimental.FirstFitPackIterDataset(
            examples, length_struct=lengths, num_packing_bins=32, seed=data_seed
        )
        return rows.map(_as_example)

    def source(documents: list[str]) -> "grain.MapDataset":
        return grain.MapDataset.source(list(_pieces(documents, length)))

    documents = _documents(sources)
    training = [
        source([line for n, line in enumerate(lines) if n % 20]).shuffle(data_seed + rank).repeat()
        for rank, lines in enumerate(documents.values())
    ]
    weights = list(sources.values()) if sources else None
    return dt.Task(
        model=packed_transformer(length, width, blocks),
        optimizer=keras.optimizers.AdamW(lr, global_clipnorm=1.0),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        train_data=packed(grain.MapDataset.mix(training, weights)),
        eval_sets={name: packed(source(lines[::20][:1000])) for name, lines in documents.items()},
    )
