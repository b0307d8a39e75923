"""What the parts of one objective's update are built from."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from dist_train.compat import internals
from dist_train.compat.tensor_types import Count, Variable
from dist_train.data.pipeline import InputPipeline
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.model.variable_tracker import VariableTracker
from dist_train.update.clock import Clock
from dist_train.update.optimizer import Optimizer
from dist_train.update.options import UpdateOptions
from dist_train.update.rewrite import Pass, Rewrite
from dist_train.update.rollback import StateRollback
from dist_train.update.sums import GradientSum, Sums, sum_dtype

_SEED_RANGE = 2**31 - 2  # Keras folds its seeds into this range.


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateContext:
    """One objective, on one cut of the data.

    Attributes:
        analysis: What the objective does to a micro-batch.
        stream: Tells this objective's random draws from those of the others.
        draw_keys: Where each of `analysis.seeds` starts in that stream.
        is_last: Whether the update is complete once this objective has been applied.
        jit: Whether XLA compiles the forward and backward pass.
        has_fixed_shapes: Whether a compiler needs shapes that do not depend on the data's values.
            It stays true in an audit, which runs the same ops without compiling them.
        may_compile: Whether XLA may compile the optimizer's update.
        uses_grappler: Whether Grappler optimizes the graph before its first run.
        always_full: Whether every micro-batch is known to have `pipeline.rows` examples.
        row_counts: For a device with static shapes, the examples in each [replica, micro-batch].
        selects: Whether to compute an update that may be discarded, instead of branching.
        rewrites: Those that apply to this update, from the innermost to the outermost.
    """

    options: UpdateOptions
    group: WorkerGroup
    tracker: VariableTracker
    pipeline: InputPipeline
    clock: Clock
    rollback: StateRollback
    analysis: GraphAnalysis
    optimizer: Optimizer
    stream: int
    draw_keys: tf.Variable | None
    is_last: bool
    jit: bool
    has_fixed_shapes: bool
    may_compile: bool
    uses_grappler: bool
    always_full: bool
    row_counts: np.ndarray | None
    selects: bool
    rewrites: Sequence[Rewrite] = ()

    @property
    def in_lockstep(self) -> bool:
        """Returns whether a pass holds collectives, so that no replica may skip a micro-batch."""
        return self.analysis.has_collectives

    @property
    def has_one_micro_batch(self) -> bool:
        return self.pipeline.layout.micro_batches == 1

    @property
    def saves_memory(self) -> bool:
        """Returns whether the user has asked for a rewrite that trades time for memory."""
        return any(rewrite.is_asked_for for rewrite in self.rewrites)

    @functools.cached_property
    def gradient_sums(self) -> list[GradientSum]:
        """Returns how each gradient of `analysis.dense` is added up."""
        sums = [GradientSum(v, self.has_one_micro_batch) for _, v in self.analysis.dense]
        for rewrite in self.rewrites:
            sums = [rewrite.gradient_sum(self, n, so_far) for n, so_far in enumerate(sums)]
        return sums

    def carried(self, sums: Sums) -> Sums:
        """Returns `sums` with an empty tuple for each total that the loop does not carry."""
        left_out = {n for n, how in enumerate(self.gradient_sums) if not how.is_carried}
        gradients = [() if n in left_out else total for n, total in enumerate(sums.gradients)]
        return sums._replace(gradients=gradients)

    def uses(self, kind: type[Rewrite]) -> bool:
        return any(isinstance(rewrite, kind) for rewrite in self.rewrites)

    def rewritten(self, add: Pass) -> Pass:
        """Wraps the function that runs a micro-batch in every rewrite that applies."""
        for rewrite in self.rewrites:
            add = rewrite.wrap_pass(self, add)
        return add

    def sent_dtype(self, variable: Variable) -> tf.DType:
        """Returns the type in which a variable's gradient travels between the replicas."""
        is_narrowed = sum_dtype(variable) == tf.float32 and self.group.replicas > 1
        return tf.as_dtype(self.options.reduce_dtype) if is_narrowed else sum_dtype(variable)

    def change_dtype(self, variable: Variable) -> tf.DType:
        """Returns the type in which a variable's changes are summed. A counter gets the widest."""
        return self.group.backend.widest_float if variable.dtype.is_integer else sum_dtype(variable)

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
