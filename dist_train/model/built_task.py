"""One call of a task function, built and ready to be compiled."""

import contextlib
import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from dist_train.compat import draws, internals
from dist_train.config import Config
from dist_train.data.pipeline import BATCHED_ALREADY, NOT_BATCHED, InputPipeline
from dist_train.distribute.local_context import LocalReplicaContext
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError
from dist_train.model import layers, paths, planning, terms, third_member, tpu_limits
from dist_train.model.analysis import GraphAnalysis, analyse
from dist_train.model.objective import BoundObjective, bind_objectives
from dist_train.model.planning import Plan
from dist_train.model.supervised import Supervised
from dist_train.model.variable_tracker import VariableTracker, claim
from dist_train.task import Task

_WRONG_RANK = re.compile(
    r"expected (min_|max_)?ndim|is not a matrix|Shape must be (at least )?rank"
)
_RESERVED = ("step", "split", "epoch", "loss", "time", "examples_per_second", "learning_rate")


class BuiltTask:
    """Calls the task function, opens its data, and creates every variable of its model.

    Attributes:
        weights: The model's variables by path, in the model's order.
        metrics: The metrics to report, by name.
        analyses: What each objective does in training.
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
        if (policy := keras.config.dtype_policy().name) not in ("float32", config.precision):
            self.warn(
                f"Keras's global policy is {policy}, but the task is built in {config.precision}. "
                "Set precision in the config, or set the policy inside the task function"
            )
        self.tracker = VariableTracker(config, group)
        with self.tracker.open():
            self.task: Task = function(**params)
        if not isinstance(self.task, Task):
            raise UsageError(
                f"The task function returned a {type(self.task).__name__}, not a dist_train.Task."
            )
        self.objectives = bind_objectives(self.task, self.tracker.seed_generator)
        for objective in self.objectives:
            if not isinstance(objective.definition.optimizer, keras.optimizers.Optimizer):
                raise UsageError(
                    f"The optimizer must be a Keras 3 optimizer such as keras.optimizers.Adam(), "
                    f"not {objective.definition.optimizer!r}."
                )
        claim(self._parts())
        self.tracker.adopt(v for _, part in self._parts() for v in _variables_of(part))

        self.train_pipeline = self.arrange(self.open(self.task.train_data, "train_data", True))
        self.eval_pipeline: InputPipeline | None = None
        if self.task.eval_data is not None:
            self.eval_pipeline = self.open(self.task.eval_data, "eval_data", False)
        with self.tracing():
            self._build()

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
            data,
            self.config,
            self.group,
            name=name,
            training=training,
            input_rank=_input_rank(self.task),
            keep_float64=wide,
            skips_passes=self.plan.skips_passes,
        )
        if self.group.policy.static_shapes:
            tpu_limits.check_data(pipeline, on_pod=len(self.group.hosts) > 1)
        return pipeline

    def arrange(self, pipeline: InputPipeline) -> InputPipeline:
        """Cuts training updates as the config asks. `auto` starts from one micro-batch."""
        config = self.config
        if config.micro_batch_size and config.batch_size:
            at_once = config.micro_batch_size * self.group.replicas
            # Batch norm then meets the same examples on any number of replicas.
            alone = any(
                not each.synchronized for each in layers.batch_norms(self.task.model).values()
            )
            piece = config.micro_batch_size if alone else None
            return pipeline.arranged(-(-config.batch_size // at_once), piece=piece)
        steps = config.accumulation_steps
        return pipeline.arranged(steps if isinstance(steps, int) else 1)

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """Every trace goes in here, so that the graphs die with the built task."""
        return internals.recording_custom_gradients(self._gradient_names)

    def analyse(self, pipeline: InputPipeline, training: bool) -> list[GraphAnalysis]:
        return [analyse(each, pipeline, training, self.tracker) for each in self.objectives]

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
        pipeline, tracker = self.train_pipeline, self.tracker
        is_cut = self.group.replicas > 1 or pipeline.layout.micro_batches > 1
        if is_cut := is_cut or self.config.accumulation_steps == "auto":
            layers.refuse_state_per_row(self.task.model)
        tracker.remember_values()
        existing = len(tracker.made)
        try:
            self._call_once()
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            if pipeline.batching_is_assumed and _WRONG_RANK.search(str(error)):
                guess = NOT_BATCHED if pipeline.format.batched else BATCHED_ALREADY
                raise UsageError(
                    f"The model rejects the number of axes in its input: {error}\n"
                    f"Most likely {guess.format(name=pipeline.name)}"
                ) from error
            raise
        self._copy_to_all(tracker.made[existing:])  # `build` may have assigned to one copy only.
        agreed = self.group.gather([each.weighs for each in self.objectives]).min(0)
        for objective, weighs in zip(self.objectives, agreed, strict=True):
            objective.weighs = bool(weighs)
        self.weights = paths.weights(self.task.model)
        candidates = self._metrics_in_reach()
        self.analyses = self.analyse(pipeline, training=True)
        tracker.restore(v for analysis in self.analyses for v in analysis.written)
        self.metrics = self._find_metrics(candidates)
        self._reset_metrics()
        for objective in self.objectives:
            for text in objective.loss.warnings if isinstance(objective.loss, Supervised) else ():
                self.warn(text)
        if is_cut:
            with draws.GlobalGenerators().in_use():
                self.analyses = [planning.settle(self, analysis) for analysis in self.analyses]
        for analysis in self.analyses:
            if self.group.policy.static_shapes:
                tpu_limits.check_epoch(analysis, pipeline)
            if not analysis.terms:
                raise UsageError("The task has no loss, and the model adds none with add_loss.")
            if not analysis.dense and not analysis.sparse:
                which = f" of {analysis.objective.name!r}" if len(self.objectives) > 1 else ""
                raise UsageError(
                    f"The loss{which} reaches none of the {len(analysis.variables)} trainable "
                    "variables. Check that the model is not frozen, and that the loss uses its "
                    "output through differentiable ops (argmax, round, integer casts and NumPy "
                    "are not)."
                )

    def _call_once(self) -> None:
        """Two examples on the host cost least. Some models need a whole micro-batch, or a GPU."""
        pipeline, group = self.train_pipeline, self.group
        devices = [group.host, *group.devices[: group.policy.runs_ahead]]
        attempts = list(itertools.product(devices, sorted({min(pipeline.rows, 2), pipeline.rows})))
        for self.device, rows in attempts:
            try:
                with self.eagerly():
                    for objective in self.objectives:
                        self._call(objective, rows)
                return
            except (ValueError, tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as e:
                if (self.device, rows) == attempts[-1] or isinstance(e, UsageError):
                    raise

    def _call(self, objective: BoundObjective, rows: int) -> None:
        pipeline = self.train_pipeline
        batch = pipeline.format.assemble(pipeline.sample(rows))
        objective.weighs = terms.example_weights(batch) is None
        objective.run(batch, True)
        if not isinstance(objective.loss, Supervised) and third_member.has_one(batch):
            few = pipeline.format.assemble(pipeline.examples()) if rows <= 2 else batch
            if doubt := third_member.settle(objective, few):
                self.warn(doubt)

    def _metrics_in_reach(self) -> list[keras.Metric]:
        """The metrics that the model holds. They and the losses' own are made known as such."""
        held = [m for layer in paths.layers(self.task.model).values() for m in layer.metrics]
        given = [m for objective in self.objectives for m in objective.loss.metrics.values()]
        for metric in held + given:
            variables = paths.metric_variables(metric)
            if any(not variable.shape.is_fully_defined() for variable in variables) or (
                not variables and any(metric is each for each in given)
            ):
                raise UsageError(
                    f"The metric {metric.name!r} keeps its state in Python, or in a variable that "
                    "changes shape, which a compiled loop cannot. Keep it in variables of a fixed "
                    "shape, such as a histogram."
                )
            self.tracker.note_metric(variables)
        return held

    def _reset_metrics(self) -> None:
        """Keras calls a metric's own `reset_state` before the first update too."""
        for metric in filter(paths.resets_itself, self.metrics.values()):
            with self.eagerly():
                metric.reset_state()
            self._copy_to_all(paths.metric_variables(metric))

    def _copy_to_all(self, variables: list[tf.Variable]) -> None:
        """Gives every replica the first one's values."""
        for first, *others in map(self.group.parts, variables):
            for other in others:
                other.assign(first)

    def _find_metrics(self, held: list[keras.Metric]) -> dict[str, keras.Metric]:
        written = {
            id(variable) for analysis in self.analyses for variable in analysis.metric_variables
        }
        metrics = {
            metric.name: metric
            for metric in held
            if any(id(variable) in written for variable in paths.metric_variables(metric))
        }
        for objective in self.objectives:
            for name, metric in objective.loss.metrics.items():
                if metrics.setdefault(name, metric) is not metric:
                    raise UsageError(f"Two metrics are named {name!r}. Rename one.")
        for name in metrics.keys() & set(_RESERVED):
            raise UsageError(f"Reports use the name {name!r} themselves. Rename that metric.")
        return metrics


def _variables_of(part: Any) -> list[Any]:
    if isinstance(part, keras.Layer | keras.Metric | keras.optimizers.Optimizer):
        return list(part.variables)
    return list(paths.weights(part).values())


def _input_rank(task: Task) -> int | None:
    inputs = None if task.objectives else getattr(task.model, "inputs", None)
    return len(inputs[0].shape) if isinstance(inputs, list) and len(inputs) == 1 else None
