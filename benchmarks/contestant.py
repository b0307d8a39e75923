"""One contestant on one workload, in a process of its own.

Usage: python contestant.py PEER WORKLOAD OPTIONS

A peer's `build(workload, **options)` returns `train(updates)`, which makes that many updates
and returns their mean loss. Each line of input names a number of updates, and is answered
with a line of JSON.
"""

import dataclasses
import importlib
import json
import os
import pathlib
import re
import sys
import time

from workloads import WORKLOADS


def _status_bytes(field: str) -> int:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024


def peak_bytes() -> int:
    """This process's peak. `getrusage` would report the parent's, where that is higher."""
    return _status_bytes("VmHWM")


def reset_peak() -> None:
    """Lowers this process's peak to what it holds now."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a framework prints stays out of the answers.
    peer = importlib.import_module(f"peers.{sys.argv[1]}")
    options = json.loads(sys.argv[3])
    workload = dataclasses.replace(WORKLOADS[sys.argv[2]], **options.pop("workload", {}))
    began = time.perf_counter()
    train = peer.build(workload, **options)
    for line in sys.stdin:
        began = began or time.perf_counter()
        loss = train(int(line))
        seconds, began = time.perf_counter() - began, 0
        count = getattr(peer, "PROCESSES", 1)
        answer = {"seconds": seconds, "loss": float(loss), "bytes": peak_bytes() * count}
        answer["repeated_bytes"] = _status_bytes("RssFile") * (count - 1)  # Shared libraries.
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
