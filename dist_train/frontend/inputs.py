"""Turns the data that `Model.fit` takes into sources."""

import math
import zlib
from collections.abc import Iterable, Sized
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat.tensor_types import ArrayNest
from dist_train.data import sources, stages
from dist_train.data.columns import is_none, table_values
from dist_train.data.python_batches import PythonBatches
from dist_train.data.sources import Source
from dist_train.errors import UsageError

_DIGESTED_ROWS = 64


def is_batched(x: object) -> bool:
    """Returns whether `x` yields whole batches, and is not arrays."""
    is_array = isinstance(x, dict | list | tuple | str) or hasattr(x, "shape")
    return isinstance(x, Iterable) and not is_array


def arrays(x: ArrayNest | None, y: ArrayNest | None, weights: ArrayNest | None) -> ArrayNest:
    """Returns the arrays as one nest, in the form in which Keras hands a batch to `train_step`."""
    x, y, weights = (keras.tree.map_structure(_as_array, _nest(part)) for part in (x, y, weights))
    if x is None:
        raise UsageError("fit needs data: arrays, a tf.data.Dataset, a PyDataset or a generator.")
    if tf.nest.is_nested(y) and weights is not None and not tf.nest.is_nested(weights):
        weights = tf.nest.map_structure(lambda _: weights, y)
    return keras.utils.pack_x_y_sample_weight(x, y, weights)


def rows(columns: ArrayNest) -> int:
    lengths = {tuple(column.shape[:1]) for column in _present(columns)}
    if len(lengths) > 1 or () in lengths:
        raise UsageError(f"The arrays must have one row per example, but they have {lengths}.")
    return int(lengths.pop()[0])


def split(columns: ArrayNest, share: float) -> tuple[ArrayNest, ArrayNest]:
    """Returns the training rows, and the last `share` of the rows for validation."""
    count = rows(columns)
    if not 0 < (at := math.floor(count * (1.0 - share))) < count:
        raise UsageError(f"validation_split={share} leaves one side none of the {count} examples.")
    return tuple(
        tf.nest.map_structure(
            lambda column, part=part: None if column is None else column[part], columns
        )
        for part in (slice(at), slice(at, None))
    )


def of_arrays(columns: ArrayNest, batch_size: int, steps: int | None = None) -> Source:
    """Makes a source of arrays. As in Keras, floats of every width become `floatx`."""

    def prepared(column: np.ndarray) -> np.ndarray:
        return column[: steps * batch_size] if steps and is_dense(column) else column

    source = sources.ArraySource(tf.nest.map_structure(prepared, columns), keras.config.floatx())
    source.batch_size = batch_size
    return source


def of_batches(x: Any, seed: int, batches_per_update: int = 1, steps: int | None = None) -> Source:
    source: Source
    if isinstance(x, tf.data.Dataset):
        specs = (spec for spec in tf.nest.flatten(x.element_spec) if not is_none(spec))
        if any(spec.shape.rank == 0 for spec in specs):
            raise UsageError("The dataset holds single examples. Batch it, as Keras needs too.")
        source = sources.dataset(x.take(steps) if steps else x, batched=True)
        source.keeps_seeds = True
    else:
        source = PythonBatches(x, seed, steps, batches_per_update)
    source.batches_per_update, source.may_run_out = batches_per_update, True
    return source


def of_validation_batches(x: Iterable[ArrayNest], seed: int, steps: int | None) -> Source:
    """Makes a source that draws anew in each evaluation, as it does under Keras."""
    source = of_batches(x, seed, steps=steps)
    is_dataset = isinstance(x, tf.data.Dataset)
    source.is_sampled = not is_dataset or stages.differs_by_pass(x, bool(steps))
    return source


def length(batches: object) -> int | None:
    """Returns how many batches there are, if that is known without reading them."""
    if isinstance(batches, tf.data.Dataset):
        return count if (count := int(batches.cardinality())) >= 0 else None
    if isinstance(batches, keras.utils.PyDataset):
        return batches.num_batches
    return len(batches) if isinstance(batches, Sized) else None


def is_dense(columns: object) -> bool:
    others = tf.RaggedTensor | tf.SparseTensor | None
    return not any(isinstance(column, others) for column in tf.nest.flatten(columns))


def describe(data: ArrayNest) -> str:
    """Summarises data well enough to tell that a rerun has other data, without reading it all."""
    if isinstance(data, tf.data.Dataset):
        count = int(data.cardinality())
        return f"a Dataset of {count} batches" if count >= 0 else "a Dataset"
    if is_batched(data):
        return f"a {type(data).__name__}"
    count, digest = rows(data), 0
    at = np.unique(np.linspace(0, count - 1, min(count, _DIGESTED_ROWS), dtype=int))
    for column in _present(data):
        if isinstance(column, tf.RaggedTensor | tf.SparseTensor):
            column = np.resize(tf.nest.flatten(column, True)[0].numpy(), count)
        some = column[at].toarray() if hasattr(column, "toarray") else column[at]
        digest = zlib.crc32(
            repr(some.tolist()).encode() if some.dtype == object else some.tobytes(), digest
        )
    return f"{count} examples with the checksum {digest:08x}"


def _present(columns: object) -> list[np.ndarray]:
    return [column for column in tf.nest.flatten(columns) if column is not None]


def _nest(value: object) -> object:
    """Converts lists: a list of arrays becomes a tuple, and one of numbers or text an array."""
    if isinstance(value, dict):
        return {name: _nest(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        is_nest = value and all(map(_is_member, value))
        return tuple(map(_nest, value)) if is_nest else np.asarray(value)
    return value


def _is_member(value: object) -> bool:
    """Returns whether a member of a list is an input of its own, and not one example's values."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_member, value))
    return value is None or isinstance(value, dict) or bool(len(getattr(value, "shape", ())))


def _as_array(column: np.ndarray) -> np.ndarray:
    if isinstance(column, np.ndarray) or not is_dense(column):
        return column
    if hasattr(column, "tocsr"):
        return column.tocsr()
    if hasattr(column, "to_numpy"):  # Keras takes a pandas Series for a table of one column.
        return table_values(column) if column.ndim == 2 else column.to_numpy()[:, None]
    return np.asarray(column)
