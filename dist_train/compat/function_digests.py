"""Digests a traced function exactly, apart from the names that TensorFlow has given its parts."""

import copy
import hashlib
from collections.abc import Callable, Iterator, MutableMapping

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from dist_train.compat.tensor_types import ConcreteFunction

_UNUSED_WHEN_RUN = "_user_specified_name", "_gradient_op_type"
_FUNCTION_NAMES = "forward_function_name", "backward_function_name"
_COLOCATION = "loc:@"


def renamed_definitions(function: ConcreteFunction) -> Iterator[FunctionDef]:
    """Yields copies of `function`'s definition and of all that it calls, with numbers for names.

    Any name that is not known to be a mere label stays, and so tells two functions apart.
    """
    library = {f.signature.name: f for f in function.graph.as_graph_def().library.function}
    reached, numbers = [function.function_def], dict[str, str]()

    def number_of(name: str) -> str:
        if name in library and name not in numbers:
            numbers[name] = f"#{len(reached)}"
            reached.append(library[name])
        return numbers.get(name, name)

    for definition in reached:  # The list grows meanwhile.
        yield _renamed(definition, number_of)


def of_definitions(definitions: list[FunctionDef]) -> bytes:
    parts = (each.SerializeToString(deterministic=True) for each in definitions)
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


def _renamed(original: FunctionDef, function_number: Callable[[str], str]) -> FunctionDef:
    definition = copy.deepcopy(original)
    signature = definition.signature
    named = [*signature.input_arg, *definition.node_def]
    numbers = {each.name: f"#{n}" for n, each in enumerate(named)}

    def reference(text: str) -> str:
        """Renames `argument`, `node:output:0` or `^node`."""
        if text.startswith("^"):
            return "^" + numbers.get(text[1:], text[1:])
        name, colon, output = text.partition(":")
        return numbers.get(name, name) + colon + output

    for node in definition.node_def:
        inputs = [reference(text) for text in node.input if not text.startswith("^")]
        controls = sorted(reference(text) for text in node.input if text.startswith("^"))
        node.input[:] = inputs + controls
        node.op = function_number(node.op)
        node.ClearField("experimental_debug_info")
        _rename_attributes(node.attr, function_number)
        if "_class" in node.attr:
            peers = (each.decode().removeprefix(_COLOCATION) for each in node.attr["_class"].list.s)
            node.attr["_class"].list.s[:] = sorted(numbers.get(p, p).encode() for p in peers)
    for each in named:
        each.name = numbers[each.name]
    _rename_attributes(definition.attr, function_number)
    for argument in definition.arg_attr.values():
        _rename_attributes(argument.attr, function_number)

    definition.ret.clear()
    for n, output in enumerate(signature.output_arg):
        definition.ret[f"#{n}"], output.name = reference(original.ret[output.name]), f"#{n}"
    signature.control_output[:] = sorted(numbers[name] for name in original.control_ret.values())
    definition.control_ret.clear()
    signature.name = ""
    return definition


def _rename_attributes(
    attributes: MutableMapping[str, tf.compat.v1.AttrValue], function_number: Callable[[str], str]
) -> None:
    for key in sorted(attributes):
        value = attributes[key]
        if key in _UNUSED_WHEN_RUN:
            del attributes[key]
        elif key in _FUNCTION_NAMES:
            value.s = function_number(value.s.decode()).encode()
        elif value.HasField("func"):
            value.func.name = function_number(value.func.name)
        elif value.HasField("list"):
            for callee in value.list.func:
                callee.name = function_number(callee.name)
