"""Which examples of an update go to which micro-batch and replica."""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf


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
        """The elements that one update takes from the source."""
        return self.batch_size or self.micro_batches // self.cuts

    @property
    def rows(self) -> int:
        """The most examples that a replica takes at once, for unbatched data."""
        return self.piece or ceil(ceil(self.stride, self.micro_batches), self.replicas)

    def turns(self, own: range) -> list[int]:
        """With `hosts`: the first example of an update that each of these replicas takes."""
        hosts = self.hosts or 1
        each = self.replicas // hosts
        return [replica % each * hosts + replica // each for replica in own]

    def wanted_lanes(self, own: range, lanes: int) -> list[bool]:
        """Whether these replicas need each lane, counted from the start of an update."""
        period = math.gcd(lanes, self.replicas, self.stride) if self.hosts else 1
        turns = {turn % period for turn in self.turns(own)}
        return [lane % period in turns for lane in range(lanes)]


def row_counts(layout: BatchLayout, examples: int) -> np.ndarray:
    """How an update of `examples` is divided, as [replica, micro-batch]."""
    return np.asarray(_plan_rows(layout, range(layout.replicas), examples)[1])


def ceil(count: Any, parts: Any) -> Any:
    return (count + parts - 1) // parts


def split(count: Any, parts: Any, index: Any) -> tuple[Any, Any]:
    """The start and size of part `index` when `count` is cut as evenly as can be."""
    each, extra = count // parts, count % parts
    return index * each + tf.minimum(index, extra), each + tf.cast(index < extra, tf.int32)


def plan(starts: Any, sizes: Any, replicas: int, own: range, width: Any) -> tuple[Any, Any]:
    """Each own replica's indices in the block, [replica, micro-batch, row], and its row counts."""
    offsets, rows = split(sizes[None, :], replicas, tf.constant(list(own))[:, None])
    return _filled(starts + offsets, rows, width)


def _plan_in_turn(starts: Any, sizes: Any, layout: BatchLayout, own: range) -> tuple[Any, Any]:
    offsets = (tf.constant(layout.turns(own))[:, None] - starts) % layout.replicas
    rows = ceil(sizes - offsets, layout.replicas)
    return _filled(starts + offsets, rows, layout.rows, step=layout.replicas)


def _filled(starts: Any, rows: Any, width: Any, step: int = 1) -> tuple[Any, Any]:
    indices = starts[..., None] + tf.range(width) * step
    filler = tf.where(rows[0, 0] > 0, indices[0, 0, 0], 0)
    return tf.where(tf.range(width) < rows[..., None], indices, filler), rows


def _plan_rows(layout: BatchLayout, own: range, count: Any) -> tuple[Any, Any]:
    index = tf.range(layout.micro_batches)
    if layout.piece:
        starts = (index * layout.replicas + tf.constant(list(own))[:, None]) * layout.piece
        sizes = tf.clip_by_value(count - starts, 0, layout.piece)
        indices, rows = _filled(starts, sizes, layout.piece)
    else:
        # A short update uses fewer micro-batches, not smaller ones.
        used = ceil(tf.cast(count, tf.int64) * layout.micro_batches, layout.stride)
        used = tf.maximum(tf.cast(used, tf.int32), 1)
        starts, sizes = split(count, used, index)
        sizes = tf.where(index < used, sizes, 0)
        if layout.hosts:
            indices, rows = _plan_in_turn(starts, sizes, layout, own)
        else:
            indices, rows = plan(starts, sizes, layout.replicas, own, layout.rows)
    shape = [len(own), layout.micro_batches, layout.rows]
    return tf.ensure_shape(indices, shape), tf.ensure_shape(rows, shape[:2])


def full_plan(layout: BatchLayout, own: range) -> tuple[Any, Any]:
    with tf.init_scope():
        indices, rows = (part.numpy() for part in _plan_rows(layout, own, layout.stride))
    return tf.constant(indices), tf.constant(rows)


def plan_update(layout: BatchLayout, own: range, count: tf.Tensor) -> tuple[Any, Any]:
    full = count == layout.stride
    return tf.cond(full, lambda: full_plan(layout, own), lambda: _plan_rows(layout, own, count))
