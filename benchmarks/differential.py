"""Draws tasks and layouts, and compares each run with plain Keras on one device.

python benchmarks/differential.py [--count=500] [--first=0]
"""

import argparse
import gc
import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests"))
from dist_train.distribute import strategy  # isort: skip
import drawn_tasks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    given, same = parser.parse_args(), 0
    strategy.logical_cpus(3)
    for seed in range(given.first, given.first + given.count):
        gc.collect()
        gc.freeze()  # Spares later collections a walk over what TensorFlow never frees.
        try:
            outcome = drawn_tasks.outcome(seed)
        except Exception as error:
            outcome = repr(error)
        same += outcome == "same"
        if outcome != "same":
            print(f"seed {seed}: {outcome}", flush=True)
    print(f"{same} of {given.count} were the same as in Keras, with no warning")
    return same < given.count


if __name__ == "__main__":
    sys.exit(main())
