"""Brings the data of Keras's own `fit` to a stored place, by reading it again."""

import pickle
from collections.abc import Callable

import keras
import tensorflow as tf

from dist_train.compat import draws, keras_training, variables
from dist_train.data import own_loops
from dist_train.host import heartbeat
from dist_train.storage.checkpoint import Checkpoint
from dist_train.storage.progress import Progress
from dist_train.training import plain_data

_OF_PYTHON = "python", "numpy", "supply"  # The generators that a loader may draw from.


class KerasData:
    """Notes what decides each epoch's order, and repeats those epochs for a resume.

    Args:
        has_position: False for arrays, whose ended epochs need not be read to get past them.
        note_use: Is given each variable that a step reads or writes.
    """

    def __init__(
        self, model: keras.Model, has_position: bool, note_use: Callable[[tf.Variable], None]
    ) -> None:
        self._model, self._has_position, self._note_use = model, has_position, note_use
        self._passes: list[int] = []  # The count of `own_loops` when each epoch began.
        self._draws: object = None  # The global generators when the last one began.
        self._in_use: list[str] = []
        self._steps = 0

    def begin_epoch(self) -> None:
        self._passes.append(own_loops.passes[own_loops.IN_FIT])
        self._draws = draws.plain_state()

    def save(self, tensors: plain_data.Tensors) -> dict[str, object]:
        """Returns its part of a checkpoint's manifest, and adds arrays to `tensors`."""
        return {
            "passes": [*self._passes, own_loops.passes[own_loops.IN_FIT]],
            "epoch_draws": plain_data.encode(self._draws, tensors),
            "draws": plain_data.encode(draws.plain_state(), tensors),
        }

    def catch_up(
        self, epochs: keras_training.Epochs, progress: Progress, stored: Checkpoint
    ) -> bool:
        """Moves shuffles, loaders and generators on. Keras's next pass goes on in an open epoch.

        Returns whether the data has drawn from the global generators as it did the first time.
        """
        before, counts = _of_python(), stored.manifest.get("passes", [])
        for epoch in range(progress.epoch):
            self._begin_again(counts[epoch:])
            most = progress.cursor.step - self._steps if progress.stopped_under else None
            self._read(epochs, most, self._has_position)
        reached, steps = _of_python(), progress.cursor.position
        if then := stored.manifest["epoch_draws" if steps else "draws"]:
            draws.set_plain_state(plain_data.decode(then, stored.tensors))
        at_epoch = _of_python()
        if steps:
            self._begin_again(counts[progress.epoch :])
            self._read(epochs, steps, takes_batches=True)
            keras_training.continue_pass(epochs)
            self._in_use = [name for name, now in _of_python().items() if now != at_epoch[name]]
        if counts:
            own_loops.passes[own_loops.IN_FIT] = counts[-1]
        return reached in (before, at_epoch)

    def restore_draws(self, stored: Checkpoint) -> None:
        """Leaves out a generator that the open epoch uses, whose stored state was read ahead."""
        if state := stored.manifest["draws"]:
            draws.set_plain_state(plain_data.decode(state, stored.tensors), leaving=self._in_use)

    def _begin_again(self, counts: list[int]) -> None:
        if counts:  # Format 3 has none.
            own_loops.passes[own_loops.IN_FIT] = counts[0]
        self.begin_epoch()

    def _read(self, epochs: keras_training.Epochs, most: int | None, takes_batches: bool) -> None:
        """Only the first step runs. It creates every variable, and shows which ones a step uses."""
        each, first = self._model.steps_per_execution, self._steps
        with epochs.catch_stop_iteration():
            for *_, batches in epochs:
                if not self._steps:
                    with variables.watching(self._note_use):
                        self._model.train_function(batches)
                elif takes_batches:
                    batches.get_next()
                    for _ in range(each - 1):
                        batches.get_next_as_optional()
                self._steps += each
                heartbeat.note_progress()
                if most is not None and self._steps - first >= most:
                    return


def _of_python() -> dict[str, bytes]:
    state = draws.plain_state()
    return {name: pickle.dumps(state[name]) for name in _OF_PYTHON}
