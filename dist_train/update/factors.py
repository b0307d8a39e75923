"""Weight gradients that wait as their two factors, so that one product serves many micro-batches.

A dense layer's gradient is inputsᵀ · errors. For a small micro-batch both factors are far smaller
than their product, and writing that out and adding it up costs more than the arithmetic. Since
Σ AᵢᵀBᵢ is the product of the stacked factors, they are stacked for as many micro-batches as fit in
the space of the gradient itself.
"""

import math
from typing import Any

import tensorflow as tf

from dist_train.data.feed import Feed
from dist_train.model.probe import Probe, factors_of
from dist_train.update.sums import Sums

_LEAST_VALUES = 2**16  # A smaller gradient stays in the cache, and costs little to add.
_LEAST_SPAN = 4


class Factors:
    """Chooses the gradients of one goal that wait, and multiplies them out.

    Attributes:
        span: The most micro-batches that go into one product.
    """

    def __init__(self, probe: Probe, feed: Feed, allowed: bool) -> None:
        self._variables: dict[int, Any] = {}  # By position in `probe.dense`.
        count = most = feed.layout.micro_batches
        for position, rows_per_example in probe.products.items() if allowed else ():
            variable = probe.dense[position][1]
            values = math.prod(variable.shape)
            fitting = values // math.ceil(rows_per_example * feed.rows * sum(variable.shape))
            if values >= _LEAST_VALUES and fitting >= _LEAST_SPAN:
                self._variables[position] = variable
                most = min(most, fitting)
        self.span = math.ceil(count / math.ceil(count / most))

    def __bool__(self) -> bool:
        return bool(self._variables)

    def without(self, sums: Sums) -> Sums:
        """`sums` with a gap for each gradient that waits."""
        gradients = [() if n in self._variables else g for n, g in enumerate(sums.gradients)]
        return sums._replace(gradients=gradients)

    def of(self, gradients: list[Any]) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """One micro-batch's factors. Nothing then uses the products, so they are never made."""
        # A model may build another graph for another shape, and any matrix is I · itself.
        return [
            factors_of(gradients[n]) or (tf.eye(v.shape[0], dtype=v.dtype), gradients[n])
            for n, v in self._variables.items()
        ]

    def stacks(self, size: Any) -> list[tuple[tf.TensorArray, ...]]:
        return [
            tuple(
                tf.TensorArray(variable.dtype, size, infer_shape=False, element_shape=[None, width])
                for width in variable.shape
            )
            for variable in self._variables.values()
        ]

    def filled(self, gapped: Sums, before: Sums, stacks: list[Any]) -> Sums:
        """Fills each gap with its sum from `before`, plus the product of its stacks."""
        gradients = list(gapped.gradients)
        for position, (inputs, errors) in zip(self._variables, stacks, strict=True):
            product = tf.matmul(inputs.concat(), errors.concat(), transpose_a=True)
            gradients[position] = before.gradients[position] + product
        return gapped._replace(gradients=gradients)
