"""Accumulate: each replica sums over its micro-batches, and talks only for batch norm."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from dist_train.data.batching import ReplicaBatch
from dist_train.distribute.local_context import LocalReplicaContext
from dist_train.update.context import UpdateContext
from dist_train.update.cpu import onednn
from dist_train.update.cpu.deferred_matmuls import DeferredMatmuls
from dist_train.update.micro_batch import Added, MicroBatch, Shared, add_or_stand_in
from dist_train.update.reduce import Sums
from dist_train.update.shared_trace import SharedTrace
from dist_train.update.slices import SliceArrays

Packed = tuple[list[tf.Tensor], list[Any]]  # The buffers of sums, and each sparse gradient.


class Packer(Protocol):
    @property
    def specs(self) -> Sums: ...

    def zeros(self, leaves: Sequence[tf.Tensor] = ()) -> Sums:
        """The sums before the first micro-batch of `leaves`."""

    def pack(self, sums: Sums, more: tf.Tensor) -> list[tf.Tensor]: ...


class Accumulator:
    """Builds the graph that turns a replica's batch into packed sums, for one objective.

    There is one loop, `_sum`. Its callers differ in how they cut out a micro-batch.
    """

    def __init__(
        self, context: UpdateContext, packer: Packer, micro_batch: MicroBatch | None = None
    ) -> None:
        self._context = context
        self._analysis = context.analysis
        self._group = context.group
        self._runs_ahead = context.group.policy.runs_ahead
        self._count = context.pipeline.layout.micro_batches
        self._packer = packer
        self._deferred = DeferredMatmuls(context)
        self._slices = SliceArrays(context)
        self._add = (micro_batch or MicroBatch(context, self._deferred)).add
        self._functions: dict[str, SharedTrace] = {}

    def run(self, batch: ReplicaBatch, then: Callable[..., Any]) -> Any:
        """Across replicas: accumulates on each, and calls `then` there with the `Packed` sums."""
        self._functions.clear()  # `check` builds this graph again, with its random draws taken out.
        return self._group.strategy.run(lambda own: then(*self._on_own(own)), (batch,))

    def _on_own(self, batch: ReplicaBatch) -> Packed:
        context = self._context
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        shared = Shared(context.clock.step.read_value(), batch.shares)
        if self._analysis.syncs:
            in_turn = self._unrolled if context.row_counts is None else self._static
            return in_turn(batch, shared, replica)
        with LocalReplicaContext.here():
            if context.row_counts is not None:
                return self._static(batch, shared, replica)

            def full() -> Packed:
                # Where it costs nothing, one trace of the model serves this cut and the other.
                static = context.always_full or (self._runs_ahead and not context.jit)
                add = self._traced_add(batch, shared, batch.leaves[0].shape[1] if static else None)

                def accumulate(*arguments: Any) -> Packed:
                    return self._full(add, *arguments)

                whole = accumulate if self._analysis.sparse else self._function("all", accumulate)
                return whole(batch.leaves, batch.more, shared, replica)

            def ragged(plan: Any = None) -> Packed:
                flags = (tf.constant(True),) if self._analysis.pooled else ()
                add = self._traced_add(batch, shared._replace(is_real=flags), None)
                return self._ragged(add, batch, plan or _plan(batch), shared, replica)

            varies = context.pipeline.format.varying or not self._slices.are_fixed
            if context.always_full and not varies:
                return full()
            if not self._runs_ahead:
                if varies or not context.jit:
                    return ragged()
                return tf.cond(_is_full(batch), full, ragged)
            with tf.device(self._group.host):
                plan, is_full = _plan(batch), _is_full(batch)
            return ragged(plan) if varies else tf.cond(is_full, full, lambda: ragged(plan))

    def _traced_add(self, batch: ReplicaBatch, shared: Shared, rows: int | None) -> SharedTrace:
        leaves = [tf.TensorSpec([rows, *x.shape[2:]], x.dtype) for x in batch.leaves]
        given = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), shared)
        sums = self._deferred.without(self._packer.specs)
        signature = [sums, leaves, given, tf.TensorSpec([], tf.int32)]
        marks = onednn.function_attributes(self._context)
        return self._function(repr(signature), self._add, signature, marks)

    def _full(self, add: Any, leaves: Any, more: Any, shared: Shared, replica: Any) -> Packed:
        """For micro-batches of one shape. XLA can compile this loop whole."""
        leaves, shared = self._kept_here((leaves, shared))

        def add_turn(sums: Sums, turn: Any) -> Added:
            return add(sums, [leaf[turn] for leaf in leaves], shared, self._number(turn, replica))

        return self._sum_and_pack(add_turn, self._count, leaves, more)

    def _ragged(
        self, add: Any, batch: ReplicaBatch, plan: Any, shared: Shared, replica: Any
    ) -> Packed:
        """For micro-batches of any shape. Each is cut to size, and empty ones are left out."""
        batch, (order, count), shared = self._kept_here((batch, plan, shared))

        def add_turn(sums: Sums, turn: Any) -> Added:
            leaves = batch.micro_batch(order[turn], self._context.pipeline.format)
            return add(sums, leaves, shared, self._number(order[turn], replica))

        def meet(sums: Sums, turn: Any) -> Added:
            def add_leaves(leaves: list[tf.Tensor], is_real: tuple[tf.Tensor]) -> Added:
                own = shared._replace(is_real=is_real)
                return add(sums, leaves, own, self._number(turn, replica))

            return add_or_stand_in(self._context, batch, turn, sums, add_leaves)

        if self._analysis.pooled:  # Every replica takes every turn.
            return self._sum_and_pack(meet, self._count, batch.leaves, batch.more)
        return self._sum_and_pack(add_turn, count, batch.leaves, batch.more)

    def _static(self, batch: ReplicaBatch, shared: Shared, replica: Any) -> Packed:
        """For a TPU, with a branch for each row count. XLA's dynamic sizes give wrong results."""
        sizes = np.unique(np.asarray(self._context.row_counts)).tolist()

        def add_turn(sums: Sums, turn: Any) -> Added:
            def add_rows(rows: int) -> Sums:
                leaves = [leaf[turn][:rows] for leaf in batch.leaves]
                number = self._number(turn, replica)
                return self._add(sums, leaves, shared, number).sums if rows else sums

            branches = [functools.partial(add_rows, rows) for rows in sizes]
            if len(branches) == 1:
                return Added(branches[0](), [], [])
            chosen = tf.reduce_sum(tf.cast(batch.rows[turn] > sizes, tf.int32))
            return Added(tf.switch_case(chosen, branches), [], [])

        return self._sum_and_pack(add_turn, self._count, batch.leaves, batch.more)

    def _unrolled(self, batch: ReplicaBatch, shared: Shared, replica: Any) -> Packed:
        """For user code that reaches the other replicas, which it cannot do from within a loop."""
        sums = self._packer.zeros(batch.leaves)
        for turn in range(self._count):
            with tf.control_dependencies(tf.nest.flatten(sums)):  # One turn at a time.
                leaves = batch.micro_batch(turn, self._context.pipeline.format)
            if self._context.always_full:
                leaves = list(map(tf.ensure_shape, leaves, (x.shape[1:] for x in batch.leaves)))
            own = shared._replace(is_real=(batch.rows[turn] > 0,))
            sums = self._add(sums, leaves, own, self._number(turn, replica)).sums
        return self._packer.pack(sums, batch.more), []

    def _sum_and_pack(
        self, add: Callable[[Sums, Any], Added], count: Any, leaves: Sequence[tf.Tensor], more: Any
    ) -> Packed:
        sums, kept = self._sum(add, count, self._packer.zeros(leaves), self._slices.empty(count))
        return self._packer.pack(sums, more), self._slices.joined(kept)

    def _sum(self, add: Callable[[Any, Any], Added], count: Any, sums: Any, kept: Any) -> Any:
        """Adds `count` micro-batches to `sums`, and writes what each keeps into `kept`."""

        def turns(first: Any, end: Any, *carried: Any) -> Any:
            def body(turn: Any, sums: Any, kept: Any, stacks: Any) -> Any:
                added = add(sums, turn)
                kept = self._slices.write(kept, turn, added.kept)
                stacks = self._deferred.write(stacks, turn - first, added.factors)
                return turn + 1, added.sums, kept, stacks

            def until(last: Any) -> Any:
                start = first, *carried
                return tf.while_loop(lambda n, *_: n < last, body, start, parallel_iterations=1)[1:]

            # NCCL hangs if two replicas start a reduce and batch norm's in different orders.
            overlaps = self._group.overlaps and not (self._context.jit or self._analysis.pooled)
            if not overlaps or not isinstance(end, int):
                return until(end)
            # A loop hands over all of its sums at once. With the last micro-batch outside it,
            # each buffer's reduce can start while the earlier layers are still being computed.
            return body(tf.constant(end - 1), *(until(end - 1) if end > 1 else carried))[1:]

        return self._deferred.accumulate(turns, count, sums, kept)

    def _number(self, turn: Any, replica: Any) -> Any:
        """Numbers a micro-batch among those of all replicas in the update."""
        return turn * self._group.replicas + replica

    def _kept_here(self, values: Any) -> Any:
        """A loop takes its inputs by way of the host, unless an op on this device has made them."""
        return tf.nest.map_structure(tf.identity, values) if self._runs_ahead else values

    def _function(
        self, key: str, body: Callable[..., Any], signature: Any = None, marks: Any = None
    ) -> SharedTrace:
        """`body` as a function. All replicas get the one that was first asked for by `key`."""
        made = SharedTrace(body, self._group, self._context.jit, signature, marks)
        return self._functions.setdefault(key, made)


def _plan(batch: ReplicaBatch) -> tuple[tf.Tensor, tf.Tensor]:
    """The micro-batches in order with the empty ones last, and how many are not empty."""
    order = tf.argsort(tf.cast(batch.rows == 0, tf.int32), stable=True)
    return order, tf.math.count_nonzero(batch.rows, dtype=tf.int32)


def _is_full(batch: ReplicaBatch) -> tf.Tensor:
    with tf.device(batch.leaves[0].device):  # Elsewhere, asking for its shape would copy it.
        capacity = tf.shape(batch.leaves[0])[1]
    return tf.reduce_all(batch.rows == capacity)
