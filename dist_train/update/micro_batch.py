"""One micro-batch's forward and backward pass, added to a replica's sums."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from dist_train.data.batching import ReplicaBatch
from dist_train.update.context import UpdateContext
from dist_train.update.cpu import onednn
from dist_train.update.cpu.deferred_matmuls import DeferredMatmuls
from dist_train.update.reduce import Sums, change_dtype, sum_dtype


class Shared(NamedTuple):
    """What a micro-batch is given besides its data."""

    step: tf.Tensor
    shares: Any = ()  # Of a whole-batch loss.
    is_real: tuple[tf.Tensor, ...] = ()  # Holds a flag, if it may be a stand-in.


class Added(NamedTuple):
    """The new sums, and the outputs of a micro-batch that are not summed.

    Attributes:
        kept: Tensors to join along their first axis: each sparse gradient's indices and values.
        factors: The two factors of each deferred matrix product.
    """

    sums: Sums
    kept: list[Any]
    factors: list[Any]


class MicroBatch:
    """Builds the graph of one micro-batch, for one objective."""

    def __init__(self, context: UpdateContext, deferred: DeferredMatmuls) -> None:
        self._context = context
        self._analysis = context.analysis
        self._deferred = deferred

    def add(
        self,
        sums: Sums,
        leaves: Any,
        shared: Shared,
        number: Any,
        score: Callable[..., Any] | None = None,
    ) -> Added:
        """Adds one micro-batch. `number` tells it from all the others in the update.

        Args:
            score: Takes the outputs to a whole-batch loss, whose slopes are not known yet.
        """
        context, analysis = self._context, self._analysis
        context.reseed(shared.step, number)
        before = [variable.read_value() for variable in analysis.state]
        rows, whole = tf.shape(leaves[0])[0], []

        def pull(flat: list[tf.Tensor], _: Any) -> Any:
            slopes, shares = score(flat) if score else (leaves[-len(flat) :], shared.shares)
            whole.extend(shares.changes)
            return [slope[:rows] for slope in slopes], shares

        with context.guarding_indices() as poison, context.normalizing(number, *shared.is_real):
            result = analysis.objective.run(
                context.pipeline.format.assemble(leaves),
                analysis.training,
                analysis.variables,
                context.loss_factor(),
                analysis.divisor_names,
                pull if analysis.outputs else None,
            )
        examples = tf.cast(rows, tf.float32)

        # Moving statistics are treated like gradients: every micro-batch starts from the same
        # values, and the update applies the mean of their changes once.
        changes = take_changes(context, before)
        for n, variable in enumerate(analysis.state):
            count = tf.cast(examples, changes[n].dtype)
            changes[n] = changes[n] if context.tracker.is_summed(variable) else changes[n] * count
            changes[n] = changes[n] + whole[n] * count if whole else changes[n]

        gradients = {
            (divisor, id(variable)): gradient
            for divisor, own in enumerate(result.gradients)
            for variable, gradient in zip(analysis.variables, own, strict=True)
        }
        terms = [result.terms[name] for name in analysis.terms]
        more = Sums(
            examples=examples,
            totals=sum(poison, tf.stack([tf.cast(term.total, tf.float32) for term in terms])),
            weights=tf.stack([tf.cast(term.weight, tf.float32) for term in terms]),
            changes=changes,
            gradients=[gradients[divisor, id(variable)] for divisor, variable in analysis.dense],
        )
        added = tf.nest.map_structure(self._plus, sums, self._deferred.without(more))
        if analysis.syncs:  # An empty micro-batch ran only to keep in step, and may hold NaNs.
            added = tf.nest.map_structure(
                lambda new, old: tf.where(examples > 0, new, old), added, sums
            )
        sparse = [(gradients[divisor, id(v)], sum_dtype(v)) for divisor, v in analysis.sparse]
        kept = [(tf.cast(g.indices, tf.int64), tf.cast(g.values, dtype)) for g, dtype in sparse]
        return Added(added, kept, self._deferred.factors(more.gradients))

    def _plus(self, total: tf.Tensor, part: Any) -> tf.Tensor:
        if isinstance(part, tf.IndexedSlices):
            values = tf.cast(part.values, total.dtype)
            return tf.tensor_scatter_nd_add(total, part.indices[:, None], values)
        if self._context.group.policy.is_host:
            part = onednn.unfused(part)
        return tf.ensure_shape(total + tf.cast(part, total.dtype), total.shape)


def add_or_stand_in(
    context: UpdateContext,
    batch: ReplicaBatch,
    turn: tf.Tensor | int,
    sums: Sums,
    add: Callable[[list[tf.Tensor], tuple[tf.Tensor]], Added],
) -> Added:
    """Runs a micro-batch in which the replicas meet, so that an empty share cannot be left out.

    Such a share runs one stand-in row, since some kernels fail on none, and adds nothing.

    Args:
        add: Takes the leaves, and `Shared.is_real`.
    """
    is_real, metrics = batch.rows[turn] > 0, context.analysis.metric_variables
    filled = batch._replace(rows=tf.maximum(batch.rows, 1))
    before = [variable.read_value() for variable in metrics]
    added = add(filled.micro_batch(turn, context.pipeline.format), (is_real,))
    for variable, value in zip(metrics, before, strict=True):
        variable.assign(tf.where(is_real, variable.read_value(), value))

    def nothing() -> Added:
        return Added(sums, *tf.nest.map_structure(tf.zeros_like, (added.kept, added.factors)))

    return tf.cond(is_real, lambda: added, nothing)


def take_changes(context: UpdateContext, before: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Puts the variables of `GraphAnalysis.state` back, and returns how far they had moved."""
    changes = []
    for variable, value in zip(context.analysis.state, before, strict=True):
        dtype, after = change_dtype(variable, context.group), variable.read_value()
        exact = tf.int64 if variable.dtype.is_integer else dtype
        changes.append(tf.cast(tf.cast(after, exact) - tf.cast(value, exact), dtype))
        variable.assign(value)
    return changes
