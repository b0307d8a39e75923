"""Moves the live positions of a micro-batch to the front of one axis, and back."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from dist_train.compat import tapes, traced_functions
from dist_train.inspection.rows import slice_entry
from dist_train.rewrites.positions.demand import Selection, Selector, mask_of

_UNIT = 16  # Row counts are multiples of this, so that a library's kernels see fewer shapes.
_EIGHTHS = 1, 2, 4, 6, 8  # The shares of its rows that a product of fixed shapes may compute.


@dataclasses.dataclass(frozen=True, eq=False)
class Packing:
    """Which positions a packed tensor holds. Positions are numbered example by example.

    Every packing holds one spare position: the first of the padding, or else the very first. Its
    row goes to all that are not packed, and fills any rows that are left over. So where padding has
    a known value, such as a mask's large negative one, it keeps it. And each packed row is computed
    from the inputs of one position, which may be all that keeps it finite.

    Attributes:
        places: The position in each row, as [packed rows].
        slots: The row for each position, as [rows × length].
        count: If the shapes are fixed and hold every position, how many rows are read.
    """

    places: tf.Tensor
    slots: tf.Tensor
    count: tf.Tensor | None


class Packings:
    """Makes the packings of one micro-batch.

    Attributes:
        rows: The number of examples.
        length: Their length, with any padding.

    Args:
        sequence: A leaf of shape [rows, length, ...].
        lengths: Returns each example's length without its padding. `None`: all of it counts.
        has_fixed_shapes: Whether no shape may depend on the data's values.
    """

    def __init__(
        self, sequence: tf.Tensor, lengths: Callable[[], tf.Tensor] | None, has_fixed_shapes: bool
    ) -> None:
        shape = tf.shape(sequence)
        self.rows, self.length = shape[0], shape[1]
        self._lengths, self._has_fixed_shapes = lengths, has_fixed_shapes
        self._made: dict[Selection, Packing] = {}

    def of(self, selection: Selection) -> Packing:
        if selection not in self._made:
            self._made[selection] = self._new(selection)
        return self._made[selection]

    @functools.cached_property
    def _positions(self) -> tf.Tensor:
        return tf.cast(tf.range(self.length), tf.int64)

    @functools.cached_property
    def _is_real(self) -> tf.Tensor:
        if self._lengths is None:
            return tf.ones([self.rows * self.length], tf.bool)
        return tf.reshape(self._positions < tf.cast(self._lengths(), tf.int64)[:, None], [-1])

    def _new(self, selection: Selection) -> Packing:
        sets = sorted(
            (sorted(each, key=_order) for each in selection), key=lambda each: [*map(_order, each)]
        )
        total, is_real = self.rows * self.length, self._is_real
        is_live = functools.reduce(
            tf.logical_or,
            (functools.reduce(tf.logical_and, map(self._mask, each), is_real) for each in sets),
        )
        # The sums are in int64, since a GPU keeps int32 in the host's memory.
        positions = tf.cast(tf.range(total), tf.int64)
        spare = tf.argmax(tf.cast(~is_real, tf.float32))
        is_packed = is_live | (positions == spare)
        earlier = tf.cumsum(tf.cast(is_packed, tf.int64), exclusive=True)
        count = tf.reduce_sum(tf.cast(is_packed, tf.int64))
        ranks = tf.where(is_packed, earlier, count + positions - earlier)
        order = tf.math.unsorted_segment_sum(tf.where(is_packed, positions, spare), ranks, total)
        slots = tf.where(is_packed, ranks, tf.gather(ranks, spare))
        if is_bounded(selection):
            each_row = sum(_per_example(next(s for s in each if s.is_bounded)) for each in sets)
            return Packing(order[: self.rows * each_row + 1], slots, None)
        if self._has_fixed_shapes:
            return Packing(order, slots, count)
        size = tf.minimum((count + _UNIT - 1) // _UNIT * _UNIT, tf.cast(total, tf.int64))
        return Packing(
            tf.slice(order, tf.constant([0], tf.int64), tf.reshape(size, [1])), slots, None
        )

    def _mask(self, selector: Selector) -> tf.Tensor:
        """Returns whether a selector reads each position, as [rows × length]."""
        op = selector.op
        if op.type == "StridedSlice":
            index = op.inputs[1][slice_entry(op, op.inputs[0].shape.rank, 1)]
            is_read = self._positions == tf.cast(index, tf.int64) % tf.cast(self.length, tf.int64)
            return tf.tile(is_read, [self.rows])
        if op.type == "GatherV2":
            indices = tf.reshape(
                tf.cast(op.inputs[1], tf.int64), [self.rows, _per_example(selector), 1]
            )
            return tf.reshape(tf.reduce_any(indices == self._positions, 1), [-1])
        mask = tf.reshape(mask_of(op, selector.position), [-1])
        if op.type == "SelectV2":
            return mask if selector.position == 1 else ~mask
        return tf.not_equal(mask, tf.zeros([], mask.dtype))


def is_bounded(selection: Selection) -> bool:
    return all(any(selector.is_bounded for selector in each) for each in selection)


def on_first_rows(
    op: tf.Operation, inputs: Sequence[tf.Tensor], position: int, axis: int, count: tf.Tensor
) -> tf.Tensor:
    """Runs a product of fixed shapes on at least its first `count` rows, in one of a few branches.

    Args:
        position: The index of the packed input. The other is a weight.
        axis: The axis of rows, in that input and in the result.
    """

    def rows_of(tensor: tf.Tensor, eighths: int) -> tf.Tensor:
        return (tf.shape(tensor)[axis] * eighths + 7) // 8

    def cut(tensor: tf.Tensor, eighths: int) -> tf.Tensor:
        return tensor[(slice(None),) * axis + (slice(rows_of(tensor, eighths)),)]

    def product(eighths: int) -> tf.Tensor:
        given = [cut(t, eighths) if n == position else tf.identity(t) for n, t in enumerate(inputs)]
        return traced_functions.recreate(op, given).outputs[0]

    def forward(eighths: int) -> tf.Tensor:
        """Repeats the last row, which is the spare position's unless all rows are computed."""
        last = rows_of(inputs[position], eighths) - 1
        rows = tf.minimum(tf.range(rows_of(inputs[position], 8)), last)
        return tf.gather(product(eighths), rows, axis=axis)

    def backward(upstream: tf.Tensor, eighths: int) -> list[tf.Tensor]:
        result = product(eighths)
        ends = [inputs[n] for n in watched]  # One of them may have been computed from the other.
        gradients = tf.gradients(result, ends, cut(upstream, eighths), stop_gradients=ends)
        return list(map(tf.convert_to_tensor, gradients))

    def gradient(upstream: tf.Tensor) -> list[tf.Tensor | None]:
        upstream = tf.convert_to_tensor(upstream)
        branches = [functools.partial(backward, upstream, each) for each in _EIGHTHS]
        found = dict(zip(watched, tf.nest.flatten(tf.switch_case(branch, branches)), strict=True))
        return [found.get(n) for n in range(len(inputs))]

    watched = [n for n, tensor in enumerate(inputs) if tapes.is_watched(tensor)]
    with tapes.paused():
        sizes = tf.cast(tf.stack([rows_of(inputs[position], each) for each in _EIGHTHS]), tf.int64)
        branch = tf.reduce_sum(tf.cast(sizes[:-1] <= count, tf.int32))
        result = tf.switch_case(branch, [functools.partial(forward, each) for each in _EIGHTHS])
    tapes.record_op([result], inputs, gradient)
    return result


def _per_example(selector: Selector) -> tf.Tensor | int:
    if selector.op.type == "StridedSlice":
        return 1
    return tf.reduce_prod(tf.shape(selector.op.inputs[1])[1:])


def _order(selector: Selector) -> tuple[int, int]:
    return selector.place, selector.position
