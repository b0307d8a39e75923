"""The private parts of `tf.distribute` that the reduce and the gather use."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

_Options = tf.distribute.experimental.CommunicationOptions
_RING = _Options(implementation=tf.distribute.experimental.CommunicationImplementation.RING)
_GATHERED = (tf.float16, tf.float32, tf.float64, tf.int64)


def mirrored_strategy(devices: Sequence[str], keys_from: int) -> tf.distribute.Strategy:
    """A `MirroredStrategy` with its default collectives, in groups numbered from `keys_from`.

    Two default strategies would both use group 1, and abort each other's collectives.
    """
    own_keys = {"_collective_key_base": keys_from}
    return type("MirroredStrategy", (tf.distribute.MirroredStrategy,), own_keys)(list(devices))


def is_hierarchical(strategy: Any) -> bool:
    operations = getattr(strategy.extended, "_cross_device_ops", None)
    return isinstance(operations, tf.distribute.HierarchicalCopyAllReduce)


def launchers(strategy: Any, over_ring: bool) -> list[Callable[[tf.Tensor], tf.Tensor]]:
    """For each local replica, a function that is one all-gather op. Empty if there are none.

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


def _all_gather(launcher: Any, options: Any, tensor: tf.Tensor) -> tf.Tensor:
    sent = tensor if tensor.dtype in _GATHERED else tf.cast(tensor, tf.float32)
    joined = tf.cast(launcher._all_gather(sent, options), tensor.dtype)
    return tf.reshape(joined, [launcher._group_size * tensor.shape[0], *tensor.shape[1:]])


def _update_here(
    variable: Any,
    function: Callable[..., Any],
    args: Any = (),
    kwargs: Any = None,
    group: bool = True,
) -> Any:
    return function(variable, *args, **(kwargs or {}))


# As much of a strategy as Keras uses to write a variable. It writes this replica's copy alone.
LOCAL_STRATEGY = types.SimpleNamespace(extended=types.SimpleNamespace(update=_update_here))


@contextlib.contextmanager
def local_updates(optimizers: Sequence[Any]) -> Iterator[None]:
    """Makes Keras optimizers write their variables through `LOCAL_STRATEGY`."""
    before = [optimizer._distribution_strategy for optimizer in optimizers]
    for optimizer in optimizers:
        optimizer._distribution_strategy = LOCAL_STRATEGY
    try:
        yield
    finally:
        for optimizer, original in zip(optimizers, before, strict=True):
            optimizer._distribution_strategy = original
