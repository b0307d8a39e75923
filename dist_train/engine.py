"""The engine: a program with its optimizers and compiled loops. A rebuild makes a new one."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dist_train import console, internals, signals, tuning
from dist_train.data.feed import Feed
from dist_train.errors import UsageError
from dist_train.model import probe as probing
from dist_train.model.probe import Probe
from dist_train.model.program import Program
from dist_train.model.solo import Solo
from dist_train.progress import Cursor, Window
from dist_train.state import State
from dist_train.step import Loop, Stage
from dist_train.update.accumulate import Accumulator
from dist_train.update.apply import Applier, Tally, Undo, evaluated
from dist_train.update.optimizer import Optimizer
from dist_train.update.sums import Packer


class Engine:
    """Trains and evaluates one program.

    Args:
        build: Makes the program.
        carried: Tensors from a checkpoint or an earlier engine, by name.
        given: Returns new weights by name, whose optimizer slots start fresh.
        choices: What `auto` settled on earlier in the run.
    """

    def __init__(
        self,
        build: Callable[[], Program],
        carried: Mapping[str, Any] | None = None,
        given: Callable[[State], Mapping[str, Any]] | None = None,
        choices: tuning.Choices | None = None,
    ) -> None:
        self._gradient_names: list[str] = []
        weakref.finalize(self, internals.forget_custom_gradients, self._gradient_names)
        with self._tracing():
            self.program = program = build()
        self.config, self.group = program.config, program.group
        self.feed = program.train_feed
        self.state = State(program)
        self.choices = choices or tuning.Choices(tuning.layout(self.config, self.group))

        # Weights come first, since some optimizers start their slots from them.
        replaced = given(self.state) if given else {}
        values = {**(carried or {}), **replaced}
        before = list(self.state.variables)
        self.state.restore(values, before, overlap=True)
        self.optimizers = [
            Optimizer(probe, self.config, program.workshop, self.group) for probe in program.probes
        ]
        for goal, optimizer in zip(program.goals, self.optimizers, strict=True):
            self.state.add_optimizer(goal.name, optimizer)
        for slot, weight in self.state.averages.items():  # Zeros would be no average at all.
            self.state.write(slot, self.state.read(weight))
        slots = list(self.state.variables)[len(before) :]
        kept = [name for name in slots if self.state.owners.get(name) not in replaced]
        self.state.restore(values, kept, overlap=True)

        self._undo = Undo(program.probes, program.workshop, self.group)
        self.train_loop: Loop | None = None
        self.is_warm = False  # Whether the training loop has run, and so has been compiled.
        self.eval_loops: dict[Any, Loop] = {}
        self._eval_feeds: dict[int, Feed] = {}
        self._iterator: Any = None
        self._iterator_at: tuple[int, int] | None = None

    def prepare(self, cursor: Cursor, planned_updates: int) -> None:
        """Settles every `auto` and traces the training loop, without changing the run's state."""
        if self.train_loop:
            return
        config, choices, probes = self.config, self.choices, self.program.probes
        size = self.feed.source.size
        if size is not None and cursor.position >= size:  # The data has shrunk under the run.
            cursor.move(0, 0, ended=True)
        with self._tracing():
            measure = False
            if self.group.device_type == "TPU":
                choices.jit, choices.reason = False, "a TPU compiles everything"
            elif config.jit_compile != "auto":
                choices.jit, choices.reason = bool(config.jit_compile), "as configured"
                if choices.jit and (obstacle := tuning.xla_obstacle(probes)):
                    raise UsageError(f"jit_compile is on, but {obstacle}. Use jit_compile=auto.")
            elif choices.jit is None:
                long_run = planned_updates >= tuning.MEASURE_FROM_UPDATES
                varies = bool(self.feed.form.varying)
                choices.jit, choices.reason = tuning.jit_by_rule(
                    probes, self.group, varies, long_run
                )
                measure = choices.jit is None
            if config.accumulation_steps == "auto":
                choices.micro_batches = choices.micro_batches or tuning.fewest_micro_batches(
                    lambda count: self.rehearsal(self.feed.arranged(count), bool(choices.jit))(),
                    self.feed.examples_per_update,
                    self.group,
                )
                self.feed = self.feed.arranged(choices.micro_batches)
            if measure:
                rehearsal = functools.partial(self.rehearsal, self.feed)
                choices.jit, choices.reason = tuning.jit_by_measurement(rehearsal, self.group)
            stages = self.stages(
                self.feed, probes, bool(choices.jit), self.feed.always_full(cursor.position)
            )
            spec = tf.type_spec_from_value(self._seek(cursor))
            on_entry = self._undo.commit if self._undo else None
            self.train_loop = Loop(self.group.strategy, stages, spec, on_entry)
            self.train_loop.function.get_concrete_function()

    def advance(self, cursor: Cursor, count: int, window: Window) -> Tally:
        """Makes up to `count` updates, moves the cursor, and adds their losses to `window`."""
        stages_done, total = 0, Tally(*[0] * len(Tally._fields))
        while True:
            self.prepare(cursor, count)
            assert self.train_loop
            failure = None
            try:
                self.train_loop.run(self._seek(cursor), count, cursor.step, stages_done)
            except tf.errors.ResourceExhaustedError as error:
                failure = error
            except BaseException:
                self._iterator_at = None
                raise
            tallies = self.train_loop.tallies()
            self._add_losses(window, self.program.probes, tallies)
            last = tallies[-1]
            if last.ended and not last.rows and not cursor.position:
                raise UsageError(
                    f"train_data was empty in epoch {cursor.epoch + 1}. A generator function "
                    "must start afresh each time that it is called."
                )
            done = int(last.updates)
            cursor.move(done, self.feed.layout.stride, bool(last.ended))
            stale = failure is not None or (last.ended and not self.feed.spans_epochs)
            self._iterator_at = None if stale else (cursor.epoch, cursor.position)
            total = total._replace(
                updates=total.updates + done,
                rows=total.rows + last.rows,
                skipped=total.skipped + max(tally.skipped for tally in tallies),
                ended=last.ended,
                diverged=any(tally.diverged for tally in tallies),
            )
            if failure is None:
                return total
            stages_done = sum(tally.updates > done for tally in tallies) + (
                0 if done else stages_done
            )
            self._undo.roll_back_all()
            self._shrink(failure)
            count = 1

    def evaluate(self, data: Any, should_stop: Callable[[], bool]) -> dict[str, Any] | None:
        """Scores `data`, or the task's own if it is `None`. Returns `None` if stopped."""
        source = (
            self.program.eval_feed if data is None else self.program.open(data, "The data", False)
        )
        if source is None:
            raise UsageError("The task has no eval_data. Add it, or call evaluate(data).")
        training_metrics = self.state.take_metrics()
        try:
            while True:
                try:
                    return self._score(self.eval_feed(source), should_stop)
                except tf.errors.ResourceExhaustedError as error:
                    self._shrink(error)
                finally:
                    self.state.take_metrics()
        finally:
            self.state.restore(training_metrics, training_metrics, overlap=False)

    def seconds_waited(self) -> float:
        return self.train_loop.seconds_waited() if self.train_loop else 0.0

    def blank_scores(self) -> dict[str, Any]:
        """Scores of nothing, for their names."""
        window, probes = Window(), self.program.probes
        self._add_losses(
            window, probes, [Tally.of(np.zeros(Tally.size(len(p.terms)))) for p in probes]
        )
        return window.losses() | self.state.metric_results(self.state.snapshot("metric/"))

    def eval_feed(self, source: Feed) -> Feed:
        """`source` cut into micro-batches no larger than training's."""
        count = self.feed.layout.micro_batches
        if source is self.program.eval_feed and count in self._eval_feeds:
            return self._eval_feeds[count]
        feed = source.arranged(count, self.feed.examples_per_update)
        if source is self.program.eval_feed:
            self._eval_feeds = {count: feed}
        return feed

    def eval_loop(self, feed: Feed, iterator: Any) -> Loop:
        spec = tf.type_spec_from_value(iterator)
        key = repr(
            (
                feed.form.spec,
                feed.layout,
                feed.always_full(0),
                spec.value_type,
                iterator.element_spec,
            )
        )
        if key not in self.eval_loops:
            with self._tracing():
                probes = self.program.probe(feed, training=False)
                wanted = self.choices.jit or self.config.jit_compile is True
                possible = self.group.device_type != "TPU" and not feed.form.varying
                jit = bool(wanted and possible and not tuning.xla_obstacle(probes))
                self.eval_loops[key] = Loop(
                    self.group.strategy, self.stages(feed, probes, jit, feed.always_full(0)), spec
                )
                self.eval_loops[key].function.get_concrete_function()
        return self.eval_loops[key]

    def stages(
        self, feed: Feed, probes: Sequence[Probe], jit: bool, always_full: bool
    ) -> list[Stage]:
        stages = []
        for index, (probe, optimizer) in enumerate(zip(probes, self.optimizers, strict=True)):
            packer = Packer(probe, self.config, self.group.replicas)
            applier = None
            if probe.training:
                applier = Applier(
                    probe,
                    packer,
                    optimizer,
                    self._undo,
                    self.program.workshop,
                    examples=feed.examples_per_update,
                    max_nonfinite=self.config.max_nonfinite,
                    jit=self.config.jit_compile is not False and self.group.device_type != "TPU",
                )
                applier.jit = applier.jit and (
                    optimizer.is_stock or self._compiles(applier, packer, probe)
                )
            accumulate = Accumulator(
                probe,
                feed,
                self.program.workshop,
                self.group,
                scale=applier.scale if applier else lambda: 1.0,
                packer=packer,
                seed=(self.config.seed, 2 * index + probe.training),
                jit=jit,
                always_full=always_full,
            )
            stages.append(
                Stage(accumulate, packer, applier or functools.partial(evaluated, probe, packer))
            )
        return stages

    def rehearsal(self, feed: Feed, jit: bool) -> Callable[[], None]:
        """Returns a function that accumulates the first update and throws the result away."""
        strategy = self.group.strategy
        stages = self.stages(feed, self.program.probes, jit, feed.always_full(0))
        share = feed.iterator().get_next()

        @tf.function(autograph=False)
        def accumulate(share: Any, step: tf.Tensor) -> Any:
            return [
                s.accumulate.lockstep(share, step)
                if s.accumulate.in_lockstep
                else strategy.run(s.accumulate, (share, step))
                for s in stages
            ]

        commit = tf.function(lambda: strategy.run(self._undo.commit), autograph=False)

        def rehearse() -> None:
            commit()
            try:
                for buffers, _ in accumulate(share, tf.constant(0, tf.int64)):
                    np.asarray(self.group.parts(buffers[0])[0])  # Waits for the device.
            finally:
                self._undo.roll_back_all()

        return rehearse

    def _score(self, feed: Feed, should_stop: Callable[[], bool]) -> dict[str, Any] | None:
        iterator = feed.iterator()
        loop = self.eval_loop(feed, iterator)
        window, done = Window(), 0
        while True:
            loop.run(iterator, max(self.choices.updates_per_call("auto"), min(done, 4)), done)
            tallies = loop.tallies()
            self._add_losses(window, [stage.accumulate.probe for stage in loop.stages], tallies)
            done += int(tallies[-1].updates)
            if tallies[-1].ended:
                break
            signals.note_progress()
            if should_stop():
                return None
        if done == 1 and not tallies[-1].rows:
            raise UsageError(
                f"{feed.name} was empty. A generator function must start afresh each time."
            )
        return window.losses() | self.state.metric_results(self.state.take_metrics())

    def _seek(self, cursor: Cursor) -> Any:
        if self._iterator_at != (cursor.epoch, cursor.position):
            self._iterator = None  # Its prefetched batches go before the next ones come.
            self._iterator = self.feed.iterator(cursor.epoch, cursor.position)
            self._iterator_at = (cursor.epoch, cursor.position)
        return self._iterator

    def _shrink(self, error: tf.errors.ResourceExhaustedError) -> None:
        """Halves the micro-batch after `error`, or raises it where that cannot help."""
        layout = self.feed.layout
        if self.config.accumulation_steps != "auto":
            error.add_note("Raise accumulation_steps, or set it to auto, to use less memory.")
            raise error
        if layout.rows == 1 or "apply_update" in error.message:
            raise error
        self.choices.micro_batches = min(
            2 * layout.micro_batches, -(-layout.stride // layout.replicas)
        )
        if self.group.size > 1:  # The others wait in a collective, so the group has to restart.
            raise error
        self.feed = self.feed.arranged(self.choices.micro_batches)
        self.train_loop, self._iterator_at, self.is_warm = None, None, False
        console.warn(f"out of memory: going on with micro-batches of {self.feed.rows} examples")

    def _compiles(self, applier: Applier, packer: Packer, probe: Probe) -> bool:
        def apply() -> tf.Tensor:
            tables = [tf.zeros(variable.shape, variable.dtype) for _, variable in probe.sparse]
            zeros = tf.nest.map_structure(lambda s: tf.zeros(s.shape, s.dtype), packer.specs)
            with Solo(self.group.strategy, self.group.first_replica):
                return applier.apply_update(packer.pack(zeros, tf.zeros([])), tables, tf.zeros([]))

        with self.group.strategy.scope():
            return probing.xla_objection(apply, [], self.group.devices[0]) is None

    def _add_losses(
        self, window: Window, probes: Sequence[Probe], tallies: Sequence[Tally]
    ) -> None:
        for probe, tally in zip(probes, tallies, strict=True):
            sums = dict(
                zip(probe.terms, zip(tally.totals, tally.weights, strict=True), strict=True)
            )
            window.add(probe.goal.name, sums | {"(penalty)": (tally.penalty, tally.counted)})

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with internals.recording_custom_gradients(self._gradient_names):
            yield
