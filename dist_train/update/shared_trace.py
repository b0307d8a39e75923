"""Traces a function on the first replica, and calls that one graph on all of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar, cast

import tensorflow as tf

from dist_train.compat import internals, variables, xla
from dist_train.compat.tensor_types import ConcreteFunction, Nest, SpecNest
from dist_train.distribute.local_context import LocalReplicaContext
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError

_Result = TypeVar("_Result")


class SharedTrace(Generic[_Result]):
    """A function of tensors that each replica calls with its own copies of the variables.

    A trace that turns out to belong to its replica is not shared: one that asked which replica it
    is on, named that replica's device, or took a tensor from the graph around it.

    Args:
        jit: Whether XLA compiles it.
        marks: The attributes of a function that XLA does not compile.
        first: As in `xla.function`.
    """

    def __init__(
        self,
        body: Callable[..., _Result],
        group: WorkerGroup,
        jit: bool,
        signature: Sequence[SpecNest] | None = None,
        marks: Mapping[str, bool] | None = None,
        first: Callable[[], object] = lambda: None,
    ) -> None:
        self._body, self._group, self._jit = body, group, jit
        self._signature, self._marks, self._first = signature, marks, first
        self._traces: dict[tuple[str, int | None], ConcreteFunction] = {}

    def __call__(self, *arguments: Nest) -> _Result:
        """Calls the function in a replica, tracing it if no replica has yet."""
        local = LocalReplicaContext.here()
        index = local.replica % len(self._group.devices)
        specs = self._signature or tf.nest.map_structure(_spec, arguments)
        form = repr(specs)
        if shared := self._traces.get((form, None)):
            copies = [self._copy_of(value, index) for value in shared.captured_inputs]
            return cast(_Result, internals.call_capturing(shared, arguments, copies))

        if (trace := self._traces.get((form, index))) is None:
            with local:
                trace = self._function().get_concrete_function(*specs)
            self._check_writes(trace)
            is_specific = local.asked_which or self._is_tied(trace, index)
            self._traces[form, index if is_specific else None] = trace
        if (form, index) in self._traces:
            local.note_asked_which()  # A function around this one belongs to the replica too.
        return trace(*arguments)

    def _function(self) -> tf.types.experimental.PolymorphicFunction:
        def by_position(*arguments: Nest) -> _Result:
            return self._body(*arguments)

        by_position.__name__ = self._body.__name__  # Profiles and errors go by it.
        if self._jit:
            return xla.function(by_position, first=self._first)
        return tf.function(by_position, autograph=False, experimental_attributes=self._marks)

    def _check_writes(self, trace: ConcreteFunction) -> None:
        """Refuses a write to an undistributed variable, which every replica would repeat."""
        written = {id(handle) for handle in internals.written_handles(trace)}
        for variable in trace.graph.variables if len(self._group.devices) > 1 else ():
            is_lone = variables.stands_alone(variable) and id(variable.handle) in written
            if is_lone:
                raise UsageError(
                    f"The step writes to the variable {variable.name.partition(':')[0]}, of which "
                    "the replicas have no copies. Create it with the model."
                )

    def _copy_of(self, captured: tf.Tensor, index: int) -> tf.Tensor:
        variable = internals.distributed_variable(captured)
        return captured if variable is None else self._group.parts(variable)[index].handle

    def _is_tied(self, trace: ConcreteFunction, index: int) -> bool:
        device = tf.DeviceSpec.from_string(self._group.devices[index])
        devices = {operation.device for operation in internals.operations(trace.graph)}
        named = map(tf.DeviceSpec.from_string, devices)
        return any(map(tf.is_symbolic_tensor, trace.captured_inputs)) or any(
            (each.device_type, each.device_index or 0) == (device.device_type, device.device_index)
            for each in named
        )


def _spec(value: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(value.shape, value.dtype) if tf.is_tensor(value) else value
