"""The weights that training leaves alone, which a workdir stores once."""

import hashlib
from typing import Any

import tensorflow as tf

from dist_train.distribute.worker_group import WorkerGroup

LEAST_BYTES = 2**20  # With less than this in all, a checkpoint holds everything itself.


def fingerprint(variable: tf.Variable, group: WorkerGroup) -> str:
    """Changes when a variable does, as by a hook. The values stay on their device."""
    part = group.parts(variable)[0]
    with tf.device(part.device):
        value = part.read_value()
        if group.policy.is_host:
            sums: list[Any] = [tf.fingerprint(tf.reshape(value, [1, -1]))]
        else:  # Only a CPU has that op. The sums of the bits by row and by column stand in.
            bits = tf.bitcast(
                value, {2: tf.int16, 4: tf.int32, 8: tf.int64}.get(value.dtype.size, tf.int8)
            )
            table = tf.reshape(tf.cast(bits, tf.int64), [-1, *value.shape[-1:]])
            sums = [tf.reduce_sum(table, axis) for axis in (0, -1)]
    parts = [
        str((value.shape, value.dtype.name)).encode(),
        *(each.numpy().tobytes() for each in sums),
    ]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:24]
