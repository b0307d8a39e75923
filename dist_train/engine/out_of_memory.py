"""Recovers from a failed allocation by halving the micro-batch and trying again."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import tensorflow as tf

from dist_train.host import console
from dist_train.storage.progress import Cursor, Window
from dist_train.update.stats import UpdateStats

if TYPE_CHECKING:
    from dist_train.engine.engine import Engine

_Result = TypeVar("_Result")


def advance(engine: "Engine", cursor: Cursor, count: int, window: Window) -> UpdateStats:
    """Calls the training loop. An update that runs out of memory is finished in smaller pieces."""
    total, objectives_done = UpdateStats(), 0
    while True:
        every, failure = engine.call_loop(cursor, count, window, objectives_done)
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
            raise failure
        _shrink(engine, failure)
        objectives_done += sum(stats.updates > last.updates for stats in every)
        count = 1


def retry(engine: "Engine", attempt: Callable[[], _Result]) -> _Result:
    """Repeats work that changes nothing, such as an evaluation, until it fits."""
    while True:
        try:
            return attempt()
        except tf.errors.ResourceExhaustedError as error:
            _shrink(engine, error)


def _shrink(engine: "Engine", error: tf.errors.ResourceExhaustedError) -> None:
    """Halves the micro-batch after `error`, or raises it where that cannot help."""
    pipeline, layout = engine.pipeline, engine.pipeline.layout
    if engine.config.accumulation_steps != "auto":
        error.add_note("Raise accumulation_steps, or set it to auto, to use less memory.")
        raise error
    if pipeline.rows == 1:
        raise error
    count = min(2 * layout.micro_batches, -(-pipeline.examples_per_update // layout.replicas))
    engine.tuned.micro_batches = count
    if engine.group.size > 1 or engine.is_torn:  # Other workers would wait in a collective.
        error.add_note("Run again, to go on from the last checkpoint with smaller micro-batches.")
        raise error
    error.__traceback__ = None  # Its frames hold the failed call's prefetched input.
    engine.recut(count)
    console.warn(f"out of memory: going on with micro-batches of {engine.pipeline.rows} examples")
