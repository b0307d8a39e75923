"""Looks behind the casts and reshapes that lie between a weight and the op that uses it."""

import re

import tensorflow as tf

from dist_train.inspection.products import is_matrix_product


def behind(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the earliest tensor with the same entries in the same order, in any shape or type."""
    bytes_kept = tensor.dtype.size
    while _keeps_entries(tensor.op):
        if tensor.dtype.size < min(bytes_kept, tensor.op.inputs[0].dtype.size):
            break  # It is rounded on purpose, and widened again.
        tensor = tensor.op.inputs[0]
    return tensor


def inner_size(op: tf.Operation) -> int | None:
    """Returns n if `op` is x · W in effect, for x as [rows, n] and its second input as [n, m].

    The axes of both, and of the result, may be divided further.
    """
    if not is_matrix_product(op) or not (shape := op.inputs[1].shape).is_fully_defined():
        return None
    if op.type != "Einsum":
        flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        return int(shape[0]) if shape.rank == 2 and not any(map(op.get_attr, flags)) else None
    summed = summed_axes(op.get_attr("equation").decode())
    is_full = summed and op.inputs[0].shape[-summed:].is_compatible_with(shape[:summed])
    return int(shape[:summed].num_elements()) if is_full else None


def summed_axes(equation: str) -> int:
    """Returns n if an einsum multiplies its first input's last n axes with the second's first.

    Returns 0 if it does anything else, or anything more.
    """
    if not (parts := re.fullmatch(r"([\w.]+),(\w+)->([\w.]+)", equation)):
        return 0
    given, weight, result = parts.groups()
    for summed in range(1, len(weight)):
        kept = given.removesuffix(weight[:summed])
        letters = kept.replace(".", "") + weight
        if kept != given and len(set(letters)) == len(letters) and result == kept + weight[summed:]:
            return summed
    return 0


def _keeps_entries(op: tf.Operation) -> bool:
    if op.type == "Transpose":  # `tf.tensordot` makes some that move nothing.
        order = tf.get_static_value(op.inputs[1])
        return order is not None and order.tolist() == sorted(order.tolist())
    if op.type == "Cast":
        return bool(op.inputs[0].dtype.is_floating and op.outputs[0].dtype.is_floating)
    return op.type in ("Reshape", "Identity")
