"""Brings the data of Keras's own `fit` to a stored place, by reading it again."""

import pickle
from collections.abc import Callable

import keras
import tensorflow as tf

from dist_train.compat import draws, keras_training, variables
from dist_train.data import generators, own_loops
from dist_train.frontend import inputs
from dist_train.frontend.fit_arguments import FitArguments
from dist_train.host import heartbeat
from dist_train.storage.checkpoint import Checkpoint
from dist_train.storage.progress import Progress
from dist_train.training import plain_data
from dist_train.training.reachable_state import ReachableState, shown

_BEGIN_ANEW = keras.utils.PyDataset | tf.data.Dataset
_OF_PYTHON = "python", "numpy", "supply"  # The generators that a loader may draw from.


class KerasData:
    """Notes what decides each epoch's order, and repeats those epochs for a resume.

    Args:
        note_use: Is given each variable that a step reads or writes.
        is_stored: Whether the run has a workdir.

    Attributes:
        loaders: The objects behind the data, whose state is stored here.
        lost: Names what has changed in them, and cannot be stored.
    """

    def __init__(
        self,
        model: keras.Model,
        given: FitArguments,
        note_use: Callable[[tf.Variable], None],
        is_stored: bool,
    ) -> None:
        self._model, self._note_use = model, note_use
        self._has_position = inputs.is_batched(given.x)  # Arrays need not be read to be passed.
        both = given.x, given.validation_data
        apart = both[1:] if given.steps_per_epoch else both
        self.loaders = [each for each in apart if isinstance(each, keras.utils.PyDataset)]

        def state_of(data: object) -> ReachableState:
            # A generator, and data that spans epochs, get their state by being read again.
            is_followed = is_stored and isinstance(data, _BEGIN_ANEW)
            code = generators.code_of(data) if is_followed else ()
            return ReachableState(tuple(code), skips_large=True)

        self._training, self._held_out = map(state_of, both)
        self._spans_epochs = bool(given.steps_per_epoch)
        self._at_epoch: dict[str, object] = {}
        self._epoch_tensors: plain_data.Tensors = {}
        self.lost: list[str] = []
        self._passes: list[int] = []  # The count of `own_loops` when each epoch began.
        self._draws: object = None  # The global generators when the last one began.
        self._in_use: list[str] = []
        self._steps = 0

    def begin_epoch(self) -> None:
        self._passes.append(own_loops.passes[own_loops.IN_FIT])
        self._draws, self._epoch_tensors = draws.plain_state(), {}
        self._at_epoch = self._of_loader(self._training, self._epoch_tensors)

    def save(self, tensors: plain_data.Tensors, is_in_epoch: bool) -> dict[str, object]:
        """Returns its part of a manifest, and adds arrays to `tensors`, which must have none."""
        tensors |= self._epoch_tensors if is_in_epoch else {}
        return {
            "loader": self._at_epoch if is_in_epoch else self._of_loader(self._training, tensors),
            "validation_loader": self._of_loader(self._held_out, tensors),
            "passes": [*self._passes, own_loops.passes[own_loops.IN_FIT]],
            "epoch_draws": plain_data.encode(self._draws, tensors),
            "draws": plain_data.encode(draws.plain_state(), tensors),
        }

    def catch_up(
        self,
        epochs: keras_training.Epochs,
        progress: Progress,
        stored: Checkpoint,
        before_open_epoch: Callable[[], None] = lambda: None,
    ) -> bool:
        """Moves shuffles, loaders and generators on. Keras's next pass goes on in an open epoch.

        Returns whether the data has drawn from the global generators as it did the first time.

        Args:
            before_open_epoch: Puts back whatever else the data may read.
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
        before_open_epoch()
        self._held_out.load(stored.manifest.get("validation_loader", {}), stored.tensors)
        if not self._spans_epochs:
            self._training.load(stored.manifest.get("loader", {}), stored.tensors)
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

    def _of_loader(self, state: ReachableState, tensors: plain_data.Tensors) -> dict[str, object]:
        values, lost = state.save(tensors)
        if state is self._held_out:  # The training data's is made again as it is read.
            self.lost = [f"{shown(path)} in the validation data" for path in lost]
        return values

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
