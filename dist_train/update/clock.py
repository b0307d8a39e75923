"""The step count on each device, and the step after which updates have no effect."""

import tensorflow as tf

from dist_train.model.variable_tracker import VariableTracker


class Clock:
    """Lets an epoch's end or a divergence land on the right update without the host knowing.

    The host may already have queued later updates. Those run, change nothing and report nothing.
    Every method runs in a replica.
    """

    def __init__(self, tracker: VariableTracker) -> None:
        self.step = tracker.variable(0, tf.int64)
        self._last_step = tracker.variable(0, tf.int64)

    def start(self, step: tf.Tensor, count: tf.Tensor) -> None:
        """Lets the `count` updates from `step` on take effect."""
        self.step.assign(step)
        self._last_step.assign(step + count - 1)

    def is_running(self) -> tf.Tensor:
        return self.step.read_value() <= self._last_step.read_value()

    def tick(self, halt: tf.Tensor, update_is_whole: bool) -> None:
        """Ends one objective's part of an update. With `halt`, that update is the last."""
        step, last = self.step.read_value(), self._last_step.read_value()
        self._last_step.assign(tf.where(halt, tf.minimum(step, last), last))
        if update_is_whole:
            self.step.assign(step + 1)
