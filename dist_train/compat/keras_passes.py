"""What we change or watch in Keras while a user's model and loss run."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib

from dist_train.compat import internals
from dist_train.compat.patching import wrapped

# What Keras hangs on a tensor: its mask, and the logits behind a softmax or a sigmoid.
ATTACHMENTS = ("_keras_mask", "_keras_logits")
_KERAS_MOMENTS = keras.layers.BatchNormalization._moments


@contextlib.contextmanager
def one_replica() -> Iterator[None]:
    """Has the strategy say that it has one replica, so that no loss divides by their number.

    The replica context goes on telling the truth, for code that talks to the other replicas.
    """

    def real(_: Any, context: Any) -> int:
        return int(context.strategy.extended._num_replicas_in_sync)

    with (
        wrapped(distribute_lib.StrategyBase, "num_replicas_in_sync", lambda *_: 1),
        wrapped(distribute_lib.ReplicaContextBase, "num_replicas_in_sync", real),
    ):
        yield


def own_statistics() -> contextlib.AbstractContextManager[None]:
    """Has batch norm keep to its own input, even with `synchronized=True`."""
    return statistics_from(lambda _, own: own)


def without_cudnn() -> contextlib.AbstractContextManager[None]:
    """Keras takes cuDNN's recurrent kernels whenever it sees a GPU, even in a graph for a CPU."""
    # In Keras 3.15, `from ... import rnn` gives a function of that name instead of the module.
    rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
    return wrapped(rnn, "_is_gpu_available", lambda _: False)


def frozen_statistics() -> contextlib.AbstractContextManager[None]:
    """Has batch norm use its moving statistics, even in training."""

    def call(original: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        return original(layer, inputs, training=False, mask=mask)

    return wrapped(keras.layers.BatchNormalization, "call", call)


class Moments(NamedTuple):
    """What batch norm takes from its input: how many values, and their moments by channel."""

    count: tf.Tensor
    mean: tf.Tensor
    variance: tf.Tensor


def statistics_from(
    find: Callable[[keras.Layer, Moments], Moments],
) -> contextlib.AbstractContextManager[None]:
    """Has batch norm use `find(layer, its input's moments)`. The innermost such block decides.

    It replaces Keras's `synchronized=True`, which is wrong under a mask and for large means.
    """

    def moments(
        _: object, layer: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        channels = inputs.shape[layer.axis]
        if mask is None:
            own = tf.nn.moments(inputs, layer._reduction_axes)
            count = tf.cast(tf.size(inputs, tf.int64), inputs.dtype) / channels
        else:
            own = _KERAS_MOMENTS(layer, inputs, mask)
            real = tf.broadcast_to(tf.cast(mask, tf.bool), tf.shape(inputs)[:-1])
            count = tf.reduce_sum(tf.cast(real, inputs.dtype))
        return find(layer, Moments(count, *(tf.reshape(each, [channels]) for each in own)))[1:]

    return wrapped(keras.layers.BatchNormalization, "_moments", moments)


def on_reading_losses(
    seen: Callable[[keras.Layer, list[Any], int], list[Any]],
) -> contextlib.AbstractContextManager[None]:
    """Calls `seen(layer, losses, added)` for each read of `layer.losses`, which gets its result.

    The first `added` losses are from `add_loss`, and the others from weight regularisers.
    """

    def read(original: Any, layer: keras.Layer) -> list[Any]:
        added = sum(len(part._get_own_losses()) for part in layer._flatten_layers())
        return seen(layer, original(layer), added)

    return wrapped(keras.Layer, "losses", read)


def reads_training(layer: keras.Layer) -> bool:
    return bool(layer._call_has_training_arg)


def unreduced(loss: keras.losses.Loss) -> keras.losses.Loss:
    """A twin of `loss` that returns a value per example. `copy` would call its constructor."""
    twin = object.__new__(type(loss))
    vars(twin).update(vars(loss), reduction=None)
    return twin


def overrides(part: Any, *methods: str, base: type = keras.Model) -> list[str]:
    """Those of `base`'s `methods` that an instance of it has replaced."""
    if not isinstance(part, base):
        return []
    own = {name: getattr(type(part), name) is not getattr(base, name) for name in methods}
    return [name for name in methods if own[name] or name in vars(part)]


def scheduled_rate(optimizer: Any, step: Any) -> float | None:
    """The rate that an optimizer's schedule gives at `step`, or `None` if it has no schedule."""
    source = internals.learning_rate_source(optimizer)
    is_schedule = isinstance(source, keras.optimizers.schedules.LearningRateSchedule)
    return float(source(tf.constant(step, optimizer._iterations.dtype))) if is_schedule else None


@contextlib.contextmanager
def counting_from(optimizers: Sequence[Any], births: dict[int, int]) -> Iterator[None]:
    """Has each variable's update count its steps from `births[id(variable)]`, if it has one."""

    def shifted(optimizer: Any, update: Any) -> Any:
        def update_step(gradient: Any, variable: Any, rate: Any) -> Any:
            count = optimizer._iterations
            if birth := births.get(id(variable)):
                vars(optimizer)["_iterations"] = count - birth
            try:
                return update(gradient, variable, rate)
            finally:
                vars(optimizer)["_iterations"] = count

        return update_step

    for optimizer in optimizers if births else ():
        vars(optimizer)["update_step"] = shifted(optimizer, optimizer.update_step)
    try:
        yield
    finally:
        for optimizer in optimizers if births else ():
            del vars(optimizer)["update_step"]
