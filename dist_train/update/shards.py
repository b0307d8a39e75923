"""Optimizer state divided among the replicas, as in ZeRO stage 1."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dist_train import internals
from dist_train.errors import UsageError
from dist_train.group import Group
from dist_train.model import places

# These treat every value on its own, so a slice of a variable can be updated alone.
_ELEMENTWISE = (
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Lion",
    "Nadam",
    "RMSprop",
    "SGD",
)


class Shards:
    """Gives each replica one flat slice of every variable to optimize.

    Attributes:
        parts: The variables that the optimizer is built on. Each replica's copy holds that
            replica's slice, so the optimizer's slots are slices too.
    """

    def __init__(self, optimizer: Any, variables: list[Any], group: Group) -> None:
        if type(optimizer) not in [getattr(keras.optimizers, name) for name in _ELEMENTWISE]:
            raise UsageError(
                f"{type(optimizer).__name__} cannot be sharded exactly, because its update may "
                "look at a whole variable. Unset shard_optimizer, or use "
                f"{', '.join(_ELEMENTWISE)}."
            )
        if optimizer.built:
            raise UsageError("To shard the optimizer, leave optimizer.build() out of the task.")
        self._optimizer = optimizer
        self._variables = variables
        self._group = group
        self.parts = []
        for variable in variables:
            if variable.constraint is not None:
                raise UsageError(
                    f"{variable.name} has a constraint, which needs the whole variable. Remove "
                    "it, or unset shard_optimizer."
                )
            name = variable.name.replace("/", "_")
            part = keras.Variable(
                "zeros", [self._length(variable.shape)], variable.dtype, name=name
            )
            internals.share_decay_exclusion(optimizer, variable, part)
            self.parts.append(part)

    def load(self) -> None:
        """In a replica: copies its slice of each variable into `parts`."""
        for part, variable in zip(self.parts, self._variables, strict=True):
            part.assign(self._own(variable))

    def apply(self, gradients: list[Any]) -> None:
        """In a replica: updates its slices."""
        optimizer = self._optimizer
        # Norms need the whole gradient, so clipping cannot be left to the optimizer.
        if optimizer.clipnorm:
            gradients = [tf.clip_by_norm(gradient, optimizer.clipnorm) for gradient in gradients]
        elif optimizer.global_clipnorm:
            gradients, _ = tf.clip_by_global_norm(gradients, optimizer.global_clipnorm)
        limits = optimizer.clipnorm, optimizer.global_clipnorm
        optimizer.clipnorm = optimizer.global_clipnorm = None
        try:
            optimizer.apply([self._own(gradient) for gradient in gradients], self.parts)
        finally:
            optimizer.clipnorm, optimizer.global_clipnorm = limits

    def exchange(self) -> list[tf.Tensor]:
        """In a replica: every replica's slices, joined."""
        context = tf.distribute.get_replica_context()
        parts = [tf.identity(part) for part in self.parts]
        return parts if self._group.replicas == 1 else list(context.all_gather(parts, axis=0))

    def store(self, joined: list[tf.Tensor]) -> None:
        """In a replica: writes the joined slices back to the variables."""
        for variable, flat in zip(self._variables, joined, strict=True):
            variable.assign(tf.reshape(flat[: variable.shape.num_elements()], variable.shape))

    def read(self, slot: Any, shape: tf.TensorShape) -> tf.Tensor:
        """A slot in the shape of its variable. Every worker must ask."""
        strategy = self._group.strategy
        copies = self._group.parts(places.backing(slot))
        spread = strategy.experimental_distribute_values_from_function(
            lambda context: copies[context.replica_id_in_sync_group % len(copies)].read_value()
        )
        with tf.device("/CPU:0"):
            return tf.reshape(strategy.gather(spread, axis=0)[: shape.num_elements()], shape)

    def write(self, slot: Any, value: Any) -> None:
        length = slot.shape[0]
        flat = np.ravel(value)
        flat = np.pad(flat, (0, length * self._group.replicas - flat.size), mode="edge")
        for replica, copy in enumerate(
            self._group.parts(places.backing(slot)), self._group.first_replica
        ):
            copy.assign(flat[replica * length : (replica + 1) * length])

    def _length(self, shape: tf.TensorShape) -> int:
        return int(-(-shape.num_elements() // self._group.replicas))

    def _own(self, whole: Any) -> tf.Tensor:
        length = self._length(whole.shape)
        flat = tf.reshape(whole, [-1])
        flat = tf.pad(flat, [[0, length * self._group.replicas - flat.shape[0]]])
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return tf.reshape(flat, [-1, length])[replica]
