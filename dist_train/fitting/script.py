"""`dist-train run`: an unchanged Keras script, inside the scope."""

import contextlib
import os
import runpy
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from dist_train.compat import keras_training
from dist_train.config import Config
from dist_train.fitting import call
from dist_train.fitting.scope import Scope
from dist_train.host import console, hardware
from dist_train.storage import files


def run(script: str, arguments: Sequence[str], config: Config) -> None:
    """Runs a script as `python script arguments` would, with `Model.fit` routed to ours."""
    before = sys.argv, list(sys.path)
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
    try:
        with routed(config) as scope:
            # Every worker, and every rerun, must split and shuffle its data alike.
            keras.utils.set_random_seed(config.seed)
            try:
                runpy.run_path(script, run_name="__main__")
            except SystemExit as ending:  # As from absl's app.run.
                if ending.code:
                    raise
    finally:
        sys.argv, sys.path[:] = before
    if not scope.calls.count and not hardware.worker_index():
        console.warn(
            f"{script} never called Model.fit, so it ran on one device and no checkpoint was "
            "saved. To distribute a loop of your own, describe its loss with dist_train.Objective"
        )


@contextlib.contextmanager
def routed(config: Config) -> Iterator[Scope]:
    """The time in which this thread's calls of `Model.fit` are ours."""
    scope = Scope(config)
    with (
        scope.calls.held(),
        scope.entered(),
        keras_training.routing_fit(call.in_place_of_keras),
        _saving_apart() if hardware.worker_count() > 1 else contextlib.nullcontext(),
    ):
        yield scope


def _saving_apart() -> contextlib.ExitStack:
    """Every worker saves the same model. Each writes its own file, and moves that into place."""

    def save(original: Any, model: keras.Model, filepath: Any, *rest: Any, **options: Any) -> Any:
        folder, name = os.path.split(os.fspath(filepath))
        if files.is_remote(folder) or not os.path.isdir(folder or ".") or os.path.isdir(filepath):
            return original(model, filepath, *rest, **options)
        own = tempfile.mkdtemp(prefix=".saving-", dir=folder or ".")
        try:
            result = original(model, os.path.join(own, name), *rest, **options)
            for made in os.listdir(own):
                os.replace(os.path.join(own, made), os.path.join(folder, made))
            return result
        finally:
            shutil.rmtree(own)

    stack = contextlib.ExitStack()
    for name in ("save", "save_weights"):
        stack.enter_context(keras_training.wrapped_everywhere(keras.Model, name, save))
    return stack
