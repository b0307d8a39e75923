"""The short form of a task (model, loss, metrics) as the loss function of an `Objective`."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from dist_train.compat import internals
from dist_train.errors import UsageError, suggest
from dist_train.model import terms
from dist_train.task import Task


def takes_training(function: Callable[..., Any]) -> bool:
    if isinstance(function, keras.Layer):
        return True
    parameters = inspect.signature(function).parameters
    return "training" in parameters


class Supervised:
    """Calls the model on `x`, scores each output against `y`, and updates the metrics."""

    def __init__(self, task: Task) -> None:
        if not callable(task.model):
            raise UsageError(
                f"The model, a {type(task.model).__name__}, cannot be called. Give it a "
                "__call__(x), or describe the loss with dist_train.Objective."
            )
        self._task = task
        self._passes_training = takes_training(task.model)
        is_layer = isinstance(task.model, keras.Layer)
        self._model = task.model if is_layer else internals.with_autograph(task.model)
        self._metrics_of: dict[Any, list[keras.Metric]] = {}
        self.metrics: dict[str, keras.Metric] = {}  # Filled by the first call.

    def __call__(self, batch: Any, training: bool) -> dict[str, terms.Weighted]:
        if not isinstance(batch, tuple) or len(batch) not in (2, 3):
            raise UsageError(
                "Each element of the data must be a tuple (x, y) or (x, y, weight). Map it to "
                "one, or choose features=(x, y) in dist_train.data.tfds."
            )
        return self.score(batch, self.forward(batch[0], training))

    def forward(self, x: Any, training: bool) -> Any:
        """The model's outputs."""
        return self._model(x, training=training) if self._passes_training else self._model(x)

    def score(self, batch: Any, outputs: Any) -> dict[str, terms.Weighted]:
        """Each output's loss. The metrics are updated on the way."""
        task, y, weights = self._task, batch[1], terms.example_weights(batch)
        if not tf.nest.is_nested(outputs) or not _is_per_output(task.loss):
            values, weights, y, outputs = _score(task.loss, y, outputs, weights)
            self._measure("", task.metrics, y, outputs, weights, values)
            return {"": terms.Weighted(values, weights)}

        names = list(outputs) if isinstance(outputs, Mapping) else list(range(len(outputs)))
        if not isinstance(outputs, Mapping) and isinstance(y, Mapping):
            names = list(getattr(task.model, "output_names", names))
            outputs = dict(zip(names, outputs, strict=True))
        if task.metrics and not isinstance(task.metrics, Mapping):
            raise UsageError(f"With several outputs, metrics is a dict of lists, keyed by {names}.")
        result = {}
        for position, name in enumerate(names):
            loss, target, weight, factor, metrics = (
                _pick(nest, names, position)
                for nest in (task.loss, y, weights, task.loss_weights, task.metrics or None)
            )
            if loss is None:
                continue
            if target is None:
                raise UsageError(f"The output {name!r} has a loss, but y has no such member.")
            label = name if isinstance(name, str) else f"output_{name}"
            values, weight, target, output = _score(loss, target, outputs[name], weight)
            self._measure(f"{label}_", metrics or (), target, output, weight, values)
            result[label] = terms.Weighted(values, weight, 1.0 if factor is None else factor)
        return result

    def _measure(
        self, prefix: str, wanted: Any, y: Any, output: Any, weights: Any, values: tf.Tensor
    ) -> None:
        if prefix not in self._metrics_of:
            wanted = wanted if isinstance(wanted, list | tuple) else [wanted]
            self._metrics_of[prefix] = [_metric(metric, y, output) for metric in wanted]
            for metric in self._metrics_of[prefix]:
                if prefix + metric.name in self.metrics:
                    raise UsageError(f"Two metrics are named {metric.name!r}. Rename one.")
                self.metrics[prefix + metric.name] = metric
        for metric in self._metrics_of[prefix]:
            weight = None if weights is None else tf.cast(weights, tf.float32)
            if isinstance(metric, keras.metrics.Mean):
                weight = _per_token(weight, values)
            update = metric.update_state
            update = update if _is_keras(metric) else internals.with_autograph(update)
            update(y, output, **({} if weight is None else {"sample_weight": weight}))


def _per_token(weights: Any, values: tf.Tensor) -> Any:
    """Keras's means average within an example first, which would let its length show."""
    if values.shape.rank is None or values.shape.rank < 2 or values.shape[1:].is_fully_defined():
        return weights
    if weights is None:
        weights = tf.ones(tf.shape(values)[:1])
    return weights * tf.cast(tf.reduce_prod(tf.shape(values)[1:]), tf.float32)


def _is_keras(value: Any) -> bool:
    return isinstance(value, str) or getattr(value, "__module__", "").startswith("keras.")


def _is_per_output(loss: Any) -> bool:
    """A user's own lone loss sees all outputs at once."""
    return tf.nest.is_nested(loss) or _is_keras(loss)


def _pick(nest: Any, names: list[Any], position: int) -> Any:
    """One output's member of a dict or list. A lone value serves every output."""
    if isinstance(nest, Mapping):
        return nest.get(names[position])
    if isinstance(nest, list | tuple):
        if len(nest) != len(names):
            raise UsageError(f"The model has {len(names)} outputs, but a list has {len(nest)}.")
        return nest[position]
    return nest


def _widen(tensor: Any) -> Any:
    if tf.is_tensor(tensor) and tensor.dtype in (tf.float16, tf.bfloat16):
        return tf.cast(tensor, tf.float32)
    return tensor


def _score(loss: Any, y: Any, output: Any, weights: Any) -> tuple[tf.Tensor, Any, Any, Any]:
    """Returns the loss's values and weights, and the target and output as it saw them."""
    masks = [internals.get_mask(output), internals.get_mask(y)]
    y, output = tf.nest.map_structure(_widen, (y, output))
    if isinstance(loss, str):
        try:
            loss = keras.losses.get(loss)
        except ValueError:
            names = [name for name in dir(keras.losses) if not name.startswith("_")]
            raise UsageError(f"Keras has no loss {loss!r}. {suggest(loss, names)}") from None
    if not callable(loss) or isinstance(loss, type):
        raise UsageError(f"The loss must be a Keras loss, its name or a function, not {loss!r}.")
    if tf.is_tensor(y) and tf.is_tensor(output) and None not in (y.shape.rank, output.shape.rank):
        token_axes = max((m.shape.rank for m in masks if m is not None), default=0)
        if tf.is_tensor(weights) and weights.shape[-1] != 1:
            token_axes = max(token_axes, weights.shape.rank)
        y, output = _align(y, output, token_axes if _is_keras(loss) else 0)

    if isinstance(loss, keras.losses.Loss):
        dtype = output.dtype if tf.is_tensor(output) and output.dtype.is_floating else loss.dtype
        arguments = tf.nest.map_structure(lambda tensor: tf.cast(tensor, dtype), (y, output))
        function = loss.call
        if type(loss).__call__ is not keras.losses.Loss.__call__:
            function = copy.copy(loss)
            function.reduction = None
    else:
        function, arguments = loss, (y, output)
    values = (function if _is_keras(loss) else internals.with_autograph(function))(*arguments)
    if not tf.is_tensor(values):
        raise UsageError(f"The loss returned {values!r}. Return a tensor, one value per example.")
    if values.shape.rank is None:
        raise UsageError("The loss's rank is unknown. Give it a shape with tf.ensure_shape.")
    weights = terms.combine(values.shape.rank, weights, internals.get_mask(values), *masks)
    return values, weights, y, output


def _align(y: tf.Tensor, output: tf.Tensor, token_axes: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Lines up [n] with [n, 1], which would otherwise broadcast to [n, n].

    Keras's losses average over the last axis, so that axis must not be the one that masks
    and weights tell apart.
    """
    if y.shape.rank + 1 == output.shape.rank and output.shape[-1] == 1:
        return y[..., None], output
    if output.shape.rank + 1 == y.shape.rank and y.shape[-1] == 1:
        return y, output[..., None]
    if y.shape.rank == output.shape.rank == token_axes:
        return y[..., None], output[..., None]
    return y, output


def _metric(metric: Any, y: Any, output: Any) -> keras.Metric:
    if isinstance(metric, str) and metric in ("accuracy", "acc"):
        if output.shape.rank < 2 or output.shape[-1] == 1:
            return keras.metrics.BinaryAccuracy(name=metric)
        if y.shape.rank == output.shape.rank and y.shape[-1] == output.shape[-1]:
            return keras.metrics.CategoricalAccuracy(name=metric)
        return keras.metrics.SparseCategoricalAccuracy(name=metric)
    try:
        found = keras.metrics.get(metric)
    except ValueError:
        names = [name for name in dir(keras.metrics) if not name.startswith("_")]
        raise UsageError(f"Keras has no metric {metric!r}. {suggest(str(metric), names)}") from None
    if not isinstance(found, keras.Metric):
        found = keras.metrics.MeanMetricWrapper(found, name=getattr(found, "__name__", "metric"))
    if isinstance(metric, str):
        found.name = metric
    return found
