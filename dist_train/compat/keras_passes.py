"""What we change or watch in Keras while a user's model and loss run."""

import contextlib
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf
from keras.src import ops
from keras.src.metrics import metrics_utils
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.ops import nn_impl_distribute

from dist_train.compat import internals
from dist_train.compat.patching import wrapped
from dist_train.compat.tensor_types import Gradient, Nest, Optimizer, Variable
from dist_train.host import user_code

# What Keras hangs on a tensor: its mask, and the logits behind a softmax or a sigmoid.
ATTACHMENTS = ("_keras_mask", "_keras_logits")
_KERAS_MOMENTS = keras.layers.BatchNormalization._moments


@contextlib.contextmanager
def one_replica() -> Iterator[None]:
    """Makes the strategy report one replica, so that no loss divides by their number.

    The replica context still reports the real number, for code that talks to other replicas.
    """

    def real(_: Callable[..., int], context: tf.distribute.ReplicaContext) -> int:
        return int(context.strategy.extended._num_replicas_in_sync)

    # Since TensorFlow 2.22, `compute_average_loss` asks the replica context through this function.
    asked = [name for name in vars(nn_impl_distribute) if name == "_get_num_replicas_in_sync"]
    with (
        wrapped(nn_impl_distribute, asked[0], lambda *_: 1) if asked else contextlib.nullcontext(),
        wrapped(distribute_lib.StrategyBase, "num_replicas_in_sync", lambda *_: 1),
        wrapped(distribute_lib.ReplicaContextBase, "num_replicas_in_sync", real),
    ):
        yield


def local_statistics() -> contextlib.AbstractContextManager[None]:
    """Makes batch norm use its own input's statistics, even with `synchronized=True`."""
    return statistics_from(lambda _, moments: moments)


def without_cudnn() -> contextlib.AbstractContextManager[None]:
    """Turns off cuDNN's recurrent kernels, which Keras uses whenever it sees a GPU.

    It would otherwise put them in a graph that runs on a CPU.
    """
    # In Keras 3.15, `from ... import rnn` gives a function of that name instead of the module.
    rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
    return wrapped(rnn, "_is_gpu_available", lambda _: False)


def building_eagerly() -> contextlib.AbstractContextManager[None]:
    """Makes a layer that builds during a trace do so at once, so that what it assigns holds."""

    def build(original: Callable[..., None], layer: keras.Layer, *arguments: object) -> None:
        with contextlib.nullcontext() if layer.built else tf.init_scope():
            original(layer, *arguments)

    return wrapped(keras.Layer, "_maybe_build", build)


def frozen_statistics() -> contextlib.AbstractContextManager[None]:
    """Makes batch norm use its moving statistics, even in training."""

    def call(
        original: Callable[..., Nest],
        layer: keras.Layer,
        inputs: tf.Tensor,
        training: bool | None = None,
        mask: tf.Tensor | None = None,
    ) -> tf.Tensor:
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
    """Makes batch norm normalize with `find(layer, its input's moments)`.

    The innermost such block decides. It replaces Keras's `synchronized=True`, which is wrong under
    a mask and for large means.
    """

    def moments(
        _: object, layer: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        channels = inputs.shape[layer.axis]
        if mask is None:
            local = tf.nn.moments(inputs, layer._reduction_axes)
            count = tf.cast(tf.size(inputs, tf.int64), inputs.dtype) / channels
        else:
            local = _KERAS_MOMENTS(layer, inputs, mask)
            real = tf.broadcast_to(tf.cast(mask, tf.bool), tf.shape(inputs)[:-1])
            count = tf.reduce_sum(tf.cast(real, inputs.dtype))
        return find(layer, Moments(count, *(tf.reshape(each, [channels]) for each in local)))[1:]

    return on_moments(moments)


def on_moments(
    moments: Callable[..., tuple[tf.Tensor, tf.Tensor]],
) -> contextlib.AbstractContextManager[None]:
    """Makes batch norm call `moments(original, layer, inputs, mask)` for its statistics."""
    return wrapped(keras.layers.BatchNormalization, "_moments", moments)


def on_normalizing(normalize: Callable[..., tf.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Makes batch norm call `normalize(original, x=, mean=, variance=, ...)` for its output."""
    return wrapped(ops, "batch_normalization", normalize)


def on_reading_losses(
    seen: Callable[[keras.Layer, list[tf.Tensor], int], list[tf.Tensor]],
) -> contextlib.AbstractContextManager[None]:
    """Calls `seen(layer, losses, added)` for each read of `layer.losses`, which gets its result.

    The first `added` losses are from `add_loss`, and the others from weight regularisers.
    """

    def read(original: Callable[..., list[tf.Tensor]], layer: keras.Layer) -> list[tf.Tensor]:
        added = sum(len(part._get_own_losses()) for part in layer._flatten_layers())
        return seen(layer, original(layer), added)

    return wrapped(keras.Layer, "losses", read)


def reads_training(layer: keras.Layer) -> bool:
    return bool(layer._call_has_training_arg)


def unreduced(loss: keras.losses.Loss) -> keras.losses.Loss:
    """Returns a copy of `loss` that gives a value per example, without calling its constructor."""
    twin = object.__new__(type(loss))
    vars(twin).update(vars(loss), reduction=None)
    return twin


def added_losses_replaced(
    losses: list[tf.Tensor], on_other_read: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """Has Keras's own `compute_loss` find these as `model.losses`."""

    def read(original: Callable[..., list[tf.Tensor]], layer: keras.Layer) -> list[tf.Tensor]:
        frames = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
        reader = next(code for code in frames if not code.co_filename.startswith(user_code.OURS))
        is_kerass = reader.co_name == "compute_loss" and user_code.is_library(reader.co_filename)
        if not is_kerass:
            on_other_read()
        return losses if is_kerass else original(layer)

    return wrapped(keras.Layer, "losses", read)


def overrides(part: object, *methods: str, base: type = keras.Model) -> list[str]:
    """Returns those of `base`'s `methods` that an instance of it has replaced."""
    if not isinstance(part, base):
        return []
    is_overridden = {name: getattr(type(part), name) is not getattr(base, name) for name in methods}
    return [name for name in methods if is_overridden[name] or name in vars(part)]


def scheduled_rate(optimizer: Optimizer, step: int) -> float | None:
    """Returns the scheduled learning rate at `step`, or `None` without a schedule."""
    source = internals.learning_rate_source(optimizer)
    is_schedule = isinstance(source, keras.optimizers.schedules.LearningRateSchedule)
    return float(source(tf.constant(step, optimizer._iterations.dtype))) if is_schedule else None


@contextlib.contextmanager
def branchless_schedules() -> Iterator[None]:
    """Makes Keras's cosine schedules compute both sides of their branch, and select one.

    Without XLA the host waits for the GPU at a branch, and weight decay asks for the rate once for
    each variable.
    """

    def select(
        _: object, pred: tf.Tensor, true_fn: Callable[[], Nest], false_fn: Callable[[], Nest]
    ) -> Nest:
        return tf.nest.map_structure(lambda a, b: tf.where(pred, a, b), true_fn(), false_fn())

    kinds = keras.optimizers.schedules.CosineDecay, keras.optimizers.schedules.CosineDecayRestarts

    def rate(original: Callable[..., tf.Tensor], schedule: object, step: tf.Tensor) -> tf.Tensor:
        if type(schedule) not in kinds:  # A subclass may have side effects in a branch.
            return original(schedule, step)
        with wrapped(tf.__internal__.smart_cond, "smart_cond", select):
            return original(schedule, step)

    with wrapped(kinds[0], "__call__", rate), wrapped(kinds[1], "__call__", rate):
        yield


@contextlib.contextmanager
def counting_from(
    optimizers: Sequence[Optimizer], slot_start_steps: dict[int, int]
) -> Iterator[None]:
    """Makes each variable's update count steps from `slot_start_steps[id(variable)]`, if set."""

    def shifted(optimizer: Optimizer, update: Callable[..., None]) -> Callable[..., None]:
        def update_step(gradient: Gradient, variable: Variable, rate: tf.Tensor) -> None:
            count = optimizer._iterations
            if start_step := slot_start_steps.get(id(variable)):
                vars(optimizer)["_iterations"] = count - start_step
            try:
                return update(gradient, variable, rate)
            finally:
                vars(optimizer)["_iterations"] = count

        return update_step

    for optimizer in optimizers if slot_start_steps else ():
        vars(optimizer)["update_step"] = shifted(optimizer, optimizer.update_step)
    try:
        yield
    finally:
        for optimizer in optimizers if slot_start_steps else ():
            del vars(optimizer)["update_step"]


def counting_by_label() -> contextlib.AbstractContextManager[None]:
    """Makes a metric with `multi_label=True` count each label in ops of the graph itself.

    Keras maps over the labels with `tf.vectorized_map`, which makes a function on a TPU.
    """

    def in_turn(
        _: object, function: Callable[[Nest], tf.Tensor], elements: Sequence[tf.Tensor]
    ) -> tf.Tensor:
        return tf.stack(list(map(function, zip(*map(tf.unstack, elements), strict=True))))

    def update(original: Callable[..., None], *arguments: object, **options: object) -> None:
        with wrapped(tf, "vectorized_map", in_turn):
            original(*arguments, **options)

    return wrapped(metrics_utils, "_update_confusion_matrix_variables_optimized", update)
