"""Ends a process that has been told to stop but cannot answer, as when its input blocks.

Python runs signal handlers on the main thread alone, and not while that is inside TensorFlow.
The wakeup descriptor hears of a signal at once, so a thread can watch it.
"""

import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator

from dist_train import errors

IDLE_SECONDS = float(os.environ.get("DIST_TRAIN_BLOCKED_SECONDS", "60"))
_SECOND_CTRL_C_SECONDS = 1.0
_BUSY = 0.05  # A process that uses more of a core is compiling or computing, and not blocked.


@contextlib.contextmanager
def watching(stops: tuple[int, ...], answered: Callable[[], int]) -> Iterator[None]:
    """Watches for the signals in `stops`. `answered` counts the handler's calls."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    before = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    if before != -1:  # An event loop, or an outer call, is listening already.
        signal.set_wakeup_fd(before)
    thread = threading.Thread(target=_watch, args=(reader, stops, answered), daemon=True)
    thread.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        os.write(writer, b"\0")
        thread.join()
        os.close(writer)
        os.close(reader)


def _watch(reader: int, stops: tuple[int, ...], answered: Callable[[], int]) -> None:
    before, unanswered, interrupts = answered(), False, 0
    since, used = 0.0, 0.0  # When the process was last seen at work, and its CPU time then.
    while True:
        if select.select([reader], [], [], 0.25 if unanswered else None)[0]:
            if not (number := os.read(reader, 1)[0]):
                return
            interrupts += number == signal.SIGINT
            if number == signal.SIGINT or (number in stops and not unanswered):
                unanswered, since, used = True, time.monotonic(), time.process_time()
        waited = time.monotonic() - since
        if not unanswered or answered() != before:
            before, unanswered = answered(), False
        elif interrupts > 1 and waited > _SECOND_CTRL_C_SECONDS:
            os._exit(128 + signal.SIGINT)
        elif waited > IDLE_SECONDS and time.process_time() - used > _BUSY * waited:
            since, used = time.monotonic(), time.process_time()
        elif waited > IDLE_SECONDS:
            with contextlib.suppress(OSError):
                os.write(2, b"error: the run is blocked, most likely on input, and cannot save.\n")
            os._exit(errors.CRASHED)
