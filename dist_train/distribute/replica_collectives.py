"""Collectives that a replica can call from inside its own loops, branches and functions."""

import functools
import zlib

import tensorflow as tf

from dist_train.compat import collectives, internals
from dist_train.distribute.worker_group import WorkerGroup


class ReplicaCollectives:
    """Exchanges tensors of known shapes between all replicas, which must make the same calls.

    Calls run strictly in the order of their trace. So all calls of one kind and size can share an
    instance key, and replicas meet even if they are in different branches.
    """

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        with group.strategy.scope():
            self._token = tf.Variable(0.0, trainable=False)

    def sum(self, part: tf.Tensor) -> tf.Tensor:
        """Returns the sum of a float32 or float64 tensor over the replicas."""
        if self._group.policy.static_shapes:
            return tf.compat.v1.tpu.cross_replica_sum(part)
        return tf.reshape(self._call("CollectiveReduceV2", tf.reshape(part, [-1])), part.shape)

    def gather(self, part: tf.Tensor) -> tf.Tensor:
        """Stacks every replica's vector of shape [n], as [replica, n]."""
        joined = self._call("CollectiveGatherV2", collectives.sendable(part))
        return tf.cast(tf.reshape(joined, [self._group.replicas, *part.shape]), part.dtype)

    def transpose(self, rows: tf.Tensor) -> tf.Tensor:
        """Sends row r of [replica, n] to replica r, and returns the rows that this one was sent."""
        return tf.reshape(self._call("CollectiveAllToAllV2", rows), rows.shape)

    def _call(self, kind: str, tensor: tf.Tensor) -> tf.Tensor:
        group = self._group
        # It is the same on every worker, and above the keys of the strategies' own groups.
        key = 2**30 + _key(group.size, [name.partition("/device:")[2] for name in group.devices])
        hint = "nccl" if collectives.uses_nccl(group.strategy) else "ring"
        arguments = tensor, self._token.handle
        return _function(kind, key, group.replicas, hint).get_concrete_function(*arguments)(
            *arguments
        )


def _key(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode()) % 2**30


@functools.cache
def _function(
    kind: str, key: int, replicas: int, hint: str
) -> tf.types.experimental.PolymorphicFunction:
    def replica_collective(tensor: tf.Tensor, token: tf.Tensor) -> tf.Tensor:
        sums = {"merge_op": "Add", "final_op": "Id"} if kind == "CollectiveReduceV2" else {}
        return getattr(tf.raw_ops, kind)(
            input=tensor,
            group_size=replicas,
            group_key=key,
            instance_key=_key(kind, tensor.shape.as_list(), tensor.dtype.name),
            ordering_token=[token],
            communication_hint=hint,
            **sums,
        )

    # Inlined, it would be known by its loop's frame, which differs from one replica to the next.
    return tf.function(
        replica_collective, autograph=False, experimental_attributes=internals.NOT_INLINED
    )
