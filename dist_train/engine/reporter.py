"""Turns the sums of a run's losses, and the state of its metrics, into named scores."""

import collections
from collections.abc import Mapping

import numpy as np

from dist_train.engine.metric_state import MetricState, Values
from dist_train.storage.progress import Window

Scores = dict[str, float | list[float]]


class Reporter:
    """Reports each objective's loss and every metric, over the updates since the last record."""

    def scores(
        self, metrics: MetricState, window: Window, values: Values, training: bool
    ) -> Scores:
        """Returns the losses in `window`, and the metrics' results when they hold `values`."""
        found = []
        for name, metric in metrics.by_name.items():
            result = metrics.under(values, metric.result, [name])
            named = result if isinstance(result, Mapping) else {name: result}
            found += [(name, key, np.asarray(v, float).tolist()) for key, v in named.items()]
        # A metric that returns a dict is reported by its keys, and its name where those clash.
        counts = collections.Counter(["loss", *(key for _, key, _ in found)])
        results = {
            key if counts[key] == 1 or key == name else f"{name}_{key}": value
            for name, key, value in found
        }
        return {**window.losses(), **results}

    def values_to_record(self, metrics: MetricState) -> Values:
        """Returns the metrics' state for a training record. The next record starts afresh."""
        return metrics.take()

    def set_aside(self, metrics: MetricState) -> Values:
        """Resets the metrics for an evaluation, and returns their state in training."""
        return metrics.take()
