"""What a run needs from the form in which its work was described."""

import abc
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from dist_train.config import Config
from dist_train.data.taken import Taken
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.engine.engine import Engine
from dist_train.engine.program import Plan, Program
from dist_train.errors import UsageError
from dist_train.hooks import Hook
from dist_train.storage.identity import RunIdentity
from dist_train.storage.progress import Progress
from dist_train.task import loading
from dist_train.training.listener import Listener, ListenerState


@dataclasses.dataclass(frozen=True)
class ResumePoint:
    """Where a run stands, and what its listener had stored there."""

    progress: Progress
    stored: ListenerState
    tensors: Mapping[str, np.ndarray]


class Frontend(abc.ABC):
    """Makes a run's programs and listeners.

    Attributes:
        name: What the workdir calls the work.
        function: Its signature declares the run's parameters.
        source_file: The user's file, whose commit the workdir records.
        has_own_batches: Whether the data's batches are updates, whatever the accumulation.
        scores_decide: Whether the run's scores are what it is for, as a trial's are.
        taken: Notes the batches of the data that is known by them, by the data's name.
    """

    name: str
    function: loading.TaskFunction
    source_file: str | None
    has_own_batches = False
    scores_decide = False
    taken: dict[str, Taken]

    @property
    def shares_draws(self) -> bool:
        """Returns whether training advances the program's global random generators."""
        return False

    def start(self, resume_point: ResumePoint) -> None:  # noqa: B027
        """Runs once, before the first program is built."""

    def kept_engine(self, config: Config, group: WorkerGroup) -> Engine | None:
        """Returns an earlier run's engine, if it can make this run from its start."""
        return None

    def building(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds the making of a program and of its engine."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def build(
        self, params: Mapping[str, object], config: Config, group: WorkerGroup, plan: Plan
    ) -> Program: ...

    def identity(
        self, program: Program, config: Config, hooks: Sequence[Hook]
    ) -> RunIdentity | None:
        """Returns what a new program's work is known by, unless the caller has compared that.

        Args:
            hooks: Those that the runner has besides the task's own.
        """
        return None

    @abc.abstractmethod
    def listener(self, engine: Engine, config: Config, resume_point: ResumePoint) -> Listener: ...

    def release_model(self, engine: Engine) -> None:
        """Readies the model of `engine` to be built again, since a callback has changed it."""
        raise UsageError(
            "A callback has compiled the model again or changed what is trainable, which a task "
            "cannot follow. Make the change a parameter of the task, and have a hook call "
            "runner.rebuild()."
        )
