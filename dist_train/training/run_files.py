"""A runner's use of its workdir. Every worker makes the same calls, and the chief writes."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from dist_train.config import Config
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.host import signals
from dist_train.storage import files
from dist_train.storage.workdir import Workdir
from dist_train.training import lock
from dist_train.training.metrics_log import MetricsLog
from dist_train.training.profiling import Profiler
from dist_train.training.saving import Saver

_MEMORY_NOTE = "out_of_memory.json"


class RunFiles:
    """The lock, the status, the records, the saver and the profiler of one run."""

    def __init__(self, config: Config, group: WorkerGroup) -> None:
        self.workdir = Workdir(config.workdir) if config.workdir else None
        self._own = self.workdir if group.is_chief else None
        self._config = config
        self._group = group
        self._log: MetricsLog | None = None
        self.saver = Saver(self.workdir, config, group)
        self.profiler = Profiler(self._own)

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return lock.locked(self.workdir, self._group)

    def describe(self, task: str, params: dict[str, Any]) -> None:
        if self._own:
            self._own.describe(task, params, dataclasses.asdict(self._config))

    @contextlib.contextmanager
    def running(self, records: int) -> Iterator[None]:
        """The time in which a runner changes its run. Saves have ended when it does."""
        with self.locked(), contextlib.ExitStack() as stack:
            self.saver.begin()
            if self._own:
                stack.enter_context(self._own.running(signals.stop_requested.set))
                self._log = stack.enter_context(contextlib.closing(MetricsLog(self._own, records)))
            stack.callback(self.saver.wait)
            stack.callback(self.profiler.switch, False)
            yield

    def record(self, record: dict[str, Any]) -> None:
        if self._log:
            self._log.record(record)

    def mark(self, kind: str, step: int, **facts: Any) -> None:
        """Notes something that happened to the run, for `dist-train report`."""
        if self._own:
            self._own.add_line(
                "events.jsonl", {"kind": kind, "step": step, "time": time.time(), **facts}
            )

    def set_status(self, **facts: Any) -> None:
        if self.workdir:
            self.workdir.status = self.workdir.status | facts

    def note_out_of_memory(self, tuned: dict[str, Any]) -> None:
        """Tells the restarted group to use smaller micro-batches. Any worker may call it."""
        if self.workdir:
            files.write_json(self.workdir / _MEMORY_NOTE, tuned)

    def memory_note(self) -> dict[str, Any] | None:
        return files.read_json(self.workdir / _MEMORY_NOTE) if self.workdir else None
