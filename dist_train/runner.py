"""The runner: the object that programs train with."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from dist_train import runtime
from dist_train.backends import group_of
from dist_train.compat import cleanup, draws
from dist_train.compat.tensor_types import ArrayNest, Variable
from dist_train.config import HARDWARE, Config, merge, under_launcher
from dist_train.data import failures
from dist_train.data.sources import Data
from dist_train.distribute import strategy as strategies
from dist_train.engine import ema as averages
from dist_train.engine import predictor
from dist_train.engine.engine import Engine
from dist_train.errors import UsageError
from dist_train.frontend.tasks import TaskFrontend
from dist_train.hooks import Hook
from dist_train.host import console, heartbeat, launcher, python_draws
from dist_train.storage import checkpoint, records
from dist_train.storage.workdir import Workdir
from dist_train.task import Task, loading
from dist_train.task import params as parameters
from dist_train.training import resume
from dist_train.training.controller import Controller
from dist_train.training.frontend import Frontend
from dist_train.training.run_files import RunFiles
from dist_train.training.run_state import RunState
from dist_train.training.schedule import Schedule


class Runner:
    """Trains one task. With a workdir that holds a run, it goes on from the last checkpoint.

    ```python
    runner = dt.Runner(classifier, dt.Config(batch_size=512, epochs=3, workdir="runs/a"))
    runner.train()
    logits = runner.predict(x_test)
    ```

    Args:
        task: A function that returns a `Task`, or its name as `--task` takes it.
        config: How to train.
        params: Keyword arguments for the task function.
        strategy: A ready strategy, in place of the one that `config` describes.
        hooks: Callables `(runner, event)`, which run after the task's own.
    """

    _controller: Controller | None
    _is_resumed = False
    _past_end: int | None = None  # The step that the calls since a plain `train()` have asked for.

    def __init__(
        self,
        task: str | loading.TaskFunction | Frontend,
        config: Config | None = None,
        params: Mapping[str, object] | None = None,
        *,
        strategy: tf.distribute.Strategy | None = None,
        hooks: Sequence[Hook] = (),
    ) -> None:
        config = config or Config()
        if isinstance(config, Config) and not isinstance(task, Frontend):
            config = under_launcher(config, launcher.runner_workdir)
            for watcher in launcher.runner_watchers:
                watcher(task, config, params or {})
        self._set_up(config, strategy)
        config, files = self.config, self._files
        stored = files.load()
        self._is_resumed = stored is not None
        frontend = task if isinstance(task, Frontend) else TaskFrontend(task)
        with self._generators.in_use(), failures.explained(), _advising_to_shard(config):
            self._run = run = RunState(
                frontend, params or {}, config, self._group, hooks, stored, files.memory_note()
            )
        if config.epochs is not None:
            Schedule(config, None, run.listener.pacing).check(run.engine.pipeline)
        if stored:
            self._announce_resume()
        if run.changes:  # Until this is saved, the checkpoints describe the old run.
            with files.running(run.description):
                run.save(files.saver)
                files.saver.finish()

    @classmethod
    def open(
        cls,
        workdir: str,
        which: str | int = "latest",
        *,
        task: str | loading.TaskFunction | None = None,
        params: Mapping[str, object] | None = None,
        **settings: object,
    ) -> Self:
        """Loads a run's checkpoint to score, export or inspect it. Nothing is written there.

        ```python
        scores = dt.Runner.open("runs/a", "best").evaluate()
        ```

        Args:
            workdir: The run, which may be live.
            which: `latest`, `best` or a step.
            task: The task, if the workdir's record of it cannot be imported.
            params: Parameters to change, such as the path of the data.
            **settings: `Config` fields to change. The run's devices are not inherited.
        """
        folder = Workdir(str(workdir))
        described = folder.required_description()
        stored = checkpoint.choose(folder, str(which))
        inherited = {
            n: v for n, v in described["config"].items() if n not in (*HARDWARE, "collective")
        }
        overrides: dict[str, Any] = {"workdir": None, "profile_steps": None, "allow_changes": True}
        overrides |= {"trackers": None, "run_eagerly": False}
        runner = cls.__new__(cls)
        runner._set_up(Config(**merge(inherited, settings) | overrides), None)
        with runner._generators.in_use():
            runner._run = RunState(
                TaskFrontend(task or described["task"]),
                params or {},
                runner.config,
                runner._group,
                (),
                stored,
            )
        fix = "Give the task and parameters that it was trained with."
        resume.check_tensors(runner.engine, stored, fix)
        return runner

    @property
    def task(self) -> Task:
        return self.engine.program.task

    @property
    def engine(self) -> Engine:
        """Returns the compiled side of the run. Unlike the rest of this class, it may change."""
        return self._run.engine

    @property
    def strategy(self) -> tf.distribute.Strategy:
        """Returns the strategy that trains, which has one device if a batch cannot be cut."""
        return self.engine.group.strategy

    @property
    def params(self) -> dict[str, object]:
        """Returns the task function's arguments, with its defaults and any rebuild's changes."""
        return dict(self._run.params)

    @property
    def step(self) -> int:
        """Returns the number of updates so far, skipped ones included."""
        return self._run.progress.cursor.step

    @property
    def epoch(self) -> int:
        """Returns the number of finished epochs."""
        return self._run.progress.epoch

    @property
    def is_complete(self) -> bool:
        """Returns whether the run has reached its configured end, or a hook has ended it."""
        return Schedule(self.config).is_complete(self._run.progress)

    @property
    def is_chief(self) -> bool:
        """Returns whether this is the worker that writes the workdir."""
        return self._group.is_chief

    @property
    def weights(self) -> dict[str, Variable]:
        """Returns the model's variables by path, in the order that `rebuild` takes them."""
        return dict(self.engine.program.weights)

    def train(self, steps: int | None = None) -> list[dict[str, Any]]:
        """Trains to the configured end, or makes `steps` more updates.

        A runner that has resumed counts `steps` from its checkpoint, and never passes the
        configured end. So a program that calls this in a loop needs such an end, and whatever it
        does between two calls has to go by `step`.

        Returns:
            The records that this call made, as in metrics.jsonl.

        Raises:
            Interrupted: After SIGTERM, Ctrl-C or `dist-train stop`, once the state is saved.
            DivergedError: After several non-finite updates in a row.
        """
        if self._controller:
            raise UsageError("A hook cannot call train(). It can call stop() or rebuild().")
        until = None
        if steps is not None:
            start = self.step if self._past_end is None else self._past_end
            until = start + (dataclasses.replace(self.config, steps=steps).steps or 0)
            self._run.progress.stopped_under = None
        keeps_end = self._is_resumed and self._past_end is None
        schedule = Schedule(self.config, until, self._run.listener.pacing, keeps_end)
        self._controller = Controller(self._run, schedule, self._files)
        goes_on = False
        try:
            with self._working():
                history = self._controller.train(self)
                self.engine.check_data()
                if not (goes_on := steps is not None):
                    self.engine.close_readers()
                drawn = draws.plain_state()
            if self._is_resumed and steps is None:
                self._past_end = schedule.ended_at(self._run.progress, self.engine.pipeline)
            elif self._past_end is not None:
                self._past_end = min(self.step, until or 0)
            if self._run.shares_draws:
                draws.set_plain_state(drawn)
            return history
        finally:
            self._controller = None
            if not goes_on:
                self.engine.close_readers()

    def evaluate(self, data: Data | None = None, *, ema: bool = False) -> dict[str, Any]:
        """Returns the loss and metrics on `data`, or on the task's `eval_data` and `eval_sets`.

        With `ema`, it scores the weights' moving averages, and leaves the live weights alone.
        """
        with self._working(), self._averages(ema):
            scores = self.engine.evaluate(data, should_stop=lambda: False)
        assert scores is not None
        return scores

    def predict(
        self, data: Data | None = None, *, ema: bool = False, keep: Sequence[str] = ()
    ) -> ArrayNest:
        """Returns the model's outputs on `data`, or on the task's `predict_data`.

        Args:
            ema: Use the weights' moving averages.
            keep: Members of each example, such as an id, to return beside its outputs.

        Returns:
            Arrays of shape [examples, ...] in the data's order, in the structure of the outputs.
            With `keep` it is one dict of the kept members and the outputs, by name.
        """
        return predictor.joined(list(self.predictions(data, ema=ema, keep=keep)))

    def predictions(
        self, data: Data | None = None, *, ema: bool = False, keep: Sequence[str] = ()
    ) -> Iterator[ArrayNest]:
        """Yields what `predict` returns a few examples at a time, for outputs that are large."""
        data = self.task.predict_data if data is None else data
        if data is None:
            raise UsageError("The task has no predict_data. Add it, or name the data to predict.")
        keep = [keep] if isinstance(keep, str) else keep
        with (
            python_draws.shared(),
            self._averages(ema),
            failures.explained(),
            self._leaving_weights_whole(),
        ):
            yield from self.engine.predictor.stream(data, self.engine.pipeline, keep)

    def log(self, scores: Mapping[str, float | str]) -> None:
        """Records scores of your own at this step, wherever ours go. `monitor` can name them.

        A text, such as a generated sample, goes to the report and to TensorBoard.

        In a hook, the chief alone may call it. Anywhere else, every worker must.
        """
        checked = records.checked_scores(scores)
        if self._controller:
            self._controller.logged |= checked
            return
        controller = Controller(self._run, Schedule(self.config, self.step), self._files)
        controller.logged = checked
        controller.log(self)

    def stop(self, reason: str = "a hook stopped it") -> None:
        """Ends the run at this step, from a hook. A larger `steps` or `epochs` reopens it."""
        self._run.stop(str(reason))

    def rebuild(
        self,
        params: Mapping[str, object] | None = None,
        weights: Sequence[np.ndarray | None] | Mapping[str, np.ndarray | None] | None = None,
        *,
        fresh_optimizer: bool = False,
    ) -> None:
        """Calls the task function again and carries the run over. On failure nothing changes.

        Args:
            params: The parameters to change.
            weights: New values, as a list in the model's order or a dict by path. Their
                optimizer slots start fresh. Weights left out or `None` keep the part of
                their old values and slots that still fits.
            fresh_optimizer: Whether the optimizers start anew, with their schedules at 0.
        """
        params = dict(params or {})
        cleanup.collect()
        if is_idle := self._controller is None:
            self._run.check_is_no_repeat(params)
        with self._files.running(self._run.description) if is_idle else contextlib.nullcontext():
            with python_draws.shared(), self._generators.in_use(), self._leaving_weights_whole():
                self._run.rebuild(params, weights, fresh_optimizer)
            self._files.mark("rebuild", self.step, params=parameters.encode(params))
            if self._controller:
                self._controller.save_soon = True
            else:
                self._run.save(self._files.saver)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Switches from the program's global state to the run's, for the block."""
        self._run.traced.check(self.engine)
        with (
            python_draws.shared(),
            self._generators.in_use(),
            self.engine.program.length.known(),
            failures.explained(),
            self._leaving_weights_whole(),
        ):
            yield
        self._run.traced.remember(self.engine)

    @contextlib.contextmanager
    def _leaving_weights_whole(self) -> Iterator[None]:
        """Joins any sharded weights after the block, unless a failure may have lost a worker."""
        is_in_step = self._group.size == 1
        try:
            yield
            is_in_step = True
        finally:
            if is_in_step:
                self.engine.state.join()

    def _averages(self, wanted: bool) -> contextlib.AbstractContextManager[None]:
        return averages.swapped_in(self.engine.state) if wanted else contextlib.nullcontext()

    def _set_up(self, config: Config, strategy: tf.distribute.Strategy | None) -> None:
        if not isinstance(config, Config):
            raise UsageError(f"config must be a dist_train.Config, not a {type(config).__name__}.")
        if config.profile_steps and not config.workdir:
            raise UsageError("profile_steps writes its trace to the workdir. Set one.")
        heartbeat.start()
        runtime.tune_allocator()
        cleanup.watch(self)
        self.config = config
        strategy = strategies.adopt(strategy) if strategy else strategies.create(config)
        self._group = group_of(strategy)
        self._files = RunFiles(config, self._group)
        self._controller = None
        self._generators = draws.GlobalGenerators()
        self._say(f"Using {strategies.describe(strategy)}.")

    def _announce_resume(self) -> None:
        progress = self._run.progress
        if self.is_complete and not (progress.pending or progress.firing):
            self._say(f"The run ended at step {self.step}. A larger steps or epochs extends it.")
            return
        self._files.mark_when_running(
            "resume", self.step, devices=strategies.describe(self.strategy)
        )
        self._say(f"Resuming from step {self.step}.")
        source = self.engine.pipeline.source
        if progress.cursor.position and not (source.seekable or source.seeks_within_epochs):
            self._say(
                f"Replaying this epoch's first {progress.cursor.position} elements, since a "
                "tf.data.Dataset cannot seek."
            )

    def _say(self, message: str) -> None:
        if self._group.is_chief and not self.config.quiet:
            console.say(message)


@contextlib.contextmanager
def _advising_to_shard(config: Config) -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        fix = (
            "Use more devices" if config.shard_weights else "Set shard_weights, on several devices"
        )
        error.add_note(f"The model and its optimizer do not fit, before any batch has run. {fix}.")
        raise
