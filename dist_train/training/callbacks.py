"""Gives Keras callbacks the events of `fit`, in its order and with its logs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import collectives, keras_passes, keras_training
from dist_train.engine.engine import Engine
from dist_train.engine.evaluator import AroundBatch
from dist_train.errors import UsageError
from dist_train.storage import files
from dist_train.storage.progress import Progress
from dist_train.task import FitCall
from dist_train.training import callback_state, chief_only
from dist_train.training.callback_state import CallbackState
from dist_train.training.notices import Notices

_stock = keras.callbacks
_OF_BATCHES = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_OF_TEST_BATCHES = ("on_test_batch_begin", "on_test_batch_end")
_ONLY_WRITE = (_stock.CSVLogger, _stock.ProgbarLogger, _stock.RemoteMonitor, _stock.TensorBoard)


class Callbacks:
    """The events of a run, for a task that has no compiled model and so nobody to tell.

    Attributes:
        watch_evaluations: Whether an evaluation must run to its end once they have seen it begin.
    """

    watch_evaluations = False

    def before_updates(self, count: int) -> int:
        """Returns how many of the `count` updates may be made before the next event."""
        return count

    def after_updates(self, overflowed: bool) -> None:
        """`overflowed` is whether one of them was skipped as not finite, with no loss scale."""

    def evaluate(self, score: Callable[[AroundBatch | None], Any]) -> Any:
        return score(None)

    def end_epoch(self) -> None:
        """Comes after the epoch's evaluation."""

    def end(self) -> bool:
        """The run is complete. Returns whether that is news."""
        return False

    @property
    def ask_to_stop(self) -> bool:
        return False

    def save(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return {}


class KerasCallbacks(Callbacks):
    """A compiled model's. Every worker calls them, and only the chief's can write files.

    Args:
        stored: What `save` returned, with its `tensors`.
    """

    def __init__(
        self,
        engine: Engine,
        progress: Progress,
        notices: Notices,
        stored: Mapping[str, Any],
        tensors: dict[str, Any],
    ) -> None:
        self._engine, self._progress, self._notices = engine, progress, notices
        self._task = task = engine.built.task
        self._model, self._is_chief = task.model, engine.group.is_chief
        self._verbose = task.verbose if isinstance(task, FitCall) else 0
        self._first_epoch = task.initial_epoch if isinstance(task, FitCall) else 0
        given = listed(task.callbacks)
        for kind, is_wanted in ((_stock.History, True), (_stock.ProgbarLogger, self._verbose)):
            given += [kind()] * bool(is_wanted and not any(isinstance(c, kind) for c in given))
        self._all = given
        self._states = {_key(given, n): CallbackState(each) for n, each in enumerate(given)}
        self._bars = [each for each in given if isinstance(each, _stock.ProgbarLogger)]
        self._of_batches = [each for each in given if _wants_batches(each, _OF_BATCHES)]
        self._of_test_batches = [each for each in given if _wants_batches(each, _OF_TEST_BATCHES)]
        self.watch_evaluations = any(
            _changes(each, _stock.Callback, "on_test_begin")
            for each in given
            if each not in self._bars
        )
        epochs = self._first_epoch + (engine.config.epochs or 1)
        steps = engine.config.steps_per_epoch or engine.pipeline.updates_per_epoch
        self._params = {"verbose": self._verbose, "epochs": epochs, "steps": steps}
        self._stored, self._tensors = stored, tensors
        self._has_begun = False
        # Whether the epoch has begun, how many have seen it end, its logs, and whether all is over.
        self._at: dict[str, Any] = {"open": False, "told": 0, "logs": {}, "ended": False}
        self._at |= callback_state.decode(stored["at"], tensors) if stored else {}
        self._model.stop_training = progress.stopped_under is not None
        self._model.history = next(each for each in given if isinstance(each, _stock.History))
        self._load()

    @property
    def ask_to_stop(self) -> bool:
        return bool(self._model.stop_training)

    def before_updates(self, count: int) -> int:
        self._at["ended"] = False
        self._begin()
        if not self._at["open"]:
            self._engine.metrics.take()
            self._tell(self._all, "on_epoch_begin", self._epoch, {})
            self._at |= {"open": True, "logs": {}}
        self._tell(self._of_batches, "on_train_batch_begin", self._batches, {})
        return self._model.steps_per_execution if self._of_batches else count

    def after_updates(self, overflowed: bool) -> None:
        if self._of_batches or self._verbose in (1, "auto"):
            logs = self._logs(training=True) | ({"loss": float("nan")} if overflowed else {})
            self._tell(self._of_batches + self._bars, "on_train_batch_end", self._batches - 1, logs)
        else:
            self._tell(self._bars, "on_train_batch_end", self._batches - 1, {})

    def evaluate(self, score: Callable[[AroundBatch | None], Any]) -> Any:
        def around(batch: int, run: Callable[[], None]) -> None:
            self._tell(self._of_test_batches, "on_test_batch_begin", batch, {})
            run()
            self._tell(self._of_test_batches, "on_test_batch_end", batch, self._logs(False))

        self._begin()
        self._tell(self._all, "on_test_begin", {})
        scores = score(around if self._of_test_batches else None)
        if scores is not None:
            logs = _as_keras(self._engine.last_logs)
            self._tell(self._all, "on_test_end", dict(logs))
            if self._progress.epoch_began == self._progress.cursor.step:
                self._at["logs"] = {f"val_{name}": value for name, value in logs.items()}
        return scores

    def end_epoch(self) -> None:
        """A callback that fails is the first to be called when the run goes on."""
        self._begin()
        if not self._at["told"]:
            self._at["logs"] = self._logs(training=True) | self._at["logs"]
        for callback in self._all[self._at["told"] :]:
            self._tell([callback], "on_epoch_end", self._epoch - 1, self._at["logs"])
            self._at["told"] += 1
        self._at |= {"open": False, "told": 0}

    def end(self) -> bool:
        if self._at["ended"]:
            return False
        self._begin()
        optimizer = self._model.optimizer
        if self._progress.cursor.step and optimizer is not None and optimizer.built:
            with self._calling():
                optimizer.finalize_variable_values(self._model.trainable_weights)
        self._tell(self._all, "on_train_end", self._at["logs"])
        self._at["ended"], self._tensors = True, {}
        self._stored = self.save(self._tensors)  # For a run that is extended.
        self._has_begun = False
        return True

    def save(self, tensors: dict[str, Any]) -> dict[str, Any]:
        states = {key: state.save(tensors) for key, state in self._states.items()}
        sizes = dict(self._stored.get("sizes", {}))
        for (key, state), callback in zip(self._states.items(), self._all, strict=True):
            if isinstance(callback, _stock.CSVLogger) and self._has_begun and self._is_chief:
                sizes[key] = len(files.read(callback.filename))
            if state.lost and not isinstance(callback, _ONLY_WRITE):
                self._notices.warn(
                    f"the callback {type(callback).__name__} has state in {', '.join(state.lost)} "
                    "that a checkpoint cannot hold, so a resumed run starts that anew. Keep it in "
                    "numbers, text, arrays, lists and dicts"
                )
        at = {**self._at, "logs": {n: _plain(v) for n, v in self._at["logs"].items()}}
        return {"at": callback_state.encode(at, tensors), "states": states, "sizes": sizes}

    @property
    def _epoch(self) -> int:
        return self._first_epoch + self._progress.epoch

    @property
    def _batches(self) -> int:
        return self._progress.cursor.step - self._progress.epoch_began

    def _begin(self) -> None:
        """`on_train_begin` comes in each process. A resumed run's state then replaces its work."""
        if self._has_begun:
            return
        self._has_begun, self._model.stop_training = True, False
        self._tell(self._all, "set_model", self._model)
        self._tell(self._all, "set_params", self._params)
        for key, callback in zip(self._states, self._all, strict=True):
            with self._keeping_rows(callback, self._stored.get("sizes", {}).get(key)):
                self._tell([callback], "on_train_begin", {})
        self._load()
        if self._at["open"]:
            self._tell(self._bars, "on_epoch_begin", self._epoch - (not self._batches), {})

    def _load(self) -> None:
        for key, state in self._stored.get("states", {}).items():
            if key in self._states and not key.startswith("ProgbarLogger"):
                self._states[key].load(state, self._tensors)

    @contextlib.contextmanager
    def _keeping_rows(self, logger: Any, size: int | None) -> Iterator[None]:
        """Has a `CSVLogger` go on after the rows that it had written by the checkpoint."""
        if size is None or not self._is_chief or not files.exists(logger.filename):
            yield
            return
        files.write(logger.filename, files.read(logger.filename)[:size])
        appends, logger.append = logger.append, True
        yield
        logger.append = appends

    def _logs(self, training: bool) -> dict[str, Any]:
        metrics = self._engine.metrics
        return _as_keras(metrics.logs(metrics.values(), training))

    def _tell(self, callbacks: list[Any], event: str, *arguments: Any) -> None:
        if told := [c for c in callbacks if self._is_chief or type(c) not in _ONLY_WRITE]:
            with self._calling():
                for callback in told:
                    getattr(callback, event)(*arguments)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """Outside the strategy's scope, a write to a variable reaches all of its copies."""
        family = keras_training.family(self._model.optimizer) if self._model.optimizer else []
        with (
            collectives.local_updates(family),
            contextlib.nullcontext() if self._is_chief else chief_only.writes_dropped(),
        ):
            yield


def listed(callbacks: Any) -> list[Any]:
    """Callbacks as `fit` takes them, in a new list. Those that cannot work here are refused."""
    if isinstance(callbacks, _stock.CallbackList):
        callbacks = callbacks.callbacks
    found = tf.nest.flatten(callbacks) if callbacks else []
    for callback in found:
        if not isinstance(callback, _stock.Callback):
            raise UsageError(f"callbacks takes Keras callbacks, and {callback!r} is not one.")
        if isinstance(callback, _stock.BackupAndRestore):
            raise UsageError(
                "BackupAndRestore would resume the run a second way. Remove it, and set a workdir, "
                "which also keeps the place in the data and the other callbacks' state."
            )
    return list(found)


def _key(callbacks: list[Any], position: int) -> str:
    kinds = [type(callback).__name__ for callback in callbacks]
    return f"{kinds[position]}.{kinds[:position].count(kinds[position])}"


def _changes(callback: Any, base: type, *methods: str) -> bool:
    return bool(keras_passes.overrides(callback, *methods, base=base))


def _wants_batches(callback: Any, methods: tuple[str, ...]) -> bool:
    """Some of Keras's own have these methods, and use them only with certain settings."""
    if isinstance(callback, _stock.ModelCheckpoint) and callback.save_freq == "epoch":
        return _changes(callback, _stock.ModelCheckpoint, *methods)
    if isinstance(callback, _stock.TensorBoard) and not keras_training.logs_batches(callback):
        return _changes(callback, _stock.TensorBoard, *methods)
    is_bar = isinstance(callback, _stock.ProgbarLogger)
    return not is_bar and _changes(callback, _stock.Callback, *methods)


def _as_keras(logs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.array(v, "float32") if isinstance(v, list) else v for name, v in logs.items()}


def _plain(log: Any) -> Any:
    """A callback may add anything to the logs."""
    return log if isinstance(log, int | float | np.ndarray | np.generic | tf.Tensor) else str(log)
