"""Turns an error from inside a `tf.data` pipeline back into one that names its cause."""

import contextlib
import re
import weakref
from collections.abc import Iterator
from typing import Protocol

import tensorflow as tf

from dist_train.errors import DataError, UsageError

_MISCOUNTED = r"expected to contain (\d+) elements? but contained ((?:only|at least) \d+)"


class Files(Protocol):
    def find_damage(self) -> None:
        """Raises an error that names a missing or damaged file, if there is one."""


open_files = weakref.WeakSet[Files]()


@contextlib.contextmanager
def explained(name: str = "The data") -> Iterator[None]:
    """Explains a failure to read the data that messages call `name`."""
    try:
        yield
    except tf.errors.OpError as error:
        # TensorFlow reports an exception of Python code in a pipeline as text.
        if ours := re.search(r"^(?:dist_train\.errors\.)?UsageError: (.*)", error.message, re.M):
            raise UsageError(ours[1]) from None
        of_files = (
            tf.errors.DataLossError | tf.errors.NotFoundError | tf.errors.FailedPreconditionError
        )
        for files in list(open_files) if isinstance(error, of_files) else ():
            files.find_damage()
        if counted := re.search(_MISCOUNTED, error.message):
            raise DataError(
                f"{name} should have {counted[1]} elements in an epoch, and has {counted[2]}. "
                "Either a file has lost records, or a cache() or snapshot() holds other data or "
                "was cut short by an iterator that stopped early. Restore the file, or delete the "
                "cache's files. Read a cache in memory to its end before any other use."
            ) from None
        raise
