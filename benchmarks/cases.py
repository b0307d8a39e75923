"""What the files of small, separate measurements share."""

import argparse
import os
import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np

MIB = 2**20
FASHION_MNIST = os.environ.get("FASHION_MNIST")  # A folder of its files, in place of a download.


def timed(function, clock=time.perf_counter):
    began = clock()
    function()
    return clock() - began


def in_turns(calls, rounds=7):
    """Returns each later call's time over the first's, as a median. One round warms up."""
    times = np.array([list(map(timed, calls)) for _ in range(rounds + 1)])[1:]
    return np.median(times[:, 1:] / times[:, :1], axis=0)


def command(*arguments):
    program = [sys.executable, "-m", "dist_train", *arguments]
    if (done := subprocess.run(program, capture_output=True, text=True, check=False)).returncode:
        raise RuntimeError(done.stderr)


def run_cases(*cases):
    """Runs the cases that the command line names, or all. Each gets an empty folder."""
    known = {case.__name__: case for case in cases}
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", help=", ".join(known))
    for name in parser.parse_args().cases or known:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {known[name](pathlib.Path(folder))}", flush=True)
