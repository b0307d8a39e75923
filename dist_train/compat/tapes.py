"""The private parts of TensorFlow's tapes and graphs that replaying a user's step needs."""

import contextlib
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.ops import handle_data_util

from dist_train.compat import internals
from dist_train.compat.patching import wrapped
from dist_train.compat.tensor_types import Nest


def always_persistent() -> contextlib.AbstractContextManager[None]:
    """Lets every tape that this thread makes be differentiated several times."""

    def create(
        original: Callable[..., None],
        tape: tf.GradientTape,
        persistent: bool = False,
        *rest: bool,
        **more: bool,
    ) -> None:
        original(tape, True, *rest, **more)

    return wrapped(tf.GradientTape, "__init__", create)


def paused() -> contextlib.AbstractContextManager[None]:
    """Keeps the block's ops off every tape."""
    return record.stop_recording()


def is_watched(tensor: tf.Tensor) -> bool:
    """Returns whether an open tape would carry a gradient back from this tensor."""
    return bool(record.should_record_backprop([tensor]))


def record_op(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    gradient: Callable[..., Sequence[tf.Tensor | None]],
) -> None:
    """Tells the open tapes how `outputs` come from `inputs`, in place of what they knew of them."""
    record.record_operation("Recorded", list(outputs), list(inputs), gradient)


def recording(tape: tf.GradientTape) -> contextlib.AbstractContextManager[object]:
    """Returns the tape's own block, which may be open already."""
    return contextlib.nullcontext() if tape._recording else tape


def inlining_functions() -> contextlib.AbstractContextManager[None]:
    """Makes this thread run the body of a user's `tf.function`, and not its graph."""

    def call(
        original: Callable[..., Nest],
        function: tf.types.experimental.PolymorphicFunction,
        *arguments: object,
        **options: object,
    ) -> Nest:
        body = function.python_function
        if (getattr(body, "__module__", None) or "").startswith(("tensorflow.", "keras.")):
            return original(function, *arguments, **options)
        return internals.with_autograph(body)(*arguments, **options)

    return wrapped(polymorphic_function.Function, "__call__", call)


def resources(op: tf.Operation) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Returns the handles that an op only reads, and those that it may write."""
    reads, writes = auto_control_deps_utils.get_read_write_resource_inputs(op)
    return list(reads), list(writes)


def captures(graph: tf.Graph) -> dict[tf.Operation, tf.Tensor]:
    """Maps each placeholder of a function's graph to the outer tensor that it captures."""
    return {inside.op: outside for outside, inside in graph.captures}


def value_of(tensor: tf.Tensor) -> tf.Tensor:
    """Returns a tensor, or the value of the variable whose handle it is."""
    if tensor.dtype != tf.resource:
        return tensor
    (held,) = handle_data_util.get_resource_handle_data(tensor).shape_and_type
    return tf.raw_ops.ReadVariableOp(resource=tensor, dtype=held.dtype)


def value_shape(tensor: tf.Tensor) -> tf.TensorShape:
    """Returns the shape of a tensor, or of the variable whose handle it is."""
    if tensor.dtype != tf.resource:
        return tensor.shape
    held = handle_data_util.get_resource_handle_data(tensor).shape_and_type
    return tf.TensorShape(held[0].shape if held else None)
