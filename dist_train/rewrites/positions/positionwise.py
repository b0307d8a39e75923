"""Tells which tensors have a row for each position, and which ops treat each position alone."""

import tensorflow as tf

from dist_train.compat import custom_gradients
from dist_train.inspection.operations import ELEMENTWISE
from dist_train.rewrites.pass_axes import PassAxes, Shape, operands


class Positionwise:
    """The positions of a pass whose sequences have this `length`, or this stand-in for it."""

    def __init__(self, axes: PassAxes, length: int) -> None:
        self._axes, self.sizes = axes, (axes.rows, length)

    def lead(self, tensor: tf.Tensor) -> int:
        """Returns 2 for a shape [rows, length, ...], 1 for [rows × length, ...], and otherwise 0.

        The other sizes must be the same in every micro-batch.
        """
        shape, (rows, length) = self._axes.shape(tensor), self.sizes
        lead = 2 if shape[:2] == self.sizes else int(shape[:1] == (rows * length,))
        is_fixed = self._axes.certain_shape(tensor)[lead:].is_fully_defined()
        return lead if is_fixed and self._axes.row_axis(tensor) == 0 else 0

    def inputs(self, op: tf.Operation) -> dict[int, Shape] | None:
        """Returns the shape of each input that differs between positions, by the input's index.

        An input that is broadcast has the rank of the output there. Returns `None` unless the op
        treats each position on its own.
        """
        if not op.outputs or op.op_def.is_stateful or not (lead := self.lead(op.outputs[0])):
            return None
        if keeps_rows(op):
            return {0: self._axes.shape(op.inputs[0])} if self.lead(op.inputs[0]) else None
        labels, found = self._axes.labels(op), {}
        if labels is None or labels.shapes:
            return None
        names, sizes = list(labels.outputs[0][:lead]), self._axes.shape(op.outputs[0])[:lead]
        for own, tensor in zip(labels.outputs, op.outputs, strict=False):
            if list(own[:lead]) != names or self.lead(tensor) != lead:
                return None
        if len(names) < lead or None in names:
            return None
        for n, tensor in enumerate(operands(op)):
            own = list(labels.inputs[n]) if n < len(labels.inputs) else []
            shape = self._axes.shape(tensor)
            if all(size == 1 for name, size in zip(own, shape, strict=False) if name in names):
                if self.lead(tensor):
                    return None
                continue
            if op.type in ELEMENTWISE:
                added = len(labels.outputs[0]) - len(own)
                own, shape = list(labels.outputs[0]), (*[1] * added, *shape)
                fits = all(a in (1, b) for a, b in zip(shape, sizes, strict=False))
                rest = self._axes.certain_shape(tensor)[max(0, lead - added) :]
            else:
                fits, rest = shape[:lead] == sizes, self._axes.certain_shape(tensor)[lead:]
            is_leading = own[:lead] == names and not any(name in own[lead:] for name in names)
            if not (fits and is_leading and rest.is_fully_defined()):
                return None
            found[n] = shape
        return found


def keeps_rows(op: tf.Operation) -> bool:
    """Returns whether an op's result has the entries of its first input, in their order."""
    return op.type in ("Reshape", "EnsureShape") or custom_gradients.is_silu(op)
