"""The outer loop: Python's part of training, between calls of the compiled loop."""

import contextlib
import math
import time
from typing import Any

import tensorflow as tf

from dist_train import console, hooks, reporting, signals
from dist_train.errors import DivergedError, Interrupted
from dist_train.group import Group
from dist_train.progress import Window
from dist_train.run import Run
from dist_train.schedule import Schedule
from dist_train.storage import Storage


class OuterLoop:
    """One call of `Runner.train`."""

    def __init__(self, run: Run, schedule: Schedule, storage: Storage, group: Group) -> None:
        schedule.check(run.engine.feed)
        self.save_soon = False
        self._run = run
        self._config = run.config
        self._progress = run.progress
        self._cursor = run.progress.cursor
        self._schedule = schedule
        self._storage = storage
        self._group = group
        self._unsaved = storage.is_empty
        self._history: list[dict[str, Any]] = []
        self._meter = reporting.Meter()
        self._last_step = schedule.last_step(self._cursor, run.engine.feed)
        self._display = reporting.Display(
            self._cursor.step, self._last_step, run.config.quiet or not group.is_chief
        )

    def train(self, runner: Any) -> list[dict[str, Any]]:
        storage = self._storage
        storage.set_status(step=self._cursor.step, last_step=self._last_step, finished=False)
        with (
            signals.deferred(),
            contextlib.closing(self._display),
            storage.running(self._progress.records),
        ):
            try:
                self._loop(runner)
            except tf.errors.ResourceExhaustedError:
                if self._group.size > 1 and self._config.accumulation_steps == "auto":
                    storage.note_out_of_memory(self._run.engine.choices)
                raise
            storage.set_status(finished=self._schedule.is_complete(self._progress))
        return self._history

    def _loop(self, runner: Any) -> None:
        progress = self._progress
        while True:
            self._raise_events(runner)
            # Workers differ only in their clocks and signals, and settle those here.
            stopped = progress.stopped_under is not None
            own = signals.stop_requested.is_set(), self._storage.save_is_overdue(), stopped
            asked, overdue, any_stopped = self._group.gather(own).max(axis=0)
            if any_stopped and not stopped:
                runner.stop()
            over = self._schedule.is_over(progress) and not progress.pending
            if over and (closing := self._due(epoch_ended=False)):
                progress.pending = closing
                continue
            if self._unsaved and (over or asked or overdue or self.save_soon):
                self._save()
            if over or asked:
                break
            self._advance()
        self._storage.finish_saving()
        if not over:
            signals.stop_requested.clear()
            resumable = " Run again to resume." if self._config.workdir else ""
            self._display.say(f"Stopped at step {self._cursor.step}.{resumable}")
            raise Interrupted

    def _advance(self) -> None:
        """One call of the compiled loop."""
        engine, cursor, window = self._run.engine, self._cursor, self._progress.window
        if not engine.is_warm:
            self._run.prepare(engine)
            self._announce()
        self._progress.stopped_under = None
        self._storage.profile(self._schedule.is_profiling(cursor.step))
        count = (
            engine.choices.updates_per_call(self._config.steps_per_loop) if engine.is_warm else 1
        )
        count = min(count, self._schedule.updates_to_next_event(cursor.step))

        began = time.perf_counter()
        tally = engine.advance(cursor, count, window)
        seconds = float(self._group.gather([time.perf_counter() - began]).max())

        signals.note_progress()
        self._unsaved, self.save_soon = True, self._schedule.save_is_due(cursor.step)
        window.updates += int(tally.updates)
        window.skipped += int(tally.skipped)
        if tally.diverged:
            self._record_training()
            raise DivergedError(
                f"The run diverged at step {cursor.step}: {self._config.max_nonfinite} updates in "
                "a row were not finite, and none of them was applied. Lower the learning rate, "
                "clip the gradients, or look for NaNs in the data."
            )
        if engine.is_warm:  # A loop's first call is mostly compilation.
            engine.choices.observe(int(tally.updates), seconds)
            self._meter.add(tally.rows, seconds, engine.seconds_waited())
        engine.is_warm = True
        loss = window.losses()["loss"]
        self._storage.set_status(step=cursor.step, loss=reporting.finite(loss))
        self._display.advance(cursor.step, loss, tally.rows / seconds, tally.updates / seconds)
        self._progress.pending = self._due(bool(tally.ended))

    def _raise_events(self, runner: Any) -> None:
        """Works through the pending events. A signal during an evaluation leaves it pending."""
        run, progress, cursor = self._run, self._progress, self._cursor
        while progress.pending:
            kind, engine = progress.pending[0], run.engine
            values: dict[str, Any] = {}
            if kind == "train":
                values = self._record_training()
            elif kind == "eval":
                scores = engine.evaluate(None, self._anyone_asks_to_stop)
                if scores is None:
                    return
                values, progress.evaluated_at = self._record("eval", scores), cursor.step
            progress.pending.pop(0)
            run.hooks.fire(runner, hooks.Event(kind, cursor.step, cursor.epoch, values))
            self._unsaved = True
            if kind == "eval" and engine is run.engine and (best := self._new_best(values)):
                self._save(best)

    def _due(self, epoch_ended: bool) -> list[str]:
        can_evaluate = self._run.engine.program.eval_feed is not None
        due = self._schedule.due(self._progress, epoch_ended, can_evaluate)
        return [kind for kind in due if kind != "epoch" or self._run.hooks.hooks]

    def _anyone_asks_to_stop(self) -> bool:
        return bool(self._group.gather([signals.stop_requested.is_set()]).any())

    def _new_best(self, scores: dict[str, Any]) -> dict[str, Any] | None:
        monitor, best = self._config.monitor, self._progress.best
        score, sign = (
            hooks.read_score(scores, monitor),
            hooks.sign(monitor, self._config.monitor_mode),
        )
        beaten = not best or best["monitor"] != monitor or sign * score < sign * best["score"]
        if beaten and math.isfinite(score):
            return {"step": self._cursor.step, "monitor": monitor, "score": score}
        return None

    def _save(self, best: dict[str, Any] | None = None) -> None:
        self._storage.save(self._run, best)
        self._unsaved = False

    def _record_training(self) -> dict[str, Any]:
        engine, window = self._run.engine, self._progress.window
        values: dict[str, Any] = window.losses() | engine.state.metric_results(
            engine.state.take_metrics()
        )
        if (rate := engine.optimizers[0].learning_rate()) is not None:
            values["learning_rate"] = rate
        if window.skipped:
            values["skipped_updates"] = window.skipped
            if self._group.is_chief and not engine.optimizers[0].scaler:
                console.warn(
                    f"{window.skipped} non-finite updates were skipped by step {self._cursor.step}"
                )
        self._progress.window = Window()
        return self._record("train", values | self._meter.take())

    def _record(self, split: str, values: dict[str, Any]) -> dict[str, Any]:
        place = {"step": self._cursor.step, "epoch": self._cursor.epoch, "split": split}
        record = place | values | {"time": time.time()}
        self._storage.record(record)
        self._display.record(record)
        self._history.append(record)
        self._progress.records += 1
        return values

    def _announce(self) -> None:
        engine = self._run.engine
        count, choices = engine.feed.layout.micro_batches, engine.choices
        self._display.say(
            f"Each update is {count} micro-batch{'es' * (count > 1)} of up to {engine.feed.rows} "
            f"examples per replica. jit_compile is {'on' if choices.jit else 'off'}: "
            f"{choices.reason}."
        )
        stateful = any(probe.draws_statefully for probe in engine.program.probes)
        if stateful and self._config.workdir and self._group.is_chief:
            console.warn(
                "the task draws from tf.random, whose state cannot be saved, so a resumed run "
                "will draw differently. keras.random resumes exactly."
            )
