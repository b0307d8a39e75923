"""What the checks and whole-batch losses cost, each as a ratio within one run.

python benchmarks/exactness_costs.py [CASE ...]
"""

import dataclasses
import functools
import json
import statistics
import time
import unittest.mock

import runtime_settings  # noqa: F401  # isort: skip  (It sets the environment.)
import keras
import numpy as np
import tensorflow as tf
from cases import MIB, command, in_turns, run_cases, timed
from contestant import peak_bytes
from peers import ours
from workloads import WORKLOADS

import dist_train as dt
from dist_train.distribute import strategy
from dist_train.engine.audit import Audit
from dist_train.inspection import decision
from dist_train.storage import files

_BATCHES = 2


def share_of_start(owner, method, names):
    """A method's share of the time to the first update, in a process that is warm."""
    shares, original = {}, getattr(owner, method)

    def timing(*arguments):
        began = time.perf_counter()
        result = original(*arguments)
        spent[-1] += time.perf_counter() - began
        return result

    with unittest.mock.patch.object(owner, method, timing):
        for name in names:
            spent, whole = [], []
            for _ in range(3):
                spent.append(0)
                whole.append(timed(lambda name=name: ours.build(WORKLOADS[name])(1)))
            shares[name] = max(part / total for part, total in zip(spent, whole, strict=True))
    return ", ".join(f"{share:.1%} for {name}" for name, share in shares.items())


def self_check(folder):
    return share_of_start(decision, "inspect", ("tiny", "mlp", "cnn", "transformer"))


def audit(folder):
    return share_of_start(Audit, "drops_any", ("tiny", "mlp", "cnn", "transformer"))


def masks(folder):
    """The check of each batch's attention masks, as a share of the trimmed update's time."""
    shares = {}
    for length, width, depth in ((32, 16, 1), (128, 64, 2), (512, 128, 2)):
        runner = dt.Runner(
            encoder,
            dt.Config(
                batch_size=32, accumulation_steps=2, cpu_devices=2, quiet=True, trim_padding=True
            ),
            {"length": length, "width": width, "depth": depth},
        )
        padding, leaves = runner.engine.pipeline.format.padding, runner.task.train_data
        assert padding.checks

        # A run pays once for opening its pipeline, so many batches are checked for each update.
        updates, repeats = 2**11 // length, 2**16 // length

        def lengths(padding, leaves=leaves, repeats=repeats):
            batches = tf.data.Dataset.from_tensor_slices(leaves).batch(32).cache().repeat(repeats)
            found = batches.map(lambda *batch: padding.real_lengths(batch)).batch(2**10)
            return lambda: list(found)

        unchecked = dataclasses.replace(padding, checks=())
        calls = functools.partial(runner.train, updates), lengths(padding), lengths(unchecked)
        with_check, without = in_turns(calls, rounds=3)
        shares[f"length {length} and width {width}"] = (
            (with_check - without) * updates / (repeats * _BATCHES)
        )
    return ", ".join(f"{share:.2%} at {name}" for name, share in shares.items())


def encoder(length: int, width: int, depth: int):
    random, layers = np.random.default_rng(0), keras.layers
    real = np.arange(length) < random.integers(1, length, (32 * _BATCHES, 1))
    tokens = np.int32(random.integers(1, 100, real.shape) * real)
    x = layers.Embedding(100, width, mask_zero=True)(inputs := keras.Input([length], dtype="int32"))
    for _ in range(depth):
        x = layers.Dense(width, "gelu")(layers.MultiHeadAttention(2, width // 2)(x, x))
    model = keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(x)))
    data = tokens, np.float32(tokens[:, :1] / 100)
    return dt.Task(model=model, optimizer=keras.optimizers.Adam(), loss="mse", train_data=data)


def gathering(name: str = "mlp", whole: bool = True, to: str = ""):
    hooks = [lambda runner, event: files.write_json(to, peak_bytes())] if to else []
    return dataclasses.replace(ours.task(WORKLOADS[name]), whole_batch=whole, hooks=hooks)


def whole_batch_time(folder):
    """One loss on the whole-batch path and off it, in turns."""
    ratios = {}
    for name in ("mlp", "cnn", "transformer"):
        settings = ours.config(WORKLOADS[name], jit_compile=False)
        runners = [
            dt.Runner(gathering, settings, {"name": name, "whole": x}) for x in (True, False)
        ]
        rounds = [[timed(lambda r=runner: r.train(20)) for runner in runners] for _ in range(8)]
        ratios[name] = statistics.median(whole / apart for whole, apart in rounds[1:])
    return ", ".join(f"{ratio:.2f}× for {name}" for name, ratio in ratios.items())


def whole_batch_memory(folder):
    """Peak memory of `cnn` on the whole-batch path, at one micro-batch size."""
    peaks = []
    for count in (2, 32):
        command(
            *("train", f"--task={__file__}:gathering", "--set=name=cnn", f"--set=to={folder}/peak"),
            *(f"--batch_size={32 * count}", f"--accumulation_steps={count}", "--steps=4"),
            "--cpu_devices=2",
        )
        peaks.append(json.loads((folder / "peak").read_text()) / MIB)
    return f"{peaks[0]:.0f} MiB with 2 micro-batches, {peaks[1]:.0f} MiB with 32"


if __name__ == "__main__":
    strategy.logical_cpus(2)
    run_cases(self_check, audit, masks, whole_batch_time, whole_batch_memory)
