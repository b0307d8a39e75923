"""Splits the trace of Keras's test or predict step into what may run early, and the rest.

The *forward* part changes nothing, and reads nothing that the step changes. So it can run for
several batches at once, on any device. The *finish* has the other ops, such as the updates of the
metrics, and runs once for each batch, in order.
"""

import dataclasses
from collections.abc import Collection, Sequence

import tensorflow as tf

from dist_train.compat import graph_copy, internals, keras_scoring, traced_functions
from dist_train.compat.tensor_types import ConcreteFunction, Nest

# A step with any other stateful op, such as a random draw or Python code, is left to Keras.
_MOVABLE = {"Assert", "If", "Case", "While", "StatefulPartitionedCall", "VariableShape"}
_MOVABLE |= {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "LookupTableFindV2"}
_MOVABLE |= {"LookupTableSizeV2", "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"}
_MOVABLE |= {"CheckNumerics"}
_HEAVY = ("MatMul", "Einsum", "Conv", "Cudnn")


@dataclasses.dataclass(frozen=True)
class SplitStep:
    """The two parts of a trace. Each takes the trace's flat inputs, with those that it captures.

    Attributes:
        forward: Is the trace itself, if that changes nothing.
        finish: Also takes the flat results of `forward`. It is `None` in that case.
    """

    trace: ConcreteFunction
    forward: ConcreteFunction
    finish: ConcreteFunction | None

    def run_forward(self, arguments: Sequence[tf.Tensor], captured: Sequence[tf.Tensor]) -> Nest:
        """Runs the forward part, with `captured` in place of what the trace captures."""
        if self.finish is None:
            return traced_functions.run_flat(self.forward, arguments, captured)
        return traced_functions.run_flat(self.forward, [*arguments, *captured])

    def run_finish(self, arguments: Sequence[tf.Tensor], of_forward: Nest) -> Nest:
        """Returns what the trace would have returned."""
        if self.finish is None:
            return of_forward
        inputs = [*arguments, *self.trace.captured_inputs, *of_forward]
        results = traced_functions.run_flat(self.finish, inputs)
        return traced_functions.packed(self.trace, tf.nest.flatten(results))


def of(trace: ConcreteFunction) -> SplitStep | None:
    """Returns a trace's parts, or `None` if the model's own work cannot run early."""
    if "dist_train_split" not in vars(trace):
        vars(trace)["dist_train_split"] = _split(trace)
    found: SplitStep | None = vars(trace)["dist_train_split"]
    return found


def hidden_state(trace: ConcreteFunction) -> set[str]:
    """Returns the kinds of op in a trace that have a state or an effect outside its variables."""
    found = set()
    for kind in set(keras_scoring.operations(trace)) - _MOVABLE:
        definition = internals.op_definition(kind)
        if "PyFunc" in kind or (definition and definition.is_stateful):
            found.add(kind)
    return found


def _split(trace: ConcreteFunction) -> SplitStep | None:
    graph = trace.graph
    if hidden_state(trace):
        return None
    written = set(map(id, internals.written_handles(trace)))
    handles = (inner for outer, inner in graph.captures if id(outer) in written)
    late = {handle.op for handle in handles if not _is_table(handle)}
    if not late:
        return SplitStep(trace, trace, None)

    inputs = {tensor.op for tensor in graph.inputs}
    ordered = [op for op in graph_copy.in_order(graph) if op not in inputs]
    for op in ordered:
        if late.intersection([*(tensor.op for tensor in op.inputs), *op.control_inputs]):
            late.add(op)
    finish = [op for op in ordered if op in late]
    # A seed generator's state, for example, makes all of the model wait for the batch before.
    if any(_is_heavy(op) for op in finish):
        return None

    wanted = [*(tensor for op in finish for tensor in op.inputs), *graph.outputs]
    early = {tensor.name: tensor for tensor in wanted if tensor.op not in late | inputs}
    constants = list(dict.fromkeys(t.op for t in early.values() if t.op.type == "Const"))
    handed = [tensor for tensor in early.values() if tensor.op.type != "Const"]
    if any(tensor.dtype in (tf.resource, tf.variant) for tensor in handed):
        return None
    forward = [op for op in ordered if op not in late]
    return SplitStep(
        trace,
        _function(forward, graph.inputs, handed, keras_scoring.asks_for_xla(trace)),
        _function(constants + finish, [*graph.inputs, *handed], graph.outputs, False),
    )


def _is_table(handle: tf.Tensor) -> bool:
    """Returns whether a handle is only looked up in, which TensorFlow counts as a write."""
    return all(op.type.startswith("LookupTable") for op in handle.consumers())


def _is_heavy(op: tf.Operation) -> bool:
    """Returns whether an op is a product or a convolution, or calls a function that has one."""
    attributes = op.node_def.attr.values()
    called = [each for value in attributes for each in (value.func, *value.list.func) if each.name]
    inner = (o for each in called for o in traced_functions.callee(op, each).get_operations())
    return any(word in op.type for word in _HEAVY) or any(map(_is_heavy, inner))


def _function(
    operations: Collection[tf.Operation],
    inputs: Sequence[tf.Tensor],
    outputs: Sequence[tf.Tensor],
    jit_compile: bool,
) -> ConcreteFunction:
    """Traces a copy of some of a graph's ops, which come each after its inputs."""

    def scoring_step(*given: tf.Tensor) -> list[tf.Tensor]:
        tensors = {old.name: new for old, new in zip(inputs, given, strict=True)}
        for old, new in zip(inputs, given, strict=True):
            keras_scoring.copy_handle_data(old, new)
        copies: dict[tf.Operation, tf.Operation] = {}
        for op in operations:
            after = [copies[each] for each in op.control_inputs if each in copies]
            with tf.control_dependencies(after), tf.device(op.device):
                copies[op] = traced_functions.recreate(op, [tensors[t.name] for t in op.inputs])
            tensors |= {t.name: new for t, new in zip(op.outputs, copies[op].outputs, strict=True)}
        return [tensors[tensor.name] for tensor in outputs]

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
    function = tf.function(scoring_step, autograph=False, jit_compile=jit_compile or None)
    return function.get_concrete_function(*specs)
