"""What a run pays before its first update, in CPU time and memory, with a process for each.

python benchmarks/startup.py [--rounds=5]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import runtime_settings  # isort: skip  (It sets the environment.)
from contestant import peak_bytes

SHORT, LONG = 50, 10_000
# Each case's replicas and planned updates. Without a plan it is Keras's mirrored `fit`.
CASES = {
    "fit": (2, None),
    **{f"short on {replicas}": (replicas, SHORT) for replicas in (1, 2, 8)},
    **{f"long on {replicas}": (replicas, LONG) for replicas in (1, 2, 8)},
    "restart": (2, LONG),
}
RATIOS = [
    ("short on 2", "fit"),
    ("long on 2", "fit"),
    ("short on 8", "short on 1"),
    ("long on 8", "long on 1"),
    ("restart", "long on 2"),
]


def first_update(replicas, steps, workdir):
    import keras
    import numpy as np

    from dist_train import Config, Runner, Task

    x = np.random.default_rng(0).standard_normal((2048, 64), "float32")

    def compiled():
        layers = [keras.layers.Dense(64, "relu") for _ in range(12)]
        model = keras.Sequential([keras.Input([64]), *layers])
        model.compile("adam", "mse")
        return model

    began = time.process_time()
    if steps:
        config = Config(
            batch_size=64, cpu_devices=replicas, steps=steps, quiet=True, workdir=workdir
        )
        Runner(lambda: Task(model=compiled(), train_data=(x, x)), config).train(1)
    else:
        with runtime_settings.mirrored(replicas).scope():
            model = compiled()
        model.fit(x[:64], x[:64], 64, verbose=0)
    return {"CPU time": time.process_time() - began, "peak memory": peak_bytes()}


def measured(case):
    """Every case has an empty cache for XLA. A restart resumes what a first process has left."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, f"--case={case}"]
        variables = os.environ | {"XDG_CACHE_HOME": folder, "TF_XLA_FLAGS": ""}
        if case == "restart":
            command.append(f"--workdir={folder}/run")
            subprocess.run(command, capture_output=True, check=True, env=variables)
        done = subprocess.run(command, capture_output=True, check=True, env=variables)
        return json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--case", choices=CASES, help="measure only this one, in this process")
    parser.add_argument("--workdir", help="for --case")
    given = parser.parse_args()
    if given.case:
        print(json.dumps(first_update(*CASES[given.case], given.workdir)))
        return
    rounds = [{case: measured(case) for case in CASES} for _ in range(given.rounds)]
    for own, other in RATIOS:
        cells = []
        for cost in rounds[0][own]:
            ratios = [each[own][cost] / each[other][cost] for each in rounds]
            cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})")
        print(f"| {own} ÷ {other} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
