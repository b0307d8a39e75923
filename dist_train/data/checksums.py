"""Checksums of data, to tell whether two reads or two workers have the same."""

import contextlib
import os
import zlib
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from dist_train.host import heartbeat
from dist_train.storage import downloads, files

_SAMPLED_VALUES = 4096
_CHUNK_BYTES = 2**24
_LARGEST_READ_AGAIN = 2**26  # Bytes. A larger mapped array's checksum is kept in the cache.


def of(nest: object, start: int = 0) -> int:
    """Returns a checksum of the shapes and values of a nest of arrays, tensors and plain values."""
    for leaf in tf.nest.flatten(nest, expand_composites=True):
        array = _as_array(leaf)
        start = zlib.crc32(repr(array.shape).encode(), start)
        if not array.dtype.hasobject:
            start = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, start)
            continue
        for item in array.flat:
            if isinstance(item, np.ndarray):  # Its `repr` would leave values out.
                item = of(item)
            text = item if isinstance(item, bytes) else repr(item).encode()
            start = zlib.crc32(text, start ^ len(text))
    return start


def of_sample(array: np.ndarray) -> int:
    """Returns a checksum of a few thousand values from all over an array."""
    at = np.linspace(0, array.size - 1, min(array.size, _SAMPLED_VALUES), dtype=np.int64)
    return of(array[np.unravel_index(at, array.shape)])


def of_rows(array: np.ndarray) -> int:
    """Returns a checksum of all of an array, which may be mapped from a file of any size."""

    def read() -> int:
        total, step = 0, max(1, _CHUNK_BYTES * len(array) // max(1, array.nbytes))
        for at in range(0, len(array), step):
            heartbeat.note_progress()
            total = of(array[at : at + step], total)
        return total

    if not isinstance(array, np.memmap) or array.nbytes <= _LARGEST_READ_AGAIN:
        return read()
    if array.mode != "r" or not array.filename:  # The file's time may not show a change.
        return read()
    mapped = array
    while isinstance(mapped.base, np.memmap):
        mapped = mapped.base
    offset = mapped.offset + array.ctypes.data - mapped.ctypes.data
    view = repr((offset, array.shape, array.strides, array.dtype))
    return _remembered(os.fspath(array.filename), view, read)


def of_file(path: str) -> int:
    """Returns a checksum of all of a file's bytes."""

    def read() -> int:
        total = 0
        for chunk in files.chunks(path):
            heartbeat.note_progress()
            total = zlib.crc32(chunk, total)
        return total

    return _remembered(path, "", read)


def of_files(parts: Sequence[tuple[str, int, int]]) -> dict[str, int]:
    """Returns a checksum for each file of records, given as its name, a start and a count.

    It covers all the bytes of a local file. A remote one is shared, and counts by its name.
    """
    found = {}
    for number, (name, skip, take) in enumerate(parts, 1):
        content = name if files.is_remote(name) else of_file(name)
        found[f"file {number} of {len(parts)}"] = of((skip, take, content))
    return found


def _as_array(leaf: object) -> np.ndarray:
    try:
        return np.asarray(leaf, object if isinstance(leaf, bytes | str) else None)
    except (ValueError, TypeError):  # Such as sequences of several lengths.
        return np.asarray(repr(leaf))


def _remembered(path: str, part: str, read: Callable[[], int]) -> int:
    """Reads a part of a file only once on this machine, until the file changes."""
    try:
        noted = downloads.cache_path(f"checksums-{of(part)}", path)
    except OSError:  # A mapped file may have been deleted.
        return read()
    with contextlib.suppress(OSError, ValueError):
        return int(files.read(noted))
    found = read()
    with contextlib.suppress(OSError):  # Without a cache, each start reads it again.
        files.makedirs(os.path.dirname(noted))
        files.write(noted, str(found).encode(), durable=False)
    return found
