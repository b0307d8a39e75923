"""How batches get from the input pipeline to the replicas, and how they are read there."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dist_train.data.batching import ReplicaBatch
from dist_train.distribute.worker_group import WorkerGroup

_MOST_PIPELINES = 4  # Each takes a quarter of a second to start.
# An iterator's spec includes the identity of its options, so new ones would cause a trace.
TO_DEVICE = tf.distribute.InputOptions()
ON_HOST = tf.distribute.InputOptions(experimental_fetch_to_device=False)
_ON_HOST_PER_REPLICA = tf.distribute.InputOptions(
    experimental_fetch_to_device=False,
    experimental_replication_mode=tf.distribute.InputReplicationMode.PER_REPLICA,
)


class UpdateShape(NamedTuple):
    """What a TPU's program may depend on.

    Attributes:
        rows: The examples in each [replica, micro-batch].
        sizes: The sizes of the leaves' axes that vary, in order. That of the rows may be one.
    """

    rows: np.ndarray | tf.Tensor
    sizes: np.ndarray | tf.Tensor


class Delivered(NamedTuple):
    """One update's input, and what the host knows of it without asking a device.

    Attributes:
        batch: Every replica's batch.
        more: Whether this worker has more data in the epoch.
        made_at: When the pipeline had the batch ready.
        next_shape: The next update's shape, on a TPU.
        as_read: The batch with its strings, if those stay on the host.
        digests: As in `ReplicaBatch`, or `None`.
    """

    batch: ReplicaBatch
    more: tf.Tensor | None = None
    made_at: tf.Tensor | None = None
    next_shape: UpdateShape | None = None
    digests: tf.Tensor | None = None
    as_read: ReplicaBatch | None = None


class Delivery:
    """Delivers batches as they are, which suits replicas on the host's own CPU.

    The backends of other devices have subclasses.

    Args:
        rows: The most examples that a replica takes at once, judged by the first batch.
        may_grow: Whether a later batch may give it more, and then does so on every host.
    """

    def __init__(self, group: WorkerGroup, rows: int, may_grow: bool = False) -> None:
        self._group = group
        self._rows, self._may_grow = rows, may_grow

    def takes_plain_iterator(self, is_brief: bool) -> bool:
        """Returns whether an iterator that is not distributed can feed the replicas, for less.

        Args:
            is_brief: Whether so little will be read that the time to start matters most.
        """
        return self._group.replicas == 1 or (is_brief and self._group.size == 1)

    def options(self, has_strings: bool, may_divide: bool) -> tf.distribute.InputOptions:
        """Returns where a distributed iterator leaves its batches.

        Args:
            may_divide: Whether each replica could look up its own rows. A pipeline for each then
                spares a thread that deals them out.
        """
        is_mirrored = isinstance(self._group.strategy, tf.distribute.MirroredStrategy)
        divides = may_divide and is_mirrored and self._group.replicas <= _MOST_PIPELINES
        return _ON_HOST_PER_REPLICA if divides else ON_HOST

    def first_shape(self, take: Callable[[], Delivered]) -> UpdateShape | None:
        """Returns the shape of a new iterator's first update, where the device has to know it."""
        return None

    def as_delivered(self, leaves: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
        """Returns a batch's tensors as a replica would get them."""
        return tuple(leaves)

    def wrap(self, batches: tf.data.Dataset, replicas: int) -> tf.data.Dataset:
        """Adds what `unwrap` needs to a stream that yields for `replicas` replicas in turn."""
        return batches

    def unwrap(self, element: ReplicaBatch, shape: UpdateShape | None = None) -> Delivered:
        """Takes an element of that stream. `shape` is what the last one has announced."""
        if isinstance(element.digests, tuple):
            return Delivered(element)
        digests = self._group.parts(element.digests)[0]
        return Delivered(element._replace(digests=()), digests=digests)


class Reader:
    """An iterator over updates, with the shape of the next one where the device needs it."""

    def __init__(
        self, iterator: tf.distribute.DistributedIterator, next_shape: UpdateShape | None
    ) -> None:
        self.iterator = iterator
        self.handles = tf.nest.flatten(iterator, expand_composites=True)
        self.spec = tf.type_spec_from_value(iterator)
        self.announce(next_shape or ())

    def announce(self, shape: Sequence[np.ndarray | tf.Tensor]) -> None:
        """Takes the members of the next update's `UpdateShape`, or none."""
        self.next_shape = UpdateShape(*map(np.asarray, shape)) if shape else None

    def close(self) -> None:
        """Drops the iterator, which stops its threads and frees any cache file that it writes."""
        self.iterator, self.handles = None, []

    def shape_key(self, with_rows: bool) -> tuple[bytes, ...]:
        """Returns a key that is equal for updates which one compiled loop can make."""
        return tuple(part.tobytes() for part in (self.next_shape or ())[not with_rows :])
