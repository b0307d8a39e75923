"""What the parts of one objective's update are built from."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, cast

import numpy as np
import tensorflow as tf

from dist_train.compat import internals, keras_passes
from dist_train.compat.tensor_types import Count
from dist_train.data.pipeline import InputPipeline
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.memory.weight_shards import WeightShards
from dist_train.model.variable_tracker import VariableTracker
from dist_train.update.batch_norm import StatisticsPool
from dist_train.update.clock import Clock
from dist_train.update.indices import IndexGuard
from dist_train.update.optimizer import Optimizer
from dist_train.update.options import UpdateOptions
from dist_train.update.rewrite import Pass, Rewrite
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
        pass_rewrites: Those that apply to this update, from the innermost to the outermost.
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
    pass_rewrites: Sequence[Rewrite] = ()

    @property
    def in_lockstep(self) -> bool:
        """Returns whether a pass holds collectives, so that no replica may skip a micro-batch."""
        return bool(self.analysis.pooled) or self.analysis.gathers_weights

    def uses(self, rewrite: Rewrite) -> bool:
        return rewrite in self.pass_rewrites

    def rewritten(self, body: _Function, only: Rewrite | None = None) -> _Function:
        """Wraps the function that runs a micro-batch in every rewrite that applies, or in one."""
        wrapped: Pass = body
        for rewrite in self.pass_rewrites:
            if rewrite.wrap and only in (None, rewrite):
                wrapped = rewrite.wrap(self, wrapped)
        return cast(_Function, wrapped)

    def loss_factor(self) -> tf.Tensor | float:
        """Returns the factor on the loss while accumulating: the loss scale, and a prescale.

        Sums grow with the batch. Dividing by a power of two near its size is exact, and keeps
        16-bit gradients in the range that a mean would have.
        """
        if not self.analysis.training:
            return 1.0
        prescale = 2.0 ** -(self.pipeline.examples_per_update - 1).bit_length()
        return self.optimizer.loss_scale() * (
            1.0 if self.analysis.objective.joins_terms else prescale
        )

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

    @contextlib.contextmanager
    def drawing(self, step: tf.Tensor, number: Count) -> Iterator[None]:
        """Gives the micro-batch of this number its own draws, and its batch's shared ones."""
        pieces = self.pipeline.layout.micro_batches * self.group.replicas
        batches = self.optimizer.batches_per_update
        first = number - number % max(1, pieces // batches) if batches > 1 else 0
        self.reseed(step, first, number)
        with self.analysis.objective.draws.of_micro_batch(lambda: _stream_of(number - first)):
            yield

    def reseed(self, step: tf.Tensor, number: Count, private_number: Count) -> None:
        """Sets the generators to a function of the run's seed, the step and a micro-batch's number.

        Args:
            private_number: The number for `GraphAnalysis.private_seeds`.
        """
        keys = [] if self.draw_keys is None else self.draw_keys.read_value()
        for n, (state, _) in enumerate(self.analysis.seeds):
            is_private = id(state) in self.analysis.private_seeds
            words = [(keys[n] + step * 2654435761) % _SEED_RANGE]
            words.append(_stream_of(private_number if is_private else number))
            words += words[:1] * (state.shape[0] - 2)
            state.assign(tf.cast(tf.stack(words), state.dtype))
        if self.analysis.draws_statefully:
            # tf.random's ops number themselves per graph, so replicas would draw alike.
            replica = tf.get_static_value(
                tf.distribute.get_replica_context().replica_id_in_sync_group
            )
            mixer = np.random.SeedSequence([self.tracker.seed, self.stream, int(replica or 0)])
            internals.seed_graph(int(mixer.generate_state(1)[0]))


def _stream_of(number: Count) -> tf.Tensor:
    """Spaces micro-batches apart, since a generator counts its draws in its seed's second word."""
    return tf.cast(number, tf.int64) * 2**16 % _SEED_RANGE
