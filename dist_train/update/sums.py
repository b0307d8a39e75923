"""What a replica adds up over its micro-batches, and in which types."""

from typing import NamedTuple

import tensorflow as tf

from dist_train.compat.tensor_types import Gradient, Variable

Slices = tuple[tf.Tensor, tf.Tensor]  # A sparse gradient: indices as [n], and values as [n, ...].


class Sums(NamedTuple):
    """Everything that adds up over micro-batches and replicas.

    Attributes:
        examples: The number of examples, as a scalar.
        totals: Σ wℓ for each term of the loss, as [term].
        weights: Σ w for each term, as [term].
        changes: What the forward pass added to each variable that it writes, in its shape.
        gradients: The gradient of the scaled totals, for each dense `(divisor, variable)`.
    """

    examples: tf.Tensor
    totals: tf.Tensor
    weights: tf.Tensor
    changes: list[tf.Tensor]
    gradients: list[tf.Tensor]


class GradientSum:
    """Adds up one variable's gradient over a replica's micro-batches. Rewrites subclass it.

    Attributes:
        spec: The shape and type of the replica's total.
        is_reduced: Whether `add` sums over the replicas too, so that the reduce leaves it out.
        is_carried: Whether the loop carries the total. Otherwise it stacks what `parts` gives.

    Args:
        is_only: Whether the replica runs a single micro-batch.
    """

    is_reduced = False
    is_carried = True

    def __init__(self, variable: Variable, is_only: bool) -> None:
        self.variable, self.is_only = variable, is_only
        self.spec = tf.TensorSpec(variable.shape, sum_dtype(variable))

    def add(self, total: tf.Tensor, gradient: Gradient, is_real: tf.Tensor | None) -> tf.Tensor:
        """Returns `total` plus one micro-batch's gradient, which has the variable's shape.

        Args:
            is_real: False for the stand-in of an empty micro-batch. `None` if there is none.
        """
        if isinstance(gradient, tf.IndexedSlices):
            values = tf.cast(gradient.values, total.dtype)
            return tf.tensor_scatter_nd_add(total, gradient.indices[:, None], values)
        return plus(total, gradient, self.is_only)

    def parts(self, gradient: Gradient) -> tuple[tf.Tensor, ...]:
        """Returns what the loop stacks for one micro-batch, where it does not carry the total."""
        return ()


def plus(total: tf.Tensor, part: tf.Tensor, is_only: bool) -> tf.Tensor:
    """Adds in the total's type. With one micro-batch it skips the zero total, to save memory."""
    part = tf.cast(part, total.dtype)
    return tf.ensure_shape(part if is_only else total + part, total.shape)


def sum_dtype(variable: Variable) -> tf.DType:
    return tf.float64 if tf.as_dtype(variable.dtype) == tf.float64 else tf.float32


def squared_norm(gradient: Gradient) -> tf.Tensor:
    """Returns a gradient's squared norm.

    Slices of the same row are added first, with shapes that do not depend on how many there are.
    """
    if isinstance(gradient, tf.IndexedSlices):
        rows = tf.cast(gradient.indices, tf.float64)
        first_of_each = tf.searchsorted(tf.sort(rows), rows, out_type=tf.int64)
        gradient = tf.math.unsorted_segment_sum(gradient.values, first_of_each, tf.size(rows))
    half = tf.nn.l2_loss(tf.cast(gradient, sum_dtype(gradient)))
    return half + half  # A factor of 2 would add a constant to the graph for each variable.
