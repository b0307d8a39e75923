"""Which examples of an update go to which micro-batch and replica."""

import dataclasses
import functools
import math

import numpy as np
import tensorflow as tf

from dist_train.compat.tensor_types import ConcreteFunction, Count


@dataclasses.dataclass(frozen=True)
class BatchLayout:
    """How an update is divided.

    Attributes:
        batch_size: Unset: the elements are batches, and each is cut into `cuts` micro-batches.
        piece: If set, replicas take this many examples in turn, and not an even share each. The
            same examples then meet on any number of replicas.
        hosts: If set, this many hosts take an update's examples one by one in turn. Each then
            needs only some of the source's lanes.
    """

    batch_size: int | None
    micro_batches: int
    replicas: int
    piece: int | None = None
    cuts: int = 1
    hosts: int | None = None

    @property
    def stride(self) -> int:
        """Returns the elements that one update takes from the source."""
        return self.batch_size or self.micro_batches // self.cuts

    @property
    def rows(self) -> int:
        """Returns the most examples that a replica takes at once, for unbatched data."""
        return self.piece or ceil(ceil(self.stride, self.micro_batches), self.replicas)

    def on_host(self, host: int, shards: int) -> "BatchLayout":
        """Returns one host's part of an update, where `shards` hosts each have their own data."""
        size = self.batch_size and self.batch_size // shards + (host < self.batch_size % shards)
        return dataclasses.replace(self, batch_size=size, replicas=self.replicas // shards)

    def first_examples(self, local_replicas: range) -> list[int]:
        """Returns the first example of an update that each replica takes, when `hosts` is set."""
        hosts = self.hosts or 1
        each = self.replicas // hosts
        return [replica % each * hosts + replica // each for replica in local_replicas]

    def wanted_lanes(self, local_replicas: range, lanes: int) -> list[bool]:
        """Returns whether these replicas need each lane, counted from the start of an update."""
        period = math.gcd(lanes, self.replicas, self.stride) if self.hosts else 1
        wanted = {first % period for first in self.first_examples(local_replicas)}
        return [lane % period in wanted for lane in range(lanes)]


def row_counts(layout: BatchLayout, examples: int) -> np.ndarray:
    """Returns how an update of `examples` is divided, as [replica, micro-batch]."""
    return np.asarray(_assign_rows(layout, range(layout.replicas), examples)[1])


def ceil(count: Count, parts: Count) -> Count:
    return (count + parts - 1) // parts


def split(count: Count, parts: Count, index: Count) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the start and size of part `index` when `count` is cut as evenly as can be."""
    each, extra = count // parts, count % parts
    return index * each + tf.minimum(index, extra), each + tf.cast(index < extra, tf.int32)


def assign_rows(
    starts: tf.Tensor, sizes: tf.Tensor, replicas: int, local_replicas: range, width: Count
) -> tuple[tf.Tensor, tf.Tensor]:
    """Divides micro-batches of `sizes` rows, which begin at `starts`, among the replicas.

    Returns the indices of each local replica's examples as [replica, micro-batch, width], and how
    many of them are real as [replica, micro-batch].
    """
    offsets, rows = split(sizes[None, :], replicas, tf.constant(list(local_replicas))[:, None])
    return _filled(starts + offsets, rows, width)


def _assign_round_robin(
    starts: tf.Tensor, sizes: tf.Tensor, layout: BatchLayout, local_replicas: range
) -> tuple[tf.Tensor, tf.Tensor]:
    offsets = (
        tf.constant(layout.first_examples(local_replicas))[:, None] - starts
    ) % layout.replicas
    rows = ceil(sizes - offsets, layout.replicas)
    return _filled(starts + offsets, rows, layout.rows, step=layout.replicas)


def _filled(
    starts: tf.Tensor, rows: tf.Tensor, width: Count, step: int = 1
) -> tuple[tf.Tensor, tf.Tensor]:
    return _with_filler(starts[..., None] + tf.range(width) * step, rows, width)


def _with_filler(indices: tf.Tensor, rows: tf.Tensor, width: Count) -> tuple[tf.Tensor, tf.Tensor]:
    """Fills the places past the real rows with an example that these replicas read anyway."""
    filler = tf.where(rows[0, 0] > 0, indices[0, 0, 0], 0)
    return tf.where(tf.range(width) < rows[..., None], indices, filler), rows


def _assign_rows(
    layout: BatchLayout, local_replicas: range, count: Count
) -> tuple[tf.Tensor, tf.Tensor]:
    index = tf.range(layout.micro_batches)
    if layout.piece:
        starts = (
            index * layout.replicas + tf.constant(list(local_replicas))[:, None]
        ) * layout.piece
        sizes = tf.clip_by_value(count - starts, 0, layout.piece)
        indices, rows = _filled(starts, sizes, layout.piece)
    else:
        # A short update uses fewer micro-batches, not smaller ones.
        used = ceil(tf.cast(count, tf.int64) * layout.micro_batches, layout.stride)
        used = tf.maximum(tf.cast(used, tf.int32), 1)
        starts, sizes = split(count, used, index)
        sizes = tf.where(index < used, sizes, 0)
        if layout.hosts:
            indices, rows = _assign_round_robin(starts, sizes, layout, local_replicas)
        else:
            indices, rows = assign_rows(starts, sizes, layout.replicas, local_replicas, layout.rows)
    shape = [len(local_replicas), layout.micro_batches, layout.rows]
    return tf.ensure_shape(indices, shape), tf.ensure_shape(rows, shape[:2])


@functools.lru_cache(64)
def _traced_assignment(layout: BatchLayout) -> ConcreteFunction:
    """Traces `_assign_rows` for all replicas. Their pipelines share it, which speeds up a start."""

    def assign(count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return _assign_rows(layout, range(layout.replicas), count)

    with tf.init_scope(), tf.device(None):
        return tf.function(assign, autograph=False).get_concrete_function(
            tf.TensorSpec([], tf.int32)
        )


@functools.lru_cache(64)
def _full_assignment(layout: BatchLayout, local_replicas: range) -> list[np.ndarray]:
    with tf.init_scope():
        return [part.numpy() for part in _assign_rows(layout, local_replicas, layout.stride)]


def assign_full_update(layout: BatchLayout, local_replicas: range) -> tuple[tf.Tensor, tf.Tensor]:
    indices, rows = map(tf.constant, _full_assignment(layout, local_replicas))
    return indices, rows


def assign_any_update(
    layout: BatchLayout, local_replicas: range, count: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Works as `assign_update`, with less to trace and more to run."""
    indices, rows = (
        tf.gather(part, list(local_replicas)) for part in _traced_assignment(layout)(count)
    )
    return _with_filler(indices, rows, layout.rows)


def assign_update(
    layout: BatchLayout, local_replicas: range, count: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Divides an update of `count` examples. The results are as in `assign_rows`."""
    full = count == layout.stride
    return tf.cond(
        full,
        lambda: assign_full_update(layout, local_replicas),
        lambda: assign_any_update(layout, local_replicas, count),
    )
