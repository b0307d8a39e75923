"""How a training process hears that it should stop, and shows that it is alive."""

import contextlib
import itertools
import os
import signal
import threading
import time
import types
from collections.abc import Iterator
from typing import Any

from dist_train.errors import Interrupted
from dist_train.host import watchdog

HEARTBEAT_VARIABLE = "DIST_TRAIN_HEARTBEAT"
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

stop_requested = threading.Event()
_progress = _answered = 0


def _on_signal(number: int, _: types.FrameType | None) -> None:
    global _answered
    _answered += 1
    # Schedulers repeat SIGTERM, but a second Ctrl-C means that the user will not wait.
    if number == signal.SIGINT and stop_requested.is_set():
        raise KeyboardInterrupt
    stop_requested.set()


def defer() -> dict[int, Any]:
    """Turns SIGTERM, SIGHUP and Ctrl-C into `stop_requested`. Returns the handlers replaced."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    # Under nohup, SIGHUP is meant to be ignored.
    ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
    return {n: signal.signal(n, _on_signal) for n in SIGNALS if n not in ignored}


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    before = defer()
    try:
        with (
            watchdog.watching(tuple(before), lambda: _answered)
            if before
            else contextlib.nullcontext()
        ):
            yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def raise_if_asked_to_stop() -> None:
    """Answers a request to stop, so that it does not also end the process's next run."""
    if stop_requested.is_set():
        stop_requested.clear()
        raise Interrupted


def note_progress() -> None:
    global _progress
    _progress += 1


def start_heartbeat() -> None:
    """Keeps a supervisor's heartbeat file changing, if there is one.

    The file holds two counts. The first moves as long as the process is scheduled, through
    a long compilation too. The second moves only when training does.
    """
    path = os.environ.pop(HEARTBEAT_VARIABLE, None)

    def beat(path: str) -> None:
        with open(path, "r+b", buffering=0) as file:
            for count in itertools.count(1):
                with contextlib.suppress(OSError):
                    os.pwrite(file.fileno(), f"{count:20} {_progress:20}".encode(), 0)
                time.sleep(0.5)

    if path:
        threading.Thread(target=beat, args=(path,), daemon=True).start()
