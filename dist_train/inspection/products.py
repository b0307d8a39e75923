"""Finds the matrix products and convolutions of a graph, and counts their work."""

import math
import re

import tensorflow as tf


def is_matrix_product(op: tf.Operation) -> bool:
    return ("MatMul" in op.type or op.type == "Einsum") and len(op.inputs) == 2


def is_convolution(op: tf.Operation) -> bool:
    return bool(re.match(r"(Depthwise)?Conv(\d|$)", op.type))


def multiplications(op: tf.Operation) -> int | None:
    """Returns 0 for an op that is neither, and `None` if a size is unknown."""
    if not (is_convolution(op) or is_matrix_product(op)):
        return 0
    if not all(tensor.shape.is_fully_defined() for tensor in (*op.inputs, op.outputs[0])):
        return None
    first, result = op.inputs[0].shape, op.outputs[0].shape
    if is_convolution(op):
        # Both gradients cost what the forward op does: a kernel's worth for each output pixel.
        kernel = result if "Filter" in op.type else op.inputs[1].shape
        output = op.inputs[2].shape if "Backprop" in op.type else result
        channels = math.prod(kernel[-2:]) if "Depthwise" in op.type else kernel[-1]
        return int(output.num_elements() // channels * kernel.num_elements())
    if op.type != "Einsum":
        is_transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        return int(result.num_elements() * first[-2 if is_transposed else -1])
    sizes: dict[str | int, int] = {}
    for letters, tensor in zip(
        re.split(",|->", op.get_attr("equation").decode()), op.inputs, strict=False
    ):
        before, _, after = letters.partition("...")
        unnamed = range(len(before) + len(after) - tensor.shape.rank, 0)
        for axis, size in zip([*before, *unnamed, *after], tensor.shape, strict=True):
            sizes[axis] = max(size, sizes.get(axis, 1))
    return math.prod(sizes.values())
