"""The choices behind `auto`: whether to use XLA, how to cut a batch, and how long a call is."""

import dataclasses
import time
from collections.abc import Callable, Sequence

import tensorflow as tf

from dist_train.config import Config
from dist_train.group import Group
from dist_train.model.probe import Probe

# Fewer updates than this would not win back a second compilation.
MEASURE_FROM_UPDATES = 1000
# Up to this many values per tensor, launching an op costs more than running it.
_LAUNCH_BOUND = 2**17
_SIZE_FROM_VALUES = {"Where", "Unique", "UniqueV2", "UniqueWithCounts", "DynamicPartition"}
_CALL_SECONDS = 0.5
_LONGEST_CALL_SECONDS = 2.0


@dataclasses.dataclass
class Choices:
    """What `auto` has settled on. Checkpoints keep it, so that a resume rounds alike."""

    layout: str = ""  # The devices that the choices were made for.
    jit: bool | None = None
    reason: str = ""
    micro_batches: int | None = None
    updates_per_second: float | None = None

    def updates_per_call(self, limit: int | str) -> int:
        """Enough to hide Python's overhead, and few enough to answer a signal soon."""
        if self.updates_per_second is None:
            return 1
        if isinstance(limit, int):
            return max(1, min(limit, int(self.updates_per_second * _LONGEST_CALL_SECONDS)))
        return max(1, int(self.updates_per_second * _CALL_SECONDS))

    def observe(self, updates: int, seconds: float) -> None:
        # Updates that get slower are believed at once, and faster ones by degrees.
        rate = updates / max(seconds, 1e-6)
        self.updates_per_second = min(rate, 16 * max(self.updates_per_second or rate, 1.0))


def layout(config: Config, group: Group) -> str:
    return f"{group.replicas} {group.device_type}, batch {config.batch_size}, {config.precision}"


def xla_obstacle(probes: Sequence[Probe]) -> str | None:
    """Why XLA would fail or give wrong results, or `None`."""
    for probe in probes:
        if probe.syncs:
            return "the model synchronises between replicas"
        if probe.draws_statefully:
            return "XLA would ignore the seed of tf.random's ops"
        if objection := probe.xla_objection():
            return f"XLA cannot compile the model: {objection}"
    return None


def jit_by_rule(
    probes: Sequence[Probe], group: Group, lengths_vary: bool, long_run: bool
) -> tuple[bool | None, str]:
    """Whether XLA should compile the forward and backward pass, and why. `None`: measure."""
    operations = set().union(*(probe.operations for probe in probes))
    small = max(probe.largest for probe in probes) <= _LAUNCH_BOUND
    on_cpu = group.device_type == "CPU"
    if lengths_vary:
        return False, "every new length would be compiled again"
    if operations & _SIZE_FROM_VALUES:
        return False, "some shapes depend on values"
    if on_cpu and any("Conv" in kind or "Pool" in kind for kind in operations):
        return False, "XLA's convolutions are slow on a CPU"
    if on_cpu and not small and not long_run:
        return False, "the run is too short to try it"
    if obstacle := xla_obstacle(probes):
        return False, obstacle
    if small:
        return True, "the model's ops are small"
    return (None, "") if long_run else (True, "it usually pays on a GPU")


def jit_by_measurement(
    rehearsal: Callable[[bool], Callable[[], None]], group: Group
) -> tuple[bool, str]:
    """Times both forms in turns. All workers reach the same verdict."""
    candidates = [rehearsal(False), rehearsal(True)]
    best = [float("inf")] * 2
    for turn in range(6):
        for index, candidate in enumerate(candidates):
            start = time.perf_counter()
            candidate()
            if turn:  # The first turn compiles.
                best[index] = min(best[index], time.perf_counter() - start)
    plain, compiled = group.gather(best).max(axis=0)
    # A clear margin keeps noise from choosing differently in two runs of one task.
    return bool(
        compiled < 0.9 * plain
    ), f"measured {compiled * 1e3:.1f} ms with, {plain * 1e3:.1f} ms without"


def fewest_micro_batches(rehearse: Callable[[int], None], examples: int, group: Group) -> int:
    """Finds the largest micro-batch that fits on every worker, by halving and then bisecting."""
    most = -(-examples // group.replicas)

    def fits(count: int) -> bool:
        try:
            rehearse(count)
            failed = False
        except tf.errors.ResourceExhaustedError:
            if count == most and group.size == 1:
                raise
            failed = True
        return not group.gather([failed]).any()

    too_few, enough = 0, 1
    while not fits(enough) and enough < most:
        too_few, enough = enough, min(2 * enough, most)
    # Each try is a trace, so stop within an eighth of the answer.
    while enough - too_few > max(1, enough // 8):
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if fits(middle) else (middle, enough)
    return enough
