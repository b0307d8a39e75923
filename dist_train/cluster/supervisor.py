"""Keeps a group of workers running. They cannot rejoin, so any loss restarts them all."""

import os
import sys
import time

import filelock

from dist_train import errors
from dist_train.cluster.launch import Launch
from dist_train.cluster.targets import target_of
from dist_train.cluster.targets.base import Tail, Target, Unreachable
from dist_train.host import console, signals

_LONGEST_BACKOFF = 20.0
_SETTLED_SECONDS = 600  # A group that ran this long starts its backoff afresh.
_LAST_WORDS_SECONDS = 1.5  # After a crash, the time that the others have to say why.
_PHASES = {errors.DONE: "finished", errors.STOPPED: "stopped", errors.DIVERGED: "diverged"}


def supervise(target: Target, echo: bool) -> int:
    """Runs a launch to its end, and returns the exit code. `echo` shows the first worker's log."""
    launch = target.launch
    try:
        lock = filelock.FileLock(launch / "lock").acquire(timeout=5)
    except filelock.Timeout:
        raise errors.UsageError(
            f"{launch.workdir} is being supervised already. Stop that first."
        ) from None
    with lock, signals.deferred():
        launch.update_state(phase="starting", pid=os.getpid(), exit_code=None)
        code = errors.CRASHED
        try:
            code = _keep_running(target, echo)
        except errors.Interrupted:
            code = errors.STOPPED
        except errors.Error as error:
            console.say(f"error: {error}")
            code = error.exit_code
        finally:
            code = target.finish(code)
            launch.update_state(phase=_PHASES.get(code, "failed"), exit_code=code)
    return code


def _keep_running(target: Target, echo: bool) -> int:
    launch, settings = target.launch, target.settings
    restarts, wait = launch.state().get("restarts", 0), settings.backoff
    while not target.should_stop():
        began = time.monotonic()
        try:
            codes = _attempt(target, echo)
        except errors.UnavailableError as error:
            console.warn(str(error))
            codes = [errors.UNAVAILABLE]
        except Unreachable as error:
            console.warn(str(error))
            codes = [errors.CRASHED]
        if codes and not any(codes):
            return errors.DONE
        for final in (errors.BAD_INPUT, errors.DIVERGED):  # A restart would only repeat these.
            if final in codes:
                console.say(f"A worker ended with code {final}, so the run is not restarted.")
                return final
        if target.should_stop():
            break
        if target.was_preempted(codes):
            launch.update_state(
                phase="restarting", preemptions=launch.state().get("preemptions", 0) + 1
            )
            cause = "lost its storage" if errors.UNAVAILABLE in codes else "was preempted"
            console.say(f"The group {cause}. Restarting it from the last checkpoint.")
            target.pause(settings.backoff)
            continue
        if restarts == settings.max_restarts:
            console.say(
                f"Giving up after {restarts} restarts. `dist-train logs` shows why they failed."
            )
            return errors.CRASHED
        restarts += 1
        wait = settings.backoff if time.monotonic() - began > _SETTLED_SECONDS else wait
        launch.update_state(phase="restarting", restarts=restarts)
        console.say(
            f"A worker failed. Restart {restarts} of {settings.max_restarts} comes in {wait:g} s."
        )
        target.pause(wait)
        wait = min(2 * wait, max(_LONGEST_BACKOFF, settings.backoff))
    return errors.STOPPED


def _attempt(target: Target, echo: bool) -> list[int]:
    """Runs the group once, and returns the exit codes of the workers that ended by themselves."""
    tails = [
        Tail(target.log(n), (f"worker {n}: " if n else ""), from_end=True)
        for n in range(target.launch.workers)
    ]
    workers = target.start()
    target.launch.update_state(phase="running")
    deadline = float("inf")
    try:
        while True:
            time.sleep(0.1)
            codes = [worker.poll() for worker in workers]
            if echo:
                _echo(tails[0].read())
            stopping = target.should_stop() or errors.STOPPED in codes
            if set(codes) - {None, errors.DONE, errors.STOPPED}:
                deadline = min(deadline, time.monotonic() + _LAST_WORDS_SECONDS)
            elif stopping or errors.DONE in codes:
                deadline = min(deadline, time.monotonic() + target.settings.grace)
            if None not in codes or time.monotonic() > deadline or target.must_restart():
                break
            for worker in workers:
                worker.tell("stop" if stopping else "ping")
    finally:
        for worker in workers:
            worker.hang_up()
        for worker in workers:
            worker.end()
    for tail, code in zip(tails[1:], codes[1:], strict=False):
        if echo and code not in (None, errors.DONE, errors.STOPPED):
            _echo("".join(tail.read().splitlines(True)[-15:]))
    return [code for code in codes if code is not None]


def _echo(lines: str) -> None:
    if lines:
        console.say(lines.removesuffix("\n"))


if __name__ == "__main__":
    sys.exit(supervise(target_of(Launch.load(sys.argv[1])), echo=False))
