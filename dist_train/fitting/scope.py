"""The scope in which a program makes the models that `fit` trains."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from dist_train.compat import keras_training
from dist_train.config import Config
from dist_train.distribute import strategy as strategies
from dist_train.distribute.worker_group import group_of
from dist_train.errors import UsageError
from dist_train.fitting.calls import Calls
from dist_train.model import lasting, paths

_BUILD_INSIDE = (
    "Build and compile the model inside `with dist_train.scope(config):`, or start the script with "
    "`dist-train run`. A scope of tf.distribute's own is not needed, and has to go."
)


class _Here(threading.local):
    scope: "Scope | None" = None
    is_paused = False


_here = _Here()


class Scope:
    """Gives every variable a copy on each replica, and changes nothing else.

    The strategy's own scope is not entered, so `evaluate`, `predict` and `save` stay plain Keras.
    """

    def __init__(self, config: Config, strategy: tf.distribute.Strategy | None) -> None:
        if not isinstance(config, Config):
            raise UsageError(f"config must be a dist_train.Config, not a {type(config).__name__}.")
        if config.shard_optimizer:
            raise UsageError(
                "shard_optimizer is for tasks: a sharded optimizer could not be saved with the "
                "model, or used by the next call of fit. Unset it."
            )
        self.config = config
        self.strategy = strategies.adopt(strategy) if strategy else strategies.create(config)
        self.group = group_of(self.strategy)
        self.calls = Calls(config, self.group)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        outer, policy = _here.scope, keras.config.dtype_policy()
        _here.scope = self
        if self.config.precision != "float32":
            keras.config.set_dtype_policy(self.config.precision)
        try:
            with tf.variable_creator_scope(self._create):
                yield
        finally:
            _here.scope = outer
            if self.config.precision != "float32":
                keras.config.set_dtype_policy(policy)

    def take(self, model: keras.Model) -> None:
        """Checks that a model can train here. An optimizer or metric from outside is moved in."""
        for path, weight in paths.weights(model).items():
            if not self._holds(weight):
                raise UsageError(
                    f"The model's weight {path} was made outside the scope, so the replicas have "
                    f"no copies of it. {_BUILD_INSIDE}"
                )
        optimizers = [v for v in vars(model).values() if isinstance(v, keras.optimizers.Optimizer)]
        metrics = (keras_training.held_metrics(layer) for layer in paths.layers(model).values())
        for owner in [*optimizers, *(metric for own in metrics for metric in own)]:
            for variable in (v for v in owner.variables if not self._holds(v)):
                value, asked = variable.value, {"aggregation": variable.value.aggregation}
                asked |= {"initial_value": value.numpy(), "trainable": False, "name": variable.name}
                keras_training.replace_value(variable, self._distributed(asked))
                model.test_function = None

    def _holds(self, variable: Any) -> bool:
        facts = lasting.find(paths.backing(variable))
        return facts is not None and facts.group is self.group

    def _create(self, create: Any, **options: Any) -> tf.Variable:
        is_theirs = tf.distribute.has_strategy() or tf.is_symbolic_tensor(options["initial_value"])
        return create(**options) if _here.is_paused or is_theirs else self._distributed(options)

    def _distributed(self, options: dict[str, Any]) -> tf.Variable:
        with tf.init_scope(), self.strategy.scope():
            return lasting.create(tf.Variable, options, self.group, self)[0]


@contextlib.contextmanager
def scope(
    config: Config | None = None, *, strategy: tf.distribute.Strategy | None = None
) -> Iterator[None]:
    """The block in which to build and compile the models that `dist_train.fit` trains.

    Args:
        config: The devices, the accumulation and the workdir.
        strategy: A ready strategy, in place of the one that `config` describes.
    """
    with Scope(config or Config(), strategy).entered():
        yield


def scope_of(model: keras.Model) -> Scope:
    """The scope that is open now, or else the last in which the model was built or compiled."""
    parts = [*model.weights, *keras_training.loss_tracker(model).variables]
    made = [facts.scope for part in parts if (facts := lasting.find(paths.backing(part)))]
    if not (found := _here.scope or next(reversed(made), None)):
        raise UsageError(f"The model was made outside the scope. {_BUILD_INSIDE}")
    if made and made[0].config.workdir == found.config.workdir and not found.calls.count:
        found.calls = made[0].calls  # A later phase of the same model goes on counting.
    return found


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Leaves a run's own variables alone, where `fit` is called inside the scope."""
    before, _here.is_paused = _here.is_paused, True
    try:
        yield
    finally:
        _here.is_paused = before
