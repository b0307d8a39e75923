"""The real `TPUStrategy`, on a machine that has no TPU."""

import functools
import types
from collections.abc import Sequence

import tensorflow as tf


class MadeUpCluster(tf.distribute.cluster_resolver.SimpleClusterResolver):
    """Describes a TPU with the given devices, without looking for one."""

    def __init__(self, devices: Sequence[str]) -> None:
        super().__init__(tf.train.ClusterSpec({}))
        self._devices = devices

    def get_tpu_system_metadata(self) -> tf.tpu.experimental.TPUSystemMetadata:
        hosts = len({device.partition("/device:")[0] for device in self._devices})
        return tf.tpu.experimental.TPUSystemMetadata(
            num_cores=len(self._devices),
            num_hosts=hosts,
            num_of_cores_per_host=len(self._devices) // hosts,
            topology=None,
            devices=[types.SimpleNamespace(name=name) for name in self._devices],
        )


@functools.cache
def made_up_tpu(cores: int) -> tf.distribute.TPUStrategy:
    """Makes a strategy that traces as on a TPU. Soft placement puts its variables on the CPU."""
    devices = [f"/job:localhost/replica:0/task:0/device:TPU:{n}" for n in range(cores)]
    return tf.distribute.TPUStrategy(MadeUpCluster(devices))
