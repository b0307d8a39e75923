"""Deals the next batches of Keras's loop to the devices, which compute them ahead of their turn."""

import collections
import concurrent.futures
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from dist_train.compat import variables
from dist_train.compat.tensor_types import Nest
from dist_train.scoring.split_step import SplitStep

_BATCHES_PER_DEVICE = 2  # So that a device has its next batch when it finishes one.


@dataclasses.dataclass
class Batch:
    """One element of the data, or the error that reading it raised.

    Attributes:
        forward: The result of the step's forward part, if the batch was dealt to a device.
    """

    element: Nest = None
    error: Exception | None = None
    forward: concurrent.futures.Future[Nest] | None = None

    @property
    def tensors(self) -> list[tf.Tensor]:
        leaves = tf.nest.flatten(self.element, expand_composites=True)
        return [leaf for leaf in leaves if tf.is_tensor(leaf)]


class _Device:
    """Runs the forward part on a thread of its own, with its own copies of the weights."""

    def __init__(self, name: str, first: str, step: SplitStep) -> None:
        self._name, self._first, self._step = name, first, step
        self._copies: list[tf.Variable] = []
        self.thread = concurrent.futures.ThreadPoolExecutor(1, "dist_train scoring")

    def run(self, arguments: Sequence[tf.Tensor]) -> Nest:
        with tf.device(self._name):
            return self._step.run_forward(arguments, self._captured)

    @functools.cached_property
    def _captured(self) -> list[tf.Tensor]:
        """Returns what the trace captures, with a copy of each variable of the first device."""
        trace, handles = self._step.trace, {}
        for variable in variables.used_by(trace.graph) if self._name != self._first else ():
            if is_on(variable, self._first):
                self._copies.append(tf.Variable(variable.read_value(), trainable=False))
                handles[id(variable.handle)] = self._copies[-1].handle
        return [handles.get(id(tensor), tensor) for tensor in trace.captured_inputs]


class Dealer(Iterator[Nest]):
    """Gives Keras its batches in order. After `start`, it has dealt out the next few as well.

    Attributes:
        current: The batch that Keras has been given last.
        step: The step that the batches are dealt to, once that has begun.

    Args:
        left: The most batches that Keras will still ask for. No more than those are read.
    """

    def __init__(self, iterator: tf.data.Iterator, left: int | None) -> None:
        self._iterator, self._left = iterator, left
        self._waiting = collections.deque[Batch]()
        self._devices: list[_Device] = []
        self._order: Sequence[int] = ()
        self._turns = itertools.count()
        self.current = Batch()
        self.step: SplitStep | None = None

    def __next__(self) -> Nest:
        while self._left != 0 and len(self._waiting) < _BATCHES_PER_DEVICE * len(self._devices):
            self._waiting.append(self._dealt(self._read()))
        self.current = self._waiting.popleft() if self._waiting else self._read()
        if self.current.error:
            raise self.current.error
        return self.current.element

    @property
    def has_read_ahead(self) -> bool:
        return bool(self._waiting)

    def start(self, step: SplitStep, order: Sequence[int], devices: Sequence[str]) -> None:
        """Begins to read ahead. `order` has the index in `Batch.tensors` of each argument."""
        self.stop()
        self.step, self._order = step, order
        self._devices = [_Device(name, devices[0], step) for name in devices]

    def stop(self) -> None:
        """Frees the devices. Keras still gets the batches that have been read."""
        for batch in self._waiting:
            if batch.forward:
                batch.forward.cancel()
            batch.forward = None
        while self._devices:
            self._devices.pop().thread.shutdown()

    def _read(self) -> Batch:
        try:
            batch = Batch(self._iterator.get_next())
        except Exception as error:  # The end of the data, or a fault in it. It waits for its turn.
            self._left = 0
            return Batch(error=error)
        self._left = self._left and self._left - 1
        return batch

    def _dealt(self, batch: Batch) -> Batch:
        """Starts a batch's forward part, if the trace takes a batch of its shapes."""
        if self.step and not batch.error:
            tensors = batch.tensors
            arguments = [tensors[index] for index in self._order]
            pairs = zip(self.step.trace.inputs, arguments, strict=False)
            if all(traced.shape.is_compatible_with(given.shape) for traced, given in pairs):
                device = self._devices[next(self._turns) % len(self._devices)]
                batch.forward = device.thread.submit(device.run, arguments)
        return batch


def is_on(variable: tf.Variable, device: str) -> bool:
    """Returns whether a variable is an ordinary one on a device of this process."""
    if variables.is_distributed(variable):
        return False
    own, other = (tf.DeviceSpec.from_string(name) for name in (variable.device, device))
    return bool((own.device_type, own.device_index) == (other.device_type, other.device_index))
