"""Traces `keras.ops.take_along_axis` of whole positions as the one gather that it amounts to.

A masked language model's head calls it. Keras would repeat each index for every feature and
transpose both tensors, after which no analysis could tell which positions are read.
"""

import contextlib
from collections.abc import Callable

import keras
import tensorflow as tf

from dist_train.compat.patching import wrapped

_WRAPPED = "counted_from_the_end"  # The name of the op that resolves negative indices.


def as_gathers() -> contextlib.AbstractContextManager[None]:
    def take(
        original: Callable[..., tf.Tensor],
        x: tf.Tensor,
        indices: tf.Tensor,
        axis: int | None = None,
    ) -> tf.Tensor:
        if not (axis == 1 and tf.is_symbolic_tensor(x) and tf.is_symbolic_tensor(indices)):
            return original(x, indices, axis)
        is_by_position = x.shape.rank == indices.shape.rank == 3 and indices.shape[2] == 1
        if (
            not (is_by_position and indices.shape[1] and indices.dtype.is_integer)
            or 1 in x.shape[:1]
        ):
            return original(x, indices, axis)
        sizes = tf.shape(x)
        indices = tf.broadcast_to(tf.cast(indices[..., 0], tf.int64), [sizes[0], indices.shape[1]])
        indices = tf.where(indices < 0, indices + tf.cast(sizes[1], tf.int64), indices, _WRAPPED)
        return tf.gather(x, indices, batch_dims=1)

    return wrapped(keras.ops, "take_along_axis", take)


def as_given(indices: tf.Tensor) -> tf.Tensor:
    """Returns a gather's indices from before any negative ones were counted from the end."""
    is_wrapped = indices.op.name.rpartition("/")[2].startswith(_WRAPPED)
    return indices.op.inputs[2] if is_wrapped else indices
