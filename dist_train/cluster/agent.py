"""Watches over one worker on its own machine.

The agent reads the worker's description as one line of JSON, and then `ping` or `stop` lines.
Arguments and secrets travel this way so that no shell and no process list sees them. When its
input closes or falls silent, the supervisor is gone, and the agent takes the worker with it.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any

from dist_train import errors
from dist_train.host import hardware, secrets, signals

_PR_SET_PDEATHSIG = 1


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _start(spec: Mapping[str, Any], heartbeat: str) -> "subprocess.Popen[bytes]":
    environment = {**os.environ, signals.HEARTBEAT_VARIABLE: heartbeat, "PYTHONUNBUFFERED": "1"}
    environment.pop("TF_CONFIG", None)
    environment.setdefault("PYTHONHASHSEED", "0")  # Every worker must order a set of strings alike.
    environment |= spec["environment"]
    if "gpus" in spec:
        rank, sharers, chosen = spec["gpus"]
        if cards := hardware.divide_gpus(sharers, chosen)[rank]:
            environment["CUDA_VISIBLE_DEVICES"] = cards
    os.environ.update(spec["environment"])  # So that its secrets are known here.
    return subprocess.Popen(
        [sys.executable, *spec["arguments"]],
        env=environment,
        cwd=spec.get("folder"),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=_die_with_parent,
    )


def _copy_to_log(output: Iterable[bytes]) -> None:
    """Copies the worker's output to the log, with secrets removed."""
    for line in output:
        text = secrets.redacted(line.decode(errors="surrogateescape"))
        with contextlib.suppress(OSError):  # A worker must not block on a log that has gone.
            os.write(1, text.encode(errors="surrogateescape"))


def _is_frozen(pid: int) -> bool:
    """Returns whether a process is stopped, or is stuck waiting for a device."""
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] in "TtD"
    except OSError:
        return True


def _watch(
    worker: "subprocess.Popen[bytes]", spec: Mapping[str, Any], heartbeat: int
) -> str | None:
    """Returns why the worker must be killed, or `None` once it has ended by itself."""
    limits = {
        "it has shown no sign of life": spec.get("hang_timeout"),
        "it has made no update": spec.get("stall_timeout"),
        "the supervisor has been silent": spec.get("lease"),
    }
    counts: list[Any] = [None] * 3
    changed = [time.monotonic()] * 3
    heard, told = 0, 0.0
    while worker.poll() is None:
        if select.select([0], [], [], 0.1)[0]:
            message = os.read(0, 4096)
            if not message:
                return "the supervisor has gone"
            heard += 1
            if b"stop" in message:
                signals.stop_requested.set()
        now = time.monotonic()
        if signals.stop_requested.is_set() and now - told > 1:  # A starting worker can miss one.
            worker.send_signal(signal.SIGTERM)
            told = now
        beat = os.pread(heartbeat, 64, 0)
        for index, (count, (reason, limit)) in enumerate(
            zip((beat[:20], beat[20:], heard), limits.items(), strict=True)
        ):
            # A hook that holds the GIL starves the heartbeat, and is left to the second limit.
            if count != counts[index] or (index == 0 and not _is_frozen(worker.pid)):
                counts[index], changed[index] = count, now
            elif limit and now - changed[index] > limit:
                return f"{reason} for {limit:g} s"
    return None


def main() -> int:
    signals.defer()
    signal.signal(signal.SIGINT, lambda *_: signals.stop_requested.set())
    with open(0, "rb", buffering=0, closefd=False) as lines:
        first = lines.readline()
    if not first.startswith(b"{"):  # gcloud runs the command again after a lost connection.
        return errors.CRASHED
    spec = json.loads(first)
    with tempfile.NamedTemporaryFile(prefix="dist-train-heartbeat-") as heartbeat:
        try:
            worker = _start(spec, heartbeat.name)
        except errors.UsageError as error:
            print(f"error: {error}", file=sys.stderr)
            return error.exit_code
        copier = threading.Thread(target=_copy_to_log, args=(worker.stdout,), daemon=True)
        copier.start()
        try:
            reason = _watch(worker, spec, heartbeat.fileno())
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)  # Whatever it has started goes too.
            code = worker.wait()
            copier.join(2)  # A process that has left the worker's group may hold the pipe open.
    if code == -signal.SIGTERM:  # It was told to stop before it had anything to save.
        return errors.STOPPED
    if code < 0:
        with contextlib.suppress(OSError):
            print(
                f"The worker was killed: {reason or signal.Signals(-code).name}.", file=sys.stderr
            )
    # 255 is how ssh reports a lost connection.
    return errors.CRASHED if code < 0 or code == 255 else code


if __name__ == "__main__":
    sys.exit(main())
