"""Traces a function, and copies its graph op by op into the graph that is being traced."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec, TypeVar, cast

import tensorflow as tf
from tensorflow.python.eager import backprop
from tensorflow.python.framework.func_graph import FuncGraph

from dist_train.compat import traced_functions
from dist_train.compat.patching import wrapped
from dist_train.compat.tensor_types import ConcreteFunction, Nest

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class GraphCopy:
    """One copy of a traced function. A rewrite decides the order of the ops, and their inputs.

    Attributes:
        live: The ops that the results or the side effects need, as `in_order` gives them.
        position: The index of each op in that order, among all of the graph's.
        tensors: The copy of each tensor so far, by its name.
    """

    def __init__(self, function: ConcreteFunction) -> None:
        self._function, self._into = function, tf.compat.v1.get_default_graph()
        graph = function.graph
        for called in graph._functions.values():
            self._into._add_function_recursive(called)
        for variable in graph.variables:
            self._into.watch_variable(variable)
        # A graph keeps its Python callbacks alive, and this one will be gone before the copy runs.
        callbacks = (getattr(each, "_py_funcs_used_in_graph", []) for each in (self._into, graph))
        self._into._py_funcs_used_in_graph = list(itertools.chain(*callbacks))
        self.position = {op: n for n, op in enumerate(in_order(graph))}
        self.tensors = {inner.name: self._into.capture(outer) for outer, inner in graph.captures}
        self._copies: dict[tf.Operation, tf.Operation] = {}
        # A control dependency on an op that nothing needs would make it run.
        live, waiting = set(), [*(tensor.op for tensor in graph.outputs), *graph.control_outputs]
        while waiting:
            if (op := waiting.pop()) not in live:
                live.add(op)
                waiting += _sources(op)
        placeholders = {tensor.op for tensor in graph.inputs}
        self.live = sorted(live - placeholders, key=self.position.__getitem__)

    def copy(self, op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
        """Clones `op` with its control inputs, as the op that later ones take their inputs from."""
        with tf.control_dependencies(
            [self._copies[c] for c in op.control_inputs if c in self._copies]
        ):
            new = self._copies[op] = clone(op, inputs)
        self.tensors |= {old.name: ours for old, ours in zip(op.outputs, new.outputs, strict=True)}
        return new

    def results(self) -> Nest:
        """Returns the copies of what the function returns."""
        flat = [self.tensors[tensor.name] for tensor in self._function.graph.outputs]
        return tf.nest.pack_sequence_as(self._function.structured_outputs, flat)


def clone(op: tf.Operation, inputs: Sequence[tf.Tensor], device: str | None = None) -> tf.Operation:
    """Creates an op like `op` on other inputs, in the graph that is being traced."""
    attributes = {name: value for name, value in op.node_def.attr.items() if name != "_class"}
    graph, dtypes = tf.compat.v1.get_default_graph(), [tensor.dtype for tensor in op.outputs]
    with graph.device(op.device if device is None else device):
        new = graph._create_op_internal(
            op.type, list(inputs), dtypes, name=op.name, attrs=attributes, op_def=op.op_def
        )
    for ours, theirs in zip(new.outputs, op.outputs, strict=True):
        ours.set_shape(theirs.shape)
    return new


def clone_on_tape(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """Creates an op like `op` on inputs of other shapes, and records it on the open tapes."""
    with tf.compat.v1.get_default_graph().device(op.device):
        new = traced_functions.recreate(op, inputs)
    attributes = [part for each in op.op_def.attr for part in (each.name, op.get_attr(each.name))]
    backprop.record_gradient(op.type, list(inputs), tuple(attributes), list(new.outputs))
    return new


def needed_for(
    roots: Sequence[tf.Operation], includes: Callable[[tf.Operation], bool]
) -> list[tf.Operation]:
    """Lists some ops and those that they need, each after its inputs, as far as `includes` goes."""
    placed: dict[tf.Operation, None] = {}
    seen: set[tf.Operation] = set()
    waiting = list(filter(includes, reversed(roots)))
    while waiting:
        if (op := waiting[-1]) in seen:
            placed.setdefault(waiting.pop())
        else:
            seen.add(op)
            waiting += [each for each in _sources(op) if each not in seen and includes(each)]
    return list(placed)


def in_order(graph: tf.Graph) -> dict[tf.Operation, int]:
    """Lists the ops as they were made, but each after its inputs, with the index of its place.

    An op can get inputs later, as a loop does when its gradient is taken. Those move ahead of it,
    and share its index.
    """
    placed: dict[tf.Operation, int] = {}
    for index, first in enumerate(graph.get_operations()):
        placed.update(dict.fromkeys(needed_for([first], lambda op: op not in placed), index))
    return placed


def _sources(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def trace(body: Callable[..., Nest], specs: Sequence[tf.TensorSpec] = ()) -> ConcreteFunction:
    return tf.function(body, autograph=False).get_concrete_function(*specs)


def replace(old: Sequence[tf.Tensor], new: Sequence[tf.Tensor]) -> None:
    """Makes the ops that have used `old` so far use `new`."""
    for before, after in zip(old, new, strict=True):
        after.set_shape(before.shape)
        for user in before.consumers():
            for index in [n for n, tensor in enumerate(user.inputs) if tensor is before]:
                user._update_input(index, after)


def replacing(
    body: Callable[_Arguments, _Result],
    replacement: Callable[[tf.Operation], Sequence[tf.Tensor] | None],
) -> Callable[_Arguments, _Result]:
    """Wraps a function, so that `replacement` may give other outputs for each op that it adds."""

    @functools.wraps(body)
    def rewritten(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        graph, first = tf.compat.v1.get_default_graph(), op_count()
        result, replaced = body(*arguments, **options), dict[int, object]()
        for op in graph.get_operations()[first:]:
            with graph.device(op.device):
                outputs = replacement(op)
            if outputs:
                replace(op.outputs, outputs)
                replaced |= zip(map(id, op.outputs), outputs, strict=True)
        return cast(_Result, tf.nest.map_structure(lambda x: replaced.get(id(x), x), result))

    return rewritten


def editing_inputs(
    edit: Callable[[str, str, list[tf.Tensor]], list[tf.Tensor]],
) -> contextlib.AbstractContextManager[None]:
    """Gives each op that the block adds to this graph the inputs `edit(name, type, inputs)`.

    Tapes record the op with those inputs, and the ops that `edit` makes as well.
    """
    edited = tf.compat.v1.get_default_graph()

    def create(
        original: Callable[..., tf.Operation],
        graph: tf.Graph,
        op_type: str,
        inputs: Sequence[tf.Tensor],
        *rest: object,
        **options: object,
    ) -> tf.Operation:
        name = options.get("name")
        if graph is edited and isinstance(name, str) and name.endswith("/"):  # It has its scope.
            inputs = edit(name[:-1], op_type, list(inputs))
        return original(graph, op_type, inputs, *rest, **options)

    return wrapped(FuncGraph, "_create_op_internal", create)


def op_count() -> int:
    """Returns the number of ops in the graph that is being traced, without listing them."""
    return int(tf.compat.v1.get_default_graph().num_operations())


def optimization_barrier(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns `tensors` in a form that XLA computes together, and cannot look behind."""
    from tensorflow.compiler.tf2xla.ops import gen_xla_ops

    return list(gen_xla_ops.xla_optimization_barrier(list(tensors)))


@contextlib.contextmanager
def backward_passes() -> Iterator[dict[tf.Graph, list[range]]]:
    """Notes the positions of the ops that each call of a tape's `gradient` adds to a graph."""
    spans: dict[tf.Graph, list[range]] = {}

    def gradient(original: Callable[..., object], *arguments: object, **options: object) -> object:
        if tf.executing_eagerly():
            return original(*arguments, **options)
        first = op_count()
        result = original(*arguments, **options)
        spans.setdefault(tf.compat.v1.get_default_graph(), []).append(range(first, op_count()))
        return result

    with wrapped(tf.GradientTape, "gradient", gradient):
        yield spans
