"""Stage one: each replica sums over its micro-batches, without talking to the others."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dist_train import xla
from dist_train.data.feed import Feed
from dist_train.data.shares import Share
from dist_train.group import Group
from dist_train.model.probe import Probe
from dist_train.model.solo import Solo
from dist_train.model.workshop import Workshop
from dist_train.update import onednn
from dist_train.update.factors import Factors
from dist_train.update.micro_batch import Added, Adder
from dist_train.update.sums import Packer, Sums, sum_dtype


class Accumulator:
    """Builds the graph that turns a replica's share into packed sums, for one goal.

    Args:
        probe: What the goal does to a micro-batch.
        feed: The data, as it is cut into micro-batches.
        scale: Returns the factor on the loss.
        jit: Whether XLA compiles the work.
        always_full: Whether every share is known to fill its stack.
    """

    def __init__(
        self,
        probe: Probe,
        feed: Feed,
        workshop: Workshop,
        group: Group,
        *,
        scale: Callable[[], Any],
        packer: Packer,
        seed: tuple[int, int],
        jit: bool,
        always_full: bool,
    ) -> None:
        self.probe = probe
        self._feed = feed
        self._form = feed.form
        self._count = feed.layout.micro_batches
        self._group = group
        self._packer = packer
        self._jit = jit
        self._always_full = always_full
        self._on_tpu = group.device_type == "TPU"
        # A TPU needs static shapes, and a stack of factors has none.
        self._factors = Factors(probe, feed, allowed=not (probe.syncs or self._on_tpu))
        self._add = Adder(probe, feed.form, workshop, self._factors, scale, seed).add

    @property
    def in_lockstep(self) -> bool:
        """Mirrored replicas can only synchronise outside their own loops."""
        return self.probe.syncs and not self._on_tpu

    def __call__(self, share: Share, step: tf.Tensor) -> tuple[list[tf.Tensor], list[Any]]:
        """In a replica: returns the packed sums, and the rows of each sparse gradient."""
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        if self.probe.syncs:
            return self._ragged(self._add, share, step, replica)
        with Solo.here():
            # One trace of the model serves both loops below.
            rows = share.leaves[0].shape[1] if self._always_full else None
            specs = [tf.TensorSpec([rows, *leaf.shape[2:]], leaf.dtype) for leaf in share.leaves]
            sums = self._factors.without(self._packer.specs)
            scalars = tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.int32)
            marks = onednn.function_attributes(self.probe, self._group.device_type)
            add = self._function(self._add, [sums, specs, *scalars], marks)
            compiled = self._jit or self._on_tpu
            if self.probe.sparse or self._form.varying or not (compiled or self._always_full):
                return self._ragged(add, share, step, replica)

            @self._function
            def accumulate(*arguments: Any) -> list[tf.Tensor]:
                return self._uniform(add, *arguments)

            def uniform() -> list[tf.Tensor]:
                return list(accumulate(share.leaves, share.more, step, replica))

            if self._always_full:
                return uniform(), []
            full = tf.reduce_all(share.rows == tf.shape(share.leaves[0])[1])
            return tf.cond(full, uniform, lambda: self._ragged(add, share, step, replica)[0]), []

    def lockstep(self, share: Share, step: tf.Tensor) -> Any:
        """Across replicas: the same sums, from a graph loop around `strategy.run`."""
        strategy = self._group.strategy

        def add(sums: Sums, share: Share, index: tf.Tensor) -> Sums:
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            piece = index * self._group.replicas + replica
            return self._add(sums, self._cut(share, index), step, piece).sums

        (sums,) = _until(
            self._count,
            lambda index, sums: (index + 1, strategy.run(add, (sums, share, index))),
            0,
            strategy.run(self.zeros),
        )
        return strategy.run(lambda s, more: (self._packer.pack(s, more), []), (sums, share.more))

    def zeros(self) -> Sums:
        return tf.nest.map_structure(lambda s: tf.zeros(s.shape, s.dtype), self._packer.specs)

    def _function(self, body: Callable[..., Any], signature: Any = None, marks: Any = None) -> Any:
        if self._jit:
            return xla.function(body, signature)
        return tf.function(body, signature, autograph=False, experimental_attributes=marks)

    def _uniform(
        self, add: Any, leaves: Any, more: Any, step: Any, replica: Any
    ) -> list[tf.Tensor]:
        """The loop for micro-batches of one shape, which XLA can compile whole."""

        def add_turn(sums: Sums, turn: tf.Tensor) -> Any:
            piece = turn * self._group.replicas + replica
            return add(sums, [leaf[turn] for leaf in leaves], step, piece)

        return self._packer.pack(self._loop(add_turn, self._count, [], self._jit)[0], more)

    def _ragged(
        self, add: Any, share: Share, step: Any, replica: Any
    ) -> tuple[list[tf.Tensor], list[Any]]:
        """The loop for micro-batches of any shape. Each is cut down to its real size."""
        # Empty micro-batches go last and are left out, unless other replicas wait for them.
        order = tf.argsort(tf.cast(share.rows == 0, tf.int32), stable=True)
        count = tf.math.count_nonzero(share.rows, dtype=tf.int32)
        if self.probe.syncs:
            order, count = tf.range(self._count), self._count

        def add_turn(sums: Sums, turn: tf.Tensor) -> Any:
            piece = order[turn] * self._group.replicas + replica
            return add(sums, self._cut(share, order[turn]), step, piece)

        def start(dtype: tf.DType, shape: list[int]) -> tf.TensorArray:
            array = tf.TensorArray(
                dtype, count + 1, infer_shape=False, element_shape=[None, *shape]
            )
            return array.write(0, tf.zeros([0, *shape], dtype))

        kept = [
            (start(tf.int64, []), start(sum_dtype(v), v.shape[1:])) for _, v in self.probe.sparse
        ]
        sums, kept = self._loop(add_turn, count, kept, compiled=False)
        rows = tf.nest.map_structure(lambda array: array.concat(), kept)
        if self._group.size > 1:
            bounds = [each * self._feed.rows * self._count for each in self.probe.lookups]
            rows = [
                tuple(_padded(p, n) for p in pair) for pair, n in zip(rows, bounds, strict=True)
            ]
        return self._packer.pack(sums, share.more), rows

    def _loop(
        self, add: Callable[[Sums, tf.Tensor], Added], count: Any, rows: Any, compiled: bool
    ) -> tuple[Sums, Any]:
        """Adds `count` micro-batches up from zero, and appends their sparse rows to `rows`."""
        factors = self._factors

        def turns(first: Any, end: Any, *carried: Any) -> Any:
            def body(turn: tf.Tensor, sums: Sums, rows: Any, stacks: Any) -> Any:
                added = add(sums, turn)
                rows = _write(rows, turn + 1, added.rows)
                return turn + 1, added.sums, rows, _write(stacks, turn - first, added.factors)

            return _until(end, body, first, *carried)

        def span(first: tf.Tensor, sums: Sums, rows: Any) -> Any:
            end = tf.minimum(first + factors.span, count)
            # XLA needs one size for all spans, and leaves zeros where a short one ends.
            stacks = factors.stacks(factors.span if compiled else end - first)
            gapped, rows, stacks = turns(first, end, factors.without(sums), rows, stacks)
            return end, factors.filled(gapped, sums, stacks), rows

        if factors:
            sums, rows = _until(count, span, 0, self.zeros(), rows)
        else:
            sums, rows, _ = turns(0, count, self.zeros(), rows, [])
        return sums, rows

    def _cut(self, share: Share, index: tf.Tensor) -> list[tf.Tensor]:
        if self._always_full:
            return [leaf[index] for leaf in share.leaves]
        return self._feed.cut(share, index)


def _until(end: Any, body: Callable[..., Any], first: Any, *carried: Any) -> Any:
    """A graph loop whose body takes and returns a counter, and what it carries."""
    return tf.while_loop(lambda n, *_: n < end, body, (first, *carried), parallel_iterations=1)[1:]


def _padded(rows: tf.Tensor, count: int) -> tf.Tensor:
    padding = [[0, count - tf.shape(rows)[0]]] + [[0, 0]] * (rows.shape.rank - 1)
    return tf.ensure_shape(tf.pad(rows, padding), [count, *rows.shape[1:]])


def _write(arrays: Any, index: tf.Tensor, parts: Any) -> Any:
    return tf.nest.map_structure(lambda array, part: array.write(index, part), arrays, parts)
