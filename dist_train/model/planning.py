"""Acts on the self-check: fixes how a loss or a metric adds up, or says what will differ."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from dist_train.data import samples
from dist_train.errors import UsageError
from dist_train.model import paths, terms
from dist_train.model.analysis import GraphAnalysis, analyse
from dist_train.model.heads import is_keras
from dist_train.model.objective import BoundObjective
from dist_train.model.self_check import AS_ASSUMED, IN_TURN, NO_RULE, RULES, SelfCheck, Verdict

if TYPE_CHECKING:
    from dist_train.model.built_task import BuiltTask

MOST_GATHERED_BYTES = 2**28
_DIFFERS = "so it will differ with the number of replicas and micro-batches"


@dataclasses.dataclass
class Plan:
    """The choices that a run keeps when it resumes.

    Attributes:
        whole: By objective, whether its loss takes the whole batch, once that has mattered.
        skips_passes: Whether endless data is shuffled pass by pass, so that it can seek.
        has_lanes: Whether streamed files are shuffled in lanes, which hosts can read apart.
        seeds: What told apart the random layers of a model that was made before the run.
        updates_per_pass: Of the training data. It spares `total_steps` a second call of the task.
    """

    whole: dict[str, bool] = dataclasses.field(default_factory=dict)
    skips_passes: bool = True
    has_lanes: bool = True
    seeds: list[int] = dataclasses.field(default_factory=list)
    updates_per_pass: int | None = None


def settle(built: "BuiltTask", analysis: GraphAnalysis) -> GraphAnalysis:
    """Makes an objective exact where a batch is cut. Returns its analysis as it then is."""
    objective, tracker = analysis.objective, built.tracker
    verdict = _agreed(built, analysis) if built.config.self_check else Verdict.blank(analysis)
    kinds = dict(objective.kinds)
    unmet, wanted = _adopt_rules(built, analysis, verdict), _wish(built, objective)

    fix = "Set Task(whole_batch=True) to compute it on the whole batch"
    if wanted is True or (wanted == "auto" and unmet):
        whole = _as_whole(built, analysis, verdict, is_asked=wanted is True)
        if isinstance(whole, GraphAnalysis):
            of_metrics = (f for f in unmet if not isinstance(f, str) and tracker.is_per_replica(f))
            tracker.merges |= dict.fromkeys(map(id, of_metrics), "first")
            built.plan.whole[objective.name] = True
            if wanted == "auto":
                built.notes.append(
                    f"{_sentence(_subject(built, objective, unmet[0]))} needs the whole batch, so "
                    "the outputs are gathered and scored once. With several micro-batches that "
                    "costs a second forward pass, about a third more time. "
                    "Task(whole_batch=False) turns it off."
                )
            return whole
        fix = whole
    if built.config.self_check:
        built.plan.whole[objective.name] = False
    for fault in unmet:
        _complain(built, objective, fault, fix)
    if kinds == objective.kinds and all(map(tracker.writes_stay, analysis.metric_variables)):
        return analysis
    return analyse(objective, analysis.pipeline, analysis.training, tracker)


def _wish(built: "BuiltTask", objective: BoundObjective) -> bool | str:
    """Whether the user, or the run's own past, has asked for the whole batch. Else `auto`."""
    if built.task.whole_batch != "auto":
        return bool(built.task.whole_batch)
    return bool(objective.definition.forward) or built.plan.whole.get(objective.name, "auto")


def _adopt_rules(built: "BuiltTask", analysis: GraphAnalysis, verdict: Verdict) -> list[Any]:
    """Applies each rule that was found, and complains of the model's parts that have none.

    Returns:
        The loss's own terms and variables that have none, which the whole batch would mend.
    """
    objective, written = analysis.objective, analysis.written
    of_loss: list[Any] = []
    of_model: list[Any] = []
    for name, rule in zip(analysis.terms, verdict.terms, strict=True):
        if rule in (terms.MEAN, terms.SUM):
            objective.kinds[name] = rule
        elif rule == NO_RULE or (name in analysis.divide_by_data and built.config.self_check):
            (of_model if name.startswith("(added") else of_loss).append(name)
    rules = _with_siblings(built, written, verdict.variables)
    for variable, rule, by_model in zip(written, rules, verdict.by_model, strict=True):
        if rule == NO_RULE or (rule == IN_TURN and built.group.replicas > 1):
            (of_model if by_model else of_loss).append(variable)
        elif rule not in (AS_ASSUMED, IN_TURN):
            built.tracker.merges[id(variable)] = rule
    if verdict.mixes:
        built.warn(
            "the model's output for an example depends on the other examples in its micro-batch, "
            f"{_DIFFERS}. Compare examples in the loss instead, which can see the whole batch"
        )
    for fault in of_model:
        _complain(built, objective, fault, "Compute it in the loss, from the model's outputs")
    return of_loss


def gathering_obstacle(analysis: GraphAnalysis, pipeline: Any) -> str | None:
    """Why a whole-batch loss's inputs cannot be gathered, or `None`."""
    assert analysis.outputs
    specs, leaves = analysis.outputs.specs, pipeline.specs()
    if any(spec.shape.rank and spec.shape[0] not in (None, pipeline.rows) for spec in specs):
        return "an output does not have a row for each example"
    for spec in [*specs, *(leaves[n] for n in analysis.scored_leaves)]:
        if spec.dtype == tf.string:
            return "the loss reads strings"
        if spec.shape.rank != 0 and not spec.shape[1:].is_fully_defined():
            return "the outputs or the labels vary in length"
    return None


def _as_whole(
    built: "BuiltTask", analysis: GraphAnalysis, verdict: Verdict, is_asked: bool
) -> GraphAnalysis | str:
    """Puts an objective on the whole-batch path, or returns what the user can do instead."""
    pipeline, objective = analysis.pipeline, analysis.objective
    size = verdict.output_bytes * pipeline.examples_per_update
    if not objective.loss.splits:
        if is_asked and not any(each.loss.splits for each in built.objectives):
            raise UsageError("whole_batch=True needs an Objective with a forward function.")
        if objective.logs:
            return "Use a metric that keeps sums, and is given a value per example"
        return (
            "Return a value per example or token, or (values, weights). For a loss that compares "
            "examples, run the model in the Objective's forward function"
        )
    obstacle = None if verdict.has_rows else "the outputs are not one row for each example"
    if pipeline.format.kept_whole:
        obstacle = "the data's batches cannot be cut into examples"
    elif size > MOST_GATHERED_BYTES and not is_asked:
        obstacle = f"the outputs would take {size / 2**20:,.0f} MiB, and whole_batch is not True"
    if not obstacle:
        objective.whole = True
        try:
            analysis = analyse(objective, pipeline, analysis.training, built.tracker)
            obstacle = gathering_obstacle(analysis, pipeline)
        except UsageError as error:
            if is_asked:
                raise
            obstacle = str(error)
        if not obstacle:
            return analysis
        objective.whole = False
    if is_asked:
        raise UsageError(
            f"The loss cannot take the whole batch, since {obstacle}. Give every output and label "
            "a fixed shape for each example, or set Task(whole_batch=False)."
        )
    return (
        f"The whole batch cannot be gathered, since {obstacle}. Return a value per example or "
        "token, and give any mask as the data's weights"
    )


def _complain(built: "BuiltTask", objective: BoundObjective, fault: Any, fix: str) -> None:
    """Warns, except of a metric that would be no approximation of the right value at all."""
    subject = _subject(built, objective, fault)
    metric = _owner(built, fault)[1]
    if objective.unless_a_mean and isinstance(fault, str) and not fault.startswith(terms.LOG):
        raise UsageError(objective.unless_a_mean)
    if metric is None or isinstance(metric, keras.metrics.Mean) or is_keras(metric):
        built.warn(f"{subject} is not a mean or a sum over examples, {_DIFFERS}. {fix}")
        return
    raise UsageError(
        f"{_sentence(subject)} keeps a state that cannot be merged from parts of a batch. Keep "
        f"sums, maxima or minima in it instead. Or: {fix}."
    )


def _subject(built: "BuiltTask", objective: BoundObjective, fault: Any) -> str:
    if not isinstance(fault, str):
        if name := _owner(built, fault)[0]:
            return f"the metric {name!r}"
        names = {id(paths.backing(variable)): path for path, variable in built.weights.items()}
        return f"the change to the variable {names.get(id(fault), fault.name)}"
    if fault.startswith(terms.LOG):
        return f"the metric {fault.removeprefix(terms.LOG).split(' (')[0]!r}"
    if fault.startswith("("):
        return "a penalty from add_loss" if fault.startswith("(added") else "the loss"
    own = "" if len(built.objectives) == 1 else f" of {objective.name!r}"
    return f"the loss{f' {fault!r}' if fault else ''}{own}"


def _sentence(start: str) -> str:
    return start[0].upper() + start[1:]


def _owner(built: "BuiltTask", variable: Any) -> tuple[str, keras.Metric | None]:
    for name, metric in built.metrics.items():
        if any(variable is own for own in paths.metric_variables(metric)):
            return name, metric
    return "", None


def _with_siblings(built: "BuiltTask", written: list[Any], rules: list[str]) -> list[str]:
    """A mean's total may stay 0 on these examples, and must then follow its count."""
    owners = [_owner(built, variable)[0] for variable in written]
    averaged = {own for own, rule in zip(owners, rules, strict=True) if own and rule == terms.MEAN}
    pairs = zip(owners, rules, strict=True)
    return [terms.MEAN if rule == AS_ASSUMED and own in averaged else rule for own, rule in pairs]


def _agreed(built: "BuiltTask", analysis: GraphAnalysis) -> Verdict:
    """The self-check's verdict. Workers with data of their own take the gravest of all."""
    own = _verdict(built, analysis)
    rules = [RULES.index(rule) for rule in own.terms + own.variables]
    facts = [own.mixes, not own.has_rows, own.output_bytes, *rules, *own.by_model]
    mixes, lacks_rows, size, *rest = built.group.gather(facts).max(0).astype(int).tolist()
    found, count = [RULES[index] for index in rest[: len(rules)]], len(own.terms)
    by_model = list(map(bool, rest[len(rules) :]))
    return Verdict(found[:count], found[count:], by_model, bool(mixes), not lacks_rows, size)


def _verdict(built: "BuiltTask", analysis: GraphAnalysis) -> Verdict:
    pipeline = analysis.pipeline
    leaves = samples.examples(pipeline)
    if leaves[0].shape[0] < 2 or pipeline.format.kept_whole:
        return Verdict.blank(analysis)
    stock = {
        id(variable)
        for metric in built.metrics.values()
        if is_keras(metric)
        for variable in paths.metric_variables(metric)
    }
    tensors = (tensor for op in analysis.graph.get_operations() for tensor in op.outputs)
    is_coarse = any(tensor.dtype in (tf.float16, tf.bfloat16) for tensor in tensors)
    tolerance = 5e-2 if is_coarse or built.device != built.group.host else 1e-3
    with built.eagerly() as context, _eager_functions():
        try:
            check = SelfCheck(analysis, built.tracker, pipeline.format, stock, tolerance)
            verdict = check.verdict(leaves)
        except Exception as error:  # The task may well train on the sizes that it was written for.
            reason = repr(error)[:200]
            built.warn(
                f"the self-check could not run the task on {leaves[0].shape[0]} examples or "
                f"fewer, so a loss that needs the whole batch would go unnoticed: {reason}"
            )
            return Verdict.blank(analysis)
    if not context.asked_to_sync:
        return verdict
    # Code that talks to the other replicas has met only itself here, so it cannot be judged.
    if built.train_pipeline.layout.micro_batches > 1 or built.config.accumulation_steps == "auto":
        what = "the objective" if built.task.objectives else "the model"
        built.warn(
            f"{what} gathers or reduces across replicas, where it meets one micro-batch of each "
            "and not the whole batch. A loss that compares examples can see them all without that"
        )
    return Verdict.blank(analysis)


@contextlib.contextmanager
def _eager_functions() -> Iterator[None]:
    """A user's own `tf.function` would keep the draws that it was traced with."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        tf.config.run_functions_eagerly(before)
