"""Finds the ops that act outside a graph's variables, and steps into a trial's calls of Python."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.ops import script_ops

from dist_train.compat.patching import wrapped

_CALL_PYTHON = "PyFunc", "EagerPyFunc"
_WRITES = {"LookupTableInsertV2", "LookupTableRemoveV2", "LookupTableImportV2", "WriteFile"}
_WRITES |= {"QueueEnqueueV2", "QueueEnqueueManyV2"}


def is_one(op: tf.Operation, python_has_state: bool) -> bool:
    """Returns whether an op writes to a table, a queue or a file, or calls Python for an effect."""
    if op.type.startswith(_CALL_PYTHON):
        return python_has_state or not any(output.consumers() for output in op.outputs)
    return op.type in _WRITES


@contextlib.contextmanager
def calling_python_by(caller: Callable[..., object], in_graphs: bool) -> Iterator[None]:
    """Has each `tf.numpy_function` and `tf.py_function` run as `caller(function, *inputs)`.

    Those that return nothing are left out.

    Args:
        in_graphs: Whether traces are changed too. None of those may be kept for training.
    """

    def call(
        original: Callable[..., object],
        func: Callable[..., object],
        inp: Sequence[tf.Tensor],
        Tout: object,
        *more: object,
        **named: object,
    ) -> object:
        if in_graphs or tf.executing_eagerly():
            if isinstance(Tout, list | tuple) and not Tout:
                return []
            func = autograph.autograph_artifact(functools.partial(caller, func))
        return original(func, inp, Tout, *more, **named)

    with (
        wrapped(script_ops, "py_func_common", call),
        wrapped(script_ops, "_internal_py_func", call),
    ):
        yield
