"""Traces an objective once, without running it, to learn what the compiled loop must provide."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from dist_train.compat import internals, xla
from dist_train.data.pipeline import InputPipeline
from dist_train.distribute.local_context import LocalReplicaContext
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.model.objective import BoundObjective
from dist_train.model.variable_tracker import VariableTracker, is_per_replica

# Below this many values, a dense accumulator costs less than keeping a table's rows apart.
_SPARSE_FROM = 2**20
_STATEFUL_RANDOM = {
    "Multinomial",
    "ParameterizedTruncatedNormal",
    "RandomGamma",
    "RandomPoissonV2",
    "RandomShuffle",
    "RandomStandardNormal",
    "RandomUniform",
    "RandomUniformInt",
    "TruncatedNormal",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraphAnalysis:
    """What an objective does to one micro-batch.

    Attributes:
        variables: The variables to differentiate by. None in evaluation.
        terms: The names of the loss's terms.
        divisors: For each divisor, the positions in `terms` of the terms that share it.
        dense: Each `(divisor, variable)` whose gradient is summed in place.
        sparse: Each `(divisor, variable)` whose gradient is kept as indexed slices.
        lookups: The slices per example for each of `sparse`, or 0 where only the data tells.
        pads_slices: Whether slices are padded to that bound, as a collective needs.
        products: The rows of `factors_of` per example, by position in `dense`, where known.
        captured: The variables that the pass reads or writes.
        state: The written variables that all replicas must share, such as moving statistics.
        metric_variables: The written variables that each replica keeps for itself.
        seeds: The random generators that the pass draws from.
        syncs: Whether the pass talks to other replicas, as a synchronised batch norm does.
        graph: The traced pass.
        operations: The kinds of op in the graph.
        xla_objection: Returns why XLA cannot compile the pass, or `None`.
    """

    objective: BoundObjective
    training: bool
    variables: list[Any]
    terms: list[str]
    divisors: list[list[int]]
    dense: list[tuple[int, Any]]
    sparse: list[tuple[int, Any]]
    lookups: list[int]
    pads_slices: bool
    products: dict[int, float]
    captured: list[tf.Variable]
    state: list[tf.Variable]
    metric_variables: list[tf.Variable]
    seeds: list[tuple[tf.Variable, int]]
    syncs: bool
    graph: tf.Graph
    operations: set[str]
    xla_objection: Callable[[], str | None]

    @property
    def draws_statefully(self) -> bool:
        """Whether the pass uses `tf.random`'s ops, whose state no checkpoint reaches."""
        return bool(self.operations & _STATEFUL_RANDOM)

    @property
    def largest(self) -> int:
        """The most values in one tensor of the pass, as far as shapes are known."""
        outputs = (tensor for op in self.graph.get_operations() for tensor in op.outputs)
        return max(tensor.shape.num_elements() or 0 for tensor in outputs)


def analyse(
    objective: BoundObjective, pipeline: InputPipeline, training: bool, tracker: VariableTracker
) -> GraphAnalysis:
    group = tracker.group
    if not group.policy.static_shapes:
        with group.strategy.scope(), tf.device(group.devices[0]):
            return _trace(objective, pipeline, training, tracker)

    # Outside its strategy's `run`, a TPU variable is read in a way that no tape can follow.
    found = []

    def analysis() -> None:
        group.strategy.run(lambda: found.append(_trace(objective, pipeline, training, tracker)))

    tf.function(analysis, autograph=False).get_concrete_function()
    return found[0]


def nodes(graph: Any) -> Iterator[Any]:
    """Every node of a graph, and of the functions that it calls."""
    definition = graph.as_graph_def()
    yield from definition.node
    for function in definition.library.function:
        yield from function.node_def


def factors_of(gradient: Any) -> tuple[tf.Tensor, tf.Tensor] | None:
    """A and B, where the graph computes `gradient` as Aᵀ · B, as it does for a dense layer."""
    operation = gradient.op if tf.is_symbolic_tensor(gradient) else None
    if operation is None or operation.type != "MatMul" or gradient.dtype.size < 4:
        return None  # A product in 16 bits would also sum the micro-batches in 16 bits.
    transposed = operation.get_attr("transpose_a"), operation.get_attr("transpose_b")
    return tuple(operation.inputs) if transposed == (True, False) else None


def _trace(
    objective: BoundObjective, pipeline: InputPipeline, training: bool, tracker: VariableTracker
) -> GraphAnalysis:
    group, variables = tracker.group, objective.variables if training else []
    local = LocalReplicaContext(group.strategy, group.first_replica)
    results = []

    def run(*leaves: tf.Tensor) -> list[Any]:
        with local:
            result = objective.run(pipeline.format.assemble(leaves), training, variables)
        results.append(result)
        gradients = [g for own in result.gradients for g in own if g is not None]
        values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients]
        return [*values, *(term.total for term in result.terms.values())]

    def xla_objection() -> str | None:
        """Traces again, since some of TensorFlow builds other graphs for XLA."""
        with group.strategy.scope():
            return xla.objection(run, pipeline.specs())

    with tracker.closed():
        function = tf.function(run, autograph=False).get_concrete_function(*pipeline.specs())
    result = results.pop()
    terms = list(result.terms)
    pads_slices = group.size > 1 or (
        group.policy.runs_ahead and (group.replicas > 1 or pipeline.is_bounded)
    )
    may_be_sparse = not (group.policy.static_shapes or local.asked_to_sync)
    dense: list[tuple[int, Any]] = []
    sparse, lookups, products = [], [], {}
    for divisor, gradients in enumerate(result.gradients):
        for variable, gradient in zip(variables, gradients, strict=True):
            if gradient is None:
                continue
            if may_be_sparse and _stays_sparse(variable, gradient, pads_slices, pipeline):
                sparse.append((divisor, variable))
                lookups.append(-(-(gradient.values.shape[0] or 0) // pipeline.rows))
                continue
            if (factors := factors_of(gradient)) and factors[0].shape[0]:
                products[len(dense)] = factors[0].shape[0] / pipeline.rows
            dense.append((divisor, variable))

    is_captured = _among(function.captured_inputs, group)
    captured = list(filter(is_captured, tracker.made))
    written = list(filter(_among(internals.written_handles(function), group), captured))
    return GraphAnalysis(
        objective=objective,
        training=training,
        variables=variables,
        terms=terms,
        divisors=[[terms.index(name) for name in names] for names in result.divisors],
        dense=dense,
        sparse=sparse,
        lookups=lookups,
        pads_slices=pads_slices,
        products=products,
        captured=captured,
        state=[variable for variable in written if not is_per_replica(variable)],
        metric_variables=[variable for variable in written if is_per_replica(variable)],
        seeds=[seed for seed in tracker.seeds if is_captured(seed[0])],
        syncs=local.asked_to_sync and group.replicas > 1,
        graph=function.graph,
        operations={node.op for node in nodes(function.graph)},
        xla_objection=xla_objection,
    )


def _among(handles: Sequence[tf.Tensor], group: WorkerGroup) -> Callable[[tf.Variable], bool]:
    ids = {id(handle) for handle in handles}
    if group.policy.static_shapes:  # In a TPU program, one handle stands for every copy.
        return lambda variable: id(variable.handle) in ids
    return lambda variable: any(id(part.handle) in ids for part in group.parts(variable))


def _stays_sparse(variable: Any, gradient: Any, padded: bool, pipeline: InputPipeline) -> bool:
    if variable.shape.num_elements() < _SPARSE_FROM or not isinstance(gradient, tf.IndexedSlices):
        return False
    return not padded or (pipeline.is_bounded and gradient.values.shape[0] is not None)
