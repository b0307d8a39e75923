"""A loss that needs the whole batch, by gradient caching (Gao et al., 2021).

A first pass collects the outputs of every micro-batch. Each replica gathers them all, computes
the loss once, and keeps its slope by the replica's own outputs. A second pass, with the same
random draws, pushes those slopes through the model and accumulates as for any other loss.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dist_train.compat import keras_passes
from dist_train.data.batching import ReplicaBatch
from dist_train.distribute.local_context import LocalReplicaContext
from dist_train.model import outputs as output_forms
from dist_train.model import whole_loss
from dist_train.model.whole_loss import Shares
from dist_train.update.accumulate import Accumulator
from dist_train.update.context import UpdateContext
from dist_train.update.cpu.deferred_matmuls import DeferredMatmuls
from dist_train.update.micro_batch import Added, MicroBatch, Shared, add_or_stand_in, take_changes
from dist_train.update.reduce import GradientPacker, Sums
from dist_train.update.slices import SliceArrays

_TOO_LARGE = (
    "A batch is larger than the first one, and this whole-batch loss gathers a fixed shape. Leave "
    "the data unbatched, and set batch_size."
)


class WholeBatch:
    """Takes an `Accumulator`'s place, for an objective whose loss needs the whole batch."""

    def __init__(self, context: UpdateContext, packer: GradientPacker) -> None:
        self._context, self._analysis, self._group = context, context.analysis, context.group
        self._packer = packer
        self._count = context.pipeline.layout.micro_batches
        # The gather cannot run inside an XLA function, or a branch on the row count.
        compiled = context.config.jit_compile is True or context.row_counts is not None
        self._passes = None
        # Nor may it run beside batch norm's collectives, which are ordered only among themselves.
        beside = self._analysis.pooled and self._group.policy.runs_ahead
        if self._count > 1 or compiled or self._analysis.syncs or beside:
            forward = _with(context, dense=[], sparse=[], lookups=[], products={})
            collector = _Collector(forward, DeferredMatmuls(forward))
            self._passes = Accumulator(forward, collector, collector), Accumulator(context, packer)

    def run(self, batch: ReplicaBatch, then: Callable[..., Any]) -> Any:
        """Across replicas: accumulates on each, and calls `then` there with the packed sums."""
        if self._passes is None:
            return self._group.strategy.run(lambda own: then(*self._in_one_pass(own)), (batch,))
        collect, accumulate = self._passes

        def with_slopes(own: ReplicaBatch, stacks: list[tf.Tensor]) -> ReplicaBatch:
            slopes, shares = self._score(own, stacks)
            return own._replace(leaves=(*own.leaves, *slopes), shares=shares)

        stacks = collect.run(batch, lambda stacks, _: stacks)
        return accumulate.run(self._group.strategy.run(with_slopes, (batch, stacks)), then)

    def _in_one_pass(self, batch: ReplicaBatch) -> Any:
        """With one micro-batch, the tape waits for the gather, and the model runs once."""
        context = _with(self._context, products={})
        zeros, step = self._packer.zeros(), context.clock.step.read_value()

        def score(flat: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], Shares]:
            capacity = _capacity(context, batch.leaves)
            slopes, shares = self._score(batch, [_padded(x, capacity)[None] for x in flat])
            return [slope[0] for slope in slopes], shares

        def add(leaves: list[tf.Tensor], is_real: tuple[tf.Tensor, ...] = ()) -> Added:
            shared = Shared(step, is_real=is_real)
            micro_batch = MicroBatch(context, DeferredMatmuls(context))
            return micro_batch.add(zeros, leaves, shared, _replica(), score)

        if context.always_full:
            added = add([leaf[0] for leaf in batch.leaves])
        else:  # A replica with no examples still has to join the gather.
            added = add_or_stand_in(context, batch, 0, zeros, add)
        slices = SliceArrays(context)
        arrays = slices.write(slices.empty(1), 0, added.kept)
        return self._packer.pack(added.sums, batch.more), slices.joined(arrays)

    def _score(self, batch: ReplicaBatch, stacks: Sequence[tf.Tensor]) -> tuple[list[Any], Shares]:
        """In a replica: from its outputs as [micro-batch, row, ...] to their slopes, likewise."""
        context, analysis = self._context, self._analysis
        capacity = _capacity(context, batch.leaves)
        leaves = [_padded(batch.leaves[n], capacity, axis=1) for n in analysis.scored_leaves]
        places = self._places(batch, capacity)
        gathered = self._group.all_gather([*stacks, *leaves])
        joined = [tf.gather(_flat(stack), places) for stack in gathered]
        read = dict(zip(analysis.scored_leaves, joined[len(stacks) :], strict=True))
        # What the loss never reads is not gathered, and its stand-in is pruned from the graph.
        whole = [
            read[n] if n in read else _stand_in(leaf, tf.size(places))
            for n, leaf in enumerate(batch.leaves)
        ]
        with LocalReplicaContext.here():
            slopes, shares = self._on_whole(
                context.pipeline.format.assemble(whole), joined[: len(stacks)]
            )

        def own(slope: Any, stack: tf.Tensor) -> tf.Tensor:
            if not tf.is_tensor(slope):
                slope = tf.zeros([tf.size(places), *stack.shape[2:]], stack.dtype)
            shape = [self._group.replicas * self._count * capacity, *stack.shape[2:]]
            spread = tf.tensor_scatter_nd_update(
                tf.zeros(shape, slope.dtype), places[:, None], slope
            )
            spread = tf.reshape(spread, [-1, self._count, capacity, *stack.shape[2:]])
            return tf.gather(spread, _replica())[:, : _width(batch.leaves[0])]

        return [own(*pair) for pair in zip(slopes, stacks, strict=True)], shares

    def _on_whole(self, batch: Any, flat: list[tf.Tensor]) -> tuple[list[Any], Shares]:
        """Every replica computes the same. The first keeps what that did to the metrics."""
        context, analysis = self._context, self._analysis
        assert analysis.outputs
        after_the_last = self._count * self._group.replicas
        context.reseed(context.clock.step.read_value(), after_the_last)
        state = [variable.read_value() for variable in analysis.state]
        metrics = [variable.read_value() for variable in analysis.metric_variables]
        scale = context.optimizer.loss_scale() if analysis.training else 1.0
        with context.guarding_indices() as poison, keras_passes.own_statistics():
            slopes, shares = whole_loss.score(
                analysis.objective.score,
                batch,
                flat,
                analysis.outputs,
                analysis.training,
                analysis.variables,
                scale,
            )
        for variable, value in zip(analysis.metric_variables, metrics, strict=True):
            variable.assign(tf.where(_replica() == 0, variable.read_value(), value))
        changes = [
            change / tf.cast(tf.shape(flat[0])[0], change.dtype)
            if context.tracker.is_summed(variable)
            else change
            for variable, change in zip(analysis.state, take_changes(context, state), strict=True)
        ]
        sums = {
            name: (sum(poison, total), weight) for name, (total, weight) in shares.terms.items()
        }
        return slopes, Shares(sums, shares.gradients, changes)

    def _places(self, batch: ReplicaBatch, capacity: int | tf.Tensor) -> tf.Tensor:
        """Where the update's examples lie among the gathered rows, in the order of the data."""
        starts = np.arange(self._group.replicas * self._count, dtype=np.int32)
        within = np.arange(capacity) if isinstance(capacity, int) else tf.range(capacity)
        slots = starts.reshape(-1, self._count).T[..., None] * capacity + within
        rows = self._context.row_counts
        if self._context.always_full:
            return tf.constant(slots.ravel())
        if rows is not None:
            return tf.constant(slots[within < rows.T[..., None]])
        (rows,) = self._group.all_gather([tf.cast(batch.rows, tf.int64)[None]])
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

    def add(self, sums: Sums, leaves: Any, shared: Shared, number: Any, score: Any = None) -> Added:
        context, analysis = self._context, self._analysis
        context.reseed(shared.step, number)
        written = analysis.written
        before = [variable.read_value() for variable in written]
        with context.normalizing(number, *shared.is_real):
            batch = context.pipeline.format.assemble(leaves)
            outputs = analysis.objective.forward(batch, analysis.training)
        flat, _ = output_forms.flatten(outputs, tf.shape(leaves[0])[0])
        analysis.objective.penalties.take_added()
        for variable, value in zip(written, before, strict=True):  # The second pass moves them.
            variable.assign(value)
        turn = tf.reshape(number // context.group.replicas, [1, 1])
        stacks = [
            tf.tensor_scatter_nd_update(stack, turn, _padded(output, _width(stack))[None])
            for stack, output in zip(sums.gradients, flat, strict=True)
        ]
        return Added(sums._replace(gradients=stacks), [], [])


def _with(context: UpdateContext, **facts: Any) -> UpdateContext:
    return dataclasses.replace(context, analysis=dataclasses.replace(context.analysis, **facts))


def _replica() -> tf.Tensor:
    return tf.convert_to_tensor(tf.distribute.get_replica_context().replica_id_in_sync_group)


def _fixed_capacity(context: UpdateContext) -> int | None:
    """The rows that each micro-batch sends, unless a later batch may be larger than the first."""
    pipeline = context.pipeline
    # A gather of any shape waits for the host, and needs the same batch on every worker.
    can_vary = pipeline.source.shards == 1 and not context.analysis.syncs
    return None if can_vary and pipeline.may_grow else pipeline.most_rows


def _capacity(context: UpdateContext, leaves: Sequence[tf.Tensor]) -> int | tf.Tensor:
    return _fixed_capacity(context) or _width(leaves[0])


def _width(stack: tf.Tensor) -> int | tf.Tensor:
    return stack.shape[1] or tf.shape(stack)[1]


def _padded(tensor: tf.Tensor, rows: int | tf.Tensor, axis: int = 0) -> tf.Tensor:
    """A tensor with `rows` along `axis`. Outputs, which have them first, are also widened."""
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
