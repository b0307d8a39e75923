"""Gives a peer dist_train's runtime settings. Importing the package sets its variables."""

import os

from dist_train import runtime

# Every start is cold.
os.environ.setdefault("TF_XLA_FLAGS", "--tf_xla_persistent_cache_directory=")
apply = runtime.tune_allocator


def mirrored(replicas=2):
    """A `MirroredStrategy` on logical CPUs, with the thread pools that dist_train would have."""
    import tensorflow as tf

    apply()
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * replicas
    )
    tf.config.threading.set_intra_op_parallelism_threads(runtime.divide_cores(replicas))
    return tf.distribute.MirroredStrategy([f"/CPU:{n}" for n in range(replicas)])
