"""The engine: a program with its optimizers and compiled loops. A rebuild makes a new one."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
import tensorflow as tf

from dist_train.compat import cleanup, keras_training, xla
from dist_train.compat.tensor_types import Variable
from dist_train.data import failures
from dist_train.data.delivery import Reader
from dist_train.data.pipeline import InputPipeline
from dist_train.data.sources import Data
from dist_train.engine import autotune, diagnosis, ema, throughput
from dist_train.engine.evaluator import AroundBatch, Evaluator
from dist_train.engine.loop import Loop, Loops
from dist_train.engine.memory_estimate import Estimate, estimate
from dist_train.engine.metric_state import MetricState
from dist_train.engine.named_variables import NamedVariables
from dist_train.engine.predictor import Predictor
from dist_train.engine.program import Program
from dist_train.engine.reporter import Scores
from dist_train.engine.step_builder import StepBuilder
from dist_train.errors import UsageError
from dist_train.host import compile_cache, console
from dist_train.rewrites.sharding.optimizer_shards import ShardedOptimizer
from dist_train.rewrites.sharding.weight_shards import WeightShards
from dist_train.rewrites.trim_padding import TrimPadding
from dist_train.step.objective import BoundObjective
from dist_train.storage.progress import Cursor, Window
from dist_train.update.optimizer import Optimizer
from dist_train.update.rewrite import GraphEdit, Rewrite
from dist_train.update.stats import UpdateStats


class Engine:
    """Trains and evaluates one program.

    Args:
        carried: Tensors from a checkpoint or an earlier engine, by name.
        given: Returns new weights by name, whose optimizer slots start fresh.
        tuned: What `auto` settled on earlier in the run.

    Attributes:
        train_loop: The loop that made, or will make, the current update.
        is_warm: Whether the training loop has run, and so has been compiled.
        is_whole: False after a failure in the middle of an update.
        faults: Explains the first update that was not finite, and any that ended a divergence.
        is_torn: Whether that failure came while an optimizer was writing, which cannot be undone.
    """

    is_warm: bool
    _reader_at: tuple[int, int] | None  # The epoch and position that `_reader` has reached.

    def __init__(
        self,
        program: Program,
        carried: Mapping[str, np.ndarray] | None = None,
        given: Callable[[NamedVariables], Mapping[str, np.ndarray]] | None = None,
        tuned: autotune.TunedSettings | None = None,
    ) -> None:
        cleanup.watch(self)
        compile_cache.prune()
        self.program, self.is_whole, self.is_torn = program, True, False
        self.faults: list[str] = []
        self.options, self.group = program.options, program.group
        self.pipeline = program.train_pipeline
        if not any(each.outputs for each in program.analyses):  # A whole batch keeps its order.
            self.pipeline = self.pipeline.read_apart()
        self.metrics = MetricState(program.metrics, program.tracker)
        weights = list(program.weights.values())
        self.shards = WeightShards(weights, program.tracker, self.options.pack_bytes)
        self.state = state = NamedVariables(program, self.metrics, self.shards.variables)
        self.tuned = tuned or autotune.TunedSettings(self.options.layout)

        # Weights come first, since some optimizers start their slots from them.
        replaced = given(state) if given else {}
        values = {**(carried or {}), **replaced}
        before = list(state.variables)
        state.restore(values, before)
        self.optimizers = [
            self._optimizer(each.objective, each.reached) for each in program.analyses
        ]
        self._step_optimizers = [self._optimizer(each, each.variables) for each in program.applied]
        slots = list(state.variables)[len(before) :]
        state.restore(values, [name for name in slots if state.owners.get(name) not in replaced])
        state.restore_slot_start_steps(values, replaced)
        if values:
            state.refresh_layers()

        self.builder = StepBuilder(program, self.optimizers, self.shards)
        self.evaluator = Evaluator(
            program, self.metrics, self.builder, self.tuned, self.all_optimizers
        )
        self._throughput = throughput.Throughput(program)
        self.predictor = Predictor(program, self.metrics, self.shards, self.builder.guard)
        self.recut(self.pipeline.layout.micro_batches)

    def prepare(self, cursor: Cursor, planned_updates: int | None = None) -> None:
        """Resolves every `auto` setting and traces the training loop. No weight changes."""
        if self.tuned.is_outgrown(planned_updates):
            self.recut(self.pipeline.layout.micro_batches)
            self.evaluator.loops.clear()
        self.state.split()
        if self.train_loop and self._reader:
            return
        # The model before this one is often let go of only now. A warm engine has been kept from
        # an earlier call of `fit`, which can have left only its data behind.
        if not self.is_warm or cleanup.memory_has_grown():
            cleanup.collect()
        size = self.pipeline.source.size
        if size is not None and cursor.position >= size:  # The data has shrunk under the run.
            cursor.move(0, 0, ended=True)
        with self.program.tracing(), self.pipeline.looked_at():
            self.pipeline = autotune.resolve(
                self.tuned, self.program, self.builder, self.pipeline, planned_updates
            )
        self._choose_loop(cursor)

    def advance(self, cursor: Cursor, count: int, window: Window) -> UpdateStats:
        """Makes up to `count` updates, moves the cursor, and adds their losses to `window`.

        An update that runs out of memory is finished in smaller micro-batches, if that is allowed.
        """
        total, objectives_done = UpdateStats(), 0
        while True:
            every, failure = self.call_loop(cursor, count, window, objectives_done)
            last = every[-1]
            total = UpdateStats(
                updates=total.updates + int(last.updates),
                examples=total.examples + last.examples,
                skipped=total.skipped + max(stats.skipped for stats in every),
                ended=last.ended,
                diverged=any(stats.diverged for stats in every),
            )
            if failure is None:
                return total
            if not isinstance(failure, tf.errors.ResourceExhaustedError):
                with failures.explained(self.pipeline.name):
                    raise failure
            self._halve_micro_batch(failure)
            objectives_done += sum(stats.updates > last.updates for stats in every)
            count = 1

    def call_loop(
        self, cursor: Cursor, count: int, window: Window, objectives_done: int = 0
    ) -> tuple[list[UpdateStats], BaseException | None]:
        """Calls the compiled loop once. The cursor follows each whole update, even on failure.

        Args:
            objectives_done: How many objectives a failed call has applied to this update.

        Returns:
            The stats of each objective that was to run, and the call's error, if any.
        """
        self.prepare(cursor)
        if not self.is_warm:
            self._audit(cursor)
        loop, reader, failure = self._choose_loop(cursor), self._seek(cursor), None
        if objectives_done:
            with self.program.tracing():
                loop = Loop(loop.steps[objectives_done:], reader)
        try:
            loop.run(reader, cursor.step, count)
        except (tf.errors.OpError, KeyboardInterrupt) as error:
            failure = error
        every = loop.stats(window)
        last = every[-1]
        if failure is None:
            loop.check_data(self.pipeline, last)
        is_empty = last.ended and not last.examples and not cursor.position
        if is_empty and not self.pipeline.source.may_run_out:
            self._reader_at = None
            raise UsageError(
                f"train_data was empty in epoch {cursor.epoch + 1}. A generator function "
                "must start afresh each time that it is called."
            )
        stride, epoch = self.pipeline.layout.stride, cursor.epoch
        last_position = cursor.position + (int(last.updates) - 1) * stride
        cursor.move(int(last.updates), stride, bool(last.ended))
        overran = failure is not None or any(stats.halted for stats in every)
        stale = overran or (last.ended and not self.pipeline.spans_epochs)
        self._reader_at = None if stale else (cursor.epoch, cursor.position)
        if stale:
            reader.close()
        window.updates += int(last.updates)
        window.skipped += int(max(stats.skipped for stats in every))
        self.is_warm, self.is_whole = True, every[0].updates == last.updates
        self.is_whole &= bool(last.updates) or not objectives_done
        if failure is not None:
            self.is_torn = not self.builder.clock.has_applied(sum(each.updates for each in every))
            self.is_whole &= not self.is_torn
            if not self.is_torn:
                self.builder.rollback.roll_back_all()
        elif any(stats.skipped for stats in every):
            self.builder.guard.explain(self.pipeline.name)
            for step in (
                step for step, stats in zip(loop.steps, every, strict=True) if stats.halted
            ):
                self.builder.clock.ignore_nonfinite()
                self.state.join()
                cause = diagnosis.explain(step.context, epoch, last_position)
                self.faults.append(f"Step {cursor.step} was not finite: {cause}")
                break
        return every, failure

    def evaluate(
        self,
        data: Data | None,
        should_stop: Callable[[], bool],
        around_batch: AroundBatch | None = None,
    ) -> Scores | None:
        """Scores `data`, or the task's own sets if it is `None`. Returns `None` if stopped."""
        program = self.program
        scores: Scores = {}
        sets = program.eval_pipelines if data is None else {"": program.open(data, "The data")}
        if not sets:
            raise UsageError("The task has no eval_data. Add it, or call evaluate(data).")
        for name, source in sets.items():
            if program.prepare_evaluation(source, self.state.join):
                self.metrics.register_new()

            if (of_set := self._score(source, should_stop, around_batch)) is None:
                return None
            scores |= _of_set(name, of_set)
        return cast(Scores, {"loss": scores.get(f"{next(iter(sets))}/loss")} | scores)

    def blank_scores(self) -> Scores:
        """Returns the scores of an empty evaluation, to show what they are named."""
        blank = self.evaluator.blank_scores()
        sets = (_of_set(name, blank) for name in self.program.eval_pipelines or [""])
        return {"loss": 0.0} | {name: value for named in sets for name, value in named.items()}

    def recut(self, micro_batches: int) -> None:
        """Cuts updates into `micro_batches` from now on. The loop is traced again."""
        self.pipeline = self.pipeline.arranged(micro_batches)
        self.train_loop: Loop | None = None
        self.is_warm = False
        self.loops = Loops()
        self._reader: Reader | None = None
        self._reader_at = None

    def check_data(self) -> None:
        """Raises unless all workers have read the same data in every update so far."""
        if self.pipeline.stream_check:
            self.pipeline.stream_check.compare()

    def close_readers(self) -> None:
        """Stops reading ahead, so that the program finds its data as training has left it."""
        if self._reader:
            self._reader.close()
        self._reader_at = None
        self.evaluator.close_readers()

    def drop_data(self) -> None:
        """Lets go of all data, and keeps the traced loops for `restart`."""
        self._reader = self._reader_at = None
        self.evaluator.drop_readers()
        for pipeline in (self.pipeline, *self.program.eval_pipelines.values()):
            pipeline.refill(None)

    def restart(self, seed: int) -> None:
        """Readies the engine for a new run, once its pipelines have been refilled."""
        self.program.tracker.reseed(seed)
        self.builder.draw_keys.refresh()
        self.metrics.restart()
        for optimizer in self.all_optimizers:
            optimizer.has_history = bool(optimizer.updates)

    def training_scores(self, window: Window) -> Scores:
        """Returns the losses, the metrics and the learning rate, for a record."""
        with tf.device(self.group.host):
            rate = [*self._step_optimizers, *self.optimizers][0].learning_rate()
        reporter = self.program.reporter
        scores = reporter.scores(
            self.metrics, window, reporter.values_to_record(self.metrics), True
        )
        ours = window.norms() | ({} if rate is None else {"learning_rate": rate})
        return scores | ours | scores

    @property
    def all_optimizers(self) -> list[Optimizer]:
        """Returns the objectives' optimizers, and those that a `train_step` calls itself."""
        return self.optimizers + self._step_optimizers

    @property
    def can_evaluate(self) -> bool:
        return bool(self.program.eval_pipelines)

    @property
    def scales_loss(self) -> bool:
        """Returns whether skipped updates are routine, as they are while a loss scale settles."""
        return self.optimizers[0].scaler is not None

    def describe(self) -> str:
        count, tuned = self.pipeline.layout.micro_batches, self.tuned
        return (
            f"Each update is {count} micro-batch{'es' if count > 1 else ''} of up to "
            f"{self.pipeline.rows} examples per replica. jit_compile is "
            f"{'on' if tuned.jit else 'off'}: {tuned.reason}."
        )

    def rewrites_in_use(self) -> list[str]:
        """Names the optimizations that have changed the training loop."""
        return list(dict.fromkeys(each.name for each in self._rewrites() if each.is_audited))

    def _rewrites(self) -> list[Rewrite]:
        steps = self.train_loop.steps if self.train_loop else ()
        found = (rewrite for step in steps for rewrite in step.context.rewrites)
        return [each for each in found if not isinstance(each, GraphEdit) or each.has_edited]

    def measures(self, examples_per_second: float) -> dict[str, float]:
        """Returns a rate in each unit that applies, and the peak memory."""
        rates = {"examples_per_second": examples_per_second}
        skips_work = any(
            isinstance(each, GraphEdit) and each.skips_work for each in self._rewrites()
        )
        rates |= self._throughput.of(examples_per_second, skips_work)
        rounded = {name: float(f"{rate:.5g}") for name, rate in rates.items()}
        peak = self.group.backend.peak_memory()
        return rounded if peak is None else rounded | {"peak_memory": peak}

    @property
    def sharding(self) -> str:
        """Returns the name of the setting that divides the state, or "" if none does."""
        if self.shards.weights:
            return "shard_weights"
        return "shard_optimizer" if self.options.shard_optimizer else ""

    def estimate_memory(self, replicas: int | None = None) -> Estimate:
        """Estimates one device's memory, among this engine's replicas or another number."""
        program, slots = self.program, [self.state.variables[name] for name in self.state.owners]
        weights, replicas = list(program.weights.values()), replicas or self.group.replicas
        with program.tracing():
            return estimate(program.analyses, weights, slots, program.tracker, replicas)

    def updates_per_call(self) -> int:
        return self.tuned.updates_per_call(self.options.steps_per_loop) if self.is_warm else 1

    def observe(self, updates: int, seconds: float) -> None:
        """Takes note of how long a call of the loop took on the slowest worker."""
        self.tuned.observe(updates, seconds)

    def seconds_waited(self) -> float:
        """Returns how long the last call waited for input.

        Data in memory counts as 0, since it waits only for a free core.
        """
        if not self.train_loop or self.pipeline.source.is_at_hand:
            return 0.0
        return self.train_loop.seconds_waited()

    def _audit(self, cursor: Cursor) -> None:
        """Checks the loop's rewrites, and traces it again if any has to be dropped."""
        contexts = [step.context for step in self._choose_loop(cursor).steps]
        with self.program.tracing():
            if not (audit := self.builder.audit).drops_any(contexts):
                return
        if TrimPadding in audit.dropped:
            self.pipeline = self.pipeline.trimming(None)
            # Evaluation and prediction follow the program's own pipeline.
            self.program.train_pipeline.format.padding = None
        self.recut(self.pipeline.layout.micro_batches)
        self.evaluator.drop_readers()
        self.evaluator.loops.clear()
        self.prepare(cursor)
        self._audit(cursor)  # Another rewrite may apply in the place of one that was dropped.

    def _score(
        self, source: InputPipeline, should_stop: Callable[[], bool], around: AroundBatch | None
    ) -> Scores | None:
        while True:  # An evaluation changes nothing, so it can simply start again.
            try:
                pipeline = self.evaluator.arrange(source, self.pipeline)
                with failures.explained(source.name):
                    return self.evaluator.score(pipeline, should_stop, around)
            except tf.errors.ResourceExhaustedError as error:
                self._halve_micro_batch(error)

    def _halve_micro_batch(self, error: tf.errors.ResourceExhaustedError) -> None:
        """Recovers from a failed allocation, or raises `error` where that is not possible."""
        pipeline, layout = self.pipeline, self.pipeline.layout
        if not self.options.finds_micro_batches or pipeline.rows == 1:
            recomputes = bool(self.options.recompute)
            error.add_note(self.estimate_memory().advice(pipeline.rows, self.sharding, recomputes))
            raise error
        count = min(2 * layout.micro_batches, -(-pipeline.examples_per_update // layout.replicas))
        self.tuned.micro_batches = count
        if self.group.size > 1 or self.is_torn:  # Other workers would wait in a collective.
            error.add_note(
                "Run again, to go on from the last checkpoint with smaller micro-batches."
            )
            raise error
        error.__traceback__ = None  # Its frames hold the failed call's prefetched input.
        self.recut(count)
        console.warn(f"out of memory: going on with micro-batches of {self.pipeline.rows} examples")

    def _optimizer(self, objective: BoundObjective, reached: Sequence[Variable]) -> Optimizer:
        batches_per_update = self.program.batches_per_update if objective.trains else 1
        if objective in self.program.applied:  # The step calls it itself, so Keras accumulates.
            inner = keras_training.inner(objective.definition.optimizer)
            batches_per_update = inner.gradient_accumulation_steps or 1
        given = objective, reached, self.options, self.program.tracker, batches_per_update
        is_sharded = self.options.shard_optimizer and objective.trains
        optimizer = ShardedOptimizer(*given, self.shards) if is_sharded else Optimizer(*given)
        if objective.trains:
            ema.start_from_weights(self.state, self.state.add_optimizer(objective.name, optimizer))
        return optimizer

    def _choose_loop(self, cursor: Cursor) -> Loop:
        """Returns the loop for the next update."""
        reader, program = self._seek(cursor), self.program

        def trace() -> Loop:
            with program.tracing(), xla.stable_names("training"):
                jit = bool(self.tuned.jit)
                steps = self.builder.steps(
                    self.pipeline, reader, program.analyses, jit, cursor.position
                )
                loop = Loop(steps, reader)
            if self.shards.weights and not self.group.backend.compiles_steps:
                loop.load(reader)
            return loop

        self.train_loop = self.loops.fitting(reader, trace, self.pipeline.is_brief)
        return self.train_loop

    def _seek(self, cursor: Cursor) -> Reader:
        if self._reader is None or self._reader_at != (cursor.epoch, cursor.position):
            self._reader = None  # Its prefetched batches go before the next ones come.
            self._reader = self.pipeline.reader(cursor.epoch, cursor.position)
            self._reader_at = (cursor.epoch, cursor.position)
        return self._reader


def _of_set(name: str, scores: Scores) -> Scores:
    return {f"{name}/{key}" if name else key: value for key, value in scores.items()}
