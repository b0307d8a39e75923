"""The step count on each device, and the step after which updates have no effect."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from dist_train.compat import internals
from dist_train.model.variable_tracker import VariableTracker


class Clock:
    """An on-device step counter, which halts the loop when an epoch ends or the run diverges.

    The host may already have queued later updates. Those run, change nothing and report nothing.
    Every method but `has_applied` and `ignore_nonfinite` runs in a replica.
    """

    def __init__(self, tracker: VariableTracker) -> None:
        self.step = tracker.variable(0, tf.int64)
        self._last_step = tracker.variable(0, tf.int64)
        self._marks = tracker.variable(0, tf.int64)  # One as an apply begins, and one as it ends.
        self._stops_at_fault = tracker.variable(1, tf.int64)
        self._group = tracker.group

    def start(self, step: tf.Tensor, count: tf.Tensor) -> None:
        """Lets the `count` updates from `step` on take effect."""
        self.step.assign(step)
        self._last_step.assign(step + count - 1)
        self._marks.assign(0)

    @contextlib.contextmanager
    def applying(self, buffers: list[tf.Tensor]) -> Iterator[None]:
        """Starts the block once the reduced `buffers` are there, and marks its start and end."""
        mark, graph = tf.cast(self.is_running(), tf.int64), tf.compat.v1.get_default_graph()
        # Waiting for a call that has been inlined would wait for its effects, and not its results.
        with tf.control_dependencies(list(map(tf.identity, buffers))):
            begun = self._marks.assign_add(mark)
        earlier = len(graph.get_operations())
        with tf.control_dependencies([begun]):
            yield
        with tf.control_dependencies(internals.stateful(graph.get_operations()[earlier:])):
            self._marks.assign_add(mark)

    def has_applied(self, count: int) -> bool:
        """Returns whether each replica has finished `count` applies and begun no other."""
        return all(part.numpy() == 2 * count for part in self._group.parts(self._marks))

    def stops_at_fault(self) -> tf.Tensor:
        """Returns whether a non-finite update is to halt the loop, so that it can be examined."""
        return self._stops_at_fault.read_value() > 0

    def ignore_nonfinite(self) -> None:
        for part in self._group.parts(self._stops_at_fault):
            part.assign(0)

    def is_running(self) -> tf.Tensor:
        return self.step.read_value() <= self._last_step.read_value()

    def tick(self, halt: tf.Tensor, ends_update: bool) -> None:
        """Ends one objective's part of an update. With `halt`, that update is the last."""
        step, last = self.step.read_value(), self._last_step.read_value()
        self._last_step.assign(tf.where(halt, tf.minimum(step, last), last))
        if ends_update:
            self.step.assign(step + 1)
