"""Matches a model's outputs with their labels, weights, losses and metrics."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import tensorflow as tf

from dist_train.compat.tensor_types import Nest
from dist_train.errors import UsageError, suggest
from dist_train.step import terms
from dist_train.task import Task

if TYPE_CHECKING:
    from dist_train.task import Loss, Metric


class Head(NamedTuple):
    """An output with all that belongs to it. `label` is empty for the model's only one."""

    label: str
    output: Nest
    y: Nest
    weights: tf.Tensor | None
    loss: "Loss"
    factor: tf.Tensor | float
    metrics: list["Metric"]


def is_keras(value: object) -> bool:
    return isinstance(value, str) or getattr(value, "__module__", "").startswith("keras.")


def heads(task: Task, batch: Sequence[Nest], outputs: Nest) -> list[Head]:
    """Returns the outputs that have a loss or a metric. Refuses keys that match none."""
    y, weights, metrics = batch[1], terms.example_weights(batch), task.metrics or None
    # A user's own lone loss sees all outputs and all labels at once.
    sees_all = not (task.loss is None or tf.nest.is_nested(task.loss) or is_keras(task.loss))
    if not tf.nest.is_nested(outputs):
        pick = _Picker(task, [outputs], by_name=True)
        y = y if sees_all else pick("y", y, 0)
        metrics = pick("metrics", metrics, 0) if isinstance(metrics, Mapping) else metrics
        loss, factor = pick("loss", task.loss, 0), pick("loss_weights", task.loss_weights, 0)
        return [_head("", outputs, y, pick("the weights", weights, 0), loss, factor, metrics)]

    given = task.loss, y, weights, task.loss_weights, metrics
    by_name = any(isinstance(key, str) for g in given if isinstance(g, Mapping) for key in g)
    pick, found = _Picker(task, outputs, by_name), []
    if sees_all:
        if tf.nest.is_nested(task.loss_weights) or tf.nest.is_nested(weights):
            raise UsageError(
                "One loss function sees all outputs, so they cannot each have weights. Give a "
                "loss for each output, as a dict or a list."
            )
        shared = None if isinstance(metrics, Mapping) else metrics
        factor = cast(float | None, task.loss_weights)
        found.append(_head("", outputs, y, weights, task.loss, factor, shared))
        if not isinstance(metrics, Mapping):
            return found
        given = None, y, weights, None, metrics
    elif isinstance(metrics, list | tuple) and len(pick.outputs) == 1:
        given = *given[:-1], [metrics]
    elif metrics and not isinstance(metrics, Mapping):
        is_list = isinstance(metrics, list | tuple) and len(metrics) == len(pick.outputs)
        if not is_list:
            raise UsageError(
                f"With several outputs, metrics is a dict of lists, keyed by {pick.names}."
            )
    for position, (name, output) in enumerate(zip(pick.names, pick.outputs, strict=True)):
        fields = zip(("loss", "y", "the weights", "loss_weights", "metrics"), given, strict=True)
        loss, target, weight, factor, head_metrics = (pick(*field, position) for field in fields)
        label = name if isinstance(name, str) else f"output_{name}"
        if loss is not None or head_metrics:
            found.append(_head(label, output, target, weight, loss, factor, head_metrics))
    return found


def _head(
    label: str,
    output: Nest,
    y: Nest,
    weights: tf.Tensor | None,
    loss: "Loss",
    factor: tf.Tensor | float | None,
    given_metrics: object,
) -> Head:
    which = f"The output {label!r}" if label else "The output"
    if y is None:
        raise UsageError(f"{which} has a loss or a metric, but y has no such member.")
    if tf.nest.is_nested(loss) or (is_keras(loss) and tf.nest.is_nested(output)):
        raise UsageError(
            f"{which} or its loss is itself a nest. Have the model return one flat dict or list, "
            "or give that output a function of your own."
        )
    metrics = [metric for metric in tf.nest.flatten(given_metrics) if metric is not None]
    return Head(label, output, y, weights, loss, 1.0 if factor is None else factor, metrics)


class _Picker:
    """Takes one output's member of a dict or list. A lone value serves every output."""

    def __init__(self, task: Task, outputs: Nest, by_name: bool) -> None:
        self.outputs = list(outputs.values() if isinstance(outputs, Mapping) else outputs)
        self.names: list[str | int] = list(range(len(self.outputs)))
        declared = list(getattr(task.model, "output_names", None) or ())
        if isinstance(outputs, Mapping):
            self.names = list(outputs)
        elif by_name and len(declared) == len(self.outputs):
            self.names = declared
        self._by_position = not isinstance(outputs, Mapping)

    def __call__(self, field: str, nest: object, position: int) -> Any:
        if isinstance(nest, Mapping):
            known = [*self.names, *range(len(self.names) * self._by_position)]
            for key in (key for key in nest if key not in known and field != "y"):
                raise UsageError(
                    f"{field.capitalize()} has the key {key!r}, which matches none of the "
                    f"model's outputs. {suggest(str(key), map(str, self.names))}"
                )
            return nest.get(self.names[position], nest.get(position))
        if isinstance(nest, list | tuple):
            if len(nest) != len(self.names):
                raise UsageError(
                    f"The model has {len(self.names)} outputs, but {field} has {len(nest)}."
                )
            return nest[position]
        return nest
