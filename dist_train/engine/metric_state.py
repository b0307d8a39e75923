"""The variables that each replica keeps for itself, and how their copies merge into one value."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dist_train.model import paths
from dist_train.model.built_task import BuiltTask
from dist_train.model.variable_tracker import is_per_replica

_SUM = tf.VariableAggregation.SUM
# A merge rule takes the copies, as [replica, ...], and the value that each copy started from.
_MERGE: dict[Any, Callable[[np.ndarray, np.ndarray], Any]] = {
    # What the replicas start from counts once, as it would on one device.
    _SUM: lambda copies, fresh: copies[0] + np.sum(copies[1:], 0, where=copies[1:] != fresh),
    tf.VariableAggregation.MEAN: lambda copies, _: copies.mean(0),
}


class MetricState:
    """Reads, resets and scores a task's metrics. Every worker must make the same calls."""

    def __init__(self, built: BuiltTask) -> None:
        self._metrics = built.metrics
        self._group = built.group
        owned = [paths.backing(v) for metric in built.metrics.values() for v in metric.variables]
        self._variables = {id(variable): variable for variable in owned}
        self._fresh = {
            id(variable): self._group.parts(variable)[0].numpy()
            for variable in built.tracker.made
            if is_per_replica(variable)
        }

    def read(self, variable: tf.Variable) -> np.ndarray:
        """A variable's value over all replicas."""
        local = np.stack([part.numpy() for part in self._group.parts(variable)])
        if not is_per_replica(variable):
            return np.asarray(local[0])
        copies = self._group.gather(local).reshape(-1, *local.shape[1:])
        merge = _MERGE.get(variable.aggregation, lambda copies, _: copies[0])
        return np.asarray(merge(copies, self._fresh[id(variable)])).astype(local.dtype)

    def write(self, variable: tf.Variable, value: np.ndarray) -> None:
        """Sets the copies of a variable so that `read` gives `value`."""
        adds_up = is_per_replica(variable) and variable.aggregation == _SUM
        for replica, part in enumerate(self._group.parts(variable), self._group.first_replica):
            part.assign(self._fresh[id(variable)] if adds_up and replica else value)

    def values(self) -> dict[int, np.ndarray]:
        return {key: self.read(variable) for key, variable in self._variables.items()}

    def put(self, values: Mapping[int, np.ndarray]) -> None:
        for key, value in values.items():
            self.write(self._variables[key], value)

    def take(self) -> dict[int, np.ndarray]:
        """Returns `values()`, and starts the metrics afresh."""
        values = self.values()
        self.put({key: self._fresh.get(key, np.zeros_like(v)) for key, v in values.items()})
        return values

    def results(self, values: Mapping[int, np.ndarray]) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            with tf.device(self._group.host):
                result = metric.stateless_result([values[id(v.value)] for v in metric.variables])
            named = result if isinstance(result, Mapping) else {name: result}
            results |= {key: np.asarray(value, float).tolist() for key, value in named.items()}
        return results
