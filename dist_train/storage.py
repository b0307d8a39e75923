"""A runner's use of its workdir. Every worker makes the same calls, and the first one writes."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from dist_train import checkpoint, files, resume, signals, tuning
from dist_train.config import Config
from dist_train.errors import Error, UsageError
from dist_train.group import Group
from dist_train.reporting import Log
from dist_train.run import Run
from dist_train.workdir import Workdir

_MEMORY_NOTE = "out_of_memory.json"


class Storage:
    """Holds the lock, and writes records, marks and checkpoints. Without a workdir it is idle."""

    def __init__(self, config: Config, group: Group) -> None:
        self.workdir = Workdir(config.workdir) if config.workdir else None
        self._own = self.workdir if group.is_chief else None
        self._config = config
        self._group = group
        self._writer = checkpoint.Writer(self._own, config.keep_checkpoints) if self._own else None
        self._log: Log | None = None
        self._newest: str | None = None
        self._saved_at = time.monotonic()
        self._profiling = False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            refusal = None
            try:
                if self._own:
                    stack.enter_context(self._own.locked())
            except Error as error:
                refusal = error
            if self._group.gather([refusal is not None]).any():
                raise refusal or UsageError(
                    "The first worker cannot use the workdir; its log says why."
                )
            yield

    def load(self) -> checkpoint.Checkpoint | None:
        stored = resume.agreed_checkpoint(self.workdir, self._group) if self.workdir else None
        self._newest = stored.name if stored else None
        return stored

    def describe(self, task: str, params: dict[str, Any]) -> None:
        if self._own:
            self._own.describe(task, params, dataclasses.asdict(self._config))

    @contextlib.contextmanager
    def running(self, records: int) -> Iterator[None]:
        """The time in which a runner changes its run. Saves have ended when it does."""
        with self.locked(), contextlib.ExitStack() as stack:
            if self._own and self._writer:
                if checkpoint.names(self._own)[-1:] not in ([], [self._newest]):
                    raise UsageError(
                        f"Another runner has trained in {self._own.path} since this one was "
                        "made. Make a new runner to go on from there."
                    )
                stack.enter_context(self._own.running(signals.stop_requested.set))
                self._log = stack.enter_context(contextlib.closing(Log(self._own, records)))
                stack.callback(self._writer.wait)
            stack.callback(self.profile, False)
            self._saved_at = time.monotonic()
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

    def profile(self, on: bool) -> None:
        if self._own and on != self._profiling:
            self._profiling = on
            if on:
                tf.profiler.experimental.start(self._own / "tensorboard")
            else:
                tf.profiler.experimental.stop()

    @property
    def is_empty(self) -> bool:
        return self._newest is None

    def save_is_overdue(self) -> bool:
        if self._writer:
            self._writer.poll()
        return time.monotonic() - self._saved_at >= self._config.checkpoint_seconds

    def save(self, run: Run, best: dict[str, Any] | None = None) -> None:
        """Takes a snapshot and writes it in the background. `best` is the score that earns it."""
        name = self._writer.next_name(run.progress.cursor.step) if self._writer else ""
        if best:
            run.progress.best = best | {"checkpoint": name}
        if self.workdir:
            tensors = run.engine.state.snapshot()
            if self._writer:
                self._writer.save(name, tensors, run.manifest())
        self._newest, self._saved_at = name, time.monotonic()

    def finish_saving(self) -> None:
        """Returns on every worker once the last save is whole, so that none leaves before."""
        if self._writer:
            self._writer.wait()
        self._group.gather([0])

    def note_out_of_memory(self, choices: tuning.Choices) -> None:
        """Tells the restarted group to use smaller micro-batches. Any worker may call it."""
        if self.workdir:
            files.write_json(self.workdir / _MEMORY_NOTE, dataclasses.asdict(choices))

    def choices(self, stored: checkpoint.Checkpoint | None) -> tuning.Choices | None:
        kept = [stored.manifest["choices"]] if stored else []
        if self.workdir and (note := files.read_json(self.workdir / _MEMORY_NOTE)):
            kept.append(note)
        fitting = [c for c in kept if c["layout"] == tuning.layout(self._config, self._group)]
        return (
            tuning.Choices(**max(fitting, key=lambda c: c["micro_batches"] or 0))
            if fitting
            else None
        )
