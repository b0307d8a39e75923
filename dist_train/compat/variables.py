"""The private parts of TensorFlow's variables that lending one to the replicas needs.

A lent variable stays the same Python object, so every reference to it stays valid: a Keras
variable's, a closure's, or a loaded SavedModel's. Only its class and attributes are exchanged.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import tensorflow as tf
from tensorflow.python.distribute import tpu_values
from tensorflow.python.distribute.values import DistributedVariable
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.training import moving_averages

from dist_train.compat import collectives, internals
from dist_train.compat.patching import wrapped

Creator = Callable[..., tf.Variable]


class _Form(NamedTuple):
    kind: type
    attributes: dict[str, object]

    @classmethod
    def of(cls, variable: tf.Variable) -> "_Form":
        return cls(type(variable), vars(variable))

    def give(self, variable: tf.Variable) -> tf.Variable:
        variable.__class__, variable.__dict__ = self
        return variable


class Lent:
    """One variable with two forms: the script's, and one with a copy on each replica.

    Attributes:
        original: The script's variable, whichever form `variable` has.
        copies: One for each local replica. The first is `original` if that is on the same device.
    """

    def __init__(self, variable: tf.Variable, strategy: tf.distribute.Strategy) -> None:
        self.variable, self.creation_order = variable, creation_order(variable)
        self._script_form = _Form.of(variable)
        self.original = self._script_form.give(object.__new__(type(variable)))
        existing = list(strategy.experimental_local_results(self.original))
        self._marks = [(v.handle, vars(v.handle).get("_distributed_container")) for v in existing]
        if not is_distributed(variable) and not _is_on_first_device(variable, strategy):
            existing = []
        attributes = [dict(vars(copy)) for copy in existing]
        distributed = _replicated(self.original, existing, strategy)
        for copy, before in zip(existing, attributes, strict=True):  # A loaded one has been marked.
            vars(copy).clear()
            vars(copy).update(before)
        self.copies: list[tf.Variable] = list(strategy.experimental_local_results(distributed))
        # Keras's optimizers find a variable's slots by this name.
        self.copies[0]._unique_id = variable._unique_id
        # On one device the two forms differ in this alone, which an optimizer's slots go by.
        owned = vars(distributed) | {"_distribute_strategy": strategy}
        self._replica_form = _Form(type(distributed), owned)
        self._mark_handles()

    def reopen(self) -> None:
        """Undoes `close`. Every copy gets the value that the script has left in the variable."""
        for copy in (copy for copy in self.copies if copy is not self.original):
            copy.assign(self.original.read_value())
        self._mark_handles()

    def _mark_handles(self) -> None:
        if issubclass(self._replica_form.kind, tf.distribute.DistributedValues):
            for handle in [copy.handle for copy in self.copies] + [h for h, _ in self._marks]:
                handle._distributed_container = weakref.ref(self.variable)

    def to_replicas(self) -> None:
        self._replica_form.give(self.variable)

    def to_script(self) -> None:
        self._script_form.give(self.variable)

    def close(self) -> None:
        """Leaves the variable as it was before the loan, apart from its value."""
        self.to_script()
        for handle, mark in self._marks:
            vars(handle).pop("_distributed_container", None)
            if mark:
                handle._distributed_container = mark


@contextlib.contextmanager
def as_first_copies(found: Iterable[tf.Variable]) -> Iterator[None]:
    """Makes each distributed variable act as its first copy, an ordinary variable, in the block."""
    forms = {id(v): (v, _Form.of(v)) for v in found if is_distributed(v)}
    for variable, _ in forms.values():
        first = _Form.of(variable._primary)
        _Form(first.kind, first.attributes | {"_distribute_strategy": None}).give(variable)
    try:
        yield
    finally:
        for variable, form in forms.values():
            form.give(variable)


def is_distributed(variable: tf.Variable) -> bool:
    return isinstance(variable, tf.distribute.DistributedValues)


def stands_alone(variable: tf.Variable) -> bool:
    """Returns False for a copy of a distributed variable, and for the result of a write."""
    is_result = isinstance(variable, resource_variable_ops._UnreadVariable)
    return not is_result and internals.distributed_variable(variable.handle) is None


def create_undistributed(options: Mapping[str, object]) -> tf.Variable:
    """Creates an ordinary variable from a variable creator's arguments, in any scope."""
    return resource_variable_ops.default_variable_creator_v2(None, **options)


def clock() -> int:
    """Returns a number that is larger than the `creation_order` of every variable so far."""
    return int(ops.uid())


def creation_order(variable: tf.Variable) -> int:
    """Returns a number that orders variables by the time of their creation."""
    return int(getattr(variable, "_primary", variable).handle._id)


def used_by(graph: tf.Graph) -> list[tf.Variable]:
    """Returns the variables that a traced function reads or writes."""
    return [v for v in graph.variables if is_distributed(v) or stands_alone(v)]


@contextlib.contextmanager
def watching(on_use: Callable[[tf.Variable], None]) -> Iterator[None]:
    """Calls `on_use` before this thread reads or writes an ordinary variable, in a graph too."""

    def handle(original: Callable[..., tf.Tensor], variable: tf.Variable) -> tf.Tensor:
        on_use(variable)
        return original(variable)

    def call(
        original: Callable[..., object], function: ConcreteFunction, *rest: object, **named: object
    ) -> object:
        for variable in function.graph.variables:
            on_use(variable)
        return original(function, *rest, **named)

    with (
        wrapped(resource_variable_ops.BaseResourceVariable, "handle", handle),
        wrapped(ConcreteFunction, "_call_flat", call),
    ):
        yield


def whole(variable: tf.Variable) -> tf.Variable:
    """Returns the distributed variable of which this is a copy, or else the variable itself."""
    container = internals.distributed_variable(variable._handle)
    return variable if container is None else container


def watching_calls(
    on_use: Callable[[tf.Variable], None],
) -> contextlib.AbstractContextManager[None]:
    """Calls `on_use` for the variables of each traced function that this thread calls."""

    def call(
        original: Callable[..., object], function: ConcreteFunction, *rest: object, **named: object
    ) -> object:
        # Under a tape, TensorFlow wraps a branch or a loop in a function of its own.
        for variable in () if b"cflow_gradient" in function.name else function.graph.variables:
            on_use(variable)
        return original(function, *rest, **named)

    return wrapped(ConcreteFunction, "_call_flat", call)


def on_local_copies() -> contextlib.AbstractContextManager[None]:
    """Makes a function that was traced before a loan use this replica's variables."""

    def local_copy(captured: tf.Tensor) -> tf.Tensor:
        variable = internals.distributed_variable(captured)
        return captured if variable is None else variable.handle

    def call(
        original: Callable[..., object],
        function: ConcreteFunction,
        tensor_inputs: list[tf.Tensor],
        captured_inputs: list[tf.Tensor],
    ) -> object:
        return original(function, tensor_inputs, list(map(local_copy, captured_inputs)))

    return wrapped(ConcreteFunction, "_call_flat", call)


def averaging_locally() -> contextlib.AbstractContextManager[None]:
    """Makes `tf.train.ExponentialMovingAverage` write this replica's copy alone."""

    def assign(
        original: Callable[..., tf.Tensor],
        variable: tf.Variable,
        value: tf.Tensor,
        decay: tf.Tensor | float,
        zero_debias: bool = True,
        name: str | None = None,
    ) -> tf.Tensor:
        if zero_debias:  # Only TensorFlow 1 does that.
            return original(variable, value, decay, zero_debias, name)
        return variable.assign_sub((variable - value) * tf.cast(1.0 - decay, variable.dtype))

    return wrapped(moving_averages, "assign_moving_average", assign)


@contextlib.contextmanager
def outside_any_strategy() -> Iterator[None]:
    """Leaves the scope of a script's own strategy, in which it may have called `fit`."""
    graph = ops.get_default_graph()
    before = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = before


def _is_on_first_device(variable: tf.Variable, strategy: tf.distribute.Strategy) -> bool:
    wanted = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0])
    actual = tf.DeviceSpec.from_string(variable.device)
    return bool(actual.make_merged_spec(wanted) == actual)


def _replicated(
    variable: tf.Variable, existing: list[tf.Variable], strategy: tf.distribute.Strategy
) -> tf.Variable:
    """Makes a distributed variable whose first copies are `existing`. Its writes stay local."""
    waiting, is_new = list(existing), not is_distributed(variable)
    has_peers = strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)

    def reuse(create: Creator, **options: object) -> tf.Variable:
        if not waiting:
            return create(**options)
        copy, value = waiting.pop(0), options["initial_value"]
        if has_peers and is_new and callable(value):  # It receives the first worker's value.
            copy.assign(value())
        return copy

    first = strategy.experimental_local_results(variable)[0]
    with tf.variable_creator_scope(reuse), strategy.scope(), collectives.broadcasting_any_type():
        return tf.Variable(
            first.read_value(),
            trainable=variable.trainable,
            name=first.name.partition(":")[0],
            constraint=variable.constraint,
            shape=variable.shape,
        )


def let_copies_differ(variable: tf.Variable) -> None:
    """Keeps a TPU's compiler from taking a variable to be the same on every replica.

    It is all that `ON_READ` would change in a TPU's program.
    """
    if isinstance(variable, tpu_values.TPUVariableMixin):
        vars(variable)["_is_mirrored"] = lambda: False


def unpacked() -> contextlib.AbstractContextManager[None]:
    """Makes a trace capture one copy of a TPU's variable, not the handle that packs them all."""
    return wrapped(DistributedVariable, "_use_packed_variable", lambda *_: False)


@contextlib.contextmanager
def restoring(found: Iterable[tf.Variable]) -> Iterator[None]:
    """Gives variables their present values again after the block, eagerly or in a graph."""
    saved = [(variable, variable.read_value()) for variable in found]
    try:
        yield
    finally:
        for variable, value in saved:
            variable.assign(value)
