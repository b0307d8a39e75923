"""A run's tensors by name: what checkpoints hold and what a rebuild carries over."""

import functools
import re
from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from dist_train.compat.tensor_types import ModelParts, Variable
from dist_train.engine import frozen
from dist_train.engine.metric_state import MetricState
from dist_train.engine.program import Program
from dist_train.errors import UsageError
from dist_train.model import layers, paths
from dist_train.rewrites.sharding.optimizer_shards import ShardedOptimizer
from dist_train.rewrites.sharding.split import SplitVariables
from dist_train.storage.frozen_stores import Frozen
from dist_train.update.optimizer import Optimizer

WEIGHTS = "model/"
_CHOSEN = ".chosen"  # Beside a learning rate: the value that the task function gave it.
_COPIES = ".copies"  # Beside a metric's sum: each replica's part, so that a resume rounds alike.
_START_STEP = ".born"  # Beside a weight whose optimizer slots began in mid-run: at which update.
_UNNAMED_STATE = re.compile(r"optimizer/[^/]+/variable")


class NamedVariables:
    """Reads and writes a task's variables in a form that does not depend on the layout.

    Every worker must make the same calls, since some values are spread over all of them.

    Attributes:
        variables: The variables by name.
        owners: For each optimizer slot, the name of the weight that it serves.
    """

    def __init__(self, program: Program, metrics: MetricState, weights: SplitVariables) -> None:
        self._metrics = metrics
        self._program = program
        self._group = program.group
        self._weights, self._slots = weights, list[SplitVariables]()
        self._chosen: dict[str, np.ndarray] = {}
        # Each holds an optimizer, the position of a weight in it, and that weight's name.
        self._slot_starts: dict[str, tuple[Optimizer, int, str]] = {}
        self.owners: dict[str, str] = {}
        self.variables: dict[str, tf.Variable] = {}
        self._name(WEIGHTS, program.weights.items())
        for objective in program.objectives:
            self._name(f"objective/{objective.name}/", objective.named_variables.items())
        for name, metric in program.metrics.items():
            self._name(f"metric/{name}/", enumerate(metric.variables))
        named = {id(variable) for variable in self.variables.values()}
        for objective in program.objectives + program.applied:
            named.update(id(variable.value) for variable in objective.optimizer_variables)
        used = {id(variable) for analysis in program.analyses for variable in analysis.captured}
        self._name("other/", enumerate(v for v in program.tracker.made if id(v) in used - named))

    def add_optimizer(self, objective: str, optimizer: Optimizer) -> set[str]:
        """Names an optimizer's variables, once. Returns the names of those with no history."""
        before = set(self.variables)
        if isinstance(optimizer, ShardedOptimizer):
            self._slots.append(optimizer.slots)
        if any(optimizer.inner is known.inner for known, *_ in self._slot_starts.values()):
            return set()
        names = {id(variable): name for name, variable in self.variables.items()}
        owners = {id(v): names[id(paths.backing(v))] for v in self._program.weights.values()}
        for variable, target in zip(optimizer.variables, optimizer.targets, strict=True):
            owners[id(variable)] = owners[id(target)] = names[id(paths.backing(variable))]
        for position, variable in enumerate(optimizer.variables):
            weight = owners[id(variable)]
            self._slot_starts[f"optimizer/{objective}/{weight}{_START_STEP}"] = (
                optimizer,
                position,
                weight,
            )
        for index, member in enumerate(optimizer.family):
            prefix = f"optimizer/{objective}{f'.{index}' if index else ''}/"
            for kind, (slot, owner) in paths.optimizer_variables(member, owners).items():
                self.variables[prefix + kind] = paths.backing(slot)
                if owner:
                    self.owners[prefix + kind] = owner
                elif kind == "learning_rate":
                    self._chosen[prefix + kind + _CHOSEN] = self._program.given_rates.get(
                        id(paths.backing(slot)), slot.numpy()
                    )
        scalars = {"nonfinite_streak": optimizer.streak}
        if scaler := optimizer.scaler:
            scalars |= {"loss_scale": scaler.dynamic_scale, "loss_scale_steps": scaler.step_counter}
        self._name(f"optimizer/{objective}/", scalars.items())
        return set() if optimizer.has_history else self.variables.keys() - before

    def note_rates(self, given: Mapping[int, np.ndarray]) -> None:
        """Takes the `given_rates` of a later run on the same variables."""
        for key in self._chosen:
            variable = self.variables[key.removesuffix(_CHOSEN)]
            self._chosen[key] = given.get(id(variable), variable.numpy())

    @property
    def model(self) -> ModelParts:
        return self._program.task.model

    def split(self) -> None:
        """Moves any sharded state to the replicas, for the compiled loop."""
        for each in (self._weights, *self._slots):
            each.split()

    def join(self, with_slots: bool = False) -> None:
        """Makes any sharded weights whole on the host, for other code. Every worker must call."""
        for each in (self._weights, *(self._slots if with_slots else ())):
            each.join()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.variables[name].shape)

    def read(self, name: str) -> tf.Tensor | np.ndarray:
        """Returns one variable's value on the host. Later updates do not change it."""
        self.join(with_slots=name in self.owners)
        variable = self.variables[name]
        if self._program.tracker.is_per_replica(variable):
            return self._metrics.read(variable)
        value = self._group.parts(variable)[0].read_value()
        with tf.device(self._group.host):
            return tf.identity(value)  # On a CPU this copies nothing until the variable changes.

    def write(self, name: str, value: np.ndarray | tf.Tensor) -> None:
        self.join(with_slots=name in self.owners)
        variable = self.variables[name]
        value = np.asarray(value).astype(variable.dtype.as_numpy_dtype, copy=False)
        self._metrics.write(variable, value)

    def frozen(self) -> dict[str, Frozen]:
        """Returns the weights that no update changes, if they are worth storing apart."""
        self.join()
        program, group = self._program, self._group
        changed = {id(v) for analysis in program.analyses for v in analysis.written}
        changed |= {id(self.variables[weight]) for *_, weight in self._slot_starts.values()}
        unchanged = {
            name: variable
            for name, variable in self.variables.items()
            if name.startswith(WEIGHTS) and id(variable) not in changed
            if variable.dtype.is_numeric and not program.tracker.is_per_replica(variable)
        }
        if (
            sum(v.shape.num_elements() * v.dtype.size for v in unchanged.values())
            < frozen.LEAST_BYTES
        ):
            return {}
        return {
            name: Frozen(frozen.fingerprint(variable, group), functools.partial(self.read, name))
            for name, variable in unchanged.items()
        }

    def snapshot(self, without: Container[str] = ()) -> dict[str, tf.Tensor | np.ndarray]:
        slot_start_steps = {
            name: optimizer.slot_start_steps[n]
            for name, (optimizer, n, _) in self._slot_starts.items()
        }
        late = {
            name: np.int64(start_step)
            for name, start_step in slot_start_steps.items()
            if start_step
        }
        values = {name: self.read(name) for name in self.variables if name not in without}
        return values | self._chosen | late

    def unmerged(self) -> dict[str, np.ndarray]:
        """Returns each replica's part of the metrics, for a resume on as many replicas."""
        copies = {name: self._metrics.unmerged(v) for name, v in self.variables.items()}
        return {name + _COPIES: each for name, each in copies.items() if each is not None}

    def restore_slot_start_steps(
        self, values: Mapping[str, np.ndarray], replaced: Container[str]
    ) -> None:
        """Sets the update at which each weight's slots began: as stored, or now if they are new."""
        slots: dict[str, list[str]] = {}
        for slot, weight in self.owners.items():
            slots.setdefault(weight, []).append(slot)
        now = {id(each): each.updates for each in {each for each, *_ in self._slot_starts.values()}}
        for name, (optimizer, position, weight) in self._slot_starts.items():
            of_weight = slots.get(weight, ())
            is_known = optimizer.has_history or any(slot in values for slot in of_weight)
            is_fresh = of_weight and (weight in replaced or not is_known)
            optimizer.slot_start_steps[position] = (
                now[id(optimizer)] if is_fresh else int(values.get(name, 0))
            )

    def refresh_layers(self) -> None:
        """Lets layers derive their state from the weights. Call it after writing weights."""
        self.join()
        with tf.device(self._group.host):
            layers.refresh(self._program.task.model)

    def restore(self, values: Mapping[str, np.ndarray], names: Iterable[str]) -> None:
        """Writes `values` to the variables in `names` that they hold something for.

        A value of another shape gives the part that both shapes have.
        """
        for name in names:
            if name not in values or self._was_changed(name, values):
                continue
            old, shape = np.asarray(values[name]), self.shape(name)
            if np.shape(copies := values.get(name + _COPIES, ())) == (self._group.replicas, *shape):
                parts = self._group.parts(self.variables[name])
                for replica, part in enumerate(parts, self._group.first_replica):
                    part.assign(copies[replica])
            elif old.shape == shape:
                self.write(name, old)
            elif old.ndim == len(shape) and not name.startswith("metric/"):
                merged = np.array(self.read(name))
                common = tuple(slice(min(pair)) for pair in zip(old.shape, shape, strict=True))
                merged[common] = old[common]
                self.write(name, merged)

    def differences(self, values: Mapping[str, np.ndarray], prefix: str) -> list[str]:
        """Returns how the stored tensors under `prefix` differ from these in names and shapes."""
        here = {name: self.shape(name) for name in self.variables if name.startswith(prefix)}
        # Earlier formats lack the variable that Nadam leaves untracked under a loss scale.
        here = {n: v for n, v in here.items() if n in values or not _UNNAMED_STATE.fullmatch(n)}
        there = {
            n: tuple(v.shape)
            for n, v in values.items()
            if n.startswith(prefix) and not n.endswith((_CHOSEN, _START_STEP))
        }
        return [
            f"{name}: stored {there.get(name, 'nothing')}, now {here.get(name, 'nothing')}"
            for name in sorted(here.keys() | there.keys())
            if here.get(name) != there.get(name)
        ]

    def given(
        self, weights: Sequence[np.ndarray | None] | Mapping[str, np.ndarray | None]
    ) -> dict[str, np.ndarray]:
        """Checks a user's new weights, in the model's order or by path, and names them."""
        order = list(self._program.weights)
        if not isinstance(weights, Mapping):
            if len(weights) != len(order):
                raise UsageError(
                    f"weights has {len(weights)} values, but the model has {len(order)}: "
                    f"{', '.join(order)}. Give None for one that should carry over."
                )
            weights = dict(zip(order, weights, strict=True))
        named = {WEIGHTS + path: np.asarray(v) for path, v in weights.items() if v is not None}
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

    def _name(self, prefix: str, members: Iterable[tuple[str | int, Variable]]) -> None:
        known = {id(variable) for variable in self.variables.values()}
        for path, variable in members:
            if id(paths.backing(variable)) not in known:
                self.variables[f"{prefix}{path}"] = paths.backing(variable)

    def _was_changed(self, name: str, values: Mapping[str, np.ndarray]) -> bool:
        """Returns whether the task asks for another learning rate than it did before."""
        key = name + _CHOSEN
        return key in self._chosen and not np.array_equal(self._chosen[key], values.get(key, ()))
