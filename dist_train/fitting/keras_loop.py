"""The last level: Keras's own `fit` on one device, with a run's records and checkpoints."""

import contextlib
import copy
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import keras_training, variables
from dist_train.compat.patching import wrapped
from dist_train.config import FIELDS, Config
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import Interrupted, UsageError
from dist_train.fitting.keras_data import KerasData
from dist_train.frontend import fallback
from dist_train.frontend.callback_group import CallbackGroup
from dist_train.frontend.fit_arguments import FitArguments
from dist_train.frontend.fit_callbacks import FitCallbacks
from dist_train.host import console, heartbeat, signals
from dist_train.inspection import blame, levels
from dist_train.inspection.levels import Level, Uncuttable
from dist_train.model import paths
from dist_train.storage.checkpoint import Checkpoint
from dist_train.storage.identity import in_words
from dist_train.storage.progress import Progress
from dist_train.storage.timings import Cause
from dist_train.task import loading
from dist_train.training import plain_data
from dist_train.training.frontend import ResumePoint
from dist_train.training.notices import Notices
from dist_train.training.run_files import Description, RunFiles
from dist_train.training.saving import Snapshot

_OF_OUR_LOOP = ["init_from", "patience", "eval_every", "monitor", "profile_steps"]
_OF_OUR_LOOP += ["shard_optimizer", "shard_weights", "recompute"]
_BEFORE_END = "before_end/"  # Weights that the end has changed. An extension goes on from these.


def unsupported_settings(config: Config) -> list[str]:
    chosen = [name for name in _OF_OUR_LOOP if getattr(config, name) != FIELDS[name].default]
    return chosen + ["trim_padding"] * (config.trim_padding is True)


class KerasLoop(keras.callbacks.Callback):
    """Calls Keras's `fit`, with itself as the last callback, to record, save and stop the run."""

    def __init__(
        self,
        model: keras.Model,
        given: FitArguments,
        config: Config,
        group: WorkerGroup,
        record: Mapping[str, object],
    ) -> None:
        super().__init__()
        self._trained, self._given, self._config, self._workers = model, given, config, group
        self._record, self._files = dict(record), RunFiles(config, group)
        self._used: dict[int, tf.Variable] = {}  # The variables that a step reads or writes.
        self._watch, self._notices = contextlib.ExitStack(), Notices(group.is_chief, config.quiet)
        self._data = KerasData(model, given, self._note_use, bool(config.workdir))
        self._latest: dict[str, tf.Tensor] = {}  # The variables at the last epoch's end.
        self._unsaved: Callable[[], None] | None = None
        self._has_updated = self._was_traced_again = False
        self._first_function: object = None

    def run(self, obstacle: Exception, begun: FitCallbacks | None) -> Progress:
        """Trains to the end, or restores a run that has ended. Returns how far it has got.

        Args:
            obstacle: Why our own loop cannot.
            begun: The callbacks, if our loop has told them of the start already.
        """
        stored = self._files.load()
        stored = stored if stored and stored.manifest["level"] == Level.KERAS else None
        manifest = stored.manifest if stored else {}
        self._progress = Progress.from_json(manifest["progress"]) if stored else Progress()
        was_stopped = self._progress.stopped_under == [self._config.steps, self._config.epochs]
        is_finished = manifest.get("ended") and (was_stopped or self._epochs_left <= 0)
        if stored and is_finished:
            self._read_finished(stored)
        resume_point = ResumePoint(
            self._progress, manifest.get("callbacks", {}), stored.tensors if stored else {}
        )
        given = self._given
        params = {"verbose": given.verbose, "epochs": given.epochs, "steps": manifest.get("steps")}
        self._callbacks = (
            begun.group
            if begun
            else CallbackGroup(
                self._trained,
                given.callbacks,
                params,
                self._workers,
                resume_point,
                self._config,
                saved_elsewhere=self._data.loaders,
                runs_in_keras=True,
            )
        )
        if manifest.get("was_traced_again"):  # Otherwise the step keeps its first trace's values.
            self._was_traced_again = True
            self._callbacks.load_state()
        if stored and is_finished:
            self._callbacks.skip()
            self._restore(stored)
            return self._progress
        source = getattr(sys.modules["__main__"], "__file__", None)
        described = Description(
            loading.CALL_OF_FIT, self._record, source, Level.KERAS, self._progress
        )
        self._files.set_status(step=self._progress.cursor.step, finished=False)
        with signals.deferred(), self._files.running(described), self._watch:
            try:
                self._fit(
                    stored, _message(obstacle, self._workers), begun.events_sent if begun else []
                )
                self._snapshot(has_ended=True)
            finally:
                self._save()
                self._files.saver.finish()
            self._files.set_status(finished=True)
        return self._progress

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        if self._config.workdir:
            self._data.begin_epoch()

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        self._first_function = self._first_function or self._trained.train_function
        self._was_traced_again |= self._first_function is not self._trained.train_function
        if not self._used and self._config.workdir:
            self._watch.enter_context(variables.watching(self._note_use))

    def on_train_batch_end(self, batch: int, logs: Mapping[str, object] | None = None) -> None:
        self._progress.cursor.move(self._trained.steps_per_execution, 1, ended=False)
        self._files.lap(Cause.UPDATES if self._has_updated else Cause.START_UP)
        self._files.set_status(step=self._progress.cursor.step)
        self._has_updated = True
        heartbeat.note_progress()
        if self._config.steps is not None and self._progress.cursor.step >= self._config.steps:
            self._trained.stop_training = True
        if self._trained.stop_training:  # The epoch's end, and the call's, come next.
            return
        is_stopped, every = signals.stop_requested.is_set(), self._config.checkpoint_every
        is_due = every and self._progress.cursor.step % every < self._trained.steps_per_execution
        if is_stopped or is_due or self._files.saver.is_overdue():
            self._snapshot(has_ended=False, logs=logs)
            self._save()
        if is_stopped:
            signals.stop_requested.clear()
            resumable = " Run again to resume." if self._config.workdir else ""
            console.say(f"Stopped at step {self._progress.cursor.step}.{resumable}")
            raise Interrupted

    def on_test_batch_end(self, batch: int, logs: object = None) -> None:
        self._files.lap(Cause.EVALUATION)
        heartbeat.note_progress()

    def on_epoch_end(self, epoch: int, logs: Mapping[str, object] | None = None) -> None:
        progress = self._progress
        progress.cursor.epoch, progress.cursor.position = epoch + 1 - self._given.initial_epoch, 0
        numbers = {n: float(v) for n, v in (logs or {}).items() if isinstance(v, int | float)}
        of_eval = {n.removeprefix("val_"): v for n, v in numbers.items() if n.startswith("val_")}
        of_train = {n: v for n, v in numbers.items() if not n.startswith("val_")}
        for split, values in (("train", of_train), ("eval", of_eval)):
            if values:
                place = {"step": progress.cursor.step, "epoch": progress.epoch, "split": split}
                self._files.record({**values, **place, "time": time.time()})
                progress.records += 1
        if self._trained.stop_training:  # What follows is part of this epoch's work.
            progress.stopped_under = [self._config.steps, self._config.epochs]
            return
        self._snapshot(has_ended=False)
        if self._files.saver.is_overdue():
            self._save()

    @property
    def _epochs_left(self) -> int:
        return (self._config.epochs or 0) - self._progress.epoch

    def _fit(self, stored: Checkpoint | None, message: str, told: list[str]) -> None:
        given, group, model = self._given, self._callbacks, self._trained
        stop_watching = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: self._watch.close()
        )
        callbacks = [stop_watching, *group.all, self]
        if isinstance(given.callbacks, keras.callbacks.CallbackList):  # Keras takes it as it is.
            callbacks, listed = copy.copy(given.callbacks), callbacks
            callbacks.callbacks = listed

        def tell(
            event: str,
            original: Callable[..., None],
            listed: keras.callbacks.CallbackList,
            *rest: object,
        ) -> None:
            if self not in listed.callbacks:
                return original(listed, *rest)
            if event == "on_epoch_begin" and stored and self._progress.cursor.position:
                self._assign(stored, goes_on=True)  # Keras has just reset the metrics.
                group.load_state()
                bars = group.of_kind(keras.callbacks.ProgbarLogger)
                return group.notify(bars, event, *rest)
            if event in told:
                return told.remove(event)
            if event != "on_train_begin":
                return original(listed, *rest)
            every, listed.callbacks = listed.callbacks, []
            original(listed, *rest)  # The list counts its beginnings and ends.
            listed.callbacks = every
            # Keras has accepted the arguments by now, so the message is not in an error's way.
            console.warn(message)
            self._files.mark("notice", self._progress.cursor.step, text=f"warning: {message}")
            of_callbacks = functools.partial(group.load_state, with_model=False)
            if stored and not self._data.catch_up(epochs[0], self._progress, stored, of_callbacks):
                self._notices.warn(
                    "the data shares a global random generator with the callbacks or the "
                    "validation data, so under Keras's own loop it goes on in another order than "
                    "it would have"
                )
            self._progress.stopped_under = None
            if not group.has_begun:
                group.begin(getattr(listed, "params", None))
            if stored:
                self._restore(stored, goes_on=True)
                keras_training.start_at_epoch(model, None)

        with group.watching_files() as stack, keras_training.noting_epochs() as epochs:
            for event in dict.fromkeys(("on_train_begin", "on_epoch_begin", *told)):
                wrapper = functools.partial(tell, event)
                stack.enter_context(wrapped(keras.callbacks.CallbackList, event, wrapper))
            if stored and self._progress.cursor.position:
                logs = plain_data.decode(stored.manifest["logs"], stored.tensors)
                stack.enter_context(keras_training.with_earlier_logs(logs))
            first = given.initial_epoch + self._progress.epoch
            changes = {"callbacks": callbacks, "initial_epoch": first}
            keras_training.keras_fit(model, **vars(given) | changes)

    def _read_finished(self, stored: Checkpoint) -> None:
        with keras_training.noting_epochs() as epochs:
            begin = keras.callbacks.LambdaCallback(
                on_train_begin=lambda _: self._data.catch_up(epochs[0], self._progress, stored)
            )
            no_epochs = {"epochs": 0, "initial_epoch": 0, "verbose": 0, "callbacks": [begin]}
            keras_training.keras_fit(self._trained, **vars(self._given) | no_epochs)

    def _note_use(self, variable: tf.Variable) -> None:
        self._used[id(variable)] = variable

    def _variables(self) -> dict[str, tf.Variable]:
        model = self._trained
        named = {f"model/{path}": paths.backing(v) for path, v in paths.weights(model).items()}
        for name, held in vars(model).items():
            if isinstance(held, keras.optimizers.Optimizer):
                slots = (v for member in keras_training.family(held) for v in member.variables)
                named |= {f"optimizer/{name}/{n}": v.value for n, v in enumerate(slots)}
        known = set(map(id, named.values()))
        others = [
            v for v in self._used.values() if id(v) not in known and variables.stands_alone(v)
        ]
        return named | {
            f"other/{n}": v for n, v in enumerate(sorted(others, key=variables.creation_order))
        }

    def _restore(self, stored: Checkpoint, goes_on: bool = False) -> None:
        self._assign(stored, goes_on)
        self._data.restore_draws(stored)
        self._name_lost_state("the checkpoint does not hold {}, which starts afresh")

    def _assign(self, stored: Checkpoint, goes_on: bool) -> None:
        found = self._variables()
        here = {name: tuple(variable.shape) for name, variable in found.items()}
        others = plain_data.PREFIX, _BEFORE_END
        there = {n: v.shape for n, v in stored.tensors.items() if not n.startswith(others)}
        if here != there:
            name = min(name for name, _ in here.items() ^ there.items())
            raise UsageError(
                f"The model no longer has what {stored.path} holds: {name} was "
                f"{there.get(name, 'absent')}, and is {here.get(name, 'absent')}. "
                "Use another workdir."
            )
        for name, variable in found.items():
            key = _BEFORE_END + name if goes_on and _BEFORE_END + name in stored.tensors else name
            variable.assign(np.asarray(stored.tensors[key], variable.dtype.as_numpy_dtype))

    def _name_lost_state(self, message: str) -> None:
        if lost := self._callbacks.states.lost + self._data.lost:
            self._notices.warn(message.format(in_words(lost)))

    def _snapshot(self, has_ended: bool, logs: Mapping[str, object] | None = None) -> None:
        """Keeps the state of this moment until a checkpoint is due, or the run is stopped."""
        if not self._config.workdir:
            return
        with tf.device("/CPU:0"):
            tensors = {name: tf.identity(variable) for name, variable in self._variables().items()}
        arrays: dict[str, np.ndarray] = {}
        of_data = self._data.save(arrays, is_in_epoch=bool(self._progress.cursor.position))
        earlier = self._latest
        if not self._progress.cursor.position:
            self._latest = tensors
        if has_ended:
            self._callbacks.note_end()
            for name, value in () if self._progress.stopped_under else earlier.items():
                if name.startswith("model/") and not np.array_equal(value, tensors[name]):
                    arrays[_BEFORE_END + name] = value.numpy()
        kinds = float, str, bytes, np.ndarray, tf.Tensor
        plain_logs = {name: v for name, v in (logs or {}).items() if isinstance(v, kinds)}
        manifest = {
            "level": Level.KERAS,
            "ended": has_ended,
            "was_traced_again": self._was_traced_again
            or self._first_function not in (None, self._trained.train_function),
            "steps": self.params and self.params.get("steps"),
            "progress": dataclasses.asdict(self._progress),
            "callbacks": self._callbacks.save(arrays),
            "logs": plain_data.encode(plain_logs, arrays),
            **of_data,
        }
        self._name_lost_state("a checkpoint cannot hold {}, so a resume starts it afresh")
        step, saver = self._progress.cursor.step, self._files.saver
        self._unsaved = lambda: saver.save(
            saver.next_name(step), Snapshot(step, tensors, arrays, manifest)
        )

    def _save(self) -> None:
        save, self._unsaved = self._unsaved, None
        if save:
            save()


def _message(obstacle: Exception, group: WorkerGroup) -> str:
    start = f"Keras's own loop trains this model on one device{fallback.idle(group.replicas)}"
    if isinstance(obstacle, Uncuttable):
        return f"{start}, since {obstacle.cause}. To cut a batch: {obstacle.edit}"
    line = blame.of_error(obstacle) or blame.of_caller()
    where = f" ({line})" if line else ""
    if isinstance(obstacle, UsageError):
        return f"{start}{where}. {str(obstacle).rstrip('.')}"
    return f"{start}, since ours fails on it{where}: {levels.summary(obstacle)}"
