"""Steers TensorFlow to oneDNN's faster CPU kernels. Neither helper changes what is computed."""

import tensorflow as tf

from dist_train.compat import internals
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import Rewrite


def function_attributes(context: UpdateContext) -> dict[str, bool]:
    """Returns the attributes of the function that runs one micro-batch.

    In a graph with a loop, TensorFlow picks oneDNN's pooling gradient only by chance, and its
    own is several times slower. A function that is not inlined has no loop around it.
    """
    pools = context.group.policy.is_host and "MaxPoolGrad" in context.analysis.operations
    return internals.NOT_INLINED if pools else {}


def unfused(gradient: tf.Tensor) -> tf.Tensor:
    """Keeps a convolution's bias gradient out of its kernel's op, which is slower with it."""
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


def _applies(context: UpdateContext) -> bool:
    """Only Grappler fuses the two gradients."""
    has_both = {"BiasAddGrad", "Conv2DBackpropFilter"} <= context.analysis.operations
    return has_both and context.group.policy.is_host and context.rewrites


REWRITE = Rewrite("separating the gradient of a convolution's bias", _applies)
