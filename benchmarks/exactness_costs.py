"""What the self-check and whole-batch losses cost, each as a ratio within one run.

python benchmarks/exactness_costs.py [CASE ...]
"""

import dataclasses
import json
import statistics
import time
import unittest.mock

import runtime_settings  # noqa: F401  # isort: skip  (It sets the environment.)
from cases import MIB, command, run_cases, timed
from contestant import peak_bytes
from peers import ours
from workloads import WORKLOADS

import dist_train as dt
from dist_train.distribute import strategy
from dist_train.inspection import decision
from dist_train.storage import files


def self_check(folder):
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
    run_cases(self_check, whole_batch_time, whole_batch_memory)
