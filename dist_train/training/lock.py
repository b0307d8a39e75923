"""Lets the chief take the workdir on behalf of every worker."""

from collections.abc import Callable

from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import BAD_INPUT, UNAVAILABLE, Error, UnavailableError, UsageError


def on_chief(action: Callable[[], object], group: WorkerGroup) -> None:
    """Runs `action` on the chief. If it is refused, every worker raises, so that none waits."""
    refusal = None
    try:
        if group.is_chief:
            action()
    except Error as error:
        refusal = error
    code = group.gather([refusal.exit_code if refusal else 0]).max()
    if code:
        kind = {BAD_INPUT: UsageError, UNAVAILABLE: UnavailableError}.get(code, Error)
        raise refusal or kind("The first worker cannot use the workdir; its log says why.")
