"""Turns a custom `train_step` into one objective for each of its calls of an optimizer.

To get a call's gradients, the step is replayed on each micro-batch from the update's starting
state, with the same random draws. Earlier optimizer calls are not repeated: their results are
assigned instead. Starting from the updated weights would be wrong wherever the step uses a value
that it computed before an earlier call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dist_train.compat import keras_training
from dist_train.compat.tensor_types import Gradient, Nest, Optimizer, Variable
from dist_train.errors import UsageError
from dist_train.frontend.compiled.step import AsWritten, Pass, Reached, Step
from dist_train.frontend.compiled.survey import Apply, Survey, name_of
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.model.variable_tracker import VariableTracker
from dist_train.step.gradients import PassResult
from dist_train.step.objective import BoundObjective

_Copies = list[tuple[tf.Variable, tf.Variable]]  # Each variable, with a copy of it.


class Stage(Step):
    """The step up to one call of an optimizer. The last stage runs on to the step's end.

    Only the last stage's metrics and statistics count, and the others put theirs back.

    Args:
        earlier: The stages before this one.
        apply: Its call, or `None` for a stage that makes only what follows the last.
    """

    def __init__(
        self,
        survey: Survey,
        name: str,
        earlier: Sequence["Stage"],
        apply: Apply | None,
        is_last: bool,
        tracker: VariableTracker,
    ) -> None:
        trained = (apply.variables, apply.optimizer) if apply else ()
        super().__init__(survey.task, name, survey.logs, tracker, *trained)
        self.trains = apply is not None
        self._apply, self._earlier, self._given = apply, list(earlier), survey.given
        self._is_last = is_last
        changes = apply.changes if apply and not is_last else []
        known = {id(variable) for stage in earlier for variable, _ in stage._before}
        self._before: _Copies = [(v, tracker.zeros_like(v)) for v in changes if id(v) not in known]
        self._after: _Copies = [(variable, tracker.zeros_like(variable)) for variable in changes]
        # A write to a weight that is about to be updated, as by spectral norm, has to come first.
        written = set(map(id, survey.written))
        kept = written if is_last else written & set(map(id, changes))
        self._undone = [variable for variable in survey.written if id(variable) not in kept]
        self.put_back = frozenset((written | known) - kept)

    def before_apply(self) -> None:
        for variable, copy in self._before:
            copy.assign(variable)

    def after_apply(self) -> None:
        for variable, copy in self._after:
            copy.assign(variable)

    def run(self, *arguments: Any, **options: Any) -> PassResult:
        before = [variable.read_value() for variable in self._undone]
        for stage in self._earlier:
            self._assign(stage._before)
        result = super().run(*arguments, **options)
        for variable, value in zip(self._undone, before, strict=True):
            variable.assign(value)
        return result

    def on_gradient(
        self,
        state: Pass,
        compute: Callable[[], Nest],
        tape: tf.GradientTape,
        target: Nest,
        sources: Nest,
    ) -> Nest:
        if self._apply and state.gradients == self._apply.gradient:
            state.take_loss(tape, target)
        return self._given[state.gradients]

    def on_apply(
        self,
        state: Pass,
        optimizer: Optimizer,
        gradients: list[Gradient],
        variables: list[Variable],
    ) -> None:
        if state.applies <= len(self._earlier):
            self._assign(self._earlier[state.applies - 1]._after)
        elif not self._is_last:
            raise Reached

    def _assign(self, copies: _Copies) -> None:
        if not tf.executing_eagerly():  # The self-check runs before any update has filled them.
            for variable, copy in copies:
                variable.assign(copy)


def objectives(
    analysis: GraphAnalysis,
    survey: Survey,
    tracker: VariableTracker,
    is_sharded: bool,
    is_cut: bool,
) -> tuple[list[BoundObjective], list[BoundObjective]]:
    """Returns the objectives that make the step's update.

    The second result holds the objectives whose optimizers the step calls by itself.
    """
    model = survey.task.model
    goes_on = survey.inspect(analysis, tracker)
    applies = list(survey.applies)
    if survey.faults and is_cut:
        raise survey.faults[0]
    optimizers = list({id(apply.optimizer): apply.optimizer for apply in applies}.values())
    names = {id(optimizer): name_of(optimizer, model, n) for n, optimizer in enumerate(optimizers)}
    is_simple = len(applies) == 1 and not goes_on
    if is_sharded and not is_simple:
        raise UsageError(
            "shard_optimizer needs a train_step that ends with its one update. Unset it."
        )

    if not is_cut and (
        survey.faults or not is_simple or survey.logs.from_metrics(analysis, tracker)
    ):
        applied: list[BoundObjective] = []
        for optimizer in optimizers:
            first = next(apply for apply in applies if apply.optimizer is optimizer)
            with tracker.open():
                keras_training.build_optimizer(optimizer, first.variables)
            applied.append(Stage(survey, names[id(optimizer)], (), first, True, tracker))
        return [AsWritten(survey, optimizers, tracker)], applied
    stages: list[Stage] = []
    calls: list[Apply | None] = [*applies, *([None] if goes_on or not applies else [])]
    for position, apply in enumerate(calls):
        name = names[id(apply.optimizer)] if apply else "train_step"
        name += f".{position}" if any(stage.name == name for stage in stages) else ""
        stages.append(Stage(survey, name, stages, apply, position == len(calls) - 1, tracker))
    return list(stages), []
