"""Records reach each tracker once, across a crash, and a tracker that is down costs nothing."""

import collections
import importlib.util
import json
import shutil
import subprocess
import sys
import threading

import pytest
import requests
import tensorflow as tf
from helpers import config, scalar_task, trained
from processes import free_ports, wait_for

import dist_train as dt
from dist_train.training import trackers


def crashed_and_resumed(workdir, **settings):
    """The first run gets to step 5, and its last checkpoint is of step 3."""
    task = scalar_task([1] * 8)
    common = {"batch_size": 1, "log_every": 1, "checkpoint_every": 3, "workdir": workdir}
    trained(task, config(1, steps=5, **common, **settings))
    shutil.rmtree(workdir / "checkpoints/step-000000005")
    return trained(task, config(1, steps=7, **common, **settings))


def test_tensorboard_sees_each_step_once(tmp_path):
    crashed_and_resumed(tmp_path)
    paths = sorted((tmp_path / "tensorboard/train").iterdir())
    events = (event for path in paths for event in tf.compat.v1.train.summary_iterator(str(path)))
    steps = [event.step for event in events for value in event.summary.value if value.tag == "loss"]
    assert sorted(steps) == [1, 2, 3, 4, 5, 6, 7]


def test_a_tracker_that_never_answers_is_waited_for_by_one_run_of_many(monkeypatch):
    asked, released = [], threading.Event()
    monkeypatch.setitem(trackers._CLIENTS, "mlflow", lambda *_: asked.append(1) or released.wait())
    monkeypatch.setattr(trackers, "_LAST_WAIT_SECONDS", 0.5)
    monkeypatch.setattr(trackers, "_unanswered", {})
    for _ in range(30):
        trackers.Tracker("mlflow", None, "run", {}, ()).close(is_complete=True)
    assert asked == [1]
    released.set()
    trackers._unanswered["mlflow"].join()


def test_a_tracker_that_is_not_installed_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(dt.UsageError, match="pip install wandb"):
        dt.Runner(scalar_task([1]), config(1, batch_size=1, trackers=["wandb"]))
    with pytest.raises(dt.UsageError, match="mlflow, wandb"):
        dt.Config(trackers="neptune")


@pytest.mark.extras
def test_mlflow_with_neither_a_server_nor_a_database_is_refused(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: find(n, *a) if n != "alembic" else None
    )
    with pytest.raises(dt.UsageError, match="Set MLFLOW_TRACKING_URI"):
        dt.Runner(scalar_task([1]), config(1, batch_size=1, trackers="mlflow"))


@pytest.mark.extras
def test_mlflow_catches_up_after_an_outage_and_repeats_no_step(tmp_path, monkeypatch, capsys):
    address = f"http://me:marked-password@127.0.0.1:{free_ports(1)[0]}"
    variables = {
        "TRACKING_URI": address,
        "DISABLE_TELEMETRY": "true",
        "HTTP_REQUEST_MAX_RETRIES": "0",
    }
    for name, value in (variables | {"SERVER_ENABLE_JOB_EXECUTION": "false"}).items():
        monkeypatch.setenv(f"MLFLOW_{name}", value)
    import mlflow

    settings = {"batch_size": 1, "log_every": 1, "workdir": tmp_path / "run", "trackers": "mlflow"}
    assert trained(scalar_task([1] * 8), config(1, steps=2, **settings)).step == 2
    said = capsys.readouterr().err
    assert "mlflow has not taken the last" in said and "marked-password" not in said

    def answers():
        try:
            return requests.get(f"{address}/health", timeout=5).ok
        except requests.ConnectionError:
            return False

    store = f"--backend-store-uri=sqlite:///{tmp_path}/mlflow.db"
    command = sys.executable, "-m", "mlflow", "server", store, f"--port={address.split(':')[-1]}"
    with subprocess.Popen(
        [*command, "--workers=1"], cwd=tmp_path, start_new_session=True
    ) as server:
        try:
            wait_for(answers)
            client = mlflow.MlflowClient()
            monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", number := client.create_experiment("ours"))
            crashed_and_resumed(tmp_path / "run", trackers="mlflow")
            (run,) = client.search_runs([number])
            history = client.get_metric_history(run.info.run_id, "train/loss")
        finally:
            subprocess.run(["kill", "-KILL", "--", f"-{server.pid}"], check=True)
    assert sorted((point.step, point.value) for point in history) == [
        (n, 1 - n) for n in range(1, 8)
    ]
    assert run.info.status == "FINISHED" and run.data.params["batch_size"] == "1"


@pytest.mark.extras
def test_wandb_offline_continues_one_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    crashed_and_resumed(tmp_path / "run", trackers="wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    files, rows = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb")), []
    for path in files:
        content, at = path.read_bytes(), 7  # LevelDB's log format, after a header.
        assert len(content) < 2**15
        while at < len(content):
            end = at + 7 + int.from_bytes(content[at + 4 : at + 6], "little")
            items = Record.FromString(content[at + 7 : end]).history.item
            rows.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
            at = end
    assert len(files) == 2 and len({path.name for path in files}) == 1
    losses = collections.Counter(
        (row["step"], row["train/loss"]) for row in rows if "train/loss" in row
    )
    assert losses == dict.fromkeys(((n, 1 - n) for n in range(1, 8)), 1)
