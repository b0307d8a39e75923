"""Times dist_train and every peer on the same work, in turns, in one run.

python benchmarks/speed.py [--workloads=tiny,mlp] [--peers="Python loop"] [--plot=FILE]
"""

import argparse
import subprocess
import sys
from pathlib import Path

import arena
import numpy as np
from workloads import REPLICAS, WORKLOADS

OURS = "dist_train"
AGREEMENT = 5e-3  # Adam turns rounding near zero into whole steps, so losses drift a little.
# Each peer's module, its environment, and the settings to try. It races with its fastest.
PEERS = {
    OURS: ("ours", None, {}),
    "Python loop": ("python_loop", None, {}),
    "Orbit": ("orbit_loop", "orbit", {}),
    "Keras fit, TensorFlow, one device": ("keras_fit", None, {}),
    "Keras fit, JAX": ("keras_fit", "jax", {"devices": REPLICAS}),
    "PyTorch DDP": ("torch_ddp", "torch", {}),
    "Keras fit, JAX, one device": ("keras_fit", "jax", {}),
}


def variants(peer, workload):
    module, environment, options = PEERS[peer]
    if module == "keras_fit":
        options = options | {"steps_per_execution": 64 if workload.name == "tiny" else 1}
    if module in ("ours", "torch_ddp") or environment == "jax":
        return [options]
    choices = {"tiny": [True], "cnn": [False]}.get(workload.name, [False, True])
    return [options | {"jit": jit} for jit in choices]


def warmed_up(peer, workload):
    """The peer's fastest variant after one pass over the data, or `None` if all fail."""
    module, environment, _ = PEERS[peer]
    ready = []
    for options in variants(peer, workload):
        contestant = arena.Contestant(module, workload.name, environment, **options)
        try:
            contestant.first = contestant.train(1)["seconds"]
            contestant.loss = contestant.train(workload.updates - 1)["loss"]
            ready.append(contestant)
        except RuntimeError as error:
            print(f"{peer}: {str(error)[-300:]}", file=sys.stderr)
            contestant.close()
    if len(ready) > 1:
        arena.take_turns(ready, workload.updates, rounds=3)
        ready.sort(key=lambda contestant: contestant.median)
        ready[0].rounds.clear()
        for slower in ready[1:]:
            slower.close()
    return ready[0] if ready else None


def peak_operations_per_second():
    return float(subprocess.check_output([sys.executable, Path(__file__).with_name("peak.py")]))


def milliseconds(seconds):
    return np.format_float_positional(seconds * 1e3, 3, fractional=False, trim="-")


def race(workload, peers):
    field = {peer: warmed_up(peer, workload) for peer in peers}
    running = {peer: contestant for peer, contestant in field.items() if contestant}
    before = peak_operations_per_second()
    arena.take_turns(list(running.values()), workload.updates)
    peak = max(before, peak_operations_per_second())
    ours = running[OURS]
    for peer, own in field.items():
        if own is None:
            print(f"| {workload.name} | {peer} | failed | | | | | |")
            continue
        if abs(own.loss / ours.loss - 1) > AGREEMENT:
            raise SystemExit(
                f"{peer} did other work on {workload.name}: loss {own.loss}, not {ours.loss}"
            )
        spread = f"{milliseconds(min(own.rounds))}–{milliseconds(max(own.rounds))}"
        cells = (
            *(workload.name, peer + ", XLA" * own.options.get("jit", False)),
            *(
                f"{milliseconds(own.median)} ({spread})",
                f"{own.median / ours.median:.2f}",
                f"{own.first:.1f}",
            ),
            *(
                f"{own.last['bytes'] / 2**20:.0f}",
                f"{workload.operations_per_update / own.median / peak:.0%}",
                f"{own.loss:.4f}",
            ),
        )
        print(f"| {' | '.join(cells)} |", flush=True)
        own.close()
    return running


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 2.8), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, (name, field) in zip(panels, results.items(), strict=True):
        for row, peer in enumerate(PEERS):
            if peer in field:
                times = np.array(field[peer].rounds) * 1e3
                middle = np.median(times)
                color = "C1" if peer == OURS else "0.75" if "one device" in peer else "C0"
                panel.barh(
                    row, middle, xerr=[[middle - times.min()], [times.max() - middle]], color=color
                )
        panel.set(title=name, xlabel="ms per update")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(PEERS)), PEERS)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    parser.add_argument("--peers", default="", help="only those whose names hold one of these")
    parser.add_argument("--plot")
    given = parser.parse_args()
    peers = [p for p in PEERS if p == OURS or any(part in p for part in given.peers.split(","))]
    print(
        "| Workload | Contestant | ms per update | × ours | First update, s | Peak MiB | "
        "Of peak | Loss |"
    )
    print("|---|---|---|---|---|---|---|---|")
    results = {name: race(WORKLOADS[name], peers) for name in given.workloads.split(",")}
    if given.plot:
        plot(results, given.plot)


if __name__ == "__main__":
    main()
