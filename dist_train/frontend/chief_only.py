"""Keeps the workers that are not the chief from writing the files that the chief writes."""

import builtins
import contextlib
import io
import os
from typing import Any

import keras
import tensorflow as tf

from dist_train.compat import keras_training
from dist_train.compat.patching import wrapped


def writes_dropped() -> contextlib.ExitStack:
    """For this thread: files that Python opens to write, saved models and summaries go nowhere."""

    def open_file(original: Any, file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        if set(mode) & set("wax") and not isinstance(file, int):
            file, mode = os.devnull, mode.replace("x", "w")
        return original(file, mode, *rest, **options)

    def no_writer(*_: Any, **__: Any) -> Any:
        return tf.summary.create_noop_writer()

    stack = contextlib.ExitStack()
    for module in (builtins, io):
        stack.enter_context(wrapped(module, "open", open_file))
    for name in ("save", "save_weights", "export"):
        stack.enter_context(
            keras_training.wrapped_everywhere(keras.Model, name, lambda *_, **__: None)
        )
    stack.enter_context(wrapped(tf.summary, "create_file_writer", no_writer))
    return stack
