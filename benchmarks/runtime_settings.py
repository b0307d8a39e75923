"""Gives a peer dist_train's runtime settings, in an environment that lacks dist_train."""

import os
import pathlib
import runpy

_SETTINGS = runpy.run_path(str(pathlib.Path(__file__).parents[1] / "dist_train" / "runtime.py"))
_SETTINGS["set_default_environment"]()
os.environ.setdefault(
    "TF_XLA_FLAGS", "--tf_xla_persistent_cache_directory="
)  # Every start is cold.
apply = _SETTINGS["tune_allocator"]
divide_cores = _SETTINGS["divide_cores"]


def mirrored(replicas=2):
    """A `MirroredStrategy` on logical CPUs, with the thread pools that dist_train would have."""
    import tensorflow as tf

    apply()
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * replicas
    )
    tf.config.threading.set_intra_op_parallelism_threads(divide_cores(replicas))
    return tf.distribute.MirroredStrategy([f"/CPU:{n}" for n in range(replicas)])
