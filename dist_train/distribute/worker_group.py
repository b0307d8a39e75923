"""The processes that train one model together, and how their Python sides agree."""

import functools
import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dist_train.compat import collectives
from dist_train.compat.tensor_types import Nest, Variable
from dist_train.distribute import strategy as strategies
from dist_train.distribute.device_policy import DevicePolicy, policy_for
from dist_train.errors import UsageError
from dist_train.host import hardware


class WorkerGroup:
    """This process's rank among the workers, and the devices that it drives.

    Every worker must make the same calls to `gather` in the same order. In a group of one,
    nothing is sent.

    Attributes:
        devices: One for each replica that this process drives.
        hosts: The CPUs next to those devices. Only a TPU pod has more than one.
        host: The first of `hosts`, which builds the task and runs the loop.
        size: The number of worker processes.
    """

    def __init__(
        self, strategy: tf.distribute.Strategy, policy: DevicePolicy | None = None
    ) -> None:
        self.strategy = strategy
        self.policy = policy or policy_for(strategies.device_type(strategy))
        self.replicas: int = strategy.num_replicas_in_sync
        self.devices: tuple[str, ...] = tuple(strategy.extended.worker_devices)
        self.hosts = tuple(dict.fromkeys(map(_host_of, self.devices)))
        self.host = self.hosts[0]
        self.size = self.replicas // len(self.devices)
        self.index = hardware.worker_index() if self.size > 1 else 0
        self.first_replica = self.index * len(self.devices)
        self._traced: dict[Hashable, Callable[[Nest], tf.Tensor]] = {}

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    @property
    def script_device(self) -> str:
        """Returns where plain Keras keeps a model: on the first device, unless that is a TPU."""
        return self.host if self.policy.static_shapes else self.devices[0]

    @property
    def overlaps(self) -> bool:
        """Returns whether a reduce uses a link that is free while the replicas compute."""
        return self.policy.runs_ahead or self.size > 1

    def pack_bytes(self, megabytes: float | str) -> int:
        """Converts `Config.pack_megabytes` to bytes, with the device's default for `auto`."""
        return int(
            (self.policy.pack_megabytes if isinstance(megabytes, str) else megabytes) * 2**20
        )

    def parts(self, variable: Variable | tf.Tensor) -> tuple[Any, ...]:
        """Returns this process's copies of a variable or value, one for each replica."""
        return tuple(self.strategy.experimental_local_results(variable))

    def kept_on_host(self, variables: Sequence[tf.Variable]) -> str | None:
        """Names a variable that a GPU has no kernels for, such as one of int32, if any."""
        for variable in variables if self.policy.runs_ahead else ():
            if _type_of(self.parts(variable)[0].device) != _type_of(self.devices[0]):
                return str(variable.name.partition(":")[0])
        return None

    def check_reduce_dtype(self, name: str) -> None:
        uses_collectives = collectives.launchers(self.strategy, over_ring=False)
        if name == "bfloat16" and self.replicas > 1 and uses_collectives:
            raise UsageError(
                "TensorFlow's collectives for GPUs and for several workers do not take bfloat16. "
                "Use reduce_dtype=float16 or float32."
            )

    def per_replica(self, values: Sequence[Nest]) -> Any:
        """Returns the inverse of `parts`."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: values[context.replica_id_in_sync_group % len(values)]
        )

    def all_gather(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Concatenates each tensor over all replicas, from [n, ...] to [replicas × n, ...].

        Call it in a replica.
        """
        if self.replicas == 1:
            return list(tensors)
        context = tf.distribute.get_replica_context()
        if self.policy.static_shapes:
            return [_gather_in_32_bits(context, tensor) for tensor in tensors]
        launchers = collectives.launchers(self.strategy, self.policy.runs_ahead)
        sent = list(map(collectives.sendable, tensors))
        if not launchers or not all(tensor.shape.is_fully_defined() for tensor in tensors):
            joined = context.all_gather(sent, axis=0)
        else:
            replica = int(tf.get_static_value(context.replica_id_in_sync_group))
            joined = map(launchers[replica % len(launchers)], sent)
        return [tf.cast(new, old.dtype) for new, old in zip(joined, tensors, strict=True)]

    def join(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        """Joins a tensor from each local replica with the other workers' along the first axis."""
        sent = self.per_replica(list(map(collectives.sendable, parts)))
        kind = "join", parts[0].dtype, *parts[0].shape
        joined = self._trace_once(kind, lambda each: self.strategy.gather(each, 0))(sent)
        return tf.cast(joined, parts[0].dtype)

    def gather(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
        """Returns every worker's `values`, as float64 with one row per worker."""
        rows = np.zeros((self.size, *np.shape(values)))
        rows[self.index] = values
        if self.size == 1:
            return rows
        others = [np.zeros(rows.size)] * (len(self.devices) - 1)
        spread = self.per_replica([tf.constant(part) for part in (rows.ravel(), *others)])
        add = self._trace_once(("sum", rows.size), lambda v: self.strategy.reduce("SUM", v, None))
        return np.asarray(add(spread)).reshape(rows.shape)

    def _trace_once(
        self, kind: Hashable, collective: Callable[[Nest], tf.Tensor]
    ) -> Callable[[Nest], tf.Tensor]:
        """Keeps a function for each `kind` of call, since an eager collective traces every time.

        A collective keeps the shape that it first saw, so `kind` must tell the shapes apart.
        """
        if kind not in self._traced:
            self._traced[kind] = tf.function(collective, autograph=False)
        return self._traced[kind]

    def from_chief(self, value: Any) -> Any:
        """Returns the chief's `value`, which must be JSON, on every worker."""
        if self.size == 1:
            return value
        text = self.gather_text(json.dumps(value) if value and self.is_chief else "")[0]
        return json.loads(text) if text else type(value)()

    def gather_text(self, text: str) -> list[str]:
        """Returns every worker's `text`."""
        sent = text.encode()
        lengths = self.gather([len(sent)])[:, 0].astype(int)
        if not lengths.any():
            return [""] * self.size
        room = 2 ** max(8, int(lengths.max()).bit_length())  # Few sizes, and so few functions.
        rows = self.gather(np.frombuffer(sent.ljust(room), np.uint8)).astype(np.uint8)
        return [row[:length].tobytes().decode() for row, length in zip(rows, lengths, strict=True)]


@functools.cache
def group_of(strategy: tf.distribute.Strategy) -> WorkerGroup:
    return WorkerGroup(strategy)


def _gather_in_32_bits(context: tf.distribute.ReplicaContext, tensor: tf.Tensor) -> tf.Tensor:
    """Gathers in the types for which a TPU uses a sum, and no chip-only op."""

    def gather(part: tf.Tensor) -> tf.Tensor:
        sent = tf.cast(part, tf.float32 if part.dtype.is_floating else tf.int32)
        return tf.cast(context.all_gather(sent, axis=0), part.dtype)

    if tensor.dtype != tf.int64:
        return gather(tensor)
    high, low = gather(tf.bitwise.right_shift(tensor, 32)), gather(tensor)
    return tf.bitwise.left_shift(high, 32) + tf.bitwise.bitwise_and(low, 2**32 - 1)


def _type_of(device: str) -> str:
    return str(tf.DeviceSpec.from_string(device).device_type)


def _host_of(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return str(spec.replace(device_type="CPU", device_index=0).to_string())
