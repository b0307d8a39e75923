"""Creates or borrows a run's variables, and records how the copies of each are merged."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import (
    collectives,
    internals,
    keyed_draws,
    variables,
    weight_stand_ins,
)
from dist_train.compat.tensor_types import Variable
from dist_train.distribute.local_context import LocalReplicaContext
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError
from dist_train.model import paths
from dist_train.model.loan import Loan

_DECLARED = {
    tf.VariableAggregation.MEAN: "average",
    tf.VariableAggregation.ONLY_FIRST_REPLICA: "first",
}
_claimed: "weakref.WeakValueDictionary[int, Variable]" = weakref.WeakValueDictionary()


LEAST_SHARDED_VALUES = 2**16


def is_worth_sharding(shape: tf.TensorShape) -> bool:
    return bool(len(shape) > 1 and (shape.num_elements() or 0) >= LEAST_SHARDED_VALUES)


class VariableTracker:
    """Makes one task's variables, and remembers what was asked of each.

    Attributes:
        made: The variables, in order, without the states of random generators.
        seed: The run's seed.
        seeds: The states of random generators, each with a number that tells it apart.
        seed_generator: What unseeded `keras.random` calls draw from.
        merges: By `id`, how a variable's changes on parts of a batch make up its change on the
            whole: `sum`, `mean`, `max` or `min`. With `first`, one replica sees every example.
        loan: Holds the variables of a script's model. A task's own are made on the replicas.
        shards_weights: Whether large variables stay on the host, to be sharded by the engine.
        runs_eagerly: Whether the model's passes are never traced, so that they can be debugged.
        pools_statistics: Whether a batch norm layer takes its statistics from all replicas.
    """

    def __init__(
        self,
        group: WorkerGroup,
        seed: int,
        precision: str,
        shards_weights: bool = False,
        loan: Loan | None = None,
    ) -> None:
        self._precision = keras.config.dtype_policy()
        if precision != "float32" and not loan:
            self._precision = precision
        self.group, self.loan, self.seed = group, loan, seed
        self.pools_statistics: Callable[[keras.Layer], bool] = lambda layer: False
        self.runs_eagerly, self.shards_weights = False, shards_weights and group.replicas > 1
        self._on_host: dict[int, tf.Variable] = {}
        self._late_loan = loan or Loan(group, is_distributed=False)
        self.merges: dict[int, str] = {}
        self._of_metrics: set[int] = set()
        self._first_values: dict[int, tf.Tensor] | None = None
        self.made: list[tf.Variable] = []
        self.seeds: list[tuple[tf.Variable, int]] = []
        self.seed_generator: keras.random.SeedGenerator = None  # `open` reads it.
        if not loan:
            keyed_draws.seed_by_default(seed, is_of_task=True)
        with self.open():
            self.seed_generator = keras.random.SeedGenerator(seed % 2**31)

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Opens the scope in which variables may be created. Eager ops in it run on the host."""
        policy = keras.config.dtype_policy()
        keras.config.set_dtype_policy(self._precision)
        try:
            with (
                self.group.strategy.scope(),
                tf.device(self.group.host),
                tf.variable_creator_scope(self._create),
                internals.default_seed_generator(self.seed_generator),
            ):
                yield
        finally:
            self._precision = keras.config.dtype_policy()  # The task may have set its own.
            keras.config.set_dtype_policy(policy)

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Refuses any variable that a trace creates after the model has been built."""

        def refuse(create: variables.Creator, **options: Any) -> tf.Variable:
            raise UsageError(
                f"The variable {options.get('name') or ''} is created anew on every call of the "
                "model or loss. Create layers, variables and metrics once, in __init__ or build. "
                "To change a shape during a run, use runner.rebuild()."
            )

        with tf.variable_creator_scope(refuse):
            yield

    def variable(self, value: np.ndarray | int | list[int], dtype: tf.DType) -> tf.Variable:
        """Returns a variable of our own, with a copy on each replica."""
        with tf.device(self.group.host):
            value = tf.constant(value, dtype)
        with self.group.strategy.scope(), collectives.broadcasting_any_type():
            variable = tf.Variable(value, trainable=False)
        variables.let_copies_differ(variable)
        return variable

    def zeros_like(self, spec: tf.Variable) -> tf.Variable:
        return self.variable(np.zeros(spec.shape, spec.dtype.as_numpy_dtype), spec.dtype)

    def is_sharded(self, variable: Variable) -> bool:
        return id(weight_stand_ins.behind(paths.backing(variable))) in self._on_host

    def kept_on_host(self, among: Iterable[tf.Variable] | None = None) -> str | None:
        """Names a variable that its device has no kernels for, such as one of int32 on a GPU."""
        replicated = (v for v in (self.made if among is None else among) if not self.is_sharded(v))
        misplaced = next(filter(self.group.backend.is_kept_on_host, replicated), None)
        return None if misplaced is None else str(misplaced.name.partition(":")[0])

    def replicate(self, found: Iterable[tf.Variable]) -> bool:
        """Gives each replica a copy of variables that cannot be sharded. Returns if any was."""
        waiting = [self._on_host.pop(id(v)) for v in list(found) if id(v) in self._on_host]
        for variable in waiting:
            self._late_loan.lend(variable)
        return bool(waiting)

    def is_summed(self, variable: tf.Variable) -> bool:
        return self.merges.get(id(variable)) == "sum"

    def is_per_replica(self, variable: tf.Variable) -> bool:
        """Returns whether a variable's copies differ until it is read, as a metric's do."""
        return id(variable) in self._of_metrics

    def writes_stay(self, variable: tf.Variable) -> bool:
        """Returns whether a micro-batch writes straight to its replica's copy, with no reduce."""
        return self.is_per_replica(variable) and self.merges.get(id(variable)) != "mean"

    def note_metric(self, variables: Iterable[tf.Variable]) -> None:
        self._of_metrics.update(map(id, variables))

    def reseed(self, seed: int) -> None:
        """Takes the seeds that a new tracker of the same variables would have."""
        self.seed = seed
        self._first(self.seed_generator.state.value).assign([seed % 2**31, 0])
        self.seeds = [(state, self._seed_in(state)) for state, _ in self.seeds]

    def keep_seeds(self, model: keras.Model, stored: list[int]) -> list[int]:
        """Returns what tells a model's random layers apart. It becomes `stored`, if that fits."""
        of_model = {id(paths.backing(variable)) for variable in model.variables}
        positions = [n for n, (state, _) in enumerate(self.seeds) if id(state) in of_model]
        for position, seed in zip(positions, stored, strict=False):
            self.seeds[position] = self.seeds[position][0], seed
        return [self.seeds[position][1] for position in positions]

    def adopt(self, found: Iterable[keras.Variable | tf.Variable]) -> bool:
        """Takes in variables that were made before the run. Returns whether any was new."""
        known = self._known()
        new = {id(v): v for v in map(paths.backing, found) if id(v) not in known}
        for variable in sorted(new.values(), key=variables.creation_order):
            if self.group.replicas > 1 and not self.loan:
                raise UsageError(
                    f"The variable {variable.name.partition(':')[0]} was made outside "
                    "the task function, so the replicas have no copies of it. Create the model, "
                    "the optimizer and the metrics inside the function."
                )
            self._take(variable, variable.synchronization, variable.aggregation)
        if self.loan:  # Checkpoints number the variables that have no path in this order.
            self.made.sort(key=self._creation_order)
        return bool(new)

    @contextlib.contextmanager
    def borrowing_what_is_used(self) -> Iterator[None]:
        """Borrows the script's other variables that the block uses, with their writes undone."""
        known, began = self._known(), variables.clock()
        used: list[tuple[tf.Variable, tf.Tensor]] = []

        def on_use(variable: tf.Variable) -> None:
            if id(variable) not in known:
                known.add(id(variable))
                if variables.stands_alone(variable) and variables.creation_order(variable) < began:
                    with tf.init_scope():
                        used.append((variable, variable.read_value()))

        try:
            with variables.watching(on_use) if self.loan else contextlib.nullcontext():
                yield
        finally:
            for variable, value in used:
                variable.assign(value)
        self.adopt(variable for variable, _ in used)

    @contextlib.contextmanager
    def trying(self) -> Iterator[list[tf.Variable]]:
        """Undoes the block's writes to the variables that it lists, or to all if it fails."""
        values = self._first_values = {id(v): self._first(v).read_value() for v in self.made}
        written: list[tf.Variable] = []
        known, undone = self._known(), self.made
        try:
            yield written
            undone = written
        finally:
            self._first_values = None
            self.copy_to_all(v for v in self.made if id(v) not in known)  # `build` may assign.
            for variable in undone:
                for part in self.group.parts(variable):
                    part.assign(values[id(variable)])

    @contextlib.contextmanager
    def eagerly(self, device: str) -> Iterator[None]:
        """Runs code on the first replica's variables."""
        local = LocalReplicaContext(self.group.strategy, self.group.first_replica)
        with self.open(), local, tf.device(device), self.group.backend.running_eagerly(device):
            yield

    def copy_to_all(self, found: Iterable[tf.Variable]) -> None:
        """Gives every replica the first one's values."""
        for first, *others in map(self.group.parts, found):
            for other in others:
                other.assign(first)

    def _creation_order(self, variable: tf.Variable) -> int:
        if self.is_sharded(variable):
            return variables.creation_order(variable)
        return self._late_loan.creation_order(variable)

    def _first(self, variable: tf.Variable) -> tf.Variable:
        return self.group.parts(variable)[0]

    def _seed_in(self, state: tf.Variable) -> int:
        return int(np.ravel(self._first(state).read_value())[0])

    def _known(self) -> set[int]:
        return {id(v) for v in self.made} | {id(state) for state, _ in self.seeds}

    def _create(self, create: variables.Creator, **options: Any) -> tf.Variable:
        asked = options.get("synchronization"), options.get("aggregation")
        if callable(options.get("initial_value")):
            # Each kind of device draws other numbers from a seed, so the host draws for all.
            with tf.init_scope(), tf.device(self.group.host):
                options["initial_value"] = options["initial_value"]()
        if self._stays_on_host(tf.TensorShape(np.shape(options["initial_value"])), asked[0]):
            with tf.init_scope(), tf.device(self.group.host):
                variable = variables.create_undistributed(options)
        elif self.loan:
            with tf.init_scope(), tf.device(self.group.backend.plain_device):
                variable = self.loan.create(create, options)
        else:
            if asked[0] != tf.VariableSynchronization.ON_READ:
                # A write then stays on its replica. The update's one reduce reconciles them.
                options["aggregation"] = tf.VariableAggregation.NONE
            with collectives.broadcasting_any_type():
                variable = create(**options)
            collectives.make_a_number(variable)
        with tf.init_scope():
            self._take(variable, *asked)
        return variable

    def _stays_on_host(
        self, shape: tf.TensorShape, synchronization: tf.VariableSynchronization | None
    ) -> bool:
        is_metric = synchronization == tf.VariableSynchronization.ON_READ
        return self.shards_weights and is_worth_sharding(shape) and not is_metric

    def _take(
        self,
        variable: tf.Variable,
        synchronization: tf.VariableSynchronization,
        aggregation: tf.VariableAggregation,
    ) -> None:
        name = variable.name.partition(":")[0].rpartition("/")[2]
        is_seed = name in internals.SEED_STATE_NAMES
        if self._stays_on_host(variable.shape, synchronization) and not variables.is_distributed(
            variable
        ):
            self._on_host[id(variable)] = variable
        elif self.loan:
            # A run draws from its own seed, and leaves the script's draws as they were.
            self.loan.lend(variable, keeps_value=is_seed)
        if not variable.trainable:  # A metric's or a generator's copies are each replica's own.
            variables.let_copies_differ(variable)
        first = self._first(variable)
        if is_seed:
            self.seeds.append((variable, self._seed_in(variable)))
            return
        self.made.append(variable)
        is_per_replica = synchronization == tf.VariableSynchronization.ON_READ
        if is_per_replica:
            self.note_metric([variable])
        if aggregation == tf.VariableAggregation.SUM:
            self.merges[id(variable)] = "sum"
        elif is_per_replica and aggregation in _DECLARED:
            self.merges[id(variable)] = _DECLARED[aggregation]
        if self._first_values is not None:
            self._first_values[id(variable)] = first.read_value()


def check_unclaimed(parts: Iterable[tuple[str, object]]) -> None:
    """Refuses a task's model, optimizer or metric that an earlier run has."""
    for kind, part in parts:
        if _claimed.get(id(part)) is part:
            raise UsageError(
                f"This task's {kind} already belongs to an earlier run, and its variables are "
                "tied to that run. Create it inside the task function, so that every call makes "
                "a new one. To carry weights over, use runner.rebuild() or Config(init_from=...)."
            )


def claim(parts: Iterable[tuple[str, object]]) -> None:
    _claimed.update({id(part): part for _, part in parts})
