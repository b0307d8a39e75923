"""The frontend of a task function."""

import dataclasses
import gc
from collections.abc import Mapping

import keras

from dist_train.compat import keras_structure, keras_training
from dist_train.config import Config
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.engine.engine import Engine
from dist_train.engine.program import Plan, Program
from dist_train.errors import UsageError
from dist_train.frontend import fallback, identities
from dist_train.frontend.builder import Builder
from dist_train.frontend.callback_group import CallbackGroup
from dist_train.frontend.callbacks import KerasCallbacks
from dist_train.model import variable_tracker
from dist_train.model.variable_tracker import VariableTracker
from dist_train.task import Task, loading, planned
from dist_train.training.frontend import Frontend, ResumePoint
from dist_train.training.listener import Listener


class TaskFrontend(Frontend):
    """Calls the function anew for each program, with its variables made on the replicas."""

    def __init__(self, task: str | loading.TaskFunction) -> None:
        self.name, self.function = loading.reference(task), loading.load(task)
        self.source_file = loading.source_file(self.function)

    def build(
        self, params: Mapping[str, object], config: Config, group: WorkerGroup, plan: Plan
    ) -> Program:
        policy = keras.config.dtype_policy().name
        if "float32" not in (policy, config.precision) and policy != config.precision:
            raise UsageError(
                f"Keras's global policy is {policy}, but the config has precision="
                f"{config.precision}. Keep one."
            )
        return fallback.at_first_right_level(
            lambda config, group: self._attempt(params, config, group, plan),
            config,
            group,
            joins_batches=config.batch_size is None,
        )

    def listener(self, engine: Engine, config: Config, resume_point: ResumePoint) -> Listener:
        task = engine.program.task
        if not task.is_compiled:
            return Listener()
        steps = config.steps_per_epoch or engine.pipeline.updates_per_epoch
        params = {"verbose": 0, "epochs": config.epochs or 1, "steps": steps}
        group = CallbackGroup(
            task.model, task.callbacks, params, engine.group, resume_point, config, is_rebuilt=True
        )
        return KerasCallbacks(group, resume_point).attached(engine)

    def _attempt(
        self, params: Mapping[str, object], config: Config, group: WorkerGroup, plan: Plan
    ) -> Program:
        def call(length: planned.Length) -> tuple[Task, Builder]:
            tracker = VariableTracker(group, config.seed, config.precision)
            keras_structure.number_metrics_afresh()
            with tracker.open(), length.known(), keras_training.noting_compiles():
                task = self.function(**params)
            if not isinstance(task, Task):
                raise UsageError(
                    f"The task function returned a {type(task).__name__}, not a dist_train.Task."
                )
            return task, Builder(task, tracker, config, plan)

        # The data's size is known only once the task has returned it, so it is called with a guess.
        guess = planned.length(config, plan.updates_per_pass or 1000, False)
        task, builder = call(guess)
        plan.updates_per_pass = builder.pipeline.updates_per_epoch
        length = planned.length(config, plan.updates_per_pass, builder.pipeline.source.infinite)
        if guess.was_asked and guess.steps != length.steps:
            del task, builder
            gc.collect()
            task, builder = call(length)
        parts = list(builder.parts())
        variable_tracker.check_unclaimed(parts)
        identity = identities.of_task(task, builder.pipeline) if config.workdir else None
        length.was_asked |= guess.was_asked
        builder.build(length)
        for name, data in {"": task.eval_data, **task.eval_sets}.items():
            if data is not None:
                builder.add_evaluation(name, data)
        variable_tracker.claim(parts)
        return dataclasses.replace(builder.program(), identity=identity)
