"""A task's loss on one device and the whole batch, with none of the code that trains it.

Keras matches outputs with losses, and a plain tape differentiates.
"""

import collections
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import cast

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import internals, keras_passes, keras_training, tapes
from dist_train.compat.tensor_types import Gradient, Nest, Optimizer, Variable
from dist_train.model import paths
from dist_train.step.objective import BoundObjective
from dist_train.task import Task


def gradients(
    task: Task, objective: BoundObjective, batches: Sequence[Nest], variables: Sequence[Variable]
) -> list[Gradient | None]:
    """Returns the gradient of the objective's loss with respect to each of `variables`.

    `batches` is the whole batch. It has several parts only where their shapes differ.
    """
    means = _Means()
    for batch in batches if len(batches) > 1 else ():
        _loss(task, objective, batch, means)
    means.are_counted = len(batches) > 1
    with tf.GradientTape() as tape:
        parts = [_loss(task, objective, batch, means) for batch in batches]
        in_loss = objective.penalties.in_the_loss[True]
        regularised = [
            v for v in variables if getattr(v, "regularizer", None) and id(v) not in in_loss
        ]
        parts += [v.regularizer(v) for v in regularised]
        loss = tf.add_n([tf.cast(part, tf.float32) for part in parts])
    return list(
        tape.gradient(loss, list(map(paths.backing, variables)), unconnected_gradients="zero")
    )


def of_first_apply(task: Task, batch: Nest) -> dict[int, Gradient]:
    """Returns the gradients that `train_step` first applies, by variable `id`."""
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    if task.class_weight:
        labels = np.reshape(y, len(y)) if np.size(y) == len(y) else np.argmax(y, -1)
        by_class = {int(label): weight for label, weight in task.class_weight.items()}
        weights = np.vectorize(lambda label: by_class.get(round(label), 1.0), ["float32"])(labels)
        batch = x, y, tf.constant(weights)
    found: dict[int, Gradient] = {}

    def apply(
        _: Callable[..., None],
        optimizer: Optimizer,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
    ) -> None:
        if not found:
            found.update(zip(map(id, variables), gradients, strict=True))

    base = keras.optimizers.Optimizer
    with (
        keras_training.wrapped_everywhere(base, "apply", apply),
        keras_training.wrapped_everywhere(base, "scale_loss", lambda _, __, loss: loss),
        tapes.inlining_functions(),
    ):
        task.keras_model.train_step(batch)
    return found


class _Means:
    """Gives a part's share of a weighted mean, once it has counted all the parts' weights."""

    def __init__(self) -> None:
        self.are_counted, self.rows = False, 0
        self._weights: dict[Hashable, float] = collections.defaultdict(float)

    def share(self, key: Hashable, values: tf.Tensor, *factors: tf.Tensor | None) -> tf.Tensor:
        values = tf.cast(values, tf.float32)
        weights = tf.ones_like(values) * (1 if values.shape.rank else self.rows)
        for factor in (tf.cast(f, tf.float32) for f in factors if f is not None):
            if factor.shape.rank > values.shape.rank and factor.shape[-1] == 1:
                factor = factor[..., 0]
            if (missing := values.shape.rank - factor.shape.rank) >= 0:
                weights *= tf.stop_gradient(factor[(..., *[None] * missing)])
        weight = float(tf.reduce_sum(weights))
        self._weights[key] += 0 if self.are_counted else weight
        total = tf.reduce_sum(tf.math.multiply_no_nan(values, weights))
        return total / ((self._weights[key] if self.are_counted else weight) or 1)


class _Head(keras.losses.Loss):
    def __init__(self, loss: Callable[..., tf.Tensor] | str, means: _Means, key: Hashable) -> None:
        super().__init__()
        self._loss = keras.losses.get(loss) if isinstance(loss, str) else loss
        self._means, self._key = means, key

    def __call__(
        self, y: tf.Tensor, output: tf.Tensor, sample_weight: tf.Tensor | None = None
    ) -> tf.Tensor:
        loss, masks = self._loss, [internals.get_mask(each) for each in (y, output)]
        if isinstance(loss, keras.losses.Loss):
            loss = keras_passes.unreduced(loss)
        if tf.is_tensor(output) and output.dtype.size < 4 and output.dtype.is_floating:
            output = tf.cast(output, tf.float32)
        if tf.is_tensor(y) and tf.is_tensor(output):
            tokens = max(
                (f.shape.rank for f in (*masks, sample_weight) if f is not None), default=0
            )
            if output.shape == [*y.shape, 1]:
                y = y[..., None]
            elif y.shape == [*output.shape, 1]:
                output = output[..., None]
            elif y.shape.rank == output.shape.rank == tokens and output.shape[-1] != 1:
                y, output = y[..., None], output[..., None]
        try:
            values = loss(y, output)
        except (TypeError, tf.errors.InvalidArgumentError):
            values = loss(tf.nest.map_structure(lambda t: tf.cast(t, tf.float32), y), output)
        factors = sample_weight, internals.get_mask(values), *masks
        return self._means.share(self._key, values, *factors)


def _loss(task: Task, objective: BoundObjective, batch: Nest, means: _Means) -> tf.Tensor:
    layers = paths.layers(objective.parts).values()
    for layer in layers:
        internals.take_added_losses(layer)
    means.rows = tf.nest.flatten(batch)[0].shape[0]
    parts = (
        _of_objective(objective, batch, means) if task.objectives else _of_model(task, batch, means)
    )
    added = [loss for layer in layers for loss in internals.take_added_losses(layer).values()]
    for number, loss in enumerate([] if objective.penalties.were_read else added):
        parts.append(tf.reduce_sum(loss) if loss.shape.rank else means.share(number, loss))
    return tf.add_n([tf.cast(part, tf.float32) for part in parts])


def _of_model(task: Task, batch: Nest, means: _Means) -> list[tf.Tensor]:
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    outputs = _called(task.keras_model, x)
    if task.loss is None:
        return []
    is_specific = callable(task.loss) and not task.loss.__module__.startswith("keras.")
    if is_specific and not tf.nest.is_nested(task.loss_weights):
        factor = 1.0 if task.loss_weights is None else task.loss_weights
        return [
            _Head(cast(Callable[..., tf.Tensor], task.loss), means, "")(y, outputs, weights)
            * factor
        ]
    losses = task.loss
    if not tf.nest.is_nested(losses):
        losses = tf.nest.map_structure(lambda _: task.loss, outputs)
    heads = [loss and _Head(loss, means, f"{n}") for n, loss in enumerate(tf.nest.flatten(losses))]
    factors = task.loss_weights
    if isinstance(factors, Mapping) and isinstance(losses, Mapping):
        factors = {name: factors.get(name, 1.0) for name in losses}
    judge = keras.Model()
    judge.output_names = getattr(task.model, "output_names", None)
    judge.compile(
        loss=tf.nest.pack_sequence_as(losses, heads),
        loss_weights=tf.nest.map_structure(lambda f: f and float(f), factors),
    )
    return [judge.compute_loss(x, y, outputs, weights)]


def _of_objective(objective: BoundObjective, batch: Nest, means: _Means) -> list[tf.Tensor]:
    forward, loss = objective.definition.forward, objective.definition.loss
    result = _called(loss, batch, _called(forward, batch)) if forward else _called(loss, batch)
    members = batch if isinstance(batch, tuple) else ()
    given = [*map(internals.get_mask, members[1:2])]
    given += members[2:] if objective.weighs and len(members) == 3 else ()
    return [
        means.share(name, *value)
        if isinstance(value, tuple)
        else means.share(name, value, internals.get_mask(value), *given)
        for name, value in (result if isinstance(result, Mapping) else {"": result}).items()
    ]


def _called(function: Callable[..., Nest], *arguments: Nest) -> Nest:
    takes = (
        isinstance(function, keras.Layer) or "training" in inspect.signature(function).parameters
    )
    return function(*arguments, training=True) if takes else function(*arguments)
