"""Weight gradients that wait as their two factors, so that one product serves many micro-batches.

A dense layer's gradient is inputsᵀ · errors. For a small micro-batch both factors are far smaller
than their product, and writing that out and adding it up costs more than the arithmetic. Since
Σ AᵢᵀBᵢ is the product of the stacked factors, they are stacked for as many micro-batches as fit in
the space of the gradient itself.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from dist_train.compat.tensor_types import Count, Variable
from dist_train.inspection.analysis import factors_of
from dist_train.update.context import UpdateContext
from dist_train.update.reduce import Sums
from dist_train.update.rewrite import Rewrite

_LEAST_VALUES = 2**16  # A smaller gradient stays in the cache, and costs little to add.
_LEAST_SPAN = 4


Factors = tuple[tf.Tensor, tf.Tensor]  # A as [rows, inputs], and B as [rows, outputs].
ArrayPairs = list[tuple[tf.TensorArray, tf.TensorArray]]


def _worth_deferring(context: UpdateContext) -> dict[int, int]:
    """Returns how many micro-batches' factors fit in each gradient, by its index in `dense`."""
    analysis, found = context.analysis, {}
    saves_memory = analysis.gathers_weights or context.options.recompute
    if not context.group.policy.is_host or analysis.syncs or saves_memory:
        return {}
    for position, rows_per_example in analysis.products.items():
        shape = analysis.dense[position][1].shape
        fitting = math.prod(shape) // math.ceil(
            rows_per_example * context.pipeline.rows * sum(shape)
        )
        if math.prod(shape) >= _LEAST_VALUES and fitting >= _LEAST_SPAN:
            found[position] = fitting
    return found


REWRITE = Rewrite(
    "deferring the weights' gradients", lambda context: bool(_worth_deferring(context))
)


class LoopState(NamedTuple):
    """What the accumulation loop carries: the sums, sparse gradients, and stacked factors."""

    sums: Sums
    slices: ArrayPairs
    factors: ArrayPairs


class DeferredMatmuls:
    """Chooses which of an objective's gradients wait, and multiplies them out."""

    def __init__(self, context: UpdateContext) -> None:
        analysis, count = context.analysis, context.pipeline.layout.micro_batches
        self._jit = context.jit and not analysis.sparse
        fitting = _worth_deferring(context) if context.uses(REWRITE) else {}
        self._variables: dict[int, Variable] = {n: analysis.dense[n][1] for n in fitting}
        most = min([count, *fitting.values()])
        self._span = math.ceil(count / math.ceil(count / most))  # Micro-batches per product.

    def without(self, sums: Sums) -> Sums:
        """Returns `sums` with an empty tuple in place of each deferred gradient."""
        gradients = [() if n in self._variables else g for n, g in enumerate(sums.gradients)]
        return sums._replace(gradients=gradients)

    def factors(self, gradients: list[tf.Tensor]) -> list[Factors]:
        """Returns one micro-batch's factors. The products go unused, so they are never computed."""
        # A model may build another graph for another shape, and any matrix is I · itself.
        return [
            factors_of(gradients[n]) or (tf.eye(v.shape[0], dtype=v.dtype), gradients[n])
            for n, v in self._variables.items()
        ]

    def write(self, stacks: ArrayPairs, index: Count, factors: list[Factors]) -> ArrayPairs:
        return tf.nest.map_structure(lambda stack, part: stack.write(index, part), stacks, factors)

    def accumulate(
        self, loop: Callable[[Count, Count, LoopState], LoopState], count: Count, start: LoopState
    ) -> LoopState:
        """Runs the accumulation loop in spans, with one product per gradient after each span.

        Args:
            loop: Adds the micro-batches from a first index up to an end.
        """
        if not self._variables:
            return loop(0, count, start)

        def span(first: tf.Tensor, before: LoopState) -> tuple[tf.Tensor, LoopState]:
            end = tf.minimum(first + self._span, count)
            # A loop that XLA compiles whole needs one size, and leaves zeros after a short span.
            size = self._span if self._jit and isinstance(count, int) else end - first

            def stack(dtype: str, width: int) -> tf.TensorArray:
                return tf.TensorArray(dtype, size, infer_shape=False, element_shape=[None, width])

            shapes = ((v.dtype, *v.shape) for v in self._variables.values())
            stacks = [(stack(dtype, m), stack(dtype, n)) for dtype, m, n in shapes]
            after = loop(first, end, LoopState(self.without(before.sums), before.slices, stacks))
            gradients = list(after.sums.gradients)
            for position, (inputs, errors) in zip(self._variables, after.factors, strict=True):
                product = tf.matmul(inputs.concat(), errors.concat(), transpose_a=True)
                gradients[position] = before.sums.gradients[position] + product
            return end, LoopState(after.sums._replace(gradients=gradients), after.slices, [])

        return tf.while_loop(lambda n, _: n < count, span, (0, start), parallel_iterations=1)[1]
