"""What a call's callbacks have changed: in themselves, in the program, and on the model."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from dist_train.compat import keras_training
from dist_train.model import paths
from dist_train.training import places, plain_data
from dist_train.training.reachable_state import ReachableState, shown

_MODEL, _STEPS = "model", "steps"  # A callback's key has a dot in it.


class CallbackStates:
    """Follows callbacks from before their first event.

    Attributes:
        lost: Names what has changed and cannot be stored, or could not be put back.

    Args:
        callbacks: By a key that a rerun has too.
        saved_elsewhere: Variables that a checkpoint holds, besides the model's.
        follows_steps: Whether the model's own steps may change Python's state too.
    """

    def __init__(
        self,
        model: keras.Model,
        callbacks: Mapping[str, keras.callbacks.Callback],
        saved_elsewhere: Collection[object],
        follows_steps: bool = False,
    ) -> None:
        self._model, self._saved = model, saved_elsewhere
        roots: dict[str, object] = {
            key: each for key, each in callbacks.items() if not key.startswith("ProgbarLogger")
        }
        self._of_users = [key for key, each in callbacks.items() if runs_users_code(each)]
        if self._of_users or follows_steps:
            roots[_MODEL] = places.OfModel(model)
            self._of_users.append(_MODEL)
        if follows_steps:
            roots[_STEPS] = places.of_steps(model)
            self._of_users.append(_STEPS)
        self._states = {key: ReachableState(root, self._parts) for key, root in roots.items()}
        self._when_traced: dict[str, dict[str, object]] = {}
        self.lost: list[str] = []

    @property
    def held_at_first(self) -> dict[str, object]:
        """Returns the objects that the user's callbacks could reach before they ran, by path."""
        found = ((key, self._states[key].first_values()) for key in self._of_users)
        return {f"{key}/{path}": value for key, values in found for path, value in values.items()}

    def note_beginning(self) -> None:
        for state in self._states.values():
            state.note_beginning()

    def note_end(self) -> None:
        for state in self._states.values():
            state.note_end()

    def note_trace(self, is_traced: bool) -> None:
        """Records the Python values that the step has been traced with, or forgets them."""
        self._when_traced = self._short_values() if is_traced else {}

    @property
    def is_trace_noted(self) -> bool:
        return bool(self._when_traced) or not self._of_users

    @contextlib.contextmanager
    def as_when_traced(self) -> Iterator[bool]:
        """Gives Python values what they had when the step was traced. Yields whether any differs.

        Keras does not trace again when a callback changes such a value, so a resume must not let
        the change take effect either.
        """
        now = self._short_values() if self._when_traced else {}
        earlier = self._differences(now)
        links = {key: self._states[key].links() for key in earlier}
        for key, values in earlier.items():
            self._states[key].put(values, {})
        try:
            yield bool(earlier)
        finally:
            for key, values in earlier.items():
                self._states[key].put({path: now[key][path] for path in values} | links[key], {})

    def save(self, tensors: plain_data.Tensors) -> dict[str, Any]:
        """Returns the states as JSON, and adds their arrays to `tensors`."""
        states, self.lost = {}, []
        for key, state in self._states.items():
            states[key], lost = state.save(tensors)
            self.lost += [_named(key, path) for path in lost if key in self._of_users]
        when_traced = self._differences(self._short_values()) if self._when_traced else None
        unkept = [
            _named(key, path)
            for key in self._of_users
            for path in self._states[key].unkept
            if path not in states[key]
        ]
        return {"states": states, "lost": self.lost, "unkept": unkept, "when_traced": when_traced}

    def load(
        self, stored: Mapping[str, Any], tensors: Mapping[str, np.ndarray], with_model: bool
    ) -> None:
        self.lost = list(stored.get("lost", ()))
        for key, values in stored.get("states", {}).items():
            if (with_model or key not in (_MODEL, _STEPS)) and (state := self._states.get(key)):
                state.load(values, tensors)
                self.lost += [_named(key, path) for path in state.unplaced if key in self._of_users]
        if (earlier := stored.get("when_traced")) is not None:
            now = self._short_values()
            self._when_traced = {key: now[key] | earlier.get(key, {}) for key in now}

    def _short_values(self) -> dict[str, dict[str, object]]:
        return {key: self._states[key].short_values() for key in self._of_users}

    def _differences(self, now: Mapping[str, Mapping[str, object]]) -> dict[str, dict[str, object]]:
        """Returns the values that the step was traced with, where they have changed since."""
        found = {
            key: {path: was for path, was in values.items() if now[key].get(path, was) != was}
            for key, values in self._when_traced.items()
        }
        return {key: values for key, values in found.items() if values}

    def _parts(self) -> list[object]:
        model = self._model
        layers = list(paths.layers(model).values())
        metrics = [metric for layer in layers for metric in keras_training.held_metrics(layer)]
        held = keras_training.held_optimizers(model)
        optimizers = [member for each in held for member in keras_training.family(each)]
        variables = [v for part in (model, *metrics, *optimizers) for v in part.variables]
        backing = map(paths.backing, [*variables, *paths.weights(model).values()])
        return [*layers, *model.metrics, *metrics, *optimizers, *variables, *backing, *self._saved]


def runs_users_code(callback: object) -> bool:
    takes_functions = keras.callbacks.LambdaCallback | keras.callbacks.LearningRateScheduler
    is_stock = type(callback).__module__.startswith("keras.")
    return isinstance(callback, takes_functions) or not is_stock


def _named(key: str, path: str) -> str:
    owner = "the model" if key in (_MODEL, _STEPS) else f"the callback {key.rpartition('.')[0]}"
    return f"{shown(path)} in {owner}"
