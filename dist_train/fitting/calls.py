"""A program's workdir, in which each call of `fit` has a run of its own."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from dist_train.config import Config
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError
from dist_train.host import signals
from dist_train.storage import files
from dist_train.storage.workdir import FORMAT, Workdir, check_format, storage_errors
from dist_train.task import params as parameters
from dist_train.training import lock


class Calls:
    """Numbers the calls, and holds the lock and the status of the folder around their runs.

    Args:
        group: The workers. A lone process need not have chosen its devices yet.
    """

    def __init__(self, config: Config, group: WorkerGroup | None) -> None:
        self.count = 0
        self._workdir = Workdir(config.workdir) if config.workdir else None
        self._allows_changes, self._group = config.allow_changes, group
        self._is_held = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """The time in which `dist-train status` says running, and `dist-train stop` is heard."""
        if not (workdir := self._workdir) or self._is_held:
            yield
            return
        with contextlib.ExitStack() as stack:

            def begin() -> None:
                workdir.check_available("program", lambda: False)
                if stored := files.read_json(workdir / "program.json"):
                    check_format(stored, workdir.path)
                stack.enter_context(workdir.locked())
                with storage_errors(workdir.path):
                    files.write_json(workdir / "program.json", {"format": FORMAT})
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

    def next_workdir(self, record: Mapping[str, Any]) -> str | None:
        """Where the next call goes. It is refused if the one that was there differs."""
        if not self._workdir:
            return None
        own, following = (self._workdir.call(self.count + n) for n in (1, 2))
        before = (own.description() or {}).get("params", {})
        changes = parameters.differences(before, parameters.encode(dict(record)))
        if changes and (following.description() or not self._allows_changes):
            fix = "Use another workdir, or set allow_changes to go on from its last checkpoint."
            if following.description():
                fix = f"Use another workdir, or move {following.path} and those after it away."
            raise UsageError(
                f"Call {self.count + 1} of fit is not the one that is recorded in {own.path}:\n  "
                + "\n  ".join(changes)
                + f"\n{fix}"
            )
        return own.path
