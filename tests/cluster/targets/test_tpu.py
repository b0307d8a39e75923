"""`launch --on=tpu`: a TPU's whole life, against a stand-in gcloud. Nothing touches gs://."""

import json
import sys
import uuid

import pytest
from processes import finish, start, wait_for

from dist_train.cluster.targets import tpu

TYPE = "--accelerator_type=v5litepod-8", "--runtime_version=a-runtime"


class Cloud:
    def __init__(self, folder, cli):
        self.folder, self._cli = folder, cli
        self.workdir = f"--workdir=gs://bucket/{uuid.uuid4().hex}"

    def prepare(self, nodes=(), **script):
        empty = {"queued-resources": [], "calls": [], "specs": []}
        (self.folder / "cloud.json").write_text(
            json.dumps(empty | {"tpu-vm": nodes, "script": script})
        )

    def arguments(self, *flags, train=()):
        common = (
            "--zone=a-zone",
            "--name=mine",
            f"--python={sys.executable}",
            "--noinstall",
            "--backoff=0",
            "--hang_timeout=1",
        )
        return (
            "launch",
            "--on=tpu",
            *common,
            *flags,
            "--",
            "train",
            "--task=tasks.py:small",
            self.workdir,
            *train,
        )

    def launch(self, *flags, code=0, train=()):
        return self._cli(*self.arguments(*flags, train=train), code=code)

    def __getitem__(self, key):
        return json.loads((self.folder / "cloud.json").read_text())[key]

    @property
    def changes(self):
        return [call for call in self["calls"] if call.endswith(("create", "delete"))]


@pytest.fixture
def cloud(project, stand_in, cli, monkeypatch):
    monkeypatch.setattr(tpu, "_POLL_SECONDS", 0.01)
    return Cloud(stand_in("gcloud"), cli)


def test_a_spot_tpu_is_made_again_after_a_preemption_and_deleted_at_the_end(cloud, awkward):
    cloud.prepare(create=["There is no more capacity in the zone"] * 2, runs=["preempt", 0])
    output = cloud.launch(
        *TYPE, "--spot", "--max_restarts=0", "--option=--network=n", train=[f"--set=note={awkward}"]
    )
    assert "waiting for capacity" in output and "preempted" in output
    assert cloud.changes == ["tpu-vm create"] * 3 + [
        "tpu-vm delete",
        "tpu-vm create",
        "tpu-vm delete",
    ]
    assert cloud["spot"] and not cloud["tpu-vm"]
    assert {f"--set=note={awkward}", "--tpu=local"} <= set(cloud["specs"][1]["arguments"])


def test_a_pod_slice_through_a_long_queue_and_a_preemption(cloud):
    cloud.prepare(queue=["WAITING_FOR_RESOURCES"] * 12 + ["PROVISIONING"], runs=["preempt", 0])
    output = cloud.launch(
        "--accelerator_type=v5litepod-32", TYPE[1], "--queued", "--max_restarts=0"
    )
    assert output.count("WAITING_FOR_RESOURCES") == 1
    assert cloud.changes == ["queued-resources create", "queued-resources delete"] * 2
    assert cloud["specs"][0]["arguments"][-1] == "--tpu=mine"


@pytest.mark.parametrize(
    ("script", "flags", "code", "message"),
    [
        (
            {"create": ["RESOURCE_EXHAUSTED: Quota limit 'TPUV5sPerProject' exceeded"]},
            [],
            2,
            "more TPU quota",
        ),
        ({"queue": ["FAILED"]}, ["--queued"], 2, "no luck"),
        (
            {"queue": ["WAITING_FOR_RESOURCES"] * 999},
            ["--queued", "--queue_timeout=1"],
            1,
            "No TPU came",
        ),
        ({"runs": [1, 1]}, ["--max_restarts=1"], 1, "Giving up"),
        ({"runs": [3]}, [], 3, "not restarted"),
    ],
)
def test_a_failure_is_named_and_leaves_nothing_behind(cloud, script, flags, code, message):
    cloud.prepare(**script)
    assert message in cloud.launch(*TYPE, *flags, code=code)
    assert not cloud["tpu-vm"] and not cloud["queued-resources"]


@pytest.mark.parametrize(("runs", "code"), [([0], 0), (["preempt"], 2)])
def test_what_we_did_not_create_is_never_deleted(cloud, cli, runs, code):
    cloud.prepare([{"name": "projects/p/nodes/mine", "state": "READY"}], runs=runs)
    cloud.launch(*TYPE, code=code)
    cli("stop", cloud.workdir)
    assert cloud.changes == [] and len(cloud["tpu-vm"]) == 1


def test_keep(cloud):
    cloud.prepare(runs=[0])
    cloud.launch(*TYPE, "--keep")
    assert cloud.changes == ["tpu-vm create"]


@pytest.mark.parametrize("killed", [False, True])
def test_stop_deletes_the_tpu_even_after_the_supervisor_was_killed(cloud, cli, killed):
    cloud.prepare(runs=["wait"])
    supervisor = start(*cloud.arguments(*TYPE))
    wait_for((cloud.folder / "training").exists)
    assert "TPU mine is READY; supervisor running" in cli("status", cloud.workdir)
    if killed:
        supervisor.kill()
        wait_for(lambda: cloud["specs"])
    cli("stop", cloud.workdir)
    finish(supervisor, -9 if killed else 75)
    assert cloud.changes == ["tpu-vm create", "tpu-vm delete"]


def test_a_workdir_that_would_not_outlive_the_tpu_is_refused(cloud):
    cloud.workdir = "--workdir=runs/a"
    assert "would be lost with the TPU" in cloud.launch(*TYPE, code=2)
