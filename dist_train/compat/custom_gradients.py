"""Finds the ops whose gradient the user has replaced, and traces those gradients."""

import contextlib
import inspect
from collections.abc import Callable

import keras
import tensorflow as tf
from tensorflow.python.framework import func_graph, ops
from tensorflow.python.ops import custom_gradient

from dist_train.compat import patching
from dist_train.compat.tensor_types import Gradient, Nest

_ATTRIBUTE = "_gradient_op_type"


def is_replaced(node: tf.compat.v1.NodeDef) -> bool:
    """Returns whether an op has a `tf.custom_gradient` or a `gradient_override_map`.

    TensorFlow's own, as for `silu` and `recompute_grad`, are true derivatives and do not count.
    """
    if _ATTRIBUTE not in node.attr:
        return False
    function = _gradient_function(node)
    # The user may have named one of TensorFlow's public functions as a gradient.
    is_inner = "<locals>" in getattr(function, "__qualname__", "")
    return not (is_inner and function.__module__.startswith("tensorflow."))


def is_silu(op: tf.Operation) -> bool:
    """Returns whether an op carries `tf.nn.silu`'s gradient. Its first input is the result."""
    if op.type != "IdentityN" or _ATTRIBUTE not in op.node_def.attr or is_replaced(op.node_def):
        return False
    return getattr(_gradient_function(op.node_def), "__qualname__", "").startswith("swish.")


def traced(op: tf.Operation) -> tuple[tf.Graph, list[tf.Tensor | None], list[Gradient | None]]:
    """Traces an op's gradient in a new graph, which captures what it reads of the op's graph.

    Returns:
        The graph, the upstream gradient of each of the op's outputs, and that of each input.
    """
    with op.graph.as_default():
        graph = func_graph.FuncGraph("backward")
    with graph.as_default():
        upstream = [
            tf.compat.v1.placeholder(output.dtype, output.shape)
            if output.dtype != tf.resource
            else None
            for output in op.outputs
        ]
        gradients = ops.get_gradient_function(op)(op, *upstream)
        gradients = list(gradients) if isinstance(gradients, list | tuple) else [gradients]
        dense = [
            each if each is None else tf.identity(tf.convert_to_tensor(each)) for each in gradients
        ]
    return graph, upstream, dense


def as_in_a_graph() -> contextlib.AbstractContextManager[None]:
    """Makes an eager `tf.custom_gradient` read any weight that it is given, as in a graph."""

    def call(
        original: Callable[..., Nest], function: Callable[..., Nest], args: Nest, kwargs: Nest
    ) -> Nest:
        def read(value: object) -> object:
            is_variable = isinstance(value, tf.Variable | keras.Variable)
            return tf.convert_to_tensor(value) if is_variable else value

        return original(function, tf.nest.map_structure(read, args), kwargs)

    return patching.wrapped(custom_gradient, "_eager_mode_decorator", call)


def _gradient_function(node: tf.compat.v1.NodeDef) -> Callable[..., object] | None:
    try:
        function = ops._gradient_registry.lookup(node.attr[_ATTRIBUTE].s.decode())
    except LookupError:
        return None
    return _enclosed(_enclosed(function, "tape_grad_fn"), "grad_fn")


def _enclosed(function: Callable[..., object] | None, name: str) -> Callable[..., object] | None:
    return (
        inspect.getclosurevars(function).nonlocals.get(name)
        if inspect.isfunction(function)
        else None
    )
