"""Traces an objective once, without running it, to learn what the compiled loop must provide."""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import keras
import tensorflow as tf

from dist_train.compat import (
    custom_gradients,
    draw_sites,
    draws,
    internals,
    keras_passes,
    keras_training,
    static_shapes,
    tapes,
    xla,
)
from dist_train.compat import variables as lending
from dist_train.compat.code_sites import Site
from dist_train.compat.tensor_types import Gradient, Variable
from dist_train.data import samples
from dist_train.data.pipeline import InputPipeline
from dist_train.distribute.local_context import LocalReplicaContext
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.inspection import blame
from dist_train.inspection.graphs import among, is_used, nodes
from dist_train.inspection.length_flow import LengthPowers
from dist_train.inspection.operations import REPEATABLE
from dist_train.model import layers
from dist_train.model.variable_tracker import VariableTracker
from dist_train.step import terms as loss_terms
from dist_train.step import whole_loss
from dist_train.step.gradients import PassResult
from dist_train.step.objective import BoundObjective
from dist_train.step.outputs import OutputForm

# Below this many values, a dense accumulator costs less than keeping a table's rows apart.
_SPARSE_FROM = 2**20


class SparseForm(enum.Enum):
    """How the gradient of a large table is kept while it is accumulated and reduced."""

    DENSE = enum.auto()
    RAGGED = enum.auto()  # As indexed slices.
    PADDED = enum.auto()  # As a fixed number of them.


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraphAnalysis:
    """What an objective does to one micro-batch.

    Attributes:
        pipeline: The data that the pass was traced for.
        variables: The variables to differentiate by. None in evaluation.
        terms: The names of the loss's terms.
        roles: What each of them is for.
        divisors: For each divisor, the positions in `terms` of the terms that share it.
        summed: The positions in `terms` of those that are not divided.
        averaged: Those of the terms that are divided by the number of examples.
        outputs: For a whole-batch loss, the form of the outputs that it scores.
        scored_leaves: For the same, the positions of the batch's leaves that it reads.
        dense: Each `(divisor, variable)` whose gradient is summed in place.
        sparse: Each `(divisor, variable)` whose gradient is kept as indexed slices.
        lookups: The slices per example for each of `sparse`, or 0 where only the data tells.
        pads_slices: Whether slices are padded to that bound, as a collective needs.
        products: The rows of `factors_of` per example, by position in `dense`, where known.
        captured: The variables that the pass reads or writes.
        kept_on_host: The name of one of them that is not on its replica's device.
        state: The written variables whose changes are reduced, such as moving statistics.
        metric_variables: The written variables that each replica keeps for itself.
        seeds: The random generators that the pass draws from.
        private_seeds: Those of them that a loaded function uses, by `id`.
        draw_sites: The places in the code that draw random numbers.
        has_custom_gradients: Whether the user has replaced the gradient of any op.
        gathers_weights: Whether the pass uses sharded weights.
        syncs: Whether the user's own code talks to other replicas.
        normalizes: Whether the pass may call a batch norm layer.
        pooled: The batch norm layers that take their statistics from all replicas.
        nested: Those of them that run in a loop, a branch or a function.
        weighted_scalars: The positions in `terms` of scalars that have their own weight.
        terms_vary: Whether the values of a term have a length that varies with the data.
        knows_full_batches: Whether an uncut pass has to be traced as Keras traces it, with the
            size of a full batch and again for shorter ones, since its Python code may notice.
        graph: The traced pass.
        operations: The kinds of op in the graph.
        xla_objection: Returns why XLA cannot compile the pass, or `None`.
        length_powers: How the results depend on the padded length, if the padding is trimmed.
    """

    objective: BoundObjective
    pipeline: InputPipeline
    training: bool
    variables: list[Variable]
    terms: list[str]
    roles: list[loss_terms.Role]
    divisors: list[list[int]]
    summed: list[int]
    averaged: list[int]
    weighted_scalars: list[int]
    terms_vary: bool
    dense: list[tuple[int, Variable]]
    captured: list[tf.Variable]
    metric_variables: list[tf.Variable]
    seeds: list[tuple[tf.Variable, int]]
    graph: tf.Graph
    xla_objection: Callable[[], str | None]
    outputs: OutputForm | None = None
    scored_leaves: Sequence[int] = ()
    sparse: Sequence[tuple[int, Variable]] = ()
    lookups: Sequence[int] = ()
    pads_slices: bool = False
    products: Mapping[int, float] = dataclasses.field(default_factory=dict)
    kept_on_host: str | None = None
    state: Sequence[tf.Variable] = ()
    private_seeds: Set[int] = frozenset()
    draw_sites: Set[Site] = frozenset()
    has_custom_gradients: bool = False
    knows_full_batches: bool = False
    gathers_weights: bool = False
    syncs: bool = False
    normalizes: bool = True
    pooled: Sequence[keras.Layer] = ()
    nested: Sequence[keras.Layer] = ()
    operations: Set[str] = frozenset()
    length_powers: LengthPowers = dataclasses.field(default_factory=LengthPowers)

    @property
    def line(self) -> str | None:
        """Returns `file:line` for the start of the user's step or loss, if they wrote one."""
        lines = map(blame.of_function, self.objective.functions(self.training))
        return next(filter(None, lines), None)

    @property
    def has_collectives(self) -> bool:
        """Returns whether we add collectives to the pass, which every replica has to join."""
        return bool(self.pooled) or self.gathers_weights

    @property
    def synchronised_part(self) -> str:
        """Names what makes the replicas meet within a pass, if anything does."""
        parts = {"The model": self.syncs, "Batch norm": self.pooled}
        parts["shard_weights"] = self.gathers_weights
        return next((name for name, meets in parts.items() if meets), "")

    @property
    def draws_statefully(self) -> bool:
        """Returns whether the pass uses `tf.random`'s ops, whose state no checkpoint reaches."""
        return bool(self.operations & draws.STATEFUL)

    @functools.cached_property
    def constants(self) -> set[float]:
        """Returns every constant of the pass that is one number."""
        found = (op.outputs[0] for op in internals.operations(self.graph) if op.type == "Const")
        numbers = (t for t in found if t.dtype.is_floating or t.dtype.is_integer)
        return {
            float(tf.get_static_value(t).item()) for t in numbers if t.shape.num_elements() == 1
        }

    @property
    def is_repeatable(self) -> bool:
        """Returns False if two runs of the pass may differ, as with Python code or a sampler."""
        operations = internals.stateful(list(internals.operations(self.graph)))
        kinds = {op.type for op in operations if op.outputs} - REPEATABLE
        return kinds <= {"ReadVariableOp", "If", "Case", "While", "StatefulPartitionedCall"}

    @property
    def has_16_bit_floats(self) -> bool:
        tensors = (tensor for op in self.graph.get_operations() for tensor in op.outputs)
        return any(tensor.dtype in (tf.float16, tf.bfloat16) for tensor in tensors)

    def placeholders(
        self, variables: Iterable[tf.Variable], group: WorkerGroup
    ) -> set[tf.Operation]:
        """Returns the ops through which the pass reaches some variables."""
        ids = {id(handle) for variable in variables for handle in group.backend.handles(variable)}
        return {op for op, tensor in tapes.captures(self.graph).items() if id(tensor) in ids}

    @property
    def written(self) -> list[tf.Variable]:
        return [*self.state, *self.metric_variables]

    @property
    def reached(self) -> list[Variable]:
        """Returns the variables that have a gradient."""
        return [variable for _, variable in (*self.dense, *self.sparse)]

    @property
    def divisor_names(self) -> list[list[str]]:
        return [[self.terms[position] for position in shared] for shared in self.divisors]

    @property
    def largest(self) -> int:
        """Returns the most values in one tensor of the pass, as far as shapes are known."""
        outputs = (tensor for op in self.graph.get_operations() for tensor in op.outputs)
        return max((tensor.shape.num_elements() or 0 for tensor in outputs), default=0)


def analyse(
    objective: BoundObjective, pipeline: InputPipeline, training: bool, tracker: VariableTracker
) -> GraphAnalysis:
    """Traces `objective` on one full micro-batch of `pipeline`, without running it."""
    if tracker.runs_eagerly:
        return _run_eagerly(objective, pipeline, training, tracker)
    return tracker.group.backend.on_first_replica(
        lambda: _trace(objective, pipeline, training, tracker)
    )


def factors_of(gradient: Gradient) -> tuple[tf.Tensor, tf.Tensor] | None:
    """Returns A and B if the graph computes `gradient` as Aᵀ · B, as for a dense layer."""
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
    specs, whole_rows = pipeline.specs(), pipeline.examples_per_update
    if objective.needs_whole_batch and not objective.gathers_outputs:
        specs = pipeline.format.specs(whole_rows)
    results: list[tuple[PassResult, list[int], list[OutputForm]]] = []
    sites: set[Site] = set()
    in_calls: set[int] = set()
    is_uncut, size_reads = pipeline.rows == whole_rows, list[bool]()
    norms = {id(norm): norm for norm in layers.batch_norms(objective.parts).values()}

    def note(norm: keras.Layer, item: keras_passes.Moments) -> keras_passes.Moments:
        norms[id(norm)] = norm  # It may be no part of the model.
        return item

    def run(*leaves: tf.Tensor) -> list[tf.Tensor]:
        copies: list[tf.Tensor] = []
        forms = []

        def output_gradients(
            flat: list[tf.Tensor], form: OutputForm
        ) -> tuple[list[tf.Tensor], whole_loss.WholeBatchLoss]:
            copies.extend(map(tf.identity, leaves))
            forms.append(form)
            if not objective.needs_whole_batch:
                whole = pipeline.format.assemble(copies)
                return whole_loss.score(objective.score, whole, flat, form, training, variables)
            rows = tf.shape(flat[0])[0]
            repeated = tf.ensure_shape(tf.range(whole_rows) % rows, [whole_rows])
            copies[:] = [tf.identity(tf.gather(copy, repeated)) for copy in copies]
            whole = pipeline.format.assemble(copies)
            flat = [tf.gather(output, repeated) for output in flat]
            gradients, parts = whole_loss.score(
                objective.score, whole, flat, form, training, variables
            )
            return [g[:rows] if tf.is_tensor(g) else g for g in gradients], parts

        inlines = any(map(tracker.pools_statistics, norms.values()))
        with (
            local,
            objective.draws.marking() as marked,
            lending.watching_calls(lambda variable: in_calls.add(id(variable))),
            keras_passes.statistics_from(note),
            static_shapes.watching_size(whole_rows, lambda: size_reads.append(True))
            if is_uncut
            else contextlib.nullcontext(),
            tapes.inlining_functions() if inlines else contextlib.nullcontext(),
        ):
            batch = pipeline.format.assemble(leaves)
            result = objective.run(
                batch,
                training,
                variables,
                output_gradients=output_gradients if objective.gathers_outputs else None,
            )
        sites.update(marked)
        results.append((result, [n for n, copy in enumerate(copies) if is_used(copy)], forms))
        gradients = [g for item in result.gradients for g in item if g is not None]
        values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients]
        return [*values, *(term.total for term in result.terms.values())]

    def xla_objection() -> str | None:
        """Traces again, since some of TensorFlow builds other graphs for XLA."""

        def for_any_rows(*leaves: tf.Tensor) -> list[tf.Tensor]:
            """Hides the batch size, as the loop does for short batches. XLA may then refuse."""
            hide = tf.compat.v1.placeholder_with_default
            return run(*(hide(leaf, [None, *leaf.shape[1:]]) for leaf in leaves))

        with group.strategy.scope():
            return xla.objection(run if pipeline.always_full(0) else for_any_rows, specs)

    with tracker.closed():
        function = tf.function(run, autograph=False).get_concrete_function(*specs)
    definition = function.graph.as_graph_def()
    hides_draws = any(map(draw_sites.is_out_of_reach, nodes(definition)))
    if hides_draws and not objective.draws.inlines_functions:
        objective.draws.inlines_functions = True
        return _trace(objective, pipeline, training, tracker)
    result, scored_leaves, form = results.pop()
    group.backend.check_inputs(function.inputs[: len(specs)], pipeline)
    sparse_form = group.backend.sparse_form(pipeline.is_bounded)
    pads_slices = sparse_form is SparseForm.PADDED
    may_be_sparse = sparse_form is not SparseForm.DENSE and not local.asked_to_sync
    dense: list[tuple[int, Variable]] = []
    sparse, lookups, products = [], [], {}
    for divisor, gradients in enumerate(result.gradients):
        for variable, gradient in zip(variables, gradients, strict=True):
            if gradient is None:
                continue
            if (
                may_be_sparse
                and not tracker.is_sharded(variable)
                and _stays_sparse(variable, gradient, pads_slices, pipeline)
            ):
                sparse.append((divisor, variable))
                lookups.append(-(-(gradient.values.shape[0] or 0) // pipeline.rows))
                continue
            if (factors := factors_of(gradient)) and factors[0].shape[0]:
                products[len(dense)] = factors[0].shape[0] / pipeline.rows
            dense.append((divisor, variable))

    is_captured = among(function.captured_inputs, group)
    captured = list(filter(is_captured, tracker.made))
    written = list(filter(among(internals.written_handles(function), group), captured))
    moved = set(map(id, written))
    pooled = [norm for norm in norms.values() if norm.built and id(norm.moving_mean.value) in moved]
    pooled = list(filter(tracker.pools_statistics, pooled))
    is_nested = among(_given_to_functions(function.graph), group)
    written = [variable for variable in written if id(variable) not in objective.put_back]
    stays = {id(v) for v in written if objective.writes_stay or tracker.writes_stay(v)}
    return GraphAnalysis(
        objective=objective,
        pipeline=pipeline,
        training=training,
        variables=variables,
        **_of_terms(result),
        outputs=form[0] if form else None,
        scored_leaves=scored_leaves,
        dense=dense,
        sparse=sparse,
        lookups=lookups,
        pads_slices=pads_slices,
        products=products,
        captured=captured,
        kept_on_host=tracker.kept_on_host(captured),
        gathers_weights=any(map(tracker.is_sharded, captured)),
        state=[v for v in written if id(v) not in stays],
        metric_variables=[v for v in written if id(v) in stays],
        seeds=[seed for seed in tracker.seeds if is_captured(seed[0])],
        private_seeds={
            id(state) for state, _ in tracker.seeds if hides_draws and id(state) in in_calls
        },
        draw_sites=sites,
        knows_full_batches=keras_training.KNOWS_FULL_BATCHES
        and bool(size_reads or objective.writes_stay),
        has_custom_gradients=any(map(custom_gradients.is_replaced, nodes(definition))),
        syncs=local.asked_to_sync and group.replicas > 1,
        normalizes=bool(norms),
        pooled=pooled,
        nested=[norm for norm in pooled if is_nested(norm.moving_mean.value)],
        graph=function.graph,
        operations={node.op for node in nodes(definition)},
        xla_objection=xla_objection,
    )


def _run_eagerly(
    objective: BoundObjective, pipeline: InputPipeline, training: bool, tracker: VariableTracker
) -> GraphAnalysis:
    """Describes a pass that is never traced. Its writes to variables take effect at once."""
    variables, used = objective.variables if training else [], set()
    batch = pipeline.format.assemble(samples.micro_batch(pipeline, min(pipeline.rows, 2)))
    state = [variable for variable in tracker.made if not variable.trainable]
    with (
        lending.restoring(state),
        tracker.eagerly(tracker.group.devices[0]),
        lending.watching(lambda variable: used.add(id(variable))),
    ):
        result = objective.run(batch, training, variables)
    objective.summaries.writes_eagerly = True
    gradients = enumerate(zip(variables, each, strict=True) for each in result.gradients)
    return GraphAnalysis(
        objective=objective,
        pipeline=pipeline,
        training=training,
        variables=variables,
        **_of_terms(result),
        dense=[(divisor, v) for divisor, pairs in gradients for v, g in pairs if g is not None],
        captured=[variable for variable in tracker.made if id(variable) in used],
        metric_variables=[variable for variable in state if id(variable) in used],
        seeds=tracker.seeds,
        graph=tf.function(lambda: None).get_concrete_function().graph,
        xla_objection=lambda: "the step runs eagerly",
    )


def _of_terms(result: PassResult) -> dict[str, Any]:
    """Returns the fields of `GraphAnalysis` that describe the loss's terms."""
    names, terms = list(result.terms), list(enumerate(result.terms.values()))
    return {
        "terms": names,
        "roles": [term.role for _, term in terms],
        "divisors": [[names.index(name) for name in shared] for shared in result.divisors],
        "summed": [n for n, term in terms if term.divisor == loss_terms.SUM],
        "averaged": [n for n, term in terms if term.divisor == loss_terms.PER_EXAMPLE],
        "weighted_scalars": [n for n, term in terms if term.is_weighted_scalar],
        "terms_vary": any(
            term.values is not None and not term.values.shape.is_fully_defined()
            for _, term in terms
        ),
    }


def _given_to_functions(graph: tf.Graph) -> list[tf.Tensor]:
    """Returns the captured tensors that a loop, a branch or a call takes."""
    callers = ("While", "If", "Case", "PartitionedCall")
    return [
        outside
        for inside, outside in tapes.captures(graph).items()
        if any(user.type.endswith(callers) for user in inside.outputs[0].consumers())
    ]


def _stays_sparse(
    variable: Variable, gradient: Gradient, padded: bool, pipeline: InputPipeline
) -> bool:
    if variable.shape.num_elements() < _SPARSE_FROM or not isinstance(gradient, tf.IndexedSlices):
        return False
    return not padded or (pipeline.is_bounded and gradient.values.shape[0] is not None)
