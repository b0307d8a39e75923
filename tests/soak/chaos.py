"""Harms supervised runs at seeded random moments, and checks that they end bit-identical.

    tests/offline python tests/soak/chaos.py [--blows=200] [--seed=0]

A blow is SIGKILL, every other one in the middle of a save; SIGTERM or SIGHUP; or, on the Cloud
Storage emulator, an outage. `--freeze` instead times the recovery from one SIGSTOP.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import os
import pathlib
import random
import signal
import subprocess
import sys
import tempfile
import time

import psutil
from stand_ins import gcs

from dist_train.storage.workdir import Workdir

# Workers, whether the workdir is on gs://, and the share of the blows.
SETTINGS = [(1, False, 0.3), (2, False, 0.1), (1, True, 0.5), (2, True, 0.1)]
# The client gives up after about five seconds, so that some outages outlast it.
RETRIES = {"GCS_RETRY_CONFIG_INIT_DELAY_TIME_US": "100000", "GCS_RETRY_CONFIG_MAX_RETRIES": "5"}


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
    """A run in `folder`, or in `bucket` if there is one."""

    def __init__(self, folder, workers, bucket=None, end=None):
        folder.mkdir()
        self.workdir, self.bucket, self.end_file = folder / "run", bucket, folder / "end"
        if end:
            self.end_file.write_text(str(end))
        launch = "launch", f"--workers={workers}", "--max_restarts=1000", "--backoff=0"
        train = [
            *("train", f"--task={__file__}:task", f"--set=end_file={self.end_file}"),
            *(f"--workdir={'gs://b/run' if bucket else self.workdir}", "--steps=100000000"),
            *(f"--cpu_devices={2 // workers}", "--batch_size=32", "--accumulation_steps=2"),
            *("--nojit_compile", "--log_every=7", "--eval_every=900", "--checkpoint_every=11"),
        ]
        environment = os.environ | {"XDG_STATE_HOME": str(folder)}
        environment |= bucket.environment | RETRIES if bucket else {}
        self._log = folder / "log"
        with open(self._log, "w") as log:
            command = sys.executable, "-m", "dist_train", *launch, "--", *train
            self.supervisor = subprocess.Popen(command, stderr=log, env=environment)

    def wait_for(self, condition, pause=0.05):
        while not (result := condition()):
            if self.supervisor.poll() is not None:
                raise SystemExit(f"The run ended too soon:\n{self._log.read_text()[-3000:]}")
            time.sleep(pause)
        return result

    def wait_until_training(self):
        """Returns once a checkpoint newer than this call has been committed, with its step."""
        before = self._checkpoints()[0]
        return int(max(self.wait_for(lambda: self._checkpoints()[0] - before))[5:14])

    def half_written(self):
        committed, others = self._checkpoints()
        return {name for name in others if name > max(committed, default="")}

    def _checkpoints(self):
        """The names of the committed checkpoints, and of the others."""
        paths = []
        if self.bucket:
            paths = [name for name in list(self.bucket.objects) if "/step-" in name]
        for folder in self.workdir.glob("checkpoints/*"):
            paths.append(f"{folder}/{'manifest.json' * (folder / 'manifest.json').exists()}")
        names = {path: path.split("/")[-2] for path in paths}
        committed = {name for path, name in names.items() if path.endswith("manifest.json")}
        return committed, set(names.values()) - committed

    def workers(self):
        agents = psutil.Process(self.supervisor.pid).children()
        return [worker for agent in agents for worker in agent.children()]

    def result(self):
        from dist_train.storage import checkpoint

        if self.supervisor.wait():
            raise SystemExit(f"The run failed:\n{self._log.read_text()[-3000:]}")
        for name, content in self.bucket.objects.items() if self.bucket else ():
            path = self.workdir.parent / name.removeprefix("b/")
            path.parent.mkdir(parents=True, exist_ok=True)
            if not name.endswith("/"):
                path.write_bytes(content)
        folder = Workdir(str(self.workdir))
        tensors = checkpoint.choose(folder, "latest").tensors
        scores = [(r["step"], r["split"], r["loss"], r["accuracy"]) for r in folder.records()]
        return {name: value.tobytes() for name, value in tensors.items()}, scores


def strike(run, kind, chance):
    """Deals one blow. Returns what it came to."""
    group, left_over = run.workers(), run.half_written()
    time.sleep(chance.uniform(0, 0.3))
    if kind == "outage":
        run.bucket.fail("", chance.choice([429, 500, 503]))
        time.sleep(chance.choice([0.3, 0.3, 1, 1, 2, 8]))
        run.bucket.fault = lambda request: None
        return kind
    if kind == "kill in a save":
        run.wait_for(lambda: run.half_written() - left_over, pause=0.0005)
    # The first worker is the one that saves.
    victim = group[0] if kind == "kill in a save" else chance.choice(group)
    number = chance.choice([signal.SIGTERM, signal.SIGHUP]) if kind == "signal" else signal.SIGKILL
    with contextlib.suppress(psutil.NoSuchProcess):
        victim.send_signal(number)
    psutil.wait_procs(group, 120)
    if kind == "signal":
        return kind
    return "kill in a save" if run.half_written() - left_over else "kill"


def torment(folder, workers, in_cloud, blows, seed):
    chance, dealt = random.Random(f"{seed} {workers} {in_cloud}"), collections.Counter()
    kinds = ["kill in a save", "signal", "kill", *["outage"] * 5 * in_cloud]
    name = f"{workers} worker(s){', gs://' * in_cloud}"
    with gcs.serving() if in_cloud else contextlib.nullcontext() as bucket:
        run = SupervisedRun(folder / f"harmed-{workers}{in_cloud}", workers, bucket)
        try:
            for blow in range(blows):
                step = run.wait_until_training()
                dealt[strike(run, kinds[blow % len(kinds)], chance)] += 1
            # Far enough ahead that every worker reads it before the run gets there.
            end = max(step, run.wait_until_training()) + 300
            run.end_file.with_suffix(".new").write_text(str(end))
            run.end_file.with_suffix(".new").replace(run.end_file)
            harmed = run.result()
        finally:
            run.supervisor.kill()
    unbroken = SupervisedRun(folder / f"unbroken-{workers}{in_cloud}", workers, end=end).result()
    verdict = "bit-identical" if harmed == unbroken else "DIFFERENT"
    print(f"{name}, {harmed[1][-1][0]} updates, {dict(dealt)}: {verdict}", flush=True)
    return harmed == unbroken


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
    parser.add_argument("--blows", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--freeze", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, concurrent.futures.ThreadPoolExecutor() as pool:
        if given.freeze:
            return time_recovery(pathlib.Path(name))
        runs = [
            pool.submit(torment, pathlib.Path(name), workers, in_cloud, blows, given.seed)
            for workers, in_cloud, share in SETTINGS
            if (blows := round(share * given.blows))
        ]
        return not all([run.result() for run in runs])  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
