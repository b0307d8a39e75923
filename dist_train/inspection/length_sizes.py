"""Tells whether two lengths are enough to know a value that is computed from shapes.

A size, and any sum or product of sizes, is known from its values at two lengths. Other functions of
a size are not: `min(1, 32 / length)` is 1 at both, and something else in a later, longer batch.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from dist_train.compat import static_shapes
from dist_train.inspection.operations import COPIES, ELEMENTWISE, READS_NO_VALUES, rounds

THRESHOLDS = {"Greater", "GreaterEqual", "Less", "LessEqual", "Equal", "NotEqual", "Minimum"}
THRESHOLDS |= {"Maximum", "FloorMod", "Mod", "ClipByValue"}
_POLYNOMIAL = {"Add", "AddV2", "AddN", "Sub", "Neg", "Mul", "RealDiv", "DivNoNan", "Prod", "Sum"}
_POLYNOMIAL |= {"Pack", "Unpack", "ConcatV2", "Split", "SplitV", "Slice", "StridedSlice", "Tile"}
_POLYNOMIAL |= {"GatherV2", "SelectV2", "BroadcastArgs", "BroadcastTo", "Fill", "Pad", "ReverseV2"}
_POLYNOMIAL |= {"DynamicStitch", "TensorScatterUpdate", *COPIES}
_KEEP_PATTERNS = {"LogicalAnd", "LogicalOr", "LogicalNot", "SelectV2", "Neg", *COPIES}
# The input of each op that says how many values it gives, and nothing about what they are.
_EXTENTS = {"Reshape": 1, "BroadcastTo": 1, "Tile": 1, "Range": 1, "Fill": 0, "Slice": 2}
_EXTENTS |= {"StridedSlice": 2}


def observable(operations: Sequence[tf.Operation], most: int | None) -> dict[str, tf.Tensor]:
    """Returns, by name, the tensors that come from constants and shapes and show their pattern.

    The walk follows any other by its rules, which assume nothing of its values.

    Args:
        most: The greatest length that any batch can have, if there is one.
    """
    found: dict[str, tf.Tensor] = {}
    of_shapes: set[tf.Operation] = set()
    for op in operations:
        is_pure = op.type != "Placeholder" and not op.op_def.is_stateful
        if op.type not in READS_NO_VALUES:
            if not (is_pure and all(tensor.name in found for tensor in op.inputs)):
                continue
            fixed = [tensor for tensor in op.inputs if tensor.op not in of_shapes]
            if len(fixed) < len(op.inputs) and _may_hide_a_change(op, fixed, most):
                continue
        if op.type in READS_NO_VALUES or any(tensor.op in of_shapes for tensor in op.inputs):
            of_shapes.add(op)
        found |= {tensor.name: tensor for tensor in op.outputs if has_values(tensor)}
    return found


def has_values(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool)


def _may_hide_a_change(op: tf.Operation, fixed: Sequence[tf.Tensor], most: int | None) -> bool:
    """Returns whether an op may do something else at a length or a position that is not run."""

    def has_limit(tensors: Sequence[tf.Tensor]) -> bool:
        values = (static_shapes.constant_value(tensor) for tensor in tensors)
        sizes = (np.abs(np.asarray(2 if each is None else each, float)) for each in values)
        return any(((size > 1) & (size < (most or np.inf))).any() for size in sizes)

    output = op.outputs[0]
    is_size = all(tf.get_static_value(t) is not None for t in op.inputs)
    if op.type in THRESHOLDS:
        known = [
            t
            for t in op.inputs
            if any(t is each for each in fixed) or tf.get_static_value(t) is not None
        ]
        return not is_size and has_limit(known)
    if most or output.shape.is_fully_defined():
        return False
    if op.type in ("Add", "AddV2", "Sub", "Mul", "MatrixBandPart"):
        is_exact = output.dtype.is_integer or op.type == "MatrixBandPart"
        return not is_exact or has_limit(fixed)
    return rounds(op) or (op.type in ELEMENTWISE and op.type not in _KEEP_PATTERNS)


def is_settled(
    op: tf.Operation,
    output: tf.Tensor,
    values: Mapping[str, Sequence[np.ndarray]],
    lengths: tuple[int, int],
    is_longest: bool,
    is_from_length: Callable[[tf.Tensor], bool],
) -> bool:
    """Returns whether what the two runs show of `output` holds for every length.

    Args:
        values: Those of the op's inputs and outputs in both runs, by name.
        is_longest: Whether no batch is longer than the second run.
        is_from_length: Tells whether a tensor's values depend on the length, and not only their
            number.
    """
    if op.type in READS_NO_VALUES:
        return True
    inputs = [tensor for n, tensor in enumerate(op.inputs) if n != _EXTENTS.get(op.type)]
    grows = [np.shape(values[t.name][0]) != np.shape(values[t.name][1]) for t in (*inputs, output)]
    moving = [values[tensor.name] for tensor in inputs if is_from_length(tensor)]
    if grows.pop():
        return not moving  # Only the first few of its values have been compared.
    if any(grows):
        return op.type in ("Slice", "StridedSlice") and not moving
    if not moving or (op.type in _POLYNOMIAL and not rounds(op)):
        return True
    operands = (values[tensor.name] for tensor in inputs)
    if op.type == "FloorDiv" and not any(np.any(a % b) for a, b in zip(*operands, strict=True)):
        return True
    # `observable` has looked at the limit that a size is compared with.
    if op.type in THRESHOLDS and all(_are_sizes(short, long, lengths) for short, long in moving):
        return True
    return is_longest and op.type not in ("FloorMod", "Mod")


def _are_sizes(short: np.ndarray, long: np.ndarray, lengths: tuple[int, int]) -> bool:
    """Returns whether each entry is a constant, or a whole multiple of the length."""
    is_multiple = (short * lengths[1] == long * lengths[0]) & (short % lengths[0] == 0)
    return bool(np.all((short == long) | (is_multiple & (short > 0))))
