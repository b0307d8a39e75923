"""TFRecord files in a shuffled order that can seek, and that hosts can read in parts."""

import copy
import os
import re
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dist_train.compat.tensor_types import Count, Nest
from dist_train.data import checksums, failures
from dist_train.data.order import Order, no_autograph, numbered
from dist_train.data.sources import SHUFFLE_BUFFER, ArraySource, Source
from dist_train.errors import DataError, UsageError
from dist_train.host import heartbeat
from dist_train.storage import downloads, files

_CACHE_BYTES = 512 * 2**20
_FILES_AT_ONCE = 16
_LANES = (1, 2, 4, 8, 16, 48)
_FILES_PER_LANE = 4  # A lane that starts within a file reads up to half of it for nothing.


class FileInstruction(NamedTuple):
    """The records to read from one file. TFDS's instructions have the same fields."""

    filename: str
    skip: int
    take: int


class RecordFiles(Source):
    """Records whose order depends on the files, and not on who reads them.

    Each epoch permutes the files and cuts them into *lanes* of equal length, which yield a record
    each in turn. A lane interleaves its files in groups, and permutes windows of the result. To
    start in mid-epoch, it skips whole groups unread, and the rest of the way without decoding.
    """

    size: int
    _stand_in: tf.Tensor | None = None  # A real record, for the padding of a replica that has none.

    def __init__(
        self,
        instructions: Sequence[FileInstruction],
        decode: Callable[[tf.Tensor], Nest],
        cache: bool | None,
        compression: str | None = None,
    ) -> None:
        self._compression = compression
        failures.open_files.add(self)
        self._files = [(os.fspath(i.filename), i.skip, i.take) for i in instructions]
        self._decode = decode
        self._cache = cache
        self._maps = (decode,)
        counts = [count for _, _, count in self._files]
        self.size = sum(counts)
        self.reads_local_files = not all(files.is_remote(name) for name, _, _ in self._files)
        are_even = max(counts, default=0) - min(counts, default=0) <= 1
        self.lanes = max(
            lanes
            for lanes in _LANES
            if lanes <= max(1, len(counts) / _FILES_PER_LANE)
            or (are_even and len(counts) % lanes == 0 and lanes <= len(counts))
        )

    @property
    def files(self) -> list[tuple[str, int, int]]:
        return list(self._files)

    def open(self, worker: int, workers: int) -> Source:
        if not self.size:
            return self
        records = self.keys(Order.of_look(), tf.constant(0, tf.int64))
        if self._cache is not False and (cached := self._cached(records)):
            return cached.open(worker, workers)
        failures.open_files.add(opened := copy.copy(self))
        opened._stand_in = records.take(1).get_single_element() if workers > 1 else None
        return opened

    def keys(self, order: Order, start: tf.Tensor) -> tf.data.Dataset:
        return self.keys_in_lanes(order, start, [True] * self.lanes)

    def keys_in_lanes(
        self, order: Order, start: tf.Tensor, wanted: Sequence[bool]
    ) -> tf.data.Dataset:
        lanes = self.lanes if order.shuffle else 1
        if lanes == 1:
            return self._lane(order, 0, 1, start)

        def lane(offset: tf.Tensor, is_wanted: tf.Tensor) -> tf.data.Dataset:
            position = start + offset
            records = self._lane(order, position % lanes, lanes, position // lanes)
            left = tf.maximum(self.size - position + lanes - 1, 0) // lanes
            read = left * tf.cast(is_wanted, tf.int64)
            return records.take(read).concatenate(
                tf.data.Dataset.from_tensors("").repeat(left - read)
            )

        offsets = numbered(tf.data.Dataset.from_tensor_slices(list(wanted)))
        return offsets.interleave(no_autograph(lane), cycle_length=lanes)

    def load(self, key: tf.Tensor) -> tf.Tensor:
        return key if self._stand_in is None else tf.where(key == "", self._stand_in, key)

    def checksums(self) -> dict[str, int]:
        return checksums.of_files(self._files)

    def find_damage(self) -> None:
        for name, skip, take in self._files:
            if (found := count_records(name, self._compression)) < skip + take:
                raise DataError(
                    f"{name} has {found} records, and should have {skip + take} or more. "
                    "Restore it, and run again."
                )

    def _cached(self, records: tf.data.Dataset) -> ArraySource | None:
        examples = records.map(self._decode, num_parallel_calls=tf.data.AUTOTUNE)
        specs = tf.nest.flatten(examples.element_spec)
        if not all(isinstance(s, tf.TensorSpec) and s.shape.is_fully_defined() for s in specs):
            if self._cache:
                raise UsageError("cache=True needs features of a fixed shape. Leave it unset.")
            return None
        example_bytes = sum(
            s.shape.num_elements() * (np.inf if s.dtype == tf.string else s.dtype.size)
            for s in specs
        )
        if not self._cache and self.size * example_bytes > _CACHE_BYTES:
            return None
        cached = ArraySource(examples.batch(self.size).get_single_element())
        cached._maps = self._maps[1:]
        return cached

    def _lane(self, order: Order, lane: Count, lanes: int, start: tf.Tensor) -> tf.data.Dataset:
        """Returns one lane's records, from the lane's position `start` on."""
        at_once = max(1, _FILES_AT_ONCE // lanes) if order.shuffle else 1
        length = max(1, SHUFFLE_BUFFER // lanes)
        names, skips, counts = self._slices(order, lane, lanes)
        window = start // length
        offset = window * length
        group_starts = tf.cumsum(counts, exclusive=True)[::at_once]
        group = tf.searchsorted(group_starts, [offset], side="right")[0] - 1
        if at_once == 1:  # A file's own reader skips far faster than the datasets around it do.
            passed = tf.clip_by_value(offset - group_starts, 0, counts)
            skips, counts, group_starts = skips + passed, counts - passed, group_starts + passed

        def read_file(name: tf.Tensor, skip: tf.Tensor, count: tf.Tensor) -> tf.data.Dataset:
            if any(files.is_s3(each) for each, _, _ in self._files):
                name = tf.ensure_shape(tf.numpy_function(_readable, [name], tf.string), [])
            records = tf.data.TFRecordDataset(name, self._compression, buffer_size=2**20)
            # A file that has lost its last records must not pass for a short one.
            return (
                records.skip(skip).take(count).apply(tf.data.experimental.assert_cardinality(count))
            )

        def read_group(*columns: tf.Tensor) -> tf.data.Dataset:
            listed = tf.data.Dataset.from_tensor_slices(columns)
            return listed.interleave(no_autograph(read_file), cycle_length=at_once, block_length=16)

        def permute(index: tf.Tensor, records: tf.Tensor) -> tf.Tensor:
            return tf.gather(records, order.permutation(tf.size(records), index * lanes + lane + 1))

        groups = tf.data.Dataset.from_tensor_slices((names, skips, counts)).batch(at_once)
        records = groups.skip(tf.cast(group, tf.int64)).flat_map(no_autograph(read_group))
        records = records.skip(offset - group_starts[group])
        if order.shuffle:
            records = numbered(records.batch(length), window).map(no_autograph(permute)).unbatch()
        return records.skip(start - offset)

    def _slices(
        self, order: Order, lane: Count, lanes: int
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the names of a lane's files, with the records to skip and to take in each."""
        sequence = order.permutation(len(self._files))
        names, skips, counts = (
            tf.gather(tf.constant([file[column] for file in self._files], dtype), sequence)
            for column, dtype in enumerate((tf.string, tf.int64, tf.int64))
        )
        if lanes == 1:
            return names, skips, counts
        bounds = tf.constant(
            np.cumsum([0, *(len(range(n, self.size, lanes)) for n in range(lanes))])
        )
        starts = tf.cumsum(counts, exclusive=True)
        first, end = (tf.clip_by_value(bounds[lane + n] - starts, 0, counts) for n in (0, 1))
        # Skipping reads too, so of two lanes that share a file, the smaller part gets its start.
        cut = tf.gather(bounds, tf.searchsorted(bounds[:-1], starts, side="right")) - starts
        skips += tf.where(2 * cut > counts, counts - end, first)
        return tuple(tf.boolean_mask(part, end > first) for part in (names, skips, end - first))


def count_records(name: str, compression: str | None) -> int:
    """Reads a whole file, checking each record's checksum. Raises an error that names a bad one."""
    heartbeat.note_progress()
    try:
        records = tf.data.TFRecordDataset(_readable(name), compression, buffer_size=2**20)
        count = sum(len(batch) for batch in records.batch(64))
        if compression and not _stream_ends(_readable(name)):
            raise tf.errors.DataLossError(None, None, "its compressed stream breaks off")
        return count
    except (tf.errors.NotFoundError, FileNotFoundError):
        raise UsageError(f"{name} is missing. Restore it, or leave it out of the data.") from None
    except tf.errors.DataLossError as error:
        cause = re.sub(r"\{\{.*?\}\} |\s*\[Op:.*", "", error.message).strip()
        raise UsageError(
            f"{name} is damaged or truncated: {cause}. Replace it, or leave it out of the data. "
            'If it is compressed, give compression="GZIP" or "ZLIB".'
        ) from None


def _stream_ends(path: str) -> bool:
    """Returns whether a GZIP or ZLIB file is whole.

    TensorFlow takes a stream that breaks off between two records for the end of the file.
    """
    either_header = zlib.MAX_WBITS | 32
    stream = zlib.decompressobj(either_header)
    try:
        for chunk in files.chunks(path):
            while chunk:
                if stream.eof:  # GZIP files may be joined.
                    stream = zlib.decompressobj(either_header)
                stream.decompress(chunk, 2**24)
                chunk = stream.unused_data if stream.eof else stream.unconsumed_tail
        stream.flush()
    except zlib.error:
        return False
    return stream.eof


def _readable(name: str | bytes) -> str:
    """Returns a path that TensorFlow can read: a file on S3 is downloaded on first use."""
    path = os.fsdecode(name)
    return downloads.cached(path) if files.is_s3(path) else path
