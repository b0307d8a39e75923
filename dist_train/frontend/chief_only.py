"""Keeps the workers that are not the chief from writing the files that the chief writes."""

import builtins
import contextlib
import io
import os
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from dist_train.compat import keras_training
from dist_train.compat.patching import wrapped

_dropped: set[str] = set()


def writes_dropped() -> contextlib.ExitStack:
    """For this thread: files that Python opens to write, saved models and summaries go nowhere."""

    def open_file(original: Any, file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        if set(mode) & set("wax") and not isinstance(file, int) and not options.get("opener"):
            _dropped.add(os.path.abspath(os.fsdecode(file)))
            file, mode = os.devnull, mode.replace("x", "w")
        return original(file, mode, *rest, **options)

    def drop_model(
        _: object, model: keras.Model, filepath: str, *__: object, **___: object
    ) -> None:
        _dropped.add(os.path.abspath(os.fsdecode(filepath)))

    def move_or_remove(original: Callable[..., None], *paths: str, **options: int) -> None:
        """A file that went nowhere is not there. The chief moves or removes its own."""
        source, *target = (os.path.abspath(os.fsdecode(path)) for path in paths)
        if source in _dropped:
            _dropped.update(target)
        else:
            original(*paths, **options)

    def no_writer(*_: Any, **__: Any) -> Any:
        return tf.summary.create_noop_writer()

    stack = contextlib.ExitStack()
    for module in (builtins, io):
        stack.enter_context(wrapped(module, "open", open_file))
    for name in ("replace", "rename", "remove", "unlink"):
        stack.enter_context(wrapped(os, name, move_or_remove))
    for name in ("save", "save_weights", "export"):
        stack.enter_context(keras_training.wrapped_everywhere(keras.Model, name, drop_model))
    stack.enter_context(wrapped(tf.summary, "create_file_writer", no_writer))
    return stack
