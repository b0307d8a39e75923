"""Finds the task of a Python program, by running the program until it makes its first `Runner`."""

from collections.abc import Mapping, Sequence

from dist_train.config import Config
from dist_train.errors import UsageError
from dist_train.host import launcher, scripts
from dist_train.task.loading import TaskFunction


class _Found(BaseException):
    """Ends the program. Its own `except Exception` does not catch this."""


def task_of(
    command: Sequence[str], flags: Mapping[str, object]
) -> tuple[str | TaskFunction, Mapping[str, object], Config]:
    """Returns the task, parameters and config that the program gives its first `Runner`."""

    def stop(task: str | TaskFunction | None, config: Config, params: Mapping[str, object]) -> None:
        if task is None:
            raise UsageError("The program calls dist_train.fit, which cannot be checked.")
        raise _Found(task, params, config)

    try:
        with launcher.handing_down(flags), launcher.watching_runners(stop):
            scripts.run_as_main(command)
    except _Found as found:
        return found.args
    raise UsageError("The program made no dist_train.Runner, so it has no task to check.")
