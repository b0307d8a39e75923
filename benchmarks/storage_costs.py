"""What Cloud Storage and long histories cost, each as a ratio within one run.

tests/offline python benchmarks/storage_costs.py [CASE ...]
"""

import json
import os
import statistics
import subprocess
import sys
import time

import dist_train as dt  # isort: skip
import keras
import numpy as np
from cases import run_cases
from stand_ins import gcs, s3

from dist_train.cli.main import main as command_line
from dist_train.storage import checkpoint, checkpoint_writer, records, sweep_files
from dist_train.storage.workdir import Workdir


def task():
    x = np.random.default_rng(0).standard_normal((2**16, 64), "float32")
    model = keras.Sequential([keras.layers.Dense(256, "relu"), keras.layers.Dense(64)])
    return dt.Task(model=model, optimizer=keras.optimizers.Adam(), loss="mse", train_data=(x, x))


def train(workdir, steps, environment):
    flags = f"--task={__file__}:task", "--batch_size=256", "--nojit_compile", "--quiet"
    command = sys.executable, "-m", "dist_train", "train", *flags, f"--steps={steps}"
    subprocess.run([*command, f"--workdir={workdir}"], env=os.environ | environment, check=True)


def pace(lines):
    """Updates per second from the first record to the last."""
    first, *_, last = map(json.loads, lines.splitlines())
    return (last["step"] - first["step"]) / (last["time"] - first["time"])


def against_local(folder, bucket, scheme, steps):
    ratios = []
    for turn in range(5):
        train(folder / str(turn), steps, {})
        train(f"{scheme}://bkt/{turn}", steps, bucket.environment)
        local = (folder / f"{turn}/{records.METRICS}").read_bytes()
        ratios.append(pace(bucket.objects[f"bkt/{turn}/{records.METRICS}"]) / pace(local))
    return f"{statistics.median(ratios):.0%} of local ({min(ratios):.0%} to {max(ratios):.0%})"


def cloud_speed(folder):
    """At 30 ms of latency and one write a second per object, with default logging."""
    with gcs.serving() as bucket:
        bucket.latency, bucket.limits_writes = 0.03, True
        return against_local(folder, bucket, "gs", 8000)


def s3_speed(folder):
    """On MinIO on this machine, with default logging."""
    with s3.serving() as bucket:
        return against_local(folder, bucket, "s3", 5000)


def cloud_bytes(folder):
    """Bytes written, other than tensors, by the run's length."""
    sent = []
    for steps in (4000, 40000):
        with gcs.serving() as bucket:
            train("gs://b/run", steps, bucket.environment)
            sent.append(sum(r.size for r in bucket.requests if "tensors" not in r.name))
    return f"{sent[0]:,} for 4,000 updates, {sent[1]:,} for 40,000: {sent[1] / sent[0]:.1f}×"


def tenfold(work, count):
    def case(folder):
        seconds = {count: [], 10 * count: []}
        for turn in range(3):
            for size, times in seconds.items():
                workdir = Workdir(str(folder / f"{turn}-{size}"))
                os.mkdir(workdir.path)
                began = time.perf_counter()
                work(workdir, size)
                times.append(time.perf_counter() - began)
        few, many = map(statistics.median, seconds.values())
        return f"{few:.2f} s for {count}, {many:.2f} s for {10 * count}: {many / few:.1f}×"

    case.__name__ = work.__name__
    return case


def keep_checkpoints(workdir, count):
    writer = checkpoint_writer.Writer(workdir, keep=count)
    for step in range(count):
        writer.save(writer.next_name(step), {"w": np.float32(0)}, {"progress": {"best": None}})
    writer.wait()
    checkpoint.latest(workdir)


def keep_records(workdir, count):
    for step in range(count):
        workdir.add_line(records.METRICS, {"step": step, "split": "train", "loss": 1.0})
    records.truncate(workdir.path, count)
    workdir.records()


def untrainable(number: int = 0):
    raise ValueError("A trial that fails at once costs only the sweep's own work.")


def run_trials(workdir, count):
    grid = ",".join(map(str, range(count)))
    flags = f"--task={__file__}:untrainable", f"--grid=number={grid}", "--quiet"
    command_line(["dist-train", "sweep", *flags, f"--workdir={workdir.path}"])
    assert len(sweep_files.stored_trials(workdir)) == count


if __name__ == "__main__":
    growing = tenfold(keep_checkpoints, 50), tenfold(keep_records, 10_000), tenfold(run_trials, 10)
    run_cases(cloud_speed, s3_speed, cloud_bytes, *growing)
