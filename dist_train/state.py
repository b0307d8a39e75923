"""A run's tensors by name: what checkpoints hold and what a rebuild carries over."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dist_train.errors import UsageError
from dist_train.model import places
from dist_train.model.program import Program
from dist_train.model.workshop import is_per_replica
from dist_train.update.optimizer import Optimizer

WEIGHTS = "model/"
_CHOSEN = ".chosen"  # Beside a learning rate: the value that the task function gave it.


class State:
    """Reads and writes a program's variables in a form that does not depend on the layout.

    Every worker must make the same calls, since some values are spread over all of them.

    Attributes:
        variables: The variables by name.
        owners: For each optimizer slot, the name of the weight that it serves.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._group = program.group
        self._shards: dict[str, Any] = {}
        self._chosen: dict[str, np.ndarray] = {}
        self.owners: dict[str, str] = {}
        self.variables: dict[str, tf.Variable] = {}
        self._name(WEIGHTS, program.weights.items())
        for goal in program.goals:
            self._name(f"objective/{goal.name}/", places.weights(goal.objective.variables).items())
        for name, metric in program.metrics.items():
            self._name(f"metric/{name}/", enumerate(metric.variables))
        named = {id(variable) for variable in self.variables.values()}
        used = {id(variable) for probe in program.probes for variable in probe.captured}
        self._name("other/", enumerate(v for v in program.workshop.made if id(v) in used - named))
        self._fresh = {
            name: self._group.parts(variable)[0].numpy()
            for name, variable in self.variables.items()
            if is_per_replica(variable)
        }

    def add_optimizer(self, goal: str, optimizer: Optimizer) -> None:
        names = {id(variable): name for name, variable in self.variables.items()}
        owners = {id(v): names[id(places.backing(v))] for v in self._program.weights.values()}
        for variable, target in zip(optimizer.variables, optimizer.targets, strict=True):
            owners[id(variable)] = owners[id(target)] = names[id(places.backing(variable))]
        for index, member in enumerate(optimizer.family):
            prefix = f"optimizer/{goal}{f'.{index}' if index else ''}/"
            for kind, (slot, owner) in places.optimizer_variables(member, owners).items():
                self.variables[prefix + kind] = places.backing(slot)
                if owner:
                    self.owners[prefix + kind] = owner
                    if optimizer.shards:
                        self._shards[prefix + kind] = optimizer.shards
                elif kind == "learning_rate":
                    self._chosen[prefix + kind + _CHOSEN] = slot.numpy()
        own = {"nonfinite_streak": optimizer.streak}
        if scaler := optimizer.scaler:
            own |= {"loss_scale": scaler.dynamic_scale, "loss_scale_steps": scaler.step_counter}
        self._name(f"optimizer/{goal}/", own.items())

    @property
    def averages(self) -> dict[str, str]:
        """The slots that hold a weight's moving average, each with that weight."""
        return {
            slot: owner for slot, owner in self.owners.items() if slot.split("/")[2] == "average"
        }

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.variables[self.owners[name] if name in self._shards else name].shape)

    def read(self, name: str) -> Any:
        """One value on the host. Later updates do not change it."""
        variable = self.variables[name]
        if name in self._shards:
            return self._shards[name].read(variable, tf.TensorShape(self.shape(name)))
        parts = self._group.parts(variable)
        if is_per_replica(variable):
            return self._pool(variable, parts, self._fresh[name])
        value = parts[0].read_value()
        with tf.device("/CPU:0"):  # On a CPU this copies nothing until the variable changes.
            return tf.identity(value)

    def write(self, name: str, value: Any) -> None:
        variable = self.variables[name]
        value = np.asarray(value).astype(variable.dtype.as_numpy_dtype, copy=False)
        if name in self._shards:
            self._shards[name].write(variable, value)
            return
        adds_up = is_per_replica(variable) and variable.aggregation == tf.VariableAggregation.SUM
        for replica, part in enumerate(self._group.parts(variable), self._group.first_replica):
            part.assign(self._fresh[name] if adds_up and replica else value)

    def snapshot(self, prefix: str = "") -> dict[str, Any]:
        values = {name: self.read(name) for name in self.variables if name.startswith(prefix)}
        return values if prefix else values | self._chosen

    def restore(self, values: Mapping[str, Any], names: Iterable[str], overlap: bool) -> None:
        """Writes `values` to the variables in `names` that they hold something for.

        With `overlap`, a value of another shape gives the part that both shapes have.
        """
        for name in names:
            if name not in values or self._was_changed(name, values):
                continue
            old, shape = np.asarray(values[name]), self.shape(name)
            if old.shape == shape:
                self.write(name, old)
            elif overlap and old.ndim == len(shape) and not name.startswith("metric/"):
                merged = np.array(self.read(name))
                common = tuple(slice(min(pair)) for pair in zip(old.shape, shape, strict=True))
                merged[common] = old[common]
                self.write(name, merged)

    def differences(self, values: Mapping[str, Any], prefix: str) -> list[str]:
        """How the stored tensors under `prefix` differ from these in names and shapes."""
        here = {name: self.shape(name) for name in self.variables if name.startswith(prefix)}
        there = {
            n: tuple(v.shape)
            for n, v in values.items()
            if n.startswith(prefix) and not n.endswith(_CHOSEN)
        }
        return [
            f"{name}: stored {there.get(name, 'nothing')}, now {here.get(name, 'nothing')}"
            for name in sorted(here.keys() | there.keys())
            if here.get(name) != there.get(name)
        ]

    def given(self, weights: Sequence[Any] | Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Checks a user's new weights, in the model's order or by place, and names them."""
        order = list(self._program.weights)
        if not isinstance(weights, Mapping):
            if len(weights) != len(order):
                raise UsageError(
                    f"weights has {len(weights)} values, but the model has {len(order)}: "
                    f"{', '.join(order)}. Give None for one that should carry over."
                )
            weights = dict(zip(order, weights, strict=True))
        named = {WEIGHTS + place: np.asarray(v) for place, v in weights.items() if v is not None}
        for name, value in named.items():
            if name not in self.variables:
                raise UsageError(
                    f"The model has no weight {name[len(WEIGHTS) :]!r}. It has {', '.join(order)}."
                )
            if value.shape != self.shape(name):
                raise UsageError(
                    f"The value for {name} has shape {value.shape}, but the rebuilt model's is "
                    f"{self.shape(name)}. Give params that produce these shapes."
                )
        return named

    def take_metrics(self) -> dict[str, Any]:
        """Returns the metrics' variables, summed over the replicas, and starts them afresh."""
        values = self.snapshot("metric/")
        for name in values:
            self.write(name, self._fresh.get(name, np.zeros(self.shape(name))))
        return values

    def metric_results(self, values: Mapping[str, Any]) -> dict[str, Any]:
        results: dict[str, Any] = {}
        names = {id(variable): name for name, variable in self.variables.items()}
        for name, metric in self._program.metrics.items():
            result = metric.stateless_result([values[names[id(v.value)]] for v in metric.variables])
            named = result if isinstance(result, Mapping) else {name: result}
            results |= {key: np.asarray(value, float).tolist() for key, value in named.items()}
        return results

    def _name(self, prefix: str, members: Iterable[tuple[Any, Any]]) -> None:
        known = {id(variable) for variable in self.variables.values()}
        for place, variable in members:
            if id(places.backing(variable)) not in known:
                self.variables[f"{prefix}{place}"] = places.backing(variable)

    def _was_changed(self, name: str, values: Mapping[str, Any]) -> bool:
        """A rate that a hook has set carries over, unless the task now asks for another."""
        key = name + _CHOSEN
        return key in self._chosen and not np.array_equal(self._chosen[key], values.get(key, ()))

    def _pool(self, variable: tf.Variable, parts: Sequence[Any], fresh: np.ndarray) -> np.ndarray:
        local = np.stack([part.numpy() for part in parts])
        every = self._group.gather(local).reshape(-1, *local.shape[1:])
        if variable.aggregation == tf.VariableAggregation.SUM:
            # What a replica starts from counts once, as it would on one device.
            pooled = every[0] + np.sum(every[1:], axis=0, where=every[1:] != fresh)
        else:
            pooled = (
                every.mean(0) if variable.aggregation == tf.VariableAggregation.MEAN else every[0]
            )
        return np.asarray(pooled).astype(local.dtype)
