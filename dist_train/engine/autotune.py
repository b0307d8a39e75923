"""The choices behind `auto`: whether to use XLA, how to cut a batch, and how long a call is."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import tensorflow as tf

from dist_train.backends.gpu import xla_pooling
from dist_train.compat import xla
from dist_train.data.pipeline import InputPipeline
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.engine.program import Program
from dist_train.engine.step_builder import StepBuilder
from dist_train.errors import UsageError
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.model import paths

# Fewer updates than this would not win back the time that it takes to try XLA.
MEASURE_FROM_UPDATES = 1000
# Up to this many values per tensor, launching an op costs more than running it.
_LAUNCH_BOUND = 2**17
_SIZE_FROM_VALUES = {"Where", "Unique", "UniqueV2", "UniqueWithCounts", "DynamicPartition"}
_MEMORY_MARGIN = 1 / 8  # A micro-batch is chosen only if one this much larger fits.
_ENOUGH_SECONDS = 5.0  # Of timing XLA against its absence.
_FITS_ONLY = {True: "the model does not fit without it", False: "the model does not fit with it"}
_LEAST_EPOCHS, _LEAST_FROZEN_SHARE = 4, 0.75  # From which caching gains more than XLA would.
_CALL_SECONDS = 0.5
_LONGEST_CALL_SECONDS = 2.0


@dataclasses.dataclass
class TunedSettings:
    """What `auto` has settled on. Checkpoints keep it, so that a resume rounds alike."""

    layout: str = ""  # The devices that the choices were made for.
    jit: bool | None = None
    reason: str = ""
    micro_batches: int | None = None
    updates_per_second: float | None = None
    is_too_short: bool = False  # Whether nothing is compiled, for as long as the run is short.

    def is_outgrown(self, planned_updates: int | None) -> bool:
        return self.is_too_short and (planned_updates or 0) >= MEASURE_FROM_UPDATES

    @classmethod
    def reused(cls, earlier: Sequence[Mapping[str, Any] | None], layout: str) -> Self | None:
        """Picks the stored settings for this layout that have the smallest micro-batch."""
        fitting = [each for each in earlier if each and each["layout"] == layout]
        return cls(**max(fitting, key=lambda each: each["micro_batches"] or 0)) if fitting else None

    def updates_per_call(self, limit: int | str) -> int:
        """Returns enough updates to hide Python's overhead, and few enough to answer signals."""
        if self.updates_per_second is None:
            return 1
        if isinstance(limit, int):
            return max(1, min(limit, int(self.updates_per_second * _LONGEST_CALL_SECONDS)))
        return max(1, int(self.updates_per_second * _CALL_SECONDS))

    def observe(self, updates: int, seconds: float) -> None:
        # Updates that get slower are believed at once, and faster ones by degrees.
        rate = updates / max(seconds, 1e-6)
        self.updates_per_second = min(rate, 16 * max(self.updates_per_second or rate, 1.0))


def resolve(
    tuned: TunedSettings,
    program: Program,
    builder: StepBuilder,
    pipeline: InputPipeline,
    planned_updates: int | None,
) -> InputPipeline:
    """Fills in what `tuned` lacks, and returns the pipeline cut accordingly."""
    options, group = program.options, program.group
    if tuned.is_outgrown(planned_updates) or options.jit_compile != "auto":
        tuned.jit, tuned.is_too_short = None, False
    if tuned.jit and any(each.pooled for each in program.analyses) and xla_pooling.obstacle(group):
        tuned.jit = None  # The run has moved to cards on which that is not known to work.
    if group.backend.compiles_steps:
        tuned.jit, tuned.reason = False, "a TPU compiles everything"
    elif options.jit_compile != "auto":
        tuned.jit, tuned.reason = bool(options.jit_compile), "as configured"
        if program.spreading:
            tuned.reason = "the step is spread op by op"
        tuned.is_too_short = not tuned.jit and _is_too_short(program, planned_updates)
        if tuned.jit and (obstacle := xla_obstacle(program.analyses)):
            raise UsageError(f"jit_compile is on, but {obstacle}. Use jit_compile=auto.")
    elif not xla.is_available(group.devices[0]):
        tuned.jit, tuned.reason = False, "this TensorFlow has no XLA for the device"
    elif tuned.jit is None and program.prefers_xla:
        obstacle = xla_obstacle(program.analyses)
        tuned.jit, tuned.reason = not obstacle, obstacle or "as the model was compiled"
    elif tuned.jit is None and _is_too_short(program, planned_updates):
        tuned.jit, tuned.reason = False, "the run is too short to repay it"
        tuned.is_too_short = True
    elif tuned.jit is None and _repeats_frozen_work(program, builder, pipeline, planned_updates):
        tuned.jit, tuned.reason = False, "cache_frozen saves more, and runs outside it"
    elif tuned.jit is None:
        long_run = (planned_updates or 0) >= MEASURE_FROM_UPDATES
        varies = pipeline.format.lengths_vary
        tuned.jit, tuned.reason = jit_by_rule(program.analyses, group, varies, long_run)
    pipeline.is_brief = tuned.is_too_short
    builder.may_compile = not tuned.is_too_short
    builder.uses_grappler = not (tuned.is_too_short and _has_small_ops(program.analyses))

    def try_update(jit: bool, count: int) -> None:
        rows = pipeline.arranged(count).rows
        padded = math.ceil(rows * (1 + _MEMORY_MARGIN)) if rows > 1 else rows
        larger = pipeline.trimming(None).arranged(count, padded * count * group.replicas)
        # A replica that fails alone must not leave others in a collective. Another worker would
        # wait for ever, and NCCL would refuse all later ones.
        if group.replicas > 1 and group.backend.overlaps and not builder.shards.weights:
            _on_every_worker(builder.dry_accumulation(larger, jit), group)
        builder.dry_update(larger, jit)

    def search(jit: bool) -> int:
        attempt = functools.partial(try_update, jit)
        return fewest_micro_batches(attempt, pipeline.examples_per_update, group)

    if options.finds_micro_batches:
        try:
            tuned.micro_batches = tuned.micro_batches or search(bool(tuned.jit))
        except tf.errors.ResourceExhaustedError:
            if tuned.jit is not None:
                raise
            tuned.micro_batches, tuned.jit, tuned.reason = search(True), True, _FITS_ONLY[True]
        pipeline = pipeline.arranged(tuned.micro_batches)
    if tuned.jit is None:
        dry_run = functools.partial(builder.dry_accumulation, pipeline)
        tuned.jit, tuned.reason = jit_by_measurement(dry_run, group)
    return pipeline


def _is_too_short(program: Program, planned_updates: int | None) -> bool:
    """Returns whether a run on CPUs is too short to repay any compilation.

    That is never so with large weights, for which a fused optimizer pays within a few updates.
    """
    sizes = (math.prod(v.shape) for analysis in program.analyses for v in analysis.reached)
    is_short = (
        planned_updates is not None and planned_updates < program.group.backend.short_run_updates
    )
    return is_short and max(sizes, default=0) <= _LAUNCH_BOUND


def _repeats_frozen_work(
    program: Program, builder: StepBuilder, pipeline: InputPipeline, planned_updates: int | None
) -> bool:
    """Returns whether most of a pass is frozen, and the same arrays will come back often."""
    source = pipeline.source
    if not (program.options.cache_bytes and source.is_at_hand and source.size):
        return False
    is_repeated = (planned_updates or 0) * pipeline.layout.stride >= _LEAST_EPOCHS * source.size
    is_frozen = all(builder.cache.share(each) >= _LEAST_FROZEN_SHARE for each in program.analyses)
    return is_repeated and is_frozen and not pipeline.format.padding


def _has_small_ops(analyses: Sequence[GraphAnalysis]) -> bool:
    return max(analysis.largest for analysis in analyses) <= _LAUNCH_BOUND


def xla_obstacle(analyses: Sequence[GraphAnalysis]) -> str | None:
    """Returns why XLA would fail or give wrong results, or `None`."""
    for analysis in analyses:
        if analysis.syncs:
            return "the model synchronises between replicas"
        if analysis.pooled and analysis.pipeline.format.lengths_vary:
            return "batch norm synchronises between replicas, on lengths that vary"
        if analysis.gathers_weights:
            return "the replicas exchange sharded weights, which XLA cannot do"
        if name := analysis.kept_on_host:
            return f"TensorFlow keeps the variable {name} on the host, out of XLA's reach"
        if analysis.draws_statefully:
            return "XLA would ignore the seed of tf.random's ops"
        if analysis.pooled and (reason := xla_pooling.obstacle(analysis.pipeline.group)):
            return reason
        if objection := analysis.xla_objection():
            return f"XLA cannot compile the model: {objection}"
    return None


def jit_by_rule(
    analyses: Sequence[GraphAnalysis], group: WorkerGroup, lengths_vary: bool, long_run: bool
) -> tuple[bool | None, str]:
    """Decides whether XLA should compile the pass, and why. `None` means: measure it."""
    operations = set().union(*(analysis.operations for analysis in analyses))
    small = _has_small_ops(analyses)
    if lengths_vary:
        return False, "every new length would be compiled again"
    if operations & _SIZE_FROM_VALUES:
        return False, "some shapes depend on values"
    values = sum(math.prod(v.shape) for v in paths.weights(analyses[0].objective.parts).values())
    if reason := group.backend.why_xla_is_slower(operations, values, small or long_run):
        return False, reason
    if obstacle := xla_obstacle(analyses):
        return False, obstacle
    if small:
        return True, "the model's ops are small"
    return (None, "") if long_run else (True, "it usually pays on a GPU")


def jit_by_measurement(
    dry_run: Callable[[bool], Callable[[], None]], group: WorkerGroup
) -> tuple[bool, str]:
    """Times both forms in turns. All workers reach the same verdict."""
    candidates = [dry_run(False), dry_run(True)]
    best = [float("inf")] * 2
    for repeat in range(6):
        if repeat > 1 and group.gather([sum(best)]).max() * (repeat - 1) > _ENOUGH_SECONDS:
            break
        for index, candidate in enumerate(candidates):
            start = time.perf_counter()
            try:
                _on_every_worker(candidate, group)
            except tf.errors.ResourceExhaustedError:
                return not index, _FITS_ONLY[not index]
            if repeat:  # The first turn compiles.
                best[index] = min(best[index], time.perf_counter() - start)
    plain, compiled = group.gather(best).max(axis=0)
    # A clear margin keeps noise from choosing differently in two runs of one task.
    return bool(
        compiled < 0.9 * plain
    ), f"measured {compiled * 1e3:.1f} ms with, {plain * 1e3:.1f} ms without"


def fewest_micro_batches(
    try_update: Callable[[int], None], examples: int, group: WorkerGroup
) -> int:
    """Finds the largest micro-batch that fits on every worker, by halving and then bisecting."""
    most = -(-examples // group.replicas)

    def fits(count: int) -> bool:
        try:
            _on_every_worker(functools.partial(try_update, count), group)
        except tf.errors.ResourceExhaustedError:
            if count == most:
                raise
            return False
        return True

    too_few, enough = 0, 1
    while not fits(enough) and enough < most:
        too_few, enough = enough, min(2 * enough, most)
    # Each try is a trace, so stop within an eighth of the answer.
    while enough - too_few > max(1, enough // 8):
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if fits(middle) else (middle, enough)
    return enough


def _on_every_worker(attempt: Callable[[], None], group: WorkerGroup) -> None:
    """Runs `attempt`, and raises on all workers if any of them ran out of memory."""
    try:
        attempt()
    except tf.errors.ResourceExhaustedError:
        group.gather([True])
        raise
    if group.gather([False]).any():
        raise tf.errors.ResourceExhaustedError(None, None, "Another worker ran out of memory.")
