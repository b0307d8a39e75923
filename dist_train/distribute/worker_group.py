"""The processes that train one model together, and how their Python sides agree."""

import functools
import json
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import tensorflow as tf

from dist_train.compat import collectives
from dist_train.compat.tensor_types import Nest, Variable
from dist_train.distribute.collectives import Collectives
from dist_train.errors import UsageError
from dist_train.host import hardware

if TYPE_CHECKING:
    from dist_train.backends.base import Backend

_PIECE_BYTES = 2**24
_Value = TypeVar("_Value")


class WorkerGroup:
    """This process's rank among the workers, and the devices that it drives.

    Every worker must make the same calls to `gather` in the same order. In a group of one,
    nothing is sent.

    Attributes:
        devices: One for each replica that this process drives.
        hosts: The CPUs next to those devices. Only a TPU pod has more than one.
        host: The first of `hosts`, which builds the task and runs the loop.
        size: The number of worker processes.
        backend: What depends on the kind of device.
    """

    def __init__(
        self, strategy: tf.distribute.Strategy, backend: "Callable[[WorkerGroup], Backend]"
    ) -> None:
        self.strategy = strategy
        self.replicas: int = strategy.num_replicas_in_sync
        self.devices: tuple[str, ...] = tuple(strategy.extended.worker_devices)
        self.hosts = tuple(dict.fromkeys(map(_host_of, self.devices)))
        self.host = self.hosts[0]
        self.size = self.replicas // len(self.devices)
        self.index = hardware.worker_index() if self.size > 1 else 0
        self.first_replica = self.index * len(self.devices)
        self._sums: dict[int, Callable[[Nest], tf.Tensor]] = {}
        self.backend = backend(self)

    @functools.cached_property
    def collectives(self) -> Collectives:
        """Returns the means by which the replicas exchange tensors."""
        return self.backend.collectives()

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    @property
    def why_indivisible(self) -> str | None:
        """Returns why a run cannot use just the first device, or `None`."""
        if self.size > 1:
            return f"the other {'worker' if self.size == 2 else 'workers'} would stay idle"
        return self.backend.why_indivisible

    def pack_bytes(self, megabytes: float | str) -> int:
        """Converts `Config.pack_megabytes` to bytes, with the device's default for `auto`."""
        return int(
            (self.backend.pack_megabytes if isinstance(megabytes, str) else megabytes) * 2**20
        )

    def parts(self, variable: Variable | tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Returns this process's copies of a variable or value, one for each replica."""
        return tuple(self.strategy.experimental_local_results(variable))

    def check_reduce_dtype(self, name: str) -> None:
        if name == "bfloat16" and self.replicas > 1 and collectives.group_key(self.strategy):
            raise UsageError(
                "TensorFlow's collectives for GPUs and for several workers do not take bfloat16. "
                "Use reduce_dtype=float16 or float32."
            )

    def per_replica(self, values: Sequence[Nest]) -> Nest:
        """Returns the inverse of `parts`."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: values[context.replica_id_in_sync_group % len(values)]
        )

    def gather(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
        """Returns every worker's `values`, as float64 with one row per worker.

        Each worker fills in its own row and the rows are summed, so no order of ranks matters.
        """
        rows = np.zeros((self.size, *np.shape(values)))
        rows[self.index] = values
        return self._sum(rows.ravel()).reshape(rows.shape)

    def from_chief(self, value: Any) -> Any:
        """Returns the chief's `value`, which must be JSON, on every worker."""
        if self.size == 1:
            return value
        text = self.gather_text(json.dumps(value) if value and self.is_chief else "")[0]
        return json.loads(text) if text else type(value)()

    def object_from_chief(self, value: _Value) -> _Value:
        """Returns a copy of the chief's `value`, which may hold large arrays, on every worker."""
        sent = pickle.dumps(value) if self.is_chief else b""
        length = int(self.gather([len(sent)])[0, 0])
        room, received = min(_PIECE_BYTES, 2 ** max(16, length.bit_length())), bytearray()
        for start in range(0, length, room):
            words = np.frombuffer(sent[start : start + room].ljust(room, b"\0"), np.uint32)
            received += self._sum(words.astype(np.float64)).astype(np.uint32).tobytes()
        return cast(_Value, pickle.loads(received))

    def gather_text(self, text: str) -> list[str]:
        """Returns every worker's `text`."""
        sent = text.encode()
        lengths = self.gather([len(sent)])[:, 0].astype(int)
        if not lengths.any():
            return [""] * self.size
        room = 2 ** max(8, int(lengths.max()).bit_length())  # Few sizes, and so few functions.
        rows = self.gather(np.frombuffer(sent.ljust(room), np.uint8)).astype(np.uint8)
        return [row[:length].tobytes().decode() for row, length in zip(rows, lengths, strict=True)]

    def _sum(self, vector: np.ndarray) -> np.ndarray:
        """Adds up one float64 vector from each worker."""
        if self.size == 1:
            return vector
        others = [np.zeros(vector.size)] * (len(self.devices) - 1)
        spread = self.per_replica([tf.constant(part) for part in (vector, *others)])
        # An eager collective would trace on every call, and a traced one keeps its first size.
        if vector.size not in self._sums:
            self._sums[vector.size] = tf.function(
                lambda parts: self.strategy.reduce("SUM", parts, None), autograph=False
            )
        return np.asarray(self._sums[vector.size](spread))


def _host_of(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return str(spec.replace(device_type="CPU", device_index=0).to_string())
