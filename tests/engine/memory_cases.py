"""Trains under a cap on this process's address space, so that allocations really fail."""

import json
import resource

import dist_train as dt  # isort: skip
import keras
import numpy as np
import psutil
import tensorflow as tf
from helpers import config

BYTES_PER_EXAMPLE = 2**26
ALLOWANCE = 7 * BYTES_PER_EXAMPLE


def ballast(x, heavy_from):
    """Zero, by way of a tensor of 64 MiB per example once the examples reach `heavy_from`."""
    copies = tf.where(x[0] >= heavy_from, BYTES_PER_EXAMPLE // 4, 1)
    return tf.reduce_min(tf.tile(x[:, None], [1, copies]), 1) - x


def task(heavy_from):
    """Two objectives, of which only the second is heavy, so a failure falls between them."""
    first, second = tf.Variable(0.0), tf.Variable(0.0)
    seen = keras.metrics.Sum(name="seen")

    def second_loss(batch):
        seen.update_state(tf.ones_like(batch[0]))
        return second * (batch[0] + ballast(batch[0], heavy_from))

    objectives = [
        dt.Objective(first, keras.optimizers.SGD(1.0), lambda batch: first * batch[0]),
        dt.Objective(second, keras.optimizers.SGD(1.0), second_loss, metrics=[seen]),
    ]
    return dt.Task(model=[first, second], objectives=objectives, train_data=(np.arange(48.0),))


def outcome(runner):
    seen = sum(record["seen"] for record in runner.train())
    return {
        "weights": [float(v) for v in runner.task.model],
        "seen": seen,
        "rows": runner.engine.pipeline.rows,
    }


def main():
    settings = config(1, "auto", batch_size=16, log_every=1, self_check=False)
    outcome(dt.Runner(task, settings, {"heavy_from": 99}))  # Starts every thread.
    limit = psutil.Process().memory_info().vms + ALLOWANCE
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    starts = {"mid-run": 16, "at the start": 0}
    found = {
        name: outcome(dt.Runner(task, settings, {"heavy_from": x})) for name, x in starts.items()
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
