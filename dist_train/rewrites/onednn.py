"""Avoids two of oneDNN's slow kernels for a convolution's gradients.

The one that is fused with the bias's gradient is slower than the two apart. On a feature map of a
few pixels, the kernel's gradient takes up to twenty times as long as the same sum as a product.
"""

from typing import cast

import tensorflow as tf

from dist_train.compat import graph_copy
from dist_train.compat.tensor_types import Gradient
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import Pass, Rewrite
from dist_train.update.sums import GradientSum

LEAST_KERNEL = 2**16
_SMALL_MAP = 16  # Pixels.
_BY_KERNEL = "Conv2DBackpropFilter"


class UnfusedBias(Rewrite):
    name = "unfused_bias"

    def applies(self, context: UpdateContext) -> bool:
        has_both = {"BiasAddGrad", _BY_KERNEL} <= context.analysis.operations
        return has_both and context.uses_grappler  # Only Grappler fuses the two.

    def gradient_sum(
        self, context: UpdateContext, position: int, so_far: GradientSum
    ) -> GradientSum:
        is_plain = type(so_far) is GradientSum
        return _UnfusedSum(so_far.variable, so_far.is_only) if is_plain else so_far


class _UnfusedSum(GradientSum):
    def add(self, total: tf.Tensor, gradient: Gradient, is_real: tf.Tensor | None) -> tf.Tensor:
        is_traced = tf.is_symbolic_tensor(gradient)
        return super().add(total, unfused(gradient) if is_traced else gradient, is_real)


def unfused(gradient: tf.Tensor) -> tf.Tensor:
    """Computes a convolution's bias gradient from errors of rank 2. Others stay as they are."""
    source = gradient.op
    while source.type == "Reshape":
        source = source.inputs[0].op
    if source.type != "BiasAddGrad" or source.get_attr("data_format") != b"NHWC":
        return gradient
    errors = source.inputs[0]
    if errors.shape.rank != 4 or errors.shape[-1] is None:
        return gradient
    flat = tf.reshape(errors, [-1, errors.shape[-1]])
    return tf.reshape(tf.raw_ops.BiasAddGrad(out_backprop=flat), tf.shape(gradient))


class SmallMapGradients(Rewrite):
    name = "small_map_gradients"

    def applies(self, context: UpdateContext) -> bool:
        kernels = (op for op in context.analysis.graph.get_operations() if op.type == _BY_KERNEL)
        return not context.jit and any(map(_is_on_a_small_map, kernels))

    def wrap_pass(self, context: UpdateContext, add: Pass) -> Pass:
        return cast(Pass, graph_copy.replacing(add, _from_patches))


def _is_on_a_small_map(op: tf.Operation) -> bool:
    if op.type != _BY_KERNEL or op.get_attr("data_format") != b"NHWC":
        return False
    x, errors, kernel = op.inputs[0].shape, op.inputs[2].shape, op.outputs[0].shape
    if not all(shape.rank and shape[1:].is_fully_defined() for shape in (x, errors)):
        return False
    is_plain = (
        kernel.is_fully_defined() and kernel[2] == x[3] and op.get_attr("padding") != b"EXPLICIT"
    )
    return bool(
        is_plain and errors[1] * errors[2] <= _SMALL_MAP and kernel.num_elements() >= LEAST_KERNEL
    )


def _from_patches(op: tf.Operation) -> list[tf.Tensor] | None:
    """Computes a kernel's gradient as the product of the input's patches with the errors."""
    if not _is_on_a_small_map(op):
        return None
    (x, _, errors), kernel = op.inputs, op.outputs[0].shape
    settings = map(op.get_attr, ("strides", "dilations", "padding"))
    patches = tf.image.extract_patches(x, [1, *kernel[:2], 1], *settings)
    flat = [
        tf.reshape(patches, [-1, kernel[:3].num_elements()]),
        tf.reshape(errors, [-1, kernel[3]]),
    ]
    return [tf.reshape(tf.matmul(*flat, transpose_a=True), kernel)]
