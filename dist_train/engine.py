"""The engine: a program with its optimizers and compiled loops. A rebuild makes a new one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from dist_train import console, leftovers, tuning
from dist_train.errors import UsageError
from dist_train.evaluation import Evaluator
from dist_train.model.program import Program
from dist_train.progress import Cursor, Window
from dist_train.stages import Stages
from dist_train.state import State
from dist_train.step import Loop
from dist_train.update.apply import Tally
from dist_train.update.optimizer import Optimizer


class Engine:
    """Trains and evaluates one program.

    Args:
        program: The built task.
        carried: Tensors from a checkpoint or an earlier engine, by name.
        given: Returns new weights by name, whose optimizer slots start fresh.
        choices: What `auto` settled on earlier in the run.
    """

    def __init__(
        self,
        program: Program,
        carried: Mapping[str, Any] | None = None,
        given: Callable[[State], Mapping[str, Any]] | None = None,
        choices: tuning.Choices | None = None,
    ) -> None:
        leftovers.watch(self)
        self.program = program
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

        self.stages = Stages(program, self.optimizers)
        self.evaluator = Evaluator(program, self.state, self.stages, self.choices)
        self.train_loop: Loop | None = None
        self.is_warm = False  # Whether the training loop has run, and so has been compiled.
        self._iterator: Any = None
        self._iterator_at: tuple[int, int] | None = None

    def prepare(self, cursor: Cursor, planned_updates: int) -> None:
        """Settles every `auto` and traces the training loop, without changing the run's state."""
        if self.train_loop:
            return
        leftovers.collect()  # The model before this one is often let go of only now.
        config, choices, probes = self.config, self.choices, self.program.probes
        size = self.feed.source.size
        if size is not None and cursor.position >= size:  # The data has shrunk under the run.
            cursor.move(0, 0, ended=True)
        with self.program.tracing():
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
                    lambda count: self.stages.rehearsal(
                        self.feed.arranged(count), bool(choices.jit)
                    )(),
                    self.feed.examples_per_update,
                    self.group,
                )
                self.feed = self.feed.arranged(choices.micro_batches)
            if measure:
                rehearsal = functools.partial(self.stages.rehearsal, self.feed)
                choices.jit, choices.reason = tuning.jit_by_measurement(rehearsal, self.group)
            stages = self.stages.build(
                self.feed, probes, bool(choices.jit), self.feed.always_full(cursor.position)
            )
            spec = tf.type_spec_from_value(self._seek(cursor))
            on_entry = self.stages.undo.commit if self.stages.undo else None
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
            tallies = self.train_loop.tallies(window)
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
            self.stages.undo.roll_back_all()
            self._shrink(failure)
            count = 1

    def evaluate(self, data: Any, should_stop: Callable[[], bool]) -> dict[str, Any] | None:
        """Scores `data`, or the task's own if it is `None`. Returns `None` if stopped."""
        source = (
            self.program.eval_feed if data is None else self.program.open(data, "The data", False)
        )
        if source is None:
            raise UsageError("The task has no eval_data. Add it, or call evaluate(data).")
        while True:
            try:
                return self.evaluator.score(self.evaluator.arrange(source, self.feed), should_stop)
            except tf.errors.ResourceExhaustedError as error:
                self._shrink(error)

    def seconds_waited(self) -> float:
        return self.train_loop.seconds_waited() if self.train_loop else 0.0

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
