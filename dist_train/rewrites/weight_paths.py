"""Looks behind the casts and reshapes that lie between a weight and the op that uses it."""

import tensorflow as tf

from dist_train.inspection.products import is_matrix_product


def behind(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the earliest tensor with the same entries in the same order, in any shape or type."""
    while _keeps_entries(tensor.op):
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
    given, weight, result = op.get_attr("equation").decode().replace("->", ",").split(",")
    for summed in range(1, len(weight)):
        kept = given.removesuffix(weight[:summed])
        is_plain = len(set(weight)) == len(weight) and set(kept + ".").isdisjoint(weight)
        if is_plain and kept != given and result == kept + weight[summed:]:
            return int(shape[:summed].num_elements())
    return None


def _keeps_entries(op: tf.Operation) -> bool:
    if op.type == "Transpose":  # `tf.tensordot` makes some that move nothing.
        order = tf.get_static_value(op.inputs[1])
        return order is not None and order.tolist() == sorted(order.tolist())
    if op.type == "Cast":
        return bool(op.inputs[0].dtype.is_floating and op.outputs[0].dtype.is_floating)
    return op.type in ("Reshape", "Identity")
