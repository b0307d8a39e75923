"""The private parts of Keras's trainer and optimizers that a compiled model is run through."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.losses import loss as reductions
from keras.src.trainers import compile_utils

from dist_train.compat.patching import wrapped

Wrapper = Callable[..., Any]


def wrapped_everywhere(base: type, name: str, wrapper: Wrapper) -> contextlib.ExitStack:
    """Wraps a method in `base`, in its ancestors and in all of its subclasses."""
    kinds, waiting = dict.fromkeys(base.__mro__), [base]
    while waiting:
        found: list[type] = waiting.pop().__subclasses__()
        kinds |= dict.fromkeys(found)
        waiting += found
    stack = contextlib.ExitStack()
    for kind in kinds:
        if name in vars(kind):
            stack.enter_context(wrapped(kind, name, wrapper))
    return stack


def routing_fit(fit: Wrapper) -> contextlib.AbstractContextManager[None]:
    """Has this thread call `fit(model, ...)` for Keras's own `fit`, but not for a subclass's."""
    owner = next(kind for kind in keras.Model.__mro__ if "fit" in vars(kind))
    return wrapped(owner, "fit", lambda _, *arguments, **options: fit(*arguments, **options))


def on_reducing(seen: Callable[[tf.Tensor, str, Any], Any]) -> Any:
    """Calls `seen(loss, reduction, divisor)` for the result of each Keras loss, which it replaces.

    `divisor` is `None` where the loss is not divided, or is divided by its number of values.
    """

    def reduce(
        original: Any,
        values: Any,
        sample_weight: Any = None,
        mask: Any = None,
        reduction: str = "sum_over_batch_size",
        dtype: Any = None,
    ) -> Any:
        loss, weights = original(values, sample_weight, mask, reduction, dtype), mask
        if reduction == "mean_with_sample_weight":
            weights = reductions.apply_mask(sample_weight, mask, "float32", reduction)
        elif reduction not in ("mean", "sum_over_batch_size"):
            weights = None
        divisor = None if weights is None else tf.reduce_sum(tf.cast(weights, tf.float32))
        return seen(loss, reduction, divisor)

    return wrapped(reductions, "reduce_weighted_values", reduce)


def call(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def compute_loss(model: keras.Model, *arguments: Any, training: bool) -> tf.Tensor:
    """`compute_loss(x, y, y_pred, sample_weight)`, with `training` if the model's own takes it."""
    return model._compute_loss(*arguments, training=training)


def update_compiled_metrics(model: keras.Model, y: Any, outputs: Any, weights: Any) -> None:
    if model._compile_metrics is not None:
        model._compile_metrics.update_state(y, outputs, weights)


def loss_tracker(model: keras.Model) -> keras.metrics.Mean:
    return model._loss_tracker


def output_trackers(model: keras.Model) -> list[keras.metrics.Mean]:
    """The means behind each output's `_loss`. The first call of the loss makes them."""
    return [] if model._compile_loss is None else list(model._compile_loss.metrics)


def held_metrics(layer: keras.Layer) -> list[keras.Metric]:
    """Every metric with a state of its own, whether or not the layer's `metrics` lists it."""
    own = layer._get_own_metrics() if isinstance(layer, keras.Model) else layer._metrics
    found: list[keras.Metric] = []
    for metric in [*layer.metrics, *own]:
        found += metric.metrics if isinstance(metric, compile_utils.CompileMetrics) else [metric]
    return found


def replace_value(variable: keras.Variable, value: tf.Variable) -> None:
    variable._value = value


def inner(optimizer: Any) -> Any:
    """An optimizer without any `LossScaleOptimizer` around it."""
    is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaler else optimizer


def family(optimizer: Any) -> list[Any]:
    """An optimizer, and those that it hands variables on to."""
    if inner(optimizer) is not optimizer:
        return [optimizer, *family(inner(optimizer))]
    return [optimizer, *getattr(optimizer, "optimizers", ())]


def counter(optimizer: Any) -> keras.Variable:
    """The count of calls of `apply`, which the schedule reads."""
    return optimizer._iterations


@contextlib.contextmanager
def with_strategy(optimizers: Sequence[Any], strategy: Any) -> Iterator[None]:
    """Makes Keras optimizers create and write their variables through `strategy`."""
    before = [optimizer._distribution_strategy for optimizer in optimizers]
    for optimizer in optimizers:
        optimizer._distribution_strategy = strategy
    try:
        yield
    finally:
        for optimizer, original in zip(optimizers, before, strict=True):
            optimizer._distribution_strategy = original


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    """Makes the slots under the present strategy, whichever the optimizer was made under."""
    if not optimizer.built:
        with with_strategy(family(optimizer), tf.distribute.get_strategy()):
            optimizer.build(list(variables))


def apply_joined(optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
    """Makes the whole of an update that the optimizer would accumulate itself, from its mean."""
    count, calls = optimizer.gradient_accumulation_steps, optimizer._iterations
    if optimizer.use_ema:  # Keras moves the averages after every batch.
        for _ in range(count - 1):
            optimizer._update_model_variables_moving_average(optimizer._trainable_variables)
    calls.assign(calls // count * count + count - 1)
    optimizer.apply([tf.convert_to_tensor(g) * count for g in gradients], variables)


def scaling_locally() -> contextlib.AbstractContextManager[None]:
    """Has a `LossScaleOptimizer` look at this replica's gradients alone."""

    def apply(_: Any, optimizer: Any, *arguments: Any) -> None:
        optimizer._common_apply(*arguments)

    return wrapped(keras.optimizers.LossScaleOptimizer, "_tf_apply", apply)


def logs_batches(board: keras.callbacks.TensorBoard) -> bool:
    return bool(board.update_freq != "epoch" or board.write_steps_per_second or board._should_trace)


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """The losses and metrics that `compile` was given."""
    given = model._compile_config.config
    return {name: given[name] for name in ("loss", "loss_weights", "metrics", "weighted_metrics")}


def settings(part: Any) -> dict[str, Any]:
    """A loss's or an optimizer's plain settings. `get_config` fails for many of users' own."""
    found = vars(part) | getattr(part, "_fn_kwargs", {})
    if (rate := found.get("_learning_rate")) is not None:
        found["learning_rate"] = float(rate.numpy()) if isinstance(rate, keras.Variable) else None
        if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
            found["learning_rate"] = f"{type(rate).__name__} {settings(rate)}"
    return {
        name: value
        for name, value in found.items()
        if isinstance(value, bool | int | float | str | None)
        if name[0] != "_" and name not in ("name", "built")
    }
