"""The frontend of a task function."""

import dataclasses
import gc
from collections.abc import Mapping, Sequence

import keras

from dist_train.backends import group_of
from dist_train.compat import draws, keras_passes, keras_structure, keras_training
from dist_train.config import Config
from dist_train.data.taken import Taken
from dist_train.distribute import strategy as strategies
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.engine import own_padding
from dist_train.engine.engine import Engine
from dist_train.engine.program import Plan, Program
from dist_train.errors import UsageError
from dist_train.frontend import fallback, preprocessing
from dist_train.frontend.builder import Builder
from dist_train.frontend.callback_group import CallbackGroup
from dist_train.frontend.callbacks import KerasCallbacks
from dist_train.frontend.identity import runs
from dist_train.hooks import Hook
from dist_train.host import python_draws
from dist_train.model import variable_tracker
from dist_train.model.variable_tracker import VariableTracker
from dist_train.storage.identity import RunIdentity
from dist_train.task import Task, loading, planned
from dist_train.training.frontend import Frontend, ResumePoint
from dist_train.training.listener import Listener


class TaskFrontend(Frontend):
    """Calls the function anew for each program, with its variables made on the replicas."""

    def __init__(self, task: str | loading.TaskFunction, scores_decide: bool = False) -> None:
        self.scores_decide, self.taken = scores_decide, {}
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
        if config.run_eagerly:
            return self._attempt(params, *_for_debugging(config, group), plan)
        return fallback.build_with_fallback(
            lambda config, group: self._attempt(params, config, group, plan),
            config,
            group,
            joins_batches=config.batch_size is None,
        )

    def identity(
        self, program: Program, config: Config, hooks: Sequence[Hook]
    ) -> RunIdentity | None:
        identity = runs.of_task(preprocessing.as_given(program), config, hooks)
        pipelines = (program.train_pipeline, *program.eval_pipelines.values())
        self.taken = {}
        for pipeline in (each for each in pipelines if each.name in identity.by_batches):
            if pipeline.can_note_elements:
                pipeline.source.taken = self.taken[pipeline.name] = Taken()
        return identity

    def listener(self, engine: Engine, config: Config, resume_point: ResumePoint) -> Listener:
        task = engine.program.task
        if not task.is_compiled:
            return Listener()
        steps = config.steps_per_epoch or engine.pipeline.updates_per_epoch
        params = {"verbose": 0, "epochs": config.epochs or 1, "steps": steps}
        saved = list(engine.state.variables.values())
        group = CallbackGroup(
            task.model, task.callbacks, params, engine.group, resume_point, config, True, saved
        )
        return KerasCallbacks(group, resume_point).attached(engine)

    def _attempt(
        self, params: Mapping[str, object], config: Config, group: WorkerGroup, plan: Plan
    ) -> Program:
        def call(length: planned.Length) -> tuple[Task, Builder]:
            tracker = VariableTracker(group, config.seed, config.precision, config.shard_weights)
            tracker.runs_eagerly = config.run_eagerly
            python_draws.supply_seeds(config.seed)
            draws.seed_unseeded_generators()
            keras_structure.number_metrics_afresh()
            with tracker.open(), length.known(), keras_training.noting_compiles():
                task = self.function(**params)
            if not isinstance(task, Task):
                raise UsageError(
                    f"The task function returned a {type(task).__name__}, not a dist_train.Task."
                )
            if config.run_eagerly and keras_passes.overrides(task.model, "train_step"):
                raise UsageError(
                    "run_eagerly cannot run a model's own train_step. To debug that, compile the "
                    "model with run_eagerly=True and call its fit."
                )
            return task, Builder(task, tracker, config, plan)

        if plan.runs_unpadded:  # Trimming would put examples together again.
            config = dataclasses.replace(config, trim_padding=False)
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
        length.was_asked |= guess.was_asked
        builder.build(length)
        for name, data in {"": task.eval_data, **task.eval_sets}.items():
            if data is not None:
                builder.add_evaluation(name, data)
        program = builder.program()
        if own_padding.counts(program, program.train_pipeline, program.analyses):
            plan.runs_unpadded = True
            del task, builder, parts, program
            gc.collect()
            return self._attempt(params, config, group, plan)
        variable_tracker.claim(parts)
        if program.train_pipeline.format.is_unpadded:
            program.notes.append(own_padding.NOTE)
        program.notes.extend(_adapter_notes(task))
        return program


def _for_debugging(config: Config, group: WorkerGroup) -> tuple[Config, WorkerGroup]:
    """Returns a config and a device on which each batch runs whole, as it was written."""
    if group.why_indivisible:
        raise UsageError("run_eagerly needs one process on a CPU or a GPU. Set cpu_devices=1.")
    steps = 1 if config.batch_size else config.accumulation_steps  # Or it sets the batch's size.
    whole = dataclasses.replace(config, accumulation_steps=steps, micro_batch_size=None)
    whole = dataclasses.replace(whole, jit_compile=False, self_check=False, recompute=False)
    return whole, group_of(strategies.one_device(group.devices[0]))


def _adapter_notes(task: Task) -> list[str]:
    """Warns before training if a KerasHub model trains more than its LoRA adapter can hold."""
    trained = task.keras_model.trainable_weights if hasattr(task.model, "backbone") else []
    others = [weight.path for weight in trained if "lora_kernel" not in weight.name]
    if len(others) in (0, len(trained)):
        return []
    return [
        f"{len(others)} weights train besides the LoRA adapter, such as {others[0]}. So this run "
        "can be exported as .weights.h5, and not as .lora.h5. For an adapter alone, set "
        'weight.trainable = "lora_kernel" in weight.name for each trainable weight.'
    ]
