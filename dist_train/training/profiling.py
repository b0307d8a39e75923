"""The TensorFlow profiler, for the updates in `profile_steps`."""

import contextlib

import tensorflow as tf

from dist_train.storage import files
from dist_train.storage.workdir import Workdir


class Profiler:
    """Writes a trace beside the workdir's TensorBoard events. Without a workdir it is idle."""

    def __init__(self, workdir: Workdir | None) -> None:
        self._workdir = workdir
        self._on, self._trace = False, contextlib.ExitStack()

    def switch(self, on: bool) -> None:
        if self._workdir and on != self._on:
            self._on = on
            if on:
                folder = self._trace.enter_context(files.staged(self._workdir / "tensorboard"))
                self._trace.enter_context(tf.profiler.experimental.Profile(folder))
            else:
                self._trace.close()
