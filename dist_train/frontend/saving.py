"""Lets several workers save a Keras model to one path."""

import contextlib
import os
import tempfile
from collections.abc import Callable

import keras

from dist_train.compat import keras_training
from dist_train.storage import files


def atomic_among(workers: int) -> contextlib.ExitStack:
    """Makes each of this thread's saves write a file of its own, and then move it into place."""

    def save(
        original: Callable[..., None],
        model: keras.Model,
        filepath: str | os.PathLike[str],
        *rest: bool,
        **options: bool,
    ) -> None:
        folder, name = os.path.split(os.fspath(filepath))
        if files.is_remote(folder) or not os.path.isdir(folder or ".") or os.path.isdir(filepath):
            return original(model, filepath, *rest, **options)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder or ".") as private:
            original(model, os.path.join(private, name), *rest, **options)
            for made in os.listdir(private):
                os.replace(os.path.join(private, made), os.path.join(folder, made))

    stack = contextlib.ExitStack()
    for name in ("save", "save_weights") if workers > 1 else ():
        stack.enter_context(keras_training.wrapped_everywhere(keras.Model, name, save))
    return stack
