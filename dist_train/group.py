"""The processes that train one model together, and how their Python sides agree."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dist_train import hardware
from dist_train import strategy as strategies


class Group:
    """This process's place among the workers. In a group of one, nothing is sent.

    Every worker must make the same calls to `gather` in the same order.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.replicas: int = strategy.num_replicas_in_sync
        self.devices: tuple[str, ...] = tuple(strategy.extended.worker_devices)
        self.device_type = strategies.device_type(strategy)
        self.size = self.replicas // len(self.devices)
        self.index = hardware.worker_index() if self.size > 1 else 0
        self.first_replica = self.index * len(self.devices)
        # A collective keeps the shape that it first saw, so each size has a function of its own.
        self._sums: dict[int, Any] = {}

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    @functools.cached_property
    def has_devices(self) -> bool:
        """False for the made-up TPU that `dist-train check` traces on."""
        return bool(tf.config.list_logical_devices(self.device_type))

    def parts(self, variable: Any) -> tuple[Any, ...]:
        """This process's copies of a variable or value, one per replica."""
        return tuple(self.strategy.experimental_local_results(variable))

    def gather(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
        """Returns every worker's `values`, as float64 with one row per worker."""
        rows = np.zeros((self.size, *np.shape(values)))
        rows[self.index] = values
        if self.size == 1:
            return rows
        spread = self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(
                rows.ravel()
                if context.replica_id_in_sync_group % len(self.devices) == 0
                else np.zeros(rows.size)
            )
        )
        if rows.size not in self._sums:
            add = tf.function(lambda v: self.strategy.reduce("SUM", v, None), autograph=False)
            self._sums[rows.size] = add
        return np.asarray(self._sums[rows.size](spread)).reshape(rows.shape)


@functools.cache
def group_of(strategy: tf.distribute.Strategy) -> Group:
    return Group(strategy)
