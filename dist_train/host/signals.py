"""How a training process hears that it should stop."""

import contextlib
import signal
import threading
import types
from collections.abc import Callable, Iterator

from dist_train.errors import Interrupted
from dist_train.host import watchdog

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

stop_requested = threading.Event()
_answered = 0


def _on_signal(number: int, _: types.FrameType | None) -> None:
    global _answered
    _answered += 1
    # Schedulers repeat SIGTERM, but a second Ctrl-C means that the user will not wait.
    if number == signal.SIGINT and stop_requested.is_set():
        raise KeyboardInterrupt
    stop_requested.set()


def defer() -> dict[int, Callable[[int, types.FrameType | None], object] | int | None]:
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
