"""The frontend of one call of `fit`, which borrows the script's model."""

import contextlib
import dataclasses
import functools
import math
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import draws, keras_passes, keras_training
from dist_train.config import Config
from dist_train.data import rereading
from dist_train.data.python_batches import PythonBatches
from dist_train.data.rereading import Rereading
from dist_train.data.sources import ArraySource, Source
from dist_train.data.taken import Taken
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.engine.engine import Engine
from dist_train.engine.metric_state import Values
from dist_train.engine.program import Plan, Program
from dist_train.errors import DataError, UsageError
from dist_train.frontend import callback_group, fallback, kept_engine, preprocessing
from dist_train.frontend.builder import Builder
from dist_train.frontend.callback_group import CallbackGroup
from dist_train.frontend.callback_states import runs_users_code
from dist_train.frontend.data_loader import DataLoader
from dist_train.frontend.fit_arguments import FitArguments
from dist_train.frontend.fit_callbacks import FitCallbacks
from dist_train.frontend.fit_data import FitData
from dist_train.frontend.identity import runs
from dist_train.host import python_draws
from dist_train.inspection import levels
from dist_train.model import paths
from dist_train.model.loan import Loan
from dist_train.model.variable_tracker import VariableTracker
from dist_train.storage.progress import Progress
from dist_train.task import Task, loading, planned
from dist_train.training import places
from dist_train.training.frontend import Frontend, ResumePoint
from dist_train.training.listener import Listener
from dist_train.training.schedule import Schedule


class FitFrontend(Frontend):
    """Use it inside `lending`.

    Attributes:
        callbacks: The listener, once the run has started.
    """

    name, has_own_batches = loading.CALL_OF_FIT, True

    def __init__(
        self,
        model: keras.Model,
        given: FitArguments,
        data: FitData,
        config: Config,
        group: WorkerGroup,
    ) -> None:
        self.function = lambda **record: None
        self.source_file = getattr(sys.modules["__main__"], "__file__", None)
        self.callbacks: FitCallbacks | None = None
        self.taken = {}
        self._model, self._given, self._data = model, given, data
        self._config, self._group = config, group
        self._is_distributed = keras_training.strategy_of(model) is not None
        held = keras_training.held_optimizers(model)
        slots = (v for optimizer in held for v in keras_training.inner(optimizer).variables)
        self._rates = {id(v.value): v.numpy() for v in slots if v.name == "learning_rate"}
        self._is_whole = True
        self._loan: Loan | None = None
        self._engine: Engine | None = None

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Hands the model back when the block ends, however it does."""
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            # After a failure, other workers may be gone.
            engine = None if has_failed and self._group.size > 1 else self._engine
            if engine:
                engine.state.join(with_slots=True)
            self._is_whole = not self._engine or self._engine.is_whole
            keeps = not (has_failed or self._is_distributed) and self._is_reusable()
            self._hand_back(engine.metrics.values() if engine else {}, keeps)
        if engine and keeps:
            kept_engine.keep(engine, self._config)

    def kept_engine(self, config: Config, group: WorkerGroup) -> Engine | None:
        if self._data.validates and self._data.validation is None:
            return None
        if engine := kept_engine.take(self._task(), config, group):
            self._loan = engine.program.tracker.loan
            engine.state.note_rates(self._rates)
        return engine

    def start(self, resume_point: ResumePoint) -> None:
        """Begins the callbacks' first epoch, as Keras does before it traces the model."""
        given, progress = self._given, resume_point.progress
        self._continue_draws()
        self._copy_arrays_in_reach()
        params = {"verbose": given.verbose, "epochs": given.epochs, "steps": self._data.batches}
        group = CallbackGroup(
            self._model, given.callbacks, params, self._group, resume_point, self._config
        )
        callbacks = self.callbacks = FitCallbacks(group, resume_point, given, self._data)
        schedule = Schedule(self._config)
        if callbacks.has_ended and schedule.is_complete(progress):
            group.skip()
        else:
            callbacks.begin()
        callbacks.compile_as_stored()
        if not progress.cursor.step and not schedule.is_complete(progress):
            callbacks.open_epoch()
        elif progress.cursor.step:  # The stored copies of a metric count from this state.
            self._model.reset_metrics()

    def building(self) -> contextlib.AbstractContextManager[object]:
        assert self.callbacks
        return self.callbacks.as_when_traced()

    def build(
        self, params: Mapping[str, object], config: Config, group: WorkerGroup, plan: Plan
    ) -> Program:
        kept_engine.drop_all()
        assert self.callbacks
        if self._is_distributed and group.replicas > 1:  # Its variables cannot go to one device.
            program = self._attempt(config, group, plan)
        else:
            program = fallback.build_with_fallback(
                lambda config, group: self._attempt(config, group, plan), config, group, False
            )
        if config.workdir:
            self.callbacks.note_build(lambda: runs.step_digests(preprocessing.as_given(program)))
        return program

    def listener(self, engine: Engine, config: Config, resume_point: ResumePoint) -> Listener:
        assert self.callbacks
        self._engine = engine
        return self.callbacks.attached(engine)

    @property
    def shares_draws(self) -> bool:
        """A lone call hands the global generators back as it has left them, as Keras does.

        Python code in a `Dataset` reads ahead by different amounts on each worker, and not at all
        in a call that is restored. Where that matters, the script gets its own state back.
        """
        if self._data.may_draw_globally:
            return not self._config.workdir and self._group.size == 1
        return bool(self.callbacks and self.callbacks.group.has_drawn)

    def note_batches(self, taken: Mapping[str, Taken]) -> None:
        """Has the named data note the batches that the run reads."""
        for name, source in zip(self._data.members(), self._sources(), strict=True):
            if source and name in taken and len(self._group.hosts) == 1:
                source.taken = self.taken[name] = taken[name]

    def reread(self, manifest: Mapping[str, Any] | None, names: list[str]) -> dict[str, Rereading]:
        """Compares the named data with the batches that a checkpoint has on record."""
        found = dict.fromkeys(names, Rereading(None))
        if not manifest or manifest["level"] == levels.Level.KERAS:
            return found
        plan, progress = Plan(**manifest["plan"]), Progress.from_json(manifest["progress"])
        loader = DataLoader(self._task(), self._config, self._group, plan, is_prepared=True)
        for name, source in zip(self._data.members(), self._sources(), strict=True):
            if not (source and name in names and (record := manifest["batches"].get(name))):
                continue
            is_training = source is self._data.training
            with draws.GlobalGenerators().in_use():
                self._continue_draws()
                pipeline = loader.open(
                    source, "train_data" if is_training else "eval_data", is_training
                )
                whole_epochs = progress.cursor.epoch if is_training else math.inf
                around = functools.partial(_around_epoch, source, is_training)
                found[name] = rereading.compare(pipeline, record, whole_epochs, around)
        return found

    def can_start_over(self) -> bool:
        """Returns whether Keras's loop could take the call from its start."""
        return bool(self.callbacks and self.callbacks.can_start_over) and self._is_whole

    def release_model(self, engine: Engine) -> None:
        engine.state.join(with_slots=True)
        self._hand_back(engine.metrics.values())

    def _sources(self) -> list[Source | None]:
        return [self._data.training, self._data.validation]

    def _copy_arrays_in_reach(self) -> None:
        """Keeps a callback's edit to the arrays out of this call, as Keras's own copy does."""
        sources = [source for source in self._sources() if isinstance(source, ArraySource)]
        callbacks = list(filter(runs_users_code, callback_group.listed(self._given.callbacks)))
        if sources and callbacks:
            found = (place.value for _, place in places.within(callbacks, ()))
            held = [leaf for value in found for leaf in _arrays_in(value)]
            for source in sources:
                source.detach_from(held)

    def _continue_draws(self) -> None:
        """Keeps Python code in a `Dataset` from drawing the same numbers in every call of `fit`."""
        seed = self._data.later_seed
        if self._data.may_draw_globally and not self.shares_draws and seed is not None:
            np.random.seed(seed)
            random.seed(seed)
            python_draws.supply_seeds(seed)

    def _attempt(self, config: Config, group: WorkerGroup, plan: Plan) -> Program:
        if self._is_distributed and (config.shard_optimizer or config.shard_weights):
            raise UsageError(
                "A model that was made under a strategy's scope is whole on every replica, so it "
                "cannot be sharded. Make it outside that scope."
            )
        self._hand_back({})
        self._loan = Loan(group, self._is_distributed)
        model, data, task = self._model, self._data, self._task()
        tracker = VariableTracker(
            group, config.seed, config.precision, config.shard_weights, self._loan
        )
        builder = Builder(task, tracker, config, plan, True, batches_per_update(model))
        pipeline = builder.pipeline
        plan.updates_per_pass = pipeline.updates_per_epoch
        builder.build(planned.length(config, plan.updates_per_pass, pipeline.source.infinite))
        obstacle = self._add_validation(builder) if data.validates else None
        program = builder.program()
        if obstacle and group.replicas > 1:
            program.notes.append(f"Keras validates on one device, since {obstacle}.")
        return dataclasses.replace(program, given_rates=self._rates)

    def _task(self) -> Task:
        return Task(
            model=self._model,
            train_data=self._data.training,
            eval_data=self._data.validation,
            class_weight=self._given.class_weight,
        )

    def _is_reusable(self) -> bool:
        engine, callbacks = self._engine, self.callbacks
        if not (engine and callbacks) or callbacks.has_changed_model:
            return False
        return engine.can_evaluate == self._data.validates and kept_engine.can_keep(engine)

    def _add_validation(self, builder: Builder) -> str | None:
        """Returns why our loop cannot validate, if it cannot."""
        overridden = keras_passes.overrides(self._model, "evaluate", "make_test_function")
        if overridden and not getattr(type(self._model), overridden[0]).__module__.startswith(
            "keras_hub."
        ):
            return f"the model has its own {overridden[0]}"
        if self._data.validation is None:
            return "the validation data is a generator, or is not dense"
        try:
            builder.add_evaluation("", self._data.validation)
        except DataError:
            raise
        except levels.Uncuttable as error:
            return error.cause
        except Exception as error:  # If the fault is the script's, Keras reports it in its words.
            return levels.summary(error)
        return None

    def _hand_back(self, merged: Values, may_reopen: bool = False) -> None:
        if self._loan:
            self._loan.close(merged, may_reopen)
        self._loan = self._engine = None
        # A model that a layer has built late has noted the strategy that was in use then.
        for layer in () if self._is_distributed else paths.layers(self._model).values():
            if isinstance(layer, keras.Model):
                keras_training.forget_strategy(layer)


@contextlib.contextmanager
def _around_epoch(source: Source, is_training: bool, epoch: int) -> Iterator[None]:
    """Tells a `PyDataset` what `FitCallbacks` does when it reads an epoch."""
    if not isinstance(source, PythonBatches):
        yield
    elif is_training:
        source.reach(epoch, has_begun=True)
        yield
    else:
        source.tell_of_evaluation(epoch, 0)
        source.tell_of_evaluation(epoch, 1)
        yield
        source.tell_of_evaluation(epoch, 2)


def _arrays_in(value: object) -> list[np.ndarray]:
    members = list(value.values()) if isinstance(value, dict) else value
    members = members[:100] if isinstance(members, list | tuple) else [value]
    return [member for member in members if isinstance(member, np.ndarray)]


def batches_per_update(model: keras.Model) -> int:
    optimizer = keras_training.inner(model.optimizer)
    return int(getattr(optimizer, "gradient_accumulation_steps", None) or 1)


def check_that_our_loop_applies(model: keras.Model, given: FitArguments) -> None:
    """Raises for a call that only Keras's own loop would carry out as it is written."""
    if model.run_eagerly or tf.config.functions_run_eagerly():
        raise UsageError("The step is to run eagerly. Compile with run_eagerly=False.")
    if keras_training.has_own_train_function(model):
        raise UsageError("The model has a train_function of its own. Override train_step instead.")
    is_sparse = any(hasattr(member, "tocsr") for member in tf.nest.flatten(given.x))
    kinds = (type(layer) for layer in paths.layers(model).values())
    if is_sparse and not all(kind.__module__.startswith("keras.") for kind in kinds):
        raise UsageError("The model's own layers get a sparse matrix. Give a dense array.")
    is_list = isinstance(given.callbacks, keras.callbacks.CallbackList)
    if is_list and type(given.callbacks) is not keras.callbacks.CallbackList:
        raise UsageError("callbacks is a subclass of CallbackList. Give a list of callbacks.")
    if not isinstance(given.validation_freq, int | list) or given.validation_freq == 0:
        raise UsageError(
            f"validation_freq is a number or a list of epochs, not {given.validation_freq!r}."
        )
