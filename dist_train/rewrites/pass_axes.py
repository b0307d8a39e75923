"""Works out the shapes in a forward pass, and the axis along which each tensor holds examples."""

import itertools
from collections.abc import Collection, Sequence

import tensorflow as tf

from dist_train.compat import custom_gradients
from dist_train.inspection.operations import READS_NO_VALUES
from dist_train.inspection.rows import unused_primes
from dist_train.partition import axes, flatten
from dist_train.partition.axes import Axes
from dist_train.partition.constants import Misfit
from dist_train.step.forward_graph import ForwardGraph

Shape = tuple[int | None, ...]
_COPIES = ("Identity", "StopGradient", "PreventGradient", "Snapshot")
_FILLS = ("Fill", "BroadcastTo", "Tile", "OnesLike", "ZerosLike")
_LEAST_ROWS = 211  # A stand-in that is not mistaken for a small constant.


class PassAxes:
    """The shapes of one pass. A prime stands in for each size that varies between micro-batches.

    Raises `Misfit` if the graph does not take those primes.

    Attributes:
        operations: The pass's ops, each after those that it needs.
        rows: The number of examples, or its stand-in.
        length: The same for the length of the `trimmed` leaves, or 0 without any.

    Args:
        most_rows: The most examples that a micro-batch can have.
        trimmed: The indices of the leaves whose second axis has one unknown length.
        longest: A length that the model is known to take.
    """

    def __init__(
        self, forward: ForwardGraph, most_rows: int, trimmed: Collection[int] = (), longest: int = 0
    ) -> None:
        self.operations, leaves = forward.operations(), forward.leaves
        tensors = itertools.chain(leaves, *(op.outputs for op in self.operations))
        sizes = {size for tensor in tensors if tensor.shape.rank for size in tensor.shape if size}
        self._rows_vary = leaves[0].shape[0] is None
        candidates = itertools.count(max(_LEAST_ROWS, most_rows + 1))
        self.rows: int = leaves[0].shape[0] or next(unused_primes(candidates, sizes))
        lengths = unused_primes(range(min(longest, 61), 4, -1), sizes)
        self.length = next(lengths, 0) if trimmed else 0
        if trimmed and not self.length:
            raise Misfit
        given = {}
        for n, leaf in enumerate(leaves):
            shape = [self.rows, *([self.length] if n in trimmed else [])]
            stand_in = tf.TensorShape([*shape, *leaf.shape[len(shape) :]])
            given[leaf.name] = flatten.input_value(leaf.dtype, stand_in, leaf.shape)
        self._values, self._nodes = flatten.describe(self.operations, given)
        # For each tensor that depends on the examples' values: their axis, if it is known.
        self._row_axis: dict[str, int | None] = dict.fromkeys(given, 0)
        self._apart = set(given)
        for op in self.operations:
            self._follow(op)

    def shape(self, tensor: tf.Tensor) -> Shape:
        """Returns a shape with stand-ins. It is empty if the rank is unknown."""
        shape = self._values[tensor.name].shape
        return tuple(shape) if shape.rank else ()

    def certain_shape(self, tensor: tf.Tensor) -> tf.TensorShape:
        """Returns what holds in every micro-batch."""
        return self._values[tensor.name].certain_shape

    def numbers(self, tensor: tf.Tensor) -> list[int] | None:
        """Returns the entries of a small tensor that is the same in every micro-batch."""
        try:
            return axes.numbers(self._values[tensor.name])
        except axes.NotKnown:
            return None

    def is_constant(self, tensor: tf.Tensor) -> bool:
        """Returns whether a tensor is small, and known to be the same in every micro-batch."""
        return self._values[tensor.name].is_folded

    def has_examples(self, tensor: tf.Tensor) -> bool:
        """Returns whether a tensor depends on the examples' values, or has a row for each."""
        return tensor.name in self._row_axis

    def row_axis(self, tensor: tf.Tensor) -> int | None:
        """Returns the axis that holds the examples in order, each with the same number of rows."""
        return self._row_axis.get(tensor.name)

    def is_apart(self, tensor: tf.Tensor) -> bool:
        """Returns whether an example's rows are shown to be computed from that example alone."""
        return tensor.name in self._apart

    def labels(self, op: tf.Operation) -> Axes | None:
        """Returns the axes along which an op treats every slice on its own, if they are known."""
        if op.type in _COPIES or custom_gradients.is_silu(op):
            own = [list(range(len(self.shape(op.inputs[0]))))]
            return Axes(own, own)
        if op.type == "ResourceGather" and not op.get_attr("batch_dims"):
            own = [list(range(len(self.shape(op.inputs[1]))))]
            return Axes([[], *own], own)
        return axes.of(self._nodes[op]) if op in self._nodes else None

    def _follow(self, op: tf.Operation) -> None:
        data = [(n, tensor) for n, tensor in enumerate(operands(op)) if self.has_examples(tensor)]
        if self._repeats_one_row(op):
            self._row_axis[op.outputs[0].name] = 0
            self._apart.add(op.outputs[0].name)
            return
        if not data or op.type in READS_NO_VALUES:
            return
        for position, output in enumerate(op.outputs):
            axis = self._axis_after(op, data, position)
            if axis is not None and all(self.is_apart(tensor) for _, tensor in data):
                self._apart.add(output.name)
            elif axis is None and self._rows_vary and self.shape(output)[:1] == (self.rows,):
                axis = 0
            self._row_axis[output.name] = axis

    def _repeats_one_row(self, op: tf.Operation) -> bool:
        """Returns whether an op gives each example the same values, as for a class token."""
        if op.type not in _FILLS or (shape := self.shape(op.outputs[0]))[:1] != (self.rows,):
            return False
        if op.type.endswith("Like"):
            return True
        source = op.inputs[op.type == "Fill"]
        sizes = self.certain_shape(source)
        is_single = sizes.rank is not None and (sizes.rank < len(shape) or sizes[0] == 1)
        return is_single and not self.has_examples(source)

    def _axis_after(
        self, op: tf.Operation, data: Sequence[tuple[int, tf.Tensor]], position: int
    ) -> int | None:
        if op.type == "Reshape":
            axis, before, after = self.row_axis(op.inputs[0]), *map(self.shape, reshaped(op))
            if len(data) > 1 or axis is None or len(after) <= axis or None in after[: axis + 1]:
                return None
            is_kept = before[:axis] == after[:axis] and (after[axis] or 0) % self.rows == 0
            return axis if is_kept else None
        if (labels := self.labels(op)) is None or position >= len(labels.outputs):
            return None
        found = set()
        for n, tensor in data:
            own, axis = labels.inputs[n] if n < len(labels.inputs) else (), self.row_axis(tensor)
            found.add(own[axis] if axis is not None and axis < len(own) else None)
        label, result = found.pop(), list(labels.outputs[position])
        return None if found or label is None or label not in result else result.index(label)


def operands(op: tf.Operation) -> list[tf.Tensor]:
    """Returns the inputs that an op's result comes from. `silu`'s others serve its gradient."""
    return list(op.inputs[:1] if custom_gradients.is_silu(op) else op.inputs)


def reshaped(op: tf.Operation) -> tuple[tf.Tensor, tf.Tensor]:
    return op.inputs[0], op.outputs[0]
