"""Times dist_train and every peer on the same work, in turns, in one run.

python benchmarks/speed.py [--workloads=tiny,mlp] [--peers="Python loop"] [--plot=FILE]
"""

import argparse
import subprocess
import sys
from pathlib import Path

import arena
import numpy as np
from workloads import MADE_UP, REPLICAS, WORKLOADS

OURS, SORTING = "dist_train", "PyTorch DDP, sorted"
DEFAULT_NORM = "dist_train, synchronised batch norm"
# Adam turns rounding near zero into whole steps, so losses drift a little.
AGREEMENT = {"float32": 5e-3, "mixed_bfloat16": 2e-2}
# Each peer's module, its environment, and the settings to try. It races with its fastest.
PEERS = {
    OURS: ("ours", None, {"defaults": True}),
    DEFAULT_NORM: ("ours", None, {"defaults": True, "batch_norm": "synchronized"}),
    "Python loop": ("python_loop", None, {}),
    "Orbit": ("orbit_loop", "hub", {}),
    "Keras fit, TensorFlow, one device": ("keras_fit", None, {}),
    "Keras fit, JAX": ("keras_fit", "jax", {"devices": REPLICAS}),
    "PyTorch DDP": ("torch_ddp", "torch", {}),
    SORTING: ("torch_ddp", "torch", {"sorts": True}),
    "Keras fit, JAX, one device": ("keras_fit", "jax", {}),
}
ON_REAL_MODELS = (
    OURS,
    DEFAULT_NORM,
    SORTING,
    "Orbit",
    "Keras fit, TensorFlow, one device",
    "PyTorch DDP",
)


class Peak:
    """Measures the machine's fastest matrix product, whenever its turn comes."""

    operations_per_second = 0.0

    def time(self, _):
        measured = subprocess.check_output([sys.executable, Path(__file__).with_name("peak.py")])
        self.operations_per_second = max(self.operations_per_second, float(measured))


def variants(peer, workload):
    module, environment, options = PEERS[peer]
    if module == "keras_fit":
        options = options | {"steps_per_execution": 64 if workload.name == "tiny" else 1}
    if module == "ours" or environment == "jax":
        return [options]
    if workload.is_text:  # Each new length would be compiled again.
        return [options]
    choices = [False, True]
    if module != "torch_ddp":  # XLA's convolutions take several times as long on a CPU.
        choices = {"tiny": [True], "cnn": [False], "resnet18": [False]}.get(
            workload.network, choices
        )
    return [options | {"jit": jit} for jit in choices]


def warmed_up(peer, workload):
    """The peer's fastest variant after its first updates, or `None` if all fail."""
    module, environment, _ = PEERS[peer]
    environment = environment or workload.environment
    ready = []
    for options in variants(peer, workload):
        contestant = arena.Contestant(module, workload.name, environment, **options)
        try:
            contestant.first = contestant.train(1)["seconds"]
            contestant.loss = contestant.train(max(1, workload.updates - 1))["loss"]
            ready.append(contestant)
        except RuntimeError as error:
            print(f"{peer}: {str(error)[-1000:]}", file=sys.stderr)
            contestant.close()
    if len(ready) > 1:
        arena.take_turns(ready, workload.updates, rounds=2 if workload.is_real else 3)
        ready.sort(key=lambda contestant: contestant.median)
        ready[0].rounds.clear()
        for slower in ready[1:]:
            slower.close()
    return ready[0] if ready else None


def milliseconds(seconds):
    return np.format_float_positional(seconds * 1e3, 3, fractional=False, trim="-")


def race(workload, peers, rounds):
    peers = [peer for peer in peers if peer in ON_REAL_MODELS or not workload.is_real]
    peers = [peer for peer in peers if "one device" not in peer or not workload.is_text]
    peers = [peer for peer in peers if peer != SORTING or workload.is_text]
    peers = [peer for peer in peers if peer != DEFAULT_NORM or workload.network == "resnet18"]
    field = {peer: warmed_up(peer, workload) for peer in peers}
    running = {peer: contestant for peer, contestant in field.items() if contestant}
    ours, peak = running[OURS], Peak()
    arena.take_turns([*running.values(), peak], workload.updates * workload.epochs, rounds)
    for peer, own in field.items():
        if own is None:
            print(f"| {workload.name} | {peer} | failed | | | | | |")
            continue
        own.close()
        if peer != DEFAULT_NORM and abs(own.loss / ours.loss - 1) > AGREEMENT[workload.precision]:
            raise SystemExit(
                f"{peer} did other work on {workload.name}: loss {own.loss}, not {ours.loss}"
            )
        ratios = np.divide(own.rounds, ours.rounds)
        share_of_peak = workload.operations_per_update / own.median / peak.operations_per_second
        cells = (
            workload.name,
            peer + ", compiled" * own.options.get("jit", False),
            milliseconds(own.median),
            "{:.2f} ({:.2f}–{:.2f})".format(*np.quantile(ratios, [0.5, 0, 1])),
            f"{own.first:.1f}",
            f"{own.last['bytes'] / 2**20:.0f}",
            f"{share_of_peak:.0%}" if share_of_peak else "",
            f"{own.loss:.4f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    return running


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 2.4 * -(-len(results) // 4)), layout="constrained")
    panels = figure.subplots(-(-len(results) // 4), 4, sharey=True).ravel()
    for unused in panels[len(results) :]:
        unused.remove()
    raced = [peer for peer in PEERS if any(peer in field for field in results.values())]
    for panel, (name, field) in zip(panels, results.items(), strict=False):
        for row, peer in enumerate(raced):
            if peer in field:
                times = np.array(field[peer].rounds) * 1e3
                middle = np.median(times)
                color = "C1" if peer == OURS else "0.75" if "one device" in peer else "C0"
                panel.barh(
                    row, middle, xerr=[[middle - times.min()], [times.max() - middle]], color=color
                )
        panel.set(title=name, xlabel="ms per update")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(raced)), raced)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", default=",".join(MADE_UP))
    parser.add_argument("--peers", default="", help="only those whose names hold one of these")
    parser.add_argument("--only_peers", action="store_true", help="skip those on one device")
    parser.add_argument("--rounds", type=int, default=arena.ROUNDS)
    parser.add_argument("--plot")
    given = parser.parse_args()
    peers = [p for p in PEERS if p == OURS or any(part in p for part in given.peers.split(","))]
    peers = [peer for peer in peers if not (given.only_peers and "one device" in peer)]
    print(
        "| Workload | Contestant | ms per update | × ours | First update, s | Peak MiB | "
        "Of peak | Loss |"
    )
    print("|---|---|---|---|---|---|---|---|")
    names = given.workloads.split(",")
    results = {name: race(WORKLOADS[name], peers, given.rounds) for name in names}
    if given.plot:
        plot(results, given.plot)


if __name__ == "__main__":
    main()
