"""Decides how an objective is made exact: by cutting the batch, or by gathering its outputs.

A result is cut only if the graph shows that it adds up, and a trial on a few examples agrees.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence, Set

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import draws, internals, keras_passes, side_effects, xla
from dist_train.compat.code_sites import Site
from dist_train.data import samples
from dist_train.data.pipeline import InputPipeline
from dist_train.errors import UsageError
from dist_train.inspection import blame, levels, text_lengths
from dist_train.inspection.analysis import GraphAnalysis, analyse
from dist_train.inspection.backward import Backward
from dist_train.inspection.graphs import dependents
from dist_train.inspection.levels import Level, Uncuttable
from dist_train.inspection.proof import Finding, Proof, prove
from dist_train.inspection.retracing import ANY_SIZE, DRAW_IN_THE_GRAPH, Retracing
from dist_train.inspection.self_check import AS_ASSUMED, NO_RULE, RULES, SelfCheck, Verdict
from dist_train.model import paths
from dist_train.model.variable_tracker import VariableTracker
from dist_train.step import terms
from dist_train.step.objective import BoundObjective
from dist_train.step.terms import Role

MOST_GATHERED_BYTES = 2**28
TRACING_ERRORS = ValueError, TypeError, IndexError, AssertionError, tf.errors.OpError
_IN_THE_LOSS = "Compare examples in the loss instead, which can see the whole batch"
_PER_EXAMPLE = "Return a value per example or token, and give any mask as the data's weights"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """What the inspection of one objective is told about its run.

    Attributes:
        whole: Whether the loss is to see the whole batch. `None`: wherever it has to.
        is_checked: False if the user vouches that the results add up.
        accumulates: Whether a replica may take several micro-batches.
        evaluates: Whether the same objective also runs with `training=False`.
        subjects: How a message names each variable, by its `id`.
        device: Where the objective runs eagerly.
    """

    whole: bool | None
    is_checked: bool
    accumulates: bool
    evaluates: bool
    subjects: Mapping[int, str]
    device: str


@dataclasses.dataclass(frozen=True)
class Inspection:
    """How one objective's results add up.

    Attributes:
        kinds: `terms.MEAN` or `terms.SUM`, for the scalar terms that were assumed to be otherwise.
        merges: As in `VariableTracker.merges`.
        shared_draws: As in `RandomDraws.shared`.
        joins_terms: As in `BoundObjective.joins_terms`.
        reason: What needs the whole batch, where the user has not asked for that.
    """

    level: Level
    kinds: dict[str, str]
    merges: dict[int, str]
    shared_draws: Set[Site]
    joins_terms: bool = False
    reason: str | None = None


@dataclasses.dataclass(frozen=True)
class _Fault:
    subject: str
    is_models: bool  # Whether it arises in the forward pass, which is never gathered.
    cause: tf.Operation | None

    def error(self, edit: str, line: str | None) -> Uncuttable:
        how = "" if self.cause is None else f", by the op {self.cause.name}"
        cause = f"{self.subject} is not shown to be a mean or a sum over examples{how}"
        return Uncuttable(cause, edit, blame.of_op(self.cause) or line)


def inspect(analysis: GraphAnalysis, tracker: VariableTracker, request: Request) -> Inspection:
    """Raises `Uncuttable` if neither cutting nor gathering is exact. Nothing is changed."""
    for norm in analysis.nested:
        raise Uncuttable(
            f"the batch norm {norm.name} runs inside a graph's loop or branch, where it "
            "cannot reach the other replicas",
            "Call it directly, or set batch_norm=local for statistics from each replica",
        )
    proof = Proof.blank(analysis)
    if request.is_checked and not analysis.pipeline.format.kept_whole:
        _check_effects(analysis)
        proof = _evidence(analysis, tracker, request)
    if tag := analysis.objective.summaries.undivided:
        raise Uncuttable(
            f"the step writes the summary {tag!r}, which is no scalar or lies in a branch, loop or "
            "tf.function, and would be written for each micro-batch",
            "Write it from a callback or a hook",
        )
    kinds, merges, faults = {}, {}, []
    for n, (name, shown) in enumerate(zip(analysis.terms, proof.terms, strict=True)):
        assumed = (
            terms.SUM if n in analysis.summed else terms.MEAN if n in analysis.averaged else ""
        )
        # A loss's own mean is NaN on a share of no weight, and batch norm would pass that on.
        if shown.rule == NO_RULE or (analysis.pooled and n in analysis.weighted_scalars):
            role = analysis.roles[n]
            faults.append(_Fault(terms.subject(name, role), role is Role.PENALTY, shown.cause))
        elif shown.rule not in (AS_ASSUMED, assumed):
            kinds[name] = shown.rule
    of_variables = zip(analysis.written, proof.variables, proof.by_model, strict=True)
    for variable, shown, by_model in of_variables:
        if shown.rule == NO_RULE:
            subject = request.subjects.get(id(variable), f"the change to {variable.name}")
            faults.append(_Fault(subject, by_model, shown.cause))
            if tracker.is_per_replica(variable):
                merges[id(variable)] = "first"
        elif shown.rule != AS_ASSUMED:
            merges[id(variable)] = shown.rule

    splits, joins_terms = analysis.objective.loss.splits, proof.backward is not Backward.LINEAR
    if joins_terms:
        _check_gradient(analysis, proof, request)
        faults.insert(0, _Fault("a custom gradient", False, proof.backward_cause))
    elif analysis.objective.needs_whole_batch and not faults:
        faults.append(_Fault("the loss or a metric", False, None))
    gathers = splits and bool(faults or request.whole)
    is_explained = proof.outputs.cause or (not gathers and any(fault.cause for fault in faults))
    if not (faults and is_explained):  # A branch on the size may be what the trial has found.
        _check_sizes(analysis, tracker, proof, request, gathers)
    if not (faults or gathers):
        return Inspection(Level.CUT, kinds, merges, proof.shared_draws)
    if proof.outputs.rule == NO_RULE:
        cause = proof.outputs.cause
        how = "" if cause is None else f", from the op {cause.name} on"
        raise Uncuttable(
            f"the model's output for an example may depend on the others in its batch{how}",
            f"{_IN_THE_LOSS}. If a layer only prepares the data, apply it in the data's pipeline",
            blame.of_op(cause),
        )
    for fault in (fault for fault in faults if fault.is_models):
        raise fault.error("Compute it in the loss, from the model's outputs", analysis.line)
    if not splits:
        raise faults[0].error(analysis.objective.how_to_gather, analysis.line)
    if request.whole is False:
        raise faults[0].error(
            "Leave whole_batch unset, so that it is computed on the whole batch", analysis.line
        )
    if obstacle := _obstacle_to_gathering(analysis, tracker, proof, bool(request.whole)):
        subject = faults[0].subject if faults else "the loss"
        line = blame.of_op(faults[0].cause) if faults else None
        raise Uncuttable(f"{subject} needs the whole batch, but {obstacle}", _PER_EXAMPLE, line)
    reason = None if request.whole else faults[0].subject
    return Inspection(Level.GATHERED, kinds, merges, proof.shared_draws, joins_terms, reason)


def check_evaluation(
    objective: BoundObjective, pipeline: InputPipeline, tracker: VariableTracker, request: Request
) -> None:
    """Raises unless an objective that was inspected only for training also evaluates exactly."""
    if not _may_differ_in_evaluation(objective):
        return
    gathers, objective.gathers_outputs = objective.gathers_outputs, False
    try:
        analysis = analyse(objective, pipeline, False, tracker)
        found = inspect(analysis, tracker, dataclasses.replace(request, whole=gathers))
        merges = (tracker.merges.get(key, "sum") == rule for key, rule in found.merges.items())
        if not gathers and (found.kinds or not all(merges)):
            raise Uncuttable("the loss or a metric adds up in another way", "", analysis.line)
    except Uncuttable as error:
        raise UsageError(
            f"This run cuts its batches, which is not exact in evaluation, since {error.cause}. "
            "Give the task eval_data, so that the run is set up for both."
        ) from error
    finally:
        objective.gathers_outputs = gathers
    objective.draws.shared |= found.shared_draws


def gathering_obstacle(analysis: GraphAnalysis, pipeline: InputPipeline) -> str | None:
    """Returns why a whole-batch loss's inputs cannot be gathered, or `None`."""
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


def fails_on_a_piece(error: Exception) -> Uncuttable:
    cause = (
        f"the step fails on another number of examples than the batch's: {levels.summary(error)}"
    )
    return Uncuttable(cause, ANY_SIZE, blame.of_error(error))


def _check_sizes(
    analysis: GraphAnalysis, tracker: VariableTracker, proof: Proof, request: Request, gathers: bool
) -> None:
    for trace in (trace for trace in proof.traces if trace.size_readers):
        retracing = Retracing(analysis, tracker, samples.examples(analysis.pipeline), trace)
        try:
            retracing.check_sizes(gathers, request.device, _tolerance(analysis, tracker, request))
        except Uncuttable:
            raise
        except TRACING_ERRORS as error:
            raise fails_on_a_piece(error) from error


def _check_effects(analysis: GraphAnalysis) -> None:
    """Refuses an op that acts outside the variables, since every micro-batch would repeat it."""
    has_state = analysis.objective.calls_python_with_state
    for op in internals.operations(analysis.graph):
        if not side_effects.is_one(op, python_has_state=has_state):
            continue
        raise Uncuttable(
            f"the step has a side effect, the op {op.name}, which each micro-batch would repeat",
            "Keep the value in a metric, and act on it in a callback or a hook",
            blame.of_op(op) or analysis.line,
        )


def _check_gradient(analysis: GraphAnalysis, proof: Proof, request: Request) -> None:
    """Refuses a custom gradient that is not linear, unless gathering gives it its true input."""
    can_gather = analysis.objective.loss.splits and request.whole is not False
    has_penalties = Role.PENALTY in analysis.roles  # Their gradients would reach it apart.
    if proof.backward is Backward.WHOLE or has_penalties or not can_gather:
        what = "combines examples" if proof.backward is Backward.WHOLE else "is not linear"
        raise Uncuttable(
            f"a custom gradient {what}, or is not shown to be otherwise",
            "Have it multiply each example's upstream gradient by a factor that does not depend on "
            "that gradient. To clip, give the optimizer clipnorm, global_clipnorm or clipvalue",
            blame.of_op(proof.backward_cause),
        )


def _obstacle_to_gathering(
    analysis: GraphAnalysis, tracker: VariableTracker, proof: Proof, is_asked: bool
) -> str | None:
    pipeline, objective = analysis.pipeline, analysis.objective
    size = proof.output_bytes * pipeline.examples_per_update
    if pipeline.format.kept_whole:
        return "the data's batches cannot be cut into examples"
    if size > MOST_GATHERED_BYTES and not is_asked:
        return f"the outputs would take {size / 2**20:,.0f} MiB, and whole_batch is not True"
    of_metrics = filter(tracker.is_per_replica, analysis.captured)
    readers = dependents(analysis.placeholders(of_metrics, tracker.group))
    if any(total.op in readers for total in analysis.graph.outputs):
        return "the loss reads a metric, of which a replica has only a part"
    try:
        with objective.gathering_outputs():
            whole = analyse(objective, pipeline, analysis.training, tracker)
    except UsageError as error:
        return levels.summary(error).partition(": ")[2]
    if whole.draws_statefully:
        return (
            "a loaded function or tf.vectorized_map draws numbers that a second pass cannot repeat"
        )
    return gathering_obstacle(whole, pipeline)


def _evidence(analysis: GraphAnalysis, tracker: VariableTracker, request: Request) -> Proof:
    """Returns what the graph shows, less what a trial on a few examples refutes."""
    leaves = samples.examples(analysis.pipeline)
    try:
        proof = _of_every_trace(analysis, tracker, leaves, analysis.training)
        if not proof.shared_draws <= analysis.draw_sites:
            raise Uncuttable(
                "the step draws once for the batch, in code that depends on the batch's size",
                ANY_SIZE,
            )
        if request.evaluates and _may_differ_in_evaluation(analysis.objective):
            proof = proof.unless(_of_every_trace(analysis, tracker, leaves, training=False))
    except Uncuttable:
        raise
    except TRACING_ERRORS as error:
        raise fails_on_a_piece(error) from error
    if proof.syncs and request.accumulates:
        raise Uncuttable(
            "the step gathers or reduces across replicas, where it would meet only one "
            "micro-batch of each",
            f"Set accumulation_steps=1. Or: {_IN_THE_LOSS}",
        )
    if proof.syncs:  # Code that talks to the other replicas answers for its own exactness.
        return dataclasses.replace(Proof.blank(analysis), shared_draws=proof.shared_draws)
    if proof.pads_text:
        text_lengths.check(analysis, tracker, leaves)
        analysis.objective.pads_empty_text = True
    verdict = _agreed(_verdict(analysis, tracker, request, leaves), tracker)

    def combined(shown: Sequence[Finding], tried: Sequence[str]) -> list[Finding]:
        return list(itertools.starmap(_confirmed, zip(shown, tried, strict=True)))

    return dataclasses.replace(
        proof,
        outputs=proof.outputs if verdict.has_rows else Finding(NO_RULE, proof.outputs.cause),
        terms=combined(proof.terms, [NO_RULE if verdict.mixes else t for t in verdict.terms]),
        variables=combined(proof.variables, verdict.variables),
    )


def _of_every_trace(
    analysis: GraphAnalysis, tracker: VariableTracker, leaves: Sequence[tf.Tensor], training: bool
) -> Proof:
    """Returns the proof of one trace, unless the next trace may be another graph."""
    drawn: list[tuple[str, str | None]] = []
    with draws.watching_python(lambda name: drawn.append((name, blame.of_caller()))):
        proof = prove(analysis, tracker, leaves, training)
    for name, line in drawn:
        raise Uncuttable(
            f"the step calls {name} while it is traced, so that each replica would get another "
            "graph",
            DRAW_IN_THE_GRAPH,
            line,
        )
    Retracing(analysis, tracker, leaves, proof.traces[0]).check_repeats()
    return proof


def _confirmed(by_graph: Finding, by_trial: str) -> Finding:
    """Returns the graph's rule, unless the trial contradicts it."""
    if by_graph.rule == NO_RULE or by_trial in (AS_ASSUMED, by_graph.rule):
        return by_graph
    return Finding(by_trial if by_graph.rule == AS_ASSUMED else NO_RULE)


def _may_differ_in_evaluation(objective: BoundObjective) -> bool:
    """Returns whether any code that the user wrote can ask if it is training."""
    layers = paths.layers(objective.parts).values()
    holds_code = keras.layers.Lambda | keras.layers.TFSMLayer
    custom = (
        layer
        for layer in layers
        if isinstance(layer, holds_code) or not type(layer).__module__.startswith("keras.")
    )
    return objective.loss.reads_training or any(map(keras_passes.reads_training, custom))


def _agreed(local: Verdict, tracker: VariableTracker) -> Verdict:
    """Combines the workers' verdicts, taking the strictest where their data differs."""
    flags = [local.mixes, not local.has_rows, *map(RULES.index, local.terms + local.variables)]
    mixes, lacks_rows, *rules = tracker.group.gather(flags).max(0).astype(int).tolist()
    found, count = [RULES[index] for index in rules], len(local.terms)
    return Verdict(found[:count], found[count:], bool(mixes), not lacks_rows)


def _tolerance(analysis: GraphAnalysis, tracker: VariableTracker, request: Request) -> float:
    return 5e-2 if analysis.has_16_bit_floats or request.device != tracker.group.host else 1e-3


def _verdict(
    analysis: GraphAnalysis, tracker: VariableTracker, request: Request, leaves: Sequence[tf.Tensor]
) -> Verdict:
    verdict = Verdict.blank(analysis)
    if leaves[0].shape[0] < 2:
        return verdict
    tolerance = _tolerance(analysis, tracker, request)
    # A user's own `tf.function` would keep the draws that it was traced with.
    with tracker.eagerly(request.device), xla.functions_run_eagerly(), np.errstate(all="ignore"):
        try:
            return SelfCheck(analysis, tracker, tolerance).verdict(leaves)
        except tf.errors.InvalidArgumentError:  # Training will name the example that is at fault.
            return verdict
        except Exception:  # A loss that fails on a few examples may still take the whole batch.
            rules = [AS_ASSUMED if role is Role.PENALTY else NO_RULE for role in analysis.roles]
            return dataclasses.replace(verdict, terms=rules)
