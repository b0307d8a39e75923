"""A program's workdir, in which each call of `fit` has a run of its own."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from dist_train.config import Config
from dist_train.data.rereading import Rereading
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError
from dist_train.fitting import matching
from dist_train.fitting.matching import Call, Ending, Placement
from dist_train.fitting.seeding import Seeding
from dist_train.host import console, signals
from dist_train.storage import files, migrate
from dist_train.storage.workdir import Workdir, storage_errors
from dist_train.training import lock

# Reads the named data again, as the call with this folder and index has read it.
Reread = Callable[[Workdir, int, list[str]], dict[str, Rereading]]


class Calls:
    """Finds each call's folder, and holds the lock and the status of the folder around them.

    Attributes:
        count: The calls that have ended in this scope.
        loops: The `Loop`s that have been made in it.

    Args:
        group: The workers. A lone process need not have chosen its devices yet.
    """

    def __init__(self, config: Config, group: WorkerGroup | None) -> None:
        self.count = self.loops = 0
        self._workdir = Workdir(config.workdir) if config.workdir else None
        self._allows_changes, self._group = config.allow_changes, group
        self._is_held = False
        self._taken: set[int] = set()
        self._from_line: collections.Counter[str] = collections.Counter()
        self._said: set[str] = set()
        self._is_quiet = config.quiet

    @property
    def seeding(self) -> Seeding:
        """Returns how the program is seeded, which must stay as it was at the first start."""
        if not self._workdir or not (stored := files.read_json(self._workdir / "program.json")):
            return Seeding()
        stored = migrate.program(stored, self._workdir.path)
        return Seeding(*(stored[name] for name in Seeding._fields))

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
                    migrate.program(stored, workdir.path)
                stack.enter_context(workdir.locked())
                with storage_errors(workdir.path):
                    record = {"format": migrate.FORMAT, **self.seeding._asdict()}
                    files.write_json(workdir / "program.json", record)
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
    def placed(self, call: Call, group: WorkerGroup, reread: Reread) -> Iterator[Placement]:
        """Runs one call in the folder of an identical stored call, or else in a new folder."""
        assert self._workdir
        self._from_line[call.line] += 1
        call = dataclasses.replace(call, occurrence=self._from_line[call.line])
        placement = self._place(call, group, reread)
        if placement.refusal:
            raise UsageError(placement.refusal)
        is_routine = placement.is_finished and self._is_quiet
        if (
            placement.note
            and group.is_chief
            and placement.note not in self._said
            and not is_routine
        ):
            self._said.add(placement.note)
            console.say(placement.note)
        if placement.replaces:
            self._retire(placement.replaces, group)
        self._taken.add(placement.number)
        folder = self._workdir.call(placement.number)
        if placement.first_rates is not None and group.is_chief:  # It began with other weights.
            call = Call.load(folder) or call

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
        if not placement.is_finished:
            record(Ending.STOPPED_EARLY if placement.was_stopped else Ending.FINISHED)

    def _place(self, call: Call, group: WorkerGroup, reread: Reread) -> Placement:
        """Has the chief choose a folder, while every worker reads any data that it asks about."""
        assert self._workdir
        verdicts: dict[int, matching.Verdicts] = {}
        while True:
            chosen: dict[str, object] = {}
            if group.is_chief:
                found = matching.place(
                    call, self._workdir, self.count, self._taken, self._allows_changes, verdicts
                )
                chosen = dataclasses.asdict(found)
            placement = Placement(**group.from_chief(chosen))
            if not placement.to_read:
                return placement
            folder = self._workdir.call(placement.number)
            read = reread(folder, placement.index, placement.to_read)
            verdicts[placement.number] = {name: each.is_same for name, each in read.items()}
            differing = [name for name, each in read.items() if each.is_same is False]
            if differing and any(each.is_used_up for each in read.values()):
                self._retire(placement.number, group)
                raise UsageError(
                    f"This call of fit is not the one in {folder.path}, since {differing[0]} gives "
                    "other batches. Finding that out has used up batches that cannot be put back. "
                    "Run the script again, and the call trains anew."
                )

    def _retire(self, number: int, group: WorkerGroup) -> None:
        assert self._workdir
        folder = self._workdir.call(number)
        if group.is_chief and (stored := Call.load(folder)):
            dataclasses.replace(stored, ending=Ending.REPLACED).store(folder)
