"""`dist_train.fit`: one call of `Model.fit`, as a run."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dist_train.backends import group_of
from dist_train.compat import keras_training, variables
from dist_train.config import Config
from dist_train.data.rereading import Rereading
from dist_train.data.taken import Taken
from dist_train.distribute import strategy as strategies
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.engine.engine import Engine
from dist_train.errors import DataError, DivergedError, StorageError, UsageError
from dist_train.fitting import keras_loop, record, seeding
from dist_train.fitting.calls import Calls
from dist_train.fitting.matching import Call
from dist_train.fitting.scope import Scope, scope_of
from dist_train.frontend import callback_group, fallback, fit_call, inputs
from dist_train.frontend.fit_arguments import FitArguments
from dist_train.frontend.fit_callbacks import FitCallbacks
from dist_train.frontend.fit_data import FitData
from dist_train.frontend.identity import runs
from dist_train.host import console, launcher
from dist_train.inspection import blame
from dist_train.inspection.levels import Level
from dist_train.model import layers
from dist_train.model.variable_tracker import is_worth_sharding
from dist_train.runner import Runner
from dist_train.storage import checkpoint
from dist_train.storage.identity import SCRIPTS_SEED
from dist_train.storage.progress import Progress
from dist_train.storage.workdir import Workdir
from dist_train.training import init_from

_SEED_STRIDE = 1_000_003  # Each call shuffles and draws anew.
# The config's settings that decide a call's result, besides those that `fit` is given too.
_DECISIVE = ("seed", "patience", "monitor", "monitor_mode", "eval_every")
# Keras's own loop would meet these too.
_FINAL = (DataError, StorageError, DivergedError, tf.errors.ResourceExhaustedError)


def fit(model: keras.Model, *arguments: object, **options: object) -> keras.callbacks.History:
    """Trains a compiled model as `model.fit(*arguments, **options)` would on one device.

    The config of `dist_train.scope` gives the devices, the accumulation and the workdir: that of
    the scope which is open, or else of the last one in which the model was built or compiled.
    A batch is one update over all devices.

    ```python
    history = dt.fit(model, x, y, batch_size=512, epochs=3, validation_split=0.1)
    ```

    Raises:
        Interrupted: After SIGTERM, Ctrl-C or `dist-train stop`, once the state is saved.
        DivergedError: After several non-finite updates in a row.
    """
    if not isinstance(model, keras.Model):
        raise UsageError(f"fit takes a Keras model first, not a {type(model).__name__}.")
    with keras_training.routing_fit(in_place_of_keras):  # A subclass's may prepare the data first.
        return model.fit(*arguments, **options)


def in_place_of_keras(
    model: keras.Model, *arguments: object, **options: object
) -> keras.callbacks.History:
    """Takes the arguments of Keras's `fit`."""
    scope = scope_of(model)
    if scope.is_fitting or not getattr(model, "compiled", False):
        # A callback trains a model of its own, or Keras has an error to report.
        return keras_training.keras_fit(model, *arguments, **options)
    given = FitArguments(*arguments, **options).under(scope.config)  # type: ignore[arg-type]
    for watcher in launcher.runner_watchers:
        watcher(Unstarted(model, given, scope), scope.config, {})
    group = _group(model, scope)
    with scope.fitting(), callback_group.used_once(given.callbacks):
        _Call(model, given, scope.calls, scope.config, group).run()
    return model.history


@dataclasses.dataclass(frozen=True)
class Unstarted:
    """A call of `fit` that `check` has stopped before it began."""

    model: keras.Model
    given: FitArguments
    scope: Scope

    def engine(self, config: Config, group: WorkerGroup, share: float) -> Engine:
        """Builds the call without its callbacks, for `share` of its batch. The model stays lent."""
        size = self.given.batch_size
        if share < 1 and not inputs.is_batched(self.given.x):
            size = math.ceil((size or 32) * share)
        given = dataclasses.replace(self.given, callbacks=None, verbose=0, batch_size=size)
        return _Call(self.model, given, self.scope.calls, config, group).engine()


class _Call:
    def __init__(
        self,
        model: keras.Model,
        given: FitArguments,
        calls: Calls,
        config: Config,
        group: WorkerGroup,
    ) -> None:
        self._model, self._given, self._group, self._calls = model, given, group, calls
        self._data: FitData | None = None
        self._obstacle: Exception | None = None
        try:
            joined = fit_call.batches_per_update(model)
            self._data = FitData(given, config.seed, joined, model.steps_per_execution)
            fit_call.check_that_our_loop_applies(model, given)
        except (ValueError, TypeError) as error:
            self._obstacle = error
        self._config = dataclasses.replace(
            config,
            batch_size=self._data.batch_size if self._data else None,
            epochs=max(0, given.epochs - given.initial_epoch),
            steps_per_epoch=self._data.steps_per_epoch if self._data else None,
            shuffle=bool(given.shuffle) and given.shuffle != "batch",  # That keeps a batch's rows.
            quiet=config.quiet or not given.verbose,
            init_from=None if calls.count else config.init_from,
        )

    def engine(self) -> Engine:
        if self._obstacle:
            raise UsageError(f"Only Keras's own loop could train this call. {self._obstacle}")
        assert self._data
        config = dataclasses.replace(self._config, init_from=None)
        frontend = fit_call.FitFrontend(self._model, self._given, self._data, config, self._group)
        return Runner(frontend, config, {}, strategy=self._group.strategy).engine

    def run(self) -> None:
        if self._config.workdir:
            self._run_in_workdir(self._config.workdir)
        else:
            self._train(self._seeded(seeding.first_index() + self._calls.count), {})
        self._calls.count += 1

    def _run_in_workdir(self, workdir: str) -> None:
        described = record.of_call(self._model, self._given, self._data, self._config)
        call = self._identified(described)
        with self._calls.placed(call, self._group, self._reread) as placement:
            folder = Workdir(workdir).call(placement.number)
            config = dataclasses.replace(
                self._seeded(placement.index),
                workdir=folder.path,
                allow_changes=placement.takes_changes,
            )
            for name, rate in (placement.first_rates or {}).items():
                keras_training.inner(getattr(self._model, name)).learning_rate = rate
            if not (placement.is_new or placement.takes_changes):  # It has been compared already.
                stored = self._group.from_chief(folder.description() or {})
                described = stored.get("params", described)
            taken = {name: Taken() for name in call.identity.by_batches}
            progress = self._train(config, described, taken)
            placement.was_stopped = progress.stopped_under is not None

    def _identified(self, described: Mapping[str, object]) -> Call:
        config = self._config
        settings = {**described, **{name: getattr(config, name) for name in _DECISIVE}}
        settings[SCRIPTS_SEED] = seeding.chosen_seed()
        if layers.batch_norms(self._model):
            settings["batch_norm"] = config.batch_norm
            settings |= runs.norm_groups(self._model, config, self._group.replicas)
        if config.init_from:
            with contextlib.suppress(UsageError):  # A run that has begun no longer needs it.
                settings["init_from"] = init_from.fingerprint(config.init_from)
        with variables.outside_any_strategy(), tf.device(self._group.host):
            identity = runs.of_call(
                self._model, self._given, self._data, settings, seeding.origin(), self._variable
            )
        limits = {"epochs": self._given.epochs, "steps": config.steps}
        return Call(identity, blame.place_of_caller(), limits, index=seeding.first_index())

    def _variable(self, **options: Any) -> tf.Variable:
        """Makes a variable where the run would, with a value that the host has drawn."""
        with tf.device(self._group.host):
            value = options["initial_value"]
            options["initial_value"] = value = value() if callable(value) else value
        if strategy := keras_training.strategy_of(self._model):
            with strategy.scope():
                return tf.Variable(**options)
        is_sharded = self._config.shard_weights and is_worth_sharding(
            tf.TensorShape(np.shape(value))
        )
        with tf.device(self._group.host if is_sharded else self._group.backend.plain_device):
            return tf.Variable(**options)

    def _seeded(self, index: int) -> Config:
        """Returns the config of the call with this `Call.index`, and gives the data its seed."""
        seed = (self._config.seed + index * _SEED_STRIDE) % 2**32
        if self._data and (index or self._data.later_seed is not None):
            self._data.reseed(seed)
            self._data.later_seed = seed if index else None
        return dataclasses.replace(self._config, seed=seed)

    def _reread(self, folder: Workdir, index: int, names: list[str]) -> dict[str, Rereading]:
        assert self._data
        config = self._seeded(index)
        frontend = fit_call.FitFrontend(self._model, self._given, self._data, config, self._group)
        manifest = self._group.from_chief(checkpoint.latest_manifest(folder) or {})
        with variables.outside_any_strategy():
            return frontend.reread(manifest, names)

    def _train(
        self,
        config: Config,
        described: Mapping[str, object],
        taken: Mapping[str, Taken] | None = None,
    ) -> Progress:
        """Trains, resumes or restores the run. `taken` notes the batches of each named data."""
        stored = Workdir(config.workdir).description() if config.workdir else None
        if stored and stored["level"] == Level.KERAS and not self._obstacle:
            self._obstacle = UsageError(f"The run in {config.workdir} began in that loop.")
        callbacks = None if self._obstacle else self._in_our_loop(config, described, taken or {})
        if self._obstacle:
            self._check_fallback(self._obstacle, config)
            given = self._data.arguments_for_keras() if self._data else self._given
            loop = keras_loop.KerasLoop(self._model, given, config, self._group, described)
            progress = loop.run(self._obstacle, callbacks)
            used: int | None = progress.cursor.step
        else:
            assert callbacks
            progress = callbacks.progress
            used = None if progress.cursor.epoch else progress.cursor.position
        if self._data:
            self._data.finish(used, bool(config.workdir), progress.epoch)
        return progress

    def _in_our_loop(
        self, config: Config, described: Mapping[str, object], taken: Mapping[str, Taken]
    ) -> FitCallbacks | None:
        """Notes the obstacle, if our loop fails where Keras's could still take the call."""
        assert self._data
        frontend = fit_call.FitFrontend(self._model, self._given, self._data, config, self._group)
        frontend.note_batches(taken)
        try:
            with variables.outside_any_strategy(), frontend.lending():
                Runner(frontend, config, described, strategy=self._group.strategy).train()
        except Exception as error:
            self._obstacle = error
            if isinstance(error, _FINAL) or not frontend.can_start_over():
                raise
        return frontend.callbacks

    def _check_fallback(self, obstacle: Exception, config: Config) -> None:
        why = fallback.reason_to_refuse(config, self._group)
        if not why and (unsupported := keras_loop.unsupported_settings(config)):
            why = f"that loop cannot follow the config's {' or '.join(unsupported)}"
        if why:
            note = f"Keras's own loop does not train it on one device instead, since {why}."
            if not isinstance(obstacle, UsageError):
                obstacle.add_note(note)
            elif "on one device instead" not in str(obstacle):
                obstacle.args = (f"{obstacle} {note}",)
            raise obstacle


def _group(model: keras.Model, scope: Scope) -> WorkerGroup:
    """Returns the scope's devices, or those of the strategy that the model was made under."""
    of_script = keras_training.strategy_of(model)
    if of_script is None or of_script is scope.group.strategy:
        return scope.group
    group = group_of(strategies.adopt(of_script))
    if group.size != scope.group.size:
        raise UsageError(
            f"The model was made under a {type(of_script).__name__} that does not span the run's "
            f"{scope.group.size} workers. Make it outside any strategy's scope."
        )
    if group.replicas < scope.group.replicas and group.is_chief:
        console.warn(
            f"the model was made under the script's own {strategies.describe(of_script)}, so "
            f"fit uses {group.replicas} of the run's {scope.group.replicas} devices"
        )
    return group
