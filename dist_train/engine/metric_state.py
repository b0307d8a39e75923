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
from dist_train.storage.progress import Window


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


class MetricState:
    """Reads, resets and scores a task's metrics. Every worker must make the same calls."""

    def __init__(self, built: BuiltTask) -> None:
        self._built, self._group, self._tracker = built, built.group, built.tracker
        self._fresh: dict[int, np.ndarray] = {}
        self.take_in()

    def take_in(self) -> None:
        """Starts to look after the task's metrics. Those that are new must be unused."""
        self._metrics = self._built.metrics
        self._owned = {name: paths.metric_variables(m) for name, m in self._metrics.items()}
        self._variables = {id(v): v for own in self._owned.values() for v in own}
        for variable in filter(self._tracker.is_per_replica, self._tracker.made):
            first = self._group.parts(variable)[0]
            self._fresh.setdefault(id(variable), np.asarray(first.numpy()))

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

    def scores(
        self, window: Window, values: Mapping[int, np.ndarray], training: bool
    ) -> dict[str, Any]:
        """The losses in `window`, and the metrics' results when they hold `values`."""
        if self._built.task.is_compiled:
            return {"loss": window.losses()["loss"]} | self.logs(values, training)
        return window.losses() | self._results(values)

    def logs(self, values: Mapping[int, np.ndarray], training: bool) -> dict[str, Any]:
        """What Keras would hand a compiled model's callbacks."""
        logs = (self._built.objectives if training else self._built.evaluated)[-1].logs
        assert logs
        found = self._under(self._metrics, values, lambda: logs.read(training))
        return {name: np.asarray(value, float).tolist() for name, value in found.items()}

    def _results(self, values: Mapping[int, np.ndarray]) -> dict[str, Any]:
        """A metric that returns a dict is reported by its keys, and its name where those clash."""
        found = []
        for name, metric in self._metrics.items():
            result = self._under({name: metric}, values, metric.result)
            named = result if isinstance(result, Mapping) else {name: result}
            found += [(name, key, np.asarray(v, float).tolist()) for key, v in named.items()]
        counts = collections.Counter(["loss", *(key for _, key, _ in found)])
        return {
            key if counts[key] == 1 or key == name else f"{name}_{key}": value
            for name, key, value in found
        }

    def _under(
        self,
        metrics: Mapping[str, keras.Metric],
        values: Mapping[int, Any],
        read: Callable[[], Any],
    ) -> Any:
        """What `read` returns while `metrics` hold `values`."""
        with contextlib.ExitStack() as stack:
            for name, metric in metrics.items():
                if len(self._owned[name]) > len(metric.variables):
                    stack.enter_context(self._holding(name, values))
            stack.enter_context(tf.device(self._group.host))
            held = [(v, values[id(v.value)]) for each in metrics.values() for v in each.variables]
            stack.enter_context(keras.StatelessScope(held))
            # A result may be a variable itself, which has to be read while it holds the value.
            return keras.tree.map_structure(keras.ops.convert_to_numpy, read())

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
        return self._tracker.merges.get(id(variable), "sum")
