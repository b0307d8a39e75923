"""How batches get from the input pipeline to the replicas, on each kind of device."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dist_train.compat import internals
from dist_train.data.batching import ReplicaBatch, empty_like
from dist_train.data.order import no_autograph
from dist_train.distribute.worker_group import WorkerGroup


class Delivered(NamedTuple):
    """One update's input, and what the host knows of it without asking a device.

    Attributes:
        batch: Every replica's batch.
        more: Whether this worker has more data in the epoch.
        made_at: When the pipeline had the batch ready.
        next_rows: The next update's row counts, as [replica, micro-batch].
        digests: As in `ReplicaBatch`, or `None`.
    """

    batch: ReplicaBatch
    more: Any = None
    made_at: Any = None
    next_rows: Any = None
    digests: tf.Tensor | None = None


class Delivery:
    """Delivers batches as they are, which suits replicas on the host's own CPU.

    Args:
        rows: The most examples that a replica takes at once.
    """

    def __init__(self, group: WorkerGroup, rows: int) -> None:
        self._group = group
        self._rows = rows

    def wrap(self, batches: tf.data.Dataset, replicas: int) -> tf.data.Dataset:
        """Adds what `unwrap` needs to a stream that yields for `replicas` replicas in turn."""
        return batches

    def unwrap(self, element: ReplicaBatch) -> Delivered:
        if isinstance(element.digests, tuple):
            return Delivered(element)
        digests = self._group.parts(element.digests)[0]
        return Delivered(element._replace(digests=()), digests=digests)


class WithHostHeader(Delivery):
    """Keeps a batch's sizes on the host while its tensors are prefetched to a GPU.

    The sizes travel as a string, since TensorFlow leaves strings in host memory. Most of its
    kernels want int32 there too, so int32 data travels as int64.
    """

    def wrap(self, batches: tf.data.Dataset, replicas: int) -> tf.data.Dataset:
        def add_header(batch: ReplicaBatch) -> Any:
            now = tf.zeros([], tf.float64) if internals.is_deterministic() else tf.timestamp()
            fields = [now, batch.more, batch.digests, batch.rows, *batch.extents]
            header = tf.concat([tf.reshape(tf.cast(f, tf.float64), [-1]) for f in fields], 0)
            leaves = (tf.cast(x, tf.int64) if x.dtype == tf.int32 else x for x in batch.leaves)
            return batch._replace(leaves=tuple(leaves)), tf.io.serialize_tensor(header)

        return batches.map(no_autograph(add_header)).prefetch(2 * replicas)

    def unwrap(self, element: ReplicaBatch) -> Delivered:
        batches = []
        with tf.device(self._group.host):
            for device, (batch, header) in zip(
                self._group.devices, self._group.parts(element), strict=True
            ):
                with tf.device(device):  # An iterator's outputs name no device of their own.
                    batch = tf.nest.map_structure(tf.identity, batch)
                shapes = [part.shape for part in (batch.rows, *batch.extents)]
                compared = 0 if isinstance(batch.digests, tuple) else batch.digests.shape[0]
                sizes = [1, 1, compared, *(shape.num_elements() for shape in shapes)]
                fields = tf.reshape(tf.io.parse_tensor(header, tf.float64), [sum(sizes)])
                made_at, more, digests, *counts = tf.split(fields, sizes)
                rows, *extents = map(tf.reshape, (tf.cast(c, tf.int32) for c in counts), shapes)
                batches.append(batch._replace(rows=rows, extents=tuple(extents), digests=()))
            joined = tf.nest.map_structure(lambda *parts: self._group.per_replica(parts), *batches)
            digests = tf.cast(digests, tf.int64) if compared else None
            return Delivered(joined, more[0] > 0, made_at[0], digests=digests)


class WithNextRows(Delivery):
    """Announces each update's row counts one update ahead, so that a TPU program fits them.

    The stream starts with an empty batch, which announces the first real one.
    """

    def wrap(self, batches: tf.data.Dataset, replicas: int) -> tf.data.Dataset:
        def pad(leaf: tf.Tensor) -> tf.Tensor:
            missing = self._rows - tf.shape(leaf)[1]
            message = (
                "A batch is larger than the first one, and a TPU needs a fixed shape. Leave the "
                "data unbatched, and set batch_size."
            )
            with tf.control_dependencies([tf.debugging.Assert(missing >= 0, [message])]):
                padded = tf.pad(leaf, [[0, 0], [0, missing]] + [[0, 0]] * (leaf.shape.rank - 2))
            return tf.ensure_shape(padded, [leaf.shape[0], self._rows, *leaf.shape[2:]])

        if batches.element_spec.leaves[0].shape[1] != self._rows:
            batches = batches.map(
                no_autograph(lambda b: b._replace(leaves=tuple(map(pad, b.leaves))))
            )
        updates = batches.batch(replicas, drop_remainder=True)
        announce = no_autograph(lambda held, update: (update, (held, update.rows)))
        return updates.scan(empty_like(updates.element_spec), announce).unbatch()

    def unwrap(self, element: tf.distribute.DistributedValues) -> Delivered:
        batch, next_rows = element
        with tf.device(self._group.host):
            return Delivered(batch, next_rows=tf.stack(self._group.parts(next_rows)))


def delivery_for(group: WorkerGroup, rows: int) -> Delivery:
    if group.policy.static_shapes:
        return WithNextRows(group, rows)
    return (WithHostHeader if group.policy.runs_ahead else Delivery)(group, rows)


class Reader:
    """An iterator over updates, with the row counts of the next one where the device needs them."""

    def __init__(
        self, iterator: tf.distribute.DistributedIterator, next_rows: np.ndarray | None
    ) -> None:
        self.iterator = iterator
        self.handles = tf.nest.flatten(iterator, expand_composites=True)
        self.spec = tf.type_spec_from_value(iterator)
        self.next_rows = next_rows

    def close(self) -> None:
        """Drops the iterator, which stops its threads and frees any cache file that it writes."""
        self.iterator, self.handles = None, []

    @property
    def shape_key(self) -> bytes:
        """Returns a key that is equal for updates which one compiled loop can make."""
        return b"" if self.next_rows is None else self.next_rows.tobytes()
