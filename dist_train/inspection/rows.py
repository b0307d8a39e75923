"""Follows the axis of examples through one op.

The graph is traced for a batch whose size is a prime that divides no other size in it. So the
axis of examples is the one whose length is a multiple of that prime. A tensor with none has lost
or summed its examples, and one with two compares them.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from dist_train.compat import static_shapes
from dist_train.inspection.flows import Flow
from dist_train.inspection.operations import Rule


class Mixes(Exception):
    """An op may combine examples, in a way that no rule accounts for."""


def require(condition: object) -> None:
    if not condition:
        raise Mixes


def unused_primes(candidates: Iterable[int], sizes: Collection[int]) -> Iterator[int]:
    """Yields the candidates that are prime, and divide none of `sizes`."""
    primes = (n for n in candidates if all(n % k for k in range(2, math.isqrt(n) + 1)))
    return (prime for prime in primes if all(size % prime for size in sizes))


def is_selection(layout: Hashable) -> bool:
    return isinstance(layout, tuple)


def slice_entry(op: tf.Operation, rank: int, axis: int) -> int | None:
    """Returns which of a strided slice's bounds apply to an axis, or `None` if it is left whole."""
    new, ellipsis = op.get_attr("new_axis_mask"), op.get_attr("ellipsis_mask")
    entries: list[int | None] = [n for n in range(op.inputs[1].shape[0]) if not new >> n & 1]
    if ellipsis:
        at = entries.index(int(math.log2(ellipsis)))
        entries[at : at + 1] = [None] * (rank - len(entries) + 1)
    return entries[axis] if axis < len(entries) else None


class Rows:
    """The axes and layouts of rows, in a graph that was traced for `count` examples."""

    def __init__(self, count: int) -> None:
        self.count = count

    def axes(self, tensor: tf.Tensor) -> list[int]:
        """Returns each axis of examples, as many times as the examples are paired along it."""
        sizes = enumerate(tensor.shape if tensor.shape.rank else ())
        return [n for n, size in sizes for p in (1, 2) if size and size % self.count**p == 0]

    def axis(self, tensor: tf.Tensor, layout: Hashable) -> int:
        """Returns the one axis of examples.

        Selected rows lie along the only axis of unknown length.
        """
        axes = self.axes(tensor)
        if is_selection(layout) and not axes and tensor.shape.rank:
            axes = [n for n, size in enumerate(tensor.shape) if size is None]
        require(len(axes) == 1)
        return axes[0]

    def has_none(self, tensor: tf.Tensor) -> bool:
        """Returns whether a tensor is known to have no axis of examples."""
        is_known = tensor.shape.is_fully_defined() or tensor.shape.rank == 0
        return bool(is_known and not self.axes(tensor))

    def common_layout(self, flows: Sequence[Flow]) -> Hashable:
        layouts = {flow.layout for flow in flows} - {None}
        require(len(layouts) < 2)
        return next(iter(layouts), None)

    def layout_after(
        self, op: tf.Operation, rule: Rule, given: list[tuple[tf.Tensor, Flow]], output: tf.Tensor
    ) -> Hashable:
        """Returns the layout of an output, from the op's inputs that are rows."""
        if op.type == "ConcatV2" and (joined := self._joined(op, given)):
            return joined
        layout = self.common_layout([flow for _, flow in given])
        after = self.axis(output, layout)
        for tensor, flow in given:
            axis, rank = self.axis(tensor, flow.layout), tensor.shape.rank
            acted = list(rule.acts_on)
            if rule.axis_input is not None:
                acted += self._numbers(op.inputs[rule.axis_input])
            require(axis not in [each % rank for each in acted])
            require(not rule.leading or axis == after == 0)
            # Without axes it would remove that of a single example too.
            require(op.type != "Squeeze" or op.get_attr("squeeze_dims"))
            require(op.type != "ReverseSequence" or op.get_attr("batch_dim") == 0)
            if op.type == "StridedSliceGrad":  # It undoes a slice, which must have kept every row.
                require(self._slice_start(op, output, after) == 0)
            if op.type in _MOVES:
                return self._moved(op, tensor, axis, output, after, layout)
            require(tensor.shape[axis] == output.shape[after])
        if is_selection(layout) and op.type == "Pad":  # Its rows' number shows no change.
            require(not any(self._numbers(op.inputs[1])[2 * after : 2 * after + 2]))
        if op.type == "Einsum":
            self.check_same_subscript(op, given)
        return layout

    def check_same_subscript(self, op: tf.Operation, given: list[tuple[tf.Tensor, Flow]]) -> None:
        """Rejects an einsum that gives two example axes different letters, and so mixes them."""
        subscripts = op.get_attr("equation").decode().partition("->")[0].split(",")
        names = set()
        for tensor, subscript in zip(op.inputs, subscripts, strict=True):
            for flow in (flow for operand, flow in given if operand is tensor):
                before, _, after = subscript.partition("...")
                unnamed = range(len(before) + len(after) - tensor.shape.rank, 0)
                names.add([*before, *unnamed, *after][self.axis(tensor, flow.layout)])
        require(len(names) == 1)

    def _moved(
        self,
        op: tf.Operation,
        tensor: tf.Tensor,
        axis: int,
        output: tf.Tensor,
        after: int,
        layout: Hashable,
    ) -> Hashable:
        """Returns the layout after an op that may change the length of the axis of examples."""
        start = self._start(op, tensor, axis, output)
        if not isinstance(layout, int):
            is_whole = tensor.shape[axis] == output.shape[after] and start == 0
            require(
                layout is None
                or op.type in ("Reshape", "Slice", "StridedSlice")
                or tensor.shape[axis]
            )
            require(layout is None or (is_whole and axis == after))
            return layout
        size, new_size = tensor.shape[axis], output.shape[after]
        block = size // layout  # The length of one repeat of the batch.
        if op.type != "Reshape":
            require(new_size % block == 0 and start % block == 0)
            return new_size // block
        before = tensor.shape[:axis].num_elements(), output.shape[:after].num_elements()
        require(all(before))
        repeats, rest = divmod(before[0] * layout, before[1])
        require(not rest and new_size % (repeats * self.count) == 0)
        return repeats

    def _start(self, op: tf.Operation, tensor: tf.Tensor, axis: int, output: tf.Tensor) -> int:
        """Returns where along the axis of examples an op's output begins."""
        if op.type == "Slice":
            whole = output.shape[axis] == tensor.shape[axis]
            require(tensor.shape[axis] or self._numbers(op.inputs[2])[axis] == -1)
            return 0 if whole else self._numbers(op.inputs[1])[axis]
        if op.type == "SplitV" and output.shape[axis] != tensor.shape[axis]:
            return sum(earlier.shape[axis] for earlier in op.outputs[: output.value_index])
        return self._slice_start(op, tensor, axis) if op.type == "StridedSlice" else 0

    def _slice_start(self, op: tf.Operation, sliced: tf.Tensor, axis: int) -> int:
        if (entry := slice_entry(op, sliced.shape.rank, axis)) is None:
            return 0
        require(self._numbers(op.inputs[3])[entry] == 1)
        begin, end = (
            0 if op.get_attr(mask) >> entry & 1 else self._numbers(bounds)[entry]
            for mask, bounds in zip(("begin_mask", "end_mask"), op.inputs[1:3], strict=True)
        )
        # A fixed bound may keep all of these rows, and not all of a larger batch's.
        require(begin % self.count == end % self.count == 0)
        require(sliced.shape[axis] or not (begin or end))
        return begin % (sliced.shape[axis] or 1)

    def _joined(self, op: tf.Operation, given: list[tuple[tf.Tensor, Flow]]) -> int | None:
        """Returns the layout of batches joined end to end, or `None` along another axis."""
        axis = self.axis(given[0][0], given[0][1].layout)
        if self._numbers(op.inputs[-1])[0] % given[0][0].shape.rank != axis:
            return None
        require(len(given) == len(op.inputs) - 1)
        require(not any(is_selection(flow.layout) for _, flow in given))
        blocks = {t.shape[axis] // f.layout for t, f in given if isinstance(f.layout, int)}
        block, *others = blocks or [self.count]
        require(not others and all(tensor.shape[axis] % block == 0 for tensor, _ in given))
        return int(op.outputs[0].shape[axis] // block)

    def _numbers(self, tensor: tf.Tensor) -> list[int]:
        value = static_shapes.constant_value(tensor)
        require(value is not None)
        return list(np.ravel(np.asarray(value)).tolist())


_MOVES = {"Reshape", "Tile", "Slice", "StridedSlice", "Split", "SplitV"}
_MOVES |= {"SpaceToBatchND", "BatchToSpaceND"}
