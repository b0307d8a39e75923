"""Shows that a pass gives the same results when its examples' padding is trimmed.

The pass is traced with an unknown length, and run on two examples at two lengths. The graph must
show that the padding has no effect (length_flow.py), and the two runs must agree.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dist_train.compat import internals, tapes, variables
from dist_train.data.padding import Padding
from dist_train.inspection import blame, levels
from dist_train.inspection.length_flow import Axis, Flow, LengthWalk, Observed
from dist_train.model import marks
from dist_train.model.variable_tracker import VariableTracker

_OF_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "OnesLike", "ZerosLike")
Pass = Callable[[Sequence[tf.Tensor]], Mapping[Hashable, tuple[str, tf.Tensor]]]


class Untrimmable(Exception):
    """Trimming is not shown to be exact. The message is the reason."""


@dataclasses.dataclass(frozen=True)
class LengthPowers:
    """The power of the padded length that each result is proportional to, where that is not 0.

    A mean over all positions of a masked loss has the power -1, for example. Such a result is
    scaled back to what the full length would have given.

    Attributes:
        results: By the keys that the pass returned.
        variables: Each variable that the pass adds to, with the power of what it adds.
    """

    results: Mapping[Hashable, int] = dataclasses.field(default_factory=dict)
    variables: Sequence[tuple[tf.Variable, int]] = ()


class _Run(NamedTuple):
    results: list[tf.Tensor]
    shapes: dict[str, tf.Tensor]
    values: dict[str, tf.Tensor]


def prove(
    compute: Pass, sample: Sequence[tf.Tensor], padding: Padding, tracker: VariableTracker
) -> LengthPowers:
    """Raises `Untrimmable` unless the padded length is at most a factor in every result.

    Args:
        compute: Takes leaves, and returns each result under a key, with its name for messages.
        sample: The leaves of some examples.
    """
    long = sample[next(iter(padding.values))].shape[1]
    lengths = min(5, long - 1), long
    inputs = [_padded(sample, padding, lengths[0], length) for length in lengths]
    specs = [tf.TensorSpec(padding.shape(n, x.shape), x.dtype) for n, x in enumerate(inputs[0])]
    results: dict[Hashable, tuple[str, tf.Tensor]] = {}
    operations: list[tf.Operation] = []

    def observe(*leaves: tf.Tensor) -> _Run:
        with tapes.inlining_functions(), marks.recurrent_layers():
            results.update(compute(leaves))
        operations.extend(leaves[0].graph.get_operations())
        tensors = [t for op in operations for t in op.outputs if _has_values(t)]
        shapes = {t.name: tf.shape(t) for t in tensors if not t.shape.is_fully_defined()}
        return _Run([tensor for _, tensor in results.values()], shapes, _of_shapes(operations))

    with tracker.eagerly(tracker.group.host), tracker.closed(), variables.unpacked():
        try:
            function = tf.function(observe, autograph=False).get_concrete_function(*specs)
            written = _written(function, tracker)
            runs = [_run(function, leaves, written, tracker) for leaves in inputs]
        except Exception as error:  # The untrimmed pass runs, so the length is the cause.
            raise Untrimmable(
                f"the step fails on another length: {levels.summary(error)}"
            ) from None
        shapes = {
            n: [tuple(run.shapes[n].numpy().tolist()) for run in runs] for n in runs[0].shapes
        }
        values = {name: [run.values[name].numpy() for run in runs] for name in runs[0].values}
        walk = LengthWalk(Observed(lengths, shapes, values))
        for n, value in padding.values.items():
            walk.flows[function.inputs[n].name] = Flow({1: Axis(value)})
        added = _follow(walk, operations)

    powers = {key: _power(walk[tensor], name) for key, (name, tensor) in results.items()}
    is_coarse = any(t.dtype.size == 2 for op in operations for t in op.outputs if _has_values(t))
    for key, short, full in zip(results, runs[0].results, runs[1].results, strict=True):
        short, full = np.asarray(short, float), np.asarray(full, float)
        near = (5e-2 if is_coarse else 1e-3) * np.abs(full).max(initial=0) + 1e-5
        if not np.allclose(short * (long / lengths[0]) ** powers[key], full, 0, near, True):
            raise Untrimmable(f"{results[key][0]} changes with the padded length")
    outside = tapes.captures(function.graph)
    if any(id(outside.get(handle)) not in written for handle in added):
        raise Untrimmable("the step adds a value that depends on the padded length to a variable")
    return LengthPowers(
        {key: power for key, power in powers.items() if power},
        [(written[id(outside[handle])], power) for handle, power in added.items()],
    )


def _padded(
    sample: Sequence[tf.Tensor], padding: Padding, real: int, length: int
) -> list[tf.Tensor]:
    """Returns two examples of at most `real` positions, padded to `length`."""
    leaves = [leaf.numpy()[:2] for leaf in sample]
    for n, value in padding.values.items():
        leaves[n] = leaves[n][:, :length].copy()
        if value is not None:
            leaves[n][:, real:] = value
    return [tf.constant(array, leaf.dtype) for array, leaf in zip(leaves, sample, strict=True)]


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
    before = [copy.read_value() for copy in copies]
    try:
        with internals.without_grappler():
            return function(*leaves)
    finally:
        for copy, value in zip(copies, before, strict=True):
            copy.assign(value)


def _has_values(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool)


def _of_shapes(operations: Sequence[tf.Operation]) -> dict[str, tf.Tensor]:
    """Returns the tensors that are computed from constants and shapes alone, by name."""
    found: dict[str, tf.Tensor] = {}
    for op in operations:
        is_pure = op.type != "Placeholder" and not op.op_def.is_stateful
        if op.type in _OF_SHAPES or (is_pure and all(t.name in found for t in op.inputs)):
            found |= {tensor.name: tensor for tensor in op.outputs if _has_values(tensor)}
    return found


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
                walk.flows[handle.name] = Flow(cause=op)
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


def _power(flow: Flow, name: str) -> int:
    if flow.cause:
        raise Untrimmable(f"{name} is not shown to ignore the padding{_place(flow.cause)}")
    if flow.axes:
        raise Untrimmable(f"{name} has a value for each padded position")
    return flow.power


def _place(op: tf.Operation) -> str:
    line = blame.of_op(op)
    return f", from the op {op.name} on" + (f" ({line})" if line else "")
