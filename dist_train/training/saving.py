"""When and under which name checkpoints are saved. Every worker calls, and the chief writes."""

import time
from collections.abc import Mapping
from typing import Any

from dist_train.config import Config
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError
from dist_train.storage import checkpoint
from dist_train.storage.workdir import Workdir


class Saver:
    """Saves tensors with a manifest, in the background. Without a workdir it is idle."""

    def __init__(self, workdir: Workdir | None, config: Config, group: WorkerGroup) -> None:
        self._workdir = workdir
        self._group = group
        self._interval = config.checkpoint_seconds
        self._writer = None
        if workdir and group.is_chief:
            self._writer = checkpoint.Writer(workdir, config.keep_checkpoints)
        self._newest: str | None = None
        self._saved_at = time.monotonic()

    @property
    def is_empty(self) -> bool:
        return self._newest is None

    def load(self) -> checkpoint.Checkpoint | None:
        """The latest checkpoint, which every worker must see."""
        if not self._workdir:
            return None
        stored = checkpoint.latest(self._workdir, set_aside=self._group.is_chief)
        seen = self._group.gather(checkpoint.order(stored.name) if stored else (-1, 0))
        if (seen != seen[0]).any():
            raise UsageError(
                f"The workers see different checkpoints in {self._workdir.path}. Put the workdir "
                "on storage that they share, such as NFS or gs://."
            )
        self._newest = stored.name if stored else None
        return stored

    def begin(self) -> None:
        """Starts the timer, once it is sure that nobody else has saved since `load`."""
        self._saved_at = time.monotonic()
        if not (self._workdir and self._writer):
            return
        if checkpoint.names(self._workdir)[-1:] not in ([], [self._newest]):
            raise UsageError(
                f"Another runner has trained in {self._workdir.path} since this one was made. "
                "Make a new runner to go on from there."
            )

    def is_overdue(self) -> bool:
        if self._writer:
            self._writer.poll()
        return time.monotonic() - self._saved_at >= self._interval

    def next_name(self, step: int) -> str:
        return self._writer.next_name(step) if self._writer else ""

    def save(self, name: str, tensors: Mapping[str, Any], manifest: Mapping[str, Any]) -> None:
        if self._writer:
            self._writer.save(name, tensors, manifest)
        self._newest, self._saved_at = name, time.monotonic()

    def wait(self) -> None:
        """Waits for this process's save in flight, and raises its error."""
        if self._writer:
            self._writer.wait()

    def finish(self) -> None:
        """Returns on every worker once the last save is whole, so that none leaves before."""
        self.wait()
        self._group.gather([0])
