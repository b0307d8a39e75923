"""Scores data through the same compiled loop that trains."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence

from dist_train.compat import xla
from dist_train.data.delivery import Reader
from dist_train.data.elements import ElementFormat
from dist_train.data.padding import MaskCheck, Padding
from dist_train.data.pipeline import InputPipeline
from dist_train.engine import autotune, bucketing, own_padding, trimming
from dist_train.engine.loop import Loop, Loops
from dist_train.engine.metric_state import MetricState
from dist_train.engine.program import Program
from dist_train.engine.reporter import Scores
from dist_train.engine.step_builder import StepBuilder
from dist_train.errors import UsageError
from dist_train.host import heartbeat
from dist_train.inspection import decision
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.inspection.levels import Level
from dist_train.rewrites.row_masks import RowMasks
from dist_train.rewrites.trim_padding import TrimPadding
from dist_train.storage.progress import Window
from dist_train.update.optimizer import Optimizer

# Takes a batch's number, and a function that scores so many batches from it on. Returns whether
# the evaluation is to go on.
AroundBatch = Callable[[int, Callable[[int], None]], bool]


class Evaluator:
    """Keeps one compiled loop for each format of data that it has scored."""

    def __init__(
        self,
        program: Program,
        metrics: MetricState,
        builder: StepBuilder,
        tuned: autotune.TunedSettings,
        optimizers: Sequence[Optimizer],
    ) -> None:
        self._program = program
        self._metrics = metrics
        self._builder = builder
        self._tuned = tuned
        self._optimizers = optimizers
        self._task_pipelines: dict[str, tuple[int, InputPipeline]] = {}
        # Starting a reader costs as much as hundreds of small batches, so one at its start is kept.
        self._readers = weakref.WeakKeyDictionary[InputPipeline, Reader]()
        self.loops = Loops()
        self._audited: set[str] = set()
        self._bucketed: dict[tuple[str, int], ElementFormat] = {}
        self._proven: dict[str, tuple[Padding | None, list[GraphAnalysis]]] = {}
        self._counts_padding: dict[str, tuple[bool, Sequence[MaskCheck]]] = {}

    @property
    def number(self) -> int:
        """Returns what tells an evaluation at this step from those at other steps."""
        return max(each.updates for each in self._optimizers) % 2**28

    def arrange(self, source: InputPipeline, training: InputPipeline) -> InputPipeline:
        """Cuts `source` into micro-batches that are no larger than training's."""
        count, size = training.layout.micro_batches, training.examples_per_update
        source.is_brief = training.is_brief
        has_own_batches = source.source.batch_size or source.source.batches_per_update
        if has_own_batches:
            count, size = -(-count * source.examples_per_update // size), source.examples_per_update
            count = 1 if self._program.level is Level.UNCUT else count
        arranged = source.arranged(count, size)
        arranged = arranged.within_data() if has_own_batches else arranged
        if source not in self._program.eval_pipelines.values():
            return self._trimmed(arranged)
        if self._task_pipelines.get(source.name, (0,))[0] != count:
            self._task_pipelines[source.name] = count, self._trimmed(arranged)
        return self._task_pipelines[source.name][1]

    def close_readers(self) -> None:
        self._readers.clear()

    def drop_readers(self) -> None:
        self.close_readers()
        self._task_pipelines.clear()

    def loop(self, pipeline: InputPipeline, reader: Reader) -> Loop:
        """Returns the loop for the batch that `reader` holds next."""
        format = pipeline.format
        cut = pipeline.layout, pipeline.always_full(0), pipeline.source.shards
        key = reader.spec, repr(format.spec), cut, format.is_unpadded
        return self.loops.fitting(reader, lambda: self._trace(pipeline, reader), key)

    def score(
        self, pipeline: InputPipeline, should_stop: Callable[[], bool], around: AroundBatch | None
    ) -> Scores | None:
        """Scores all of `pipeline`, or returns `None` if stopped. Training's metrics are kept."""
        reporter = self._program.reporter
        training_metrics = reporter.set_aside(self._metrics)
        try:
            window = self._losses(pipeline, should_stop, around)
            if window is None:
                return None
            return reporter.scores(self._metrics, window, self._metrics.values(), training=False)
        finally:
            self._metrics.put(training_metrics)

    def blank_scores(self) -> Scores:
        """Returns the scores of an empty evaluation, to show what they are named."""
        window = Window()
        for analysis in self._program.analyses:
            window.add(analysis.objective.name, dict.fromkeys(analysis.terms, (0, 0)))
        return self._program.reporter.scores(self._metrics, window, self._metrics.values(), False)

    def _trace(self, pipeline: InputPipeline, reader: Reader) -> Loop:
        program, builder = self._program, self._builder
        with program.tracing():
            if pipeline.format.padding:
                analyses = self._proven[_form(pipeline)][1]
            else:
                analyses = program.analyse_evaluation(pipeline)
            for whole in (analysis for analysis in analyses if analysis.outputs):
                if obstacle := decision.gathering_obstacle(whole, pipeline):
                    raise UsageError(
                        f"{pipeline.name} cannot be scored a whole batch at a time, since "
                        f"{obstacle}. Give it the shapes of train_data."
                    )
            if reader.next_shape and _form(pipeline) not in self._audited:
                self._audited.add(_form(pipeline))
                if not builder.passes_audit(RowMasks, pipeline, analyses):
                    builder.audit.dropped.add(RowMasks)
            wanted = self._tuned.jit or program.options.jit_compile is True
            jit = bool(
                wanted and not pipeline.format.varying and not autotune.xla_obstacle(analyses)
            )
            builder.audit_edits(pipeline, analyses, jit)
            with xla.stable_names("evaluation"):
                return Loop(builder.steps(pipeline, reader, analyses, jit), reader)

    def _trimmed(self, pipeline: InputPipeline) -> InputPipeline:
        """Trims the padding if training does, and if that is exact in evaluation too."""
        program = self._program
        if bucketing.applies(pipeline):
            return self._in_buckets(pipeline)
        if self._padding_counts(pipeline):
            return pipeline.unpadded()
        if not program.train_pipeline.format.padding:
            return pipeline
        if _form(pipeline) not in self._proven:
            self._builder.shards.variables.join()
            with program.tracing():
                analyses = program.analyse_evaluation(pipeline)
            trimmed, analyses = trimming.for_evaluation(program, pipeline, analyses)
            with program.tracing():
                if trimmed.format.padding and not self._builder.passes_audit(
                    TrimPadding, trimmed, analyses
                ):
                    trimmed = pipeline
            self._proven[_form(pipeline)] = trimmed.format.padding, analyses
        return pipeline.trimming(self._proven[_form(pipeline)][0])

    def _in_buckets(self, pipeline: InputPipeline) -> InputPipeline:
        program, format = self._program, pipeline.format
        if (key := (_form(pipeline), pipeline.layout.stride)) not in self._bucketed:
            self._builder.shards.variables.join()
            with program.tracing():
                analyses = program.analyse_evaluation(pipeline)
            bucketing.settle(program, pipeline, analyses)
            self._bucketed[key] = format
        settled = self._bucketed[key]
        format.buckets, format.why_unbucketed = settled.buckets, settled.why_unbucketed
        format.mask_checks = settled.mask_checks
        return pipeline

    def _padding_counts(self, pipeline: InputPipeline) -> bool:
        """Returns whether the padding that we add could change an evaluation's scores."""
        program = self._program
        if not pipeline.format.padded_leaves:
            return False
        if _form(pipeline) not in self._counts_padding:
            self._builder.shards.variables.join()
            with program.tracing():
                analyses = program.analyse_evaluation(pipeline)
            counts = own_padding.counts(program, pipeline, analyses)
            self._counts_padding[_form(pipeline)] = counts, pipeline.format.mask_checks
        counts, pipeline.format.mask_checks = self._counts_padding[_form(pipeline)]
        return counts

    def _run(self, loop: Loop, reader: Reader, first: int, count: int) -> None:
        self._builder.shards.variables.split()  # A callback may have had the weights.
        loop.run(reader, first, count)

    def _losses(
        self, pipeline: InputPipeline, should_stop: Callable[[], bool], around: AroundBatch | None
    ) -> Window | None:
        epoch = self.number if pipeline.source.is_sampled else 0
        reader = self._readers.pop(pipeline, None) or pipeline.reader(epoch)
        window, done = Window(), 0
        while True:
            loop = self.loop(pipeline, reader)
            goes_on = True
            run = functools.partial(self._run, loop, reader, done)
            if around:
                goes_on = around(done, run)
            else:
                run(max(self._tuned.updates_per_call("auto"), min(done, 4)))
            last = loop.stats(window)[-1]
            loop.check_data(pipeline, last)
            done += int(last.updates)
            if last.ended and done == 1 and not (last.examples or pipeline.source.may_run_out):
                raise UsageError(
                    f"{pipeline.name} was empty. A generator must start afresh each time."
                )
            if not math.isfinite(window.losses()["loss"]):
                self._builder.guard.explain(pipeline.name)
            if last.ended or not goes_on:
                if last.ended and pipeline.spans_epochs:
                    self._readers[pipeline] = reader
                return window
            heartbeat.note_progress()
            if should_stop():
                return None


def _form(pipeline: InputPipeline) -> str:
    return repr((pipeline.format.spec, pipeline.rows, pipeline.source.shards))
