"""Pads lengths that vary up to a few sizes, since a TPU compiles a program for each."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dist_train.data.padding import of_one_length

# Powers of two, and from 256 on also the sizes halfway between them.
_LENGTHS = [2**n for n in range(4, 30)] + [3 * 2**n for n in range(7, 29)]


@dataclasses.dataclass(frozen=True)
class Buckets:
    """The lengths of some leaves, for a step that is shown to ignore their padding.

    Attributes:
        leaves: The positions of those leaves, whose axis after the rows varies.
        limits: Lengths that the model may not be able to exceed, such as the height of a table of
            positions. No length is rounded up across one.
    """

    leaves: Sequence[int]
    limits: Sequence[int] = ()

    def padded(self, leaves: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
        """Pads the leaves of shape [row, length, ...] with zeros, each to its own bucket."""
        lengths = np.unique([*_LENGTHS, *self.limits]).astype(np.int32)
        for n in self.leaves:
            fitting = tf.where(lengths >= tf.shape(leaves[n])[1], lengths, lengths[-1])
            leaves = of_one_length(leaves, [n], tf.reduce_min(fitting))
        return tuple(leaves)
