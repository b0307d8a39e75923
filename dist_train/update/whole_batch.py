"""A loss that needs the whole batch, by gradient caching (Gao et al., 2021).

A first pass collects the outputs of every micro-batch. Each replica gathers them all, computes
the loss once, and keeps its gradient with respect to the replica's own outputs. A second pass,
with the same random draws, backpropagates those gradients and accumulates as for any other loss.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from dist_train.compat.tensor_types import Count, Gradient, Nest
from dist_train.compat.variables import restoring
from dist_train.data.batching import ReplicaBatch
from dist_train.distribute.local_context import LocalReplicaContext
from dist_train.step import outputs as output_forms
from dist_train.step import whole_loss
from dist_train.step.whole_loss import WholeBatchLoss
from dist_train.update.accumulate import (
    MicroBatch,
    MicroBatchResult,
    Packed,
    Scorer,
    StepInputs,
    accumulator_for,
    add_or_stand_in,
    take_changes,
)
from dist_train.update.context import UpdateContext
from dist_train.update.reduce import GradientPacker
from dist_train.update.rewrite import LossFunction
from dist_train.update.slices import SliceArrays
from dist_train.update.sums import Slices, Sums

MOVING_ROWS = "moving_rows"  # The name scope of ops that copy rows, and combine none.
_Values = TypeVar("_Values")
_TOO_LARGE = (
    "A batch is larger than the first one, and this whole-batch loss gathers a fixed shape. Leave "
    "the data unbatched, and set batch_size."
)


class WholeBatch:
    """Takes an `Accumulator`'s place, for an objective whose loss needs the whole batch."""

    depends_on_rows = True

    def __init__(self, context: UpdateContext, packer: GradientPacker) -> None:
        self._context, self._analysis, self._group = context, context.analysis, context.group
        self._packer = packer
        self._count = context.pipeline.layout.micro_batches
        # The gather cannot run inside an XLA function, or a branch on the row count.
        compiled = context.options.jit_compile is True or context.row_counts is not None
        self._passes = None
        # In one pass, an assert in a replica waits for all of the previous replica's, and so for
        # that replica's collectives, which this one could then never join.
        has_collectives = self._analysis.syncs or context.in_lockstep
        if self._count > 1 or compiled or has_collectives or context.saves_memory:
            forward = _with(context, dense=[], sparse=[], lookups=[], products={})
            collector = _Collector(forward)
            collect = accumulator_for(forward, collector, collector)
            self._passes = collect, accumulator_for(context, packer)

    def check(self) -> None:
        for accumulator in self._passes or ():
            accumulator.check()

    def run(
        self, batch: ReplicaBatch, then: Callable[[list[tf.Tensor], list[Slices]], _Values]
    ) -> _Values:
        """Accumulates on each replica, and returns what `then` makes of the packed sums there."""
        if self._passes is None:
            return self._group.strategy.run(lambda part: then(*self._in_one_pass(part)), (batch,))
        collect, accumulate = self._passes

        def with_output_gradients(part: ReplicaBatch, stacks: list[tf.Tensor]) -> ReplicaBatch:
            gradients, whole_loss_parts = self._score(part, stacks)
            return part._replace(
                leaves=(*part.leaves, *gradients), whole_loss_parts=whole_loss_parts
            )

        stacks = collect.run(batch, lambda stacks, _: stacks)
        return accumulate.run(
            self._group.strategy.run(with_output_gradients, (batch, stacks)), then
        )

    def _in_one_pass(self, batch: ReplicaBatch) -> Packed:
        """Handles a single micro-batch, for which the tape stays open and the model runs once."""
        context = _with(self._context, products={})
        zeros, step = self._packer.zeros(), context.clock.step.read_value()

        def score(flat: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], WholeBatchLoss]:
            capacity = _capacity(context, batch.leaves)
            gradients, whole_loss_parts = self._score(
                batch, [_padded(x, capacity)[None] for x in flat]
            )
            return [gradient[0] for gradient in gradients], whole_loss_parts

        def add(leaves: list[tf.Tensor], is_real: tuple[tf.Tensor, ...] = ()) -> MicroBatchResult:
            shared = StepInputs(step, is_real=is_real)
            whole_pass = context.rewritten(MicroBatch(context).add)
            return whole_pass(zeros, leaves, shared, _replica(), score)

        if context.always_full:
            added = add([leaf[0] for leaf in batch.leaves])
        else:  # A replica with no examples still has to join the gather.
            leaves = batch.at_least_one_row().micro_batch(0, context.pipeline.format)
            added = add_or_stand_in(context, batch.rows[0], zeros, functools.partial(add, leaves))
        slices = SliceArrays(context)
        arrays = slices.write(slices.empty(1), 0, added.slices)
        return self._packer.pack(added.sums, batch.more), slices.joined(arrays)

    def _score(
        self, batch: ReplicaBatch, stacks: Sequence[tf.Tensor]
    ) -> tuple[list[Gradient], WholeBatchLoss]:
        """Computes the loss from every replica's outputs. Call it in a replica.

        `stacks` are this replica's outputs, as [micro-batch, row, ...]. The gradients with respect
        to them are returned in the same shapes.
        """
        context, analysis = self._context, self._analysis
        capacity = _capacity(context, batch.leaves)
        leaves = [_padded(batch.leaves[n], capacity, axis=1) for n in analysis.scored_leaves]
        places = self._places(batch, capacity)
        gathered = self._group.collectives.concat([*stacks, *leaves])
        joined = [tf.gather(_flat(stack), places) for stack in gathered]
        read = dict(zip(analysis.scored_leaves, joined[len(stacks) :], strict=True))
        # What the loss never reads is not gathered, and its stand-in is pruned from the graph.
        whole = [
            read[n] if n in read else _stand_in(leaf, tf.size(places))
            for n, leaf in enumerate(batch.leaves)
        ]
        loss: LossFunction = self._loss_of_whole_batch
        for rewrite in context.rewrites:
            loss = rewrite.wrap_loss(context, loss)
        with LocalReplicaContext.here():
            given = context.pipeline.format.assemble(whole), joined[: len(stacks)]
            gradients, whole_loss_parts = loss(*given)

        if self._group.replicas > 1 and not analysis.is_repeatable:
            gradients, whole_loss_parts = self._of_first_replica((gradients, whole_loss_parts))

        def local_rows(gradient: Gradient, stack: tf.Tensor) -> tf.Tensor:
            if not tf.is_tensor(gradient):
                gradient = tf.zeros([tf.size(places), *stack.shape[2:]], stack.dtype)
            shape = [self._group.replicas * self._count * capacity, *stack.shape[2:]]
            spread = tf.tensor_scatter_nd_update(
                tf.zeros(shape, gradient.dtype), places[:, None], gradient
            )
            spread = tf.reshape(spread, [-1, self._count, capacity, *stack.shape[2:]])
            return tf.gather(spread, _replica())[:, : _width(batch.leaves[0])]

        return [local_rows(*pair) for pair in zip(gradients, stacks, strict=True)], whole_loss_parts

    def _of_first_replica(self, values: _Values) -> _Values:
        """Gives every replica the first one's tensors, for a loss that each computes otherwise."""
        concat = self._group.collectives.concat
        return tf.nest.map_structure(lambda tensor: concat([tensor[None]])[0][0], values)

    def _loss_of_whole_batch(
        self, batch: Nest, flat: list[tf.Tensor]
    ) -> tuple[list[Gradient], WholeBatchLoss]:
        """Computes the same loss on every replica. Only the first updates the metrics."""
        context, analysis = self._context, self._analysis
        assert analysis.outputs
        after_the_last = self._count * self._group.replicas
        context.reseed(context.clock.step.read_value(), after_the_last, after_the_last)
        state = [variable.read_value() for variable in analysis.state]
        metrics = [variable.read_value() for variable in analysis.metric_variables]
        scale = context.optimizer.loss_scale() if analysis.training else 1.0
        gradients, whole_loss_parts = whole_loss.score(
            analysis.objective.score,
            batch,
            flat,
            analysis.outputs,
            analysis.training,
            analysis.variables,
            scale,
            not analysis.objective.joins_terms,
        )
        for variable, value in zip(analysis.metric_variables, metrics, strict=True):
            variable.assign(tf.where(_replica() == 0, variable.read_value(), value))
        changes = [
            change / tf.cast(tf.shape(flat[0])[0], change.dtype)
            if context.tracker.is_summed(variable)
            else change
            for variable, change in zip(analysis.state, take_changes(context, state), strict=True)
        ]
        return gradients, whole_loss_parts._replace(changes=changes)

    def _places(self, batch: ReplicaBatch, capacity: int | tf.Tensor) -> tf.Tensor:
        """Returns the positions of the update's examples among the gathered rows, in data order."""
        starts = np.arange(self._group.replicas * self._count, dtype=np.int32)
        within = np.arange(capacity) if isinstance(capacity, int) else tf.range(capacity)
        slots = starts.reshape(-1, self._count).T[..., None] * capacity + within
        rows = self._context.row_counts
        if self._context.always_full:
            return tf.constant(slots.ravel())
        if rows is not None:
            return tf.constant(slots[within < rows.T[..., None]])
        (rows,) = self._group.collectives.concat([tf.cast(batch.rows, tf.int64)[None]])
        is_real = tf.cast(within, tf.int64) < tf.transpose(rows)[..., None]
        return tf.boolean_mask(tf.cast(slots, tf.int64), tf.ensure_shape(is_real, slots.shape))


class _Collector(MicroBatch):
    """The first pass, as an accumulation whose sums are the outputs, [micro-batch, row, ...]."""

    @property
    def specs(self) -> Sums:
        pipeline, form = self._context.pipeline, self._analysis.outputs
        assert form
        lead = pipeline.layout.micro_batches, _fixed_capacity(self._context)
        stacks = [
            tf.TensorSpec([*lead, *spec.shape.as_list()[1:]], output_forms.wide(spec.dtype))
            for spec in form.specs
        ]
        return Sums((), (), (), [], stacks)

    def zeros(self, leaves: Sequence[tf.Tensor] = ()) -> Sums:
        capacity = _capacity(self._context, leaves)
        return tf.nest.map_structure(
            lambda spec: tf.zeros([spec.shape[0], capacity, *spec.shape[2:]], spec.dtype),
            self.specs,
        )

    def pack(self, sums: Sums, more: tf.Tensor) -> list[tf.Tensor]:
        return list(map(tf.convert_to_tensor, sums.gradients))

    def add(
        self,
        sums: Sums,
        leaves: Sequence[tf.Tensor],
        shared: StepInputs,
        number: Count,
        score: Scorer | None = None,
    ) -> MicroBatchResult:
        context, analysis = self._context, self._analysis
        # It is the second pass that changes the variables.
        with restoring(analysis.written), context.drawing(shared.step, number):
            batch = context.pipeline.format.assemble(leaves)
            outputs = analysis.objective.forward(batch, analysis.training)
        flat, _ = output_forms.flatten(outputs, tf.shape(leaves[0])[0])
        analysis.objective.penalties.take_added()
        index = tf.reshape(number // context.group.replicas, [1, 1])
        stacks = []
        with tf.name_scope(MOVING_ROWS):
            for stack, output in zip(sums.gradients, flat, strict=True):
                # With `real_rows`, a rewrite may trace the pass on more rows than the stack has.
                output = output[: _width(stack)] if shared.real_rows else output
                filled = _padded(output, _width(stack))[None]
                stacks.append(tf.tensor_scatter_nd_update(stack, index, filled))
        return MicroBatchResult(sums._replace(gradients=stacks), [], [])


def _with(context: UpdateContext, **changes: Any) -> UpdateContext:
    return dataclasses.replace(context, analysis=dataclasses.replace(context.analysis, **changes))


def _replica() -> tf.Tensor:
    return tf.convert_to_tensor(tf.distribute.get_replica_context().replica_id_in_sync_group)


def _fixed_capacity(context: UpdateContext) -> int | None:
    """Returns the rows that each micro-batch sends, or `None` if later batches may be larger."""
    pipeline = context.pipeline
    # A gather of any shape waits for the host, and needs the same batch on every worker.
    waits = context.analysis.syncs and not context.group.backend.compiles_steps
    can_vary = pipeline.source.shards == 1 and not waits
    return None if can_vary and pipeline.may_grow else pipeline.most_rows


def _capacity(context: UpdateContext, leaves: Sequence[tf.Tensor]) -> int | tf.Tensor:
    return _fixed_capacity(context) or _width(leaves[0])


def _width(stack: tf.Tensor) -> int | tf.Tensor:
    return stack.shape[1] or tf.shape(stack)[1]


def _padded(tensor: tf.Tensor, rows: int | tf.Tensor, axis: int = 0) -> tf.Tensor:
    """Pads a tensor to `rows` along `axis`. An output, whose axis is 0, is also widened."""
    tensor = tensor if axis else tf.cast(tensor, output_forms.wide(tensor.dtype))
    known = rows if isinstance(rows, int) else None
    if known and tensor.shape[axis] == known:
        return tensor
    missing = rows - tf.shape(tensor)[axis]
    is_sure = tensor.shape[axis] or not known
    checks = [] if is_sure else [tf.debugging.Assert(missing >= 0, [_TOO_LARGE])]
    with tf.control_dependencies(checks):
        gaps = [[0, missing if n == axis else 0] for n in range(tensor.shape.rank)]
        shape = [known if n == axis else size for n, size in enumerate(tensor.shape)]
        return tf.ensure_shape(tf.pad(tensor, gaps), shape)


def _flat(stack: tf.Tensor) -> tf.Tensor:
    return tf.reshape(stack, [-1, *stack.shape[2:]])


def _stand_in(leaf: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    sizes = [1 if size is None else size for size in leaf.shape[2:]]
    return tf.broadcast_to(tf.zeros([], leaf.dtype), [rows, *sizes])
