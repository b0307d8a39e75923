import numpy as np
import tensorflow as tf

from dist_train.distribute.worker_group import WorkerGroup


def test_tensors_of_one_shape_are_joined_by_one_trace(monkeypatch):
    strategy, traced = tf.distribute.MirroredStrategy(["/CPU:0", "/CPU:1"]), []
    gather, group = strategy.gather, WorkerGroup(strategy)
    monkeypatch.setattr(strategy, "gather", lambda *given: traced.append(1) or gather(*given))
    for number, length in enumerate([3, 3, 5, 3, 5]):
        parts = number + np.arange(2 * length, dtype="float32").reshape(2, length)
        np.testing.assert_array_equal(group.join(list(map(tf.constant, parts))), parts.ravel())
    assert len(traced) == 2
