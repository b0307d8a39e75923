"""What `shard_weights` and `recompute` save and cost, on a transformer of 12 blocks.

python benchmarks/sharding.py [CASE ...]
"""

import concurrent.futures
import dataclasses
import multiprocessing
import os
import pathlib
import tempfile

import arena
import numpy as np
from cases import MIB, run_cases
from workloads import REPLICAS, WORKLOADS

DEEP = WORKLOADS["transformer-deep"]
SHARDED = {"shard_weights": True}


def race(field, updates=15):
    """Returns a row for each: an update's seconds, those over the first's, and its peak MiB.

    The peak is given twice: with the libraries that processes share counted once, and for each.
    """
    losses = [each.train(DEEP.updates)["loss"] for each in field.values()]
    arena.take_turns(list(field.values()), updates, rounds=3)
    first, lines = next(iter(field.values())), []
    for name, each in field.items():
        each.close()
        ratios = np.quantile(np.divide(each.rounds, first.rounds), [0.5, 0, 1])
        spread = "{:.2f} ({:.2f}–{:.2f})".format(*ratios)
        peak = each.last["bytes"] / MIB
        once = peak - each.last["repeated_bytes"] / MIB
        lines.append(f"\n| {name} | {each.median:.2f} | {spread} | {once:.0f} | {peak:.0f} |")
    np.testing.assert_allclose(losses, losses[0], 5e-3)
    return "".join(lines)


def replicas(_):
    """Two replicas in one process."""
    choices = {"neither": {}, "shard_weights": SHARDED, "recompute": {"recompute": True}}
    return race({name: arena.Contestant("ours", DEEP.name, **s) for name, s in choices.items()})


def _fsdp2(**choices):
    return arena.Contestant("torch_ddp", DEEP.name, "torch", sharded=True, **choices)


def workers(_):
    """Two processes on loopback."""
    field = {
        "neither": arena.Contestant("our_workers", DEEP.name),
        "shard_weights": arena.Contestant("our_workers", DEEP.name, **SHARDED),
        "FSDP2": _fsdp2(),
    }
    return race(field)


def wide_workers(_):
    """The same with four times the weights, which is a little more than GPT-2 has.

    FSDP2 keeps glibc's defaults here. With our allocator settings its peak is far higher.
    """
    wide = {"width": 2 * DEEP.width}
    field = {
        "shard_weights": arena.Contestant("our_workers", DEEP.name, workload=wide, **SHARDED),
        "FSDP2": _fsdp2(workload=wide, our_settings=False),
    }
    return race(field, updates=6)


def _peak_of_tensors(folder):
    """Replays the allocations of a profile, at the sizes that were asked for."""
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
    events = []
    for plane in xplane_pb2.XSpace.FromString(path.read_bytes()).planes:
        starts = ((1000 * line.timestamp_ns, each) for line in plane.lines for each in line.events)
        for start, event in starts:
            if (kind := plane.event_metadata[event.metadata_id].name).startswith("Memory"):
                named = {plane.stat_metadata[s.metadata_id].name: s for s in event.stats}
                address, size = (
                    named[key].uint64_value or named[key].int64_value
                    for key in ("addr", "requested_bytes")
                )
                events.append(
                    (start + event.offset_ps, address, size * (kind == "MemoryAllocation"))
                )
    live, total, peak = {}, 0, 0
    for _, address, size in sorted(events):
        total += size - live.get(address, 0)
        live[address], peak = size, max(peak, total)
    return peak


def _held(workload, settings):
    """Returns a replica's MiB in tensors between updates, and its peak above that in one."""
    from peers import ours  # isort: skip  (It sets the environment.)
    import tensorflow as tf

    from dist_train.storage.progress import Cursor, Window

    config = ours.config(workload, jit_compile=False, **settings)
    engine, cursor = ours.Runner(lambda: ours.task(workload), config).engine, Cursor()
    engine.advance(cursor, 1, Window())
    resident = tf.config.experimental.get_memory_info("CPU:0")["current"]
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            engine.advance(cursor, 1, Window())
        return resident / REPLICAS / MIB, _peak_of_tensors(folder) / REPLICAS / MIB


def held(workload, **settings):
    """Measures in a new process, with the allocator that counts bytes. The replicas share it."""
    os.environ.update(TF_CPU_ALLOCATOR_USE_BFC="true", TF_ENABLE_ONEDNN_OPTS="0")
    spawning = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawning) as pool:
        return pool.submit(_held, dataclasses.replace(workload, updates=8), settings).result()


def state(_):
    """Each replica's MiB with next to no activations: a micro-batch has two tokens."""
    lines = []
    for count, settings in ((1, {}), (1, SHARDED), (2, SHARDED)):
        slight = {"length": 2, "micro_batches": count, "batch_size": count * REPLICAS}
        resident, more = held(dataclasses.replace(DEEP, **slight), **settings)
        lines.append(f"\n| {settings} | {count} | {resident:.1f} | {more:.1f} |")
    return "".join(lines)


def activations(_):
    """Each replica's MiB at the peak of an update on 32 examples, above what is resident."""
    workload = dataclasses.replace(DEEP, batch_size=32 * REPLICAS)
    kept, recomputed = (held(workload, recompute=choice)[1] for choice in (False, True))
    return f"{kept:.0f}, or {recomputed:.0f} with recompute"


if __name__ == "__main__":
    run_cases(replicas, workers, wide_workers, state, activations)
