"""Traces a goal once, without running it, to learn what the compiled loop must provide."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from dist_train import internals, xla
from dist_train.data.feed import Feed
from dist_train.group import Group
from dist_train.model.goal import Goal, Pass
from dist_train.model.solo import Solo
from dist_train.model.workshop import Workshop, is_per_replica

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


class Probe:
    """What a goal does to one micro-batch.

    Attributes:
        terms: The names of the loss's terms.
        groups: The terms that share a divisor, as positions in `terms`.
        dense: Each `(group, variable)` whose gradient is summed in place.
        sparse: Each `(group, variable)` whose gradient is kept as rows.
        lookups: For each of those, the rows per example, or 0 where only the data tells.
        products: The rows of `factors_of` per example, by position in `dense`, where known.
        captured: The variables that the pass reads or writes.
        state: Those that it writes, such as moving statistics, and all replicas must share.
        tallies: Those that it writes and each replica keeps, which are metrics.
        seeds: The random generators that it draws from.
        syncs: Whether it talks to other replicas, as a synchronised batch norm does.
        operations: The kinds of op in its graph.
        largest: The most values in one of its tensors, as far as shapes are known.
    """

    def __init__(
        self, goal: Goal, feed: Feed, training: bool, workshop: Workshop, group: Group
    ) -> None:
        self.goal = goal
        self.training = training
        self.variables = goal.variables if training else []
        self._feed = feed
        self._group = group
        self.dense: list[tuple[int, Any]] = []
        self.sparse: list[tuple[int, Any]] = []
        self.lookups: list[int] = []
        self.products: dict[int, float] = {}
        solo = Solo(group.strategy, group.first_replica)

        def run(*leaves: tf.Tensor) -> list[Any]:
            with solo:
                result = self._pass(leaves)
            self.terms = list(result.terms)
            self.groups = [[self.terms.index(name) for name in names] for names in result.groups]
            outputs = [term.total for term in result.terms.values()]
            for index, gradients in enumerate(result.gradients):
                for variable, gradient in zip(self.variables, gradients, strict=True):
                    if gradient is None:
                        continue
                    if not solo.asked_to_sync and self._stays_in_rows(variable, gradient):
                        self.sparse.append((index, variable))
                        self.lookups.append(-(-(gradient.values.shape[0] or 0) // feed.rows))
                        outputs.append(gradient.values)
                    else:
                        if (factors := factors_of(gradient)) and factors[0].shape[0]:
                            self.products[len(self.dense)] = factors[0].shape[0] / feed.rows
                        self.dense.append((index, variable))
                        outputs.append(tf.convert_to_tensor(gradient))
            return outputs

        with group.strategy.scope(), tf.device(group.devices[0]), workshop.closed():
            self.function = tf.function(run, autograph=False).get_concrete_function(*feed.specs())
        self.syncs = solo.asked_to_sync and group.replicas > 1
        self.operations = {node.op for node in nodes(self.function.graph)}
        self.largest = max(
            tensor.shape.num_elements() or 0
            for operation in self.function.graph.get_operations()
            for tensor in operation.outputs
        )

        def among(handles: Sequence[tf.Tensor]) -> Callable[[tf.Variable], bool]:
            ids = {id(handle) for handle in handles}
            return lambda variable: any(id(part.handle) in ids for part in group.parts(variable))

        is_captured = among(self.function.captured_inputs)
        self.captured = list(filter(is_captured, workshop.made))
        written = list(filter(among(internals.written_handles(self.function)), self.captured))
        self.state = [variable for variable in written if not is_per_replica(variable)]
        self.tallies = [variable for variable in written if is_per_replica(variable)]
        self.seeds = [seed for seed in workshop.seeds if is_captured(seed[0])]

    @property
    def draws_statefully(self) -> bool:
        """Whether it uses `tf.random`'s ops, whose state lives where no checkpoint reaches."""
        return bool(self.operations & _STATEFUL_RANDOM)

    def xla_objection(self) -> str | None:
        """Traces again, since some of TensorFlow builds other graphs for XLA."""

        def run(*leaves: tf.Tensor) -> list[tf.Tensor]:
            with Solo(self._group.strategy, self._group.first_replica):
                result = self._pass(leaves)
            gradients = [g for of_group in result.gradients for g in of_group if g is not None]
            parts = [g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients]
            return [*parts, *(term.total for term in result.terms.values())]

        device = self._group.devices[0] if self._group.has_devices else "/CPU:0"
        with self._group.strategy.scope():
            return xla.objection(run, self._feed.sample(self._feed.rows), device)

    def _stays_in_rows(self, variable: Any, gradient: Any) -> bool:
        large = variable.shape.num_elements() >= _SPARSE_FROM
        if not large or not isinstance(gradient, tf.IndexedSlices):
            return False
        # A collective keeps one shape, so between workers the rows are padded to a bound.
        bounded = self._feed.is_bounded and gradient.values.shape[0] is not None
        return self._group.device_type != "TPU" and (self._group.size == 1 or bounded)

    def _pass(self, leaves: Sequence[tf.Tensor]) -> Pass:
        return self.goal.run(self._feed.form.assemble(leaves), self.training, self.variables)
