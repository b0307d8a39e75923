"""The settings of a call of `fit` that can be shown: in its workdir, and in a difference."""

import keras
import tensorflow as tf

from dist_train.compat import keras_training
from dist_train.config import Config
from dist_train.frontend import callback_group
from dist_train.frontend.fit_arguments import FitArguments
from dist_train.frontend.fit_data import FitData
from dist_train.model import paths


def of_call(
    model: keras.Model, given: FitArguments, data: FitData | None, config: Config
) -> dict[str, object]:
    """Returns the settings of a call of `fit`. A run without a workdir needs none."""
    if not config.workdir:
        return {}
    weights = paths.weights(model).values()
    values = sum(weight.shape.num_elements() or 0 for weight in weights)
    record: dict[str, object] = {
        "weights": f"{len(weights)} with {values} values",
        "trainable": len(model.trainable_weights),
        "callbacks": [type(each).__name__ for each in callback_group.listed(given.callbacks)],
        "class_weight": {str(k): float(v) for k, v in (given.class_weight or {}).items()},
        "initial_epoch": given.initial_epoch,
        "validation_freq": given.validation_freq,
    }
    record |= {name: getattr(config, name) for name in ("batch_size", "steps_per_epoch", "shuffle")}
    for name, value in keras_training.compile_arguments(model).items():
        record[name] = keras.tree.map_structure(_described, value)
    optimizers = {n: v for n, v in vars(model).items() if isinstance(v, keras.optimizers.Optimizer)}
    for name, optimizer in optimizers.items():
        record[name] = type(keras_training.inner(optimizer)).__name__
        for key, value in keras_training.settings(keras_training.inner(optimizer)).items():
            record[f"{name}.{key}"] = value
    return {**record, **(data.described() if data else {})}


def _described(value: object) -> object:
    """Describes a loss, a metric or a weight, without a name that Keras has generated."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, keras.losses.Loss):
        return {"class": type(value).__name__} | keras_training.settings(value)
    return "a tensor" if tf.is_tensor(value) else getattr(value, "__name__", type(value).__name__)
