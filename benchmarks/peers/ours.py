"""dist_train, through `Runner.train`."""

import dist_train as dt  # isort: skip  (It sets the environment.)
import numpy as np
import tensorflow as tf
import workloads

from dist_train.data.order import Order
from dist_train.runner import Runner


def task(workload, data=None):
    return dt.Task(
        model=workloads.keras_model(workload),
        optimizer=workloads.keras_optimizer(workload),
        loss=workloads.keras_loss(workload),
        train_data=data or workload.data(),
    )


def config(workload, **settings):
    base = {
        "batch_size": workload.batch_size,
        "accumulation_steps": workload.micro_batches,
        "cpu_devices": workloads.REPLICAS,
        "precision": workload.precision,
        "batch_norm": "local",  # As the peers have it.
        "steps": 10**6,
        "log_every": 10**6,
        "shuffle": False,
        "quiet": True,
    }
    return dt.Config(**base | settings)


def build(workload, defaults=False, **settings):
    """With `defaults`, the run shuffles, keeps records and shows its progress."""
    if defaults:
        settings |= {"shuffle": True, "log_every": dt.Config().log_every, "quiet": False}

    def make():
        return task(workload, _against_the_shuffle(workload.data()) if defaults else None)

    runner = Runner(make, config(workload, **settings))
    return lambda updates: runner.train(updates)[-1]["loss"]


def _against_the_shuffle(data):
    """Arranged so that the first epoch has the peers' order, and the losses can be compared."""
    order = Order(dt.Config().seed, tf.constant(0, tf.int64), shuffle=True)
    back = np.argsort(order.permutation(len(data[0])))
    return tuple(column[back] for column in data)
