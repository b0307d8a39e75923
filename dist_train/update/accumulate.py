"""Accumulate: each replica runs its micro-batches in a graph loop, and adds up the results.

`MicroBatch.add` is one forward and backward pass, and `Accumulator.sum_and_pack` is the loop around
it. Each kind of device has a subclass of `Accumulator` in backends/, which feeds that loop.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import tensorflow as tf

from dist_train.compat.tensor_types import Count
from dist_train.data.batching import ReplicaBatch
from dist_train.step.forward_graph import ForwardGraph
from dist_train.step.gradients import PassResult
from dist_train.step.outputs import OutputForm
from dist_train.step.terms import Term
from dist_train.step.whole_loss import OutputGradients, WholeBatchLoss
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import GraphEdit, StepFunction
from dist_train.update.slices import SliceArrays
from dist_train.update.sums import Slices, Sums, plus, sum_dtype

Packed = tuple[list[tf.Tensor], list[Slices]]  # The buffers of sums, and each sparse gradient.
Scorer = Callable[[list[tf.Tensor]], tuple[Sequence[tf.Tensor], WholeBatchLoss]]
_Result = TypeVar("_Result")


class StepInputs(NamedTuple):
    """What a micro-batch needs besides its data.

    Attributes:
        step: The number of the update, which seeds its random draws.
        whole_loss_parts: A `WholeBatchLoss`, if the loss has been computed on the whole batch.
        is_real: Empty, or one flag that is false for the stand-in of an empty micro-batch.
        real_rows: Empty, or the number of rows that count, if the others only fill a fixed shape.
    """

    step: tf.Tensor
    whole_loss_parts: WholeBatchLoss | tuple[()] = ()
    is_real: tuple[tf.Tensor, ...] = ()
    real_rows: tuple[tf.Tensor, ...] = ()


class MicroBatchResult(NamedTuple):
    """The new sums, and the outputs of a micro-batch that are stacked instead of summed.

    Attributes:
        slices: Each sparse gradient.
        parts: `GradientSum.parts` for each gradient whose total the loop does not carry.
    """

    sums: Sums
    slices: list[Slices]
    parts: list[tuple[tf.Tensor, ...]]


class LoopState(NamedTuple):
    """What the accumulation loop carries: a `MicroBatchResult`, with arrays for what is stacked."""

    sums: Sums
    slices: list[tuple[tf.TensorArray, ...]]
    parts: list[tuple[tf.TensorArray, ...]]


AddMicroBatch = Callable[[Sums, Count], MicroBatchResult]  # Takes the micro-batch's index.
AccumulationLoop = Callable[[Count, Count, LoopState], LoopState]  # From an index up to another.


class Packer(Protocol):
    """Gives `Sums` their shapes, and lays them out in buffers."""

    @property
    def specs(self) -> Sums: ...

    def zeros(self, leaves: Sequence[tf.Tensor] = ()) -> Sums: ...

    def pack(self, sums: Sums, more: tf.Tensor) -> list[tf.Tensor]: ...


class MicroBatch:
    """Builds the graph of one micro-batch, for one objective."""

    def __init__(self, context: UpdateContext) -> None:
        self._context, self._analysis = context, context.analysis

    def add(
        self,
        sums: Sums,
        leaves: Sequence[tf.Tensor],
        inputs: StepInputs,
        number: Count,
        score: Scorer | None = None,
    ) -> MicroBatchResult:
        """Runs the forward and backward pass, and adds the results to `sums`.

        Args:
            leaves: The micro-batch's flat tensors, each of shape [rows, ...].
            number: Tells this micro-batch from all others in the update, on any replica.
            score: Computes a whole-batch loss from the outputs. Without it, such a loss has been
                computed already, and its gradients by the outputs are the last of `leaves`.
        """
        context, analysis = self._context, self._analysis
        before = [variable.read_value() for variable in analysis.state]
        rows, changes_by_loss = tf.shape(leaves[0])[0], list[tf.Tensor]()

        def output_gradients(
            outputs: list[tf.Tensor], _: OutputForm
        ) -> tuple[list[tf.Tensor], WholeBatchLoss]:
            known = leaves[-len(outputs) :], inputs.whole_loss_parts
            gradients, loss = score(outputs) if score else known
            assert isinstance(loss, WholeBatchLoss)
            changes_by_loss.extend(loss.changes)
            return [gradient[:rows] for gradient in gradients], loss

        step = self._step(output_gradients if analysis.outputs else None)
        with context.drawing(inputs.step, number):
            result = step(leaves, lambda _, term: term)
        examples = tf.cast(rows, tf.float32)

        # Moving statistics are treated like gradients: every micro-batch starts from the same
        # values, and the update applies the mean of their changes once.
        changes = take_changes(context, before)
        for n, variable in enumerate(analysis.state):
            count = tf.cast(examples, changes[n].dtype)
            if not context.tracker.is_summed(variable):
                changes[n] *= count
            if changes_by_loss:
                changes[n] += changes_by_loss[n] * count

        terms = [result.terms[name] for name in analysis.terms]
        totals = tf.stack([tf.cast(term.total, tf.float32) for term in terms])
        weights = tf.stack([tf.cast(term.weight, tf.float32) for term in terms])
        added = tf.nest.map_structure(
            lambda total, part: plus(total, part, context.has_one_micro_batch),
            sums._replace(gradients=[]),
            Sums(examples, totals, weights, changes, []),
        )
        gradients, slices, parts = self._add_gradients(sums.gradients, result, *inputs.is_real)
        return MicroBatchResult(added._replace(gradients=gradients), slices, parts)

    def _step(self, output_gradients: OutputGradients | None) -> StepFunction:
        """Returns the user's forward and backward pass, inside the rewrites that wrap it."""
        context, analysis = self._context, self._analysis
        edits = [rewrite for rewrite in context.rewrites if isinstance(rewrite, GraphEdit)]

        def run(leaves: Sequence[tf.Tensor], adjust: Callable[[str, Term], Term]) -> PassResult:
            if edits:  # They may belong to an outer graph, and would then be captured unseen.
                leaves = list(map(tf.identity, leaves))
            forward = ForwardGraph(leaves) if edits else None
            result = analysis.objective.run(
                context.pipeline.format.assemble(leaves),
                analysis.training,
                analysis.variables,
                context.loss_factor(),
                analysis.divisor_names,
                output_gradients,
                adjust,
                functools.partial(edit, forward) if forward else None,
            )
            if forward:
                forward.finish()
            return result

        def edit(forward: ForwardGraph, results: list[tf.Tensor]) -> None:
            forward.results = results
            for rewrite in edits:
                rewrite.try_edit(context, forward)

        step: StepFunction = run
        for rewrite in context.rewrites:
            step = rewrite.wrap_step(context, step)
        return step

    def _add_gradients(
        self, totals: list[tf.Tensor], result: PassResult, is_real: tf.Tensor | None = None
    ) -> tuple[list[tf.Tensor], list[Slices], list[tuple[tf.Tensor, ...]]]:
        """Returns the dense gradients' new totals, the sparse gradients, and the parts to stack."""
        analysis = self._analysis
        found = {
            (divisor, id(variable)): gradient
            for divisor, of_divisor in enumerate(result.gradients)
            for variable, gradient in zip(analysis.variables, of_divisor, strict=True)
        }
        dense = [found[divisor, id(variable)] for divisor, variable in analysis.dense]
        totals, parts = list(totals), []
        for n, (how, gradient) in enumerate(zip(self._context.gradient_sums, dense, strict=True)):
            if how.is_carried:
                totals[n] = how.add(totals[n], gradient, is_real)
            else:
                parts.append(how.parts(gradient))
        sparse = [(found[divisor, id(v)], sum_dtype(v)) for divisor, v in analysis.sparse]
        slices = [(tf.cast(g.indices, tf.int64), tf.cast(g.values, dtype)) for g, dtype in sparse]
        return totals, slices, parts


class Accumulator(abc.ABC):
    """Builds the graph that turns each replica's part of a batch into packed sums."""

    def __init__(self, context: UpdateContext, packer: Packer, micro_batch: MicroBatch) -> None:
        self._context, self._analysis, self._group = context, context.analysis, context.group
        self._count = context.pipeline.layout.micro_batches
        self._packer, self._slices = packer, SliceArrays(context)
        self._add = context.rewritten(micro_batch.add)

    @property
    def depends_on_rows(self) -> bool:
        """Returns whether the graph that has been traced fits only `UpdateContext.row_counts`."""
        return False

    def check(self) -> None:  # noqa: B027
        """Raises `UsageError` if the graph that has been traced cannot take all of the data."""

    def run(
        self, batch: ReplicaBatch, then: Callable[[list[tf.Tensor], list[Slices]], _Result]
    ) -> _Result:
        """Accumulates on each replica, and returns what `then` makes of the packed sums there."""

        def on_replica(part: ReplicaBatch) -> _Result:
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            inputs = StepInputs(self._context.clock.step.read_value(), part.whole_loss_parts)
            return then(*self._accumulate(part, inputs, replica))

        return self._group.strategy.run(on_replica, (batch,))

    @abc.abstractmethod
    def _accumulate(self, batch: ReplicaBatch, inputs: StepInputs, replica: tf.Tensor) -> Packed:
        """Cuts the micro-batches out of one replica's `batch`, and adds them up."""

    def sum_and_pack(
        self, add: AddMicroBatch, count: Count, leaves: Sequence[tf.Tensor], more: tf.Tensor
    ) -> Packed:
        """Calls `add` for micro-batches 0 to `count` - 1, in one `tf.while_loop`."""
        context = self._context
        # Collectives run in order, so no reduce can start before a pass's own have ended.
        overlaps = self._group.backend.overlaps and not (context.jit or context.in_lockstep)

        def over(first: Count, end: Count, state: LoopState) -> LoopState:
            def body(index: tf.Tensor, state: LoopState) -> tuple[tf.Tensor, LoopState]:
                result, place = add(state.sums, index), index - first
                slices = self._slices.write(state.slices, index, result.slices)
                parts = tf.nest.map_structure(
                    lambda array, part: array.write(place, part), state.parts, result.parts
                )
                return index + 1, LoopState(result.sums, slices, parts)

            def until(last: Count) -> LoopState:
                start = first, state
                return tf.while_loop(lambda n, _: n < last, body, start, parallel_iterations=1)[1]

            if isinstance(end, int) and end == 1 and not context.uses_grappler:
                return body(tf.constant(0), state)[1]  # A loop takes longer to trace and to load.
            if not overlaps or not isinstance(end, int):
                return until(end)
            # A loop hands over all of its sums at once. With the last micro-batch outside it,
            # each buffer's reduce can start while the earlier layers are still being computed.
            return body(tf.constant(end - 1), until(end - 1) if end > 1 else state)[1]

        loop: AccumulationLoop = over
        for rewrite in context.rewrites:
            loop = rewrite.wrap_loop(context, loop)
        end = loop(0, count, LoopState(self._packer.zeros(leaves), self._slices.empty(count), []))
        return self._packer.pack(end.sums, more), self._slices.joined(end.slices)

    def _number(self, index: Count, replica: tf.Tensor) -> tf.Tensor:
        """Numbers a micro-batch among those of all replicas in the update."""
        return index * self._group.replicas + replica


def accumulator_for(
    context: UpdateContext, packer: Packer, micro_batch: MicroBatch | None = None
) -> Accumulator:
    """Returns the accumulator that suits the context's devices."""
    kind = context.group.backend.accumulator_class(context)
    return kind(context, packer, micro_batch or MicroBatch(context))


def add_or_stand_in(
    context: UpdateContext,
    rows: tf.Tensor,
    sums: Sums,
    add: Callable[[tuple[tf.Tensor]], MicroBatchResult],
) -> MicroBatchResult:
    """Runs a micro-batch that holds a collective, which a replica must join even with no `rows`.

    Such a replica runs one stand-in row, since some kernels fail on none, and adds nothing.

    Args:
        add: Takes `StepInputs.is_real`, and runs at least one row.
    """
    is_real, metrics = rows > 0, context.analysis.metric_variables
    before = [variable.read_value() for variable in metrics]
    result = add((is_real,))
    for variable, value in zip(metrics, before, strict=True):
        variable.assign(tf.where(is_real, variable.read_value(), value))

    def nothing() -> MicroBatchResult:
        gradients = list(sums.gradients)
        for n, how in enumerate(context.gradient_sums):
            if how.is_reduced:  # It has received the other replicas' gradients.
                gradients[n] = result.sums.gradients[n]
        stacked = tf.nest.map_structure(tf.zeros_like, result[1:])
        return MicroBatchResult(sums._replace(gradients=gradients), *stacked)

    return tf.cond(is_real, lambda: result, nothing)


def take_changes(context: UpdateContext, before: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Restores the variables of `GraphAnalysis.state`, and returns how far each had moved."""
    changes = []
    for variable, value in zip(context.analysis.state, before, strict=True):
        dtype, after = context.change_dtype(variable), variable.read_value()
        exact = tf.int64 if variable.dtype.is_integer else dtype
        changes.append(tf.cast(tf.cast(after, exact) - tf.cast(value, exact), dtype))
        variable.assign(value)
    return changes
