"""Trains the language model on three layouts, and plots the loss curves over each other.

python benchmarks/layouts.py docs/images/layouts.png
"""

import pathlib
import sys

import numpy as np
from matplotlib.figure import Figure

import dist_train as dt

LAYOUTS = {(4, 8): "-", (2, 4): "--", (1, 1): ":"}

figure = Figure(figsize=(10, 3.2), layout="constrained")
left, right = figure.subplots(1, 2)
curves = {}
for replicas, count in LAYOUTS:
    config = dt.Config(
        batch_size=64,
        accumulation_steps=count,
        cpu_devices=replicas,
        steps=60,
        log_every=1,
        quiet=True,
    )
    history = dt.Runner("language_model", config).train()
    curves[replicas, count] = np.array(
        [record["loss"] for record in history if record["split"] == "train"]
    )
for width, (layout, losses) in zip((6, 3, 1.5), curves.items(), strict=True):
    label, gaps = "{}×{}".format(*layout), abs(losses - curves[1, 1])
    left.plot(losses, LAYOUTS[layout], linewidth=width, label=label)
    if layout != (1, 1):
        right.semilogy(gaps, ".", label=label)
        print(
            f"{label}: at most {gaps.max():.1e} from 1×1, whose last loss is {curves[1, 1][-1]:.4f}"
        )
left.set(xlabel="step", title="training loss")
right.set(xlabel="step", title="distance from 1×1")
left.legend(title="replicas × micro-batches")
figure.savefig(pathlib.Path(sys.argv[1]), dpi=100)
