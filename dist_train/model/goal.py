"""An objective bound to its model: the terms of a micro-batch, and their gradients."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from dist_train import internals
from dist_train.errors import UsageError
from dist_train.model import places, terms
from dist_train.model.supervised import Supervised, takes_training
from dist_train.task import Objective, Task

ADDED = "(added)"  # The term that holds activity regularisers and `add_loss`.


@dataclasses.dataclass
class Pass:
    """One forward and backward pass over a micro-batch.

    Attributes:
        terms: The means that make up the loss, by name.
        groups: The names of the terms that share a divisor.
        gradients: For each group, the gradient of its totals for each variable, or `None`.
    """

    terms: dict[str, terms.Term]
    groups: list[list[str]]
    gradients: list[list[Any]]


class Goal:
    """One objective of a task."""

    def __init__(self, objective: Objective, name: str, model: Any, seed_generator: Any) -> None:
        self.name = name
        self.objective = objective
        self._model = model
        self._seed_generator = seed_generator
        self._passes_training = takes_training(objective.loss)
        own = isinstance(objective.loss, Supervised)
        self._loss = objective.loss if own else internals.with_autograph(objective.loss)

    @property
    def variables(self) -> list[Any]:
        found = places.weights(self.objective.variables).values()
        return [variable for variable in found if variable.trainable]

    @property
    def metrics(self) -> dict[str, keras.Metric]:
        if isinstance(self.objective.loss, Supervised):
            return self.objective.loss.metrics
        return {metric.name: metric for metric in self.objective.metrics}

    def run(
        self, batch: Any, training: bool, variables: Sequence[Any] = (), scale: Any = 1.0
    ) -> Pass:
        """Runs the loss on a micro-batch, and differentiates `scale` times its totals."""
        rows = tf.shape(tf.nest.flatten(batch)[0])[0]
        watched = [places.backing(variable) for variable in variables]
        self._take_added_losses()
        with (
            internals.default_seed_generator(self._seed_generator),
            tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape,
        ):
            tape.watch(watched)
            result = self._loss(batch, **({"training": training} if self._passes_training else {}))
            found = terms.read(result, batch, rows)
            if added := self._take_added_losses():
                penalty = tf.add_n([tf.cast(tf.reduce_sum(loss), tf.float32) for loss in added])
                found |= terms.read({ADDED: terms.Weighted(penalty)}, batch, rows)
        groups: dict[Any, list[str]] = {}
        for name, term in found.items():
            groups.setdefault(term.divisor, []).append(name)
        gradients = []
        for names in groups.values() if watched else ():
            totals = [found[name].total for name in names]
            seeds = [tf.cast(scale, total.dtype) for total in totals]
            gradients.append(tape.gradient(totals, watched, output_gradients=seeds))
        return Pass(found, list(groups.values()), gradients)

    def penalty(self) -> tf.Tensor:
        """The sum of the weight regularisers."""
        values = [v.regularizer(v) for v in self.variables if getattr(v, "regularizer", None)]
        return tf.add_n([tf.cast(value, tf.float32) for value in values] or [tf.zeros([])])

    def _take_added_losses(self) -> list[Any]:
        layers = places.layers([self._model, self.objective.variables]).values()
        inner = {id(sublayer) for layer in layers for sublayer in internals.sublayers(layer)}
        outer = [layer for layer in layers if id(layer) not in inner]
        return [loss for layer in outer for loss in internals.take_added_losses(layer)]


def goals_of(task: Task, seed_generator: Any) -> list[Goal]:
    objectives = list(task.objectives)
    if objectives and task.metrics:
        raise UsageError("With objectives, give each Objective the metrics that its loss updates.")
    if not objectives:
        objectives = [Objective(task.model, task.optimizer, Supervised(task))]
    names = [objective.name or f"objective_{n}" for n, objective in enumerate(objectives)]
    if len(set(names)) < len(names):
        raise UsageError(f"Objectives need different names, not {names}.")
    if len({id(objective.optimizer) for objective in objectives}) < len(objectives):
        raise UsageError("Two objectives share an optimizer. Give each its own.")
    return [
        Goal(o, name, task.model, seed_generator) for o, name in zip(objectives, names, strict=True)
    ]
