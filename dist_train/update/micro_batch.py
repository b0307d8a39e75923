"""One micro-batch's forward and backward pass, added to a replica's sums."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dist_train.data.elements import Form
from dist_train.model.probe import Probe
from dist_train.model.workshop import Workshop
from dist_train.update import onednn
from dist_train.update.factors import Factors
from dist_train.update.sums import Sums, sum_dtype

_SEED_RANGE = 2**31 - 2  # Keras folds its seeds into this range.


class Added(NamedTuple):
    """The new sums, and the parts of a micro-batch's gradient that are kept, not summed.

    Attributes:
        rows: The indices and values of each sparse gradient.
        factors: Those of each gradient that waits to be multiplied out.
    """

    sums: Sums
    rows: list[Any]
    factors: list[Any]


class Adder:
    """Builds the graph of one micro-batch, for one goal.

    Args:
        scale: Returns the factor on the loss.
        seed: The run's seed, and a number that tells this goal's draws from the others'.
    """

    def __init__(
        self,
        probe: Probe,
        form: Form,
        workshop: Workshop,
        factors: Factors,
        scale: Callable[[], Any],
        seed: tuple[int, int],
    ) -> None:
        self._probe = probe
        self._form = form
        self._workshop = workshop
        self._factors = factors
        self._scale = scale
        self._seed = seed

    def add(self, sums: Sums, leaves: Any, step: Any, piece: Any) -> Added:
        """Adds one micro-batch. `piece` numbers it among all those of the update."""
        probe = self._probe
        self._reseed(step, piece)
        before = [variable.read_value() for variable in probe.state]
        result = probe.goal.run(
            self._form.assemble(leaves), probe.training, probe.variables, self._scale()
        )
        rows = tf.cast(tf.shape(leaves[0])[0], tf.float32)

        # Moving statistics are treated like gradients: every micro-batch starts from the same
        # values, and the update applies the mean of their changes once.
        changes = []
        for variable, value in zip(probe.state, before, strict=True):
            dtype = sum_dtype(variable)
            change = tf.cast(variable.read_value(), dtype) - tf.cast(value, dtype)
            changes.append(
                change if self._workshop.is_summed(variable) else change * tf.cast(rows, dtype)
            )
            variable.assign(value)

        gradients = {
            (index, id(variable)): gradient
            for index, of_group in enumerate(result.gradients)
            for variable, gradient in zip(probe.variables, of_group, strict=True)
        }
        terms = result.terms.values()
        more = Sums(
            rows=rows,
            totals=tf.stack([tf.cast(term.total, tf.float32) for term in terms]),
            weights=tf.stack([tf.cast(term.weight, tf.float32) for term in terms]),
            changes=changes,
            gradients=[gradients[index, id(variable)] for index, variable in probe.dense],
        )
        added = tf.nest.map_structure(_plus, sums, self._factors.without(more))
        if probe.syncs:  # An empty micro-batch ran only to keep in step, and may hold NaNs.
            added = tf.nest.map_structure(
                lambda new, old: tf.where(rows > 0, new, old), added, sums
            )
        sparse = [(gradients[index, id(v)], sum_dtype(v)) for index, v in probe.sparse]
        kept = [(tf.cast(g.indices, tf.int64), tf.cast(g.values, dtype)) for g, dtype in sparse]
        return Added(added, kept, self._factors.of(more.gradients))

    def _reseed(self, step: tf.Tensor, piece: tf.Tensor) -> None:
        """Makes every random draw a function of the seed, the step and the micro-batch."""
        for state, identity in self._probe.seeds:
            mixed = np.random.SeedSequence([*self._seed, identity % 2**63]).generate_state(1)
            words = [(int(mixed[0]) + step * 2654435761) % _SEED_RANGE]
            # A generator counts its draws in the second word, so pieces are spaced apart.
            words.append(tf.cast(piece, tf.int64) * 2**16 % _SEED_RANGE)
            words += words[:1] * (state.shape[0] - 2)
            state.assign(tf.cast(tf.stack(words), state.dtype))
        if self._probe.draws_statefully:
            # tf.random's ops number themselves per graph, so replicas would draw alike.
            replica = tf.get_static_value(
                tf.distribute.get_replica_context().replica_id_in_sync_group
            )
            mixed = np.random.SeedSequence([*self._seed, int(replica or 0)]).generate_state(1)
            tf.compat.v1.get_default_graph().seed = int(mixed[0])


def _plus(total: tf.Tensor, part: Any) -> tf.Tensor:
    if isinstance(part, tf.IndexedSlices):
        return tf.tensor_scatter_nd_add(
            total, part.indices[:, None], tf.cast(part.values, total.dtype)
        )
    return tf.ensure_shape(total + tf.cast(onednn.unfused(part), total.dtype), total.shape)
