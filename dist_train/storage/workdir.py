"""A workdir's own files: what the run is, who is running it, and how it stands."""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import filelock

from dist_train.errors import DivergedError, Interrupted, StorageError, UsageError
from dist_train.storage import files

FORMAT = 1
METRICS = "metrics.jsonl"
_BEAT_SECONDS = 2.0
# A run that has not written its status for this long is taken for dead, where no lock tells.
_SILENT_SECONDS = 5 * _BEAT_SECONDS


def check_format(stored: dict[str, Any], path: str) -> None:
    if stored["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {stored['format']}, and this dist_train reads up to {FORMAT}. "
            "Upgrade dist_train."
        )


def is_locked(path: str) -> bool:
    """Whether a live process holds the lock file at `path`."""
    if not os.path.exists(path):
        return False
    try:
        with filelock.FileLock(path, timeout=0):
            return False
    except filelock.Timeout:
        return True


@contextlib.contextmanager
def storage_errors(path: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"Could not write to {path}: {error}. Earlier checkpoints are whole. Free some "
            "space or fix the access, and run again to resume."
        ) from None


class Workdir:
    """The folder of one run. docs/checkpoints.md lists what it holds."""

    def __init__(self, path: str) -> None:
        self.path = files.absolute(path)
        self.status: dict[str, Any] = {}  # What the next beat reports.

    def __truediv__(self, name: str) -> str:
        return files.join(self.path, name)

    def description(self) -> dict[str, Any] | None:
        """The run's task, parameters and config, or `None` if nothing has run here."""
        try:
            stored = files.read_json(self / "run.json")
            if stored is not None:
                check_format(stored, self.path)
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, OSError) as error:
            raise UsageError(
                f"{self / 'run.json'} cannot be read ({error}). Delete it, and give the task "
                "and its flags again to resume from the checkpoints."
            ) from None
        return stored

    def required_description(self) -> dict[str, Any]:
        description = self.description()
        if description is None:
            raise UsageError(f"{self.path} holds no run. Check the path.")
        return description

    def describe(self, task: str, params: dict[str, Any], config: dict[str, Any]) -> None:
        with storage_errors(self.path):
            stored = {"format": FORMAT, "task": task, "params": params, "config": config}
            files.write_json(self / "run.json", stored)

    def lines(self, name: str) -> list[dict[str, Any]]:
        """The objects in a JSON Lines file, without any that a crash cut short."""
        found = []
        with contextlib.suppress(FileNotFoundError):
            for line in files.read(self / name).splitlines():
                with contextlib.suppress(ValueError):
                    found.append(json.loads(line))
        return found

    def records(self, split: str | None = None) -> list[dict[str, Any]]:
        return [record for record in self.lines(METRICS) if split in (None, record["split"])]

    def add_line(self, name: str, value: dict[str, Any]) -> None:
        with storage_errors(self.path):
            files.append(self / name, json.dumps(value, allow_nan=False).encode() + b"\n")

    def last_status(self) -> dict[str, Any]:
        try:
            return files.read_json(self / "status.json") or {}
        except ValueError:
            return {}

    def is_live(self) -> bool:
        if not files.is_remote(self.path):
            return is_locked(self / "lock")
        # Object stores have no locks and clocks differ, so watch for the next beat.
        first = self.last_status()
        deadline = time.monotonic() + _SILENT_SECONDS
        while first.get("state") == "running" and time.time() - first["updated"] < 600:
            time.sleep(_BEAT_SECONDS / 4)
            if (latest := self.last_status()) != first:
                return latest.get("state") == "running"
            if time.monotonic() > deadline:
                break
        return False

    def check_writable(self) -> None:
        """Refuses a local path that plainly cannot be written, without making it."""
        if files.is_remote(self.path):
            return
        nearest = self.path
        while not os.path.exists(nearest):
            nearest = os.path.dirname(nearest)
        if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK):
            raise UsageError(
                f"The workdir {self.path} cannot be written: {nearest} is not a writable folder. "
                "Choose another."
            )

    def request_stop(self) -> None:
        files.write(self / "stop", b"")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes out. The lock goes when its process does."""
        lock = None if files.is_remote(self.path) else filelock.FileLock(self / "lock", timeout=1)
        try:
            files.makedirs(self.path)
            if lock:
                lock.acquire()
            elif self.is_live():
                raise filelock.Timeout(self.path)
            files.write(self / "stop", b"", durable=False)  # Proves that we can write here.
            files.remove(self / "stop")
        except filelock.Timeout:
            holder = self.last_status()
            who = (
                f" (process {holder['pid']} on {holder['host']})"
                if holder.get("state") == "running"
                else ""
            )
            raise UsageError(
                f"Another process is running in {self.path}{who}. End it with `dist-train "
                "stop`, or choose another workdir."
            ) from None
        except OSError as error:
            if lock:
                lock.release()
            raise UsageError(
                f"The workdir {self.path} cannot be written: {error}. Choose another."
            ) from None
        try:
            yield
        finally:
            if lock:
                lock.release()

    @contextlib.contextmanager
    def running(self, on_stop: Callable[[], None]) -> Iterator[None]:
        """Keeps status.json fresh, and calls `on_stop` when `dist-train stop` asks."""
        over = threading.Event()

        def report(state: str) -> None:
            own = {"state": state, "pid": os.getpid(), "host": socket.gethostname()}
            with contextlib.suppress(OSError):  # The run's real writes report a full disk.
                status = {**self.status, **own, "updated": time.time()}
                files.write_json(self / "status.json", status, durable=False)

        def beat() -> None:
            while not over.wait(_BEAT_SECONDS):
                report("running")
                with contextlib.suppress(OSError):
                    if files.exists(self / "stop"):
                        on_stop()

        report("running")
        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        state = "failed"
        try:
            yield
            state = "finished" if self.status.get("finished") else "stopped"
        except Interrupted:
            state = "stopped"
            raise
        except DivergedError:
            state = "diverged"
            raise
        finally:
            over.set()
            thread.join()
            report(state)
