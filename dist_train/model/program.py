"""A program: one call of a task function, built and ready to be compiled."""

import contextlib
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from dist_train import internals
from dist_train.config import Config
from dist_train.data.feed import BATCHED_ALREADY, NOT_BATCHED, Feed
from dist_train.errors import UsageError
from dist_train.group import Group
from dist_train.model import places
from dist_train.model.goal import goals_of
from dist_train.model.probe import Probe
from dist_train.model.solo import Solo
from dist_train.model.workshop import Workshop, claim
from dist_train.task import Task

_WRONG_RANK = re.compile(
    r"expected (min_|max_)?ndim|is not a matrix|Shape must be (at least )?rank"
)
_RESERVED = ("step", "split", "epoch", "loss", "time", "examples_per_second", "learning_rate")


class Program:
    """Calls the task function, opens its data, and creates every variable of its model.

    Attributes:
        weights: The model's variables by place, in the model's order.
        metrics: The metrics to report, by name.
        probes: What each goal does in training.
    """

    def __init__(
        self, function: Callable[..., Any], params: Mapping[str, Any], config: Config, group: Group
    ) -> None:
        self.config = config
        self.group = group
        self._gradient_names: list[str] = []
        weakref.finalize(self, internals.forget_custom_gradients, self._gradient_names)
        self.workshop = Workshop(config, group)
        with self.workshop.open():
            self.task: Task = function(**params)
        if not isinstance(self.task, Task):
            raise UsageError(
                f"The task function returned a {type(self.task).__name__}, not a dist_train.Task."
            )
        self.goals = goals_of(self.task, self.workshop.seed_generator)
        for goal in self.goals:
            if not isinstance(goal.objective.optimizer, keras.optimizers.Optimizer):
                raise UsageError(
                    f"The optimizer must be a Keras 3 optimizer such as keras.optimizers.Adam(), "
                    f"not {goal.objective.optimizer!r}."
                )
        claim(self._parts())
        self.workshop.adopt(v for _, part in self._parts() for v in _variables_of(part))

        self.train_feed = self.arrange(self.open(self.task.train_data, "train_data", True))
        self.eval_feed: Feed | None = None
        if self.task.eval_data is not None:
            self.eval_feed = self.open(self.task.eval_data, "eval_data", False)
        with self.tracing():
            self._build()
        self.weights = places.weights(self.task.model)
        self.metrics = self._find_metrics()

    def open(self, data: Any, name: str, training: bool) -> Feed:
        wide = any(
            places.backing(v).dtype == tf.float64 for v in places.weights(self.task.model).values()
        )
        return Feed(
            data,
            self.config,
            self.group,
            name=name,
            training=training,
            input_rank=_input_rank(self.task),
            keep_float64=wide,
        )

    def arrange(self, feed: Feed) -> Feed:
        """Cuts training updates as the config asks. `auto` starts from one micro-batch."""
        config = self.config
        if config.micro_batch_size and config.batch_size:
            at_once = config.micro_batch_size * self.group.replicas
            return feed.arranged(-(-config.batch_size // at_once))
        steps = config.accumulation_steps
        return feed.arranged(steps if isinstance(steps, int) else 1)

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """Every trace goes in here, so that the graphs die with the program."""
        return internals.recording_custom_gradients(self._gradient_names)

    def probe(self, feed: Feed, training: bool) -> list[Probe]:
        return [Probe(goal, feed, training, self.workshop, self.group) for goal in self.goals]

    def _parts(self) -> Iterator[tuple[str, Any]]:
        for place, part in places.walk(self.task.model):
            if not places.is_variable(part) and not _variables_of(part) and place:
                continue  # Layers with no state, such as activations, can be shared freely.
            yield "model", part
        for goal in self.goals:
            yield "optimizer", goal.objective.optimizer
            for metric in tf.nest.flatten([self.task.metrics, list(goal.objective.metrics)]):
                if isinstance(metric, keras.Metric):
                    yield "metric", metric

    def _build(self) -> None:
        """Runs every goal once, eagerly, so that all variables exist before any trace."""
        feed, workshop = self.train_feed, self.workshop
        workshop.remember_values()
        existing = len(workshop.made)
        try:
            self._call_once()
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            if feed.batching_is_assumed and _WRONG_RANK.search(str(error)):
                guess = NOT_BATCHED if feed.form.batched else BATCHED_ALREADY
                raise UsageError(
                    f"The model rejects the number of axes in its input: {error}\n"
                    f"Most likely {guess.format(name=feed.name)}"
                ) from error
            raise
        for variable in workshop.made[existing:]:  # `build` may have assigned to one copy only.
            first, *others = self.group.parts(variable)
            for other in others:
                other.assign(first)
        self.probes = self.probe(feed, training=True)
        workshop.restore(v for probe in self.probes for v in probe.state + probe.tallies)
        for probe in self.probes:
            if not probe.dense and not probe.sparse:
                which = f" of {probe.goal.name!r}" if len(self.goals) > 1 else ""
                raise UsageError(
                    f"The loss{which} reaches none of the {len(probe.variables)} trainable "
                    "variables. Check that the model is not frozen, and that the loss uses its "
                    "output through differentiable ops (argmax, round, integer casts and NumPy "
                    "are not)."
                )

    def _call_once(self) -> None:
        """Two examples spare memory, but some models insist on a whole micro-batch."""
        feed = self.train_feed
        for rows in sorted({min(feed.rows, 2), feed.rows}):
            try:
                with self.workshop.open(), Solo(self.group.strategy, self.group.first_replica):
                    for goal in self.goals:
                        goal.run(feed.form.assemble(feed.sample(rows)), training=True)
                return
            except (ValueError, tf.errors.InvalidArgumentError) as error:
                if rows == feed.rows or isinstance(error, UsageError):
                    raise

    def _find_metrics(self) -> dict[str, keras.Metric]:
        written = {id(variable) for probe in self.probes for variable in probe.tallies}
        metrics = {
            metric.name: metric
            for layer in places.layers(self.task.model).values()
            for metric in layer.metrics
            if any(id(variable.value) in written for variable in metric.variables)
        }
        for goal in self.goals:
            for name, metric in goal.metrics.items():
                if metrics.setdefault(name, metric) is not metric:
                    raise UsageError(f"Two metrics are named {name!r}. Rename one.")
        for name in metrics.keys() & set(_RESERVED):
            raise UsageError(f"Reports use the name {name!r} themselves. Rename that metric.")
        return metrics


def _variables_of(part: Any) -> list[Any]:
    if isinstance(part, keras.Layer | keras.Metric | keras.optimizers.Optimizer):
        return list(part.variables)
    return list(places.weights(part).values())


def _input_rank(task: Task) -> int | None:
    inputs = None if task.objectives else getattr(task.model, "inputs", None)
    return len(inputs[0].shape) if isinstance(inputs, list) and len(inputs) == 1 else None
