"""The private parts of `tf.distribute` that the reduce and the gather use."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.cross_device_utils import CollectiveReplicaLauncher
from tensorflow.python.eager import context
from tensorflow.python.ops import collective_ops

from dist_train.compat import keras_training
from dist_train.compat.patching import wrapped
from dist_train.compat.tensor_types import Optimizer, Variable

_Options = tf.distribute.experimental.CommunicationOptions
_RING = _Options(implementation=tf.distribute.experimental.CommunicationImplementation.RING)
SENDABLE = (tf.float16, tf.float32, tf.float64, tf.int64)  # By every collective, on every device.


def mirrored_strategy(
    devices: Sequence[str], keys_from: int, reduce: tf.distribute.CrossDeviceOps | None = None
) -> tf.distribute.Strategy:
    """Makes a `MirroredStrategy` whose collective groups are numbered from `keys_from`.

    Two default strategies would both use group 1, and abort each other's collectives.
    """
    key_base = {"_collective_key_base": keys_from}
    kind = type("MirroredStrategy", (tf.distribute.MirroredStrategy,), key_base)
    return kind(list(devices), reduce)


def forming_within(seconds: int) -> contextlib.AbstractContextManager[None]:
    """Limits the wait of a `MultiWorkerMirroredStrategy` that is made in the block."""

    def configure(original: Callable[..., None], *arguments: object, **options: object) -> None:
        original(*arguments, **options, cluster_register_timeout_in_ms=1000 * seconds)

    return wrapped(context.Context, "configure_coordination_service", configure)


def make_a_number(variable: tf.Variable) -> None:
    """Lets `float` and `int` take a distributed variable, as callbacks expect of a rate."""
    if variable.shape.rank == 0 and not hasattr(type(variable), "__float__"):
        variable.__class__ = _as_number(variable.__class__)


@functools.cache
def _as_number(kind: type) -> type:
    methods = {"__float__": lambda v: float(v.numpy()), "__int__": lambda v: int(v.numpy())}
    return type(kind.__name__, (kind,), methods)


@contextlib.contextmanager
def keeping_input_devices(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Restores a strategy's input devices, which a pipeline per replica changes for good."""
    before = getattr(strategy.extended, "_input_workers_devices", None)
    try:
        yield
    finally:
        if before is not None:
            strategy.extended._input_workers_devices = before


def is_hierarchical(strategy: tf.distribute.Strategy) -> bool:
    operations = getattr(strategy.extended, "_cross_device_ops", None)
    return isinstance(operations, tf.distribute.HierarchicalCopyAllReduce)


def sendable(tensor: tf.Tensor) -> tf.Tensor:
    """Casts a tensor, without loss, to a type that collectives take.

    A collective on any other type fails, and that aborts all later ones in the process.
    """
    return tf.cast(tensor, _carrier(tensor.dtype))


def _carrier(dtype: tf.DType) -> tf.DType:
    if dtype in SENDABLE or not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        return dtype
    return tf.float16 if dtype.size == 1 else tf.float32 if dtype.is_floating else tf.int64


@contextlib.contextmanager
def broadcasting_any_type() -> Iterator[None]:
    """Lets the first worker send the others a new variable's value, whatever its type."""

    def send(
        original: Callable[..., tf.Tensor], value: tf.Tensor, _: object, __: object, *keys: int
    ) -> tf.Tensor:
        with tf.device("/CPU:0"):
            sent = sendable(value)
        return original(sent, sent.shape, sent.dtype, *keys)

    def receive(
        original: Callable[..., tf.Tensor], shape: tf.TensorShape, dtype: tf.DType, *keys: int
    ) -> tf.Tensor:
        received = original(shape, _carrier(dtype), *keys)
        with tf.device("/CPU:0"):
            return tf.cast(received, dtype)

    with (
        wrapped(collective_ops, "broadcast_send", send),
        wrapped(collective_ops, "broadcast_recv", receive),
    ):
        yield


def uses_nccl(strategy: tf.distribute.Strategy) -> bool:
    operations = getattr(strategy.extended, "_cross_device_ops", None)
    chosen = getattr(operations, "_options", _RING).implementation
    is_nccl = chosen == tf.distribute.experimental.CommunicationImplementation.NCCL
    return is_nccl or isinstance(operations, tf.distribute.NcclAllReduce)


def launchers(
    strategy: tf.distribute.Strategy, over_ring: bool
) -> list[Callable[[tf.Tensor], tf.Tensor]]:
    """Returns a function for each local replica that runs one all-gather op, or none.

    The public `all_gather` first exchanges shapes and reads them on the host, which stalls a GPU.

    Args:
        over_ring: Whether a strategy that reduces without collectives may still gather by one.
    """
    found = getattr(getattr(strategy.extended, "_cross_device_ops", None), "_launchers", ())
    options = _Options()
    if not found and over_ring:
        found = getattr(getattr(strategy.extended, "_collective_ops", None), "_launchers", ())
        options = _RING
    return [functools.partial(_all_gather, launcher, options) for launcher in found]


def _all_gather(
    launcher: CollectiveReplicaLauncher,
    options: tf.distribute.experimental.CommunicationOptions,
    tensor: tf.Tensor,
) -> tf.Tensor:
    joined = launcher._all_gather(tensor, options)
    return tf.reshape(joined, [launcher._group_size * tensor.shape[0], *tensor.shape[1:]])


def _update_here(
    variable: Variable,
    function: Callable[..., tf.Tensor],
    args: Sequence[tf.Tensor] = (),
    kwargs: Mapping[str, tf.Tensor] | None = None,
    group: bool = True,
) -> Any:
    return function(variable, *args, **(kwargs or {}))


# As much of a strategy as Keras uses to write a variable. It writes this replica's copy alone.
LOCAL_STRATEGY = types.SimpleNamespace(extended=types.SimpleNamespace(update=_update_here))


def local_updates(optimizers: Sequence[Optimizer]) -> contextlib.AbstractContextManager[None]:
    """Makes Keras optimizers write their variables through `LOCAL_STRATEGY`."""
    return keras_training.with_strategy(optimizers, LOCAL_STRATEGY)
