"""Chooses the objectives of a task, in each of the forms that it can be described in."""

from dist_train.compat import keras_passes
from dist_train.errors import UsageError
from dist_train.frontend.compiled.logs import Logs
from dist_train.frontend.compiled.loss import CompiledObjective
from dist_train.frontend.compiled.step import Step
from dist_train.frontend.compiled.survey import Survey
from dist_train.frontend.supervised import Supervised
from dist_train.model.variable_tracker import VariableTracker
from dist_train.step.objective import BoundObjective
from dist_train.task import Objective, Task


def bind(task: Task, tracker: VariableTracker) -> tuple[list[BoundObjective], list[BoundObjective]]:
    """Returns those for training and for evaluation. A `Survey` has yet to become what trains."""
    if task.is_compiled:
        return _of_compiled_model(task, tracker)
    if task.objectives:
        objectives = _of_objectives(task, tracker)
    else:
        loss = Supervised(task)
        definition = Objective(task.model, task.optimizer, loss)
        seeds = tracker.seed_generator
        objectives = [BoundObjective(definition, "objective_0", task.model, seeds, loss)]
    return objectives, objectives


def _of_objectives(task: Task, tracker: VariableTracker) -> list[BoundObjective]:
    if task.metrics:
        raise UsageError("With objectives, give each Objective the metrics that its loss updates.")
    names = [objective.name or f"objective_{n}" for n, objective in enumerate(task.objectives)]
    if len(set(names)) < len(names):
        raise UsageError(f"Objectives need different names, not {names}.")
    if len({id(objective.optimizer) for objective in task.objectives}) < len(names):
        raise UsageError("Two objectives share an optimizer. Give each its own.")
    return [
        BoundObjective(objective, name, task.model, tracker.seed_generator)
        for objective, name in zip(task.objectives, names, strict=True)
    ]


def bind_steps(
    task: Task, tracker: VariableTracker
) -> tuple[list[BoundObjective], list[BoundObjective]]:
    """Works as `bind`, but takes Keras's own steps as if the user had written them."""
    training = Survey(task, "train_step", Logs(task.model), tracker)
    return [training], [Step(task, "test_step", Logs(task.model), tracker)]


def _of_compiled_model(
    task: Task, tracker: VariableTracker
) -> tuple[list[BoundObjective], list[BoundObjective]]:
    model = task.model
    overridden = keras_passes.overrides(model, "train_step", "test_step", "compute_metrics")
    training: list[BoundObjective] = [
        Survey(task, "train_step", Logs(model), tracker)
        if "train_step" in overridden
        else CompiledObjective(task, "optimizer", tracker.seed_generator)
    ]
    if "test_step" in overridden:
        return training, [Step(task, "test_step", Logs(model), tracker)]
    if overridden:  # Its logs in evaluation have to be found by a call of their own.
        return training, [CompiledObjective(task, "test_step", tracker.seed_generator)]
    return training, training
