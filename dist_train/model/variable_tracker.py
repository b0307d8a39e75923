"""Creates a task's variables under the strategy's scope, and records them."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import internals
from dist_train.config import Config
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError
from dist_train.model import lasting, paths

_claimed: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class VariableTracker:
    """Makes one task's variables, and remembers what was asked of each.

    Attributes:
        made: The variables, in order, without the states of random generators.
        seeds: The states of random generators, each with a number that tells it apart.
        seed_generator: What unseeded `keras.random` calls draw from.
        merges: By `id`, how a variable's changes on parts of a batch make up its change on the
            whole: `sum`, `mean`, `max` or `min`. With `first`, one replica sees every example.
    """

    def __init__(self, config: Config, group: WorkerGroup, seeds_globals: bool = True) -> None:
        self._precision: Any = config.precision
        self.group = group
        self.merges: dict[int, str] = {}
        self._of_metrics: set[int] = set()
        self._first_values: dict[int, tf.Tensor] | None = None
        self.made: list[tf.Variable] = []
        self.seeds: list[tuple[tf.Variable, int]] = []
        self.seed_generator: Any = None
        self._scope: Any = None
        if seeds_globals:
            keras.utils.set_random_seed(config.seed)
        with self.open():
            self.seed_generator = keras.random.SeedGenerator(config.seed % 2**31)

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """The scope in which variables may be made. Eager ops in it run on the host."""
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
        """Explains a variable that appears after the model was built, during a trace."""

        def refuse(create: Any, **options: Any) -> tf.Variable:
            raise UsageError(
                f"The variable {options.get('name') or ''} is created anew on every call of the "
                "model or loss. Create layers, variables and metrics once, in __init__ or build. "
                "To change a shape during a run, use runner.rebuild()."
            )

        with tf.variable_creator_scope(refuse):
            yield

    def variable(self, value: Any, dtype: Any) -> tf.Variable:
        """A variable of our own, with a copy on each replica."""
        with tf.device(self.group.host):
            value = tf.constant(value, dtype)
        with self.group.strategy.scope():
            return tf.Variable(value, trainable=False)

    def zeros_like(self, spec: Any) -> tf.Variable:
        return self.variable(np.zeros(spec.shape, spec.dtype.as_numpy_dtype), spec.dtype)

    def is_summed(self, variable: tf.Variable) -> bool:
        return self.merges.get(id(variable)) == "sum"

    def is_per_replica(self, variable: tf.Variable) -> bool:
        """True of metrics' variables, whose copies differ until they are read."""
        return id(variable) in self._of_metrics

    def writes_stay(self, variable: tf.Variable) -> bool:
        """Whether a micro-batch writes straight to its replica's copy, with no reduce."""
        return self.is_per_replica(variable) and self.merges.get(id(variable)) != "mean"

    def note_metric(self, variables: Iterable[tf.Variable]) -> None:
        self._of_metrics.update(map(id, variables))

    def share(self, scope: Any) -> None:
        """Takes in the variables that outlive runs, and makes new ones so that they can too."""
        self._scope = scope
        for variable, facts in lasting.on(self.group):
            self._take(variable, facts)

    def keep_seeds(self, model: Any, stored: list[int]) -> list[int]:
        """What tells a model's random layers apart. It becomes `stored`, if that fits."""
        own = {id(paths.backing(variable)) for variable in model.variables}
        positions = [n for n, (state, _) in enumerate(self.seeds) if id(state) in own]
        for position, seed in zip(positions, stored, strict=False):
            self.seeds[position] = self.seeds[position][0], seed
        return [self.seeds[position][1] for position in positions]

    def adopt(self, variables: Iterable[Any]) -> None:
        """Takes in variables that were made before the task function ran, where that can work."""
        own = {id(variable) for variable in self.made} | {id(seed) for seed, _ in self.seeds}
        for variable in variables:
            if id(paths.backing(variable)) in own:
                continue
            if self.group.replicas > 1:
                raise UsageError(
                    f"The variable {getattr(variable, 'path', variable.name)} was made outside "
                    "the task function, so the replicas have no copies of it. Create the model, "
                    "the optimizer and the metrics inside the function."
                )
            backing = paths.backing(variable)
            asked = {"name": variable.name, "synchronization": backing.synchronization}
            self._take(backing, lasting.facts_of(backing, asked, self.group))

    def remember_values(self) -> None:
        """Makes the variables' present values the ones that `restore` goes back to."""
        self._first_values = {id(v): self.group.parts(v)[0].read_value() for v in self.made}

    def restore(self, variables: Iterable[tf.Variable]) -> None:
        """Undoes what the call that built the model did to `variables`, and forgets the rest."""
        values, self._first_values = self._first_values or {}, None
        for variable in variables:
            for part in self.group.parts(variable):
                part.assign(values[id(variable)])

    def _create(self, create: Any, **options: Any) -> tf.Variable:
        variable, facts = lasting.create(create, options, self.group, self._scope)
        with tf.init_scope():
            self._take(variable, facts)
        return variable

    def _take(self, variable: tf.Variable, facts: lasting.Facts) -> None:
        if facts.seed is not None:
            self.seeds.append((variable, facts.seed))
            return
        self.made.append(variable)
        self.note_metric([variable] * facts.per_replica)
        if facts.merge:
            self.merges[id(variable)] = facts.merge
        if self._first_values is not None:
            self._first_values[id(variable)] = self.group.parts(variable)[0].read_value()


def claim(parts: Iterable[tuple[str, Any]]) -> None:
    """Marks a task's parts as taken, and refuses one that an earlier run has."""
    parts = list(parts)
    for kind, part in parts:
        if _claimed.get(id(part)) is part:
            raise UsageError(
                f"This task's {kind} already belongs to an earlier run, and its variables are "
                "tied to that run. Create it inside the task function, so that every call makes "
                "a new one. To carry weights over, use runner.rebuild() or Config(init_from=...)."
            )
    _claimed.update({id(part): part for _, part in parts})
