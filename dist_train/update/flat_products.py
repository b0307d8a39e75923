"""Products of a stack of matrices with one matrix, as a single matrix product.

Keras writes attention's projections so. TensorFlow would differentiate such a product once for each
example, with a tensor of the weight's size for each, and add those up afterwards.
"""

import contextlib
from collections.abc import Callable

import tensorflow as tf

from dist_train.compat.patching import wrapped


def flattened() -> contextlib.AbstractContextManager[None]:
    """Makes this thread's `tf.matmul` join the leading axes of [..., m] · [m, n]."""

    def matmul(
        original: Callable[..., tf.Tensor], *operands: tf.Tensor, **options: object
    ) -> tf.Tensor:
        is_plain = len(operands) == 2 and not any(options.values())
        if not (is_plain and all(map(tf.is_symbolic_tensor, operands))):
            return original(*operands, **options)
        stack, matrix = operands
        if (stack.shape.rank or 0) < 3 or matrix.shape.rank != 2 or not all(matrix.shape):
            return original(*operands, **options)
        inner, outer = matrix.shape
        product = original(tf.reshape(stack, [-1, inner]), matrix)
        result = tf.reshape(product, tf.concat([tf.shape(stack)[:-1], [outer]], 0))
        result.set_shape([*stack.shape[:-1], outer])
        return result

    return wrapped(tf, "matmul", matmul)
