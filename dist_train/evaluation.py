"""Scores data with a program, through the same compiled loop that trains it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dist_train import signals, tuning
from dist_train.data.feed import Feed
from dist_train.errors import UsageError
from dist_train.model.program import Program
from dist_train.progress import Window
from dist_train.stages import Stages
from dist_train.state import State
from dist_train.step import Loop


class Evaluator:
    """Keeps one compiled loop for each form of data that it has scored."""

    def __init__(
        self, program: Program, state: State, stages: Stages, choices: tuning.Choices
    ) -> None:
        self._program = program
        self._state = state
        self._stages = stages
        self._choices = choices
        self._own_feeds: dict[int, Feed] = {}
        self.loops: dict[Any, Loop] = {}

    def arrange(self, source: Feed, training: Feed) -> Feed:
        """`source` cut into micro-batches no larger than training's."""
        count = training.layout.micro_batches
        if source is not self._program.eval_feed:
            return source.arranged(count, training.examples_per_update)
        if count not in self._own_feeds:
            self._own_feeds = {count: source.arranged(count, training.examples_per_update)}
        return self._own_feeds[count]

    def loop(self, feed: Feed, iterator: Any) -> Loop:
        program, spec, full = self._program, tf.type_spec_from_value(iterator), feed.always_full(0)
        key = spec, repr(feed.form.spec), feed.layout, full
        if key not in self.loops:
            with program.tracing():
                probes = program.probe(feed, training=False)
                wanted = self._choices.jit or program.config.jit_compile is True
                possible = program.group.device_type != "TPU" and not feed.form.varying
                jit = bool(wanted and possible and not tuning.xla_obstacle(probes))
                loop = Loop(
                    program.group.strategy, self._stages.build(feed, probes, jit, full), spec
                )
                loop.function.get_concrete_function()
            self.loops[key] = loop
        return self.loops[key]

    def score(self, feed: Feed, should_stop: Callable[[], bool]) -> dict[str, Any] | None:
        """Returns `None` if stopped. Training's metrics are set aside meanwhile."""
        training_metrics = self._state.take_metrics()
        try:
            losses = self._losses(feed, should_stop)
            return losses and losses | self._state.metric_results(self._state.snapshot("metric/"))
        finally:
            self._state.restore(training_metrics, training_metrics, overlap=False)

    def blank_scores(self) -> dict[str, Any]:
        """Scores of nothing, for their names."""
        window = Window()
        for probe in self._program.probes:
            window.add(probe.goal.name, dict.fromkeys(probe.terms, (0, 0)))
        return window.losses() | self._state.metric_results(self._state.snapshot("metric/"))

    def _losses(self, feed: Feed, should_stop: Callable[[], bool]) -> dict[str, float] | None:
        iterator = feed.iterator()
        loop = self.loop(feed, iterator)
        window, done = Window(), 0
        while True:
            loop.run(iterator, max(self._choices.updates_per_call("auto"), min(done, 4)), done)
            last = loop.tallies(window)[-1]
            done += int(last.updates)
            if last.ended and done == 1 and not last.rows:
                raise UsageError(f"{feed.name} was empty. A generator must start afresh each time.")
            if last.ended:
                return window.losses()
            signals.note_progress()
            if should_stop():
                return None
