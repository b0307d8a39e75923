"""Partitions runs for four fake GPUs. Each argument is a case, as JSON."""

import json
import os
import sys

from stand_ins import gpu_graphs

os.environ.update(gpu_graphs.environment())
import dist_train as dt  # isort: skip
import keras
from gates import gate_tasks
from stand_ins import fake_devices


def deep(count=16):
    """Six kernels of 1 MiB."""
    stack = [keras.layers.Dense(512, "relu", name=f"layer{n}") for n in range(6)]
    return gate_tasks.classifier(stack, gate_tasks.normal(512, count=count))


def partition(task="bare", params=None, action="train", **settings):
    config = dt.Config(**{"batch_size": 12, "quiet": True} | settings)
    try:
        runner = dt.Runner(deep if task == "deep" else getattr(gate_tasks, task), config, params)
    except dt.UsageError as error:
        return {"refused": str(error)}
    return gpu_graphs.partition(getattr(runner, action)).summary()


if __name__ == "__main__":
    fake_devices.load("GPU", 4)
    dt.Runner(gate_tasks.bare, dt.Config(batch_size=4, quiet=True))  # Keeps all four in sight.
    print("RESULT", json.dumps([partition(**json.loads(case)) for case in sys.argv[1:]]))
