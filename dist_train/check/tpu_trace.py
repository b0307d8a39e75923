"""Traces a task under the real `TPUStrategy` on a machine that has no TPU."""

import functools
import types
from typing import Any

import tensorflow as tf

from dist_train import internals
from dist_train.data.feed import Feed
from dist_train.data.shares import Share
from dist_train.engine import Engine
from dist_train.model.solo import Solo
from dist_train.step import Stage


class _MadeUpCluster(tf.distribute.cluster_resolver.SimpleClusterResolver):
    """Describes a TPU without looking for one."""

    def __init__(self, cores: int) -> None:
        super().__init__(tf.train.ClusterSpec({}))
        self._cores = cores

    def get_tpu_system_metadata(self) -> Any:
        names = [f"/job:localhost/replica:0/task:0/device:TPU:{n}" for n in range(self._cores)]
        return tf.tpu.experimental.TPUSystemMetadata(
            num_cores=self._cores,
            num_hosts=1,
            num_of_cores_per_host=self._cores,
            topology=None,
            devices=[types.SimpleNamespace(name=name) for name in names],
        )


@functools.cache
def made_up_tpu(cores: int) -> tf.distribute.TPUStrategy:
    """A `TPUStrategy` whose variables live on the CPU. It can trace but not run."""
    tf.config.set_soft_device_placement(True)
    strategy = tf.distribute.TPUStrategy(_MadeUpCluster(cores))
    internals.unpack_variables(strategy)
    return strategy


def replica_program(engine: Engine, feed: Feed, stages: list[Stage]) -> str:
    """One core's whole update or evaluation step as StableHLO, without its collectives."""
    strategy = engine.group.strategy

    def step(share: Share, number: tf.Tensor) -> list[tf.Tensor]:
        with Solo(strategy, 0):
            return [stage.finish(*stage.accumulate(share, number)) for stage in stages]

    share = next(iter(feed.local_dataset(0, 0)))
    with strategy.scope(), tf.device("/CPU:0"):
        compiled = tf.function(step, jit_compile=True, autograph=False)
        lowered = compiled.experimental_get_compiler_ir(share, tf.constant(0, tf.int64))
        return str(lowered(stage="stablehlo"))
