"""One objective's part of an update, from a batch to new weights.

1. Each replica runs its micro-batches, and adds up their losses, loss weights and gradients
   (accumulate.py). Nothing is divided yet, so the sums do not depend on how the batch was cut.
2. One all-reduce adds the replicas' sums (reduce.py).
3. Every replica divides by the whole batch's weight, and applies the same update (apply.py).
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

import tensorflow as tf

from dist_train.data.batching import ReplicaBatch
from dist_train.step import summaries
from dist_train.update.accumulate import Accumulator, accumulator_for
from dist_train.update.apply import Applier, report_only
from dist_train.update.context import UpdateContext
from dist_train.update.reduce import GradientPacker
from dist_train.update.stats import UpdateStats
from dist_train.update.sums import Slices
from dist_train.update.whole_batch import WholeBatch

_Values = TypeVar("_Values")


@dataclasses.dataclass(frozen=True)
class ObjectiveStep:
    """Builds the graph of the three stages. In evaluation, `apply` only reports the loss."""

    context: UpdateContext
    accumulator: Accumulator | WholeBatch
    packer: GradientPacker
    apply: Callable[[list[tf.Tensor], list[Slices]], tf.Tensor]

    @classmethod
    def build(cls, context: UpdateContext) -> Self:
        packer, analysis = GradientPacker(context), context.analysis
        accumulator = (WholeBatch if analysis.outputs else accumulator_for)(context, packer)
        if analysis.training:
            return cls(context, accumulator, packer, Applier(context, packer))
        return cls(context, accumulator, packer, functools.partial(report_only, context, packer))

    def check(self, graph: tf.Graph) -> None:
        """Raises `UsageError` if the traced loop, `graph`, cannot make this update exactly."""
        for rewrite in self.context.rewrites:
            rewrite.check(graph)
        self.accumulator.check()

    def run(self, batch: ReplicaBatch) -> tf.Tensor:
        """Makes the update on all replicas, and returns its `UpdateStats` as a vector."""
        vector = self.reduced(batch, self.apply)
        self._write_summaries(vector)
        return vector

    def reduced(
        self, batch: ReplicaBatch, then: Callable[[list[tf.Tensor], list[Slices]], tf.Tensor]
    ) -> tf.Tensor:
        """Accumulates and reduces. Returns what `then` makes of the sums on the first replica."""

        def reduce_and_go_on(buffers: list[tf.Tensor], slices: list[Slices]) -> tf.Tensor:
            return then(*self.packer.reduce(buffers, slices))

        group = self.context.group
        with group.backend.tracing():  # `check` traces this on its own.
            first, *others = group.parts(self.accumulator.run(batch, reduce_and_go_on))
        return after(others, first)

    def _write_summaries(self, vector: tf.Tensor) -> None:
        context, analysis = self.context, self.context.analysis
        # Each stage of a `train_step` has replayed it from the start, and only the last to its end.
        is_due = context.group.is_chief and (context.is_last or not analysis.objective.draws_again)
        if is_due and any(map(summaries.is_summary, analysis.terms)):
            with tf.device(context.group.host):
                stats = UpdateStats.of(vector)
                means = tf.unstack(tf.math.divide_no_nan(stats.totals, stats.weights))
                is_real = (stats.counted > 0) & (stats.examples > 0)
                analysis.objective.summaries.write(
                    dict(zip(analysis.terms, means, strict=True)), is_real
                )


def after(dependencies: Sequence[tf.Tensor | tf.Operation], values: _Values) -> _Values:
    """Returns copies of `values`, on the same devices, that wait for `dependencies` to run."""

    def wait(tensor: tf.Tensor) -> tf.Tensor:
        with tf.device(tensor.device), tf.control_dependencies(dependencies):
            return tf.identity(tensor)

    return tf.nest.map_structure(wait, values, expand_composites=True)
