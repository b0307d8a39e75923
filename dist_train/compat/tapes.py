"""The private parts of TensorFlow's tapes and graphs that replaying a user's step needs."""

import contextlib
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.framework import auto_control_deps_utils

from dist_train.compat import internals
from dist_train.compat.patching import wrapped


def always_persistent() -> contextlib.AbstractContextManager[None]:
    """Lets every tape that this thread makes be differentiated several times."""

    def create(original: Any, tape: Any, persistent: bool = False, *rest: Any, **more: Any) -> None:
        original(tape, True, *rest, **more)

    return wrapped(tf.GradientTape, "__init__", create)


def paused() -> contextlib.AbstractContextManager[None]:
    """Keeps the block's ops off every tape."""
    return record.stop_recording()


def recording(tape: tf.GradientTape) -> Any:
    """The tape's own block, which may be open already."""
    return contextlib.nullcontext() if tape._recording else tape


def inlining_functions() -> contextlib.AbstractContextManager[None]:
    """Has this thread run the body of a user's `tf.function` in place of calling its graph."""

    def call(original: Any, function: Any, *arguments: Any, **options: Any) -> Any:
        body = function.python_function
        if (getattr(body, "__module__", None) or "").startswith(("tensorflow.", "keras.")):
            return original(function, *arguments, **options)
        return internals.with_autograph(body)(*arguments, **options)

    return wrapped(polymorphic_function.Function, "__call__", call)


def resources(op: tf.Operation) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """The handles that an op only reads, and those that it may write."""
    reads, writes = auto_control_deps_utils.get_read_write_resource_inputs(op)
    return list(reads), list(writes)


def captures(graph: Any) -> dict[tf.Operation, tf.Tensor]:
    """For each placeholder that stands for a tensor outside a function, that tensor."""
    return {inside.op: outside for outside, inside in graph.captures}
