"""Lends a script's ordinary variables to the replicas, and hands them back for its own code."""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from dist_train.compat import variables
from dist_train.compat.variables import Lent
from dist_train.distribute.worker_group import WorkerGroup


class Loan:
    """The variables that one call of `fit` has borrowed.

    Handing back copies nothing. Only a variable that the script's code then reads or writes is
    brought up to date for it, and is copied to the other replicas afterwards.

    Args:
        is_distributed: Whether the script made its model under the group's strategy.
    """

    def __init__(self, group: WorkerGroup, is_distributed: bool) -> None:
        self._group, self._is_distributed = group, is_distributed
        self._lent: dict[int, Lent] = {}
        self._kept: dict[int, tf.Tensor] = {}
        self._returned: list[tuple[Lent, bool]] = []  # Each with its `keeps_value`.

    def create(self, create: variables.Creator, options: Mapping[str, object]) -> tf.Variable:
        """Makes a variable as the script would have, for a layer or optimizer that builds late."""
        return (
            create(**options) if self._is_distributed else variables.create_undistributed(options)
        )

    def lend(self, variable: tf.Variable, keeps_value: bool = False) -> None:
        """Gives `variable` a copy on each replica.

        Args:
            keeps_value: Whether the script gets it back with the value that it has now.
        """
        with tf.init_scope(), variables.outside_any_strategy():
            lent = self._lent[id(variable)] = Lent(variable, self._group.strategy)
            if keeps_value:
                self._kept[id(variable)] = lent.copies[0].read_value()
        lent.to_replicas()

    def creation_order(self, variable: tf.Variable) -> int:
        """Orders lent variables by the time at which the script made them."""
        return self._lent[id(variable)].creation_order

    @contextlib.contextmanager
    def handed_back(self, merged: Mapping[int, np.ndarray]) -> Iterator[dict[int, np.ndarray]]:
        """Yields the time in which the script's own code runs.

        Args:
            merged: The value over all replicas of each variable whose copies differ, by `id`.

        Yields:
            A dict that afterwards holds the new value of each of those that the script changed.
        """
        used: dict[int, tf.Tensor | None] = {}  # With the first copy's share of a merged value.
        changed: dict[int, np.ndarray] = {}

        def on_use(variable: tf.Variable) -> None:
            if (key := id(variable)) in self._lent and key not in used:
                with tf.init_scope():
                    used[key] = self._lent[key].copies[0].read_value() if key in merged else None
                    self._update_script(self._lent[key], merged.get(key))

        for lent in self._lent.values():
            lent.to_script()
        try:
            if self._is_distributed:  # The script's variables merge and mirror by themselves.
                yield changed
            else:
                with variables.watching(on_use):
                    yield changed
        finally:
            for key, share in used.items():
                lent = self._lent[key]
                if share is None:
                    for copy in (copy for copy in lent.copies if copy is not lent.original):
                        copy.assign(lent.original.read_value())
                    continue
                if not np.array_equal(value := lent.original.numpy(), merged[key], equal_nan=True):
                    changed[key] = np.asarray(value)
                lent.copies[0].assign(share)
            for lent in self._lent.values():
                lent.to_replicas()

    def reopen(self) -> None:
        """Lends the same variables again, to the same copies."""
        while self._returned:
            lent, keeps_value = self._returned.pop()
            lent.reopen()
            if keeps_value:
                self._kept[id(lent.variable)] = lent.copies[0].read_value()
            self._lent[id(lent.variable)] = lent
            lent.to_replicas()

    def close(self, merged: Mapping[int, np.ndarray], may_reopen: bool = False) -> None:
        """Hands every variable back. `merged` is as in `handed_back`."""
        while self._lent:
            key, lent = self._lent.popitem()
            lent.close()
            if may_reopen:
                self._returned.append((lent, key in self._kept))
            if key in self._kept:
                lent.original.assign(self._kept.pop(key))
            elif not variables.is_distributed(lent.original):
                self._update_script(lent, merged.get(key))

    def _update_script(self, lent: Lent, value: np.ndarray | None) -> None:
        if value is not None or lent.copies[0] is not lent.original:
            lent.original.assign(lent.copies[0].read_value() if value is None else value)
