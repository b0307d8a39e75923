"""The variables that each replica keeps for itself, and how their copies merge into one value."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf

from dist_train.distribute.local_context import LocalReplicaContext
from dist_train.model import paths
from dist_train.model.variable_tracker import VariableTracker

Values = dict[int, np.ndarray]  # The value over all replicas of each metric variable, by `id`.
_Read = TypeVar("_Read")


def _sum(copies: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    """Adds the copies. The value that they started from counts once, as on one device."""
    moved = copies[1:] != fresh
    return copies[0] + np.subtract(copies[1:], fresh, where=moved, out=0.0 * moved).sum(0)


# A merge rule takes the copies, as [replica, ...], and the value that each copy started from.
_MERGE: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "sum": _sum,
    "mean": _sum,  # The update has averaged the changes, and given them to the first replica.
    "max": lambda copies, _: copies.max(0),
    "min": lambda copies, _: copies.min(0),
    "first": lambda copies, _: copies[0],
    "average": lambda copies, _: copies.mean(0),
}


class MetricState:
    """Reads and resets a program's metrics. Every worker must make the same calls."""

    def __init__(self, metrics: Mapping[str, keras.Metric], tracker: VariableTracker) -> None:
        self.by_name, self._group, self._tracker = metrics, tracker.group, tracker
        self.restart()

    def restart(self) -> None:
        """Takes the variables' present values as those that every replica starts from."""
        self._fresh: dict[int, np.ndarray] = {}
        self.register_new()

    def register_new(self) -> None:
        """Registers the metrics' variables. A new metric must not have been updated yet."""
        self._owned = {name: paths.metric_variables(m) for name, m in self.by_name.items()}
        self._variables = {id(v): v for of_metric in self._owned.values() for v in of_metric}
        self._of_metrics = set(self._variables)
        for variable in filter(self._tracker.is_per_replica, self._tracker.made):
            if self._tracker.loan:  # A script may keep one elsewhere, and must get it back merged.
                self._variables[id(variable)] = variable
            first = self._group.parts(variable)[0]
            self._fresh.setdefault(id(variable), np.asarray(first.numpy()))

    def read(self, variable: tf.Variable) -> np.ndarray:
        """Returns a variable's value over all replicas."""
        if id(variable) not in self._fresh:
            return np.asarray(self._group.parts(variable)[0].numpy())
        merged = _MERGE[self._rule(variable)](self._copies(variable), self._fresh[id(variable)])
        return np.asarray(merged).astype(variable.dtype.as_numpy_dtype)

    def unmerged(self, variable: tf.Variable) -> np.ndarray | None:
        """Returns a variable's copies as [replica, ...], if `write` would not give them back."""
        if self._group.replicas == 1 or id(variable) not in self._fresh:
            return None
        copies = self._copies(variable).astype(variable.dtype.as_numpy_dtype)
        is_spread = (copies[1:] != self._fresh[id(variable)]).any()
        return copies if is_spread and _MERGE[self._rule(variable)] is _sum else None

    def write(self, variable: tf.Variable, value: np.ndarray) -> None:
        """Sets the copies of a variable so that `read` gives `value`."""
        adds_up = id(variable) in self._fresh and _MERGE[self._rule(variable)] is _sum
        for replica, part in enumerate(self._group.parts(variable), self._group.first_replica):
            part.assign(self._fresh[id(variable)] if adds_up and replica else value)

    def values(self) -> Values:
        return {key: self.read(variable) for key, variable in self._variables.items()}

    def put(self, values: Mapping[int, np.ndarray]) -> None:
        for key, value in values.items():
            self.write(self._variables[key], value)

    def take(self) -> Values:
        """Returns `values()`, and starts the metrics afresh."""
        values = self.values()
        self.put(
            {key: self._fresh.get(key, np.zeros_like(values[key])) for key in self._of_metrics}
        )
        for name, metric in self.by_name.items():
            if paths.resets_itself(metric):
                self.change(values, metric.reset_state, [name])
        return values

    def change(
        self, values: Values, method: Callable[[], object], names: Iterable[str] | None = None
    ) -> None:
        """Leaves the metrics, or those in `names`, with what `method` makes of `values`."""
        with self._holding(self.by_name if names is None else names, values) as copies:
            method()
            changed = {key: copy.numpy() for key, copy in copies.items()}
        self.put(changed)

    def under(
        self, values: Values, read: Callable[[], _Read], names: Iterable[str] | None = None
    ) -> _Read:
        """Returns what `read` returns while the metrics, or those in `names`, hold `values`."""
        metrics = self.by_name if names is None else {name: self.by_name[name] for name in names}
        raw = [
            name
            for name, metric in metrics.items()
            if len(self._owned[name]) > len(metric.variables)
        ]
        held = [(v, values[id(v.value)]) for each in metrics.values() for v in each.variables]
        with (
            self._holding(raw, values) if raw else contextlib.nullcontext(),
            tf.device(self._group.host),
            keras.StatelessScope(held),
        ):
            # A result may be a variable itself, which has to be read while it holds the value.
            return keras.tree.map_structure(keras.ops.convert_to_numpy, read())

    @contextlib.contextmanager
    def _holding(self, names: Iterable[str], values: Values) -> Iterator[dict[int, tf.Variable]]:
        """Lets metrics' own methods work on `values`, in the first copies of their variables."""
        copies = {id(v): self._group.parts(v)[0] for name in names for v in self._owned[name]}
        before = {key: copy.read_value() for key, copy in copies.items()}
        local = LocalReplicaContext(self._group.strategy, self._group.first_replica)
        try:
            for key, copy in copies.items():
                copy.assign(values[key])
            with self._group.strategy.scope(), local, tf.device(self._group.host):
                yield copies
        finally:
            for key, copy in copies.items():
                copy.assign(before[key])

    def _copies(self, variable: tf.Variable) -> np.ndarray:
        local = np.stack([part.numpy() for part in self._group.parts(variable)])
        return self._group.gather(local).reshape(-1, *local.shape[1:])

    def _rule(self, variable: tf.Variable) -> str:
        return self._tracker.merges.get(id(variable), "sum")
