"""Walks a graph, with its branches, loops and variables, and finds each tensor's `Flow`."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence

import tensorflow as tf

from dist_train.compat import custom_gradients, draws, static_shapes, tapes
from dist_train.inspection import backward
from dist_train.inspection import flows as scales
from dist_train.inspection.arithmetic import Arithmetic
from dist_train.inspection.backward import Backward
from dist_train.inspection.draw_flow import DrawFlows
from dist_train.inspection.flows import CONSTANT, MEAN_SCALE, Flow, Kind
from dist_train.inspection.operations import COPIES, READS_NO_VALUES, REPEATABLE
from dist_train.inspection.rows import Mixes, Rows, require
from dist_train.model import marks

_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_MOST_ITERATIONS = 8  # Of a loop's body, until what is known of its variables stops changing.


class Walk:
    """One pass over a traced step.

    Attributes:
        values: What each variable that has been written holds now, by its `id`.
        gradients: What each op with a custom gradient needs, if `checks_gradients`.

    Args:
        count: The number of examples that the step was traced for.
        per_replica: The variables whose copies differ, as a metric's do, by `id`.
        has_private_generators: As in `DrawFlows`.
        constants: As in `Arithmetic`.
    """

    def __init__(
        self,
        count: int,
        per_replica: Collection[int],
        checks_gradients: bool = False,
        has_private_generators: bool = False,
        constants: Collection[float] | None = None,
    ) -> None:
        self.values: dict[int, Flow] = {}
        self.gradients: dict[tf.Operation, Backward] = {}
        self.rows = Rows(count)
        self.draws = DrawFlows(self.rows, has_private_generators)
        self._arithmetic = Arithmetic(
            self.rows, lambda t: self._known(t).is_differentiable, constants
        )
        self._per_replica, self._checks_gradients = per_replica, checks_gradients
        self._flows: dict[object, Flow] = {}

    def __getitem__(self, tensor: tf.Tensor) -> Flow:
        """Returns the flow of a tensor that is used as a value."""
        return self._as_value(self._flows[tensor.ref()], tensor.op)

    def start(self, inputs: Sequence[tf.Tensor], given: Sequence[Flow]) -> None:
        self._flows |= {tensor.ref(): flow for tensor, flow in zip(inputs, given, strict=True)}

    def follow(self, operations: Sequence[tf.Operation]) -> None:
        for op in (op for op in operations if op.type != "Placeholder"):
            given = list(map(self._known, op.inputs))
            cause = next((f.cause for f in given if f.cause and f.kind is Kind.MIXED), None)
            cause = cause or next((flow.cause for flow in given if flow.cause), None)
            is_held = any(flow.is_held for flow in given)
            passes_gradient = op.type != "StopGradient" and op.type not in READS_NO_VALUES
            passes_gradient &= any(f.is_differentiable or f.kind is Kind.HANDLE for f in given)
            for tensor, flow in zip(op.outputs, self._outputs(op, given), strict=True):
                if flow.kind is Kind.MIXED or flow.scale or flow.kind is Kind.STATE:
                    flow = dataclasses.replace(flow, cause=cause or flow.cause)
                    flow = dataclasses.replace(flow, is_held=flow.is_held or is_held)
                is_discrete = tensor.dtype.is_integer or tensor.dtype.is_bool
                self._flows[tensor.ref()] = dataclasses.replace(
                    flow, is_differentiable=passes_gradient and not is_discrete
                )
            if self._checks_gradients and passes_gradient:
                self._check_gradient(op)

    def _known(self, tensor: tf.Tensor) -> Flow:
        """Returns a tensor's flow, also where a gradient has captured it after its graph was made.

        A gradient gives a loop more inputs too, which come after it and serve only the gradient.
        """
        if tensor.ref() in self._flows:
            return self._flows[tensor.ref()]
        if not tf.is_symbolic_tensor(tensor):
            return self.of_outside(tensor)
        outside = tapes.captures(tensor.graph).get(tensor.op)
        return Flow(Kind.MIXED) if outside is None else self._known(outside)

    def of_outside(self, tensor: tf.Tensor) -> Flow:
        """Returns the flow of a captured tensor that is no part of the batch."""
        if tensor.dtype == tf.resource:
            return Flow(Kind.HANDLE)
        return Flow(Kind.MIXED) if self.rows.axes(tensor) else CONSTANT

    def _check_gradient(self, op: tf.Operation) -> None:
        if not custom_gradients.is_replaced(op.node_def):
            return
        before = dict(self.values)

        def follow(
            graph: tf.Graph, start: Mapping[tf.Operation, Flow], results: Sequence[tf.Tensor]
        ) -> list[Flow]:
            self.values = dict(before)
            self.start([each.outputs[0] for each in start], list(start.values()))
            self.follow(graph.get_operations())
            return [self[tensor] for tensor in results]

        def value(tensor: tf.Tensor) -> Flow:
            flow = self._known(tensor)
            is_trained = flow.is_differentiable or flow.kind is Kind.HANDLE
            return dataclasses.replace(self._as_value(flow, op), is_differentiable=is_trained)

        inputs, outputs = list(map(value, op.inputs)), list(map(value, op.outputs))
        self.gradients[op] = backward.classify(op, inputs, outputs, self._known, follow)

    def _outputs(self, op: tf.Operation, given: list[Flow]) -> list[Flow]:
        mixed = Flow(Kind.MIXED, cause=op)
        try:
            if (found := self._of_whole_op(op, given)) is not None:
                return found
        except Mixes:
            written = (self._flows[handle.ref()].variable for handle in tapes.resources(op)[1])
            self.values |= {variable: mixed for variable in written if variable}
            return [mixed] * len(op.outputs)
        values, found = [self._as_value(flow, op) for flow in given], []
        for output in op.outputs:
            try:
                found.append(self._arithmetic.flow(op, values, output))
            except Mixes:
                found.append(mixed)
        return found

    def _of_whole_op(self, op: tf.Operation, given: list[Flow]) -> list[Flow] | None:
        """Returns the outputs of an op that is more than arithmetic, or `None` for any other."""
        name, kinds = op.name.rpartition("/")[2], {flow.kind for flow in given}
        if op.type == "IdentityN":
            return self._known_rows(op, given) if name.startswith(marks.ROW_BY_ROW) else given
        if op.type == "StopGradient" and name.startswith(marks.HELD):
            return [Flow(Kind.SHARED, MEAN_SCALE, is_held=True, cause=op)]
        if draws.is_draw(op.type):
            return [self.draws.flow(op, [self._as_value(flow, op) for flow in given])]
        if op.type in ("PartitionedCall", "StatefulPartitionedCall"):
            return self._call(op, op.get_attr("f"), op.inputs, given)
        if op.type in ("If", "StatelessIf", "Case", "StatelessCase"):
            return self._branches(op, given)
        if op.type in ("While", "StatelessWhile"):
            return self._loop(op, given)
        if op.type.startswith("TensorList"):
            return self._of_list(op, given)
        if op.type in ("OptionalFromValue", "OptionalNone"):  # Kept for a branch's gradient.
            return [Flow(Kind.MIXED, cause=op)]
        if op.type in COPIES and kinds & {Kind.HANDLE, Kind.STATE, Kind.EXAMPLES}:
            return given[:1]
        if op.type == "Identity" and op.outputs[0].dtype == tf.variant:
            return given
        if op.type == "ReadVariableOp":
            return [self._read(given[0])]
        if op.type in _WRITES and (variable := given[0].variable):
            is_sum = op.type != "AssignVariableOp"
            self.values[variable] = (
                self._plus(op, self._read(given[0]), given[1]) if is_sum else given[1]
            )
            return []
        if Kind.HANDLE in kinds and tapes.resources(op)[1]:
            require(all(self._as_value(flow, op).is_constant for flow in given))
        # Python code, a clock or an iterator would give each micro-batch another value.
        require(not (op.op_def.is_stateful and op.outputs) or op.type in REPEATABLE)
        if op.type in ("Add", "AddV2", "Sub") and Kind.STATE in kinds:
            state, other = given if given[0].kind is Kind.STATE else given[::-1]
            if (state is given[0] or op.type != "Sub") and other.kind is Kind.SHARED:
                return [self._plus(op, state, other)]
        if op.type in ("Maximum", "Minimum") and kinds & {Kind.MAX, Kind.MIN}:
            unchanged = [CONSTANT if f.kind is Kind.STATE and f.is_zero else f for f in given]
            extreme = self._arithmetic.flow(op, unchanged, op.outputs[0])
            held = next((flow.variable for flow in given if flow.variable), None)
            return [dataclasses.replace(extreme, variable=held)]
        return None

    def _read(self, handle: Flow) -> Flow:
        if handle.variable is None:
            return CONSTANT
        untouched = Flow(Kind.STATE, variable=handle.variable, is_zero=True)
        return self.values.get(handle.variable, untouched)

    def _as_value(self, flow: Flow, op: tf.Operation) -> Flow:
        """Returns the flow of a variable's value.

        Every piece of a batch starts from the same weights, but not from the same metrics.
        """
        flow = self._read(flow) if flow.kind is Kind.HANDLE else flow
        if flow.kind is not Kind.STATE:
            return flow
        scale = scales.added({scales.ONE, flow.scale})
        if scale is None or flow.variable in self._per_replica:
            return Flow(Kind.MIXED, cause=flow.cause or op)
        return Flow(Kind.SHARED, scale, cause=flow.cause)

    def _plus(self, op: tf.Operation, state: Flow, change: Flow) -> Flow:
        change = self._as_value(change, op)
        if change.is_zero:
            return state
        scale = scales.added({change.scale} if state.is_zero else {change.scale, state.scale})
        if scale is None or change.kind is not Kind.SHARED or state.kind not in _CAN_GROW:
            return Flow(Kind.MIXED, cause=change.cause or state.cause or op)
        is_held, cause = state.is_held or change.is_held, state.cause or change.cause
        return Flow(state.kind, scale, variable=state.variable, is_held=is_held, cause=cause)

    def _known_rows(self, op: tf.Operation, given: list[Flow]) -> list[Flow]:
        """Handles the mark on a stock layer that treats each example on its own.

        The mark's inputs are one output of that layer, and then the layer's inputs.
        """
        inputs = [self._as_value(flow, op) for flow in given[1:]]
        rows = [(t, f) for t, f in zip(op.inputs[1:], inputs, strict=True) if not f.is_constant]
        if not rows or not all(f.kind is Kind.ROWS and not f.scale for _, f in rows):
            return given
        layout = self.rows.common_layout([flow for _, flow in rows])
        require(all(self.rows.axis(tensor, flow.layout) == 0 for tensor, flow in rows))
        return [Flow(Kind.ROWS, layout=layout), *given[1:]]

    def _call(
        self,
        op: tf.Operation,
        function: tf.compat.v1.NameAttrList,
        inputs: Sequence[tf.Tensor],
        given: list[Flow],
    ) -> list[Flow]:
        graph = static_shapes.called_graph(op, function.name, inputs)
        self.start(graph.inputs, given)
        self.follow(graph.get_operations())
        return [self._flows[tensor.ref()] for tensor in graph.outputs]

    def _branches(self, op: tf.Operation, given: list[Flow]) -> list[Flow]:
        condition, before = self._as_value(given[0], op), dict(self.values)
        require(condition.is_constant or condition.kind is Kind.EXAMPLE)
        names = ["branches"] if "Case" in op.type else ["then_branch", "else_branch"]
        first, *others = tf.nest.flatten(list(map(op.get_attr, names)))
        found = self._call(op, first, op.inputs[1:], given[1:])
        for branch in others:
            written, self.values = self.values, dict(before)
            other = self._call(op, branch, op.inputs[1:], given[1:])
            for variable in written.keys() | self.values.keys():
                handle = Flow(Kind.HANDLE, variable=variable)
                untouched = Flow(Kind.STATE, variable=variable, is_zero=True)
                both = written.get(variable, untouched), self._read(handle)
                require(condition.is_constant or both[0] == both[1])
                self.values[variable] = self._either(op, *both)
            found = [self._either(op, *pair) for pair in zip(found, other, strict=True)]
        return [condition if f.is_constant and not condition.is_constant else f for f in found]

    def _loop(self, op: tf.Operation, given: list[Flow]) -> list[Flow]:
        is_over_examples = any(flow.kind is Kind.EXAMPLES for flow in given)  # As in `tf.map_fn`.
        is_trained = any(flow.is_differentiable or flow.kind is Kind.HANDLE for flow in given)
        carried = given
        for _ in range(_MOST_ITERATIONS):
            before = carried, dict(self.values)
            start = [dataclasses.replace(flow, is_differentiable=is_trained) for flow in carried]
            with (
                self.draws.looping_over_examples() if is_over_examples else contextlib.nullcontext()
            ):
                after = self._call(op, op.get_attr("body"), op.inputs, start)
            carried = [self._either(op, *pair) for pair in zip(carried, after, strict=True)]
            if (carried, self.values) == before:
                break
        require((carried, self.values) == before)
        if is_over_examples:
            # Anything else that a turn hands to the next would carry one example to another.
            require(not any(flow.kind is Kind.EXAMPLE for flow in carried if flow not in given))
        else:
            goes_on = self._as_value(self._call(op, op.get_attr("cond"), op.inputs, carried)[0], op)
            require(goes_on.is_constant)
        return carried

    def _of_list(self, op: tf.Operation, given: list[Flow]) -> list[Flow]:
        values = [self._as_value(flow, op) for flow in given]
        first, action = values[0], op.type.removeprefix("TensorList")
        if action == "Reserve":
            return [Flow(Kind.SHARED, is_zero=True)]
        if action == "Length":
            return [
                Flow(
                    Kind.SHARED,
                    scales.power(scales.COUNT) if first.kind is Kind.EXAMPLES else scales.ONE,
                )
            ]
        if action == "FromTensor":
            if first.kind is Kind.ROWS and self.rows.axis(op.inputs[0], first.layout) == 0:
                require(not first.scale and first.layout in (1, None))
                return [Flow(Kind.EXAMPLES)]
            return [first]
        if action == "Stack":
            return [Flow(Kind.ROWS, layout=1) if first.kind is Kind.EXAMPLES else first]
        if action == "PushBack":  # Kept for the loop's gradient.
            return [Flow(Kind.MIXED, cause=op)]
        require(action in ("GetItem", "SetItem") and values[1].is_constant)
        item = values[2] if action == "SetItem" else first
        if item.kind in (Kind.EXAMPLE, Kind.EXAMPLES):
            require(op.inputs[1].op.type == "Placeholder")  # The loop's own counter.
            require(first.kind is Kind.EXAMPLES or first.is_zero)
            return [Flow(Kind.EXAMPLES if action == "SetItem" else Kind.EXAMPLE)]
        return [self._either(op, first, item)]

    def _either(self, op: tf.Operation, one: Flow, other: Flow) -> Flow:
        """Returns what is known of a tensor that may be either of two."""
        if one == other:
            return one
        if one.kind is other.kind is Kind.STATE and one.variable == other.variable:
            return (
                other
                if one.is_zero
                else self._plus(op, one, dataclasses.replace(other, kind=Kind.SHARED))
            )
        one, other = self._as_value(one, op), self._as_value(other, op)
        for first, second in ((one, other), (other, one)):
            is_blank = first.is_zero or (first.is_constant and second.kind is Kind.EXAMPLE)
            is_uniform = dataclasses.replace(second, layout=None) == first
            if (is_blank and not second.is_zero) or is_uniform or second.kind is Kind.MIXED:
                return second
        if one.is_zero and other.is_zero:
            return one if one.layout is not None or other.kind is Kind.SHARED else other
        return Flow(Kind.MIXED, cause=one.cause or other.cause or op)


_CAN_GROW = (Kind.STATE, Kind.SHARED)
