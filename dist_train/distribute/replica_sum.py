"""An all-reduce that a replica can call from inside its own loops, branches and functions."""

import functools
import zlib

import tensorflow as tf

from dist_train.compat import collectives, internals
from dist_train.distribute.worker_group import WorkerGroup


class ReplicaSum:
    """Sums a float32 or float64 tensor over all replicas, which must make the same calls.

    Calls run strictly in the order of their trace. So all calls on one size can share an
    instance key, and replicas meet even if they are in different branches.
    """

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        with group.strategy.scope():
            self._token = tf.Variable(0.0, trainable=False)

    def __call__(self, part: tf.Tensor) -> tf.Tensor:
        group = self._group
        if group.policy.static_shapes:
            return tf.compat.v1.tpu.cross_replica_sum(part)
        # It is the same on every worker, and above the keys of the strategies' own groups.
        devices = group.size, [name.partition("/device:")[2] for name in group.devices]
        key = 2**30 + zlib.crc32(repr(devices).encode()) % 2**30
        hint = "nccl" if collectives.uses_nccl(group.strategy) else "ring"
        arguments = tf.reshape(part, [-1]), self._token.handle
        function = _function(key, group.replicas, hint).get_concrete_function(*arguments)
        return tf.reshape(function(*arguments), part.shape)


@functools.cache
def _function(key: int, replicas: int, hint: str) -> tf.types.experimental.PolymorphicFunction:
    def replica_sum(part: tf.Tensor, token: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.CollectiveReduceV2(
            input=part,
            group_size=replicas,
            group_key=key,
            instance_key=2 * part.shape[0] + (part.dtype == tf.float64),
            ordering_token=[token],
            merge_op="Add",
            final_op="Id",
            communication_hint=hint,
        )

    # Inlined, it would be known by its loop's frame, which differs from one replica to the next.
    return tf.function(replica_sum, autograph=False, experimental_attributes=internals.NOT_INLINED)
