"""Products of a stack of matrices with one matrix, as a single matrix product.

Keras writes attention's projections so, with `matmul` or `einsum`. TensorFlow would differentiate
the first once for each example, with a tensor of the weight's size for each, and add those up
afterwards. For the gradient of the second it would transpose the weight.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import cast

import tensorflow as tf

from dist_train.compat import internals
from dist_train.compat.patching import wrapped
from dist_train.rewrites.weight_paths import summed_axes
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import Pass, Rewrite


@contextlib.contextmanager
def flattened() -> Iterator[None]:
    """Makes this thread's `tf.matmul` and `tf.einsum` join the leading axes of x in x · W."""

    def matmul(
        original: Callable[..., tf.Tensor], *operands: tf.Tensor, **options: object
    ) -> tf.Tensor:
        is_plain = _may_flatten(operands) and not any(options.values())
        if is_plain and operands[1].shape.rank == 2:
            return _flat(operands[0], operands[1], 1)
        return original(*operands, **options)

    def einsum(
        original: Callable[..., tf.Tensor], equation: str, *operands: tf.Tensor, **options: object
    ) -> tf.Tensor:
        if _may_flatten(operands) and (summed := summed_axes(equation)):
            x, weight = operands
            if x.shape[-summed:] == weight.shape[:summed]:  # It would broadcast otherwise.
                return _flat(x, weight, summed)
        return original(equation, *operands, **options)

    with wrapped(tf, "matmul", matmul), wrapped(tf, "einsum", einsum):
        yield


def _may_flatten(operands: tuple[tf.Tensor, ...]) -> bool:
    if len(operands) != 2 or not all(map(tf.is_symbolic_tensor, operands)):
        return False
    return bool((operands[0].shape.rank or 0) > 2 and operands[1].shape.num_elements())


def _flat(x: tf.Tensor, weight: tf.Tensor, summed: int) -> tf.Tensor:
    """Multiplies the last `summed` axes of `x` with the first of `weight`."""
    inner, outer = weight.shape[:summed].num_elements(), weight.shape[summed:]
    matrix = weight if weight.shape.rank == 2 else tf.reshape(weight, [inner, -1])
    product = tf.matmul(tf.reshape(x, [-1, inner]), matrix)
    result = tf.reshape(product, tf.concat([tf.shape(x)[:-summed], outer.as_list()], 0))
    result.set_shape([*x.shape[:-summed], *outer])
    return result


class FlatProducts(Rewrite):
    name = "flat_products"

    def applies(self, context: UpdateContext) -> bool:
        operations = internals.operations(context.analysis.graph)
        return context.uses_grappler and any(map(_is_stacked, operations))

    def wrap_pass(self, context: UpdateContext, add: Pass) -> Pass:
        @functools.wraps(add)
        def rewritten(*arguments: object) -> object:
            with flattened():
                return add(*arguments)

        return cast(Pass, rewritten)


def _is_stacked(op: tf.Operation) -> bool:
    if op.type == "Einsum":
        return bool(summed_axes(op.get_attr("equation").decode()))
    return bool(op.type.startswith("BatchMatMul") and op.inputs[1].shape.rank == 2)
