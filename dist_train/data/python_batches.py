"""Batches that Python code makes: a `PyDataset`, a generator, or a loader of another library."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat.tensor_types import ArrayNest, Count, SpecNest
from dist_train.data import checksums, looks
from dist_train.data.columns import not_dense
from dist_train.data.order import Order
from dist_train.data.python_readers import JUDGED, KEPT, Again, Indexed, Once
from dist_train.data.python_state import copied
from dist_train.data.sources import DatasetSource, Source
from dist_train.errors import UsageError
from dist_train.host import heartbeat


@dataclasses.dataclass
class _Start:
    """The first batches of a `PyDataset` at which no look could be undone.

    Keras reads those too. They stand in for every look that one call of `fit` takes.
    """

    owner: object  # Keeps the dataset's `id` from being reused.
    batches: list[ArrayNest] = dataclasses.field(default_factory=list)


_starts = weakref.WeakValueDictionary[int, _Start]()


class PythonBatches(DatasetSource):
    """Reads batches from Python code, with NumPy's and Python's global generators seeded.

    Every worker and every rerun then reads the same batches.

    Args:
        limit: If set, an epoch has at most this many batches.
        sends_events: Whether reading an epoch calls a `PyDataset`'s methods for epochs. Otherwise
            the caller does, with `reach`.
    """

    def __init__(
        self,
        batches: Iterable[ArrayNest],
        seed: int,
        limit: int | None = None,
        batches_per_update: int = 1,
        sends_events: bool = False,
    ) -> None:
        reader: Indexed | Once | Again
        if isinstance(batches, keras.utils.PyDataset):
            reader = Indexed(batches, seed)
        else:
            ahead = KEPT * batches_per_update
            reader = (
                Once(batches, seed, ahead)
                if isinstance(batches, Iterator)
                else Again(batches, seed)
            )
        self._batches, self._reader, self._limit = batches, reader, limit
        self._length = min(filter(None, (reader.length, limit)), default=None)
        self._sends_events = sends_events
        self._has_begun = False
        self._signature: SpecNest | None = None
        self._start = _starts.setdefault(id(batches), _Start(batches))
        self.shuffles_batches = isinstance(reader, Indexed) and reader.length is not None
        super().__init__(lambda *_: self._dataset(Order.of_look(), 0), True, 0)

    @property
    def functions(self) -> list[object]:
        return [self._batches, *self._maps]

    @property
    def python_code(self) -> list[object]:
        """Leaves out an iterator, since its reader keeps the batches that a look has taken."""
        return [*self._maps, *([] if isinstance(self._reader, Once) else [self._batches])]

    def open(self, worker: int, workers: int) -> Source:
        self._judge()
        self.begin_pass(0)
        opened = super().open(worker, workers)
        opened.size = self._length
        opened.infinite = isinstance(self._reader, Indexed) and self._length is None
        opened.seeks_within_epochs = isinstance(self._reader, Indexed)
        return opened

    def keys(self, order: Order, start: tf.Tensor) -> tf.data.Dataset:
        return self._dataset(order, start)

    def begin_pass(self, epoch: int) -> None:
        if self._sends_events:
            self.reach(epoch, has_begun=True)

    def bookmark(self) -> Callable[[], bool]:
        has_begun, rewind = self._has_begun, self._reader.bookmark()

        def go_back() -> bool:
            self._has_begun = has_begun
            return rewind()

        return go_back

    def reach(self, epoch: int, has_begun: bool) -> None:
        """Tells a `PyDataset` of every epoch's start and end that it has not heard of yet."""
        if isinstance(self._reader, Indexed):
            self._judge()
            self._reader.reach(epoch, has_begun)

    def tell_of_evaluation(self, number: int, event: int) -> None:
        """Calls one of the three methods that Keras calls on a `PyDataset` in an evaluation.

        Args:
            number: Tells the evaluation's draws from those of the others.
            event: 0 before it begins, 1 before its first batch, and 2 after its last.
        """
        if isinstance(self._reader, Indexed):
            name = "on_epoch_begin" if event == 1 else "on_epoch_end"
            self._reader.notify(name, (number, event, 2))

    def reseed(self, seed: int) -> None:
        """Replaces the seed, before training reads the data."""
        self._reader.reseed(seed)

    def finish(self, used: int | None, is_rerun_alike: bool) -> None:
        """Leaves a generator for the next call of `fit` after `used` batches, or at its end.

        Args:
            is_rerun_alike: Whether to take as many batches from the generator itself whether
                this call has read ahead or has only been restored.
        """
        if isinstance(self._reader, Once):
            self._reader.finish(used, is_rerun_alike)

    def given_back(self) -> object:
        """Returns the user's data with the batches that we read put back, for Keras's own loop."""
        if isinstance(self._reader, Indexed):
            self._reader.ignore_repeats()
        return self._reader.from_the_start() if isinstance(self._reader, Once) else self._batches

    def _judge(self) -> None:
        """Takes the batches' shapes from the first two. Keras reads a `PyDataset`'s too."""
        if self._signature is None:
            is_a_look = isinstance(self._reader, Again)
            with looks.undone(self) if is_a_look else contextlib.nullcontext():
                read = itertools.islice(self._reader.read(0, range(JUDGED)), JUDGED)
                first = self._start.batches or [tf.nest.map_structure(copied, b) for b in read]
            if isinstance(self._reader, Indexed) and not looks.may_be_undone(self._batches):
                self._start.batches = first
            if not first:
                raise UsageError("The data gives no batches. A generator can be read only once.")
            self._signature = tf.nest.map_structure(_spec_of, *map(_as_batch, first))

    def _catch_up(self, epoch: int, skipped: list[int]) -> None:
        """Reads the batches that a resume skips, if a batch depends on more than its index."""
        if not (has_state := bool(self._start.batches)):
            with looks.undone(self):
                twice = self._reader.read(epoch, skipped[:1] * 2)
                has_state = len({checksums.of(_as_batch(each)) for each in twice}) > 1
        for _ in self._reader.read(epoch, skipped) if has_state else ():
            heartbeat.note_progress()

    def _dataset(self, order: Order, start: Count) -> tf.data.Dataset:
        def read(epoch: np.int64, start: np.int64, permutation: np.ndarray) -> Iterator[ArrayNest]:
            if not order.is_look:
                self.begin_pass(int(epoch))
            first = int(start)
            if isinstance(self._reader, Indexed) and not order.is_look:
                if first and self.replays_state and not self._has_begun:
                    self._catch_up(int(epoch), permutation[:first].tolist())
                self._has_begun = True
                _starts.pop(id(self._batches), None)  # Keras's next call reads its own.
            indices = permutation[first:].tolist() if len(permutation) else itertools.count(first)
            wanted = itertools.islice(indices, self._limit)
            if order.is_look and (kept := self._start.batches) and not (epoch or first):
                batches: Iterator[ArrayNest] = (kept[n % len(kept)] for n in wanted)
            else:
                batches = self._reader.read(int(epoch), wanted)
            for batch in batches:
                yield tf.nest.map_structure(_checked, _as_batch(batch), self._signature)

        size = self._reader.length if self.shuffles_batches else 0
        arguments = order.epoch, start, order.permutation(size)
        return tf.data.Dataset.from_generator(
            read, output_signature=self._signature, args=arguments
        )


def _as_batch(batch: ArrayNest) -> ArrayNest:
    """Returns a batch without the labels or weights that it gives as `None`."""
    if isinstance(batch, tuple) and any(member is None for member in batch[1:3]):
        batch = keras.utils.pack_x_y_sample_weight(*batch)
    return _as_arrays(batch)


def _as_arrays(batch: ArrayNest) -> ArrayNest:
    """Converts a batch's members to arrays, and its lists of arrays to tuples for `tf.data`."""
    if isinstance(batch, dict):
        return {name: _as_arrays(member) for name, member in batch.items()}
    if isinstance(batch, tuple) or (isinstance(batch, list) and hasattr(batch[0], "shape")):
        return tuple(map(_as_arrays, batch))
    if batch is None or isinstance(batch, tf.RaggedTensor | tf.SparseTensor):
        raise not_dense(batch)
    return batch.toarray() if hasattr(batch, "toarray") else np.asarray(batch)


def _spec_of(*arrays: np.ndarray) -> tf.TensorSpec:
    if not arrays[0].ndim or len({array.ndim for array in arrays}) > 1:
        raise UsageError(
            "Each member of a batch must be an array with a row for each example, but the first "
            f"batches hold one with the shapes {[array.shape for array in arrays]}."
        )
    sizes = zip(*(array.shape[1:] for array in arrays), strict=True)
    dtype = tf.string if arrays[0].dtype.kind in "OSU" else arrays[0].dtype
    return tf.TensorSpec([None, *(s[0] if len(set(s)) == 1 else None for s in sizes)], dtype)


def _checked(array: np.ndarray, spec: tf.TensorSpec) -> np.ndarray:
    if not spec.shape.is_compatible_with(array.shape):
        raise UsageError(
            f"A batch has a member of shape {array.shape}, where the first two had {spec.shape}. "
            "If its sizes vary, let the first two batches differ in them."
        )
    return array
