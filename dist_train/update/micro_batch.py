"""One micro-batch's forward and backward pass, added to a replica's sums."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dist_train.compat import internals
from dist_train.update.context import UpdateContext
from dist_train.update.cpu import onednn
from dist_train.update.cpu.deferred_matmuls import DeferredMatmuls
from dist_train.update.reduce import Sums, sum_dtype

_SEED_RANGE = 2**31 - 2  # Keras folds its seeds into this range.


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
        self._seed = context.config.seed, 2 * context.index + context.analysis.training

    def add(self, sums: Sums, leaves: Any, step: Any, number: Any) -> Added:
        """Adds one micro-batch. `number` tells it from all the others in the update."""
        context, analysis = self._context, self._analysis
        self._reseed(step, number)
        before = [variable.read_value() for variable in analysis.state]
        batch = context.pipeline.format.assemble(leaves)
        result = analysis.objective.run(
            batch, analysis.training, analysis.variables, context.loss_factor()
        )
        examples = tf.cast(tf.shape(leaves[0])[0], tf.float32)

        # Moving statistics are treated like gradients: every micro-batch starts from the same
        # values, and the update applies the mean of their changes once.
        changes = []
        for variable, value in zip(analysis.state, before, strict=True):
            dtype = sum_dtype(variable)
            change = tf.cast(variable.read_value(), dtype) - tf.cast(value, dtype)
            summed = context.tracker.is_summed(variable)
            changes.append(change if summed else change * tf.cast(examples, dtype))
            variable.assign(value)

        gradients = {
            (divisor, id(variable)): gradient
            for divisor, own in enumerate(result.gradients)
            for variable, gradient in zip(analysis.variables, own, strict=True)
        }
        terms = result.terms.values()
        more = Sums(
            examples=examples,
            totals=tf.stack([tf.cast(term.total, tf.float32) for term in terms]),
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

    def _reseed(self, step: tf.Tensor, number: tf.Tensor) -> None:
        """Makes every random draw a function of the seed, the step and the micro-batch."""
        for state, identity in self._analysis.seeds:
            mixed = np.random.SeedSequence([*self._seed, identity % 2**63]).generate_state(1)
            words = [(int(mixed[0]) + step * 2654435761) % _SEED_RANGE]
            # A generator counts its draws in the second word, so micro-batches are spaced apart.
            words.append(tf.cast(number, tf.int64) * 2**16 % _SEED_RANGE)
            words += words[:1] * (state.shape[0] - 2)
            state.assign(tf.cast(tf.stack(words), state.dtype))
        if self._analysis.draws_statefully:
            # tf.random's ops number themselves per graph, so replicas would draw alike.
            replica = tf.get_static_value(
                tf.distribute.get_replica_context().replica_id_in_sync_group
            )
            mixed = np.random.SeedSequence([*self._seed, int(replica or 0)]).generate_state(1)
            internals.seed_graph(int(mixed[0]))

    def _plus(self, total: tf.Tensor, part: Any) -> tf.Tensor:
        if isinstance(part, tf.IndexedSlices):
            values = tf.cast(part.values, total.dtype)
            return tf.tensor_scatter_nd_add(total, part.indices[:, None], values)
        if self._context.group.policy.is_host:
            part = onednn.unfused(part)
        return tf.ensure_shape(total + tf.cast(part, total.dtype), total.shape)
