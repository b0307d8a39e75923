"""The variables that each replica keeps for itself, and how their copies merge into one value."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dist_train.distribute.local_context import LocalReplicaContext
from dist_train.model import paths
from dist_train.model.built_task import BuiltTask


def _sum(copies: np.ndarray, fresh: np.ndarray) -> Any:
    """What the replicas start from counts once, as it would on one device."""
    moved = copies[1:] != fresh
    return copies[0] + np.subtract(copies[1:], fresh, where=moved, out=0.0 * moved).sum(0)


# A merge rule takes the copies, as [replica, ...], and the value that each copy started from.
_MERGE: dict[str, Callable[[np.ndarray, np.ndarray], Any]] = {
    "sum": _sum,
    "mean": _sum,  # The update has averaged the changes, and given them to the first replica.
    "max": lambda copies, _: copies.max(0),
    "min": lambda copies, _: copies.min(0),
    "first": lambda copies, _: copies[0],
    "average": lambda copies, _: copies.mean(0),
}
_DECLARED = {
    tf.VariableAggregation.MEAN: "average",
    tf.VariableAggregation.ONLY_FIRST_REPLICA: "first",
}


class MetricState:
    """Reads, resets and scores a task's metrics. Every worker must make the same calls."""

    def __init__(self, built: BuiltTask) -> None:
        self._metrics = built.metrics
        self._group, self._tracker = built.group, built.tracker
        self._owned = {name: paths.metric_variables(m) for name, m in built.metrics.items()}
        self._variables = {id(v): v for own in self._owned.values() for v in own}
        self._fresh = {
            id(variable): np.asarray(self._group.parts(variable)[0].numpy())
            for variable in built.tracker.made
            if built.tracker.is_per_replica(variable)
        }

    def read(self, variable: tf.Variable) -> np.ndarray:
        """A variable's value over all replicas."""
        local = np.stack([part.numpy() for part in self._group.parts(variable)])
        if id(variable) not in self._fresh:
            return np.asarray(local[0])
        copies = self._group.gather(local).reshape(-1, *local.shape[1:])
        merged = _MERGE[self._rule(variable)](copies, self._fresh[id(variable)])
        return np.asarray(merged).astype(local.dtype)

    def write(self, variable: tf.Variable, value: np.ndarray) -> None:
        """Sets the copies of a variable so that `read` gives `value`."""
        adds_up = id(variable) in self._fresh and _MERGE[self._rule(variable)] is _sum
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
        fresh = {key: self._fresh.get(key, np.zeros_like(v)) for key, v in values.items()}
        for name, metric in self._metrics.items():
            if paths.resets_itself(metric):
                with self._holding(name, values) as copies:
                    metric.reset_state()
                    fresh |= {key: copy.numpy() for key, copy in copies.items()}
        self.put(fresh)
        return values

    def results(self, values: Mapping[int, np.ndarray]) -> dict[str, Any]:
        """A metric that returns a dict is reported by its keys, and its name where those clash."""
        found = []
        for name, metric in self._metrics.items():
            result = self._result(name, metric, values)
            named = result if isinstance(result, Mapping) else {name: result}
            found += [(name, key, np.asarray(v, float).tolist()) for key, v in named.items()]
        counts = collections.Counter(["loss", *(key for _, key, _ in found)])
        return {
            key if counts[key] == 1 or key == name else f"{name}_{key}": value
            for name, key, value in found
        }

    def _result(self, name: str, metric: keras.Metric, values: Mapping[int, np.ndarray]) -> Any:
        with contextlib.ExitStack() as stack:
            if len(self._owned[name]) > len(metric.variables):
                stack.enter_context(self._holding(name, values))
            stack.enter_context(tf.device(self._group.host))
            stack.enter_context(
                keras.StatelessScope([(v, values[id(v.value)]) for v in metric.variables])
            )
            # A result may be a variable itself, which has to be read while it holds the value.
            return tf.nest.map_structure(keras.ops.convert_to_numpy, metric.result())

    @contextlib.contextmanager
    def _holding(self, name: str, values: Mapping[int, np.ndarray]) -> Iterator[dict[int, Any]]:
        """Lets a metric's own methods work on `values`, in the first copies of its variables."""
        copies = {id(variable): self._group.parts(variable)[0] for variable in self._owned[name]}
        before = {key: copy.numpy() for key, copy in copies.items()}
        local = LocalReplicaContext(self._group.strategy, self._group.first_replica)
        try:
            for key, copy in copies.items():
                copy.assign(values[key])
            with self._group.strategy.scope(), local, tf.device(self._group.host):
                yield copies
        finally:
            for key, copy in copies.items():
                copy.assign(before[key])

    def _rule(self, variable: tf.Variable) -> str:
        return self._tracker.merges.get(id(variable)) or _DECLARED.get(variable.aggregation, "sum")
