"""Asks `dist-train check` whether a task can run on a pod slice, before one is paid for."""

import os
import re
import subprocess
import sys

from dist_train.cluster import process
from dist_train.cluster.launch import Launch
from dist_train.errors import UsageError
from dist_train.host import console

_ONE_HOST = 8  # The largest size, in a type's own units, that has a single host.


def is_pod(accelerator_type: str | None) -> bool:
    size = re.search(r"-(\d+)$", accelerator_type or "")
    return bool(size and int(size[1]) > _ONE_HOST)


def require_fit(launch: Launch) -> None:
    """Refuses on a finding. This machine may lack the task's packages or data, which only warns."""
    target = launch.settings.accelerator_type
    console.say(f"Checking the task for {target}. --nopreflight skips this.")
    done = subprocess.run(
        [
            *(sys.executable, "-m", "dist_train", "check"),
            *launch.command(f"--target={target}", "--nocompile")[1:],
        ],
        cwd=os.path.join(launch.folder, launch.settings.code),
        env=process.child_environment(),
        capture_output=True,
        text=True,
        check=False,
    )
    if faults := re.findall(r"^FAULT \S+ +(.*)", done.stdout, re.MULTILINE):
        raise UsageError(f"The task cannot run on {target}, so no TPU was made: {' '.join(faults)}")
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        console.warn(f"the task could not be checked on this machine: {last}")
