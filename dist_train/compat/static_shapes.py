"""Recovers the static shapes and values in a graph, also behind calls of loaded functions."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.framework import function_def_to_graph, tensor_util

from dist_train.compat.patching import wrapped
from dist_train.host import user_code

# The functions that hand a static shape on to their caller, and the wrappers around them.
_HAND_ON = {"shape", "int_shape", "standardize_shape", "len_", "_tf_tensor_len", "<genexpr>"}
_HAND_ON |= {"converted_call", "_call_unconverted", "error_handler", "dispatch", "read_size"}


def constant_value(tensor: tf.Tensor) -> np.ndarray | None:
    """Evaluates a tensor that depends on constants and static shapes alone."""
    value = tf.get_static_value(tensor)
    return tensor_util.try_evaluate_constant(tensor) if value is None else np.asarray(value)


def called_graph(op: tf.Operation, name: str, inputs: Sequence[tf.Tensor]) -> tf.Graph:
    """Returns the graph of the branch, loop or function of this name, which `op` calls.

    A function that was traced for any batch size is imported again, with the shapes of `inputs`.
    """
    function = op.graph._get_function(name)
    if (graph := getattr(function, "graph", None)) and all(
        inner.shape.is_fully_defined() or not outer.shape.is_fully_defined()
        for inner, outer in zip(graph.inputs, inputs, strict=False)
    ):
        return graph
    stored = function.cached_definition if function else context.get_function_def(name)
    definition = copy.deepcopy(stored)
    for argument in definition.arg_attr.values():  # It would take the place of the input's shape.
        argument.attr.pop("_output_shapes", None)
    with op.graph.as_default():
        graph = function_def_to_graph.function_def_to_graph(
            definition, input_shapes=[tensor.shape for tensor in inputs]
        )
    for inner in graph.get_operations():
        _refine(inner)
    return graph


def of_calls() -> contextlib.AbstractContextManager[None]:
    """Gives a call's outputs the shapes that they have for its inputs, not for its signature."""

    def call(original: Callable[..., list[tf.Tensor]], *arguments: object) -> list[tf.Tensor]:
        outputs = original(*arguments)
        if isinstance(outputs, list | tuple) and outputs and tf.is_symbolic_tensor(outputs[0]):
            _refine(outputs[0].op)
        return outputs

    return wrapped(AtomicFunction, "call_flat", call)


def watching_size(rows: int, note: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Calls `note` whenever the user's own code reads a multiple of `rows` from a static shape."""
    return _watching(lambda _, size: bool(size and size % rows == 0), note, _HAND_ON)


def watching_unknown_length(note: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Calls `note` whenever the user's own code reads `None` for any axis but the first."""
    # `keras.ops.shape` and a `len` under AutoGraph give a tensor in its place.
    hand_on = _HAND_ON - {"shape", "len_", "_tf_tensor_len"}
    return _watching(lambda axis, size: axis > 0 and size is None, note, hand_on)


@contextlib.contextmanager
def _watching(
    is_watched: Callable[[int, int | None], bool], note: Callable[[], object], hand_on: set[str]
) -> Iterator[None]:
    def read_size(original: Callable[..., object], shape: tf.TensorShape, *key: object) -> object:
        found, frame = original(shape, *key), inspect.currentframe()
        while frame and user_code.is_library(frame.f_code.co_filename):
            if frame.f_code.co_name not in hand_on:
                return found
            frame = frame.f_back
        read = list(enumerate(shape._dims or ()))
        if read and key and isinstance(key[0], int | slice):
            read = read[key[0]] if isinstance(key[0], slice) else [read[key[0]]]
        if any(itertools.starmap(is_watched, read)):
            note()
        return found

    with contextlib.ExitStack() as stack:
        for name in ("__getitem__", "__iter__", "__eq__", "as_list", "dims", "num_elements"):
            stack.enter_context(wrapped(tf.TensorShape, name, read_size))
        yield


def _refine(op: tf.Operation) -> None:
    if all(output.shape.is_fully_defined() for output in op.outputs):
        return
    if op.type == "Identity":
        op.outputs[0].set_shape(op.inputs[0].shape)
    elif op.type.endswith("PartitionedCall"):
        for output, found in zip(
            op.outputs, called_graph(op, op.get_attr("f").name, op.inputs).outputs, strict=True
        ):
            output.set_shape(found.shape)
