"""Decides which calls of `evaluate` and `predict` use several devices, and from which batch on."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from dist_train.compat import (
    dataset_graphs,
    datasets,
    keras_passes,
    keras_scoring,
    keras_training,
    traced_functions,
    variables,
)
from dist_train.compat.keras_scoring import Call
from dist_train.compat.tensor_types import ConcreteFunction, Nest
from dist_train.host import console
from dist_train.inspection import levels
from dist_train.scoring import split_step
from dist_train.scoring.dealer import Dealer, is_on

# Each device gets a copy of the weights, and optimizes the graph, before its first batch.
_SET_UP_SECONDS = 1.0
_SECONDS_PER_OP, _SECONDS_PER_XLA_OP = 0.001, 0.005
_SHORTEST_STEP = 0.003  # Seconds. Python's share of a shorter step would leave nothing to gain.
_FOR_EACH_BATCH = {
    "test": ("on_test_batch_begin", "on_test_batch_end"),
    "predict": ("on_predict_batch_begin", "on_predict_batch_end"),
}


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices that a call may use. The first one has the model's variables.

    Attributes:
        repeats_exactly: Whether a rerun, or another worker, must get the same bits.
    """

    names: Sequence[str] = ()
    repeats_exactly: bool = False


class _Here(threading.local):
    call: Call | None = None  # The innermost one. A callback may make a call of its own.


_here = _Here()


def sharing(devices: Callable[[], Devices]) -> contextlib.AbstractContextManager[object]:
    """Lets this thread's calls use `devices()`, which is asked only once a call has proved long."""

    @contextlib.contextmanager
    def around(call: Call) -> Iterator[None]:
        outer, _here.call = _here.call, call
        try:
            with contextlib.ExitStack() as stack:
                if _may_run_ahead(call):
                    shared = _SharedCall(call, devices, stack)
                    stack.enter_context(keras_scoring.before_steps(shared.iterator_for))
                yield
        finally:
            _here.call = outer

    return keras_scoring.around_calls(around)


def _may_run_ahead(call: Call) -> bool:
    """Returns whether the step is a plain trace, and none of the user's code runs between steps."""
    model, callbacks = call.model, call.callbacks or []
    if not traced_functions.is_top_level() or keras_training.strategy_of(model):
        return False
    if model.run_eagerly or model.steps_per_execution != 1 or keras_scoring.has_device_scope():
        return False
    has_own_loop = keras_passes.overrides(model, f"make_{call.kind}_function")
    if has_own_loop or not isinstance(callbacks, list | tuple):
        return False
    # Such a method could change the weights, or stop the call before the batches that were read.
    names = _FOR_EACH_BATCH[call.kind]
    known = keras.callbacks.Callback, keras.callbacks.ProgbarLogger
    harmless = [getattr(kind, name) for kind in known for name in names]
    methods = (getattr(callback, name, None) for callback in callbacks for name in names)
    return all(getattr(method, "__func__", None) in harmless for method in methods)


def _minds_reading_ahead(data: object, trace: ConcreteFunction) -> bool:
    """Returns whether a `Dataset` writes what a step reads, or runs Python strictly in step."""
    if not isinstance(data, tf.data.Dataset):
        return False  # Keras reads any other kind of data ahead itself.
    options = data.options()
    is_in_step = False in (
        options.autotune.enabled,
        options.experimental_optimization.inject_prefetch,
    )
    written = (v for stage in datasets.stages(data) for v in datasets.written_variables(stage))
    writes = not {id(v.handle) for v in written}.isdisjoint(map(id, trace.captured_inputs))
    return writes or (is_in_step and bool(dataset_graphs.python_code(data)))


class _SharedCall:
    """Watches one call, and puts a `Dealer` in its loop if the rest of the call would repay that.

    The clock may decide, since a batch's result does not depend on the device that computes it.
    """

    def __init__(
        self, call: Call, devices: Callable[[], Devices], stack: contextlib.ExitStack
    ) -> None:
        self._call, self._get_devices, self._stack = call, devices, stack
        self._devices: Devices | None = None  # They are asked for once the call has proved long.
        self._dealer: Dealer | None = None
        self._is_given_up = False
        self._dealt_to: list[ConcreteFunction] = []
        self._began, self._batches_left = 0.0, 0
        self._last: tuple[ConcreteFunction, float] | None = None  # A step, and its seconds.

    def iterator_for(self, iterator: tf.data.Iterator, step: int, steps: int | None) -> object:
        """Returns what Keras reads its next batch from."""
        if _here.call is not self._call:
            return iterator
        if self._is_given_up:
            return self._dealer if self._dealer and self._dealer.has_read_ahead else iterator
        # Data of unknown length is taken to go on for as long as it has lasted.
        self._batches_left = step if steps is None else steps - step
        if step <= 1:  # The first step may have been traced.
            self._began = time.perf_counter()
        elif not self._devices and self._is_long((time.perf_counter() - self._began) / (step - 1)):
            self._devices = self._get_devices()
            self._is_given_up = len(self._devices.names) < 2
            if not self._is_given_up:
                self._stack.enter_context(traced_functions.running_traces(self._run))
        elif self._last and not self._dealer and self._repays(*self._last):
            self._dealer = Dealer(iterator, None if steps is None else steps - step)
            self._stack.callback(self._dealer.stop)
        return self._dealer or iterator

    def _is_long(self, seconds: float) -> bool:
        return seconds >= _SHORTEST_STEP and seconds * self._batches_left >= _SET_UP_SECONDS

    def _repays(self, trace: ConcreteFunction, seconds: float) -> bool:
        """Returns whether a trace that takes `seconds` can be dealt to, and is worth that."""
        if not (self._devices and self._is_long(seconds)):
            return False
        names, is_xla = self._devices.names, self._call.model.jit_compile
        # XLA would fuse the ops of a split step in another way, and so round differently.
        may_round = is_xla and self._call.kind == "test" and self._devices.repeats_exactly
        weights = (each for each in variables.used_by(trace.graph) if each.dtype.is_floating)
        is_elsewhere = not all(is_on(weight, names[0]) for weight in weights)
        is_in_step = _minds_reading_ahead(self._call.data, trace)
        # Keras 3.15 reads a test step's batch inside its trace, unless it is given a `Dealer`.
        has_state = split_step.hidden_state(trace) - {"IteratorGetNext"}
        if may_round or is_elsewhere or is_in_step or has_state:
            self._give_up()
            return False
        per_op = _SECONDS_PER_XLA_OP if is_xla else _SECONDS_PER_OP
        set_up = _SET_UP_SECONDS + per_op * len(keras_scoring.operations(trace))
        return seconds * self._batches_left * (1 - 1 / len(names)) >= set_up

    def _run(
        self, trace: ConcreteFunction, inputs: list[tf.Tensor], plain: Callable[[], Nest]
    ) -> Nest:
        """Runs a trace, from the work that a device has done ahead if there is any."""
        if self._is_given_up or _here.call is not self._call:
            return plain()
        if (dealer := self._dealer) is None:
            return self._timed(trace, plain)
        batch, last = dealer.current, self._last
        arguments = inputs[: len(inputs) - len(trace.captured_inputs)]
        indices = {id(tensor): index for index, tensor in enumerate(batch.tensors)}
        if not arguments or any(id(tensor) not in indices for tensor in arguments):
            return plain()  # It is not Keras's step.
        if dealer.step and dealer.step.trace is trace and batch.forward:
            if batch.forward.exception() is None:
                return dealer.step.run_finish(arguments, batch.forward.result())
            # The forward part has changed nothing. If the batch is at fault, Keras now says so.
            self._give_up()
            return plain()

        result = self._timed(trace, plain)
        # Keras traces again when the shapes begin to vary. A trace's first run is no measure.
        is_new = batch.forward is None and not any(trace is each for each in self._dealt_to)
        if is_new and last and last[0] is trace and self._last and self._repays(*self._last):
            self._start(dealer, trace, [indices[id(tensor)] for tensor in arguments])
        return result

    def _timed(self, trace: ConcreteFunction, plain: Callable[[], Nest]) -> Nest:
        began = time.perf_counter()
        result = plain()
        self._last = trace, time.perf_counter() - began
        return result

    def _start(self, dealer: Dealer, trace: ConcreteFunction, order: Sequence[int]) -> None:
        try:
            step = split_step.of(trace)
        except Exception as error:  # Keras can still run its own trace.
            console.warn(
                f"this call runs on one device, since dist_train has failed on its graph "
                f"({levels.summary(error)})"
            )
            step = None
        if step and self._devices:
            self._dealt_to.append(trace)
            dealer.start(step, order, self._devices.names)
        else:
            self._give_up()

    def _give_up(self) -> None:
        self._is_given_up = True
        if self._dealer:
            self._dealer.stop()
