"""Finds a task's metrics, and names those that a run reports."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import keras

from dist_train.compat import keras_training
from dist_train.errors import UsageError
from dist_train.model import paths
from dist_train.model.analysis import GraphAnalysis

if TYPE_CHECKING:
    from dist_train.model.built_task import BuiltTask

_RESERVED = ("step", "split", "epoch", "loss", "time", "examples_per_second", "learning_rate")


def in_reach(built: "BuiltTask") -> list[keras.Metric]:
    """The metrics that the model holds. They and the losses' own are made known as such."""
    layers = paths.layers(built.task.model).values()
    given = [metric for each in built.objectives for metric in each.loss.metrics.values()]
    held = [metric for layer in layers for metric in layer.metrics]
    if built.task.is_compiled:
        held = [metric for layer in layers for metric in keras_training.held_metrics(layer)]
        logs = filter(None, (each.logs for each in built.objectives + built.evaluated))
        given = held = list(
            {id(m): m for m in held + [m for own in logs for m in own.metrics]}.values()
        )
    for metric in held + given:
        variables = paths.metric_variables(metric)
        if any(not variable.shape.is_fully_defined() for variable in variables) or (
            not variables and any(metric is each for each in given)
        ):
            raise UsageError(
                f"The metric {metric.name!r} keeps its state in Python, or in a variable that "
                "changes shape, which a compiled loop cannot. Keep it in variables of a fixed "
                "shape, such as a histogram."
            )
        built.tracker.note_metric(variables)
    return held


def to_report(
    built: "BuiltTask", held: Sequence[keras.Metric], analyses: Sequence[GraphAnalysis]
) -> dict[str, keras.Metric]:
    """By name. A compiled model names its logs itself, so its metrics' names may repeat."""
    if built.task.is_compiled:
        names = [metric.name for metric in held]
        ranks = (names[:n].count(name) for n, name in enumerate(names))
        return {m.name + f".{rank}" * bool(rank): m for m, rank in zip(held, ranks, strict=True)}
    written = {id(variable) for analysis in analyses for variable in analysis.metric_variables}
    metrics = {
        metric.name: metric
        for metric in held
        if any(id(variable) in written for variable in paths.metric_variables(metric))
    }
    for objective in built.objectives:
        for name, metric in objective.loss.metrics.items():
            if metrics.setdefault(name, metric) is not metric:
                raise UsageError(f"Two metrics are named {name!r}. Rename one.")
    for name in metrics.keys() & set(_RESERVED):
        raise UsageError(f"Reports use the name {name!r} themselves. Rename that metric.")
    return metrics
