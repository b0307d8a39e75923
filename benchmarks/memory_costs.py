"""The memory that features cost, each as a ratio within one run.

python benchmarks/memory_costs.py [CASE ...]
"""

import dataclasses
import json
import os
import subprocess
import sys

import runtime_settings  # noqa: F401  # isort: skip  (It sets the environment.)
import arena
import keras
import numpy as np
import psutil
import tensorflow as tf
from cases import FASHION_MNIST, MIB, command, run_cases
from contestant import peak_bytes, reset_peak
from peers import ours
from workloads import WORKLOADS

import dist_train as dt
from dist_train.distribute import strategy
from dist_train.recipes.builders import FashionMnistFiles
from dist_train.recipes.fashion_mnist import fashion_mnist
from dist_train.storage import files

MLP = WORKLOADS["mlp"]


def fit_arrays(folder):
    """The peak memory that `fit` adds for 600 MB of arrays, over their size."""
    x, peaks = np.ones((150_000, 1000), "float32"), []
    for rows in (5000, len(x)):  # The first call pays for all that does not grow with the data.
        with dt.scope(dt.Config(cpu_devices=2, quiet=True)):
            (model := keras.Sequential([keras.layers.Dense(1)])).compile("adam", "mse")
        reset_peak()
        dt.fit(model, x[:rows], x[:rows, :1], 256, verbose=0)
        peaks.append(peak_bytes())
    return f"{(peaks[1] - peaks[0]) / x.nbytes:.2f}×"


def many_models(folder):
    """Resident memory over 50 models of 2.6M parameters, trained one after another."""
    small, resident = dataclasses.replace(MLP, updates=2), []
    for seed in range(50):
        dt.Runner(lambda: ours.task(small), ours.config(small, steps=2, seed=seed)).train()
        resident.append(psutil.Process().memory_info().rss / MIB)
    return (
        f"TensorFlow {tf.__version__}: {resident[4]:.0f} MiB after the 5th, {resident[-1]:.0f} "
        f"MiB after the 50th: {resident[-1] / resident[4] - 1:+.1%}"
    )


def large_models(folder):
    """Resident memory from the 2nd to the 5th language model that XLA compiles in one process."""
    settings = dt.Config(batch_size=8, steps=2, cpu_devices=2, jit_compile=True, quiet=True)
    resident = []
    for _ in range(5):
        dt.Runner("language_model", settings, {"blocks": 4, "width": 256}).train(2)
        resident.append(psutil.Process().memory_info().rss / MIB)
    return f"{resident[-1] - resident[1]:+.0f} MiB"


def memory_by_micro_batches(folder):
    """Peak memory of `cnn` at one micro-batch size, on the same data."""
    peaks = []
    for count in (4, 40):
        own = {"batch_size": 32 * count, "micro_batches": count, "updates": 160 // count}
        contestant = arena.Contestant("ours", "cnn", workload=own)
        peaks.append(contestant.train(own["updates"])["bytes"] / MIB)
        contestant.close()
    return (
        f"{peaks[0]:.0f} MiB with 4 micro-batches, {peaks[1]:.0f} MiB with 40: "
        f"{peaks[1] / peaks[0]:.2f}×"
    )


def streamed(split: str = "", source: str = "", to: str = ""):
    data = dt.data.tfds(
        FashionMnistFiles(source) if source else "fashion_mnist", split, cache=False
    )
    hooks = [lambda runner, event: files.write_json(to, peak_bytes())]
    changes = {"train_data": data, "eval_data": None, "hooks": hooks}
    return dt.Task(**vars(fashion_mnist(source or None)) | changes)


def memory_by_dataset(folder):
    """Peak memory over one streamed epoch of Fashion-MNIST."""
    fashion_mnist(FASHION_MNIST).train_data.open(0, 1)  # Prepares it for both.
    peaks = []
    for split in ("train[:6000]", "train"):
        values = {"split": split, "source": FASHION_MNIST or "", "to": folder / "peak"}
        command(
            *("train", f"--task={__file__}:streamed", "--batch_size=128", "--cpu_devices=2"),
            *(f"--set={name}={value}" for name, value in values.items()),
        )
        peaks.append(json.loads((folder / "peak").read_text()) / MIB)
    return (
        f"{peaks[0]:.0f} MiB for 6,000 examples, {peaks[1]:.0f} MiB for 60,000: "
        f"{peaks[1] / peaks[0]:.2f}×"
    )


def widening(examples: int = 0):
    """Makes 4 kB of outputs from each number."""
    data = tf.data.Dataset.range(examples).map(lambda n: (tf.cast([n], tf.float32), [0.0]))
    model, optimizer = keras.layers.Dense(1024), keras.optimizers.SGD()
    return dt.Task(model=model, optimizer=optimizer, loss="mse", train_data=data, predict_data=data)


def predict_memory(folder):
    """Peak memory of `predict`, by the size of the data."""
    command(
        *("train", f"--task={__file__}:widening", "--set=examples=256", "--batch_size=256"),
        *(f"--workdir={folder}/run", "--cpu_devices=2"),
    )
    peaks = []
    for examples in (20_000, 200_000):
        flags = f"--workdir={folder}/run", f"--set=examples={examples}", f"--to={folder}/out.npz"
        child = subprocess.Popen([sys.executable, "-m", "dist_train", "predict", *flags])
        peaks.append(os.wait4(child.pid, 0)[2].ru_maxrss / 1024)
        assert (folder / "out.npz").stat().st_size > 4096 * examples
    return (
        f"{peaks[0]:.0f} MiB for 20,000 examples, {peaks[1]:.0f} MiB for 200,000: "
        f"{peaks[1] / peaks[0]:.2f}×"
    )


if __name__ == "__main__":
    strategy.logical_cpus(2)
    run_cases(
        fit_arrays,
        many_models,
        large_models,
        memory_by_micro_batches,
        memory_by_dataset,
        predict_memory,
    )
