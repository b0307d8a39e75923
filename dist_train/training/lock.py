"""The workdir's lock, which the chief takes on behalf of every worker."""

import contextlib
from collections.abc import Iterator

from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import Error, UsageError
from dist_train.storage.workdir import Workdir


@contextlib.contextmanager
def locked(workdir: Workdir | None, group: WorkerGroup) -> Iterator[None]:
    """If the chief is refused, every worker raises, so that none waits for it."""
    with contextlib.ExitStack() as stack:
        refusal = None
        try:
            if workdir and group.is_chief:
                stack.enter_context(workdir.locked())
        except Error as error:
            refusal = error
        if group.gather([refusal is not None]).any():
            raise refusal or UsageError(
                "The first worker cannot use the workdir; its log says why."
            )
        yield
