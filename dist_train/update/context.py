"""What the parts of one objective's update are built from."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np
import tensorflow as tf

from dist_train.compat import internals, keras_passes
from dist_train.compat.tensor_types import Count
from dist_train.data.pipeline import InputPipeline
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.memory.recompute import recomputing
from dist_train.memory.weight_shards import WeightShards
from dist_train.model.variable_tracker import VariableTracker
from dist_train.update import host_copies
from dist_train.update.batch_norm import StatisticsPool
from dist_train.update.clock import Clock
from dist_train.update.indices import IndexGuard
from dist_train.update.optimizer import Optimizer
from dist_train.update.options import UpdateOptions
from dist_train.update.rollback import StateRollback

_Function = TypeVar("_Function", bound=Callable[..., object])
_SEED_RANGE = 2**31 - 2  # Keras folds its seeds into this range.


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateContext:
    """One objective, on one cut of the data.

    Attributes:
        analysis: What the objective does to a micro-batch.
        stream: Tells this objective's random draws from those of the others.
        draw_keys: Where each of `analysis.seeds` starts in that stream.
        is_last: Whether the update is whole once this objective has been applied.
        jit: Whether XLA compiles the forward and backward pass.
        may_compile: Whether XLA may compile the optimizer's update.
        rewrites: Whether Grappler optimizes the graph before its first run.
        always_full: Whether every micro-batch is known to have `pipeline.rows` examples.
        row_counts: For a device with static shapes, the examples in each [replica, micro-batch].
        selects: Whether to compute an update that may be discarded, instead of branching.
    """

    options: UpdateOptions
    group: WorkerGroup
    tracker: VariableTracker
    pipeline: InputPipeline
    clock: Clock
    rollback: StateRollback
    guard: IndexGuard
    pool: StatisticsPool
    shards: WeightShards
    analysis: GraphAnalysis
    optimizer: Optimizer
    stream: int
    draw_keys: tf.Variable | None
    is_last: bool
    jit: bool
    may_compile: bool
    rewrites: bool
    always_full: bool
    row_counts: np.ndarray | None
    selects: bool

    @property
    def in_lockstep(self) -> bool:
        """Returns whether a pass holds collectives, so that no replica may skip a micro-batch."""
        return bool(self.analysis.pooled) or self.analysis.gathers_weights

    def rewritten(self, add: _Function) -> _Function:
        """Wraps a micro-batch's pass for `recompute`, `shard_weights` and GPUs, as they apply."""
        chosen = self.analysis.training and self.options.recompute
        is_compiled_by_xla = self.jit or self.group.policy.static_shapes
        recomputed = recomputing(add, chosen, self.analysis.objective.parts[0], is_compiled_by_xla)
        return self.staying_on_device(cast(_Function, self.shards.gathering(recomputed)))

    def staying_on_device(self, body: _Function) -> _Function:
        if self.jit or self.tracker.runs_eagerly or not self.group.policy.runs_ahead:
            return body
        return cast(_Function, host_copies.avoiding(body))

    def loss_factor(self) -> tf.Tensor | float:
        """Returns the factor on the loss while accumulating: the loss scale, and a prescale.

        Sums grow with the batch. Dividing by a power of two near its size is exact, and keeps
        16-bit gradients in the range that a mean would have.
        """
        if not self.analysis.training:
            return 1.0
        prescale = 2.0 ** -(self.pipeline.examples_per_update - 1).bit_length()
        return self.optimizer.loss_scale() * prescale

    def guarding_indices(self) -> contextlib.AbstractContextManager[list[tf.Tensor]]:
        is_checked = (self.group.policy.is_host and not self.jit) or self.tracker.runs_eagerly
        return contextlib.nullcontext([]) if is_checked else self.guard.watching()

    def normalizing(
        self, number: tf.Tensor, is_real: tf.Tensor | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Decides where batch norm finds its statistics, for the micro-batch of this number."""
        if not self.analysis.pooled:
            return keras_passes.local_statistics()
        return self.pool.joined_by(number % self.group.replicas, is_real)

    def reseed(self, step: tf.Tensor, number: Count) -> None:
        """Makes this replica's draws a function of the seed, the step and the micro-batch."""
        keys = [] if self.draw_keys is None else self.draw_keys.read_value()
        for n, (state, _) in enumerate(self.analysis.seeds):
            words = [(keys[n] + step * 2654435761) % _SEED_RANGE]
            # A generator counts its draws in the second word, so micro-batches are spaced apart.
            words.append(tf.cast(number, tf.int64) * 2**16 % _SEED_RANGE)
            words += words[:1] * (state.shape[0] - 2)
            state.assign(tf.cast(tf.stack(words), state.dtype))
        if self.analysis.draws_statefully:
            # tf.random's ops number themselves per graph, so replicas would draw alike.
            replica = tf.get_static_value(
                tf.distribute.get_replica_context().replica_id_in_sync_group
            )
            mixer = np.random.SeedSequence([self.tracker.seed, self.stream, int(replica or 0)])
            internals.seed_graph(int(mixer.generate_state(1)[0]))
