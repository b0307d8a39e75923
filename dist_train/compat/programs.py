"""Lifts a device's program out of a traced graph, so that it can be compiled without the device."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops  # noqa: F401  (Registers XlaAllReduce.)
from tensorflow.core.framework import function_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import handle_data_util, resource_variable_ops

from dist_train.compat import internals
from dist_train.compat.tensor_types import ConcreteFunction

_CLUSTER = "_tpu_replicate"
_PLACEMENT = (_CLUSTER, "_class", "_output_shapes", "_tpu_input_identity", "_tpu_output_identity")


@dataclasses.dataclass(frozen=True)
class XlaProgram:
    """Some ops of a graph, as a function of `inputs`.

    In the lowered program a variable's handle stands for its value, and the variables come last.
    The results are `outputs`, and then the new value of each variable that is written.
    """

    name: str
    operations: Sequence[tf.Operation]
    inputs: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor]
    rows: int = 1  # The size to give each axis that the graph leaves open.

    @classmethod
    def of_function(cls, function: ConcreteFunction, rows: int = 1) -> Self:
        arguments = {tensor.op for tensor in function.inputs}
        operations = [op for op in function.graph.get_operations() if op not in arguments]
        return cls(function.graph.name, operations, function.inputs, function.outputs, rows)

    @classmethod
    def on_tpu(cls, graph: tf.Graph) -> list[Self]:
        """Returns the program of each call of `TPUStrategy.run` in `graph`."""
        clusters: dict[bytes, list[tf.Operation]] = {}
        for op in graph.get_operations():
            if _CLUSTER in op.node_def.attr and op.type != "TPUReplicateMetadata":
                clusters.setdefault(op.get_attr(_CLUSTER), []).append(op)
        programs = []
        for name, operations in clusters.items():
            inside = set(operations)
            inputs = {t.name: t for op in operations for t in op.inputs if t.op not in inside}
            outputs = [op.outputs[0] for op in operations if _PLACEMENT[-1] in op.node_def.attr]
            programs.append(cls(name.decode(), operations, list(inputs.values()), outputs))
        return programs

    @property
    def arguments(self) -> list[tf.Tensor]:
        """Returns `inputs` in the order in which the lowered program takes them."""
        return sorted(self.inputs, key=lambda tensor: tensor.dtype == tf.resource)

    @property
    def variables(self) -> list[tf.TensorSpec]:
        return [_value_spec(tensor) for tensor in self.inputs if tensor.dtype == tf.resource]

    def lower(self, stage: str = "stablehlo") -> str:
        """Returns the program as text. Raises `ValueError` if XLA lacks something that it uses."""
        definition = self._graph_def()
        used = {name for node in definition.node for name in node.input}
        specs = [
            tf.TensorSpec([self.rows if n is None else n for n in tensor.shape], tensor.dtype)
            for tensor in self.inputs
            if tensor.dtype != tf.resource
        ]

        def program(*values: tf.Tensor) -> list[tf.Tensor]:
            graph, names = tf.compat.v1.get_default_graph(), [t.name for t in self.outputs]
            arguments = [*values, *(graph.capture(variable.handle) for variable in stand_ins)]
            mapped = {f"input_{n}": value for n, value in enumerate(arguments)}
            mapped = {name: value for name, value in mapped.items() if name in used}
            with internals.one_stack_trace():
                tf.graph_util.import_graph_def(definition, mapped, name="")
            return [graph.get_tensor_by_name(name) for name in names]

        host = f"{context.context().host_address_space()}/device:CPU:0"  # A worker has its own job.
        with tf.init_scope(), tf.device(host), _registered(definition.library.function):
            # Only their shapes are read, so their memory is never touched.
            empty = (tf.raw_ops.Empty(shape=v.shape, dtype=v.dtype) for v in self.variables)
            stand_ins = [resource_variable_ops.ResourceVariable(value) for value in empty]
            return lower(
                tf.function(program, jit_compile=True, autograph=False), specs, host, stage
            )

    def _graph_def(self) -> tf.compat.v1.GraphDef:
        whole = self.operations[0].graph.as_graph_def()
        definition = tf.compat.v1.GraphDef(library=whole.library, versions=whole.versions)
        renamed = {tensor.name: f"input_{n}" for n, tensor in enumerate(self.arguments)}
        inside = set(self.operations)
        for op in self.operations:
            node = definition.node.add(name=op.name, op=op.type, attr=op.node_def.attr)
            node.input.extend(renamed.get(tensor.name, tensor.name) for tensor in op.inputs)
            node.input.extend(f"^{other.name}" for other in op.control_inputs if other in inside)
        functions = definition.library.function
        every = [*definition.node, *(node for each in functions for node in each.node_def)]
        for node in every:
            node.device = ""
            for key in _PLACEMENT:
                node.attr.pop(key, None)
            if node.op == "CrossReplicaSum":  # The same all-reduce, by an op that is not TPU-only.
                node.op = "XlaAllReduce"
                node.attr["reduce_op"].s, node.attr["mode"].s = b"Add", b"CrossReplica"
        _rename_functions(functions, every)
        return definition


def _rename_functions(
    functions: Iterable[function_pb2.FunctionDef], nodes: Iterable[tf.compat.v1.NodeDef]
) -> None:
    """Renames a library's functions. The runtime would otherwise use the originals."""
    suffix = f"_lifted_{ops.uid()}"
    names = set()
    for function in functions:
        names.add(function.signature.name)
        function.signature.name += suffix
    for node in nodes:
        node.op += suffix * (node.op in names)
        for value in node.attr.values():
            for called in (value.func, *value.list.func):
                if called.name in names:
                    called.name += suffix


def _value_spec(tensor: tf.Tensor) -> tf.TensorSpec:
    held = handle_data_util.get_resource_handle_data(tensor).shape_and_type
    if not held:
        raise ValueError("The model uses a resource that is no variable, such as a lookup table.")
    return tf.TensorSpec(held[0].shape, held[0].dtype)


def lower(
    function: ConcreteFunction, specs: Sequence[tf.TensorSpec], device: str, stage: str
) -> str:
    """Returns an XLA function as text.

    Unless it is told the device, TensorFlow runs an op to find it.
    """
    with warnings.catch_warnings(action="ignore"):
        return str(function.experimental_get_compiler_ir(*specs)(stage, device_name=device))


@contextlib.contextmanager
def _registered(functions: Sequence[function_pb2.FunctionDef]) -> Iterator[None]:
    for function in functions:
        context.context().add_function_def(function)
    try:
        yield
    finally:
        for function in functions:
            with contextlib.suppress(tf.errors.OpError):
                context.context().remove_function(function.signature.name)
