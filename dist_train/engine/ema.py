"""The moving averages of the weights that an optimizer keeps with `use_ema`."""

import contextlib
from collections.abc import Container, Iterator

import numpy as np

from dist_train.engine.named_variables import NamedVariables
from dist_train.errors import UsageError


def start_from_weights(state: NamedVariables, new: Container[str]) -> None:
    """Starts each EMA slot among the `new` ones from its weight, since it holds zeros."""
    for slot, weight in _slots(state).items():
        if slot in new:
            state.write(slot, state.read(weight))


@contextlib.contextmanager
def swapped_in(state: NamedVariables) -> Iterator[None]:
    """Replaces the weights by their averages, and puts the live weights back afterwards."""
    if not (slots := _slots(state)):
        raise UsageError("The run kept no EMA weights. Train with the optimizer's use_ema=True.")
    live = {weight: np.array(state.read(weight)) for weight in slots.values()}
    try:
        for slot, weight in slots.items():
            state.write(weight, state.read(slot))
        state.refresh_layers()
        yield
    finally:
        state.restore(live, live)
        state.refresh_layers()


def _slots(state: NamedVariables) -> dict[str, str]:
    return {
        slot: weight for slot, weight in state.owners.items() if slot.split("/")[2] == "average"
    }
