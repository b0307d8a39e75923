"""Shows from an objective's graph how each of its results adds up over the pieces of a batch."""

import dataclasses
import itertools
from collections.abc import Sequence, Set

import tensorflow as tf

from dist_train.compat import internals, tapes
from dist_train.compat.code_sites import Site
from dist_train.inspection import flows as scales
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.inspection.arithmetic import NEAR
from dist_train.inspection.backward import Backward
from dist_train.inspection.flows import COUNT, ONE, Flow, Kind
from dist_train.inspection.forward_trace import ForwardTrace, trace_forward
from dist_train.inspection.rows import unused_primes
from dist_train.inspection.self_check import AS_ASSUMED, NO_RULE
from dist_train.inspection.walk import Walk
from dist_train.model import marks
from dist_train.model.variable_tracker import VariableTracker
from dist_train.step import summaries, terms

_LEAST_COUNT, _MOST_COUNT = 211, 2**12
_BY_FACTOR: dict[scales.Scale | None, str] = {ONE: terms.SUM, scales.power(COUNT, -1): terms.MEAN}


@dataclasses.dataclass(frozen=True)
class Finding:
    """One of `self_check.RULES`, and the op that stands in the way if it is `NO_RULE`."""

    rule: str
    cause: tf.Operation | None = None


@dataclasses.dataclass(frozen=True)
class Proof:
    """What the graph shows.

    Attributes:
        outputs: Whether each example's outputs are a function of that example alone.
        terms: For each of the analysis's terms.
        variables: For each variable that it writes.
        by_model: For each of those, whether the forward pass writes it, and not the loss.
        syncs: Whether the user's code talks to the other replicas.
        output_bytes: The size of one example's outputs.
        shared_draws: The places in the code that draw once for the whole batch.
        pads_text: Whether `TextVectorization` pads to the longest text, which the rest ignores.
        backward: What the custom gradients need. One in the loss needs at most `BY_EXAMPLE`, since
            a loss that is given the whole batch's outputs may do anything.
        backward_cause: The op whose gradient needs that.
        traces: What it was read from: one for training or evaluation, or one for each.
    """

    outputs: Finding
    terms: list[Finding]
    variables: list[Finding]
    by_model: list[bool]
    syncs: bool = False
    output_bytes: int = 0
    shared_draws: Set[Site] = frozenset()
    pads_text: bool = False
    backward: Backward = Backward.LINEAR
    backward_cause: tf.Operation | None = None
    traces: Sequence[ForwardTrace] = ()

    @classmethod
    def blank(cls, analysis: GraphAnalysis) -> "Proof":
        """Takes everything to add up as it has been assumed to."""
        same, written = Finding(AS_ASSUMED), len(analysis.written)
        return cls(same, [same] * len(analysis.terms), [same] * written, [False] * written)

    def unless(self, other: "Proof") -> "Proof":
        """Returns this proof without the claims that `other` does not also show."""

        def stricter(ours: Finding, theirs: Finding) -> Finding:
            if ours.rule == NO_RULE or theirs.rule in (AS_ASSUMED, ours.rule):
                return ours
            return theirs if theirs.rule == NO_RULE else Finding(NO_RULE)

        return dataclasses.replace(
            self,
            outputs=stricter(self.outputs, other.outputs),
            terms=list(map(stricter, self.terms, other.terms)),
            variables=list(map(stricter, self.variables, other.variables)),
            shared_draws={*self.shared_draws, *other.shared_draws},
            traces=[*self.traces, *other.traces],
        )


def prove(
    analysis: GraphAnalysis, tracker: VariableTracker, sample: Sequence[tf.Tensor], training: bool
) -> Proof:
    """Traces the objective, and follows the examples through it and through its custom gradients.

    Args:
        sample: The leaves of some examples, which give the sizes that vary in the data.
    """
    return tracker.group.backend.on_first_replica(
        lambda: _prove(analysis, tracker, sample, training)
    )


def _prove(
    analysis: GraphAnalysis, tracker: VariableTracker, sample: Sequence[tf.Tensor], training: bool
) -> Proof:
    objective, group, constants = analysis.objective, tracker.group, analysis.constants
    count = prime_count(analysis, sample)
    traced = trace_forward(analysis, tracker, sample, training, count)
    graph, outputs, found = traced.graph, traced.outputs, traced.terms
    owners = {id(handle): id(v) for v in analysis.written for handle in group.backend.handles(v)}
    outside = tapes.captures(graph)
    pads_text = any(marks.PADDED_TEXT in op.name for op in internals.operations(graph))
    # Where lengths vary, this trace knows them and the analysis's did not.
    is_comparable = training == analysis.training and not (
        analysis.pipeline.format.varying or pads_text
    )
    walk = Walk(
        count,
        {id(v) for v in analysis.written if tracker.is_per_replica(v)},
        checks_gradients=training and analysis.has_custom_gradients,
        has_private_generators=bool(analysis.private_seeds),
        constants=constants if is_comparable else None,
    )
    walk.start(graph.inputs, [_input_flow(t, outside, owners, walk) for t in graph.inputs])
    operations = graph.get_operations()
    with (
        traced.context,
        objective.users_code(),
        tracker.closed(),
    ):  # The walk traces custom gradients.
        walk.follow(operations[: traced.model_ops])
        by_model = [id(variable) in walk.values for variable in analysis.written]
        of_model = set(walk.gradients)
        walk.follow(operations[traced.model_ops :])
    needs = {
        op: need if op in of_model else min(need, Backward.BY_EXAMPLE)
        for op, need in walk.gradients.items()
    }
    mixed = [walk[output] for output in outputs if not _is_per_example(walk, output)]
    return Proof(
        outputs=Finding(NO_RULE, mixed[0].cause) if mixed else Finding(AS_ASSUMED),
        terms=[
            Finding(NO_RULE)  # It names its batch size, and so needs all of it.
            if traced.loss_fails and role is not terms.Role.PENALTY
            else _of_term(walk, name, found.get(name))
            for name, role in zip(analysis.terms, analysis.roles, strict=True)
        ],
        variables=[
            _of_variable(walk.values.get(id(v)), id(v), tracker.is_per_replica(v))
            for v in analysis.written
        ],
        by_model=by_model,
        syncs=traced.context.asked_to_sync,
        output_bytes=sum(4 * (output.shape.num_elements() or 0) for output in outputs) // count,
        shared_draws={traced.sites[number] for number in walk.draws.shared},
        pads_text=pads_text,
        backward=max(needs.values(), default=Backward.LINEAR),
        backward_cause=max(needs, key=needs.__getitem__, default=None),
        traces=[traced],
    )


def prime_count(analysis: GraphAnalysis, sample: Sequence[tf.Tensor]) -> int:
    """Returns a prime number of examples that cannot be mistaken for any other size in the graph.

    It exceeds the batch's size, so that a limit on the examples shows as it would in the batch.
    """
    tensors = itertools.chain(sample, *(op.outputs for op in analysis.graph.get_operations()))
    sizes = {size for tensor in tensors if tensor.shape.rank for size in tensor.shape if size}
    # The number must not be taken for a constant either, nor for one next to it.
    numbers = (
        int(value) for value in analysis.constants if 100 < value < 2**20 and value.is_integer()
    )
    sizes |= {number + gap for number in numbers for gap in range(-NEAR, NEAR + 1)}
    fitting = 2**30 * analysis.pipeline.rows // max(analysis.largest, 1)  # Sizes are int32.
    least = max(_LEAST_COUNT, min(analysis.pipeline.examples_per_update, fitting, _MOST_COUNT))
    return next(unused_primes(itertools.count(least), sizes))


def _input_flow(
    tensor: tf.Tensor, outside: dict[tf.Operation, tf.Tensor], owners: dict[int, int], walk: Walk
) -> Flow:
    if tensor.op not in outside:
        return Flow(Kind.ROWS, layout=1)
    if tensor.dtype == tf.resource:
        return Flow(Kind.HANDLE, variable=owners.get(id(outside[tensor.op])))
    return walk.of_outside(tensor)


def _is_per_example(walk: Walk, output: tf.Tensor) -> bool:
    flow = walk[output]
    is_rows = flow.kind is Kind.ROWS and not flow.scale and flow.layout in (1, None)
    return is_rows and output.shape[:1] == [walk.rows.count]


def _of_term(walk: Walk, name: str, term: terms.Term | None) -> Finding:
    if term is None:  # It arises only in training.
        return Finding(AS_ASSUMED)
    values, total, weight = (walk[tensor] for tensor in (term.values, term.total, term.weight))
    if values.is_held and summaries.is_summary(name):  # Its parts add up in different ways.
        return Finding(NO_RULE, values.cause)
    if values.is_zero:
        return Finding(AS_ASSUMED)
    if values.kind is Kind.SHARED and (rule := _BY_FACTOR.get(_factor(values))):
        is_plain = term.values.shape.rank == 0
        return Finding(rule if is_plain else AS_ASSUMED if rule == terms.MEAN else NO_RULE)
    if _factor(total) == _factor(weight) == ONE:
        return Finding(AS_ASSUMED)
    return Finding(NO_RULE, values.cause or weight.cause or total.cause)


def _of_variable(flow: Flow | None, variable: int, is_per_replica: bool) -> Finding:
    """Returns the rule for a variable's change.

    A metric may only add to its state, or keep an extreme.
    """
    if flow is None or (flow.kind is Kind.STATE and flow.variable == variable and flow.is_zero):
        return Finding(AS_ASSUMED)
    if flow.kind in (Kind.MAX, Kind.MIN) and is_per_replica and flow.variable == variable:
        return Finding(flow.kind.name.lower())
    rule = _BY_FACTOR.get(scales.divisor(flow.scale))
    is_change = flow.kind is Kind.STATE and flow.variable == variable
    is_mean = flow.kind is Kind.SHARED and rule == terms.MEAN and not is_per_replica
    if rule and (is_change or is_mean) and not flow.is_held:
        return Finding(rule)
    return Finding(NO_RULE, flow.cause)


def _factor(flow: Flow) -> scales.Scale | None:
    return scales.divisor(flow.scale) if flow.kind is Kind.SHARED else None
