"""When things happen: where a run ends, and what is due at each step."""

from dist_train.config import Config
from dist_train.data.pipeline import InputPipeline
from dist_train.errors import UsageError
from dist_train.storage.progress import Cursor, Progress


class Schedule:
    """The plan of one call to `train`. It depends on steps alone, never on the clock.

    Args:
        until: A step to end at, in place of the configured end.
    """

    def __init__(self, config: Config, until: int | None = None) -> None:
        self._config = config
        self._until = until
        self._epochs = 1 if config.steps is None and config.epochs is None else config.epochs

    def check(self, pipeline: InputPipeline) -> None:
        if self._until is None and self._epochs is not None and pipeline.source.infinite:
            raise UsageError(
                f"{pipeline.name} never ends, so it has no epochs. Set steps instead of epochs, or "
                "remove .repeat() from the data."
            )

    def is_complete(self, progress: Progress) -> bool:
        """Whether the run has reached its configured end, or a hook has ended it."""
        cursor, steps = progress.cursor, self._config.steps
        return (
            progress.stopped_under == [steps, self._config.epochs]
            or (steps is not None and cursor.step >= steps)
            or (self._epochs is not None and cursor.epoch >= self._epochs)
        )

    def is_over(self, progress: Progress) -> bool:
        if self._until is None:
            return self.is_complete(progress)
        return progress.stopped_under is not None or progress.cursor.step >= self._until

    def last_step(self, cursor: Cursor, pipeline: InputPipeline) -> int | None:
        """The step at which this call will end, where that can be known."""
        if self._until is not None:
            return self._until
        ends = [] if self._config.steps is None else [self._config.steps]
        if self._epochs is not None and pipeline.updates_per_epoch is not None:
            left = (self._epochs - cursor.epoch) * pipeline.updates_per_epoch
            ends.append(cursor.step + left - cursor.position // pipeline.layout.stride)
        return min(ends, default=None)

    def updates_to_next_event(self, step: int) -> int:
        """The compiled loop stops at the end of an epoch by itself."""
        config = self._config
        intervals = filter(None, (config.log_every, config.eval_every, config.checkpoint_every))
        marks = (config.steps if self._until is None else self._until, *config.profile_window)
        gaps = [mark - step for mark in marks if mark is not None and mark > step]
        return min(gaps + [interval - step % interval for interval in intervals])

    def due(self, progress: Progress, epoch_ended: bool, can_evaluate: bool) -> list[str]:
        """The events to raise now that the run has reached its present step."""
        config, step, over = self._config, progress.cursor.step, self.is_over(progress)
        evaluate = step % config.eval_every == 0 if config.eval_every else epoch_ended
        evaluate = evaluate or (over and self.is_complete(progress))
        events = {
            "train": progress.window.updates > 0 and (over or step % config.log_every == 0),
            "eval": evaluate and can_evaluate and progress.evaluated_at != step,
            "epoch": epoch_ended,
        }
        return [kind for kind, is_due in events.items() if is_due]

    def save_is_due(self, step: int) -> bool:
        every = self._config.checkpoint_every
        return every is not None and step % every == 0

    def is_profiling(self, step: int) -> bool:
        window = self._config.profile_window
        return bool(window) and window[0] <= step < window[1]
