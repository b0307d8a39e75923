"""How batches reach a TPU."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from dist_train.compat.tensor_types import Nest
from dist_train.data.batching import ReplicaBatch, empty_like
from dist_train.data.delivery import ON_HOST, TO_DEVICE, Delivered, Delivery, UpdateShape
from dist_train.data.order import no_autograph

_TOO_LARGE = (
    "A batch is larger than the first one, and a TPU's hosts need one shape. Leave per_worker data "
    "unbatched, and set batch_size."
)


class WithNextShape(Delivery):
    """Announces each update's shape one update ahead, so that a TPU program fits it.

    The stream starts with an empty batch, which announces the first real one. Strings stay on the
    host. A batch that is larger than the first is filled up to 2, 4, 8 or more times its rows.
    """

    def takes_plain_iterator(self, is_brief: bool) -> bool:
        return False

    def options(self, has_strings: bool, may_divide: bool) -> tf.distribute.InputOptions:
        return ON_HOST if has_strings or len(self._group.hosts) > 1 else TO_DEVICE

    def first_shape(self, take: Callable[[], Delivered]) -> UpdateShape | None:
        return take().next_shape

    def as_delivered(self, leaves: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
        """Replaces strings by zeros of the same shape."""
        return tuple(tf.zeros_like(x, tf.int32) if x.dtype == tf.string else x for x in leaves)

    def wrap(self, batches: tf.data.Dataset, replicas: int) -> tf.data.Dataset:
        def announce(held: ReplicaBatch, update: ReplicaBatch) -> tuple[ReplicaBatch, Nest]:
            sizes = [tf.shape(update.leaves[n])[axis + 1] for n, axis in varying]
            each = tf.broadcast_to(tf.cast(sizes, tf.int32), [replicas, len(sizes)])
            return update, (held, UpdateShape(update.rows, each))

        if batches.element_spec.leaves[0].shape[1] != self._rows:
            batches = batches.map(no_autograph(self._filled))
        varying = _varying_axes(batches.element_spec.leaves)
        updates = batches.batch(replicas, drop_remainder=True)
        announced = updates.scan(empty_like(updates.element_spec), no_autograph(announce))
        # On TensorFlow 2.20, `unbatch` ends the process if a tensor is empty, as `sizes` may be.
        return announced.flat_map(no_autograph(lambda *x: tf.data.Dataset.from_tensor_slices(x)))

    def unwrap(
        self, element: tf.distribute.DistributedValues, shape: UpdateShape | None = None
    ) -> Delivered:
        group, batches = self._group, []
        for batch, _ in (parts := group.parts(element)):
            axes = _varying_axes(batch.leaves) if shape else []
            for (n, axis), size in zip(axes, shape.sizes if shape and axes else (), strict=True):
                leaf = batch.leaves[n]
                leaf.set_shape([*leaf.shape[:axis], size, *leaf.shape[axis + 1 :]])
            with tf.device(group.host):
                batches.append(batch._replace(leaves=self.as_delivered(batch.leaves)))
        with tf.device(group.host):
            next_shape = UpdateShape(tf.stack([each.rows for _, each in parts]), parts[0][1].sizes)
        joined = tf.nest.map_structure(lambda *parts: group.per_replica(parts), *batches)
        return Delivered(joined, next_shape=next_shape, as_read=element[0])

    def _filled(self, batch: ReplicaBatch) -> ReplicaBatch:
        """Repeats the last row, since zeros could make a gradient NaN even under a mask."""
        given = tf.shape(batch.leaves[0])[1]
        width, known = self._rows, None if self._may_grow else self._rows
        if self._may_grow:
            widths = [width << n for n in range(32 - width.bit_length())]
            width = tf.reduce_min(tf.where(given <= widths, widths, widths[-1]))
        with tf.control_dependencies([tf.debugging.Assert(given <= width, [_TOO_LARGE])]):
            rows = tf.minimum(tf.range(width), given - 1)
        leaves = (
            tf.ensure_shape(tf.gather(leaf, rows, axis=1), [leaf.shape[0], known, *leaf.shape[2:]])
            for leaf in batch.leaves
        )
        return batch._replace(leaves=tuple(leaves))


def _varying_axes(leaves: Sequence[tf.Tensor | tf.TensorSpec]) -> list[tuple[int, int]]:
    return [(n, axis) for n, x in enumerate(leaves) for axis, k in enumerate(x.shape) if k is None]
