"""What `shard_weights` and `recompute` save and cost, on a transformer of 12 blocks.

python benchmarks/sharding.py [CASE ...]
"""

import concurrent.futures
import dataclasses
import multiprocessing
import os

import arena
import numpy as np
from cases import MIB, run_cases
from contestant import peak_bytes, reset_peak
from workloads import REPLICAS, WORKLOADS

DEEP = WORKLOADS["transformer-deep"]
SHARDED = {"shard_weights": True}


def race(field):
    """Returns each contestant's time over the first's, and its peak memory."""
    losses = [each.train(DEEP.updates)["loss"] for each in field.values()]
    arena.take_turns(list(field.values()), DEEP.updates * DEEP.epochs, rounds=3)
    first, lines = next(iter(field.values())), []
    for name, each in field.items():
        each.close()
        ratios = np.quantile(np.divide(each.rounds, first.rounds), [0.5, 0, 1])
        spread = "{:.2f} ({:.2f}–{:.2f})".format(*ratios)
        lines.append(
            f"\n| {name} | {each.median:.2f} | {spread} | {each.last['bytes'] / MIB:.0f} |"
        )
    np.testing.assert_allclose(losses, losses[0], 5e-3)
    return "".join(lines)


def replicas(_):
    """Two replicas in one process."""
    choices = {"neither": {}, "shard_weights": SHARDED, "recompute": {"recompute": True}}
    return race({name: arena.Contestant("ours", DEEP.name, **s) for name, s in choices.items()})


def workers(_):
    """Two processes on loopback."""
    field = {
        "neither": arena.Contestant("our_workers", DEEP.name),
        "shard_weights": arena.Contestant("our_workers", DEEP.name, **SHARDED),
        "PyTorch FSDP2": arena.Contestant("torch_ddp", DEEP.name, "torch", sharded=True),
    }
    return race(field)


def _held(rows, settings):
    """Returns a replica's bytes in weights and slots, and its peak above them in an update."""
    from peers import ours

    from dist_train.storage.progress import Cursor, Window

    workload = dataclasses.replace(DEEP, batch_size=rows * REPLICAS, updates=8)
    runner = ours.Runner(lambda: ours.task(workload), ours.config(workload, **settings))
    engine, cursor = runner.engine, Cursor()
    engine.advance(cursor, 1, Window())
    resident = sum(engine.group.parts(v)[0].numpy().nbytes for v in engine.program.tracker.made)
    reset_peak()
    before = peak_bytes()
    engine.advance(cursor, 1, Window())
    return resident / MIB, (peak_bytes() - before) / REPLICAS / MIB


def held(rows, **settings):
    """Measures in a new process, whose allocator returns each tensor to the system."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**14)
    spawning = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawning) as pool:
        return pool.submit(_held, rows, settings).result()


def memory(_):
    """Each replica's MiB. One example shows the state, and 32 add the activations."""
    plain, sharded = held(1), held(1, **SHARDED)
    kept, recomputed = (held(32, recompute=choice)[1] for choice in (False, True))
    return (
        "resident {:.0f}, and {:.0f} more in an update. ".format(*plain)
        + "Sharded: {:.0f}, and {:.0f} more. ".format(*sharded)
        + f"With 32 examples an update adds {kept:.0f}, or {recomputed:.0f} with recompute"
    )


if __name__ == "__main__":
    run_cases(replicas, workers, memory)
