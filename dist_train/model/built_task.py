"""One call of a task function, built and ready to be compiled."""

import contextlib
import gc
import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from dist_train.compat import draws, internals, keras_training
from dist_train.config import Config
from dist_train.data import samples
from dist_train.data.pipeline import BATCHED_ALREADY, NOT_BATCHED, InputPipeline
from dist_train.data.sources import as_source
from dist_train.distribute.local_context import LocalReplicaContext
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError
from dist_train.model import (
    layers,
    metrics,
    paths,
    planning,
    preprocessing,
    terms,
    third_member,
    tpu_limits,
)
from dist_train.model.analysis import GraphAnalysis, analyse
from dist_train.model.compiled import binding, replay
from dist_train.model.compiled.survey import Survey
from dist_train.model.objective import BoundObjective, bind_objectives
from dist_train.model.planning import Plan
from dist_train.model.supervised import Supervised
from dist_train.model.variable_tracker import VariableTracker, claim
from dist_train.task import FitCall, Task, makes_a_fit_call, planned

_WRONG_RANK = re.compile(
    r"expected (min_|max_)?ndim|is not a matrix|Shape must be (at least )?rank"
)


class BuiltTask:
    """Calls the task function, opens its data, and creates every variable of its model.

    Attributes:
        weights: The model's variables by path, in the model's order.
        metrics: The metrics to report, by name.
        objectives: What an update does, in order.
        evaluated: What an evaluation does. Only a compiled model's can be other objectives.
        applied: The objectives whose optimizers a `train_step` calls itself.
        analyses: What each objective does in training.
        is_cut: Whether a replica may see only a part of a batch at once.
        eval_pipelines: The evaluation data by name. `eval_data`'s name is empty.
        length: What `total_steps` answers.
        plan: The choices that a resumed run keeps.
        warnings: What will differ from the user's intent, or with the devices.
        notes: What has been done to prevent that, where it has a cost.
        device: Where the task runs eagerly.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        params: Mapping[str, Any],
        config: Config,
        group: WorkerGroup,
        plan: Plan | None = None,
    ) -> None:
        self.plan, self.device = plan or Plan(), group.host
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self.config = config
        self.group = group
        self._gradient_names: list[str] = []
        weakref.finalize(self, internals.forget_custom_gradients, self._gradient_names)
        is_own = not makes_a_fit_call(function)
        policy = keras.config.dtype_policy().name
        if is_own and policy not in ("float32", config.precision):
            self.warn(
                f"Keras's global policy is {policy}, but the task is built in {config.precision}. "
                "Set precision in the config, or set the policy inside the task function"
            )
        # The data's size is known only once the task has returned it, so it is called with a guess.
        self.length = planned.length(config, self.plan.updates_per_pass or 1000, False)
        self._call_task(function, params, is_own)
        pipeline, guess = self.train_pipeline, self.length
        self.plan.updates_per_pass = pipeline.updates_per_epoch
        self.length = planned.length(config, pipeline.updates_per_epoch, pipeline.source.infinite)
        if guess.was_asked and guess.steps != self.length.steps:
            del pipeline, self.task, self.tracker, self.train_pipeline
            gc.collect()
            self._call_task(function, params, is_own)
        if isinstance(self.task, FitCall):
            self.tracker.share(self.task.scope)
            self.plan.seeds = self.tracker.keep_seeds(self.task.model, self.plan.seeds)
        if self.task.is_compiled:
            self.objectives, self.evaluated = binding.bind(self.task, self.tracker)
        else:
            self.objectives = bind_objectives(self.task, self.tracker.seed_generator)
            self.evaluated = self.objectives
        self.applied: list[BoundObjective] = []
        self.metrics: dict[str, keras.Metric] = {}
        for objective in self.objectives:
            if not isinstance(objective.definition.optimizer, keras.optimizers.Optimizer):
                raise UsageError(
                    f"The optimizer must be a Keras 3 optimizer such as keras.optimizers.Adam(), "
                    f"not {objective.definition.optimizer!r}."
                )
        if is_own:
            claim(self._parts())
        self.tracker.adopt(v for _, part in self._parts() for v in _variables_of(part))

        self.eval_pipelines = {
            name: self.open(data, f"eval_sets[{name!r}]" if name else "eval_data", False)
            for name, data in {"": self.task.eval_data, **self.task.eval_sets}.items()
            if data is not None
        }
        self.is_cut = group.replicas > 1 or self.train_pipeline.layout.micro_batches > 1
        self.is_cut |= config.accumulation_steps == "auto"
        self._can_evaluate = self.evaluated is self.objectives
        with self.tracing():
            self._build()
        for pipeline in self.eval_pipelines.values():
            self.prepare_evaluation(pipeline)

    def warn(self, text: str) -> None:
        self.warnings += [text] * (text not in self.warnings)

    @contextlib.contextmanager
    def eagerly(self) -> Iterator[LocalReplicaContext]:
        """Runs code on the first replica's variables."""
        local = LocalReplicaContext(self.group.strategy, self.group.first_replica)
        with self.tracker.open(), local, tf.device(self.device):
            yield local

    def open(self, data: Any, name: str, training: bool) -> InputPipeline:
        wide = any(
            paths.backing(v).dtype == tf.float64 for v in paths.weights(self.task.model).values()
        )
        pipeline = InputPipeline(
            preprocessing.applied(self.task, as_source(data), name, self.warn),
            self.config,
            self.group,
            name=name,
            training=training,
            input_rank=_input_rank(self.task),
            keep_float64=wide,
            skips_passes=self.plan.skips_passes,
            has_lanes=self.plan.has_lanes,
        )
        if self.group.policy.static_shapes:
            tpu_limits.check_data(pipeline, on_pod=len(self.group.hosts) > 1)
        return pipeline

    def arrange(self, pipeline: InputPipeline) -> InputPipeline:
        """Cuts training updates as the config asks. `auto` starts from one micro-batch."""
        config = self.config
        if config.micro_batch_size:
            at_once = config.micro_batch_size * self.group.replicas
            # Batch norm then meets the same examples on any number of replicas.
            alone = any(
                not each.synchronized for each in layers.batch_norms(self.task.model).values()
            )
            piece = config.micro_batch_size if alone else None
            return pipeline.arranged(-(-pipeline.examples_per_update // at_once), piece=piece)
        steps = config.accumulation_steps
        joins = self.task.joins if isinstance(self.task, FitCall) else 1
        return pipeline.arranged(joins * (steps if isinstance(steps, int) else 1))

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Every trace goes in here, so that the graphs die with the built task."""
        with internals.recording_custom_gradients(self._gradient_names), self.length.known():
            yield

    def analyse(self, pipeline: InputPipeline, training: bool) -> list[GraphAnalysis]:
        objectives = self.objectives if training else self.evaluated
        return [analyse(each, pipeline, training, self.tracker) for each in objectives]

    def prepare_evaluation(self, pipeline: InputPipeline) -> bool:
        """Builds a step that only evaluation uses. Returns whether there was one to build."""
        is_needed, self._can_evaluate = not self._can_evaluate, True
        if is_needed:
            with self.tracing():
                self._first_pass(pipeline, training=False)
        return is_needed

    def joins(self, objective: BoundObjective) -> int:
        """The `gradient_accumulation_steps` that an objective's optimizer may have."""
        if objective in self.applied:
            inner = keras_training.inner(objective.definition.optimizer)
            return int(inner.gradient_accumulation_steps or 1)
        return self.task.joins if isinstance(self.task, FitCall) and objective.trains else 1

    def _call_task(self, function: Any, params: Mapping[str, Any], is_own: bool) -> None:
        self.tracker = VariableTracker(self.config, self.group, seeds_globals=is_own)
        with self.tracker.open(), self.length.known():
            self.task: Task = function(**params)
        if not isinstance(self.task, Task):
            raise UsageError(
                f"The task function returned a {type(self.task).__name__}, not a dist_train.Task."
            )
        self.train_pipeline = self.arrange(self.open(self.task.train_data, "train_data", True))

    def _parts(self) -> Iterator[tuple[str, Any]]:
        for path, part in paths.walk(self.task.model):
            if not paths.is_variable(part) and not _variables_of(part) and path:
                continue  # Layers with no state, such as activations, can be shared freely.
            yield "model", part
        for objective in self.objectives:
            yield "optimizer", objective.definition.optimizer
            for metric in tf.nest.flatten([self.task.metrics, list(objective.definition.metrics)]):
                if isinstance(metric, keras.Metric):
                    yield "metric", metric

    def _build(self) -> None:
        """Runs every objective once, eagerly, so that all variables exist before any trace."""
        pipeline = self.train_pipeline
        if self.is_cut:
            layers.refuse_state_per_row(self.task.model)
        self.analyses = self._first_pass(pipeline, training=True)
        for analysis in self.analyses:
            if self.group.policy.static_shapes:
                tpu_limits.check_epoch(analysis, pipeline)
            if not analysis.terms:
                raise UsageError("The task has no loss, and the model adds none with add_loss.")
            if analysis.objective.trains and not analysis.reached:
                which = f" of {analysis.objective.name!r}" if len(self.objectives) > 1 else ""
                raise UsageError(
                    f"The loss{which} reaches none of the {len(analysis.variables)} trainable "
                    "variables. Check that the model is not frozen, and that the loss uses its "
                    "output through differentiable ops (argmax, round, integer casts and NumPy "
                    "are not)."
                )

    def _first_pass(self, pipeline: InputPipeline, training: bool) -> list[GraphAnalysis]:
        """Calls, traces and checks the objectives, and leaves every variable as it was."""
        tracker, objectives = self.tracker, self.objectives if training else self.evaluated
        tracker.remember_values()
        existing = len(tracker.made)
        self._call_once(objectives, pipeline, training)
        self._copy_to_all(tracker.made[existing:])  # `build` may have assigned to one copy only.
        agreed = self.group.gather([each.weighs for each in objectives]).min(0)
        for objective, weighs in zip(objectives, agreed, strict=True):
            objective.weighs = bool(weighs)
        self.weights = paths.weights(self.task.model)
        held = metrics.in_reach(self)
        written = []
        if isinstance(survey := objectives[0], Survey):
            self.objectives, self.applied = replay.objectives(self, survey)
            written = survey.written
        analyses = self.analyse(pipeline, training)
        tracker.restore(written + [v for analysis in analyses for v in analysis.written])
        known = {id(metric) for metric in self.metrics.values()}
        self.metrics = metrics.to_report(self, held, analyses)
        for metric in self.metrics.values():
            # Keras resets a metric before the first update too.
            if id(metric) not in known and (self.task.is_compiled or paths.resets_itself(metric)):
                with self.eagerly():
                    metric.reset_state()
                self._copy_to_all(paths.metric_variables(metric))
        for objective in objectives:
            owner = objective.loss if isinstance(objective.loss, Supervised) else objective.logs
            for text in owner.warnings if owner else ():
                self.warn(text)
        if not self.is_cut:
            return analyses
        with draws.GlobalGenerators().in_use():
            return [planning.settle(self, analysis) for analysis in analyses]

    def _call_once(
        self, objectives: list[BoundObjective], pipeline: InputPipeline, training: bool
    ) -> None:
        """Two examples on the host cost least. Some models need a whole micro-batch, or a GPU."""
        group = self.group
        devices = [group.host, *group.devices[: group.policy.runs_ahead]]
        attempts = list(itertools.product(devices, sorted({min(pipeline.rows, 2), pipeline.rows})))
        for self.device, rows in attempts:
            try:
                with self.eagerly():
                    for objective in objectives:
                        self._call(objective, pipeline, rows, training)
                return
            except (ValueError, tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as e:
                if isinstance(e, UsageError):
                    raise
                if (self.device, rows) != attempts[-1]:
                    continue
                if not (pipeline.batching_is_assumed and _WRONG_RANK.search(str(e))):
                    raise
                guess = NOT_BATCHED if pipeline.format.batched else BATCHED_ALREADY
                raise UsageError(
                    f"The model rejects the number of axes in its input: {e}\n"
                    f"Most likely {guess.format(name=pipeline.name)}"
                ) from e

    def _call(
        self, objective: BoundObjective, pipeline: InputPipeline, rows: int, training: bool
    ) -> None:
        batch = pipeline.format.assemble(samples.micro_batch(pipeline, rows))
        objective.weighs = terms.example_weights(batch) is None
        objective.run(batch, training)
        if self.task.objectives and third_member.has_one(batch):
            few = pipeline.format.assemble(samples.examples(pipeline)) if rows <= 2 else batch
            if doubt := third_member.settle(objective, few):
                self.warn(doubt)

    def _copy_to_all(self, variables: list[tf.Variable]) -> None:
        """Gives every replica the first one's values."""
        for first, *others in map(self.group.parts, variables):
            for other in others:
                other.assign(first)


def _variables_of(part: Any) -> list[Any]:
    if isinstance(part, keras.Layer | keras.Metric | keras.optimizers.Optimizer):
        return list(part.variables)
    return list(paths.weights(part).values())


def _input_rank(task: Task) -> int | None:
    inputs = None if task.objectives else getattr(task.model, "inputs", None)
    return len(inputs[0].shape) if isinstance(inputs, list) and len(inputs) == 1 else None
