"""When and under which name checkpoints are saved. Every worker calls, and the chief writes."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from dist_train.config import Config
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError
from dist_train.storage import checkpoint
from dist_train.storage.checkpoint_writer import Writer
from dist_train.storage.frozen_stores import Frozen, Stores
from dist_train.storage.workdir import Workdir


class Saver:
    """Saves tensors with a manifest, in the background. Without a workdir it is idle."""

    def __init__(self, workdir: Workdir | None, config: Config, group: WorkerGroup) -> None:
        self._workdir = workdir
        self._config = config
        self._group = group
        self._writer: Writer | None = None
        self._damaged: tuple[str, ...] = ()
        self._newest: str | None = None
        self._trusted: Stores = {}
        self._saved_at = time.monotonic()
        self.before_commit: Callable[[], None] = lambda: None

    @property
    def is_empty(self) -> bool:
        return self._newest is None

    def load(self) -> checkpoint.Checkpoint | None:
        """Returns the latest checkpoint, which every worker must see."""
        if not self._workdir:
            return None
        stored = checkpoint.latest(self._workdir)
        seen = self._group.gather(checkpoint.order(stored.name) if stored else (-1, 0))
        if (seen != seen[0]).any():
            raise UsageError(
                f"The workers see different checkpoints in {self._workdir.path}. Put the workdir "
                "on storage that they share, such as NFS or gs://."
            )
        if stored:
            self._newest, self._damaged = stored.name, stored.damaged
            self._trusted = stored.manifest["frozen"]
        return stored

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Allows saves in the block. Refuses if another process has saved since `load`."""
        self._saved_at = time.monotonic()
        if not (self._workdir and self._group.is_chief):
            yield
            return
        writer = Writer(self._workdir, self._config.keep_checkpoints, self._trusted)
        for path in self._damaged:
            writer.set_aside(path)
        if writer.newest not in (None, self._newest):
            raise UsageError(
                f"Another runner has trained in {self._workdir.path} since this one was made. "
                "Make a new runner to go on from there."
            )
        self._writer = writer
        try:
            yield
        finally:
            self._writer, self._newest = None, writer.newest or self._newest
            self._trusted = writer.trusted

    def is_overdue(self) -> bool:
        if self._writer:
            self._writer.poll()
        return time.monotonic() - self._saved_at >= self._config.checkpoint_seconds

    def next_name(self, step: int) -> str:
        self.wait()  # Before the next snapshot is taken, so that memory holds only one.
        return self._writer.next_name(step) if self._writer else ""

    def save(
        self,
        name: str,
        tensors: Mapping[str, np.ndarray],
        manifest: Mapping[str, Any],
        frozen: Mapping[str, Frozen],
    ) -> None:
        if self._writer:
            self._writer.save(name, tensors, manifest, self.before_commit, frozen)
        self._newest, self._saved_at = name, time.monotonic()

    def wait(self) -> None:
        """Waits for this process's save in flight, and raises its error."""
        if self._writer:
            self._writer.wait()

    def finish(self) -> None:
        """Returns on every worker once the last save is whole, so that none leaves before."""
        self.wait()
        self._group.gather([0])
