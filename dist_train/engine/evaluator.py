"""Scores data through the same compiled loop that trains."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

from dist_train.compat import xla
from dist_train.data.delivery import Reader
from dist_train.data.pipeline import InputPipeline
from dist_train.engine import autotune
from dist_train.engine.loop import Loop
from dist_train.engine.metric_state import MetricState
from dist_train.engine.step_builder import StepBuilder
from dist_train.errors import UsageError
from dist_train.host import signals
from dist_train.model import planning
from dist_train.model.built_task import BuiltTask
from dist_train.storage.progress import Window

# Takes a batch's number, and a function that scores that batch.
AroundBatch = Callable[[int, Callable[[], None]], None]


class Evaluator:
    """Keeps one compiled loop for each format of data that it has scored."""

    def __init__(
        self,
        built: BuiltTask,
        metrics: MetricState,
        builder: StepBuilder,
        tuned: autotune.TunedSettings,
    ) -> None:
        self._built = built
        self._metrics = metrics
        self._builder = builder
        self._tuned = tuned
        self._own_pipelines: dict[str, tuple[int, InputPipeline]] = {}
        # Starting a reader costs as much as hundreds of small batches, so one at its start is kept.
        self._readers = weakref.WeakKeyDictionary[InputPipeline, Reader]()
        self.loops: dict[Any, Loop] = {}
        self.last_logs: dict[str, Any] = {}  # Of a compiled model's last evaluation.

    def arrange(self, source: InputPipeline, training: InputPipeline) -> InputPipeline:
        """`source` cut into micro-batches no larger than training's."""
        count, size = training.layout.micro_batches, training.examples_per_update
        if source.source.batch_size or source.source.joins:  # Its batches are the user's choice.
            count, size = -(-count * source.examples_per_update // size), source.examples_per_update
            count = count if self._built.is_cut else 1
        if source not in self._built.eval_pipelines.values():
            return source.arranged(count, size)
        if self._own_pipelines.get(source.name, (0,))[0] != count:
            self._own_pipelines[source.name] = count, source.arranged(count, size)
        return self._own_pipelines[source.name][1]

    def loop(self, pipeline: InputPipeline, reader: Reader) -> Loop:
        built = self._built
        cut = pipeline.layout, pipeline.always_full(0), pipeline.source.shards, reader.shape_key
        key = reader.spec, repr(pipeline.format.spec), cut
        if key not in self.loops:
            with built.tracing():
                analyses = built.analyse(pipeline, training=False)
                for whole in (analysis for analysis in analyses if analysis.outputs):
                    if obstacle := planning.gathering_obstacle(whole, pipeline):
                        raise UsageError(
                            f"{pipeline.name} cannot be scored a whole batch at a time, since "
                            f"{obstacle}. Give it the shapes of train_data."
                        )
                wanted = self._tuned.jit or built.config.jit_compile is True
                possible = not (built.group.policy.static_shapes or pipeline.format.varying)
                jit = bool(wanted and possible and not autotune.xla_obstacle(analyses))
                with xla.stable_names("evaluation"):
                    steps = self._builder.steps(pipeline, reader, analyses, jit)
                    self.loops[key] = Loop(steps, reader)
        return self.loops[key]

    def score(
        self, pipeline: InputPipeline, should_stop: Callable[[], bool], around: AroundBatch | None
    ) -> dict[str, Any] | None:
        """Returns `None` if stopped. Training's metrics are set aside meanwhile."""
        training_metrics = self._metrics.take()
        try:
            window = self._losses(pipeline, should_stop, around)
            if window is None:
                return None
            values = self._metrics.values()
            if self._built.task.is_compiled:
                self.last_logs = self._metrics.logs(values, training=False)
                return {"loss": window.losses()["loss"]} | self.last_logs
            return self._metrics.scores(window, values, training=False)
        finally:
            self._metrics.put(training_metrics)

    def blank_scores(self) -> dict[str, Any]:
        """Scores of nothing, for their names."""
        window = Window()
        for analysis in self._built.analyses:
            window.add(analysis.objective.name, dict.fromkeys(analysis.terms, (0, 0)))
        return self._metrics.scores(window, self._metrics.values(), training=False)

    def _losses(
        self, pipeline: InputPipeline, should_stop: Callable[[], bool], around: AroundBatch | None
    ) -> Window | None:
        reader, window, done = self._readers.pop(pipeline, None) or pipeline.reader(), Window(), 0
        while True:
            loop = self.loop(pipeline, reader)
            if around:
                around(done, functools.partial(loop.run, reader, done, 1))
            else:
                loop.run(reader, done, max(self._tuned.updates_per_call("auto"), min(done, 4)))
            last = loop.stats(window)[-1]
            done += int(last.updates)
            if last.ended and done == 1 and not last.examples:
                raise UsageError(
                    f"{pipeline.name} was empty. A generator must start afresh each time."
                )
            if not math.isfinite(window.losses()["loss"]):
                self._builder.guard.explain(pipeline.name)
            if last.ended:
                if pipeline.spans_epochs:
                    self._readers[pipeline] = reader
                return window
            signals.note_progress()
            if should_stop():
                return None
