"""Converts the user's arrays and tables to columns, and reads rows from those."""

import dataclasses
import functools
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import tensorflow as tf

from dist_train.compat import datasets
from dist_train.compat.tensor_types import Nest
from dist_train.data import checksums
from dist_train.errors import UsageError

if TYPE_CHECKING:
    import pandas
    import scipy.sparse

_LARGEST_COPY = 2**24  # Bytes. A tensor is read without Python, which a small model would wait for.


@dataclasses.dataclass(frozen=True, eq=False)
class _InPlace:
    """An array of the user's, whose rows are converted to `dtype` as they are read."""

    array: np.ndarray
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def to_numpy(self) -> np.ndarray:
        return self.array


_Column: TypeAlias = "tf.Tensor | np.memmap | _InPlace | scipy.sparse.csr_array"


def converted(value: Nest, floatx: str | None, in_place: bool) -> Nest:
    """Converts a nest of arrays. A list of arrays is a nest; a list of numbers is an array.

    Args:
        floatx: The dtype that floats in memory are to be read as.
        in_place: Whether large arrays stay where they are, instead of becoming tensors.
    """
    if isinstance(value, dict):
        return {name: converted(member, floatx, in_place) for name, member in value.items()}
    if isinstance(value, tuple) or (
        isinstance(value, list) and value and all(getattr(v, "ndim", 0) for v in value)
    ):
        return tuple(converted(member, floatx, in_place) for member in value)
    if isinstance(value, np.memmap | tf.Tensor):
        return value
    if value is None or isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        raise not_dense(value)
    if hasattr(value, "tocsr"):  # One of SciPy's sparse matrices.
        return value.tocsr()
    is_table = hasattr(value, "columns") and hasattr(value, "to_numpy")
    value = table_values(value) if is_table else value
    try:
        array = np.asarray(value)
        dtype = np.dtype(floatx if floatx and array.dtype.kind == "f" else array.dtype)
        if in_place and array.nbytes > _LARGEST_COPY and array.dtype.kind in "biuf":
            return _InPlace(array, dtype.newbyteorder("="))
        return tf.convert_to_tensor(array.astype(dtype, copy=False))
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"The data holds something that is not a rectangular array ({error}). For examples "
            "whose lengths vary, use a tf.data.Dataset."
        ) from None


def is_in_memory(column: object) -> bool:
    return isinstance(column, _InPlace | tf.Tensor)


def rows(column: _Column, keys: tf.Tensor) -> tf.Tensor:
    """Returns the rows at `keys`, as [*keys.shape, ...]."""
    if tf.is_tensor(column):
        return tf.gather(column, keys)
    read = tf.numpy_function(functools.partial(_read, column), [keys], column.dtype)
    return tf.ensure_shape(read, [*keys.shape, *column.shape[1:]])


def table_values(table: "pandas.DataFrame") -> np.ndarray:
    """Returns a DataFrame as one array."""
    if len(set(table.dtypes)) <= 1:
        return np.asarray(table)
    if text := [str(name) for name, kind in table.dtypes.items() if kind.kind not in "biuf"]:
        raise UsageError(
            f"The table's columns {', '.join(text)} are not numbers. Encode them, or give the "
            "columns as a dict."
        )
    return np.asarray(table.to_numpy("float64", na_value=np.nan))


def is_none(member: object) -> bool:
    """Returns whether a member of an element is `None`, or is the spec that tf.data gives that."""
    return member is None or datasets.is_spec_of_none(member)


def without_absent(element: Nest) -> Nest:
    """Drops the labels or weights at the end of an element, if they are given as `None`."""
    while type(element) is tuple and len(element) in (2, 3) and is_none(element[-1]):
        element = element[:-1]
    return element


def checksum(column: _Column) -> int:
    """Returns a checksum of all of a column's values."""
    if isinstance(column, _InPlace | np.memmap):
        return checksums.of_rows(column.array if isinstance(column, _InPlace) else column)
    is_sparse = hasattr(column, "indptr")
    return checksums.of([column.data, column.indices, column.indptr] if is_sparse else column)


def not_dense(member: object) -> UsageError:
    kind = "None" if member is None else f"a {type(member).__name__}"
    return UsageError(f"The data holds {kind}. Give dense arrays, with any padding masked.")


def _read(column: _Column, at: np.ndarray) -> np.ndarray:
    if isinstance(column, _InPlace):
        return np.asarray(column.array[at], column.dtype)
    if isinstance(column, np.memmap):
        return np.asarray(column[at])
    return np.reshape(column[np.ravel(at)].toarray(), (*np.shape(at), *column.shape[1:]))
