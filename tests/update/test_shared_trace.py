"""One trace serves every replica, unless it belongs to one."""

import collections

import keras
import pytest
import tensorflow as tf
from helpers import Scalar, config, copies, scalar_task, trained

import dist_train as dt

pytestmark = pytest.mark.core


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.slow
def test_more_replicas_take_no_more_traces(jit):
    calls = collections.Counter()

    class Model(Scalar):
        def call(self, x):
            calls["model"] += not tf.executing_eagerly()
            return super().call(x)

    class Optimizer(keras.optimizers.SGD):
        def update_step(self, *arguments):
            calls["optimizer"] += 1
            super().update_step(*arguments)

    def traces(replicas):
        calls.clear()
        task = scalar_task([1, 2, 3, 6, 5])
        runner = trained(
            lambda: dt.Task(**vars(task()) | {"model": Model(), "optimizer": Optimizer(1.0)}),
            config(replicas, batch_size=4, jit_compile=jit),
        )
        assert list(copies(runner, runner.task.model.w)) == [-8] * replicas
        return dict(calls)

    assert traces(4) == traces(2)


@pytest.mark.parametrize("jit", [False, True])
def test_a_model_that_asks_which_replica_it_is_on_gets_the_truth(jit):
    class ByReplica(Scalar):
        def call(self, x):
            context = tf.distribute.get_replica_context()
            replica = int(tf.get_static_value(context.replica_id_in_sync_group)) if context else 0
            return super().call(x) * 10**replica

    task = scalar_task([3, 3, 3])
    runner = trained(
        lambda: dt.Task(**vars(task()) | {"model": ByReplica()}),
        config(3, batch_size=3, jit_compile=jit, self_check=False),
    )
    assert list(copies(runner, runner.task.model.w)) == [-111] * 3
