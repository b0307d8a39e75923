"""The TensorFlow profiler, for the updates in `profile_steps`."""

import tensorflow as tf

from dist_train.storage.workdir import Workdir


class Profiler:
    """Writes a trace beside the workdir's TensorBoard events. Without a workdir it is idle."""

    def __init__(self, workdir: Workdir | None) -> None:
        self._workdir = workdir
        self._on = False

    def switch(self, on: bool) -> None:
        if self._workdir and on != self._on:
            self._on = on
            if on:
                tf.profiler.experimental.start(self._workdir / "tensorboard")
            else:
                tf.profiler.experimental.stop()
