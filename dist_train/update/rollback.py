"""Takes back what the forward pass wrote, when an update is skipped or fails."""

from collections.abc import Sequence

import tensorflow as tf

from dist_train.distribute.worker_group import WorkerGroup
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.model.variable_tracker import VariableTracker


class StateRollback:
    """Keeps copies of moving statistics and metrics, as the last whole update left them."""

    def __init__(
        self, analyses: Sequence[GraphAnalysis], tracker: VariableTracker, group: WorkerGroup
    ) -> None:
        written = {id(v): v for each in analyses for v in each.written}
        self._pairs = [(variable, tracker.zeros_like(variable)) for variable in written.values()]
        self._group = group

    def commit(self) -> None:
        """Saves this replica's present values, as the ones to go back to."""
        for variable, saved in self._pairs:
            saved.assign(variable)

    def roll_back(self, unless: tf.Tensor | None = None) -> None:
        """Restores this replica's committed values, except where `unless` is true."""
        for variable, saved in self._pairs:
            variable.assign(saved if unless is None else tf.where(unless, variable, saved))

    def roll_back_all(self) -> None:
        """Restores the committed values on every replica. Call it eagerly."""
        for variable, saved in self._pairs:
            for part, value in zip(
                self._group.parts(variable), self._group.parts(saved), strict=True
            ):
                part.assign(value)
