"""What dist_train's features cost, each as a ratio within one run.

python benchmarks/costs.py [CASE ...] [--fashion_mnist=FOLDER]
"""

import argparse
import dataclasses
import functools
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
import unittest.mock

import runtime_settings  # noqa: F401  # isort: skip  (It sets the environment.)
import arena
import keras
import numpy as np
import psutil
import tensorflow as tf
from contestant import peak_bytes
from peers import ours
from workloads import WORKLOADS

import dist_train as dt
from dist_train.distribute import strategy
from dist_train.inspection import decision
from dist_train.recipes.builders import FashionMnistFiles
from dist_train.recipes.fashion_mnist import fashion_mnist
from dist_train.storage import checkpoint, checkpoint_writer, files
from dist_train.storage.workdir import Workdir

MLP = WORKLOADS["mlp"]
MIB = 2**20


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def mlp():
    return ours.task(MLP)


def first_update(given, folder):
    """Time to the first update, by the number of micro-batches."""
    tiny, seconds = WORKLOADS["tiny"], {2: [], 512: []}
    for _ in range(4):
        for count, times in seconds.items():
            own = dataclasses.replace(tiny, batch_size=16 * count, micro_batches=count, updates=4)
            times.append(timed(lambda own=own: ours.build(own)(1)))
    few, many = (statistics.median(times[1:]) for times in seconds.values())
    return f"{few:.2f} s with 2 micro-batches, {many:.2f} s with 512: {many / few:.2f}×"


def _in_turns(calls, rounds=7):
    """Each call's time over the first's, as a median."""
    times = np.array([list(map(timed, calls)) for _ in range(rounds + 1)])[1:]
    return np.median(times[:, 1:] / times[:, :1], axis=0)


def short_epochs(given, folder):
    """The speed of `tiny` in epochs of 32 updates, over that in one long epoch."""
    shares = []
    for source in (tuple, tf.data.Dataset.from_tensor_slices):
        calls = []
        for updates in (32, 2**14):
            own = dataclasses.replace(WORKLOADS["tiny"], updates=updates)
            task = functools.partial(ours.task, own, source(own.data()))
            runner = dt.Runner(task, ours.config(own, shuffle=True))
            calls.append(functools.partial(runner.train, 512))
        shares += [*_in_turns(calls)]
    return "{:.0%} from arrays, {:.0%} from a Dataset".format(*shares)


def evaluation(given, folder):
    """An evaluation of one batch of `tiny`, in updates."""
    tiny = dataclasses.replace(WORKLOADS["tiny"], updates=2**14)
    batch = dataclasses.replace(tiny, updates=1).data()
    runner = dt.Runner(
        lambda: dataclasses.replace(ours.task(tiny), eval_data=batch), ours.config(tiny)
    )
    return f"{512 * _in_turns([lambda: runner.train(512), runner.evaluate])[0]:.0f} updates"


def one_replica(given, folder):
    """The speed of `tiny` on one replica, over that of Keras on JAX on one device."""
    work = {"workload": {"updates": 2048}}
    own = arena.Contestant("ours", "tiny", cpu_devices=1, **work)
    jax = arena.Contestant("keras_fit", "tiny", "jax", steps_per_execution=64, **work)
    arena.take_turns([own, jax], 2048)
    own.close(), jax.close()
    return f"{np.median(np.divide(jax.rounds, own.rounds)[1:]):.2f}×"


def memory_by_micro_batches(given, folder):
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


def command(*arguments):
    program = [sys.executable, "-m", "dist_train", *arguments]
    if (done := subprocess.run(program, capture_output=True, text=True, check=False)).returncode:
        raise RuntimeError(done.stderr)


def streamed(split: str = "", source: str = "", to: str = ""):
    data = dt.data.tfds(
        FashionMnistFiles(source) if source else "fashion_mnist", split, cache=False
    )
    hooks = [lambda runner, event: files.write_json(to, peak_bytes())]
    changes = {"train_data": data, "eval_data": None, "hooks": hooks}
    return dt.Task(**vars(fashion_mnist(source or None)) | changes)


def memory_by_dataset(given, folder):
    """Peak memory over one streamed epoch of Fashion-MNIST."""
    fashion_mnist(given.fashion_mnist or None).train_data.open(0, 1)  # Prepares it for both.
    peaks = []
    for split in ("train[:6000]", "train"):
        values = {"split": split, "source": given.fashion_mnist, "to": folder / "peak"}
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


def predict_memory(given, folder):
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


def tfds_overhead(given, folder):
    """Fashion-MNIST through TFDS with records and checkpoints, against bare tensors."""

    def task(cached):
        made = fashion_mnist(given.fashion_mnist or None)
        data = made.train_data.open(0, 1).load(tf.range(60_000)) if cached else made.train_data
        return dt.Task(**vars(made) | {"train_data": data, "eval_data": None})

    bare = dt.Config(
        batch_size=128, accumulation_steps=4, cpu_devices=2, quiet=True, log_every=10**6
    )
    full = dataclasses.replace(bare, workdir=str(folder), log_every=10, checkpoint_every=50)
    runners = [dt.Runner(task, bare, {"cached": True}), dt.Runner(task, full, {"cached": False})]
    rounds = [[timed(lambda r=runner: r.train(50)) for runner in runners] for _ in range(6)][1:]
    return f"{statistics.median(a / b for a, b in rounds):.0%} of the speed on cached tensors"


def traffic(given, folder):
    """Bytes that two workers send per update of `mlp`, counted on the loopback interface."""
    sent = {}
    for count in (1, 16):
        command(
            *("launch", "--workers=2", "--", "train", f"--task={__file__}:counted"),
            *(f"--set=to={folder}/sent", f"--workdir={folder}/{count}", "--nojit_compile"),
            *("--batch_size=256", f"--accumulation_steps={count}", "--steps=20", "--log_every=10"),
        )
        first, second = json.loads((folder / "sent").read_text())
        sent[count] = (second - first) / 10 / 2
    return (
        f"{sent[1] / MIB:.2f} MiB per worker with 1 micro-batch, {sent[16] / MIB:.2f} MiB with 16"
    )


def counted(to: str = ""):
    counts = []

    def count(runner, event):
        if event.kind == "train":
            counts.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)
            files.write_json(to, counts)

    return dt.Task(**vars(mlp()) | {"hooks": [count]})


def save_pause(given, folder):
    """What a save adds to the five updates of `mlp` that follow it."""
    engine = (runner := dt.Runner(mlp, ours.config(MLP, jit_compile=False))).engine
    runner.train(5)
    writer, manifest = (
        checkpoint_writer.Writer(Workdir(str(folder)), 1),
        {"progress": {"best": None}},
    )

    def save(wait):
        writer.save(writer.next_name(0), engine.state.snapshot(), manifest)
        if wait:
            writer.wait()

    rounds = []
    for _ in range(9):
        plain = timed(lambda: runner.train(5))
        pause = timed(lambda: save(False))
        during = timed(lambda: runner.train(5))
        writer.wait()
        rounds.append((pause, during - plain, timed(lambda: save(True))))
    pause, slowdown, blocking = np.median(rounds, axis=0) * 1e3
    return (
        f"a pause of {pause:.0f} ms, and {slowdown:.0f} ms more in the updates beside it; a "
        f"blocking save takes {blocking:.0f} ms"
    )


def resume_time(given, folder):
    """From making a runner to the end of its first update, for `mlp`.

    The late checkpoint is the early one with its position moved on, since nothing else in a
    checkpoint depends on the step and 100,000 real updates would take hours.
    """
    settings = {
        step: ours.config(MLP, jit_compile=False, shuffle=True, workdir=f"{folder}/{step}")
        for step in (100, 100_000)
    }
    dt.Runner(mlp, settings[100]).train(100)
    stored = checkpoint.choose(Workdir(settings[100].workdir), "latest")
    epoch, done = divmod(100_000, MLP.updates)
    stored.manifest["progress"]["cursor"] = {
        "step": 100_000,
        "epoch": epoch,
        "position": done * MLP.batch_size,
    }
    writer = checkpoint_writer.Writer(Workdir(settings[100_000].workdir), 1)
    writer.save("step-000100000", stored.tensors, stored.manifest)
    writer.wait()
    rounds = [
        [timed(lambda c=c: dt.Runner(mlp, c).train(1)) for c in settings.values()] for _ in range(3)
    ]
    early, late = np.median(rounds, axis=0)
    return f"{early:.2f} s at step 100, {late:.2f} s at step 100,000: {late / early:.2f}×"


def many_models(given, folder):
    """Resident memory over 50 models of 2.6M parameters, trained one after another."""
    small, resident = dataclasses.replace(MLP, updates=2), []
    for seed in range(50):
        dt.Runner(lambda: ours.task(small), ours.config(small, steps=2, seed=seed)).train()
        resident.append(psutil.Process().memory_info().rss / MIB)
    return (
        f"TensorFlow {tf.__version__}: {resident[4]:.0f} MiB after the 5th, {resident[-1]:.0f} "
        f"MiB after the 50th: {resident[-1] / resident[4] - 1:+.1%}"
    )


def large_models(given, folder):
    """Resident memory from the 2nd to the 5th language model that XLA compiles in one process."""
    settings = dt.Config(batch_size=8, steps=2, cpu_devices=2, jit_compile=True, quiet=True)
    resident = []
    for _ in range(5):
        dt.Runner("language_model", settings, {"blocks": 4, "width": 256}).train(2)
        resident.append(psutil.Process().memory_info().rss / MIB)
    return f"{resident[-1] - resident[1]:+.0f} MiB"


def self_check(given, folder):
    """The self-check's share of the time to the first update, in a process that is warm."""
    shares, verdict = {}, decision.inspect

    def settle(*arguments):
        began = time.perf_counter()
        analysis = verdict(*arguments)
        spent.append(time.perf_counter() - began)
        return analysis

    with unittest.mock.patch.object(decision, "inspect", settle):
        for name in ("tiny", "mlp", "cnn", "transformer"):
            spent = []
            whole = [timed(lambda name=name: ours.build(WORKLOADS[name])(1)) for _ in range(3)]
            shares[name] = max(part / total for part, total in zip(spent, whole, strict=True))
    return ", ".join(f"{share:.1%} for {name}" for name, share in shares.items())


def gathering(name: str = "mlp", whole: bool = True, to: str = ""):
    hooks = [lambda runner, event: files.write_json(to, peak_bytes())] if to else []
    return dataclasses.replace(ours.task(WORKLOADS[name]), whole_batch=whole, hooks=hooks)


def whole_batch_time(given, folder):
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


def whole_batch_memory(given, folder):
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


CASES = [
    large_models,
    self_check,
    whole_batch_time,
    whole_batch_memory,
    many_models,
    first_update,
    short_epochs,
    evaluation,
    one_replica,
    memory_by_micro_batches,
    memory_by_dataset,
    predict_memory,
    tfds_overhead,
    traffic,
    save_pause,
    resume_time,
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(case.__name__ for case in CASES))
    parser.add_argument(
        "--fashion_mnist", default="", help="a folder of its files, in place of a download"
    )
    given = parser.parse_args()
    strategy.logical_cpus(2)
    for case in CASES:
        if not given.cases or case.__name__ in given.cases:
            with tempfile.TemporaryDirectory() as folder:
                print(f"{case.__name__}: {case(given, pathlib.Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
