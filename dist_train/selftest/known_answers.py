"""Small runs whose results can be worked out on paper, for any number of replicas.

Unless a case says otherwise, there is one weight w = 0, an example x has the loss w·x, and SGD
runs at a rate of 1 for one epoch. Each case returns what it got and what is right.
"""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dist_train.config import Config
from dist_train.errors import DivergedError
from dist_train.runner import Runner
from dist_train.task import Task

Answer = tuple[Any, Any]
_SGD = keras.optimizers.SGD


class Scale(keras.Layer):
    def __init__(self, start: float = 0.0, **options: Any) -> None:
        super().__init__()
        initializer = keras.initializers.Constant(start)
        self.w = self.add_weight(shape=(), initializer=initializer, **options)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self.w * x


def runner(
    config: Config,
    x: Any,
    weights: Any = None,
    optimizer: Callable[[], Any] = lambda: _SGD(1.0),
    model: Callable[[], Any] = Scale,
    **settings: Any,
) -> Runner:
    def task() -> Task:
        data = [np.float32(column) for column in (x, x, weights) if column is not None]
        return Task(
            model=model(), optimizer=optimizer(), loss=lambda _, out: out, train_data=tuple(data)
        )

    settings.setdefault("batch_size", len(x))
    return Runner(task, dataclasses.replace(config, **settings))


def copies(made: Runner) -> list[float]:
    """Returns the first weight on every replica of this process."""
    variable = next(iter(made.weights.values())).value
    return [part.numpy() for part in made.strategy.experimental_local_results(variable)]


def _trained(config: Config, x: Any, **options: Any) -> list[float]:
    made = runner(config, x, **options)
    made.train()
    return copies(made)


def every_replica_reaches_the_reduce(config: Config) -> Answer:
    return _trained(config, range(1, 65), accumulation_steps=2), -32.5


def uneven_and_short_batches(config: Config) -> Answer:
    return _trained(config, [1, 1, 10, 3, 5], batch_size=3, accumulation_steps=2), -8


def weights_are_no_mean_of_means(config: Config) -> Answer:
    return _trained(config, [10, 0], weights=[1, 9], accumulation_steps=2), -1


def clipping_comes_after_the_reduce(config: Config) -> Answer:
    return _trained(config, [20, -18], optimizer=lambda: _SGD(1.0, global_clipnorm=2)), -1


def a_penalty_counts_once(config: Config) -> Answer:
    l2 = keras.regularizers.L2(0.1)
    return _trained(config, [0] * 8, model=lambda: Scale(2.0, regularizer=l2)), 1.6


def a_sharded_optimizer_ticks_once_per_update(config: Config) -> Answer:
    settings = {"batch_size": 8, "accumulation_steps": 4, "shard_optimizer": True}
    return _trained(config, [1] * 16, optimizer=lambda: _SGD(0.1, 0.9), **settings), -0.29


def gradients_travel_in_float16(config: Config) -> Answer:
    return _trained(config, [1, 3, 5, 7], reduce_dtype="float16"), -4


def evaluation_counts_each_example_once(config: Config) -> Answer:
    made = runner(config, [1] * 4, model=lambda: Scale(1.0))
    return made.evaluate((np.arange(1.0, 8.0),) * 2)["loss"], 4


def a_divergence_lands_on_its_update(config: Config) -> Answer:
    made = runner(config, [1] * 8 + [np.nan] * 4 + [1] * 52, batch_size=2, max_nonfinite=2)
    with contextlib.suppress(DivergedError):
        made.train()
    return [made.step, copies(made)[-1]], [6, -4]


def a_checkpoint_resumes(config: Config) -> Answer:
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {
            "optimizer": lambda: _SGD(0.1, 0.9),
            "batch_size": 2,
            "workdir": folder,
        }
        runner(config, [1] * 4, **options).train(steps=1)
        return _trained(config, [1] * 4, **options), -0.29


CASES = (
    every_replica_reaches_the_reduce,
    uneven_and_short_batches,
    weights_are_no_mean_of_means,
    clipping_comes_after_the_reduce,
    a_penalty_counts_once,
    a_sharded_optimizer_ticks_once_per_update,
    gradients_travel_in_float16,
    evaluation_counts_each_example_once,
    a_divergence_lands_on_its_update,
)
