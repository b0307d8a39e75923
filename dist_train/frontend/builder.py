"""Builds a `Program` from a task: opens its data, creates its variables, and inspects its steps."""

import contextlib
import weakref
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from dist_train import runtime
from dist_train.compat import draws, internals, keras_training, variables
from dist_train.config import Config
from dist_train.data.pipeline import InputPipeline
from dist_train.engine import bucketing, trimming
from dist_train.engine.program import EngineOptions, Plan, Program
from dist_train.engine.reporter import Reporter
from dist_train.errors import UsageError
from dist_train.frontend import binding, metrics, preprocessing, trial
from dist_train.frontend.compiled import replay
from dist_train.frontend.compiled.logs import logs_of
from dist_train.frontend.compiled.loss import CompiledObjective, NeedsKerasStep
from dist_train.frontend.compiled.reporter import KerasReporter
from dist_train.frontend.compiled.step import Step
from dist_train.frontend.compiled.survey import Survey
from dist_train.frontend.data_loader import DataLoader
from dist_train.frontend.python_counters import PythonCounters
from dist_train.inspection import decision
from dist_train.inspection.analysis import GraphAnalysis, analyse
from dist_train.inspection.levels import Level, Uncuttable
from dist_train.model import layers, paths
from dist_train.model.variable_tracker import VariableTracker
from dist_train.step.objective import BoundObjective
from dist_train.task import Task
from dist_train.task.planned import Length


class Builder:
    """One attempt to build a task on one group of devices.

    Call `build`, then `add_evaluation` for each set of data, and then take the `program`.

    Args:
        is_prepared: Whether the data is to reach the model exactly as it is, as in `fit`.
        batches_per_update: The optimizer's `gradient_accumulation_steps`.
    """

    def __init__(
        self,
        task: Task,
        tracker: VariableTracker,
        config: Config,
        plan: Plan,
        is_prepared: bool = False,
        batches_per_update: int = 1,
    ) -> None:
        self._task, self._tracker, self._group = task, tracker, tracker.group
        self._config, self._plan = config, plan
        self._batches_per_update = batches_per_update
        self._data = DataLoader(task, config, self._group, plan, is_prepared)
        self._group.check_reduce_dtype(config.reduce_dtype)
        self._shards_optimizer = config.shard_optimizer or tracker.shards_weights
        self._metrics: dict[str, keras.Metric] = {}
        self._applied: list[BoundObjective] = []
        self._eval_pipelines: dict[str, InputPipeline] = {}
        self._notes: list[str] = []
        self._gradient_names: list[str] = []
        weakref.finalize(self, internals.forget_custom_gradients, self._gradient_names)
        plan.batch_norm = plan.batch_norm or config.batch_norm
        if plan.batch_norm != config.batch_norm and layers.batch_norms(task.model):
            self._keep_batch_norm()
        self.pipeline = self._data.open_training(batches_per_update)
        pools_all = plan.batch_norm == "synchronized"
        # Pieces of a fixed size are the same on any devices, and pooling would undo that.
        if self._group.replicas > 1 and not (pools_all and self.pipeline.layout.piece):
            tracker.pools_statistics = lambda norm: pools_all or norm.synchronized
        self._accumulates = self.pipeline.layout.micro_batches > 1
        self._accumulates |= config.accumulation_steps == "auto"
        self._is_cut = self._accumulates or self._group.replicas > 1
        self._objectives, self._evaluated = binding.bind(task, tracker)
        taking_numbers = preprocessing.taking_numbers(task, self.pipeline)
        for objective in self._objectives + self._evaluated:
            objective.taking_numbers = taking_numbers
        self._has_eval_data = task.eval_data is not None or bool(task.eval_sets)
        is_inspected = self._has_eval_data or not self._is_cut
        self._can_evaluate = self._evaluated is self._objectives and is_inspected
        self._device = self._group.host  # Where the objectives run eagerly.

    def parts(self) -> Iterator[tuple[str, object]]:
        """Yields the task's stateful layers, optimizers and metrics, each with its kind."""
        for path, part in paths.walk(self._task.model):
            if not path or _variables_of(part):
                yield "model", part
        for objective in self._objectives:
            yield "optimizer", objective.definition.optimizer
            for metric in tf.nest.flatten([self._task.metrics, list(objective.definition.metrics)]):
                if isinstance(metric, keras.Metric):
                    yield "metric", metric

    def build(self, length: Length) -> None:
        """Runs every objective once, so that all variables exist before any trace."""
        self._length = length
        for optimizer in (each.definition.optimizer for each in self._objectives):
            if not isinstance(optimizer, keras.optimizers.Optimizer):
                raise UsageError(
                    f"The optimizer must be a Keras 3 optimizer such as keras.optimizers.Adam(), "
                    f"not {optimizer!r}."
                )
        optimizers = [each.definition.optimizer for each in self._objectives]
        slots = keras_training.slots(optimizers) if self._shards_optimizer else set()
        state = (variable for _, part in self.parts() for variable in _variables_of(part))
        self._tracker.adopt(variable for variable in state if id(variable) not in slots)
        if self._tracker.loan:
            self._plan.seeds = self._tracker.keep_seeds(self._task.model, self._plan.seeds)
        if self._is_cut:
            self._check_rows()
        with self._tracing():
            try:
                self._analyses = self._first_pass(self.pipeline, training=True)
            except NeedsKerasStep:
                self._objectives, self._evaluated = binding.bind_steps(self._task, self._tracker)
                self._can_evaluate = False
                self._analyses = self._first_pass(self.pipeline, training=True)
        for analysis in self._analyses:
            self._check_analysis(analysis)

    def add_evaluation(self, name: str, data: object) -> None:
        pipeline = self._data.open(data, f"eval_sets[{name!r}]" if name else "eval_data")
        self._prepare_evaluation(pipeline, lambda: None)
        self._eval_pipelines[name] = pipeline

    def program(self) -> Program:
        task, config, reporter, wish = self._task, self._config, Reporter(), None
        if task.is_compiled:
            logs = logs_of(self._objectives[-1]), logs_of(self._evaluated[-1])
            reporter, wish = KerasReporter(task.model, *logs), keras_training.asked_jit(task.model)
        group, is_off = self._group, wish is False and config.jit_compile == "auto"
        devices = f"{group.replicas} {group.backend.name}"
        options = EngineOptions(
            jit_compile=group.backend.jit_setting(False if is_off else config.jit_compile),
            max_nonfinite=config.max_nonfinite,
            reduce_dtype=config.reduce_dtype,
            pack_bytes=group.pack_bytes(config.pack_megabytes),
            shard_optimizer=self._shards_optimizer,
            recompute=config.recompute,
            scales_loss=config.precision == "mixed_float16",
            finds_micro_batches=config.accumulation_steps == "auto",
            bounds_rows=bool(config.micro_batch_size),
            disable_rewrites=(config.disable_rewrites or "").replace(",", " ").split(),
            trim_padding=config.trim_padding,
            cache_bytes=config.cache_bytes,
            steps_per_loop=config.steps_per_loop,
            layout=f"{devices}, batch {config.batch_size}, {config.precision}",
        )
        gathers = any(analysis.outputs for analysis in self._analyses)
        program = Program(
            task=task,
            options=options,
            tracker=self._tracker,
            plan=self._plan,
            length=self._length,
            level=Level.GATHERED if gathers else Level.CUT if self._is_cut else Level.UNCUT,
            weights=paths.weights(task.model),
            metrics=self._metrics,
            reporter=reporter,
            analyses=self._analyses,
            evaluated=self._evaluated,
            applied=self._applied,
            train_pipeline=self.pipeline,
            eval_pipelines=self._eval_pipelines,
            batches_per_update=self._batches_per_update,
            prefers_xla=bool(wish),
            preprocesses=preprocessing.of(task.model) is not None,
            notes=self._notes,
            open=self._data.open,
            prepare_evaluation=self._prepare_evaluation,
            tracing=self._tracing,
        )
        if bucketing.applies(self.pipeline):
            bucketing.settle(program, self.pipeline, self._analyses)
            self._notes += bucketing.notes(self.pipeline)
        return trimming.for_training(program)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with (
            internals.recording_custom_gradients(self._gradient_names),
            self._length.known(),
            runtime.collecting_rarely(),
            self._group.backend.tracing(),
        ):
            yield

    def _prepare_evaluation(self, pipeline: InputPipeline, before: Callable[[], None]) -> bool:
        if self._can_evaluate:
            return False
        before()
        with self._tracing():
            if self._evaluated is self._objectives:
                with draws.GlobalGenerators().in_use():
                    for objective in self._objectives:
                        request = self._request(objective)
                        decision.check_evaluation(objective, self.pipeline, self._tracker, request)
            else:
                self._first_pass(pipeline, training=False)
        self._can_evaluate = True
        return True

    def _keep_batch_norm(self) -> None:
        """Handles a resumed run that began with another `batch_norm` than the config has."""
        config, stored = self._config, self._plan.batch_norm
        if config.batch_norm != "local":  # The default cannot be told from a choice.
            self._notes.append(f"The run keeps batch_norm={stored}, which it began with.")
        elif config.allow_changes:
            self._plan.batch_norm = config.batch_norm
        else:
            raise UsageError(
                f"The run began with batch_norm={stored}, and batch_norm=local would change what "
                "it learns. Leave it unset, use another workdir, or set allow_changes."
            )

    def _check_rows(self) -> None:
        """Refuses to cut a batch whose rows are known not to be separate examples."""
        for path, layer in paths.layers(self._task.model).items():
            if isinstance(layer, keras.layers.RNN) and layer.stateful:
                raise Uncuttable(
                    f"the layer {path or layer.name} is stateful, and keeps a state for each row",
                    "Put whole sequences in the data, and drop stateful=True",
                )
        if self.pipeline.format.kept_whole and self.pipeline.examples_per_update == 1:
            raise Uncuttable(
                "the members of a batch differ in their number of rows",
                "Give every member a row for each example, with a weight of 0 for any filler",
            )

    def _check_analysis(self, analysis: GraphAnalysis) -> None:
        if analysis.syncs and (analysis.gathers_weights or self._config.recompute):
            raise UsageError(
                "The step talks to the other replicas itself, which it cannot do with "
                "shard_weights or recompute. Unset them."
            )
        if self._batches_per_update > 1:
            self._check_joined(analysis)
        if not analysis.terms:
            raise UsageError("The task has no loss, and the model adds none with add_loss.")
        if analysis.objective.trains and not analysis.reached:
            which = f" of {analysis.objective.name!r}" if len(self._objectives) > 1 else ""
            raise UsageError(
                f"The loss{which} reaches none of the {len(analysis.variables)} trainable "
                "variables. Check that the model is not frozen, and that the loss uses its "
                "output through differentiable ops (argmax, round, integer casts and NumPy "
                "are not)."
            )

    def _check_joined(self, analysis: GraphAnalysis) -> None:
        """Refuses what Keras does for each batch, where an update joins several into one."""
        written = [
            v.name.partition(":")[0]
            for v in analysis.written
            if not self._tracker.is_per_replica(v)
        ]
        causes = [f"changes the variable {name}" for name in written]
        if logs_of(analysis.objective).has_last_values(training=True):
            causes.append("returns a log that is no metric's result")
        for cause in causes:
            raise UsageError(
                f"The step {cause} for each batch, and the optimizer's gradient_accumulation_steps "
                "would join several batches into one. Remove it, multiply the batch size by it, "
                "and set accumulation_steps in the config."
            )

    def _first_pass(self, pipeline: InputPipeline, training: bool) -> list[GraphAnalysis]:
        """Calls, traces and inspects the objectives, and leaves every variable as it was."""
        task, tracker = self._task, self._tracker
        objectives = self._objectives if training else self._evaluated
        for objective in objectives:
            objective.is_sharded = tracker.is_sharded
        counters = PythonCounters(task.model)
        with tracker.trying() as written, contextlib.ExitStack() as after_trial:
            whole_rows = pipeline.examples_per_update if self._is_cut else pipeline.rows
            self._device = trial.call_once(objectives, pipeline, training, tracker, whole_rows)
            if training and isinstance(first := objectives[0], CompiledObjective):
                first.check_order()
            if tracker.loan:  # A script must get the graph that Keras would have traced.
                after_trial.enter_context(counters.refused())
            if training:  # Only the model's own Keras weights can be swapped for gathered ones.
                weights = paths.weights(task.model).values()
                in_model = {id(v.value) for v in weights if isinstance(v, keras.Variable)}
                tracker.replicate(v for v in tracker.made if id(v) not in in_model)
            agreed = self._group.gather([each.weighs for each in objectives]).min(0)
            for objective, weighs in zip(objectives, agreed, strict=True):
                objective.weighs = bool(weighs)
            held = metrics.in_reach(task, self._objectives + self._evaluated, tracker)
            if isinstance(survey := objectives[0], Survey):
                survey.is_scaled_for = self._config.precision == "mixed_float16"
                analysis = self._analyse(survey, pipeline, training)
                objectives, self._applied = replay.objectives(
                    analysis, survey, tracker, self._shards_optimizer, self._is_cut
                )
                self._objectives = objectives
                written += survey.written
            if training and tracker.loan:
                self._borrow_for_updates()
            for objective in (each for each in objectives if each.logs):
                logs_of(objective).check()
            analyses = [self._with_true_logs(each, pipeline, training) for each in objectives]
            written += [variable for analysis in analyses for variable in analysis.written]
        found = metrics.to_report(task, self._objectives, held, analyses)
        if not tracker.loan:  # `fit` has reset those that Keras would, before we built the rest.
            metrics.reset_new(task, found, self._metrics, tracker, self._device)
        self._metrics |= found
        if not self._is_cut:
            return list(map(self._for_whole_batch, analyses))
        with draws.GlobalGenerators().in_use():
            return [self._made_exact(analysis) for analysis in analyses]

    def _with_true_logs(
        self, objective: BoundObjective, pipeline: InputPipeline, training: bool
    ) -> GraphAnalysis:
        """Analyses an objective. One that reads its metrics has to update them itself."""
        analysis = self._analyse(objective, pipeline, training)
        if objective.logs and self._is_cut:
            logs_of(objective).check_cut(analysis, self._tracker)
        elif type(objective) in (Step, CompiledObjective) and logs_of(objective).from_metrics(
            analysis, self._tracker
        ):
            objective.writes_stay, logs_of(objective).diverts = True, False
            return self._analyse(objective, pipeline, training)
        return analysis

    def _borrow_for_updates(self) -> None:
        """Borrows the optimizers' variables, and any that a schedule or a regulariser reads."""
        objectives, tracker = self._objectives + self._applied, self._tracker
        optimizers = [each.definition.optimizer for each in objectives]
        state = [variable for each in optimizers for variable in _variables_of(each)]
        slots = keras_training.slots(optimizers) if self._shards_optimizer else set()
        tracker.adopt(variable for variable in state if id(variable) not in slots)
        with tracker.borrowing_what_is_used(), tracker.eagerly(self._device):
            for objective in objectives:
                objective.penalty(training=True)
                getattr(objective.definition.optimizer, "learning_rate", None)

    def _analyse(
        self, objective: BoundObjective, pipeline: InputPipeline, training: bool
    ) -> GraphAnalysis:
        """Traces an objective, and again if a branch uses variables that were not yet borrowed."""
        analysis = analyse(objective, pipeline, training, self._tracker)
        is_stale = self._tracker.loan and self._tracker.adopt(variables.used_by(analysis.graph))
        if self._tracker.replicate(analysis.written) or is_stale:
            return analyse(objective, pipeline, training, self._tracker)
        return analysis

    def _for_whole_batch(self, analysis: GraphAnalysis) -> GraphAnalysis:
        """Gives any custom gradient of an uncut step the upstream gradient that Keras would."""
        objective = analysis.objective
        if not (analysis.training and analysis.has_custom_gradients and analysis.reached):
            return analysis
        objective.joins_terms = True
        return analyse(objective, analysis.pipeline, analysis.training, self._tracker)

    def _made_exact(self, analysis: GraphAnalysis) -> GraphAnalysis:
        """Applies what the inspection of an objective finds. Returns its analysis as it then is."""
        objective, tracker = analysis.objective, self._tracker
        found = decision.inspect(analysis, tracker, self._request(objective))
        objective.kinds |= found.kinds
        objective.keeps_rows_apart = self._config.self_check
        objective.draws.shared |= found.shared_draws
        objective.joins_terms = found.joins_terms
        tracker.merges |= found.merges
        objective.gathers_outputs = self._plan.whole[objective.name] = found.level is Level.GATHERED
        if found.reason:
            self._notes.append(
                f"{found.reason[0].upper()}{found.reason[1:]} needs the whole batch, so the "
                "outputs are gathered and scored once. With several micro-batches that costs a "
                "second forward pass, about a third more time."
            )
        is_same = not found.kinds and all(map(tracker.writes_stay, analysis.metric_variables))
        if is_same and not (
            objective.gathers_outputs or found.shared_draws or objective.squeezes.axes
        ):
            return analysis
        return analyse(objective, analysis.pipeline, analysis.training, tracker)

    def _request(self, objective: BoundObjective) -> decision.Request:
        task, whole = self._task, None
        if task.whole_batch is True and not any(each.loss.splits for each in self._objectives):
            raise UsageError("whole_batch=True needs an Objective with a forward function.")
        if self._batches_per_update > 1:  # Keras scores each of the joined batches on its own.
            whole = False
        elif task.whole_batch != "auto":
            whole = bool(task.whole_batch)
        elif objective.definition.forward or self._plan.whole.get(objective.name):
            whole = True
        weights = paths.weights(task.model).items()
        subjects = {id(paths.backing(v)): f"the change to the variable {p}" for p, v in weights}
        for name, metric in self._metrics.items():
            subjects |= {id(v): f"the metric {name!r}" for v in paths.metric_variables(metric)}
        return decision.Request(
            whole=whole,
            is_checked=self._config.self_check,
            accumulates=self._accumulates,
            evaluates=self._has_eval_data and self._evaluated is self._objectives,
            subjects=subjects,
            device=self._device,
        )


def _variables_of(part: object) -> list[keras.Variable | tf.Variable]:
    if isinstance(part, keras.Layer):
        held = keras_training.held_metrics(part)
        return [*part.variables, *(v for metric in held for v in paths.metric_variables(metric))]
    if isinstance(part, keras.optimizers.Optimizer):
        return [v for member in keras_training.family(part) for v in member.variables]
    if isinstance(part, keras.Metric):
        return paths.metric_variables(part)
    return list(paths.weights(part).values())
