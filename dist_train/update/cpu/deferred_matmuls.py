"""Weight gradients that wait as their two factors, so that one product serves many micro-batches.

A dense layer's gradient is inputsᵀ · errors. For a small micro-batch both factors are far smaller
than their product, and writing that out and adding it up costs more than the arithmetic. Since
Σ AᵢᵀBᵢ is the product of the stacked factors, they are stacked for as many micro-batches as fit in
the space of the gradient itself.
"""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dist_train.inspection.analysis import factors_of
from dist_train.update.context import UpdateContext
from dist_train.update.reduce import Sums

_LEAST_VALUES = 2**16  # A smaller gradient stays in the cache, and costs little to add.
_LEAST_SPAN = 4


class DeferredMatmuls:
    """Chooses which of an objective's gradients wait, and multiplies them out."""

    def __init__(self, context: UpdateContext) -> None:
        analysis, pipeline = context.analysis, context.pipeline
        self._jit = context.jit and not analysis.sparse
        self._variables: dict[int, Any] = {}  # By position in `analysis.dense`.
        count = most = pipeline.layout.micro_batches
        allowed = context.group.policy.is_host and not analysis.syncs
        for position, rows_per_example in analysis.products.items() if allowed else ():
            variable = analysis.dense[position][1]
            values = math.prod(variable.shape)
            fitting = values // math.ceil(rows_per_example * pipeline.rows * sum(variable.shape))
            if values >= _LEAST_VALUES and fitting >= _LEAST_SPAN:
                self._variables[position] = variable
                most = min(most, fitting)
        self._span = math.ceil(count / math.ceil(count / most))  # Micro-batches per product.

    def without(self, sums: Sums) -> Sums:
        """`sums` with a gap for each gradient that waits."""
        gradients = [() if n in self._variables else g for n, g in enumerate(sums.gradients)]
        return sums._replace(gradients=gradients)

    def factors(self, gradients: list[Any]) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """One micro-batch's factors. Nothing then uses the products, so they are never made."""
        # A model may build another graph for another shape, and any matrix is I · itself.
        return [
            factors_of(gradients[n]) or (tf.eye(v.shape[0], dtype=v.dtype), gradients[n])
            for n, v in self._variables.items()
        ]

    def write(self, stacks: Any, index: Any, factors: Any) -> Any:
        return tf.nest.map_structure(lambda stack, part: stack.write(index, part), stacks, factors)

    def accumulate(self, turns: Callable[..., Any], count: Any, sums: Sums, kept: Any) -> Any:
        """Runs the accumulation loop in spans, with one product per gradient after each span.

        Args:
            turns: The loop. It takes a first and an end micro-batch, then `sums`, `kept` and the
                stacks of factors, and returns the last three.
        """
        if not self._variables:
            return turns(0, count, sums, kept, [])[:2]

        def span(first: tf.Tensor, before: Sums, kept: Any) -> Any:
            end = tf.minimum(first + self._span, count)
            # A loop that XLA compiles whole needs one size, and leaves zeros after a short span.
            size = self._span if self._jit and isinstance(count, int) else end - first
            stacks = [
                tuple(
                    tf.TensorArray(v.dtype, size, infer_shape=False, element_shape=[None, width])
                    for width in v.shape
                )
                for v in self._variables.values()
            ]
            gapped, kept, stacks = turns(first, end, self.without(before), kept, stacks)
            gradients = list(gapped.gradients)
            for position, (inputs, errors) in zip(self._variables, stacks, strict=True):
                product = tf.matmul(inputs.concat(), errors.concat(), transpose_a=True)
                gradients[position] = before.gradients[position] + product
            return end, gapped._replace(gradients=gradients), kept

        carried = 0, sums, kept
        return tf.while_loop(lambda n, *_: n < count, span, carried, parallel_iterations=1)[1:]
