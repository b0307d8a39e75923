"""Finds the line of the user's code behind an op, an error or a function."""

import inspect
import os
import sysconfig
import traceback
from collections.abc import Callable, Iterable

import tensorflow as tf

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


def of_op(op: tf.Operation | None) -> str | None:
    """Returns `file:line` for the user's innermost call that led to `op`."""
    return _innermost(op.traceback or ()) if op is not None else None


def of_error(error: BaseException) -> str | None:
    return _innermost(traceback.extract_tb(error.__traceback__))


def of_caller() -> str | None:
    return _innermost(traceback.extract_stack())


def of_function(function: Callable[..., object]) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else None


def _innermost(frames: Iterable[traceback.FrameSummary]) -> str | None:
    own = [frame for frame in frames if _is_users(frame.filename)]
    return f"{own[-1].filename}:{own[-1].lineno}" if own else None


def _is_users(path: str) -> bool:
    is_library = path.startswith(_LIBRARIES) and "/recipes/" not in path
    return os.path.isfile(path) and not is_library and "__autograph_generated" not in path
