"""A 2.6M-parameter regression with a hand-written loss, fed batches by a Python generator.

    dist-train train --task=microbatch --cpu_devices=2

docs/recipes/microbatch.md has the result.
"""

from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

import dist_train as dt

_FEATURES = 784
_ROWS = 32


def mean_absolute_error(y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.abs(y_true - y_pred))


def _batches(seed: int, count: int) -> tf.data.Dataset:
    direction = np.random.default_rng(0).normal(size=(_FEATURES, 1)) / np.sqrt(_FEATURES)

    def generate() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        random = np.random.default_rng(seed)  # Made here, so that every pass is the same.
        for _ in range(count):
            x = random.standard_normal((_ROWS, _FEATURES), "float32")
            yield x, np.tanh(x @ direction)

    spec = tf.TensorSpec([_ROWS, _FEATURES]), tf.TensorSpec([_ROWS, 1])
    return tf.data.Dataset.from_generator(generate, output_signature=spec)


@dt.defaults(accumulation_steps=8, log_every=25)
def microbatch(width: int = 1280, lr: float = 3e-4, batches: int = 1600) -> dt.Task:
    hidden = [keras.layers.Dense(width, "relu") for _ in range(2)]
    return dt.Task(
        model=keras.Sequential([keras.Input((_FEATURES,)), *hidden, keras.layers.Dense(1)]),
        optimizer=keras.optimizers.Adam(lr),
        loss=mean_absolute_error,
        train_data=_batches(1, batches),
        eval_data=_batches(2, 32),
    )
