"""`launch --on=kubernetes` with the real kubectl, API server and Job controller."""

import json
import subprocess

import pytest
from processes import CLUSTER_PROGRAMS, need, wait_for
from stand_ins import gcs, kubernetes

pytestmark = pytest.mark.slow


@pytest.fixture
def kubectl(tmp_path, monkeypatch):
    need((CLUSTER_PROGRAMS / "kube-apiserver").exists(), "`make clusters`")
    need(gcs.is_isolated(), "a network of its own: run it under unshare --net")
    (folder := tmp_path / "cluster").mkdir()
    with kubernetes.serving(folder) as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield lambda *arguments: subprocess.check_output(["kubectl", *arguments], text=True)


def test_launches_touch_only_their_own_objects_and_leave_none(project, cli, kubectl):
    def launch(name, run, *flags, code=0):
        common = "--on=kubernetes", "--image=a", "--volume=v", f"--name={name}", *flags
        return cli("launch", *common, "--", "train", "--task=digits", where(run), code=code)

    def where(run):
        return f"--workdir=/mnt/shared/{run}"

    def objects(*flags):
        found = json.loads(
            kubectl("get", "job,service,configmap,networkpolicy", "--output=json", *flags)
        )
        names = ((item["kind"], item["metadata"]) for item in found["items"])
        return {(kind, m["name"]): m["uid"] for kind, m in names if m["name"] != "kubernetes"}

    kubectl("create", "configmap", "theirs", "--from-literal=a=b")
    kubectl("create", "service", "clusterip", "served", "--tcp=80")
    theirs = objects()
    launch("mine", "first", "--workers=2")
    before = objects()
    assert len(before) == len(theirs) + 4
    for name, kind in (("theirs", "ConfigMap"), ("served", "Service"), ("mine", "Job")):
        assert f"the {kind} {name}" in launch(name, "second", code=2)
    assert "nothing is left" in launch("half", "third", "--memory=1.5.5G", code=2)
    assert objects() == before
    wait_for(lambda: "no pod has started" in cli("status", where("first")), 60)

    # The launch remembers where it went.
    kubectl("config", "use-context", "b")
    assert "Stopped" in cli("stop", where("first"))
    kubectl("config", "use-context", "a")
    assert objects() == theirs

    kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
    assert "PodSecurity" in launch("loose", "fourth")
    wait_for(lambda: "violates PodSecurity" in cli("status", where("fourth")), 60)
    launch("tight", "fifth", "--run_as_user=1000", "--memory=1Gi", "--limits")
    wait_for(lambda: "1 active" in cli("status", where("fifth")), 60)
