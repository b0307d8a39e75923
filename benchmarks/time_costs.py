"""The time that features cost, each as a ratio within one run.

python benchmarks/time_costs.py [CASE ...]
"""

import dataclasses
import functools
import json
import pathlib
import statistics
import subprocess
import sys
import time

import runtime_settings  # noqa: F401  # isort: skip  (It sets the environment.)
import arena
import keras
import numpy as np
import psutil
import tensorflow as tf
from cases import FASHION_MNIST, MIB, command, in_turns, run_cases, timed
from peers import ours
from workloads import WORKLOADS

import dist_train as dt
from dist_train.distribute import strategy
from dist_train.recipes.fashion_mnist import fashion_mnist
from dist_train.storage import checkpoint, checkpoint_writer, files
from dist_train.storage.progress import Cursor, Window
from dist_train.storage.workdir import Workdir

MLP = WORKLOADS["mlp"]


def mlp():
    return ours.task(MLP)


def first_update(folder):
    """Time to the first update, by the number of micro-batches."""
    tiny, seconds = WORKLOADS["tiny"], {2: [], 512: []}
    for _ in range(4):
        for count, times in seconds.items():
            own = dataclasses.replace(tiny, batch_size=16 * count, micro_batches=count, updates=4)
            times.append(timed(lambda own=own: ours.build(own)(1)))
    few, many = (statistics.median(times[1:]) for times in seconds.values())
    return f"{few:.2f} s with 2 micro-batches, {many:.2f} s with 512: {many / few:.2f}×"


def later_fit(folder):
    """The CPU time of a later short call of `fit` on one model, over that of the first."""
    x = np.random.default_rng(0).standard_normal((256, 64), "float32")
    for _ in range(2):  # The first model warms the process up.
        with dt.scope(dt.Config(cpu_devices=2, quiet=True)):
            layers = [keras.layers.Dense(64, "relu") for _ in range(4)]
            (model := keras.Sequential([keras.Input([64]), *layers])).compile("adam", "mse")
        call = functools.partial(dt.fit, model, x, x, 64, verbose=0)
        first, *later = (timed(call, time.process_time) for _ in range(8))
    return f"{first:.2f} s for the first, and then {statistics.median(later) / first:.2f} of that"


def many_variables(folder):
    """One update of 2,000 variables of four values on two replicas, over plain Keras's on one.

    Each side has a process of its own, whose imports count too.
    """

    def cost(*before):
        program = [sys.executable, *before, pathlib.Path(__file__).with_name("many_variables.py")]
        done = subprocess.run(program, capture_output=True, check=True)
        return np.array(json.loads(done.stdout.splitlines()[-1]))

    own, plain = cost("-m", "dist_train", "run", "--cpu_devices=2", "--"), cost()
    return (
        f"{own[0]:.0f} s of CPU and {own[1] / MIB:,.0f} MiB, which is "
        "{:.2f}× and {:.2f}× of plain Keras".format(*own / plain)
    )


def later_trial(folder):
    """The CPU time of a sweep's later trial with another learning rate, over that of the first."""
    x, began = np.random.default_rng(0).standard_normal((8192, 64), "float32"), {}

    def task(lr: float = 1e-3):
        began.setdefault(lr, time.process_time())
        layers = [keras.layers.Dense(64, "relu") for _ in range(4)]
        model, optimizer = keras.Sequential([keras.Input([64]), *layers]), keras.optimizers.Adam(lr)
        data = {"train_data": (x, x), "eval_data": (x[:64], x[:64])}
        return dt.Task(model=model, optimizer=optimizer, loss="mse", **data)

    def ratio(name, steps, trials=5):
        began.clear()
        settings = {"batch_size": 64, "cpu_devices": 2, "quiet": True, "eval_every": steps}
        config = dt.Config(workdir=f"{folder}/{name}", steps=steps, **settings)
        dt.sweep(task, config, {"lr": [1e-3 * (n + 1) for n in range(trials)]})
        first, *later = np.diff(list(began.values()))
        return f"{first:.2f} s and then {np.median(later) / first:.2f} of that for {steps} updates"

    ratio("warm-up", 1, trials=3)
    return "; ".join(ratio(str(steps), steps) for steps in (16, 1000))


def short_epochs(folder):
    """The speed of `tiny` in epochs of 32 updates, over that in one long epoch."""
    shares = []
    for source in (tuple, tf.data.Dataset.from_tensor_slices):
        calls = []
        for updates in (32, 2**14):
            own = dataclasses.replace(WORKLOADS["tiny"], updates=updates)
            task = functools.partial(ours.task, own, source(own.data()))
            runner = dt.Runner(task, ours.config(own, shuffle=True))
            calls.append(functools.partial(runner.train, 512))
        shares += [*in_turns(calls)]
    return "{:.0%} from arrays, {:.0%} from a Dataset".format(*shares)


def evaluation(folder):
    """An evaluation of one batch of `tiny`, in updates."""
    tiny = dataclasses.replace(WORKLOADS["tiny"], updates=2**14)
    batch = dataclasses.replace(tiny, updates=1).data()
    runner = dt.Runner(
        lambda: dataclasses.replace(ours.task(tiny), eval_data=batch), ours.config(tiny)
    )
    return f"{512 * in_turns([lambda: runner.train(512), runner.evaluate])[0]:.0f} updates"


def one_replica(folder):
    """The speed of `tiny` on one replica, over that of Keras on JAX on one device."""
    work = {"workload": {"updates": 2048}}
    own = arena.Contestant("ours", "tiny", cpu_devices=1, **work)
    jax = arena.Contestant("keras_fit", "tiny", "jax", steps_per_execution=64, **work)
    arena.take_turns([own, jax], 2048)
    own.close(), jax.close()
    return f"{np.median(np.divide(jax.rounds, own.rounds)[1:]):.2f}×"


def tfds_overhead(folder):
    """Fashion-MNIST through TFDS with records and checkpoints, against bare tensors."""

    def task(cached):
        made = fashion_mnist(FASHION_MNIST)
        data = made.train_data.open(0, 1).load(tf.range(60_000)) if cached else made.train_data
        return dt.Task(**vars(made) | {"train_data": data, "eval_data": None})

    bare = dt.Config(
        batch_size=128, accumulation_steps=4, cpu_devices=2, quiet=True, log_every=10**6
    )
    full = dataclasses.replace(bare, workdir=str(folder), log_every=10, checkpoint_every=50)
    runners = [dt.Runner(task, bare, {"cached": True}), dt.Runner(task, full, {"cached": False})]
    rounds = [[timed(lambda r=runner: r.train(50)) for runner in runners] for _ in range(6)][1:]
    return f"{statistics.median(a / b for a, b in rounds):.0%} of the speed on cached tensors"


def traffic(folder):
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


def save_pause(folder):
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


def resume_time(folder):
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


def late_resume(folder):
    """The time to the first update at the end of an epoch of a million, over that at its start."""
    import grain

    for number in range(256):
        with tf.io.TFRecordWriter(f"{folder}/{number}.tfrecord") as writer:
            for _ in range(4096):
                writer.write("1.0")
    sources = {
        "Grain": lambda: grain.MapDataset.range(2**20).shuffle(0).map(lambda n: ([1.0], 1.0)),
        "TFRecords": lambda: dt.data.tfrecords(
            f"{folder}/*.tfrecord", lambda text: (tf.strings.to_number([text]), 1.0)
        ),
    }

    def resume(source, step):
        def task():
            model, optimizer = keras.layers.Dense(1), keras.optimizers.SGD()
            return dt.Task(model=model, optimizer=optimizer, loss="mse", train_data=source())

        runner = dt.Runner(task, dt.Config(batch_size=256, cpu_devices=2, quiet=True, steps=100))
        runner.engine.advance(Cursor(step=step, position=256 * step), 1, Window())

    ratios = {
        name: in_turns([functools.partial(resume, source, step) for step in (10, 4000)])[0]
        for name, source in sources.items()
    }
    return ", ".join(f"{ratio:.2f}× from {name}" for name, ratio in ratios.items())


if __name__ == "__main__":
    strategy.logical_cpus(2)
    run_cases(
        first_update,
        later_fit,
        many_variables,
        later_trial,
        short_epochs,
        evaluation,
        one_replica,
        tfds_overhead,
        traffic,
        save_pause,
        resume_time,
        late_resume,
    )
