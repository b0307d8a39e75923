"""Chooses the objectives of a compiled model, by which of its steps it has replaced."""

from dist_train.compat import keras_passes
from dist_train.model.compiled.logs import Logs
from dist_train.model.compiled.loss import CompiledObjective
from dist_train.model.compiled.step import Step
from dist_train.model.compiled.survey import Survey
from dist_train.model.objective import BoundObjective
from dist_train.model.variable_tracker import VariableTracker
from dist_train.task import Task


def bind(task: Task, tracker: VariableTracker) -> tuple[list[BoundObjective], list[BoundObjective]]:
    """Those for training and for evaluation. A `Survey` has yet to become what trains."""
    model = task.model
    own = keras_passes.overrides(model, "train_step", "test_step", "compute_metrics")
    training: list[BoundObjective] = [
        Survey(task, "train_step", Logs(model), tracker)
        if "train_step" in own
        else CompiledObjective(task, "optimizer", tracker.seed_generator)
    ]
    if "test_step" in own:
        return training, [Step(task, "test_step", Logs(model), tracker)]
    if own:  # Its logs in evaluation have to be found by a call of their own.
        return training, [CompiledObjective(task, "test_step", tracker.seed_generator)]
    return training, training
