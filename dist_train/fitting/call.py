"""`dist_train.fit`: one call of `Model.fit`, as a run."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from dist_train.compat import keras_training
from dist_train.config import Config
from dist_train.data.python_batches import PythonBatches
from dist_train.errors import UsageError
from dist_train.fitting import inputs
from dist_train.fitting.scope import Scope, paused, scope_of
from dist_train.host import console
from dist_train.model import paths
from dist_train.runner import Runner
from dist_train.task import FitCall
from dist_train.training import callbacks as keras_callbacks

_SEED_STRIDE = 1_000_003  # Each call shuffles and draws anew.


def fit(model: keras.Model, *arguments: Any, **options: Any) -> keras.callbacks.History:
    """Trains a compiled model as `model.fit(*arguments, **options)` would on one device.

    The model must have been made inside `dist_train.scope`, whose config gives the devices, the
    accumulation and the workdir. A batch is one update over all devices.

    Raises:
        Interrupted: After SIGTERM, Ctrl-C or `dist-train stop`, once the state is saved.
        DivergedError: After several non-finite updates in a row.
    """
    if not isinstance(model, keras.Model):
        raise UsageError(f"fit takes a Keras model first, not a {type(model).__name__}.")
    if type(model).fit is keras.Model.fit:
        return in_place_of_keras(model, *arguments, **options)
    with keras_training.routing_fit(in_place_of_keras):  # Its own prepares the data, as KerasHub's.
        return model.fit(*arguments, **options)


def in_place_of_keras(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Mapping[Any, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
) -> keras.callbacks.History:
    if not model.compiled:
        raise UsageError("Call model.compile() before fit.")
    if not isinstance(validation_freq, int | list) or not validation_freq:
        raise UsageError(
            f"validation_freq is a number or a list of epochs, not {validation_freq!r}."
        )
    scope = scope_of(model)
    scope.take(model)
    config, index = scope.config, scope.calls.count
    batch_size = _agreed(config, "batch_size", batch_size)
    steps_per_epoch = _agreed(config, "steps_per_epoch", steps_per_epoch)
    epochs = _agreed(config, "epochs", epochs, default=1)
    seed = (config.seed + index * _SEED_STRIDE) % 2**32
    joins = model.optimizer and keras_training.inner(model.optimizer).gradient_accumulation_steps
    joins = joins or 1

    data = _data(x, y, sample_weight)
    if validation_data is not None:
        is_whole = inputs.is_batched(validation_data)
        members = (validation_data, None, None) if is_whole else validation_data
        validation_data = _data(*keras.utils.unpack_x_y_sample_weight(members))
    elif validation_split and inputs.is_batched(data):
        raise UsageError("validation_split needs arrays. Give validation_data instead.")
    elif validation_split:
        data, validation_data = inputs.split(data, validation_split)

    size = None
    if inputs.is_batched(data):
        source = inputs.of_batches(data, seed, joins)
    else:
        size = batch_size or _default_size(data, steps_per_epoch)
        source = inputs.of_arrays(data, size := size * joins)
    held_out = None
    if inputs.is_batched(validation_data):
        held_out = inputs.of_batches(validation_data, seed, steps=validation_steps)
    elif validation_data is not None:
        own = (
            validation_batch_size or batch_size or _default_size(validation_data, validation_steps)
        )
        held_out = inputs.of_arrays(validation_data, own, validation_steps)

    call = FitCall(
        model=model,
        train_data=source,
        eval_data=held_out,
        class_weight=class_weight,
        callbacks=keras_callbacks.listed(callbacks),
        scope=scope,
        joins=joins,
        verbose=verbose,
        initial_epoch=initial_epoch,
        validation_freq=validation_freq,
    )
    config = dataclasses.replace(
        config,
        batch_size=size,
        epochs=max(0, epochs - initial_epoch),
        steps_per_epoch=steps_per_epoch and math.ceil(steps_per_epoch / joins),
        shuffle=bool(shuffle and config.shuffle),
        seed=seed,
        quiet=config.quiet or not verbose,
        init_from=None if index else config.init_from,
    )
    record = _record(call, config) | {
        "data": inputs.describe(data),
        "validation_data": None if held_out is None else inputs.describe(validation_data),
    }
    with scope.calls.held(), paused():
        _run(call, dataclasses.replace(config, workdir=scope.calls.next_workdir(record)), record)
    return model.history


def _run(call: FitCall, config: Config, record: dict[str, Any]) -> None:
    def keras_fit(**_: Any) -> FitCall:
        return call

    scope: Scope = call.scope
    if call.model.run_eagerly and scope.group.is_chief:
        console.warn("run_eagerly=True is not used: the step runs as a graph")
    runner = Runner(keras_fit, config, record, strategy=scope.strategy)
    runner.train()
    scope.calls.count += 1
    if isinstance(call.train_data, PythonBatches):
        call.train_data.close(runner.epoch if config.steps_per_epoch is None else 0)


def _data(x: Any, y: Any, weights: Any) -> Any:
    if not inputs.is_batched(x):
        return inputs.arrays(x, y, weights)
    if y is not None or weights is not None:
        raise UsageError(
            f"A {type(x).__name__} yields its labels and weights with its inputs, so y and "
            "sample_weight cannot be given beside it."
        )
    return x


def _default_size(columns: Any, steps: int | None) -> int:
    return math.ceil(inputs.rows(columns) / steps) if steps else 32


def _agreed(config: Config, name: str, given: Any, default: Any = None) -> Any:
    """An argument of `fit` that the config may set instead."""
    own = getattr(config, name)
    if own is not None and given not in (default, own):
        raise UsageError(f"fit is given {name}={given}, and the config has {own}. Keep one.")
    return given if own is None else own


def _record(call: FitCall, config: Config) -> dict[str, Any]:
    """What a rerun must repeat for this call's stored run to be its own."""
    model = call.model
    weights = paths.weights(model).values()
    record = {
        "weights": f"{len(weights)} with {sum(v.shape.num_elements() for v in weights)} values",
        "trainable": len(model.trainable_weights),
        "callbacks": [type(callback).__name__ for callback in call.callbacks],
        "class_weight": {str(k): float(v) for k, v in (call.class_weight or {}).items()},
        "initial_epoch": call.initial_epoch,
        "epochs": call.initial_epoch + (config.epochs or 0),
        "validation_freq": call.validation_freq,
    }
    record |= {name: getattr(config, name) for name in ("batch_size", "steps_per_epoch", "shuffle")}
    for name, value in keras_training.compile_arguments(model).items():
        record[name] = keras.tree.map_structure(_described, value)
    optimizers = {n: v for n, v in vars(model).items() if isinstance(v, keras.optimizers.Optimizer)}
    for name, optimizer in optimizers.items():
        record[name] = type(keras_training.inner(optimizer)).__name__
        for key, value in keras_training.settings(keras_training.inner(optimizer)).items():
            record[f"{name}.{key}"] = value
    return record


def _described(value: Any) -> Any:
    """A loss, a metric or a weight. Keras numbers names by what else the process has made."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, keras.losses.Loss):
        return {"class": type(value).__name__} | keras_training.settings(value)
    return "a tensor" if tf.is_tensor(value) else getattr(value, "__name__", type(value).__name__)
