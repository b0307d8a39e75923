"""Lets a run call a function that TensorFlow has loaded for an earlier run, if both are identical.

To load a function, TensorFlow optimizes it, places it and has XLA compile parts of it. For a small
model that takes longer than all the rest of its start. Variables and iterators are arguments of the
function, so one that is loaded already can train another model. Each run still makes its own trace
and its own checks.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

from dist_train.compat import function_digests, internals
from dist_train.compat.tensor_types import ConcreteFunction

Call = Callable[[list[tf.Tensor]], list[tf.Tensor] | None]

# XLA's cache can only be freed as a whole, and not while a kept function uses it.
_MOST_RUNS = 16
# Stateful ops that keep no state in their kernels. Others, such as `RandomUniform`, would go on
# from where the earlier run has stopped.
_STATELESS_KERNELS = {
    *("Assert", "Case", "If", "StatefulPartitionedCall", "Timestamp", "While"),
    *("AssignAddVariableOp", "AssignSubVariableOp", "AssignVariableOp", "ReadVariableOp"),
    *("DisableCopyOnRead", "ResourceGather", "ResourceScatterAdd", "ResourceScatterSub"),
    *("IteratorGetNext", "ResourceScatterUpdate", "VariableShape"),
}
_open: list["SharedLoads"] = []


class SharedLoads:
    """Keeps the functions of one run for the next runs, until one of them needs another.

    It holds none of a run's variables or data.
    """

    def __init__(self) -> None:
        self._kept: dict[bytes, AtomicFunction] = {}
        self._new: dict[bytes, AtomicFunction] = {}
        self._runs, self._has_missed = 0, False

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        """Yields the time of one run, in which `caller` shares functions."""
        _open.append(self)
        try:
            yield
        finally:
            _open.pop()
            self._runs += 1
            if not self._kept:
                self._kept, self._runs = self._new, 0
            elif self._has_missed or self._runs >= _MOST_RUNS:
                self._kept = {}
            self._new, self._has_missed = {}, False

    def find(self, function: ConcreteFunction) -> AtomicFunction | None:
        """Returns an earlier run's function with the same definition, or else notes this one."""
        digest = _digest(function)
        if digest and digest in self._kept:
            return self._kept[digest]
        self._has_missed = True
        if digest:
            self._new[digest] = _without_graphs(function._inference_function)
        return None


def caller(function: ConcreteFunction, may_share: bool = True) -> Call:
    """Returns what calls `function` eagerly, on flat tensors."""
    if may_share and _open and (earlier := _open[-1].find(function)):
        return lambda tensors: earlier.call_preflattened(tensors + function.captured_inputs)
    return functools.partial(internals.call_flat, function)


def _digest(function: ConcreteFunction) -> bytes | None:
    """Returns a digest of the whole definition, or `None` if one of its kernels has a state."""
    definitions = list(function_digests.renamed_definitions(function))
    kinds = {node.op for definition in definitions for node in definition.node_def}
    others = map(internals.op_definition, kinds - _STATELESS_KERNELS)
    # A `SymbolicGradient` calls a function that the definition does not name.
    if "SymbolicGradient" in kinds or any(op and op.is_stateful for op in others):
        return None
    return function_digests.of_definitions(definitions)


def _without_graphs(function: AtomicFunction) -> AtomicFunction:
    """Keeps a function and all that it calls in the runtime. Their graphs hold the variables."""

    def reference(each: AtomicFunction, children: list[AtomicFunction]) -> AtomicFunction:
        return AtomicFunction(each.name, each._bound_context, each.function_type, children)

    called: dict[bytes, AtomicFunction] = {}
    waiting = list(function.children)
    while waiting:
        if (child := waiting.pop()).name not in called:
            called[child.name] = reference(child, [])
            waiting += child.children
    return reference(function, list(called.values()))
