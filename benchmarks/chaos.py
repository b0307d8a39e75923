"""Kills supervised runs at seeded random moments, and checks that they end bit-identical.

    python benchmarks/chaos.py [--kills=50] [--seed=0]

Half of the kills go to a one-process run and half to a two-worker run. Every other one waits
for a checkpoint to be half-written. `--freeze` instead times the recovery from one SIGSTOP.
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import pathlib
import random
import signal
import subprocess
import sys
import tempfile
import time

import psutil

from dist_train.storage.workdir import Workdir


def task(end_file: str):
    """Has shuffling, augmentation, dropout, batch norm, a schedule, EMA and loss scaling.

    It ends at the step in `end_file`, which is written once the last kill has been made.
    """
    import keras
    import numpy as np
    import tensorflow as tf

    import dist_train as dt

    x = np.random.default_rng(0).standard_normal((1003, 16), "float32")
    y = x[:, :4].argmax(1)

    def end(runner, event):
        if os.path.exists(end_file) and event.step >= int(pathlib.Path(end_file).read_text()):
            runner.stop()

    layers = keras.layers
    hidden = [layers.Dense(64, "relu"), layers.BatchNormalization(), layers.Dropout(0.1)]
    adam = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 10**4), use_ema=True)
    return dt.Task(
        model=keras.Sequential([*hidden, layers.Dense(4)]),
        optimizer=keras.optimizers.LossScaleOptimizer(adam, dynamic_growth_steps=100),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        train_data=dt.data.arrays(x, y).map(
            lambda x, y, seed: (x + 0.1 * tf.random.stateless_normal([16], seed), y)
        ),
        eval_data=(x[:100], y[:100]),
        hooks=[end],
    )


class SupervisedRun:
    def __init__(self, workdir, workers):
        self.workdir = workdir
        self.end_file = workdir.parent / f"end-{workers}"
        layout = "--cpu_devices=2" if workers == 1 else "--cpu_devices=1"
        command = [
            *(
                sys.executable,
                "-m",
                "dist_train",
                "launch",
                f"--workers={workers}",
                "--max_restarts=1000",
                "--backoff=0",
            ),
            *(
                "--",
                "train",
                f"--task={__file__}:task",
                f"--workdir={workdir}",
                "--steps=100000000",
                f"--set=end_file={self.end_file}",
                layout,
            ),
            *(
                "--batch_size=32",
                "--accumulation_steps=2",
                "--nojit_compile",
                "--log_every=7",
                "--eval_every=90",
                "--checkpoint_every=11",
            ),
        ]
        self.supervisor = subprocess.Popen(command, stderr=subprocess.DEVNULL)

    def wait_for(self, condition, pause=0.02):
        while not (result := condition()):
            if self.supervisor.poll() is not None:
                raise SystemExit(
                    "The run ended too "
                    f"soon:\n{(self.workdir / 'launch/logs/worker-0.log').read_text()[-3000:]}"
                )
            time.sleep(pause)
        return result

    def wait_until_training(self):
        """Returns once a record newer than this call has been written."""
        since, path = time.time(), self.workdir / "metrics.jsonl"

        def has_new_record():
            with contextlib.suppress(OSError, ValueError, IndexError):
                return json.loads(path.read_bytes().splitlines()[-1])["time"] > since

        self.wait_for(has_new_record)

    def half_written(self):
        return {
            folder
            for folder in self.workdir.glob("checkpoints/*")
            if not (folder / "manifest.json").exists()
        }

    def workers(self):
        return [
            worker
            for agent in psutil.Process(self.supervisor.pid).children()
            for worker in agent.children()
        ]

    def records(self):
        return Workdir(str(self.workdir)).records()

    def result(self):
        from dist_train.storage import checkpoint

        if self.supervisor.wait():
            raise SystemExit(f"The run in {self.workdir} ended with {self.supervisor.returncode}.")
        folder = Workdir(str(self.workdir))
        tensors = {
            name: value.tobytes()
            for name, value in checkpoint.choose(folder, "latest").tensors.items()
        }
        return tensors, [(r["step"], r["split"], r["loss"], r["accuracy"]) for r in self.records()]


def torment(folder, workers, kills, seed):
    chance = random.Random(seed * 2 + workers)
    run, cut_short = SupervisedRun(folder / f"killed-{workers}", workers), 0
    try:
        for kill in range(kills):
            run.wait_until_training()
            group = run.workers()
            left_over = run.half_written()
            time.sleep(chance.uniform(0, 1.5))
            in_a_save = kill % 2 == 0
            if in_a_save:
                run.wait_for(lambda old=left_over: run.half_written() - old, pause=0)
            # The first worker is the one that saves.
            (group[0] if in_a_save else chance.choice(group)).kill()
            psutil.wait_procs(group, 60)
            cut_short += bool(run.half_written() - left_over)
        steps = max(record["step"] for record in run.records()) + 50
        run.end_file.write_text(str(steps))
        killed = run.result()
    finally:
        run.supervisor.kill()
    same = killed == SupervisedRun(folder / f"unbroken-{workers}", workers).result()
    verdict = "bit-identical" if same else "DIFFERENT"
    print(
        f"{workers} worker(s), {killed[1][-1][0]} updates, {kills} kills, "
        f"{cut_short} of them during a save: {verdict}"
    )
    return same


def time_recovery(folder):
    run = SupervisedRun(folder / "frozen", 2)
    try:
        for number in (signal.SIGKILL, signal.SIGSTOP):
            run.wait_until_training()
            group, began = run.workers(), time.monotonic()
            os.kill(group[1].pid, number)
            psutil.wait_procs(group, 600)
            run.wait_until_training()
            print(f"{number.name}: training again after {time.monotonic() - began:.0f} s")
    finally:
        run.supervisor.terminate()
        run.supervisor.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--freeze", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, concurrent.futures.ThreadPoolExecutor() as pool:
        if given.freeze:
            return time_recovery(pathlib.Path(name))
        shares = {1: given.kills // 2, 2: given.kills - given.kills // 2}
        runs = [
            pool.submit(torment, pathlib.Path(name), workers, kills, given.seed)
            for workers, kills in shares.items()
        ]
        return not all([run.result() for run in runs])  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
