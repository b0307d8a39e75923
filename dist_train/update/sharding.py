"""Optimizer state divided among the replicas, as in ZeRO stage 1."""

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import internals
from dist_train.compat.tensor_types import Gradient, Optimizer, Variable
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError
from dist_train.model import paths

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


class OptimizerShards:
    """Gives each replica one flat slice of every variable to optimize.

    Attributes:
        parts: The variables that the optimizer is built on. Each replica's copy holds that
            replica's slice, so the optimizer's slots are slices too.
    """

    def __init__(
        self, optimizer: Optimizer, variables: list[Variable], group: WorkerGroup, pack_bytes: int
    ) -> None:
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
        self._packs: list[list[int]] = []  # The parts that are gathered together, by position.
        room, dtype = 0, None
        for index, part in enumerate(self.parts):
            if room <= 0 or part.dtype != dtype:
                self._packs.append([])
                room, dtype = pack_bytes, part.dtype
            self._packs[-1].append(index)
            room -= part.shape[0] * group.replicas * tf.as_dtype(dtype).size

    def load(self) -> None:
        """Copies this replica's slice of each variable into `parts`."""
        for part, variable in zip(self.parts, self._variables, strict=True):
            part.assign(self._local_slice(variable))

    def apply(self, gradients: list[Gradient]) -> None:
        """Updates this replica's slices from whole gradients."""
        optimizer = self._optimizer
        # Norms need the whole gradient, so clipping cannot be left to the optimizer.
        if optimizer.clipnorm:
            gradients = [tf.clip_by_norm(gradient, optimizer.clipnorm) for gradient in gradients]
        elif optimizer.global_clipnorm:
            gradients, _ = tf.clip_by_global_norm(gradients, optimizer.global_clipnorm)
        limits = optimizer.clipnorm, optimizer.global_clipnorm
        optimizer.clipnorm = optimizer.global_clipnorm = None
        try:
            optimizer.apply([self._local_slice(gradient) for gradient in gradients], self.parts)
        finally:
            optimizer.clipnorm, optimizer.global_clipnorm = limits

    def exchange(self) -> list[tf.Tensor]:
        """Gathers each pack of slices from every replica, as [replica, value]."""
        packs = [tf.concat([self.parts[n] for n in pack], 0)[None] for pack in self._packs]
        return self._group.all_gather(packs)

    def store(self, gathered: list[tf.Tensor]) -> None:
        """Writes the result of `exchange` back to this replica's variables."""
        for pack, values in zip(self._packs, gathered, strict=True):
            columns = tf.split(values, [self.parts[index].shape[0] for index in pack], axis=1)
            for index, slices in zip(pack, columns, strict=True):
                shape = self._variables[index].shape
                flat = tf.reshape(slices, [-1])[: shape.num_elements()]
                self._variables[index].assign(tf.reshape(flat, shape))

    def read(self, slot: Variable, shape: tf.TensorShape) -> np.ndarray:
        """Returns a slot in the shape of its variable. Every worker must ask."""
        group = self._group
        slices = [copy.read_value() for copy in group.parts(paths.backing(slot))]
        if group.size > 1:
            slices = [group.join(slices)]
        return np.concatenate(slices)[: shape.num_elements()].reshape(shape)

    def write(self, slot: Variable, value: np.ndarray) -> None:
        length = slot.shape[0]
        flat = np.ravel(value)
        flat = np.pad(flat, (0, length * self._group.replicas - flat.size), mode="edge")
        for replica, copy in enumerate(
            self._group.parts(paths.backing(slot)), self._group.first_replica
        ):
            copy.assign(flat[replica * length : (replica + 1) * length])

    def _length(self, shape: tf.TensorShape) -> int:
        return int(-(-shape.num_elements() // self._group.replicas))

    def _local_slice(self, whole: Gradient | Variable) -> tf.Tensor:
        length = self._length(whole.shape)
        flat = tf.reshape(whole, [-1])
        flat = tf.pad(flat, [[0, length * self._group.replicas - flat.shape[0]]])
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return tf.reshape(flat, [-1, length])[replica]
