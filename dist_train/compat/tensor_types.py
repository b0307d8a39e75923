"""Type aliases for what TensorFlow and Keras have no public name for."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

Variable: TypeAlias = keras.Variable | tf.Variable
Optimizer: TypeAlias = keras.optimizers.Optimizer
# An integer that is known while tracing, or else a scalar tensor.
Count: TypeAlias = int | tf.Tensor
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
# A structure as `tf.nest` understands it, such as a batch or a model's outputs.
Nest: TypeAlias = tf.Tensor | Sequence["Nest"] | Mapping[str, "Nest"]
SpecNest: TypeAlias = tf.TensorSpec | Sequence["SpecNest"] | Mapping[str, "SpecNest"]
ArrayNest: TypeAlias = np.ndarray | Sequence["ArrayNest"] | Mapping[str, "ArrayNest"]
# What a task may give as its model, or an objective as its variables.
ModelParts: TypeAlias = (
    keras.Layer | tf.Module | Variable | Sequence["ModelParts"] | Mapping[str, "ModelParts"]
)
ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction
