"""`launch --on=ssh`, against a real sshd on loopback."""

import getpass
import os
import subprocess
import sys

import psutil
import pytest
from helpers import assert_identical
from processes import (
    final_tensors,
    finish,
    free_ports,
    is_alive,
    need_programs,
    start,
    wait_for,
    wait_for_pid,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def ssh_config(tmp_path):
    """A config whose hosts `one` and `two` are the server. `stranger` has no known key."""
    need_programs("sshd", "ssh", "ssh-keygen")
    folder, (port,) = tmp_path / "sshd", free_ports(1)
    (folder / "home").mkdir(parents=True)
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    for name in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True
        )
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile "
        f"{folder}/user.pub\n"
        "StrictModes no\nUsePAM no\nPidFile none\nPasswordAuthentication no\n"
        f"ForceCommand cd {folder}/home && HOME=$PWD CUDA_VISIBLE_DEVICES= exec sh -c "
        '"$SSH_ORIGINAL_COMMAND"\n'
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        "Host stranger\n UserKnownHostsFile /dev/null\n"
        f"Host *\n HostName 127.0.0.1\n Port {port}\n User {getpass.getuser()}\n "
        f"IdentityFile {folder}/user\n"
        f" UserKnownHostsFile {folder}/known\n StrictHostKeyChecking no\n"
    )
    with subprocess.Popen(
        ["/usr/sbin/sshd", "-D", "-e", "-f", folder / "sshd_config"], stderr=subprocess.PIPE
    ) as server:
        assert b"listening" in server.stderr.readline()
        yield folder / "config"
        server.terminate()


def launch(ssh_config, hosts, *train):
    flags = (
        f"--hosts={hosts}",
        f"--ssh_config={ssh_config}",
        f"--python={sys.executable}",
        "--noinstall",
    )
    return "launch", "--on=ssh", *flags, *train


def test_a_run_that_loses_a_connection_ends_like_a_local_one(
    tmp_path, project, ssh_config, awkward, two_worker_result
):
    workdir, marker = tmp_path / "a run", tmp_path / "marker"
    train = (
        "train",
        "--task=tasks.py:small",
        f"--workdir={workdir}",
        "--checkpoint_every=3",
        f"--set=note={awkward}",
    )
    variables = {"ACT": f"1 6 wait {marker}", "NOTE_FILE": tmp_path / "note"}
    supervisor = start(
        *launch(ssh_config, "one,two", "--env=ACT", "--env=NOTE_FILE", "--", *train), env=variables
    )
    worker = wait_for_pid(marker)
    assert "sshd/home/.cache" in psutil.Process(worker).cwd()
    next(c for c in psutil.Process(supervisor.pid).children() if "two" in c.cmdline()).kill()
    wait_for(lambda: not is_alive(worker), 30)
    assert "Restart 1 of" in finish(supervisor)
    assert_identical(final_tensors(workdir), two_worker_result)
    assert [(tmp_path / f"note{n}").read_text() for n in range(2)] == [awkward] * 2
    assert not list(ssh_config.parent.rglob(".env"))


def test_an_unknown_host_key_is_refused(tmp_path, project, ssh_config, cli):
    train = "--", "train", "--task=digits", f"--workdir={tmp_path}/run"
    assert "Host key verification failed" in cli(*launch(ssh_config, "stranger", *train), code=2)
