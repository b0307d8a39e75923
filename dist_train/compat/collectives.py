"""The private parts of `tf.distribute` that the reduce and the gather use."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.distribute import values
from tensorflow.python.distribute.cross_device_utils import CollectiveReplicaLauncher
from tensorflow.python.eager import context
from tensorflow.python.ops import collective_ops, resource_variable_ops

from dist_train.compat import keras_training
from dist_train.compat.patching import wrapped
from dist_train.compat.tensor_types import Nest, Optimizer, Variable
from dist_train.host import supervision, worker_port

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
    """Limits the waits of a `MultiWorkerMirroredStrategy` that is made in the block.

    Left to itself, it waits an hour for a worker to join, and ten seconds for one that pauses.
    """

    def configure(original: Callable[..., None], *arguments: object, **options: object) -> None:
        original(
            *arguments,
            **options,
            cluster_register_timeout_in_ms=1000 * seconds,
            heartbeat_timeout_in_ms=int(1000 * supervision.silent_seconds()),
        )

    return wrapped(context.Context, "configure_coordination_service", configure)


def connect_to_cluster(
    cluster: tf.distribute.cluster_resolver.ClusterResolver | tf.train.ClusterSpec,
) -> None:
    """Makes this process the driver of a cluster's servers, with its own port closed to others.

    TensorFlow starts a server in the driver too, on a free port of every interface. It tells the
    cluster `localhost` as that server's address, so no other host has a use for it.
    """

    def pick_port(original: Callable[[], int]) -> int:
        worker_port.close_to_strangers(port := original(), members=())
        return port

    with wrapped(pywrap_tfe, "TF_PickUnusedPortOrDie", pick_port):
        tf.config.experimental_connect_to_cluster(cluster)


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


def _launchers(strategy: tf.distribute.Strategy) -> Sequence[CollectiveReplicaLauncher]:
    return getattr(getattr(strategy.extended, "_cross_device_ops", None), "_launchers", ())


def group_key(strategy: tf.distribute.Strategy) -> int | None:
    """Returns the key of the group in which a strategy reduces, or `None` if it only copies."""
    return next((int(launcher._group_key) for launcher in _launchers(strategy)), None)


def uses_nccl(strategy: tf.distribute.Strategy) -> bool:
    """Returns whether a strategy's collectives run on NCCL, and not on TensorFlow's own ring."""
    nccl = tf.distribute.experimental.CommunicationImplementation.NCCL
    return tf.test.is_built_with_gpu_support() and any(
        launcher._options.implementation == nccl and "GPU" in launcher._device
        for launcher in _launchers(strategy)
    )


@functools.cache
def ordering_tokens(strategy: tf.distribute.Strategy) -> values.MirroredVariable:
    """Returns the variables by which a strategy orders its collectives, or new ones if it has none.

    As one mirrored variable, they can be used in a trace that the replicas share.
    """
    tokens = [launcher._ordering_token for launcher in _launchers(strategy)]
    with tf.init_scope():
        for device in strategy.extended.worker_devices[len(tokens) :]:
            with tf.device(device):
                tokens.append(resource_variable_ops.ResourceVariable(0.0, trainable=False))
        return values.MirroredVariable(strategy, tokens, tf.VariableAggregation.NONE)


def _update_here(
    variable: Variable,
    function: Callable[..., tf.Tensor],
    args: Sequence[tf.Tensor] = (),
    kwargs: Mapping[str, tf.Tensor] | None = None,
    group: bool = True,
) -> Nest:
    return function(variable, *args, **(kwargs or {}))


# As much of a strategy as Keras uses to write a variable. It writes this replica's copy alone.
LOCAL_STRATEGY = types.SimpleNamespace(extended=types.SimpleNamespace(update=_update_here))


def local_updates(optimizers: Sequence[Optimizer]) -> contextlib.AbstractContextManager[None]:
    """Makes Keras optimizers write their variables through `LOCAL_STRATEGY`."""
    return keras_training.with_strategy(optimizers, LOCAL_STRATEGY)
