"""Sends a run's records to MLflow and Weights & Biases, on threads that training never waits for.

A resumed run makes some records again. So each tracker's last step of each score is kept in the
workdir, and only what comes after it is sent. That also lets a later start send what a tracker
missed while it was down.
"""

import collections
import contextlib
import importlib.util
import math
import os
import re
import threading
import uuid
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dist_train.config import Config
from dist_train.errors import UsageError
from dist_train.host import console, secrets
from dist_train.storage import files, records
from dist_train.storage.workdir import Workdir

_PAUSE_SECONDS = 1.0  # Between two sends. After a failure it doubles, up to a minute.
_LAST_WAIT_SECONDS = 20.0
_FIRST_ANSWER_SECONDS = 10.0
_MOST_AT_ONCE = 1000
_unanswered: dict[str, threading.Thread] = {}  # By kind: a sender that was given up on.


class Point(NamedTuple):
    name: str
    value: float
    step: int
    time: float


class _Mlflow:
    """The server and the experiment come from MLflow's own environment variables."""

    def __init__(
        self, state: dict[str, Any], name: str, settings: Mapping[str, Any], _: str | None
    ) -> None:
        import mlflow
        import requests

        if (uri := mlflow.get_tracking_uri()).startswith("http"):
            # MLflow's client would try for minutes before it says that the server is down.
            with contextlib.suppress(requests.exceptions.SSLError):  # It has its own certificates.
                requests.head(uri, timeout=_FIRST_ANSWER_SECONDS)
        self._library, self._client = mlflow, mlflow.MlflowClient()
        if "id" not in state:
            run = self._client.create_run(self._experiment(), run_name=name).info.run_id
            given = [mlflow.entities.Param(key, str(v)[:6000]) for key, v in settings.items()]
            for first in range(0, len(given), 100):
                self._client.log_batch(run, params=given[first : first + 100])
            state["id"] = run
        self._id = state["id"]
        self._client.update_run(self._id, "RUNNING")
        # The server knows best: a kill may have come between a send and its note.
        for key in self._client.get_run(self._id).data.metrics:
            state["last"][key] = max(m.step for m in self._client.get_metric_history(self._id, key))

    def _experiment(self) -> str:
        if number := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return number
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME", "dist_train")
        found = self._client.get_experiment_by_name(title)
        return str(found.experiment_id if found else self._client.create_experiment(title))

    def send(self, points: list[Point]) -> None:
        metric = self._library.entities.Metric
        batch = [metric(p.name, p.value, int(p.time * 1000), p.step) for p in points]
        self._client.log_batch(self._id, batch, synchronous=True)

    def finish(self, is_complete: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if is_complete else "KILLED")


class _Wandb:
    """The project, the account and the mode come from Weights & Biases's own settings."""

    def __init__(
        self, state: dict[str, Any], name: str, settings: Mapping[str, Any], folder: str | None
    ) -> None:
        import wandb

        self._run = wandb.init(
            id=state.setdefault("id", uuid.uuid4().hex[:16]),
            name=name,
            config=dict(settings),
            dir=os.environ.get("WANDB_DIR", folder),
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True),
        )
        self._run.define_metric("*", step_metric="step")

    def send(self, points: list[Point]) -> None:
        rows: dict[int, dict[str, float]] = {}
        for point in points:
            rows.setdefault(point.step, {"step": point.step})[point.name] = point.value
        for row in rows.values():
            self._run.log(row)

    def finish(self, is_complete: bool) -> None:
        self._run.finish(0 if is_complete else 1)


_CLIENTS: dict[str, Any] = {"mlflow": _Mlflow, "wandb": _Wandb}


def named(config: Config) -> list[str]:
    """Returns the trackers that a config asks for. One that is not installed is refused."""
    names = list(dict.fromkeys(re.findall(r"\w+", config.trackers or "")))
    for name in (name for name in names if importlib.util.find_spec(name) is None):
        raise UsageError(f"trackers={name} needs its package. Run `pip install {name}`.")
    if "mlflow" in names and not importlib.util.find_spec("alembic"):
        import mlflow

        if mlflow.get_tracking_uri().startswith(("sqlite", "postgresql", "mysql", "mssql")):
            raise UsageError(
                "trackers=mlflow has nowhere to record. Set MLFLOW_TRACKING_URI to a server, or "
                "run `pip install mlflow` for a database on this machine."
            )
    return names


class Tracker:
    """One tracker's queue and thread.

    Args:
        earlier: The records that the run has made so far.
    """

    def __init__(
        self,
        kind: str,
        workdir: Workdir | None,
        name: str,
        settings: Mapping[str, Any],
        earlier: Iterable[Mapping[str, Any]],
    ) -> None:
        self._sender = sender = _Sender(kind, workdir, name, settings)
        for record in earlier:
            self.record(record)
        stuck = _unanswered.get(kind)
        if not (stuck and stuck.is_alive()):
            sender.start()
        self._end = weakref.finalize(self, sender.end)  # At the latest, when the program exits.

    def record(self, record: Mapping[str, Any]) -> None:
        for name, value in records.scores(record).items():
            if isinstance(value, int | float) and math.isfinite(value):
                name = re.sub(r"[^\w./ -]", "_", f"{record['split']}/{name}")  # MLflow's rule.
                self._sender.waiting.append(Point(name, value, record["step"], record["time"]))

    def close(self, is_complete: bool) -> None:
        """Gives a tracker that answers a few seconds to take the rest."""
        self._sender.is_complete = is_complete
        self._end()


class _Sender(threading.Thread):
    def __init__(
        self, kind: str, workdir: Workdir | None, name: str, settings: Mapping[str, Any]
    ) -> None:
        super().__init__(name=kind, daemon=True)
        self.waiting: collections.deque[Point] = collections.deque()
        self.is_complete = False
        self._kind, self._path = kind, workdir / f"{kind}.json" if workdir else None
        local = workdir.path if workdir and not files.is_remote(workdir.path) else None
        self._about = name, settings, local
        self._state: dict[str, Any] = (self._path and files.read_json(self._path)) or {"last": {}}
        self._noted = repr(self._state)
        self._closing, self._has_failed = threading.Event(), False

    def run(self) -> None:
        client, pause = None, _PAUSE_SECONDS
        while True:
            is_last = self._closing.is_set()
            try:
                client = client or _CLIENTS[self._kind](self._state, *self._about)
                self._send(client)
                if is_last:
                    client.finish(self.is_complete)
                pause = _PAUSE_SECONDS
            except Exception as error:  # Whatever it is, it is not worth a run.
                if not self._has_failed:
                    why = secrets.redacted(str(error))[:350]
                    console.warn(f"{self._kind} takes no records, and training goes on: {why}")
                client = None if self._kind == "mlflow" else client  # It asks what has arrived.
                self._has_failed, pause = True, min(2 * pause, 60.0)
            if is_last:
                return
            self._closing.wait(pause)

    def end(self) -> None:
        self._closing.set()
        if self.is_alive():
            self.join(_PAUSE_SECONDS if self._has_failed else _LAST_WAIT_SECONDS)
        if self.is_alive():
            _unanswered[self._kind] = self
        if self.waiting:
            later = " Start the run again to send them." if self._path else ""
            console.warn(f"{self._kind} has not taken the last {len(self.waiting)} scores.{later}")

    def _send(self, client: _Mlflow | _Wandb) -> None:
        last = self._state["last"]
        self._note()
        while count := min(len(self.waiting), _MOST_AT_ONCE):
            points = [self.waiting[n] for n in range(count)]
            if new := [point for point in points if point.step > last.get(point.name, -1)]:
                client.send(new)
                last |= {point.name: point.step for point in new}
                self._note()
            for _ in points:
                self.waiting.popleft()

    def _note(self) -> None:
        if self._path and (now := repr(self._state)) != self._noted:
            with contextlib.suppress(OSError):
                files.write_json(self._path, self._state, durable=False)
                self._noted = now
