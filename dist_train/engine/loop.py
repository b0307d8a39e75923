"""The compiled loop: many updates per call of one `tf.function`, on any strategy.

An update takes one batch through each objective in turn. For each, every replica accumulates
over its micro-batches, the sums are reduced once, and every replica applies them once.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from dist_train import runtime
from dist_train.compat import internals, shared_loads
from dist_train.data import agreement
from dist_train.data.delivery import Delivered, Reader
from dist_train.data.pipeline import InputPipeline
from dist_train.step.terms import Role
from dist_train.storage.progress import Window
from dist_train.update.stats import UpdateStats
from dist_train.update.step import ObjectiveStep, after


class Loop:
    """Runs objective steps over a distributed iterator.

    Progress is kept in variables rather than returned, so that it is known after a failed call.

    Attributes:
        function: Takes the iterator, the first step and a count. It returns early when the
            epoch ends, the run diverges, or a TPU needs a program for another shape.
        update_graph: The graph of one update.
    """

    update_graph: tf.Graph

    def __init__(self, steps: Sequence[ObjectiveStep], reader: Reader) -> None:
        self.steps = steps
        self._context, self._shape = steps[0].context, reader.next_shape
        self._group = group = self._context.group
        with tf.device(group.host):
            self._waited = tf.Variable(np.float64(0), trainable=False)
            compared = len(self._context.pipeline.format.compared)
            self._digests = tf.Variable(np.zeros(compared, np.int64), trainable=False)
        with tf.device(group.backend.plain_device):
            sizes = [UpdateStats.size(len(step.context.analysis.terms)) for step in steps]
            self._totals = [tf.Variable(np.zeros(size), trainable=False) for size in sizes]
        scalar = tf.TensorSpec([], tf.int64)
        signature = [reader.spec, scalar, scalar]
        self.function = tf.function(self._loop, input_signature=signature, autograph=False)
        with tf.device(group.host):
            concrete = self.function.get_concrete_function()
        for step in steps:
            step.check(concrete.graph)
        self._call = shared_loads.caller(concrete, may_share=not group.backend.compiles_steps)

    @property
    def depends_on_rows(self) -> bool:
        """Returns whether a TPU needs another loop for other row counts."""
        return any(step.accumulator.depends_on_rows for step in self.steps)

    def run(self, reader: Reader, first_step: int, count: int, has_effect: bool = True) -> None:
        """Makes up to `count` updates, and none if that is negative.

        Without `has_effect`, one update is computed and dropped.
        """
        for total in (self._waited, *self._totals):
            total.assign(np.zeros(total.shape))
        with (
            tf.device(self._group.host),
            contextlib.nullcontext()
            if self._context.uses_grappler
            else internals.without_grappler(),
        ):
            arguments = [tf.constant(n, tf.int64) for n in (first_step, count if has_effect else 0)]
            next_shape = self._call([*reader.handles, *arguments])
        reader.announce(next_shape or ())

    def load(self, reader: Reader) -> None:
        """Has TensorFlow optimize and place the graph, and frees the memory that this took.

        The first update would otherwise hold that memory too, since other threads cannot reuse it.
        """
        self.run(reader, 0, -1)
        runtime.release_memory()

    def stats(self, window: Window) -> list[UpdateStats]:
        """Returns what the last call did, for each objective. Its losses are added to `window`."""
        every = [UpdateStats.of(total.numpy()) for total in self._totals]
        for step, stats in zip(self.steps, every, strict=True):
            analysis, sums = step.context.analysis, zip(stats.totals, stats.weights, strict=True)
            named = zip(analysis.terms, analysis.roles, sums, strict=True)
            terms = {name: pair for name, role, pair in named if role is not Role.LOG}
            terms["(penalty)"] = stats.penalty, stats.counted
            window.add(analysis.objective.name, terms)
            if analysis.reached:
                window.add_norms(analysis.objective.name, stats.norm, stats.counted)
        return every

    def check_data(self, pipeline: InputPipeline, stats: UpdateStats) -> None:
        """Hands the digests of what the last call has read to the workers' comparison."""
        if check := pipeline.stream_check:
            check.add(self._digests.numpy(), int(stats.updates), is_due=bool(stats.ended))

    def seconds_waited(self) -> float:
        """Returns how long the last call stood waiting for input."""
        return float(self._waited.numpy())

    def _loop(
        self, iterator: tf.distribute.DistributedIterator, first_step: tf.Tensor, count: tf.Tensor
    ) -> list[tf.Tensor]:
        self._group.strategy.run(self._start, (first_step, count))
        least = tf.cast(count >= 0, tf.int64)
        return tf.while_loop(
            lambda done, go_on, _: (done < least) | ((done < count) & go_on),
            lambda done, *_: (done + 1, *self._update(iterator)),
            (tf.zeros([], tf.int64), True, list(map(tf.constant, self._shape or ()))),
            parallel_iterations=1,
        )[2]

    def _start(self, first_step: tf.Tensor, count: tf.Tensor) -> None:
        self._context.clock.start(first_step, count)
        if self._context.analysis.training:
            self._context.rollback.commit()

    def _update(
        self, iterator: tf.distribute.DistributedIterator
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Makes one update. Returns whether another may follow, and a TPU's next shape."""
        self.update_graph = tf.compat.v1.get_default_graph()
        delivered = self._take(iterator)
        batch, go_on = delivered.batch, tf.constant(True)
        if delivered.digests is not None:
            with tf.device(self._group.host):
                self._digests.assign((31 * self._digests + delivered.digests) % agreement.MODULUS)
        for step, total in zip(self.steps, self._totals, strict=True):
            vector = step.run(batch)
            with tf.device(total.device):
                recorded = total.assign_add(tf.cast(vector, tf.float64), read_value=False)
            # The next objective starts only when this one is applied and on record, so that a
            # failure never leaves two of them half done.
            batch = after([recorded], batch)
            go_on &= self._group.backend.goes_on(vector)
        # On a GPU the clock halts the run, and the input only spares it needless updates.
        if delivered.more is not None and self._context.pipeline.source.shards == 1:
            go_on &= delivered.more
        if not (delivered.next_shape and self._shape):
            return go_on, []
        go_on &= tf.reduce_all(delivered.next_shape.sizes == self._shape.sizes)
        if self.depends_on_rows:
            go_on &= tf.reduce_all(delivered.next_shape.rows == self._shape.rows)
        return go_on, list(delivered.next_shape)

    def _take(self, iterator: tf.distribute.DistributedIterator) -> Delivered:
        """Takes the next update's input, and times the wait for it."""
        if internals.is_deterministic():  # TensorFlow then refuses to tell the time.
            return self._context.pipeline.streams.take(iterator, self._shape)
        asked = tf.timestamp()
        with tf.control_dependencies([asked]):
            delivered = self._context.pipeline.streams.take(iterator, self._shape)
        batch, arrived = delivered.batch, delivered.made_at
        if arrived is None:
            with tf.control_dependencies(self._group.parts(batch.more)):
                arrived = tf.timestamp()
            # Otherwise the timestamp could queue behind the update.
            batch = batch._replace(more=after([arrived], batch.more))
        self._waited.assign_add(tf.maximum(arrived - asked, 0), read_value=False)
        return delivered._replace(batch=batch)


class Loops(dict[Hashable, Loop]):
    """The loops that have been traced. Only a TPU has several for one cut of the data."""

    def fitting(self, reader: Reader, trace: Callable[[], Loop], cut: Hashable = None) -> Loop:
        """Returns the loop for the update that `reader` holds next, and traces it if it is new."""
        for with_rows in (False, True):
            if loop := self.get((cut, reader.shape_key(with_rows))):
                return loop
        loop = trace()
        self[cut, reader.shape_key(loop.depends_on_rows)] = loop
        return loop
