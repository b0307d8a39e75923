"""Pins the private parts of `tf.distribute`."""

import pytest
import tensorflow as tf

from dist_train.compat import collectives

pytestmark = pytest.mark.core


@pytest.mark.parametrize("reduce", [None, tf.distribute.ReductionToOneDevice()])
def test_strategies_of_two_sizes_gather_side_by_side(reduce):
    for count in (2, 3):
        devices = [f"/CPU:{n}" for n in range(count)]
        strategy = collectives.mirrored_strategy(devices, 10 * count + 100 * bool(reduce), reduce)
        gathers = collectives.launchers(strategy, over_ring=bool(reduce))

        def step(gathers=gathers):
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            sent = collectives.sendable(tf.cast([replica], tf.bfloat16))
            return gathers[tf.get_static_value(replica)](sent)

        found = tf.function(lambda s=strategy, f=step: s.run(f), autograph=False)()
        assert [list(part.numpy()) for part in found.values] == [list(range(count))] * count


def test_a_hierarchical_strategy_is_recognised_and_gathers_only_over_a_ring():
    operations = tf.distribute.HierarchicalCopyAllReduce()
    strategy = tf.distribute.MirroredStrategy(["/CPU:0", "/CPU:1"], operations)
    assert collectives.is_hierarchical(strategy)
    assert [len(collectives.launchers(strategy, ring)) for ring in (False, True)] == [0, 2]
