"""The host's memory of a frozen part's outputs, by each example's content. Replicas share it."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_BYTES_PER_ENTRY = 300  # Python's own, for a key and an array.
_LEAST_HIT_RATE = 0.05
_LEAST_JUDGED = 1000


class Use(NamedTuple):
    """A frozen part on one kind of data. Each has its own entries, and is turned off on its own.

    Attributes:
        digest: Of the part's graph.
        examples: How many different ones the data is expected to have, if that is known.
    """

    digest: bytes
    training: bool
    examples: int | None


@dataclasses.dataclass
class _Table:
    """The outputs of one use on one set of weights, with counts since it was last judged."""

    weights: bytes
    entries: dict[bytes, list[np.ndarray]] = dataclasses.field(default_factory=dict)
    size: int = 0
    is_full: bool = False
    lookups: int = 0
    hits: int = 0


class OutputStore:
    """Takes entries until it is full, and never replaces one.

    An epoch visits every example once, so replacing the oldest would leave nothing to hit.

    Args:
        limit: The most bytes to hold.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._tables: dict[Use, _Table] = {}
        self._useless: set[Use] = set()
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return sum(table.size for table in self._tables.values())

    def is_on(self, use: Use) -> bool:
        return use not in self._useless

    def find(
        self, use: Use, weights: bytes, keys: Sequence[bytes]
    ) -> list[list[np.ndarray] | None]:
        """Returns each example's outputs, or `None`. Those of other weights are dropped."""
        with self._lock:
            if not self.is_on(use):
                return [None] * len(keys)
            if use not in self._tables or self._tables[use].weights != weights:
                self._tables[use] = _Table(weights)
            table = self._tables[use]
            found = [table.entries.get(key) for key in keys]
            table.lookups += len(keys)
            table.hits += sum(entry is not None for entry in found)
            self._judge(use, table)
            return found

    def keep(
        self, use: Use, weights: bytes, keys: Sequence[bytes], outputs: Sequence[np.ndarray]
    ) -> None:
        """Stores outputs of shape [examples, ...], as far as they fit."""
        size = sum(output[0].nbytes + _BYTES_PER_ENTRY for output in outputs)
        with self._lock:
            if (table := self._tables.get(use)) is None or table.weights != weights:
                return
            for n, key in enumerate(keys):
                table.is_full = self.size + size > self._limit
                if not (key in table.entries or table.is_full):
                    table.entries[key] = [output[n].copy() for output in outputs]
                    table.size += size

    def _judge(self, use: Use, table: _Table) -> None:
        """Gives up on a use whose examples do not come back, as when they are augmented."""
        expected = use.examples or (table.is_full and max(len(table.entries), _LEAST_JUDGED))
        if expected and table.lookups >= 2 * expected:
            if table.hits < _LEAST_HIT_RATE * table.lookups:
                self._useless.add(use)
                del self._tables[use]
            table.lookups = table.hits = 0
