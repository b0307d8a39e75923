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
ALLOWANCE = 6 * BYTES_PER_EXAMPLE


def cap(extra):
    limit = psutil.Process().memory_info().vms + extra if extra else resource.RLIM_INFINITY
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))


def ballast(x):
    """Zero, by way of one tensor of 64 MiB per example."""
    return tf.reduce_min(tf.tile(tf.abs(x)[:, None], [1, BYTES_PER_EXAMPLE // 4]), 1) - tf.abs(x)


def task(hooks=()):
    """Two objectives, of which only the second is heavy, so a failure falls between them."""
    first, second = tf.Variable(0.0), tf.Variable(0.0)
    seen = keras.metrics.Sum(name="seen")

    def second_loss(batch):
        seen.update_state(tf.ones_like(batch[0]))
        return second * (batch[0] + ballast(batch[0]))

    objectives = [
        dt.Objective(first, keras.optimizers.SGD(1.0), lambda batch: first * batch[0]),
        dt.Objective(second, keras.optimizers.SGD(1.0), second_loss, metrics=[seen]),
    ]
    return dt.Task(
        model=[first, second], objectives=objectives, train_data=(np.arange(48.0),), hooks=hooks
    )


def outcome(runner):
    seen = sum(record["seen"] for record in runner.train())
    return {
        "weights": [float(v) for v in runner.task.model],
        "seen": seen,
        "rows": runner.engine.feed.rows,
    }


def main():
    settings = config(1, "auto", batch_size=16, log_every=1)
    hook = [lambda runner, event: event.step == 1 and cap(ALLOWANCE)]
    found = {"mid-run": outcome(dt.Runner(lambda: task(hook), settings))}
    cap(None)
    runner = dt.Runner(task, settings)
    cap(ALLOWANCE)
    found["at the start"] = outcome(runner)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
