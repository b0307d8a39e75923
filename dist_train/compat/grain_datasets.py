"""Looks inside Grain's datasets, whose stages have no public way to be replaced."""

import copy
import sys
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import grain

Dataset: TypeAlias = "grain.MapDataset | grain.IterDataset"


def in_epoch(dataset: Dataset, epoch: int) -> Dataset:
    """Returns a pipeline whose finite `MapDataset`s give the elements of a later epoch.

    Grain shuffles the indices from `epoch * len(dataset)` on anew, but an iterator starts at 0.
    """
    import grain

    if not epoch or not hasattr(dataset, "_parents"):
        return dataset
    if isinstance(dataset, grain.MapDataset):
        length = len(dataset)
        if length in (0, sys.maxsize):
            return dataset

        class Shifted(grain.MapDataset):
            def __len__(self) -> int:
                return length

            def __getitem__(self, index: int | slice) -> object:
                if isinstance(index, slice):
                    return self.slice(index)
                return self._parent[epoch * length + index]

        return Shifted(dataset)
    shifted = copy.copy(dataset)
    shifted._parents = tuple(in_epoch(parent, epoch) for parent in dataset._parents)
    return shifted


def may_end_in_short_batch(dataset: Dataset) -> bool:
    """Returns whether a pipeline has a `batch` that keeps its remainder."""
    keeps_remainder = getattr(dataset, "_drop_remainder", None) is False
    return keeps_remainder or any(map(may_end_in_short_batch, getattr(dataset, "_parents", ())))
