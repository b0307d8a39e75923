"""The compiled loop: many updates per call of one `tf.function`, on any strategy."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dist_train.data.shares import Share
from dist_train.progress import Window
from dist_train.update.accumulate import Accumulator
from dist_train.update.apply import Tally
from dist_train.update.sums import Packer


@dataclasses.dataclass(frozen=True)
class Stage:
    """One objective's part of an update. In evaluation, `finish` only reports."""

    accumulate: Accumulator
    packer: Packer
    finish: Callable[[list[tf.Tensor], list[Any]], tf.Tensor]

    def run(self, strategy: tf.distribute.Strategy, share: Share, step: tf.Tensor) -> tf.Tensor:
        """Accumulates on each replica, reduces once, applies once, and returns the tally."""

        def conclude(buffers: list[tf.Tensor], rows: list[Any]) -> tf.Tensor:
            return self.finish(*self.packer.reduce(buffers, rows))

        def update(share: Share, step: tf.Tensor) -> tf.Tensor:
            return conclude(*self.accumulate(share, step))

        if self.accumulate.in_lockstep:
            tallies = strategy.run(conclude, self.accumulate.lockstep(share, step))
        else:
            tallies = strategy.run(update, (share, step))
        first, *others = strategy.experimental_local_results(tallies)
        with tf.control_dependencies(others):
            return tf.identity(first)


class Loop:
    """Runs stages over a distributed iterator.

    Progress is kept in variables on the host rather than returned, so that it is known
    even after a call has run out of memory.

    Attributes:
        function: Takes the iterator and a count. It stops early when the epoch ends or
            the run diverges.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        stages: Sequence[Stage],
        iterator_spec: tf.TypeSpec,
        on_entry: Callable[[], None] | None = None,
    ) -> None:
        self.stages = stages
        self._strategy = strategy
        self._on_entry = on_entry
        sizes = [Tally.size(len(stage.accumulate.probe.terms)) for stage in stages]
        with tf.device("/CPU:0"):
            self._start = tf.Variable([0, 0], dtype=tf.int64, trainable=False)
            self._waited = tf.Variable(0.0, dtype=tf.float64, trainable=False)
            self._tallies = [tf.Variable(np.zeros(size), trainable=False) for size in sizes]
        signature = [iterator_spec, tf.TensorSpec([], tf.int64)]
        self.function = tf.function(self._loop, input_signature=signature, autograph=False)

    def run(self, iterator: Any, count: int, step: int, stages_done: int = 0) -> None:
        """Makes up to `count` updates from `step` on. The first skips `stages_done` stages."""
        self._start.assign([step, stages_done])
        for total in (self._waited, *self._tallies):
            total.assign(np.zeros(total.shape))
        self.function(iterator, tf.constant(count, tf.int64))

    def tallies(self, window: Window) -> list[Tally]:
        """What the last call did, for each stage. Its losses are added to `window`."""
        tallies = [Tally.of(tally.numpy()) for tally in self._tallies]
        for stage, tally in zip(self.stages, tallies, strict=True):
            probe, sums = stage.accumulate.probe, zip(tally.totals, tally.weights, strict=True)
            terms = dict(zip(probe.terms, sums, strict=True))
            window.add(probe.goal.name, terms | {"(penalty)": (tally.penalty, tally.counted)})
        return tallies

    def seconds_waited(self) -> float:
        """How long the last call stood waiting for input."""
        return float(self._waited.numpy())

    def _next(self, iterator: Any, step: tf.Tensor) -> tuple[Share, tf.Tensor]:
        """Takes the next share, and times the wait for it."""
        with tf.device(self._waited.device):
            asked = tf.timestamp()
        with tf.control_dependencies([asked]):
            share: Share = iterator.get_next()
        arrived = self._strategy.experimental_local_results(share.more)
        with tf.device(self._waited.device), tf.control_dependencies(arrived):
            waited = tf.timestamp() - asked
            self._waited.assign_add(waited, read_value=False)
        with tf.control_dependencies([waited]):  # Or the clock could queue behind the update.
            return share, tf.identity(step)

    def _run_stage(self, index: int, share: Share, step: tf.Tensor) -> tf.Tensor:
        """Returns a number above 0 if the loop should end after this update."""
        vector = self.stages[index].run(self._strategy, share, step)
        counted = self._tallies[index].assign_add(tf.cast(vector, tf.float64), read_value=False)
        with tf.control_dependencies([counted]):
            tally = Tally.of(vector)
            return tally.ended + tally.diverged

    def _loop(self, iterator: Any, count: tf.Tensor) -> None:
        first_step, stages_done = tf.unstack(self._start.read_value())
        if self._on_entry:
            self._strategy.run(self._on_entry)

        def update(done: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            share, step = self._next(iterator, first_step + done)
            halt = tf.zeros([])
            for index in range(len(self.stages)):
                run = functools.partial(self._run_stage, index, share, step)
                if len(self.stages) == 1:
                    halt = run()
                    continue
                # A branch also holds a stage back until the one before it is whole.
                due = ((done > 0) | (index >= stages_done)) & (halt >= 0)
                halt += tf.cond(due, run, lambda: tf.zeros([]))
            return done + 1, halt

        tf.while_loop(
            lambda done, halt: (done < count) & (halt == 0),
            update,
            (tf.zeros([], tf.int64), tf.zeros([])),
            parallel_iterations=1,
        )
