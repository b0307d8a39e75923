"""An objective bound to its model: the terms of a micro-batch, and their gradients."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import keras
import tensorflow as tf

from dist_train.compat import internals
from dist_train.errors import UsageError
from dist_train.model import paths, terms
from dist_train.model.supervised import Supervised, takes_training
from dist_train.task import Objective, Task

ADDED = "(added)"  # The term that holds activity regularisers and `add_loss`.


@dataclasses.dataclass
class PassResult:
    """The result of one forward and backward pass over a micro-batch.

    Attributes:
        terms: The means that make up the loss, by name.
        divisors: For each divisor, the names of the terms that share it.
        gradients: For each divisor, the gradient of its terms' totals by each variable, or `None`.
    """

    terms: dict[str, terms.Term]
    divisors: list[list[str]]
    gradients: list[list[Any]]


class LossAdapter(Protocol):
    """One way of describing a loss. `terms.read` says what a call may return."""

    metrics: dict[str, keras.Metric]

    def __call__(self, batch: Any, training: bool) -> Any: ...


class FunctionLoss:
    """The loss function of a user's `Objective`."""

    def __init__(self, definition: Objective) -> None:
        self.metrics = {metric.name: metric for metric in definition.metrics}
        self._passes_training = takes_training(definition.loss)
        self._function = internals.with_autograph(definition.loss)

    def __call__(self, batch: Any, training: bool) -> Any:
        return self._function(batch, **({"training": training} if self._passes_training else {}))


class BoundObjective:
    """One objective of a task, with the model that its loss calls."""

    def __init__(self, definition: Objective, name: str, model: Any, seed_generator: Any) -> None:
        self.name = name
        self.definition = definition
        self._model = model
        self._seed_generator = seed_generator
        loss = definition.loss
        self.loss: LossAdapter = loss if isinstance(loss, Supervised) else FunctionLoss(definition)

    @property
    def variables(self) -> list[Any]:
        found = paths.weights(self.definition.variables).values()
        return [variable for variable in found if variable.trainable]

    def run(
        self, batch: Any, training: bool, variables: Sequence[Any] = (), scale: Any = 1.0
    ) -> PassResult:
        """Runs the loss on a micro-batch, and differentiates `scale` times its totals."""
        rows = tf.shape(tf.nest.flatten(batch)[0])[0]
        watched = [paths.backing(variable) for variable in variables]
        self._take_added_losses()
        with (
            internals.default_seed_generator(self._seed_generator),
            tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape,
        ):
            tape.watch(watched)
            result = self.loss(batch, training)
            found = terms.read(result, batch, rows)
            if added := self._take_added_losses():
                penalty = tf.add_n([tf.cast(tf.reduce_sum(loss), tf.float32) for loss in added])
                found |= terms.read({ADDED: terms.Weighted(penalty)}, batch, rows)
        by_divisor: dict[Any, list[str]] = {}
        for name, term in found.items():
            by_divisor.setdefault(term.divisor, []).append(name)
        gradients = []
        for names in by_divisor.values() if watched else ():
            totals = [found[name].total for name in names]
            seeds = [tf.cast(scale, total.dtype) for total in totals]
            gradients.append(tape.gradient(totals, watched, output_gradients=seeds))
        return PassResult(found, list(by_divisor.values()), gradients)

    def penalty(self) -> tf.Tensor:
        """The sum of the weight regularisers."""
        values = [v.regularizer(v) for v in self.variables if getattr(v, "regularizer", None)]
        return tf.add_n([tf.cast(value, tf.float32) for value in values] or [tf.zeros([])])

    def _take_added_losses(self) -> list[Any]:
        layers = paths.layers([self._model, self.definition.variables]).values()
        inner = {id(sublayer) for layer in layers for sublayer in internals.sublayers(layer)}
        outer = [layer for layer in layers if id(layer) not in inner]
        return [loss for layer in outer for loss in internals.take_added_losses(layer)]


def bind_objectives(task: Task, seed_generator: Any) -> list[BoundObjective]:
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
        BoundObjective(o, name, task.model, seed_generator)
        for o, name in zip(objectives, names, strict=True)
    ]
