"""The short form of a task (model, loss, metrics) as the loss function of an `Objective`."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import keras
import tensorflow as tf

from dist_train.compat import internals, keras_passes
from dist_train.compat.tensor_types import Nest
from dist_train.errors import UsageError, suggest
from dist_train.frontend.heads import Head, heads, is_keras
from dist_train.step import terms
from dist_train.step.objective import takes_training
from dist_train.task import Task

if TYPE_CHECKING:
    from dist_train.task import Loss

# Keras's losses that score each value alone. The others take the last axis as one whole.
_PER_VALUE = {"binary_crossentropy", "binary_focal_crossentropy", "hinge", "squared_hinge", "huber"}
_PER_VALUE |= {"mean_absolute_error", "mean_absolute_percentage_error", "mean_squared_error"}
_PER_VALUE |= {"mean_squared_logarithmic_error", "log_cosh", "poisson"}


class Scored(NamedTuple):
    """A head's loss values and weights, with the target and output as the loss saw them."""

    values: tf.Tensor
    weights: tf.Tensor | None
    masks: list[tf.Tensor | None]
    y: Nest
    output: Nest


class Supervised:
    """Calls the model on `x`, scores each output against `y`, and updates the metrics."""

    splits = True

    def __init__(self, task: Task) -> None:
        if not callable(task.model):
            raise UsageError(
                f"The model, a {type(task.model).__name__}, cannot be called. Give it a "
                "__call__(x), or describe the loss with dist_train.Objective."
            )
        methods = "train_step", "test_step", "compute_loss", "compute_metrics"
        for name in keras_passes.overrides(task.model, *methods):
            raise UsageError(
                f"The model has a {name} of its own, which a task with an optimizer and a loss "
                "would not call. Give those to model.compile(), and the compiled model to the Task."
            )
        self._task = task
        self._passes_training = takes_training(task.model)
        is_layer = isinstance(task.model, keras.Layer)
        self._model = task.model if is_layer else internals.with_autograph(task.model)
        self._metrics_of: dict[str, list[keras.Metric]] = {}
        self._wants_floats: set[str] = set()
        self.metrics: dict[str, keras.Metric] = {}  # Filled by the first call.
        self.kinds: dict[str, str] = {}
        self.reads_training = self._passes_training and not is_layer

    def __call__(self, batch: Nest, training: bool) -> dict[str, terms.Weighted]:
        return self.score(batch, self.forward(batch, training), training)

    def forward(self, batch: Nest, training: bool) -> Nest:
        """Returns the model's outputs."""
        if not self._has_labels(batch) and (self._task.loss is not None or self._task.metrics):
            raise UsageError(
                "Each element of the data must be a tuple (x, y) or (x, y, weight). Map it to "
                "one, or choose features=(x, y) in dist_train.data.tfds."
            )
        x = batch[0] if isinstance(batch, tuple) else batch
        return self._model(x, training=training) if self._passes_training else self._model(x)

    def score(self, batch: Nest, outputs: Nest, training: bool) -> dict[str, terms.Weighted]:
        """Returns each output's loss. The metrics are updated on the way."""
        result = {}
        for head in heads(self._task, batch, outputs) if self._has_labels(batch) else ():
            scored = self._score(head)
            self._measure(head, scored)
            if head.loss is None:
                continue
            values, weights = scored.values, scored.weights
            if values.shape.rank == 0 and head.weights is not None:
                raise UsageError(
                    "The loss returns one number for the batch, which the data's sample weights "
                    "cannot reach. Return a value per example, or leave the weights out."
                )
            if getattr(head.loss, "reduction", None) == "sum" and values.shape.rank:
                values, weights = terms.weighted_sum(values, weights), None
                self.kinds[head.label] = terms.SUM
            result[head.label] = terms.Weighted(values, weights, head.factor)
        return result

    def _has_labels(self, batch: Nest) -> TypeGuard[tuple[Nest, ...]]:
        return isinstance(batch, tuple) and len(batch) in (2, 3)

    def _score(self, head: Head) -> Scored:
        loss, weights = _loss(head.loss), head.weights
        masks = [internals.get_mask(head.output), internals.get_mask(head.y)]
        y, output = tf.nest.map_structure(_widen, (head.y, head.output))
        if all(tf.is_tensor(each) and each.shape.rank is not None for each in (y, output)):
            token_axes = max((m.shape.rank for m in masks if m is not None), default=0)
            if weights is not None and tf.is_tensor(weights) and weights.shape[-1] != 1:
                token_axes = max(token_axes, weights.shape.rank)
            y, output = _align(y, output, token_axes if _is_per_value(loss) else 0)
        if loss is None:  # Metrics alone, which have a value wherever a loss would.
            first = tf.nest.flatten(output)[0]
            values = first[..., 0] if first.shape.rank > 1 else first
        else:
            values = self._call(loss, head.label, y, output)
        if not tf.is_tensor(values):
            raise UsageError(
                f"The loss returned {values!r}. Return a tensor, one value per example."
            )
        if values.shape.rank is None:
            raise UsageError("The loss's rank is unknown. Give it a shape with tf.ensure_shape.")
        masks.insert(0, internals.get_mask(values))
        return Scored(values, terms.combine(values.shape.rank, weights, *masks), masks, y, output)

    def _call(self, loss: keras.Loss, label: str, y: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        function, is_object = loss, isinstance(loss, keras.losses.Loss)
        if is_object:
            overridden = type(loss).__call__ is not keras.losses.Loss.__call__
            function = keras_passes.unreduced(loss) if overridden else loss.call
        function = function if is_keras(loss) else internals.with_autograph(function)
        is_float = tf.is_tensor(output) and output.dtype.is_floating
        dtype = output.dtype if is_float else getattr(loss, "dtype", tf.float32)
        if is_object:
            return function(*tf.nest.map_structure(lambda t: tf.cast(t, dtype), (y, output)))
        if label not in self._wants_floats:
            try:
                return function(y, output)
            except (TypeError, tf.errors.InvalidArgumentError):
                # `fit` makes floats of labels, and a function that was written for it needs them.
                if all(part.dtype == dtype for part in tf.nest.flatten(y)):
                    raise
                self._wants_floats.add(label)
        return function(tf.nest.map_structure(lambda part: tf.cast(part, dtype), y), output)

    def _measure(self, head: Head, scored: Scored) -> None:
        prefix, (values, weights, _, y, output) = head.label and f"{head.label}_", scored
        if prefix not in self._metrics_of:
            self._metrics_of[prefix] = [_metric(metric, y, output) for metric in head.metrics]
            for metric in self._metrics_of[prefix]:
                if prefix + metric.name in self.metrics:
                    raise UsageError(f"Two metrics are named {metric.name!r}. Rename one.")
                if any(metric is other for other in self.metrics.values()):
                    raise UsageError(
                        f"The metric {metric.name!r} is given for two outputs, whose scores it "
                        "would mix. Make one for each."
                    )
                self.metrics[prefix + metric.name] = metric
        for metric in self._metrics_of[prefix]:
            weight = None if weights is None else tf.cast(weights, tf.float32)
            if isinstance(metric, keras.metrics.Mean):
                weight = _per_token(weight, values)
            update = metric.update_state
            update = update if is_keras(metric) else internals.with_autograph(update)
            update(y, output, **({} if weight is None else {"sample_weight": weight}))


def _per_token(weights: tf.Tensor | None, values: tf.Tensor) -> tf.Tensor | None:
    """Scales weights by each example's length, since Keras's means average within an example."""
    if values.shape.rank is None or values.shape.rank < 2:
        return weights
    # Weights for each token may get the padding trimmed, which must not change the metric's scale.
    if values.shape[1:].is_fully_defined() and (weights is None or weights.shape.rank == 1):
        return weights
    if weights is None:
        weights = tf.ones(tf.shape(values)[:1])
    return weights * tf.cast(tf.reduce_prod(tf.shape(values)[1:]), tf.float32)


def _widen(tensor: tf.Tensor) -> tf.Tensor:
    if tf.is_tensor(tensor) and tensor.dtype in (tf.float16, tf.bfloat16):
        return tf.cast(tensor, tf.float32)
    return tensor


def _loss(loss: "Loss") -> keras.Loss:
    if isinstance(loss, str):
        try:
            return keras.losses.get(loss)
        except ValueError:
            names = [name for name in dir(keras.losses) if not name.startswith("_")]
            raise UsageError(f"Keras has no loss {loss!r}. {suggest(loss, names)}") from None
    if loss is not None and (not callable(loss) or isinstance(loss, type)):
        raise UsageError(f"The loss must be a Keras loss, its name or a function, not {loss!r}.")
    return loss


def _is_per_value(loss: object) -> bool:
    name = getattr(getattr(loss, "fn", loss), "__name__", None)
    return loss is None or (is_keras(loss) and name in _PER_VALUE)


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


def _metric(
    metric: keras.Metric | str | Callable[..., tf.Tensor], y: tf.Tensor, output: tf.Tensor
) -> keras.Metric:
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
        name = getattr(found, "__name__", getattr(found, "name", "metric"))
        function = found if is_keras(found) else internals.with_autograph(found)
        found = keras.metrics.MeanMetricWrapper(functools.partial(_per_row, function), name=name)
    if isinstance(metric, str):
        found.name = metric
    return found


def _per_row(function: Callable[..., tf.Tensor], y: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """Repeats a metric's batch mean for each example, so that batches count by their size."""
    values = tf.convert_to_tensor(function(y, output))
    return tf.fill([terms.rows_of(output)], values) if values.shape.rank == 0 else values
