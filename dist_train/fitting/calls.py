"""A program's workdir, in which each call of `fit` has a run of its own."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator

from dist_train.config import Config
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError
from dist_train.fitting import matching
from dist_train.fitting.matching import Call, Ending, Placement
from dist_train.host import console, signals
from dist_train.storage import files, migrate
from dist_train.storage.workdir import Workdir, storage_errors
from dist_train.training import lock


class Calls:
    """Finds each call's folder, and holds the lock and the status of the folder around them.

    Attributes:
        count: The calls that have ended in this scope.

    Args:
        group: The workers. A lone process need not have chosen its devices yet.
    """

    def __init__(self, config: Config, group: WorkerGroup | None) -> None:
        self.count = 0
        self._workdir = Workdir(config.workdir) if config.workdir else None
        self._allows_changes, self._group = config.allow_changes, group
        self._is_held = False
        self._taken: set[int] = set()
        self._from_line: collections.Counter[str] = collections.Counter()
        self._said: set[str] = set()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Locks the workdir and reports it as running, so that `dist-train stop` is heard."""
        if not (workdir := self._workdir) or self._is_held:
            yield
            return
        with contextlib.ExitStack() as stack:

            def begin() -> None:
                workdir.check_available("program", lambda: False)
                if stored := files.read_json(workdir / "program.json"):
                    migrate.check(stored, workdir.path)
                stack.enter_context(workdir.locked())
                with storage_errors(workdir.path):
                    files.write_json(workdir / "program.json", {"format": migrate.FORMAT})
                stack.enter_context(workdir.running(signals.stop_requested.set))

            if self._group:
                lock.on_chief(begin, self._group)
            else:
                begin()
            self._is_held, workdir.status = True, {}
            try:
                yield
                workdir.status = {"finished": True}
            finally:
                self._is_held = False

    @contextlib.contextmanager
    def placed(self, call: Call, group: WorkerGroup) -> Iterator[Placement]:
        """Runs one call in the folder of an identical stored call, or else in a new folder."""
        assert self._workdir
        self._from_line[call.line] += 1
        call = dataclasses.replace(call, occurrence=self._from_line[call.line])
        chosen: dict[str, object] = {}
        if group.is_chief:
            found = matching.place(
                call, self._workdir, self.count, self._taken, self._allows_changes
            )
            chosen = dataclasses.asdict(found)
        placement = Placement(**group.from_chief(chosen))
        if placement.refusal:
            raise UsageError(placement.refusal)
        if placement.note and group.is_chief and placement.note not in self._said:
            self._said.add(placement.note)
            console.say(placement.note)
        self._taken.add(placement.number)
        folder = self._workdir.call(placement.number)

        def record(ending: Ending) -> None:
            if group.is_chief:
                dataclasses.replace(call, index=placement.index, ending=ending).store(folder)

        if not placement.is_finished:
            record(Ending.INTERRUPTED)
        try:
            yield placement
        except Exception:
            if not placement.is_finished:
                with contextlib.suppress(OSError):  # The call's own error says more.
                    record(Ending.FAILED)
            raise
        record(Ending.STOPPED_EARLY if placement.was_stopped else Ending.FINISHED)
