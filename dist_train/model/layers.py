"""What certain kinds of layer need from a run."""

import keras
import numpy as np

from dist_train.compat.tensor_types import ModelParts
from dist_train.model import paths
from dist_train.task import Task

_OF_FIT = ("built", "compiled", "steps_per_execution", "stop_evaluating", "stop_training")


def batch_norms(model: ModelParts) -> dict[str, keras.Layer]:
    """Returns the layers that take statistics from the batch, by path."""
    layers = paths.layers(model).items()
    norm = keras.layers.BatchNormalization
    return {path or v.name: v for path, v in layers if isinstance(v, norm) and v.trainable}


def computes_in_float16(model: ModelParts) -> bool:
    return any(v.dtype_policy.name == "mixed_float16" for v in paths.layers(model).values())


def refresh(model: ModelParts) -> None:
    """Makes layers derive their state from new weights, as they do when Keras loads them."""
    for layer in paths.layers(model).values():
        if not layer.weights:
            continue
        if not type(layer).load_own_variables.__module__.startswith("keras."):
            store: dict[str, np.ndarray] = {}
            layer.save_own_variables(store)
            layer.load_own_variables({k: keras.ops.convert_to_numpy(v) for k, v in store.items()})
        elif hasattr(layer, "finalize_state"):
            layer.finalize_state()


def trainable_flags(model: object) -> dict[str, object]:
    return {f"{path}.trainable": v.trainable for path, v in paths.weights(model).items()}


def traced_constants(task: Task, everything: bool) -> dict[str, object]:
    """Returns the Python values that tracing turns into constants, by name.

    Args:
        everything: Whether the loop has been traced. Before that, only `trainable` is fixed.
    """
    constants = trainable_flags(task.model)
    owners = {path or "model": layer for path, layer in paths.layers(task.model).items()}
    owners |= {"optimizer": task.optimizer, "loss": task.loss}
    owners |= {f"optimizer {n}": each.optimizer for n, each in enumerate(task.objectives)}
    for path, owner in owners.items() if everything else ():
        for name, value in getattr(owner, "__dict__", {}).items():
            if isinstance(value, bool | int | float) and name[0] != "_" and name not in _OF_FIT:
                constants[f"{path}.{name}"] = repr(value)
    return constants
