"""How batches reach GPUs."""

import tensorflow as tf

from dist_train.compat import internals
from dist_train.data.batching import ReplicaBatch
from dist_train.data.delivery import TO_DEVICE, Delivered, Delivery, UpdateShape
from dist_train.data.order import no_autograph


class WithHostHeader(Delivery):
    """Keeps a batch's sizes on the host while its tensors are prefetched to a GPU.

    The sizes travel as a string, since TensorFlow leaves strings in host memory. Most of its
    kernels want int32 there too, so int32 data travels as int64.
    """

    def takes_plain_iterator(self, is_brief: bool) -> bool:
        return False

    def options(self, has_strings: bool, may_divide: bool) -> tf.distribute.InputOptions:
        return TO_DEVICE

    def wrap(self, batches: tf.data.Dataset, replicas: int) -> tf.data.Dataset:
        def add_header(batch: ReplicaBatch) -> tuple[ReplicaBatch, tf.Tensor]:
            now = tf.zeros([], tf.float64) if internals.is_deterministic() else tf.timestamp()
            fields = [now, batch.more, batch.digests, batch.rows, *batch.extents]
            header = tf.concat([tf.reshape(tf.cast(f, tf.float64), [-1]) for f in fields], 0)
            leaves = (tf.cast(x, tf.int64) if x.dtype == tf.int32 else x for x in batch.leaves)
            return batch._replace(leaves=tuple(leaves)), tf.io.serialize_tensor(header)

        return batches.map(no_autograph(add_header)).prefetch(2 * replicas)

    def unwrap(self, element: ReplicaBatch, shape: UpdateShape | None = None) -> Delivered:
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
