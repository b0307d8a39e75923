"""Turns a traced function into a `FlatGraph`, for inputs of given shapes.

The function may have been traced for sizes that are unknown. Its shapes and its small constants
are worked out again here, op by op, so the user's Python code is never traced a second time.
"""

from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from dist_train.compat import draws, graph_copy, traced_functions
from dist_train.partition import batch_norm, constants, lists
from dist_train.partition.constants import Misfit
from dist_train.partition.draw_streams import DrawStreams
from dist_train.partition.nodes import FlatGraph, Node, Value

LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_COPIES = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot")
_MOST_TURNS = 6  # Of a loop's body, until the shapes of its variables stop changing.
_UNKNOWN = tf.TensorShape(None)


def flatten(
    graph: tf.Graph, inputs: Sequence[Value], streams: DrawStreams | None = None
) -> FlatGraph:
    """Raises `Misfit` only if the shape of an input is not certain.

    Args:
        streams: Takes over the random ops that have a state of their own.
    """
    has_stand_ins = any(value.shape != value.certain_shape for value in inputs)
    return _Flattener(streams, has_stand_ins).whole(graph, inputs, ())


def describe(
    operations: Sequence[tf.Operation], given: Mapping[str, Value]
) -> tuple[dict[str, Value], dict[tf.Operation, Node]]:
    """Works out the tensors of some ops, and leaves the graph as it is. It may raise `Misfit`.

    Args:
        operations: Each comes after those of them that it needs.
        given: Inputs by name, with stand-ins for their sizes. Any other has its static shape.

    Returns:
        Each tensor by its name, and the node of each op that is neither a copy nor a call.
    """
    has_stand_ins = any(value.shape != value.certain_shape for value in given.values())
    return _Flattener(None, has_stand_ins).described(operations, dict(given))


def input_value(dtype: tf.DType, shape: tf.TensorShape, certain: tf.TensorShape) -> Value:
    return Value(dtype, *((_UNKNOWN, _UNKNOWN) if dtype == tf.variant else (shape, certain)))


class _Flattener:
    def __init__(self, streams: DrawStreams | None, has_stand_ins: bool) -> None:
        self._streams, self._has_stand_ins = streams, has_stand_ins
        self._nodes: list[Node] = []
        self._has_own_draws = False
        self._scratch = traced_functions.scratch_graph()

    def whole(self, graph: tf.Graph, inputs: Sequence[Value], place: tuple[str, ...]) -> FlatGraph:
        outputs, effects = self._inline(graph, inputs, [], place)
        live = _needed([*effects, *(value.node for value in outputs if value.node)])
        nodes = [node for node in self._nodes if node in live]
        return FlatGraph(list(inputs), nodes, outputs, self._has_own_draws)

    def described(
        self, operations: Sequence[tf.Operation], values: dict[str, Value]
    ) -> tuple[dict[str, Value], dict[tf.Operation, Node]]:
        for op in operations:
            for tensor in (tensor for tensor in op.inputs if tensor.name not in values):
                values[tensor.name] = input_value(tensor.dtype, tensor.shape, tensor.shape)
            outputs, _ = self._add(op, [values[t.name] for t in op.inputs], [], (op.name,))
            values |= {t.name: value for t, value in zip(op.outputs, outputs, strict=True)}
        return values, {node.op: node for node in self._nodes if node.kind == node.op.type}

    def _inline(
        self, graph: tf.Graph, inputs: Sequence[Value], before: list[Node], place: tuple[str, ...]
    ) -> tuple[list[Value], list[Node]]:
        """Adds a function's ops. Returns its results, and the nodes that it runs for their effect.

        Args:
            before: The nodes that the call has to wait for.
            place: The names of the calls that lead here.
        """
        values = {tensor.name: value for tensor, value in zip(graph.inputs, inputs, strict=True)}
        stands_for: dict[tf.Operation, list[Node]] = {tensor.op: [] for tensor in graph.inputs}
        returning = {tensor.op for tensor in graph.outputs if tensor.op.type == "Identity"}
        for op in graph_copy.in_order(graph):
            if op in stands_for:
                continue
            after = [node for earlier in op.control_inputs for node in stands_for[earlier]]
            after = list(dict.fromkeys(after + before if op.op_def.is_stateful else after))
            if op in returning:  # It waits for the checks in the function, and not for the writes.
                after = [node for node in after if "Variable" not in node.kind]
            given = [values[tensor.name] for tensor in op.inputs]
            outputs, stands_for[op] = self._add(op, given, after, (*place, op.name))
            values |= {t.name: value for t, value in zip(op.outputs, outputs, strict=True)}
        effects = [node for op in graph.control_outputs for node in stands_for[op]]
        return [values[tensor.name] for tensor in graph.outputs], effects

    def _add(
        self, op: tf.Operation, given: list[Value], after: list[Node], place: tuple[str, ...]
    ) -> tuple[list[Value], list[Node]]:
        """Returns an op's outputs, and the nodes that a control dependency on it waits for."""
        if op.type in _CALLS:
            graph = traced_functions.callee(op, op.get_attr("f"))
            if not any(inner.type.startswith("Xla") for inner in graph.get_operations()):
                outputs, effects = self._inline(graph, given, after, place)
                return outputs, effects + after
        if op.type in draws.STATELESS and self._streams:
            self._has_own_draws = True
            twin = self._streams.twin(op, "/".join(place))
            handles = [Value(t.dtype, t.shape, t.shape, captured=t) for t in twin.captured_inputs]
            outputs, effects = self._inline(twin.graph, [*given, *handles], after, place)
            return outputs, effects + after
        if batch_norm.is_mark(op):
            node = self._node(batch_norm.GROUP_MEAN, op, given[1:], after)
            node.outputs = [_like(given[1], node)]
            return [*node.outputs, *given[1:]], after
        if op.type == "NoOp":
            return [], after
        if op.type in _COPIES and not op.device and (not after or _are_handles(given)):
            return given, _effects_behind(given, after)
        if op.type == "ShapeN":
            nodes = [self._node("Shape", op, [value], after) for value in given]
            for node, tensor in zip(nodes, op.outputs, strict=True):
                ranks = (each.rank for each in (node.inputs[0].shape, node.inputs[0].certain_shape))
                shape, certain = (tf.TensorShape([rank]) for rank in ranks)
                node.outputs = [Value(tensor.dtype, shape, certain, node=node)]
                constants.fold(node)
            return [node.outputs[0] for node in nodes], after
        node = self._node(op.type, op, given, after)
        if op.type in LOOPS:
            return self._loop(node, place), self._read_before(node)
        node.outputs = [input_value(t.dtype, t.shape, t.shape) for t in op.outputs]
        for value in node.outputs:
            value.node = node
        if op.type in BRANCHES:
            self._branches(node, place)
        elif lists.involves_one(node):
            lists.describe(node)
        else:
            self._infer(node)
            constants.fold(node)
        return node.outputs, [node] if node.is_stateful else _effects_behind(given, after)

    def _node(self, kind: str, op: tf.Operation, given: list[Value], after: list[Node]) -> Node:
        self._nodes.append(Node(kind, op, given, [], after, op.op_def.is_stateful))
        return self._nodes[-1]

    def _body(
        self,
        op: tf.Operation,
        function: tf.compat.v1.NameAttrList,
        given: Sequence[Value],
        place: tuple[str, ...],
    ) -> FlatGraph:
        inputs = [_like(value) for value in given]
        for inner, outer in zip(inputs, given, strict=True):
            if outer.is_folded or outer.dtype == tf.variant:
                inner.constant = outer.constant
        graph = traced_functions.callee(op, function)
        found = _Flattener(self._streams, self._has_stand_ins).whole(graph, inputs, place)
        self._has_own_draws |= found.has_own_draws
        return found

    def _loop(self, node: Node, place: tuple[str, ...]) -> list[Value]:
        """Finds the shapes that hold in every turn. A variable that never changes is passed by."""
        op, function = node.op, node.op.get_attr("body")
        graph = traced_functions.callee(op, function)
        is_fixed = [
            _origin(after) is before
            for before, after in zip(graph.inputs, graph.outputs, strict=True)
        ]
        carried = [v if fixed else _like(v) for v, fixed in zip(node.inputs, is_fixed, strict=True)]
        for turn in range(_MOST_TURNS):
            body = self._body(op, function, carried, place)
            moving = [
                (value, result)
                for value, result, fixed in zip(carried, body.outputs, is_fixed, strict=True)
                if not fixed
            ]
            if not any([_widen(value, result) for value, result in moving]):  # noqa: C419
                break
            for value, _ in moving if turn == _MOST_TURNS - 2 else ():
                value.shape = value.certain_shape = _UNKNOWN
        node.bodies = [self._body(op, op.get_attr("cond"), carried, (*place, "cond")), body]
        node.outputs = [_like(value, node) for value in carried]
        for output, result in zip(node.outputs, body.outputs, strict=True):
            output.constant = result.constant if output.dtype == tf.variant else None
        for n in (n for n, fixed in enumerate(is_fixed) if fixed):
            body.outputs[n] = body.inputs[n]
        pairs = zip(carried, node.outputs, is_fixed, strict=True)
        return [before if fixed else after for before, after, fixed in pairs]

    def _read_before(self, loop: Node) -> list[Node]:
        """Gives a loop that only reads variables their values, so that it has no state.

        Returns the nodes that a control dependency on the loop waits for.
        """
        stateful = [node for body in loop.bodies for node in body.nodes if node.is_stateful]
        inputs = {value: n for body in loop.bodies for n, value in enumerate(body.inputs)}
        if not all(each.kind == "ReadVariableOp" and each.inputs[0] in inputs for each in stateful):
            loop.is_stateful = True
            return [loop]
        loop.is_stateful, loop.inputs, reads = False, list(loop.inputs), []
        for inner in stateful:
            value, handle = inner.outputs[0], loop.inputs[inputs[inner.inputs[0]]]
            reads.append(read := Node(inner.kind, inner.op, [handle], [], loop.after, True))
            read.outputs = [_like(value, read)]
            loop.inputs.append(read.outputs[0])
            loop.outputs.append(_like(value, loop))
            for body in loop.bodies:
                body.inputs.append(value if inner in body.nodes else _like(value))
            loop.bodies[1].outputs.append(loop.bodies[1].inputs[-1])
            value.node = None
        for body in loop.bodies:
            body.nodes = [node for node in body.nodes if not node.is_stateful]
            for node in body.nodes:
                node.after = []
        self._nodes[-1:] = [*reads, loop]
        return [*reads, *loop.after]

    def _branches(self, node: Node, place: tuple[str, ...]) -> None:
        names = ["branches"] if "Case" in node.kind else ["then_branch", "else_branch"]
        for n, function in enumerate(tf.nest.flatten([node.op.get_attr(name) for name in names])):
            node.bodies.append(self._body(node.op, function, node.inputs[1:], (*place, str(n))))
        for value, *results in zip(node.outputs, *(b.outputs for b in node.bodies), strict=True):
            if value.dtype != tf.variant:
                value.refine(*_common(results))

    def _infer(self, node: Node) -> None:
        if all(value.shape.is_fully_defined() for value in node.outputs):
            return
        shapes = certain = self._inferred(node, is_certain=False)
        if not all(value.is_certain for value in node.inputs):
            certain = self._inferred(node, is_certain=True)
            if node.kind == "Squeeze" and not node.op.get_attr("squeeze_dims"):
                shapes = certain  # Any size that varies may be 1 in some call.
        for value, *found in zip(node.outputs, shapes, certain, strict=False):
            value.refine(*found)

    def _inferred(self, node: Node, is_certain: bool) -> list[tf.TensorShape]:
        """Returns the shapes that TensorFlow infers, from what is certain or from stand-ins too."""
        with self._scratch.as_default():
            pairs = zip(node.op.inputs, node.inputs, strict=True)
            inputs = [_for_inference(tensor, value, is_certain) for tensor, value in pairs]
            try:
                return [t.shape for t in traced_functions.recreate(node.op, inputs).outputs]
            except ValueError as error:
                if self._has_stand_ins:
                    raise Misfit from error
        return []  # The op fails if it runs, as it would under `tf.function`.


def _for_inference(tensor: tf.Tensor, value: Value, is_certain: bool) -> tf.Tensor:
    if value.is_folded or (value.constant is not None and not is_certain):
        return tf.constant(value.constant, value.dtype)
    if (partly_known := constants.as_far_as_sure(value)) is not None:
        return partly_known
    shape = value.certain_shape if is_certain else value.shape
    return traced_functions.placeholder_like(tensor, shape)


def _are_handles(values: Sequence[Value]) -> bool:
    return all(value.dtype == tf.resource for value in values)


def _effects_behind(given: Sequence[Value], after: list[Node]) -> list[Node]:
    """Returns what waiting for an op without state comes to."""
    return [*(v.node for v in given if v.node and v.node.is_stateful), *after]


def _like(value: Value, node: Node | None = None) -> Value:
    return Value(value.dtype, value.shape, value.certain_shape, node=node, length=value.length)


def _common(values: Sequence[Value]) -> tuple[tf.TensorShape, tf.TensorShape]:
    shape, certain = values[0].shape, values[0].certain_shape
    for value in values[1:]:
        shape = shape.most_specific_compatible_shape(value.shape)
        certain = certain.most_specific_compatible_shape(value.certain_shape)
    return shape, certain


def _widen(carried: Value, result: Value) -> bool:
    """Makes a loop's variable fit what a turn makes of it. Returns whether it has changed."""
    before = carried.shape, carried.certain_shape
    if carried.length != result.length:
        carried.length = None
    if carried.dtype == tf.variant and carried.shape.is_compatible_with(result.shape):
        carried.refine(result.shape, _UNKNOWN)  # A list may start empty.
    else:
        carried.shape, carried.certain_shape = _common([carried, result])
    return before != (carried.shape, carried.certain_shape)


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _needed(roots: Iterable[Node]) -> set[Node]:
    found, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.sources
    return found
