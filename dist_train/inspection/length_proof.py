"""Shows that a pass gives the same results when its examples' padding is trimmed.

The pass is traced with an unknown length, and run on two examples at two lengths. The graph must
show that the padding has no effect (length_flow.py), and the two runs must agree.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dist_train.compat import custom_gradients, draws, internals, static_shapes, tapes, variables
from dist_train.compat.tensor_types import ConcreteFunction, Nest
from dist_train.compat.variables import restoring
from dist_train.data import looks
from dist_train.data.padding import MaskCheck, Padding
from dist_train.inspection import blame, length_sizes, levels, mask_check
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.inspection.graphs import is_used, sources
from dist_train.inspection.length_flow import (
    Axis,
    LengthFlow,
    LengthPowers,
    LengthWalk,
    Observed,
    gathers_positions,
)
from dist_train.inspection.length_sizes import has_values
from dist_train.inspection.operations import READS_NO_VALUES
from dist_train.inspection.rows import Mixes
from dist_train.model import marks
from dist_train.model.variable_tracker import VariableTracker
from dist_train.step import gradients, terms

_MOST_SEQUENCES = 5  # Each subset of them is tried.
Pass = Callable[[Sequence[tf.Tensor]], Mapping[Hashable, tuple[str, tf.Tensor]]]


class Untrimmable(Exception):
    """Trimming is not shown to be exact. The message is the reason."""


class LengthFinding(NamedTuple):
    """What the proof has found.

    Attributes:
        mask_check: What each example has to pass before it is trimmed, if anything.
        was_compared: False if random draws kept the two runs from being compared.
    """

    powers: LengthPowers
    mask_check: MaskCheck | None
    was_compared: bool


class _Run(NamedTuple):
    results: list[tf.Tensor]
    shapes: dict[str, tf.Tensor]
    values: dict[str, tf.Tensor]


def prove(
    compute: Pass,
    sample: Sequence[tf.Tensor],
    padding: Padding,
    tracker: VariableTracker,
    joins_lengths: bool = False,
) -> LengthFinding:
    """Raises `Untrimmable` unless the padded length is at most a factor in every result.

    Args:
        compute: Takes leaves, and returns each result under a key, with its name for messages.
        sample: The leaves of some examples.
        joins_lengths: Whether leaves that the user has padded apart are given one length.
    """
    long = sample[next(iter(padding.values))].shape[1]
    lengths = min(5, long - 1), long
    with tf.device(tracker.group.host):
        inputs = [_padded(sample, padding, lengths[0], length) for length in lengths]
    shapes_of_leaves = (padding.shape(n, [None, *x.shape[1:]]) for n, x in enumerate(inputs[0]))
    specs = list(map(tf.TensorSpec, shapes_of_leaves, (leaf.dtype for leaf in sample)))
    results: dict[Hashable, tuple[str, tf.Tensor]] = {}
    operations: list[tf.Operation] = []
    readers: list[str | None] = []

    def observe(*leaves: tf.Tensor) -> _Run:
        with (
            tapes.inlining_functions(),
            looks.python_calls_undone(in_graphs=True),
            marks.recurrent_layers(),
            static_shapes.watching_unknown_length(lambda: readers.append(blame.of_caller())),
        ):
            results.update(compute(leaves))
        operations.extend(leaves[0].graph.get_operations())
        tensors = [t for op in operations for t in op.outputs if has_values(t)]
        shapes = {t.name: tf.shape(t) for t in tensors if not t.shape.is_fully_defined()}
        return _Run(
            [tensor for _, tensor in results.values()],
            shapes,
            length_sizes.observable(operations, padding.length),
        )

    with tracker.eagerly(tracker.group.host), tracker.closed(), variables.unpacked():
        try:
            function = tf.function(observe, autograph=False).get_concrete_function(*specs)
            if readers and padding.length:
                raise Untrimmable(
                    f"the step reads the length from a static shape ({readers[0]}), where it "
                    "would now find None. Read it from keras.ops.shape"
                )
            written = _written(function, tracker)
            inputs = [_within(lengths[0], function, leaves, padding) for leaves in inputs]
            runs = [_run(function, leaves, written, tracker) for leaves in inputs]
        except Untrimmable:
            raise
        except Exception as error:  # The untrimmed pass runs, so the length is the cause.
            raise Untrimmable(
                f"the step fails on another length: {levels.summary(error)}"
            ) from None
        are_apart = joins_lengths and _lengths_may_differ(
            lambda leaves: _run(function, leaves, written, tracker), function, inputs, padding
        )
        shapes = {
            n: [tuple(run.shapes[n].numpy().tolist()) for run in runs] for n in runs[0].shapes
        }
        values = {name: [run.values[name].numpy() for run in runs] for name in runs[0].values}
        observed = Observed(inputs[0][0].shape[0], lengths, shapes, values, bool(padding.length))
        walk = LengthWalk(observed)
        for n, value in padding.values.items():
            walk.flows[function.inputs[n].name] = LengthFlow({1: Axis(value)})
        added = _follow(walk, operations)

    powers = {key: _power(walk[tensor], name) for key, (name, tensor) in results.items()}
    can_compare = not any(draws.is_draw(op.type) for op in internals.operations(function.graph))
    is_coarse = any(t.dtype.size == 2 for op in operations for t in op.outputs if has_values(t))
    for key, short, full in zip(results, runs[0].results, runs[1].results, strict=True):
        short, full = np.asarray(short, float), np.asarray(full, float)
        near = (5e-2 if is_coarse else 1e-3) * np.abs(full).max(initial=0) + 1e-5
        scaled = short * (long / lengths[0]) ** powers[key]
        if can_compare and not np.allclose(scaled, full, 0, near, True):
            raise Untrimmable(f"{results[key][0]} changes with the padded length")
    outside = tapes.captures(function.graph)
    if any(id(outside.get(handle)) not in written for handle in added):
        raise Untrimmable("the step adds a value that depends on the padded length to a variable")
    found = LengthPowers(
        {key: power for key, power in powers.items() if power},
        [(written[id(outside[handle])], power) for handle, power in added.items()],
    )
    if not (walk.choices or walk.lookups):
        return LengthFinding(found, None, can_compare)
    if are_apart:  # They are padded to one length, which an example with no open position sees.
        raise Untrimmable("inputs with attention masks may have different lengths in one batch")
    try:
        leaves, sequence = function.inputs[: len(specs)], next(iter(padding.values))
        check = mask_check.build(walk, observed, leaves, sequence)
        with tf.device(tracker.group.host):  # On another number of rows than was observed.
            check(tf.ones([1], tf.int32), *(leaf[:1] for leaf in inputs[1]))
    except (Mixes, tf.errors.InvalidArgumentError):
        place = _place([*walk.choices, *walk.lookups][0].op)
        raise Untrimmable(f"a mask is not shown to follow from the data alone{place}") from None
    return LengthFinding(found, check, can_compare)


def of_objective(
    analysis: GraphAnalysis, leaves: Sequence[tf.Tensor]
) -> tuple[Nest, dict[Hashable, tuple[str, tf.Tensor]]]:
    """Traces an objective. Returns the model's outputs, and each term's total and weight."""
    objective, batch = analysis.objective, analysis.pipeline.format.assemble(leaves)
    with objective.without_statistics():
        outputs = objective.forward(batch, analysis.training)
        found = objective.score(batch, outputs, analysis.training, terms.rows_of(batch))
    # Terms that share a backward pass at the full length must share their weight at any.
    groups = [set(names) for names in gradients.by_divisor(found)]
    for names in (found.keys() & names for names in analysis.divisor_names):
        if names and not any(names <= group for group in groups):
            raise Untrimmable("the loss's terms are averaged over different things")
    for op in internals.operations(leaves[0].graph) if analysis.training else ():
        if custom_gradients.is_replaced(op.node_def):
            raise Untrimmable(f"a custom gradient is not shown to ignore the padding{_place(op)}")
    results: dict[Hashable, tuple[str, tf.Tensor]] = {}
    for name, term in found.items():
        subject = terms.subject(name, term.role)
        results |= {
            (name, "total"): (subject, term.total),
            (name, "weight"): (subject, term.weight),
        }
    return outputs, results


def of_terms(
    analysis: GraphAnalysis, leaves: Sequence[tf.Tensor]
) -> dict[Hashable, tuple[str, tf.Tensor]]:
    return of_objective(analysis, leaves)[1]


def _padded(
    sample: Sequence[tf.Tensor], padding: Padding, real: int, length: int
) -> list[tf.Tensor]:
    """Returns two examples of at most `real` positions, padded to `length`."""
    longest = np.argsort(-np.asarray(padding.real_lengths(sample)), kind="stable")
    leaves = [leaf.numpy()[np.resize(longest, 2)] for leaf in sample]
    for n, value in padding.values.items():
        leaves[n] = leaves[n][:, :length].copy()
        if value is not None:
            leaves[n][:, real:] = value
    return [tf.constant(array, leaf.dtype) for array, leaf in zip(leaves, sample, strict=True)]


def _within(
    length: int, function: ConcreteFunction, leaves: Sequence[tf.Tensor], padding: Padding
) -> list[tf.Tensor]:
    """Moves the positions that the data names, as for a masked language model, below `length`."""
    gathers = filter(gathers_positions, function.graph.get_operations())
    indices = [op.inputs[1] for op in gathers if op.inputs[0].shape[1:2].as_list() == [None]]
    naming = set(sources(indices, lambda op: op.type not in READS_NO_VALUES))
    return [
        leaf % length if function.inputs[n].op in naming and n not in padding.values else leaf
        for n, leaf in enumerate(leaves)
    ]


def _lengths_may_differ(
    run: Callable[[Sequence[tf.Tensor]], object],
    function: ConcreteFunction,
    inputs: Sequence[Sequence[tf.Tensor]],
    padding: Padding,
) -> bool:
    """Returns whether the pass runs with some of its sequences short, and the others long."""
    _, *others = [n for n in padding.values if is_used(function.inputs[n])] or [0]
    if len(others) > _MOST_SEQUENCES:
        return True
    sizes = range(1, len(others) + 1)
    for short in itertools.chain(*(itertools.combinations(others, size) for size in sizes)):
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            run([inputs[n not in short][n] for n in range(len(inputs[0]))])
            return True
    return False


def _written(
    function: tf.types.experimental.ConcreteFunction, tracker: VariableTracker
) -> dict[int, tf.Variable]:
    """Returns the variables that a function writes, by the `id` of their first copy's handle."""
    handles = {id(handle) for handle in internals.written_handles(function)}
    firsts = ((id(tracker.group.parts(v)[0].handle), v) for v in tracker.made)
    return {key: variable for key, variable in firsts if key in handles}


def _run(
    function: Callable[..., _Run],
    leaves: Sequence[tf.Tensor],
    written: Mapping[int, tf.Variable],
    tracker: VariableTracker,
) -> _Run:
    copies = [tracker.group.parts(variable)[0] for variable in written.values()]
    with restoring(copies), internals.without_grappler():
        return function(*leaves)


def _follow(walk: LengthWalk, operations: Sequence[tf.Operation]) -> dict[tf.Operation, int]:
    """Walks the graph and checks its writes. Returns the powers that are added to each handle."""
    powers: dict[tf.Operation, int] = {}
    for op in operations:
        walk.follow(op)
        for handle in tapes.resources(op)[1]:
            increment, name = _increment(op), "a metric or a layer's state"
            written = [increment] if increment is not None else op.inputs
            found = {_power(walk[t], name) for t in written if t.dtype != tf.resource} or {0}
            power = found.pop()
            is_scalable = increment is not None and increment.dtype.is_floating
            if found or powers.setdefault(handle.op, power) != power or (power and not is_scalable):
                raise Untrimmable(f"{name} depends on the padded length{_place(op)}")
            if power:  # It is scaled back only after the pass.
                walk.flows[handle.name] = LengthFlow(cause=op)
    return {handle: power for handle, power in powers.items() if power}


def _increment(op: tf.Operation) -> tf.Tensor | None:
    """Returns x if an op does `v += x` or `v = v + x`."""
    if op.type in ("AssignAddVariableOp", "AssignSubVariableOp"):
        return op.inputs[1]
    if op.type == "AssignVariableOp" and (total := _source(op.inputs[1])).type == "AddV2":
        read = _source(total.inputs[0])
        if read.type == "ReadVariableOp" and read.inputs[0] is op.inputs[0]:
            return total.inputs[1]
    return None


def _source(tensor: tf.Tensor) -> tf.Operation:
    return _source(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor.op


def _power(flow: LengthFlow, name: str) -> int:
    if flow.cause:
        raise Untrimmable(f"{name} is not shown to ignore the padding{_place(flow.cause)}")
    if flow.axes:
        raise Untrimmable(f"{name} has a value for each padded position")
    return flow.power


def _place(op: tf.Operation) -> str:
    line = blame.of_op(op)
    return f", from the op {op.name} on" + (f" ({line})" if line else "")
