"""A runner's use of its workdir. Every worker makes the same calls, and the chief writes."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from dist_train import errors
from dist_train.config import Config
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.host import hardware, heartbeat, program_flags, provenance, signals
from dist_train.storage import checkpoint, files
from dist_train.storage.progress import Progress
from dist_train.storage.timings import Cause
from dist_train.storage.workdir import Workdir
from dist_train.task import params as parameters
from dist_train.training import lock, trackers
from dist_train.training.goodput import Ledger
from dist_train.training.metrics_log import MetricsLog, open_log
from dist_train.training.notices import Notices
from dist_train.training.profiling import Profiler
from dist_train.training.saving import Saver
from dist_train.training.standby import Standby

_MEMORY_NOTE = "out_of_memory.json"


@dataclasses.dataclass(frozen=True)
class Description:
    """What run.json says of a run besides its config, and how far the run has got."""

    name: str
    first_params: dict[str, Any]
    source_file: str | None
    level: str
    progress: Progress


class RunFiles:
    """The lock, the status, the records, the saver and the profiler of one run."""

    def __init__(self, config: Config, group: WorkerGroup) -> None:
        self.workdir = Workdir(config.workdir) if config.workdir else None
        self._writable = self.workdir if group.is_chief else None
        self._config = config
        self._group = group
        self._log: MetricsLog | None = None
        self._marks: list[dict[str, Any]] = []
        self._tracked = trackers.named(config)
        self._trackers: list[trackers.Tracker] = []
        self._status: dict[str, Any] = {"workers": group.size}
        self._made_with: dict[str, Any] = {}
        self._skipped = self._resumed_at = 0
        self.saver = Saver(self.workdir, config, group)
        self.standby = Standby(self.saver, group)
        self._ledger = Ledger()
        self.profiler = Profiler(self._writable)

    def load(self) -> checkpoint.Checkpoint | None:
        """Returns the checkpoint to resume from, if the workdir may be used. Nothing is written."""
        if workdir := self.workdir:
            lock.on_chief(
                lambda: workdir.check_available("run", lambda: bool(checkpoint.names(workdir))),
                self._group,
            )
        stored = self.saver.load()
        if workdir and not stored and self._group.size > 1:
            self._check_is_new(workdir)
        self._resumed_at = checkpoint.order(stored.name)[0] if stored else 0
        return stored

    @contextlib.contextmanager
    def running(self, run: Description) -> Iterator[None]:
        """Locks the workdir and opens its logs. Every save has ended when the block does."""
        with contextlib.ExitStack() as stack:

            def begin() -> None:
                if not (workdir := self._writable):
                    self._track(run)
                    return
                stack.enter_context(workdir.locked())
                stack.enter_context(self.saver.writing())
                params = parameters.encode(run.first_params)
                self._made_with = self._made_with or {
                    "versions": provenance.versions(),
                    "commit": provenance.commit(run.source_file),
                }
                workdir.describe(
                    run.name,
                    params,
                    dataclasses.asdict(self._config),
                    level=run.level,
                    flags=program_flags.recorded(),
                    **self._made_with,
                )
                self._ledger.go_on_from(workdir.last_status(), self._resumed_at)
                self.lap(Cause.START_UP)
                stack.enter_context(workdir.running(signals.stop_requested.set))
                log = stack.enter_context(
                    contextlib.closing(open_log(workdir, run.progress.records))
                )
                self._log, self.saver.before_commit = log, log.flush
                run.progress.records = log.count
                self._track(run)

            lock.on_chief(begin, self._group)
            if not self._writable:
                stack.enter_context(self.saver.writing())
                if self.workdir:
                    self.workdir.note_if_elsewhere(hardware.worker_addresses()[0])
            stack.callback(self.saver.wait)
            stack.callback(self.standby.drop)
            stack.enter_context(heartbeat.training(self.standby.write))
            stack.callback(self.profiler.switch, False)
            while self._marks:
                self.mark(**self._marks.pop(0), commit=self._made_with.get("commit"))
            try:
                yield
            except BaseException as error:
                if isinstance(error, Exception):
                    if not isinstance(error, tf.errors.OpError | errors.FailedElsewhere):
                        heartbeat.note_error(errors.in_one_line(error))
                    self.standby.write()
                self._close_trackers(False)
                raise
            if self._status.get("finished"):
                self._close_trackers(True)

    def record(self, record: dict[str, Any]) -> None:
        if self._log:
            self._log.record(record)
        for tracker in self._trackers:
            tracker.record(record)
        self._skipped += record.get("skipped_updates", 0)

    def skipped_updates(self) -> int:
        """Counts the recorded updates that were not finite. The chief counts earlier starts too."""
        if not (self._log and self.workdir):
            return self._skipped
        self._log.flush()
        return sum(record.get("skipped_updates", 0) for record in self.workdir.records("train"))

    def mark(self, kind: str, step: int, **fields: object) -> None:
        """Notes something that happened to the run, for `dist-train report`."""
        if self._writable:
            self._writable.add_line(
                "events.jsonl", {"kind": kind, "step": step, "time": time.time(), **fields}
            )

    def record_notices(self, notices: Notices, step: int) -> None:
        while notices.unrecorded:
            self.mark("notice", step, text=notices.unrecorded.pop(0))

    def mark_when_running(self, kind: str, step: int, **fields: object) -> None:
        self._marks.append({"kind": kind, "step": step, **fields})

    def set_status(self, **fields: Any) -> None:
        self._status = self._status | fields
        if self.workdir:
            self.workdir.status = self._status
            if "step" in fields:
                heartbeat.note_step(self.workdir.path, fields["step"])

    def lap(self, cause: Cause, of_input: float = 0.0) -> None:
        """Books the time since the last lap, of which `of_input` seconds were a wait for input."""
        self.set_status(seconds=self._ledger.lap(cause, of_input))

    def note_out_of_memory(self, tuned: dict[str, Any]) -> None:
        """Tells the restarted group to use smaller micro-batches. Any worker may call it."""
        if self.workdir:
            files.write_json(self.workdir / _MEMORY_NOTE, tuned)

    def memory_note(self) -> dict[str, Any] | None:
        """Returns the note with the smallest micro-batches, on whichever worker's disk it is."""
        if not self.workdir:
            return None
        own = files.read_json(self.workdir / _MEMORY_NOTE)
        notes = map(json.loads, filter(None, self._group.gather_text(json.dumps(own) * bool(own))))
        return max(notes, key=lambda note: note["micro_batches"] or 0, default=None)

    def _check_is_new(self, workdir: Workdir) -> None:
        """Refuses to start anew where another worker has been in a run that the chief lacks."""
        own = bool(self._writable and workdir.description()), workdir.is_elsewhere()
        has_run, has_word = self._group.gather(own).T
        if has_word.any() and not has_run[0]:
            raise errors.UsageError(
                f"Worker {has_word.argmax()} has been part of a run in {workdir.path}, which is "
                "not on the first worker's disk. Copy it there, or to start afresh, remove that "
                "folder on every worker."
            )

    def _track(self, run: Description) -> None:
        if self._trackers or not (self._tracked and self._group.is_chief):
            return
        workdir, settings = self._writable, dataclasses.asdict(self._config)
        settings |= {f"params.{name}": v for name, v in parameters.encode(run.first_params).items()}
        settings |= {f"flags.{n}": ",".join(v) for n, v in program_flags.recorded().items()}
        settings |= {"task": run.name, "commit": self._made_with.get("commit")}
        name = "/".join(workdir.path.split("/")[-2:]) if workdir else run.name.rpartition("/")[2]
        earlier = workdir.records() if workdir else []
        self._trackers = [
            trackers.Tracker(k, workdir, name, settings, earlier) for k in self._tracked
        ]

    def _close_trackers(self, is_complete: bool) -> None:
        while self._trackers:
            self._trackers.pop().close(is_complete)
