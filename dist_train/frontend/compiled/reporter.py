"""Reports a compiled model's scores as `fit` does."""

import keras
import numpy as np

from dist_train.engine.metric_state import MetricState, Values
from dist_train.engine.reporter import Reporter, Scores
from dist_train.frontend.compiled.logs import Logs
from dist_train.storage.progress import Window


class KerasReporter(Reporter):
    """The step names its own logs, and they run from the start of the epoch.

    Attributes:
        evaluations: The logs and the metrics' state of each evaluation since this was cleared.
    """

    def __init__(self, model: keras.Model, training: Logs, evaluation: Logs) -> None:
        self._model, self._logs = model, {True: training, False: evaluation}
        self.evaluations: list[tuple[Scores, Values]] = []

    def scores(
        self, metrics: MetricState, window: Window, values: Values, training: bool
    ) -> Scores:
        logs = self.logs(metrics, values, training)
        if not training:
            self.evaluations.append((logs, values))
        elif window.skipped and window.skipped == window.updates and not logs.get("loss"):
            logs |= dict.fromkeys(logs, float("nan"))  # No update has reached the metrics.
        return {"loss": window.losses()["loss"], **logs}

    def logs(self, metrics: MetricState, values: Values, training: bool) -> Scores:
        """Returns what Keras would hand the callbacks."""
        found = metrics.under(values, lambda: self._logs[training].read(training))
        return {name: np.asarray(value, float).tolist() for name, value in found.items()}

    def values_to_record(self, metrics: MetricState) -> Values:
        return metrics.values()

    def set_aside(self, metrics: MetricState) -> Values:
        values = metrics.values()
        metrics.change(values, self._model.reset_metrics)
        return values
