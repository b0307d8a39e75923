"""Process-wide settings."""

import os

import pytest
import tensorflow as tf

from dist_train import runtime

THREADS, OWN_POOLS = "TF_NUM_INTRAOP_THREADS", "TF_OVERRIDE_GLOBAL_THREADPOOL"


@pytest.mark.parametrize(
    ("given", "replicas", "threads", "own_pools"),
    [
        ({}, 3, 4, "1"),
        ({}, 16, 1, "1"),
        ({THREADS: "5"}, 3, 0, None),
        ({OWN_POOLS: "0"}, 3, 0, "0"),
    ],
)
def test_replicas_divide_the_cores_unless_the_user_has(
    monkeypatch, given, replicas, threads, own_pools
):
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12))
    assert (runtime.divide_cores(replicas), os.environ.get(OWN_POOLS)) == (threads, own_pools)


def test_logical_cpus_get_their_share_of_the_cores():
    assert tf.config.threading.get_intra_op_parallelism_threads() == runtime.divide_cores(8)
