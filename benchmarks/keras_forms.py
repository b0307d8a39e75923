"""Times ordinary Keras programs against the same work as a task, and against mirrored `fit`.

python benchmarks/keras_forms.py [WORKLOAD ...]
"""

import dataclasses
import statistics
import sys

import arena
from workloads import MADE_UP, WORKLOADS

# Each pair, and whether it accumulates. Keras's own `fit` cannot on several replicas.
# A watched form has a callback that reads the logs after each batch.
PAIRS = [("dt.fit", "Task", True), ("train_step", "Objective", True)]
PAIRS += [("watched dt.fit", "watched Task", True), ("dt.fit", "mirrored fit", False)]


def ratio(workload, *forms, accumulates):
    workload = dataclasses.replace(workload, updates=workload.updates * workload.epochs)
    options = {"accumulates": accumulates, "workload": {"updates": workload.updates}}
    pair = [arena.Contestant("forms", workload.name, form=form, **options) for form in forms]
    losses = [own.train(workload.updates)["loss"] for own in pair]
    if abs(losses[0] / losses[1] - 1) > 5e-3:
        raise SystemExit(f"{forms} did different work on {workload.name}: {losses}")
    arena.take_turns(pair, workload.updates, rounds=15)
    ratios = [one / other for one, other in zip(pair[0].rounds, pair[1].rounds, strict=True)]
    for own in pair:
        own.close()
    low, middle, high = statistics.quantiles(ratios)
    return f"{middle:.2f} ({low:.2f}–{high:.2f})"


if __name__ == "__main__":
    print(f"| Workload | {' | '.join(f'{one} / {other}' for one, other, _ in PAIRS)} |")
    for name in sys.argv[1:] or MADE_UP:
        cells = [ratio(WORKLOADS[name], *forms, accumulates=own) for *forms, own in PAIRS]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
