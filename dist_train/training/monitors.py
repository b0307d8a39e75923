"""The scores that define a run's best checkpoint, and that stop it early."""

import math
import re
from collections.abc import Mapping

from dist_train import hooks
from dist_train.engine.engine import Engine
from dist_train.errors import UsageError
from dist_train.storage.progress import Best, Progress
from dist_train.training.notices import Notices


class Monitors:
    """Checks that every watched score exists, and tells when an evaluation is the best so far."""

    def __init__(self, monitor: str, mode: str, progress: Progress) -> None:
        self._monitor, self._mode, self._progress = monitor, mode, progress
        self._unlogged: set[str] = set()  # Scores that only a hook can log, and none has yet.

    def check(self, engine: Engine, hook_list: hooks.HookList, notices: Notices) -> None:
        """Refuses a score that nothing will report, or whose better direction is unknown."""
        stoppers = [hook for hook in hook_list.hooks if isinstance(hook, hooks.EarlyStopping)]
        of_ours = any(each.monitor == "loss" for each in stoppers) or not hook_list.may_log
        if stoppers and of_ours and not engine.can_evaluate:
            raise UsageError("Early stopping watches evaluations, but the task has no eval_data.")
        watched = {(self._monitor, self._mode)} | {(each.monitor, each.mode) for each in stoppers}
        for monitor, mode in sorted(watched):
            ours = {"loss": 0.0} if monitor == "loss" else engine.blank_scores()
            if monitor in ours or not hook_list.may_log:
                hooks.read_score(ours, monitor)
            elif not self._progress.cursor.step:
                self._unlogged.add(monitor)
                notices.note(
                    f"No score is named {monitor!r} unless a hook logs it. The others are "
                    f"{', '.join(ours)}."
                )
            if mode != "auto" or hooks.direction(monitor):
                continue
            kind = type(engine.program.metrics.get(monitor)).__name__
            if hooks.direction(re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", kind)) != "min":
                raise UsageError(
                    f"The name {monitor!r} does not tell which way is better. Say which with "
                    "monitor_mode, or EarlyStopping's mode."
                )

    def check_logged(self, engine: Engine) -> None:
        """Raises at the end of a run if no hook has logged a score that was left to the hooks."""
        for monitor in sorted(self._unlogged) if self._progress.cursor.step else ():
            hooks.read_score(engine.blank_scores(), monitor)

    def new_best(self, scores: Mapping[str, float | list[float]]) -> Best | None:
        """Returns the run's new best, if an evaluation's `scores` make one."""
        monitor, best = self._monitor, self._progress.best
        self._unlogged -= scores.keys()
        if monitor not in scores:
            return None
        score, sign = hooks.read_score(scores, monitor), hooks.sign(monitor, self._mode)
        beaten = not best or best["monitor"] != monitor or sign * score < sign * best["score"]
        if beaten and math.isfinite(score):
            return {"step": self._progress.cursor.step, "monitor": monitor, "score": score}
        return None
