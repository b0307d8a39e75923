"""`launch --on=slurm`, against a real Slurm in a network namespace of its own."""

import contextlib
import os
import pathlib
import signal
import socket
import subprocess
import tempfile
import time

import psutil
import pytest
from helpers import assert_identical
from processes import final_tensors, need_programs, run, wait_for, wait_for_pid

pytestmark = pytest.mark.slow

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
CredType=cred/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def slurm(monkeypatch):
    """The prefix that runs a command inside the cluster's namespace."""
    need_programs("slurmctld", "slurmd", "munged", "unshare", "nsenter", "ip", root=True)
    with tempfile.TemporaryDirectory() as name:  # A socket's path has to be short.
        folder = pathlib.Path(name)
        folder.chmod(0o755)
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        (folder / "slurm.conf").write_text(
            CONFIG.format(host=socket.gethostname().split(".")[0], folder=folder)
        )
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        script = """
            PATH=$PATH:/usr/sbin
            ip link set lo up && ip addr add 127.0.0.2/8 dev lo
            munged -F -f -S $PWD/munge.socket --key-file key --pid-file munge.pid --seed-file seed &
            until [ -S munge.socket ]; do sleep 0.1; done
            slurmctld -D & slurmd -D & touch started; wait
        """
        with open(folder / "log", "w") as log:
            cluster = subprocess.Popen(
                ["unshare", "--net", "sh", "-c", script],
                cwd=folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        inside = ["nsenter", f"--net=/proc/{cluster.pid}/ns/net"]
        try:
            wait_for((folder / "started").exists, 30)
            wait_for(lambda: "idle" in ask(inside, "sinfo"), 60)
            yield inside
        finally:
            namespace = os.readlink(f"/proc/{cluster.pid}/ns/net")
            assert namespace != os.readlink("/proc/self/ns/net")
            for pid in psutil.pids():
                with contextlib.suppress(OSError):
                    if os.readlink(f"/proc/{pid}/ns/net") == namespace:
                        os.kill(pid, signal.SIGKILL)
            cluster.wait()


def ask(inside, *command):
    return subprocess.run([*inside, *command], capture_output=True, text=True, check=False).stdout


def test_a_requeued_run_ends_like_a_local_one(tmp_path, project, slurm, awkward, two_worker_result):
    workdir, marker = tmp_path / "a 100%j run", tmp_path / "marker"
    where = f"--workdir={workdir}"
    launch = (
        "launch",
        "--on=slurm",
        "--workers=2",
        "--workers_per_host=2",
        "--time=30",
        "--max_restarts=0",
    )
    variables = {"ACT": f"1 6 wait {marker}", "NOTE_FILE": tmp_path / "note"}
    output = run(
        *launch,
        "--",
        "train",
        "--task=tasks.py:small",
        where,
        f"--set=note={awkward}",
        env=variables,
        prefix=slurm,
    )
    job = output.split()[-1].rstrip(".")
    (project / "tasks.py").write_text("This edit comes after the launch, so it must not matter.")
    wait_for_pid(marker)
    assert f"job {job} is RUNNING" in run("status", where, prefix=slurm)

    ask(slurm, "scancel", "--batch", "--signal=USR1", job)  # What Slurm sends before the limit.
    wait_for(lambda: "PENDING" in ask(slurm, "squeue", "--format=%T"))
    # Slurm holds a requeued job for two minutes. It can start sooner, but its credential is
    # revoked up to the end of the second in which it was requeued.
    time.sleep(2)
    ask(slurm, "scontrol", "update", f"JobId={job}", "StartTime=now")
    wait_for(lambda: "JobState=COMPLETED" in ask(slurm, "scontrol", "show", "job", job))
    assert "Restarts=1" in ask(slurm, "scontrol", "show", "job", job)
    logs = run("logs", where, prefix=slurm)
    assert "Queueing the job again" in logs and "Resuming from step 6" in logs
    assert_identical(final_tensors(workdir), two_worker_result)
    assert [(tmp_path / f"note{n}").read_text() for n in range(2)] == [awkward] * 2


def test_a_waiting_job_can_be_stopped_and_a_bad_one_is_refused(tmp_path, project, slurm):
    train = "--", "train", "--task=digits", f"--workdir={tmp_path}/run"
    assert "Slurm refused" in run(
        "launch", "--on=slurm", "--partition=none_such", *train, code=2, prefix=slurm
    )
    run("launch", "--on=slurm", "--option=--hold", *train, prefix=slurm)
    assert "is PENDING" in run("status", train[-1], prefix=slurm)
    run("stop", train[-1], prefix=slurm)
    assert not ask(slurm, "squeue", "--noheader")
