"""Stage one: each replica sums over its micro-batches, without talking to the others."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from dist_train.data.feed import Feed
from dist_train.data.shares import Share
from dist_train.group import Group
from dist_train.model.probe import Probe
from dist_train.model.solo import Solo
from dist_train.model.workshop import Workshop
from dist_train.update.sums import Packer, Sums, sum_dtype

_SEED_RANGE = 2**31 - 2  # Keras folds its seeds into this range.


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
        self._workshop = workshop
        self._group = group
        self._scale = scale
        self._packer = packer
        self._seed = seed
        self._jit = jit
        self._always_full = always_full
        self._on_tpu = group.device_type == "TPU"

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
            sums = tf.nest.map_structure(tf.TensorSpec.from_tensor, self.zeros())
            scalars = tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.int32)
            add = tf.function(
                self._add, [sums, specs, *scalars], autograph=False, jit_compile=self._jit or None
            )
            compiled = self._jit or self._on_tpu
            if self.probe.sparse or self._form.varying or not (compiled or self._always_full):
                return self._ragged(add, share, step, replica)

            @tf.function(autograph=False, jit_compile=self._jit or None)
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
            return self._add(sums, self._cut(share, index), step, piece)[0]

        _, sums = tf.while_loop(
            lambda index, _: index < self._count,
            lambda index, sums: (index + 1, strategy.run(add, (sums, share, index))),
            (0, strategy.run(self.zeros)),
            parallel_iterations=1,
        )
        return strategy.run(lambda s, more: (self._packer.pack(s, more), []), (sums, share.more))

    def zeros(self) -> Sums:
        return tf.nest.map_structure(lambda s: tf.zeros(s.shape, s.dtype), self._packer.specs)

    def _uniform(
        self, add: Any, leaves: Any, more: Any, step: Any, replica: Any
    ) -> list[tf.Tensor]:
        """The loop for micro-batches of one shape, which XLA can compile whole."""

        def body(index: tf.Tensor, sums: Sums) -> tuple[tf.Tensor, Sums]:
            piece = index * self._group.replicas + replica
            return index + 1, add(sums, [leaf[index] for leaf in leaves], step, piece)[0]

        _, sums = tf.while_loop(
            lambda index, _: index < self._count, body, (0, self.zeros()), parallel_iterations=1
        )
        return self._packer.pack(sums, more)

    def _ragged(
        self, add: Any, share: Share, step: Any, replica: Any
    ) -> tuple[list[tf.Tensor], list[Any]]:
        """The loop for micro-batches of any shape. Each is cut down to its real size."""
        # Empty micro-batches go last and are left out, unless other replicas wait for them.
        order = tf.argsort(tf.cast(share.rows == 0, tf.int32), stable=True)
        count = tf.math.count_nonzero(share.rows, dtype=tf.int32)
        if self.probe.syncs:
            order, count = tf.range(self._count), self._count

        def body(turn: tf.Tensor, sums: Sums, kept: Any) -> tuple[tf.Tensor, Sums, Any]:
            piece = order[turn] * self._group.replicas + replica
            sums, rows = add(sums, self._cut(share, order[turn]), step, piece)
            kept = tf.nest.map_structure(
                lambda array, part: array.write(turn + 1, part), kept, rows
            )
            return turn + 1, sums, kept

        def start(dtype: tf.DType, shape: list[int]) -> tf.TensorArray:
            array = tf.TensorArray(
                dtype, count + 1, infer_shape=False, element_shape=[None, *shape]
            )
            return array.write(0, tf.zeros([0, *shape], dtype))

        kept = [
            (start(tf.int64, []), start(sum_dtype(v), v.shape[1:])) for _, v in self.probe.sparse
        ]
        _, sums, kept = tf.while_loop(
            lambda turn, *_: turn < count, body, (0, self.zeros(), kept), parallel_iterations=1
        )
        rows = tf.nest.map_structure(lambda array: array.concat(), kept)
        if self._group.size > 1:
            bounds = [each * self._feed.rows * self._count for each in self.probe.lookups]
            rows = [
                tuple(_padded(p, n) for p in pair) for pair, n in zip(rows, bounds, strict=True)
            ]
        return self._packer.pack(sums, share.more), rows

    def _cut(self, share: Share, index: tf.Tensor) -> list[tf.Tensor]:
        if self._always_full:
            return [leaf[index] for leaf in share.leaves]
        return self._feed.cut(share, index)

    def _add(self, sums: Sums, leaves: Any, step: Any, piece: Any) -> tuple[Sums, list[Any]]:
        """Adds one micro-batch to the sums."""
        probe = self.probe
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
        added = tf.nest.map_structure(_plus, sums, more)
        if probe.syncs:  # An empty micro-batch ran only to keep in step, and may hold NaNs.
            added = tf.nest.map_structure(
                lambda new, old: tf.where(rows > 0, new, old), added, sums
            )
        sparse = [(gradients[index, id(v)], sum_dtype(v)) for index, v in probe.sparse]
        return added, [
            (tf.cast(g.indices, tf.int64), tf.cast(g.values, dtype)) for g, dtype in sparse
        ]

    def _reseed(self, step: tf.Tensor, piece: tf.Tensor) -> None:
        """Makes every random draw a function of the seed, the step and the micro-batch."""
        for state, identity in self.probe.seeds:
            mixed = np.random.SeedSequence([*self._seed, identity % 2**63]).generate_state(1)
            words = [(int(mixed[0]) + step * 2654435761) % _SEED_RANGE]
            # A generator counts its draws in the second word, so pieces are spaced apart.
            words.append(tf.cast(piece, tf.int64) * 2**16 % _SEED_RANGE)
            words += words[:1] * (state.shape[0] - 2)
            state.assign(tf.cast(tf.stack(words), state.dtype))
        if self.probe.draws_statefully:
            # tf.random's ops number themselves per graph, so replicas would draw alike.
            replica = tf.get_static_value(
                tf.distribute.get_replica_context().replica_id_in_sync_group
            )
            mixed = np.random.SeedSequence([*self._seed, int(replica or 0)]).generate_state(1)
            tf.compat.v1.get_default_graph().seed = int(mixed[0])


def _padded(rows: tf.Tensor, count: int) -> tf.Tensor:
    padding = [[0, count - tf.shape(rows)[0]]] + [[0, 0]] * (rows.shape.rank - 1)
    return tf.ensure_shape(tf.pad(rows, padding), [count, *rows.shape[1:]])


def _plus(total: tf.Tensor, part: Any) -> tf.Tensor:
    if isinstance(part, tf.IndexedSlices):
        return tf.tensor_scatter_nd_add(
            total, part.indices[:, None], tf.cast(part.values, total.dtype)
        )
    return tf.ensure_shape(total + tf.cast(part, total.dtype), total.shape)
