"""The callbacks of one call of `fit`, with their state as a checkpoint holds it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import draws, keras_passes, keras_training
from dist_train.config import Config
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError
from dist_train.frontend import saving
from dist_train.frontend.callback_states import CallbackStates, runs_users_code
from dist_train.frontend.left_files import LeftFiles
from dist_train.host import python_draws
from dist_train.storage import files
from dist_train.training import plain_data
from dist_train.training.frontend import ResumePoint
from dist_train.training.listener import ListenerState
from dist_train.training.read_files import ReadFiles

Callback: TypeAlias = keras.callbacks.Callback
_stock = keras.callbacks
_ONLY_WRITE = {_stock.CSVLogger, _stock.ModelCheckpoint, _stock.TensorBoard}
_ONLY_WRITE |= {_stock.ProgbarLogger, _stock.RemoteMonitor}


class CallbackGroup:
    """Calls them on every worker, except Keras's own writers, which run on the chief alone.

    Attributes:
        all: The given callbacks, and then those that Keras adds.
        has_begun: Whether they have had `on_train_begin` in this process, and no `on_train_end`.
        has_failed: Whether one of them has raised an exception.
        has_drawn: Whether one of them has drawn from a global random generator.
        is_stored: Whether the run has a workdir.
        states: What they have changed, by the time of a checkpoint.

    Args:
        saved_elsewhere: Variables that a checkpoint holds, besides the model's.
        is_rebuilt: Whether new callbacks may have to go on from these, even without a workdir.
        runs_in_keras: Whether Keras's own loop trains. Its steps may then keep state in Python, and
            the stored state is loaded only by `begin` or `skip`.
    """

    def __init__(
        self,
        model: keras.Model,
        callbacks: object,
        params: Mapping[str, object],
        workers: WorkerGroup,
        resume_point: ResumePoint,
        config: Config,
        is_rebuilt: bool = False,
        saved_elsewhere: Collection[object] = (),
        runs_in_keras: bool = False,
    ) -> None:
        self.model, self._params, self._is_chief = model, dict(params), workers.is_chief
        self.all, self._workers = listed(callbacks), workers
        if not self.of_kind(_stock.History):
            self.all.append(_stock.History())
        wants_bar = params["verbose"] != 0 and not isinstance(callbacks, _stock.CallbackList)
        if wants_bar and not self.of_kind(_stock.ProgbarLogger):
            self.all.append(_stock.ProgbarLogger())
        model.history = self.of_kind(_stock.History)[-1]
        self.has_begun = self.has_failed = False
        self._stored, self._files = resume_point.stored, None
        self.has_drawn = bool(self._stored.get("has_drawn"))
        self._read = ReadFiles(self._stored.get("read_files", {}))
        followed = {_key(self.all, n): each for n, each in enumerate(self.all)}
        self.is_stored = bool(config.workdir)
        followed = followed if self.is_stored or is_rebuilt else {}
        self.states = CallbackStates(
            model, followed, saved_elsewhere, runs_in_keras and self.is_stored
        )
        if config.workdir and workers.is_chief:
            self._files = LeftFiles(config.workdir, config.keep_checkpoints)
            self._files.put_back(self._stored.get("files", {}))
        arrays = resume_point.tensors.items()
        self._tensors = {name: v for name, v in arrays if name.startswith(plain_data.PREFIX)}
        if not runs_in_keras:
            self.load_state()

    def of_kind(self, kind: type) -> list[Callback]:
        return [callback for callback in self.all if isinstance(callback, kind)]

    def wanting(self, *methods: str) -> list[Callback]:
        """Returns the callbacks that use one of `methods`, apart from progress bars."""
        return [callback for callback in self.all if _uses(callback, methods)]

    def notify(self, callbacks: Sequence[Callback], event: str, *arguments: object) -> None:
        with self.writing_on_chief(callbacks, event) as told, self._noting_effects(told):
            for callback in told:
                if event.endswith(("batch_begin", "batch_end")):  # Keras names this argument.
                    getattr(callback, event)(arguments[0], logs=arguments[1])
                else:
                    getattr(callback, event)(*arguments)

    @contextlib.contextmanager
    def writing_on_chief(
        self, callbacks: Sequence[Callback], event: str = ""
    ) -> Iterator[list[Callback]]:
        """Yields those of `callbacks` that this worker calls, and watches the files they write."""

        def only_writes(callback: Callback) -> bool:
            if type(callback) is _stock.BackupAndRestore:  # Every worker reads its backup.
                return event not in ("set_model", "set_params", "on_train_begin")
            return type(callback) in _ONLY_WRITE

        try:
            with saving.atomic_among(self._workers.size), self.watching_files():
                yield [each for each in callbacks if self._is_chief or not only_writes(each)]
        except BaseException:
            self.has_failed = True
            raise

    def watching_files(self) -> contextlib.ExitStack:
        return self._files.watching() if self._files else contextlib.ExitStack()

    def begin(self, params: Mapping[str, object] | None = None) -> None:
        """Calls `on_train_begin`, as each process must. A resumed run then restores its state."""
        self.has_begun, self.model.stop_training = True, False
        self.notify(self.all, "set_model", self.model)
        self.notify(self.all, "set_params", params or self._params)
        logs: dict[str, object] = {}
        for n, callback in enumerate(self.all):
            with self._keeping_rows(callback, self._stored.get("sizes", {}).get(_key(self.all, n))):
                self.notify([callback], "on_train_begin", logs)
        self.states.note_beginning()
        self.load_state()

    def skip(self) -> None:
        """Gives the callbacks their model and parameters, in a call that is only restored."""
        told = [each for each in self.all if not isinstance(each, _stock.TensorBoard)]  # It writes.
        self.notify(told, "set_model", self.model)
        self.notify(told, "set_params", self._params)
        self.load_state()

    def end(self, logs: Mapping[str, object]) -> None:
        self.notify(self.all, "on_train_end", dict(logs))
        self.note_end()

    def note_end(self) -> None:
        self.states.note_end()
        self._tensors = {}
        self._stored = self.save(self._tensors)  # For a run that is extended.
        self.has_begun = False

    def restored_epoch(self) -> int | None:
        """Returns the epoch at which `BackupAndRestore` has told `fit` to go on."""
        epoch = keras_training.restored_epoch(self.model)
        if self.of_kind(_stock.BackupAndRestore) and np.ptp(self._workers.gather([epoch or 0])):
            raise UsageError(
                "The workers see different backups of BackupAndRestore. Put its backup_dir on "
                "storage that they share."
            )
        return epoch

    def save(self, tensors: dict[str, np.ndarray]) -> ListenerState:
        sizes = dict(self._stored.get("sizes", {}))
        for n, callback in enumerate(self.all):
            if isinstance(callback, _stock.CSVLogger) and self.has_begun and self._is_chief:
                sizes[_key(self.all, n)] = len(files.read(callback.filename))
        written = self._files.keep() if self._files else {}
        return {
            **self.states.save(tensors),
            "sizes": sizes,
            "files": written,
            "has_drawn": self.has_drawn,
            "read_files": self._read.to_json() | dict.fromkeys(written),
        }

    def load_state(self, with_model: bool = True) -> None:
        """Puts back what the callbacks had changed by the checkpoint."""
        self.states.load(self._stored, self._tensors, with_model)

    @contextlib.contextmanager
    def _noting_effects(self, callbacks: Sequence[Callback]) -> Iterator[None]:
        if not any(map(runs_users_code, callbacks)):
            yield
            return
        with (
            python_draws.exclusive(),
            self._read.watching() if self._files else contextlib.nullcontext(),
        ):
            before = None if self.has_drawn else draws.position()
            yield
            self.has_drawn = before is None or before != draws.position()

    @contextlib.contextmanager
    def _keeping_rows(self, logger: Callback, size: int | None) -> Iterator[None]:
        """Makes a `CSVLogger` continue after the rows that it had written by the checkpoint."""
        if size is None or not self._is_chief or not files.exists(logger.filename):
            yield
            return
        if not logger.append:
            files.write(logger.filename, files.read(logger.filename)[:size])
        elif self._files:
            self._files.spare_rows_after(logger.filename, size)
        appends, logger.append = logger.append, True
        yield
        logger.append = appends


def listed(callbacks: object) -> list[Callback]:
    """Flattens the `callbacks` argument of `fit` into a new list."""
    if isinstance(callbacks, _stock.CallbackList):
        callbacks = callbacks.callbacks
    found = tf.nest.flatten(callbacks) if callbacks else []
    for callback in found:
        if not hasattr(callback, "set_model"):
            raise UsageError(f"callbacks takes Keras callbacks, and {callback!r} is not one.")
    return list(found)


@contextlib.contextmanager
def used_once(callbacks: object) -> Iterator[None]:
    """Leaves the callbacks as an unbroken call would, however a resumed one ends."""
    try:
        yield
    finally:
        for logger in (each for each in listed(callbacks) if isinstance(each, _stock.CSVLogger)):
            logger.append_header |= not logger.append  # A resume has had it leave the header out.


def _key(callbacks: list[Callback], position: int) -> str:
    kinds = [type(callback).__name__ for callback in callbacks]
    return f"{kinds[position]}.{kinds[:position].count(kinds[position])}"


def _uses(callback: Callback, methods: tuple[str, ...]) -> bool:
    """Returns whether a callback does anything in one of `methods`.

    Some of Keras's own callbacks define batch methods that only certain settings turn on.
    """
    base = Callback
    if isinstance(callback, _stock.ModelCheckpoint) and callback.save_freq == "epoch":
        base = _stock.ModelCheckpoint
    elif isinstance(callback, _stock.BackupAndRestore) and callback.save_freq == "epoch":
        base = _stock.BackupAndRestore
    elif isinstance(callback, _stock.TensorBoard) and not keras_training.logs_batches(callback):
        base = _stock.TensorBoard
    elif isinstance(callback, _stock.ProgbarLogger):
        base = _stock.ProgbarLogger
    is_foreign = not isinstance(
        callback, _stock.Callback
    )  # Such as a mock, which has the same methods.
    return is_foreign or bool(keras_passes.overrides(callback, *methods, base=base))
