"""Turns an error from inside a `tf.data` pipeline back into one that names its cause."""

import contextlib
import re
import weakref
from collections.abc import Iterator
from typing import Protocol

import tensorflow as tf

from dist_train.errors import UsageError


class Files(Protocol):
    def find_damage(self) -> None:
        """Raises an error that names a missing or damaged file, if there is one."""


open_files = weakref.WeakSet[Files]()


@contextlib.contextmanager
def explained() -> Iterator[None]:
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
        raise
