"""Puts a task's objectives and optimizers together as compiled loops."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from dist_train.data.batching import ReplicaBatch
from dist_train.data.delivery import Reader
from dist_train.data.pipeline import InputPipeline
from dist_train.engine.audit import Audit
from dist_train.engine.loop import Loop
from dist_train.engine.program import Program
from dist_train.errors import UsageError, suggest
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.rewrites.batch_norm import BatchStatistics
from dist_train.rewrites.chunked_loss import ChunkedLoss
from dist_train.rewrites.flat_products import FlatProducts
from dist_train.rewrites.folded_norms import FoldedNorms
from dist_train.rewrites.frozen_cache.rewrite import FrozenCache
from dist_train.rewrites.index_guard import IndexGuard
from dist_train.rewrites.low_rank import FactoredLowRank
from dist_train.rewrites.positions.rewrite import LivePositions
from dist_train.rewrites.recompute import Recompute
from dist_train.rewrites.sharding.weight_shards import WeightShards
from dist_train.rewrites.spread_ops import SpreadOps
from dist_train.rewrites.trim_padding import TrimPadding
from dist_train.update.accumulate import Packed
from dist_train.update.clock import Clock
from dist_train.update.context import UpdateContext
from dist_train.update.draw_keys import DrawKeys
from dist_train.update.optimizer import Optimizer
from dist_train.update.rewrite import GraphEdit, Rewrite
from dist_train.update.rollback import StateRollback
from dist_train.update.step import ObjectiveStep


class StepBuilder:
    """Makes loops for training, for evaluation and for dry runs, on any cut of the data.

    Attributes:
        may_compile: Whether XLA may compile the optimizers' updates.
        uses_grappler: Whether Grappler may optimize the loops.
    """

    def __init__(
        self, program: Program, optimizers: Sequence[Optimizer], shards: WeightShards
    ) -> None:
        self._program = program
        self._optimizers = optimizers
        self.may_compile = self.uses_grappler = True
        self.audit = Audit(shards)
        self.clock = Clock(program.tracker)
        self.draw_keys = DrawKeys(program.tracker)
        self.shards = shards
        self.guard = IndexGuard(program.tracker)
        self.rollback = StateRollback(program.analyses, program.tracker, program.group)
        self.audit.dropped |= _switched_off(program.options.disable_rewrites)
        if not program.options.trim_padding:
            self.audit.dropped.add(LivePositions)
        if not program.options.cache_bytes:
            self.audit.dropped.add(FrozenCache)
        self.cache = FrozenCache(
            program.analyses, program.options.cache_bytes, program.eval_pipelines.values()
        )
        edits = FactoredLowRank(), FoldedNorms(), self.cache, LivePositions(), ChunkedLoss()
        recompute = Recompute(program.options.recompute)
        general = [TrimPadding(), FlatProducts(), *edits, recompute, shards]
        self._optimizations = program.group.backend.rewrites(general)
        self._optimizations.append(SpreadOps(program.spreading))

    def steps(
        self,
        pipeline: InputPipeline,
        reader: Reader,
        analyses: Sequence[GraphAnalysis],
        jit: bool,
        position: int = 0,
        is_trial: bool = False,
        is_alone: bool = False,
    ) -> list[ObjectiveStep]:
        """Returns the steps for the update that `reader` holds next, at `position` in its epoch.

        Args:
            is_trial: Whether the update will be dropped, and is to use the memory of a real one.
            is_alone: Whether batch norm keeps to its replica, in a trial whose result is dropped.
        """
        rows = reader.next_shape.rows if reader.next_shape else None
        given = pipeline, rows, analyses, jit, position, is_trial, is_alone
        return list(map(ObjectiveStep.build, self._contexts(*given)))

    def passes_audit(
        self, kind: type[Rewrite], pipeline: InputPipeline, analyses: Sequence[GraphAnalysis]
    ) -> bool:
        """Audits one rewrite of an evaluation's pass. Returns whether it gives the plain scores."""
        return not self._audited((kind,), pipeline, analyses, False)

    def audit_edits(
        self, pipeline: InputPipeline, analyses: Sequence[GraphAnalysis], jit: bool
    ) -> None:
        """Drops the edits of an evaluation's graph that change its scores."""
        failed = self._audited((GraphEdit, TrimPadding), pipeline, analyses, jit)
        self.audit.dropped |= failed - {TrimPadding}  # The evaluator decides that on its own.

    def _audited(
        self,
        kinds: tuple[type[Rewrite], ...],
        pipeline: InputPipeline,
        analyses: Sequence[GraphAnalysis],
        jit: bool,
    ) -> set[type[Rewrite]]:
        """Audits rewrites of these kinds, if the first is used. Returns those that fail."""
        group = self._program.group
        full = np.full((group.replicas, pipeline.layout.micro_batches), pipeline.rows)
        contexts = self._contexts(pipeline, group.backend.fixed_row_counts(full), analyses, jit)
        for n, context in enumerate(contexts):
            needed = [
                rewrite
                for rewrite in context.rewrites
                if isinstance(rewrite, kinds) or rewrite.is_essential or not rewrite.is_audited
            ]
            contexts[n] = dataclasses.replace(
                context, rewrites=needed if context.uses(kinds[0]) else ()
            )
        (audit := Audit(self.shards)).drops_any(contexts)
        return audit.dropped

    def _contexts(
        self,
        pipeline: InputPipeline,
        row_counts: np.ndarray | None,
        analyses: Sequence[GraphAnalysis],
        jit: bool,
        position: int = 0,
        is_trial: bool = False,
        is_alone: bool = False,
    ) -> list[UpdateContext]:
        program, contexts = self._program, []
        rewrites = [self.guard, BatchStatistics(program.tracker, is_alone), *self._optimizations]
        for index, analysis in enumerate(analyses):
            stream = 2 * (0 if analysis.objective.draws_again else index) + analysis.training
            context = UpdateContext(
                options=program.options,
                group=program.group,
                tracker=program.tracker,
                pipeline=pipeline,
                clock=self.clock,
                rollback=self.rollback,
                analysis=analysis,
                optimizer=self._optimizers[index],
                stream=stream,
                draw_keys=self.draw_keys.of(stream, [state for state, _ in analysis.seeds]),
                is_last=index == len(analyses) - 1,
                jit=jit,
                has_fixed_shapes=jit or program.group.backend.compiles_steps,
                may_compile=self.may_compile,
                uses_grappler=self.uses_grappler,
                always_full=pipeline.always_full(position),
                row_counts=row_counts,
                selects=program.group.backend.selects(is_trial),
            )
            for rewrite in rewrites:
                if type(rewrite) not in self.audit.dropped and rewrite.applies(context):
                    context = dataclasses.replace(context, rewrites=[*context.rewrites, rewrite])
            contexts.append(context)
        return contexts

    def dry_update(self, pipeline: InputPipeline, jit: bool) -> None:
        """Computes the first update whole, with its reduce and its optimizer, and drops it."""
        reader, program = pipeline.reader(), self._program
        loop = Loop(self.steps(pipeline, reader, program.analyses, jit, is_trial=True), reader)
        try:
            loop.run(reader, 0, 1, has_effect=False)
        finally:
            self.rollback.roll_back_all()

    def dry_accumulation(self, pipeline: InputPipeline, jit: bool) -> Callable[[], None]:
        """Returns a function that only accumulates the first update, and drops the sums."""
        group, reader = self._program.group, pipeline.reader()
        steps = self.steps(pipeline, reader, self._program.analyses, jit, is_alone=True)
        batch = pipeline.streams.take(reader.iterator).batch

        @tf.function(autograph=False)
        def commit() -> None:
            group.strategy.run(self.rollback.commit)

        @tf.function(autograph=False)
        def accumulate(batch: ReplicaBatch) -> list[Packed]:
            return [
                step.accumulator.run(batch, lambda sums, slices: (sums, slices)) for step in steps
            ]

        def run() -> None:
            with tf.device(group.host):
                commit()
                try:
                    for buffers, _ in accumulate(batch):
                        np.asarray(group.parts(buffers[0])[0])  # Waits for the device.
                finally:
                    self.rollback.roll_back_all()

        return run


def _switched_off(names: Sequence[str]) -> set[type[Rewrite]]:
    """Returns the rewrites that `Config.disable_rewrites` names. Others have their own setting."""
    kinds = {*Rewrite.__subclasses__(), *GraphEdit.__subclasses__()} - {GraphEdit}
    kinds = {kind for kind in kinds if kind.is_audited}
    known = {
        kind.name: kind
        for kind in kinds
        if not (kind.is_asked_for or kind in (TrimPadding, FrozenCache))
    }
    for name in (name for name in names if name not in known):
        raise UsageError(f"disable_rewrites cannot name {name!r}. {suggest(name, known)}")
    return {known[name] for name in names}
