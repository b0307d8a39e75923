"""What an update reports to Python."""

from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf


class UpdateStats(NamedTuple):
    """One objective's counts and losses for one update, or for several added up."""

    updates: Any = 0
    examples: Any = 0
    skipped: Any = 0  # Not finite.
    ended: Any = 0  # The last of its epoch.
    halted: Any = 0  # The last of its call, since it was not finite.
    diverged: Any = 0
    counted: Any = 0  # Part of the reported loss.
    penalty: Any = 0
    norm: Any = 0  # Of the gradient, before it is clipped.
    totals: Any = ()
    weights: Any = ()

    def vector(self, is_real: tf.Tensor) -> tf.Tensor:
        """Joins the fields into one vector, which is zero for an update after the clock halted."""
        scalars = tf.stack([tf.cast(value, tf.float32) for value in self[:-2]])
        vector = tf.concat([scalars, self.totals, self.weights], 0)
        return tf.where(is_real, vector, tf.zeros_like(vector))

    @classmethod
    def of(cls, vector: tf.Tensor | np.ndarray) -> Self:
        scalars = len(cls._fields) - 2
        middle = (vector.shape[0] + scalars) // 2
        return cls._make(
            [*(vector[n] for n in range(scalars)), vector[scalars:middle], vector[middle:]]
        )

    @classmethod
    def size(cls, terms: int) -> int:
        return len(cls._fields) - 2 + 2 * terms
