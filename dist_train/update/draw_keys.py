"""The numbers from which a pass's random generators start."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dist_train.model.variable_tracker import VariableTracker


class DrawKeys:
    """Keeps the keys in variables, so that one trace serves any seed."""

    def __init__(self, tracker: VariableTracker) -> None:
        self._tracker = tracker
        self._keys: dict[tuple[int, ...], tf.Variable] = {}

    def of(self, stream: int, states: Sequence[tf.Variable]) -> tf.Variable | None:
        """Returns a key for each generator's state, as [state]. Each `stream` has other keys."""
        name = stream, *map(id, states)
        if states and name not in self._keys:
            self._keys[name] = self._tracker.variable(self._values(*name), tf.int64)
        return self._keys.get(name)

    def refresh(self) -> None:
        """Follows a change of the tracker's seeds."""
        for name, keys in self._keys.items():
            for part in self._tracker.group.parts(keys):
                part.assign(self._values(*name))

    def _values(self, stream: int, *state_ids: int) -> list[int]:
        seeds = {id(state): seed % 2**63 for state, seed in self._tracker.seeds}
        mixers = (np.random.SeedSequence([self._tracker.seed, stream, seeds[n]]) for n in state_ids)
        return [int(mixer.generate_state(1)[0]) for mixer in mixers]
