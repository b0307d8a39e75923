"""The private parts of Keras's trainer and optimizers that a compiled model is run through."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias, cast

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from keras.src.dtype_policies import dtype_policy
from keras.src.losses import loss as reductions
from keras.src.optimizers import base_optimizer
from keras.src.saving import saving_lib
from keras.src.trainers import compile_utils
from keras.src.trainers.epoch_iterator import EpochIterator
from keras.src.utils import tracking
from packaging.version import Version

from dist_train.compat import internals, keras_structure
from dist_train.compat.patching import wrapped
from dist_train.compat.tensor_types import Gradient, Nest, Optimizer, Variable

# From 3.16 on, `fit` traces a full batch with its size, by which each output's loss is logged.
KNOWS_FULL_BATCHES = Version(keras.__version__) >= Version("3.16.dev0")

Wrapper = Callable[..., object]
SAVE_MODEL = saving_lib, "save_model"  # Every way of writing a .keras file ends in it.
Epochs: TypeAlias = TFEpochIterator
_TRAINER = next(kind for kind in keras.Model.__mro__ if "fit" in vars(kind))
_COMPILER = next(kind for kind in keras.Model.__mro__ if "compile" in vars(kind))
_RESULTS = next(kind for kind in keras.Model.__mro__ if "_get_metrics_result_or_logs" in vars(kind))
_COMPILE = vars(_COMPILER)["compile"]
keras_fit: Wrapper = vars(_TRAINER)["fit"]  # Keras's own, even while `fit` is routed to ours.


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
    """Makes this thread call `fit(model, ...)` in place of Keras's own `fit`.

    A subclass's `fit` still runs, and reaches ours through `super()`.
    """
    return wrapped(_TRAINER, "fit", lambda _, *arguments, **options: fit(*arguments, **options))


def around_calls(around: Wrapper) -> contextlib.AbstractContextManager[None]:
    """Calls `around(layer, call, arguments)` in place of each layer's `call`."""

    def call(original: Wrapper, layer: keras.Layer, *arguments: object, **named: object) -> object:
        return around(layer, lambda: original(layer, *arguments, **named), (arguments, named))

    return wrapped(keras.Operation, "__call__", call)


def noting_compiles() -> contextlib.AbstractContextManager[None]:
    """Remembers the `jit_compile` that each `compile` is given, for `asked_jit`."""

    def compile(original: Wrapper, model: keras.Model, *given: object, **named: object) -> None:
        original(model, *given, **named)
        asked = inspect.signature(_COMPILE).bind(model, *given, **named).arguments
        model._compile_config.asked_jit = asked.get("jit_compile", "auto")

    return wrapped(_COMPILER, "compile", compile)


def compile_plainly(model: keras.Model, **arguments: object) -> None:
    """Calls Keras's own `compile`, whatever a subclass has made of it."""
    asked = getattr(model._compile_config, "asked_jit", "auto")
    _COMPILE(model, **arguments)
    model._compile_config.asked_jit = asked


def asked_jit(model: keras.Model) -> bool | None:
    """Returns the `jit_compile` that the user chose, or `None` if it was left to Keras."""
    is_default = getattr(model._compile_config, "asked_jit", "auto") == "auto"
    is_default = is_default and model.jit_compile == model._resolve_auto_jit_compile()
    return None if is_default else bool(model.jit_compile)


def default_policy(name: str) -> contextlib.AbstractContextManager[None]:
    """Makes Keras return to the dtype policy `name` after each `clear_session`."""

    def current(original: Wrapper) -> object:
        if global_state.get_global_attribute("dtype_policy") is None:
            keras.config.set_dtype_policy(name)
        return original()

    return wrapped(dtype_policy, "dtype_policy", current)


def compilation(model: keras.Model) -> tuple[object, ...]:
    """Returns objects that Keras replaces whenever it would trace the training step again."""
    return model._compile_config, model.optimizer, model.train_function


def has_own_train_function(model: keras.Model) -> bool:
    """Returns whether the user has replaced the training function that Keras makes."""
    functions = filter(None, (model.train_function, model.make_train_function))
    return any(not getattr(f, "__module__", "").startswith("keras.") for f in functions)


def restored_epoch(model: keras.Model) -> int | None:
    """Returns the epoch at which `BackupAndRestore` has told `fit` to go on."""
    return model._initial_epoch


@contextlib.contextmanager
def noting_epochs() -> Iterator[list[Epochs]]:
    """Lists the first iterator that Keras's own loops start. Each pass over it is an epoch."""
    found: list[Epochs] = []

    def reset(original: Wrapper, epochs: Epochs) -> None:
        found[:] = found or [epochs]
        original(epochs)

    with wrapped(EpochIterator, "reset", reset):
        yield found


def continue_pass(epochs: Epochs) -> None:
    """Makes the next loop over `epochs` go on where the last one was left."""
    rest = epochs._epoch_iterator

    def once() -> Iterator[object]:
        del epochs._enumerate_iterator
        return cast(Iterator[object], rest)

    epochs._enumerate_iterator = once


def with_earlier_logs(logs: Mapping[str, object]) -> contextlib.AbstractContextManager[None]:
    """Gives an epoch that makes no step in this process the logs of its last step."""

    def result(original: Wrapper, model: keras.Model, given: object) -> object:
        return original(model, given or dict(logs))

    return wrapped(_RESULTS, "_get_metrics_result_or_logs", result)


def start_at_epoch(model: keras.Model, epoch: int | None) -> None:
    model._initial_epoch = epoch


def strategy_of(model: keras.Model) -> tf.distribute.Strategy | None:
    """Returns the strategy in whose scope a model was made."""
    return model._distribute_strategy


def forget_strategy(model: keras.Model) -> None:
    model._distribute_strategy = None


def validation(
    model: keras.Model, data: tuple[object, ...], batch_size: int | None, steps: int | None
) -> Callable[[Sequence[keras.callbacks.Callback]], dict[str, float | list[float]]]:
    """Returns a function that calls the model's `evaluate` as Keras's `fit` does after an epoch."""
    given = dict(zip(("x", "y", "sample_weight"), data, strict=True), batch_size=batch_size)
    each = model.steps_per_execution
    batches = TFEpochIterator(
        model.distribute_strategy, steps_per_epoch=steps, steps_per_execution=each, **given
    )

    def validate(callbacks: Sequence[keras.callbacks.Callback]) -> dict[str, float | list[float]]:
        listed = keras.callbacks.CallbackList()
        listed.callbacks, model._eval_epoch_iterator = list(callbacks), batches
        try:
            cached = {"return_dict": True, "_use_cached_eval_dataset": True}
            return dict(model.evaluate(steps=steps, callbacks=listed, **given, **cached))
        finally:
            del model._eval_epoch_iterator

    return validate


def on_reducing(
    seen: Callable[[tf.Tensor, str, tf.Tensor, tf.Tensor], tf.Tensor],
) -> contextlib.AbstractContextManager[None]:
    """Calls `seen(loss, reduction, divisor, total)` for each Keras loss, and returns that instead.

    `divisor` is `None` where the loss is not divided, or is divided by its number of values.
    `total` is the loss before it is divided, or `None` if its weights cannot cancel.
    """

    def reduce(
        original: Callable[..., tf.Tensor],
        values: tf.Tensor,
        sample_weight: tf.Tensor | None = None,
        mask: tf.Tensor | None = None,
        reduction: str = "sum_over_batch_size",
        dtype: str | None = None,
    ) -> tf.Tensor:
        loss, weights = original(values, sample_weight, mask, reduction, dtype), mask
        total = None
        if reduction == "mean_with_sample_weight":
            if sample_weight is not None and loss.shape.rank == 0 < len(values.shape):
                total = original(values, sample_weight, mask, "sum", dtype)
            weights = reductions.apply_mask(sample_weight, mask, "float32", reduction)
        elif reduction not in ("mean", "sum_over_batch_size"):
            weights = None
        divisor = None if weights is None else tf.reduce_sum(tf.cast(weights, tf.float32))
        return seen(loss, reduction, divisor, total)

    return wrapped(reductions, "reduce_weighted_values", reduce)


def call(model: keras.Model, x: Nest, training: bool) -> Nest:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def compute_loss(model: keras.Model, *arguments: Nest, training: bool) -> tf.Tensor:
    """Calls `compute_loss(x, y, y_pred, sample_weight)`, with `training` if it takes that."""
    return model._compute_loss(*arguments, training=training)


def update_compiled_metrics(
    model: keras.Model, y: Nest, outputs: Nest, weights: Nest | None
) -> None:
    if model._compile_metrics is not None:
        model._compile_metrics.update_state(y, outputs, weights)


def loss_tracker(model: keras.Model) -> keras.metrics.Mean:
    return model._loss_tracker


def output_trackers(model: keras.Model) -> list[keras.metrics.Mean]:
    """Returns the means behind each output's `_loss`. The first call of the loss makes them."""
    return [] if model._compile_loss is None else list(model._compile_loss.metrics)


def held_metrics(layer: keras.Layer) -> list[keras.Metric]:
    """Returns every metric of a layer that has state, whether or not `metrics` lists it."""
    attached = layer._get_own_metrics() if isinstance(layer, keras.Model) else layer._metrics
    return _unpacked([*layer.metrics, *attached])


def listed_metrics(model: keras.Model) -> list[keras.Metric]:
    """Returns those that Keras resets at the start of an epoch."""
    return _unpacked(model.metrics)


def _unpacked(metrics: Sequence[keras.Metric]) -> list[keras.Metric]:
    found: list[keras.Metric] = []
    for metric in metrics:
        found += metric.metrics if isinstance(metric, compile_utils.CompileMetrics) else [metric]
    return found


def inner(optimizer: Optimizer) -> Optimizer:
    """Returns an optimizer without any `LossScaleOptimizer` around it."""
    is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaler else optimizer


def scales_loss(optimizer: Optimizer) -> bool:
    """Returns whether an optimizer divides its gradients by a fixed or a dynamic loss scale."""
    return inner(optimizer) is not optimizer or bool(optimizer.loss_scale_factor)


def held_optimizers(model: object) -> list[keras.Optimizer]:
    """Returns the optimizers among a model's attributes, and in its lists and dicts."""
    found: list[object] = []
    for value in (v for name, v in vars(model).items() if not keras_structure.is_of_tracking(name)):
        members = value.values() if isinstance(value, dict) else value
        found += members if isinstance(value, dict | list | tuple) else [value]
    return [each for each in found if isinstance(each, keras.Optimizer)]


def family(optimizer: Optimizer) -> list[Optimizer]:
    """Returns an optimizer, and those that it hands variables on to."""
    if inner(optimizer) is not optimizer:
        return [optimizer, *family(inner(optimizer))]
    return [optimizer, *getattr(optimizer, "optimizers", ())]


def counter(optimizer: Optimizer) -> keras.Variable:
    """Returns the count of calls of `apply`, which the schedule reads."""
    return optimizer._iterations


@contextlib.contextmanager
def with_strategy(
    optimizers: Sequence[Optimizer], strategy: tf.distribute.Strategy
) -> Iterator[None]:
    """Makes Keras optimizers create and write their variables through `strategy`."""
    before = [optimizer._distribution_strategy for optimizer in optimizers]
    for optimizer in optimizers:
        optimizer._distribution_strategy = strategy
    try:
        yield
    finally:
        for optimizer, original in zip(optimizers, before, strict=True):
            optimizer._distribution_strategy = original


def build_optimizer(optimizer: Optimizer, variables: Sequence[Variable]) -> None:
    """Makes the slots under the present strategy, whichever the optimizer was made under."""
    if not optimizer.built:
        with with_strategy(family(optimizer), tf.distribute.get_strategy()):
            optimizer.build(list(variables))


def slots(optimizers: Sequence[Optimizer]) -> set[int]:
    """Returns the `id` of each variable that an optimizer keeps for one of its weights."""
    lists = (
        each for optimizer in optimizers for each in internals.slot_lists(inner(optimizer)).values()
    )
    return {id(slot) for each in lists for slot in each if isinstance(slot, keras.Variable)}


def build_apart(
    optimizer: Optimizer,
    variables: Sequence[Variable],
    add_slot: Callable[[Variable, Callable[[], keras.Variable]], keras.Variable],
) -> None:
    """Builds an optimizer with `add_slot(weight, create)`, which chooses each slot's device."""
    base = base_optimizer.BaseOptimizer.add_variable_from_reference

    def add(reference_variable: Variable, *rest: str, **named: str) -> keras.Variable:
        return add_slot(
            reference_variable, lambda: base(optimizer, reference_variable, *rest, **named)
        )

    if not optimizer.built:
        vars(optimizer)["add_variable_from_reference"] = add
        try:
            optimizer.build(list(variables))
        finally:
            del vars(optimizer)["add_variable_from_reference"]


def twin_of(optimizer: Optimizer, variables: Sequence[Variable]) -> Optimizer:
    """Returns a built optimizer for other variables. It shares all settings and scalar state."""
    twin, state = object.__new__(type(optimizer)), list[keras.Variable]()
    tracker = tracking.Tracker({"variables": (lambda v: isinstance(v, keras.Variable), state)})
    fresh = {"_trainable_variables": [], "_trainable_variables_indices": {}, "built": False}
    vars(twin).update(vars(optimizer), **fresh, _variables=state, _tracker=tracker)
    build_optimizer(twin, variables)
    scalars = {n: v for n, v in vars(optimizer).items() if isinstance(v, keras.Variable)}
    vars(twin).update(scalars, _variables=[*(v for v in state if v.ndim), *scalars.values()])
    return twin


def decays(optimizer: Optimizer, variable: keras.Variable) -> bool:
    return optimizer.weight_decay is not None and bool(optimizer._use_weight_decay(variable))


def apply_joined(
    optimizer: Optimizer, gradients: Sequence[Gradient], variables: Sequence[Variable]
) -> None:
    """Applies a mean gradient as the optimizer would after accumulating it by itself."""
    count, calls = optimizer.gradient_accumulation_steps, optimizer._iterations
    if optimizer.use_ema:  # Keras moves the averages after every batch.
        for _ in range(count - 1):
            optimizer._update_model_variables_moving_average(optimizer._trainable_variables)
    calls.assign(calls // count * count + count - 1)
    optimizer.apply([tf.convert_to_tensor(g) * count for g in gradients], variables)


def scaling_locally() -> contextlib.AbstractContextManager[None]:
    """Makes a `LossScaleOptimizer` check only this replica's gradients."""

    def apply(_: Callable[..., None], optimizer: Optimizer, *arguments: Nest) -> None:
        optimizer._common_apply(*arguments)

    return wrapped(keras.optimizers.LossScaleOptimizer, "_tf_apply", apply)


def logs_batches(board: keras.callbacks.TensorBoard) -> bool:
    return bool(board.update_freq != "epoch" or board.write_steps_per_second or board._should_trace)


def compile_arguments(model: keras.Model) -> dict[str, object]:
    """Returns the losses and metrics that `compile` was given."""
    given = model._compile_config.config
    return {name: given[name] for name in ("loss", "loss_weights", "metrics", "weighted_metrics")}


def settings(part: keras.Loss | Optimizer) -> dict[str, object]:
    """Returns a loss's or an optimizer's plain settings. `get_config` often fails."""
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
