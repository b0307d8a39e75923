"""Draws tasks or Keras scripts, and compares each run with plain Keras on one device.

With `--of=reruns` it kills and edits drawn scripts, and compares them with an unbroken run. With
`--of=pipelines` it compares what scripts read from their `tf.data` pipelines. With
`--of=edits` and `--of=arguments` it looks for an edit that gives back a stored result. With
`--of=resumes` it kills programs that seed nothing. With `--of=steps` it compares hand-written steps
with `tf.function`. With `--of=tuning` it draws models for the rewrites that skip work. Those apply
to every drawn model here, however small.

tests/offline python tests/soak/differential.py [--of=tasks] [--count=500] [--first=0]
"""

import argparse
import collections
import gc
import importlib
import sys

from dist_train.distribute import strategy

DRAWN = {
    "tasks": "drawn_tasks",
    "scripts": "drawn_programs",
    "reruns": "drawn_reruns",
    "pipelines": "drawn_pipelines",
    "models": "drawn_models",
    "resumes": "drawn_resumes",
    "steps": "drawn_steps",
    "tuning": "drawn_tuning",
    "edits": "drawn_edits",
    "arguments": "stock_arguments",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--of", choices=DRAWN, default="tasks")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    given, same = parser.parse_args(), collections.Counter()
    strategy.logical_cpus(3)
    importlib.import_module("edited_passes").lower_thresholds()
    drawn = importlib.import_module(DRAWN[given.of])
    if given.of == "arguments":  # It goes through a list, and draws nothing.
        given.count = min(given.count, len(drawn.classes()) - given.first)
    gc.set_threshold(100_000)
    for seed in range(given.first, given.first + given.count):
        gc.collect()
        gc.freeze()  # Spares later collections a walk over what TensorFlow never frees.
        try:
            outcome = drawn.outcome(seed)
        except Exception as error:
            outcome = repr(error)
        if outcome.startswith("same"):
            same[outcome] += 1
        else:
            print(f"seed {seed}: {outcome}", flush=True)
    print(f"{same.total()} of {given.count} were the same: {dict(same)}")
    return same.total() < given.count


if __name__ == "__main__":
    sys.exit(main())
