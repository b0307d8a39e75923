"""Counts what an update costs in copies and collectives, in the graph that two GPUs would run.

    tests/offline python benchmarks/gpu_traffic.py [MODEL ...]

The GPUs are the tests' fake devices, so it needs a C compiler and no card.
"""

import os
import sys

from stand_ins import gpu_graphs

os.environ.update(gpu_graphs.environment())
import dist_train as dt  # isort: skip
import keras
import numpy as np
from stand_ins import fake_devices

BATCH = 8


def mlp(count):
    model = keras.Sequential([keras.layers.Dense(width, "relu") for width in (1280, 1280, 10)])
    return model, np.zeros((count, 784), "float32"), np.zeros(count, "int32")


def resnet50(count):
    model = keras.applications.ResNet50(weights=None, classifier_activation=None)
    return model, np.zeros((count, 224, 224, 3), "float32"), np.zeros(count, "int32")


class TiedEmbedding(keras.layers.Embedding):
    def logits(self, x):
        return keras.ops.matmul(x, keras.ops.transpose(self.embeddings))


class Gpt2(keras.Model):
    """GPT-2's shapes: twelve blocks of width 768, and a tied table of 50,257 tokens."""

    def __init__(self):
        super().__init__()
        layers = keras.layers
        self.table = TiedEmbedding(50257, 768)
        self.blocks = [
            (
                layers.MultiHeadAttention(12, 64),
                keras.Sequential([layers.Dense(3072, "gelu"), layers.Dense(768)]),
                layers.LayerNormalization(),
                layers.LayerNormalization(),
            )
            for _ in range(12)
        ]

    def call(self, tokens):
        x = self.table(tokens)
        for attention, feed_forward, first_norm, second_norm in self.blocks:
            normal = first_norm(x)
            x += attention(normal, normal, use_causal_mask=True)
            x += feed_forward(second_norm(x))
        return self.table.logits(x)


def gpt2(count):
    return Gpt2(), np.zeros((count, 16), "int32"), np.zeros((count, 16), "int32")


RUNS = {
    mlp: [
        *({"jit_compile": jit, "count": count} for jit in (True, False) for count in (16, 19)),
        {"jit_compile": True, "shard_optimizer": True},
    ],
    resnet50: [{"jit_compile": False}],
    gpt2: [{"jit_compile": False}],
}


def counted(make, count=2 * BATCH, **settings):
    def task():
        model, *data = make(count)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        optimizer = keras.optimizers.SGD(momentum=0.9)
        return dt.Task(model=model, optimizer=optimizer, loss=loss, train_data=tuple(data))

    runner = dt.Runner(task, dt.Config(batch_size=BATCH, quiet=True, **settings))
    megabytes = sum(4 * np.prod(v.shape) for v in runner.task.model.trainable_weights) / 2**20
    return megabytes, gpu_graphs.partition(runner.train).summary()


def main():
    fake_devices.load("GPU", 2)
    print(
        "| Model | Settings | MiB | To the host | Relayed | All-reduces | Gathers | Start after |"
    )
    for make, runs in RUNS.items():
        for settings in runs if make.__name__ in (sys.argv[1:] or [make.__name__]) else ():
            megabytes, found = counted(make, **settings)
            waits = found["products_before_each_reduce"]
            cells = [
                *(make.__name__, settings, f"{megabytes:.0f}"),
                *(len(found["copies_to_host"]), len(found["relays"])),
                *(found["all_reduces"], found["gathers"]),
                ", ".join(f"{wait / waits[-1]:.0%}" for wait in waits if waits[-1]),
            ]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
