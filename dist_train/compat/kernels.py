"""What TensorFlow's registry says of an op's GPU kernels. It needs no GPU."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework import kernel_def_pb2, op_def_pb2
from tensorflow.python.framework import kernels

_Named = Iterator[tuple[str, tf.Tensor]]


def inputs(op: tf.Operation) -> _Named:
    """Yields each input with the name of its argument, which several may share."""
    return zip(_names(op, op.op_def.input_arg), op.inputs, strict=True)


def outputs(op: tf.Operation) -> _Named:
    return zip(_names(op, op.op_def.output_arg), op.outputs, strict=True)


def type_attributes(op: tf.Operation, dtype: tf.DType) -> list[str]:
    """Names the attributes by which an op's arguments have this type."""
    names = (each.name for each in op.op_def.attr if each.type == "type")
    return [name for name in names if op.get_attr(name) == dtype]


def arguments_of(op: tf.Operation, attribute: str) -> list[str]:
    return [each.name for each in _arguments(op) if each.type_attr == attribute]


def host_arguments(op: tf.Operation, types: Mapping[str, tf.DType] = {}) -> frozenset[str]:
    """Names the arguments that an op on a GPU has in the host's memory: all, if it has no kernel.

    Args:
        types: Replace the op's own type attributes.
    """

    def accepts(constraint: kernel_def_pb2.KernelDef.AttrConstraint) -> bool:
        given = types.get(constraint.name) or op.get_attr(constraint.name)
        allowed = constraint.allowed_values.list.type
        return not isinstance(given, tf.DType) or given.as_datatype_enum in allowed

    for kernel in _for_gpus(op.type):
        if all(map(accepts, kernel.constraint)):
            return frozenset(kernel.host_memory_arg)
    return frozenset(each.name for each in _arguments(op))


def with_types(
    op: tf.Operation, given: Sequence[tf.Tensor], types: Mapping[str, tf.DType]
) -> tf.Operation:
    """Creates an op like `op` on other inputs, with other type attributes."""
    attributes = {name: value for name, value in op.node_def.attr.items() if name[0] != "_"}
    for name, dtype in types.items():
        attributes[name] = tf.compat.v1.AttrValue(type=dtype.as_datatype_enum)
    return op.graph._create_op_internal(
        op.type, list(given), name=op.name, attrs=attributes, op_def=op.op_def
    )


@functools.cache
def _for_gpus(op_type: str) -> list[kernel_def_pb2.KernelDef]:
    every = kernels.get_registered_kernels_for_op(op_type).kernel
    return [each for device in ("GPU", "DEFAULT") for each in every if each.device_type == device]


def _arguments(op: tf.Operation) -> list[op_def_pb2.OpDef.ArgDef]:
    return [*op.op_def.input_arg, *op.op_def.output_arg]


def _names(op: tf.Operation, arguments: Sequence[op_def_pb2.OpDef.ArgDef]) -> Iterator[str]:
    for each in arguments:
        if each.type_list_attr:
            yield from [each.name] * len(op.get_attr(each.type_list_attr))
        else:
            yield from [each.name] * (op.get_attr(each.number_attr) if each.number_attr else 1)
