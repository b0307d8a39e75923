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


def deep():
    """Twelve kernels of 9 MiB, which are about as many bytes as ResNet-50's gradients."""
    stack = [keras.layers.Dense(1536, "relu") for _ in range(12)]
    return gate_tasks.classifier(stack, gate_tasks.normal(1536), keras.optimizers.SGD())


def partition(task="bare", params=None, action="train", **settings):
    config = dt.Config(**{"batch_size": 12, "quiet": True} | settings)
    make = deep if task == "deep" else getattr(gate_tasks, task)

    def build():
        """Without XLA, the argmax in Keras's accuracy goes through the host."""
        made = make(**params or {})
        return made if config.jit_compile is True else dt.Task(**vars(made) | {"metrics": ()})

    try:
        runner = dt.Runner(build, config)
    except dt.UsageError as error:
        return {"refused": str(error)}
    return gpu_graphs.partition(getattr(runner, action)).summary()


if __name__ == "__main__":
    fake_devices.load("GPU", 4)
    dt.Runner(gate_tasks.bare, dt.Config(batch_size=4, quiet=True))  # Keeps all four in sight.
    print("RESULT", json.dumps([partition(**json.loads(case)) for case in sys.argv[1:]]))
