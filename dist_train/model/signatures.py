"""The names of a model's inputs and outputs."""

import re
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat.tensor_types import ArrayNest, ModelParts, Nest
from dist_train.model import paths


def input_names(model: ModelParts) -> set[str]:
    """Returns the names under which a functional model takes its inputs from a dict."""
    inputs = getattr(model, "inputs", None) or []
    if inputs and isinstance(keyed := getattr(model, "input", None), Mapping):
        return set(keyed)
    names = {each.name for each in inputs}
    is_generated = any(re.fullmatch(r"(keras_tensor|input_layer)(_\d+)?", name) for name in names)
    return set() if is_generated else names


def named_outputs(
    model: ModelParts, outputs: Nest | ArrayNest
) -> dict[str, tf.Tensor | np.ndarray]:
    """Flattens outputs, and names each by its key, its layer's name or its position."""
    return dict(zip(_output_names(model, outputs), tf.nest.flatten(outputs), strict=True))


def _output_names(model: ModelParts, outputs: Nest | ArrayNest) -> list[str]:
    if isinstance(outputs, Mapping):
        found = keras.tree.flatten_with_path(dict(sorted(outputs.items())))
        return ["_".join(map(str, path)) for path, _ in found]
    count, layers = len(tf.nest.flatten(outputs)), {v.name: v for v in paths.layers(model).values()}
    declared = getattr(model, "output_names", None) or []
    if isinstance(model, keras.Sequential) and model.layers:
        declared = [model.layers[-1].name]
    chosen = [name for name in declared if name in layers and paths.is_named(layers[name])]
    return chosen if len(set(chosen)) == count else [f"output_{n}" for n in range(count)]
