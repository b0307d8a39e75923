"""Functions that XLA compiles, and whether it can."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dist_train import internals


def function(body: Callable[..., Any], signature: Sequence[Any] | None = None) -> Any:
    """`body` as one XLA program."""

    def traced(*arguments: Any) -> Any:
        with internals.one_stack_trace():
            return body(*arguments)

    traced.__name__ = body.__name__  # Profiles and errors go by it.
    return tf.function(traced, signature, autograph=False, jit_compile=True)


def objection(body: Callable[..., Any], arguments: Sequence[tf.Tensor], device: str) -> str | None:
    """Why XLA cannot compile a function of tensors, or `None` if it can."""
    compiled = function(body)
    try:
        with tf.device(device):
            program = compiled.experimental_get_compiler_ir(*arguments)(stage="hlo")
            captured = compiled.get_concrete_function(*arguments).captured_inputs
    except (ValueError, tf.errors.OpError) as error:
        return str(error).strip().splitlines()[0][:400]
    # An input that some shape seems to depend on is compiled in, as after tf.vectorized_map.
    inputs = len(arguments) + sum(handle.dtype == tf.resource for handle in captured)
    if program[program.rindex("\nENTRY ") :].count(" parameter(") < inputs:
        return "it would take the data for a constant, and compile again for every batch"
    return None
