"""Follows the positions of a sequence through a graph, to show that its padding has no effect.

An example's *head* is its real positions, and its *tail* is the padding after them. For each tensor
the walk shows that the head is the same for any padded length, and notes the tail's value where
that is known. An op may combine positions only if the tail holds its identity: 0 for a sum, and a
large negative number for a softmax. An op with no rule here is taken to depend on the length.
"""

import dataclasses
import inspect
import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from dist_train.compat import draws, kernels
from dist_train.inspection import operations
from dist_train.inspection.length_sizes import is_settled
from dist_train.inspection.operations import Algebra
from dist_train.inspection.rows import Mixes, require, slice_entry
from dist_train.model import marks
from dist_train.step import lookups

MASKED = 1e4  # A logit this far below the others has a probability of 0.
_REDUCTIONS = {"Sum", "Mean", "Max", "Min", "Prod", "Any", "All", "ArgMax", "ArgMin"}
_IDENTITIES = {"Sum": 0, "Mean": 0, "Any": 0, "All": 1, "Prod": 1}
_MOVES = {"Squeeze", "ExpandDims", "Pack", "Unpack", "ConcatV2", "Split", "SplitV"}
_PRODUCTS = {"Mul", "MulNoNan", "LogicalAnd"}
_QUOTIENTS = {"RealDiv", "Div", "DivNoNan"}
_SPREADS = {"BroadcastTo": 0, "Tile": 0, "Fill": 1}  # The input that each of them repeats.


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis of positions. Its index i is at position (i // step) % length.

    Attributes:
        tail: The value in its tail, wherever all other such axes are in their head.
    """

    tail: float | None = None
    step: int = 1


@dataclasses.dataclass(frozen=True)
class LengthFlow:
    """What is known of one tensor.

    Attributes:
        power: The head is proportional to this power of the padded length, as a mean is to -1.
        value: The value of every entry, if there is one.
        cause: If the head depends on the length in any other way, the first op where it does.
        is_size: Whether it then comes from shapes alone, and so may still serve as a shape.
    """

    axes: Mapping[int, Axis] = dataclasses.field(default_factory=dict)
    power: int = 0
    value: float | None = None
    cause: tf.Operation | None = None
    is_size: bool = False

    @property
    def is_invariant(self) -> bool:
        return not (self.axes or self.power or self.cause)


@dataclasses.dataclass(frozen=True)
class Observed:
    """Two runs of the graph, on the same examples padded to a short and a long length.

    Attributes:
        shapes: Of each tensor whose shape the trace does not give, by name.
        values: Of each tensor that is computed from constants and shapes alone, by name.
        is_longest: Whether no batch is longer than the long run.
    """

    rows: int
    lengths: tuple[int, int]
    shapes: Mapping[str, Sequence[tuple[int, ...]]]
    values: Mapping[str, Sequence[np.ndarray]]
    is_longest: bool


@dataclasses.dataclass(frozen=True)
class Choice:
    """A softmax or an extreme over positions, which ignores its masked tail only if some position
    of the head is not masked as well. That depends on the data, so mask_check.py checks it.

    Attributes:
        scores: Of shape [rows, ...]. They are masked by a large value whose sign is not `sign`.
        axis: The axis of positions that is chosen among.
        others: The other axes of positions, such as that of attention's queries.
    """

    op: tf.Operation
    scores: tf.Tensor
    sign: int
    axis: int
    others: tuple[int, ...]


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


class LengthWalk:
    """One pass over a traced graph.

    Attributes:
        flows: By the tensor's name. Set those of the graph's inputs before calling `follow`.
        choices: What the flows assume of the data's masks.
        lookups: The indices by which positions are gathered. They are assumed to lie in the head.
    """

    def __init__(self, observed: Observed) -> None:
        self._seen = observed
        self.flows: dict[str, LengthFlow] = {}
        self.choices: list[Choice] = []
        self.lookups: list[tf.Tensor] = []

    def __getitem__(self, tensor: tf.Tensor) -> LengthFlow:
        return self.flows.get(tensor.name, LengthFlow())

    def follow(self, op: tf.Operation) -> None:
        for output in op.outputs if op.inputs or op.type == "Const" else ():
            try:
                flow = self._flow(op, output)
                require(flow.cause or sorted(flow.axes) == self._varying(output))
            except Mixes:
                flow = LengthFlow(cause=op)
            self.flows[output.name] = flow

    def _flow(self, op: tf.Operation, output: tf.Tensor) -> LengthFlow:
        given, name = [self[tensor] for tensor in op.inputs], op.name.rpartition("/")[2]
        if op.type == "IdentityN" and name.startswith(marks.STEPS) and not output.value_index:
            return self._recurrent(op, given[1:], is_masked=name.startswith(marks.MASKED_STEPS))
        if op.type == "IdentityN":
            return given[output.value_index]
        if gathers_positions(op) and list(given[0].axes) == [1]:
            return self._looked_up(op.inputs[0], lookups.as_given(op.inputs[1]))
        for flow in (flow for flow in given if flow.cause and not flow.is_size):
            return LengthFlow(cause=flow.cause)
        if output.name in self._seen.values:
            return self._measured(op, output)
        if op.type not in _SPREADS and all(flow.is_invariant for flow in given):
            return LengthFlow()

        if draws.is_draw(op.type):  # Its values are unknown, and alike for any length.
            require(all(self[t].is_invariant for name, t in kernels.inputs(op) if name != "shape"))
            # A draw that the examples share would differ between pieces of different lengths.
            require(not self._varying(output) or self.shapes(output)[0][0] == self._seen.rows)
            return LengthFlow(dict.fromkeys(self._varying(output), Axis()))
        rule = operations.RULES.get(op.type)
        positions = range(len(given))[rule.values if rule else slice(None)]
        positions = range(1, 2) if op.type == "Fill" else positions
        require(not any(flow.axes for n, flow in enumerate(given) if n not in positions))
        values = [op.inputs[n] for n in positions]
        for flow in (self[tensor] for tensor in values if self[tensor].cause):
            return LengthFlow(cause=flow.cause)
        if op.type in operations.ELEMENTWISE or op.type in _SPREADS:
            return self._elementwise(op, values, output)
        if op.type in ("GatherV2", "ResourceGather"):
            return self._gathered(op, output)
        if op.type == "Einsum" or "MatMul" in op.type:
            return self._contracted(op, output)
        require(rule)
        if op.type in ("Reshape", "Slice", "StridedSlice"):
            return (self._reshaped if op.type == "Reshape" else self._sliced)(op, output)
        require(all(flow.is_invariant for n, flow in enumerate(given) if n not in positions))
        if op.type in _REDUCTIONS:
            return self._reduced(op, output)
        if op.type == "Transpose":
            order, axes = self._numbers(op.inputs[1]), given[0].axes
            return LengthFlow({order.index(n): axis for n, axis in axes.items()}, given[0].power)
        if op.type in ("Softmax", "LogSoftmax") and output.shape.rank - 1 in given[0].axes:
            return self._softmax(op, output)
        return self._along_other_axes(op, values, output)

    def _measured(self, op: tf.Operation, output: tf.Tensor) -> LengthFlow:
        """Compares the two values of a tensor that comes from constants and shapes."""
        seen = self._seen
        given = seen.values, seen.lengths, seen.is_longest
        require(is_settled(op, output, *given, lambda t: bool(self[t].power or self[t].cause)))
        short, long = (np.asarray(value, float) for value in seen.values[output.name])
        axes, size = self._varying(output, is_checked=False), LengthFlow(cause=op, is_size=True)
        if any((short.shape[n], long.shape[n]) != self._seen.lengths for n in axes):
            return size
        if not axes and not np.array_equal(short, long, equal_nan=True):
            ratio = self._seen.lengths[1] / self._seen.lengths[0]
            powers = (p for p in (1, -1, 2, -2) if np.allclose(short * ratio**p, long, atol=0))
            return next((LengthFlow(power=power) for power in powers), size)
        if axes and not np.allclose(short, long[tuple(map(slice, short.shape))], atol=1e-6):
            return size
        index, found = np.indices(long.shape, sparse=True), {}
        for n in axes:  # As in a causal mask: the entries that lie after every other position.
            is_after = np.broadcast_to(index[n] > 0, long.shape)
            for other in set(axes) - {n}:
                is_after = is_after & (index[n] > index[other])
            found[n] = Axis(_only_value(long[is_after]))
        return LengthFlow(found, value=_only_value(long))

    def _elementwise(
        self, op: tf.Operation, inputs: Sequence[tf.Tensor], output: tf.Tensor
    ) -> LengthFlow:
        flows, axes = [self[tensor] for tensor in inputs], {}
        require(all(tensor.shape.rank is not None for tensor in (*inputs, output)))
        power = _power(op, flows)
        for n in self._varying(output):
            own = [(n - output.shape.rank + t.shape.rank, t) for t in inputs]
            along = [self[tensor].axes.get(axis) for axis, tensor in own]
            sizes = (self.shapes(t)[0][axis] for axis, t in own if axis >= 0)
            require(any(along) or all(size == 1 for size in sizes))
            step, *others = {axis.step for axis in along if axis} or {1}
            require(not others)
            tails = [axis.tail if axis else f.value for axis, f in zip(along, flows, strict=True)]
            tail = _fold(op, tails)
            axes[n] = Axis(None if power and tail else tail, step)
        return LengthFlow(axes, power, None if power else _fold(op, [flow.value for flow in flows]))

    def _reshaped(self, op: tf.Operation, output: tf.Tensor) -> LengthFlow:
        flow, axes = self[op.inputs[0]], {}
        runs = self.shapes(op.inputs[0]), self.shapes(output), self._seen.lengths
        for n, axis in flow.axes.items():
            places = set()
            for before, after, length in zip(*runs, strict=True):
                stride = axis.step * math.prod(before[n + 1 :])  # In the flat tensor.
                new = next((m for m in self._varying(output) if _holds(after, m, stride)), None)
                require(new is not None and math.prod(after[new:]) % (stride * length) == 0)
                places.add((new or 0, stride // math.prod(after[(new or 0) + 1 :])))
            new_axis, step = places.pop()
            require(not places and new_axis not in axes)
            axes[new_axis] = Axis(axis.tail, step)
        return LengthFlow(axes, flow.power)

    def _sliced(self, op: tf.Operation, output: tf.Tensor) -> LengthFlow:
        flow = self[op.inputs[0]]
        require(self[op.inputs[1]].is_invariant)  # Where it begins.
        require(op.type == "Slice" or set(self._numbers(op.inputs[3])) == {1})
        if not flow.axes:  # The first rows of a table of positions.
            begin, axes = self._numbers(op.inputs[1]), self._varying(output)
            sizes = {tuple(shape[n] for shape in self.shapes(output)) for n in axes}
            require(min(begin) >= 0 and sizes <= {self._seen.lengths})
            return LengthFlow(dict.fromkeys(axes, Axis()), flow.power)
        # A slice from the end may keep all of these lengths, and not of others.
        for n in flow.axes:
            entry = n if op.type == "Slice" else slice_entry(op, op.inputs[0].shape.rank, n)
            require(entry is None or self._numbers(op.inputs[1])[entry] == 0)
            # A fixed end may lie beyond both of these lengths, and not beyond a later one.
            if entry is not None and op.type == "StridedSlice" and self._varying(output):
                require(op.inputs[2].name in self._seen.values)
                ends = [np.ravel(each)[entry] for each in self._seen.values[op.inputs[2].name]]
                is_open = op.get_attr("end_mask") >> entry & 1
                require(is_open or self._seen.is_longest or ends[0] != ends[1])
        if op.type == "StridedSlice" and len(flow.axes) == 1 and not self._varying(output):
            begin, end = self._numbers(op.inputs[1]), self._numbers(op.inputs[2])
            require(not any(begin) and set(end) <= {0, 1})  # The first position is always real.
            return LengthFlow(power=flow.power)
        return LengthFlow(self._aligned(op.inputs[0], output), flow.power)

    def _reduced(self, op: tf.Operation, output: tf.Tensor) -> LengthFlow:
        flow, rank = self[op.inputs[0]], op.inputs[0].shape.rank
        require(op.type in ("Sum", "Mean") or not flow.power)
        reduced = {n % rank for n in self._numbers(op.inputs[1])}
        over = [flow.axes[n].tail for n in reduced & flow.axes.keys()]
        require(len(over) < 2 and all(_is_identity(op.type, tail) for tail in over))
        for n in reduced & flow.axes.keys() if op.type not in _IDENTITIES else ():
            self._note_choice(op, n, 1 if op.type.endswith("Max") else -1)
        axes, keeps_rank = {}, output.shape.rank == rank
        for n, axis in ((n, axis) for n, axis in flow.axes.items() if n not in reduced):
            stays = op.type in ("Mean", "Max", "Min", "Any", "All")
            stays |= op.type == "Sum" and axis.tail == 0
            new = n if keeps_rank else n - sum(other < n for other in reduced)
            axes[new] = Axis(axis.tail if stays and not over else None, axis.step)
        return LengthFlow(axes, flow.power - len(over) * (op.type == "Mean"))

    def _softmax(self, op: tf.Operation, output: tf.Tensor) -> LengthFlow:
        flow, last = self[op.inputs[0]], output.shape.rank - 1
        require(not flow.power and _is_identity("Max", flow.axes[last].tail))
        self._note_choice(op, last, 1)
        tails = {last: 0.0 if op.type == "Softmax" else None}
        return LengthFlow({n: Axis(tails.get(n), axis.step) for n, axis in flow.axes.items()})

    def _note_choice(self, op: tf.Operation, axis: int, sign: int) -> None:
        scores, axes = op.inputs[0], self[op.inputs[0]].axes
        shape = self.shapes(scores)[0]
        require(
            shape[0] == self._seen.rows and all(shape[n] == self._seen.lengths[0] for n in axes)
        )
        self.choices.append(Choice(op, scores, sign, axis, tuple(sorted(axes.keys() - {axis}))))

    def _contracted(self, op: tf.Operation, output: tf.Tensor) -> LengthFlow:
        *of_inputs, of_output = _subscripts(op)
        by_letter: dict[str | int, list[Axis]] = {}
        for letters, tensor in zip(of_inputs, op.inputs, strict=True):
            for n, axis in self[tensor].axes.items():
                by_letter.setdefault(letters[n], []).append(axis)
        summed, axes = by_letter.keys() - set(of_output), {}
        require(len(summed) < 2)
        for letter, found in by_letter.items():
            is_zero = any(axis.tail == 0 for axis in found)
            require(len({axis.step for axis in found}) == 1 and (is_zero or letter not in summed))
            if letter not in summed:
                tail = 0.0 if is_zero and not summed else None
                axes[of_output.index(letter)] = Axis(tail, found[0].step)
        return LengthFlow(axes, sum(self[tensor].power for tensor in op.inputs))

    def _looked_up(self, table: tf.Tensor, indices: tf.Tensor) -> LengthFlow:
        require(self[indices].is_invariant)
        require(self.shapes(table)[0][:2] == (self._seen.rows, self._seen.lengths[0]))
        self.lookups.append(indices)
        return LengthFlow(power=self[table].power)

    def _gathered(self, op: tf.Operation, output: tf.Tensor) -> LengthFlow:
        table, indices = op.inputs[:2]
        require(not self[indices].power)
        if self[table].axes:
            require(self._numbers(op.inputs[2])[0] % table.shape.rank not in self[table].axes)
        found = [
            self._aligned(t, output, keeps_tail=False) for t in (table, indices) if self[t].axes
        ]
        require(found and found[0] == found[-1])
        return LengthFlow(found[0], self[table].power)

    def _along_other_axes(
        self, op: tf.Operation, inputs: Sequence[tf.Tensor], output: tf.Tensor
    ) -> LengthFlow:
        """Handles an op that leaves each position where it is, as far as its rule shows."""
        rule, found = operations.RULES[op.type], []
        acted = list(rule.acts_on)
        if rule.axis_input is not None:
            acted += self._numbers(op.inputs[rule.axis_input])
        for tensor in (tensor for tensor in inputs if self[tensor].axes):
            axes = self[tensor].axes.keys()
            for n in axes & {n % tensor.shape.rank for n in acted}:
                # A running sum never reaches back from the tail, unless the next example's
                # positions follow on the same axis.
                size = self[tensor].axes[n].step * self._seen.lengths[0]
                require(op.type == "Cumsum" and not op.get_attr("reverse"))
                require(self.shapes(tensor)[0][n] == size)
            require(not rule.leading or axes == {0})
            found.append(self._aligned(tensor, output, op.type in _MOVES and len(inputs) == 1))
        require(all(axes == found[0] for axes in found))
        return LengthFlow(
            found[0] if found else {}, _power(op, [self[tensor] for tensor in inputs])
        )

    def _recurrent(
        self, op: tf.Operation, given: Sequence[LengthFlow], is_masked: bool
    ) -> LengthFlow:
        """Handles the mark on a stock recurrent layer's output."""
        for flow in (flow for flow in given if flow.cause):
            return LengthFlow(cause=flow.cause)
        require(not any(flow.power for flow in given))
        require(not is_masked or given[-1].axes in ({}, {1: Axis(0.0)}))
        require(all(flow.axes.keys() <= {1} for flow in given))
        require(given[0].axes or not any(flow.axes for flow in given))
        require(not is_masked or bool(given[0].axes) == bool(given[-1].axes))
        return LengthFlow(dict.fromkeys(self._varying(op.outputs[0]), Axis()))

    def _aligned(
        self, tensor: tf.Tensor, output: tf.Tensor, keeps_tail: bool = True
    ) -> dict[int, Axis]:
        """Matches the axes of positions in an input and an output, which keep order and size."""
        axes, after = self[tensor].axes, self._varying(output)
        sizes = [self.shapes(tensor)[0][n] for n in sorted(axes)]
        require(sizes == [self.shapes(output)[0][n] for n in after])
        return {
            new: axes[n] if keeps_tail else Axis(step=axes[n].step)
            for n, new in zip(sorted(axes), after, strict=True)
        }

    def shapes(self, tensor: tf.Tensor) -> Sequence[tuple[int, ...]]:
        static = tuple(tensor.shape) if tensor.shape.rank else ()
        return self._seen.shapes.get(tensor.name, [static] * 2)

    def _varying(self, tensor: tf.Tensor, is_checked: bool = True) -> list[int]:
        """Returns the axes whose size depends on the length, which must be proportional to it."""
        (short, long), lengths = self.shapes(tensor), self._seen.lengths
        require(len(short) == len(long))
        axes = [n for n in range(len(short)) if short[n] != long[n]]
        require(not is_checked or all(short[n] * lengths[1] == long[n] * lengths[0] for n in axes))
        return axes

    def _numbers(self, tensor: tf.Tensor) -> list[int]:
        require(tensor.name in self._seen.values and self[tensor].is_invariant)
        return list(np.ravel(self._seen.values[tensor.name][0]).tolist())


def gathers_positions(op: tf.Operation) -> bool:
    """Returns whether an op takes each example's own indices along its second axis."""
    is_by_example = op.type == "GatherV2" and op.get_attr("batch_dims") == 1
    return bool(is_by_example and tf.get_static_value(op.inputs[2]) == 1)


def _holds(shape: Sequence[int], axis: int, stride: int) -> bool:
    """Returns whether a step of `stride` in the flat tensor is a whole number along `axis`."""
    return stride % math.prod(shape[axis + 1 :]) == 0 and stride < math.prod(shape[axis:])


def _only_value(values: np.ndarray) -> float | None:
    return float(values.flat[0]) if values.size and (values == values.flat[0]).all() else None


def _is_identity(reduction: str, tail: float | None) -> bool:
    if tail is None or reduction in _IDENTITIES:
        return tail is not None and tail == _IDENTITIES[reduction]
    return tail <= -MASKED if reduction.endswith("Max") else tail >= MASKED


def _power(op: tf.Operation, flows: Sequence[LengthFlow]) -> int:
    powers, rule = [flow.power for flow in flows], operations.RULES.get(op.type)
    if op.type == "SelectV2":
        require(not powers[0])
        flows = flows[1:]
    elif op.type == "Fill" or (rule and rule.algebra is Algebra.PRODUCT):
        return sum(powers)
    elif op.type in _QUOTIENTS:
        return powers[0] - powers[1]
    elif not rule or rule.algebra is not Algebra.SUM:
        require(not any(powers))
    power, *others = {flow.power for flow in flows if flow.value != 0} or {0}
    require(not others)
    return power


def _fold(op: tf.Operation, values: Sequence[float | None]) -> float | None:
    """Returns an elementwise op's result on numbers. `None` is any number of a moderate size."""
    first, last = values[0], values[-1]
    if op.type in _SPREADS or op.type in ("Identity", "EnsureShape", "StopGradient"):
        return first
    if op.type == "SelectV2":
        return (last if values[1] == last else None) if first is None else values[1 + (not first)]
    if (op.type in _PRODUCTS and 0 in values) or (op.type in _QUOTIENTS and first == 0):
        return 0.0
    if any(math.isinf(value or 0) for value in values) and op.type in _PRODUCTS | _QUOTIENTS:
        return None  # A mask's size is not known well enough to be scaled.
    if None not in values:
        function = getattr(tf.raw_ops, op.type)
        names = list(inspect.signature(function).parameters)
        numbers = [tf.cast(v, t.dtype) for v, t in zip(values, op.inputs, strict=True)]
        options = {name: op.get_attr(name) for name in names if name in op.node_def.attr}
        is_plain = op.type not in ("BiasAdd", "AddN")
        given = dict(zip(names, numbers, strict=False))
        return float(function(**given, **options) if is_plain else sum(numbers))
    if op.type in ("Add", "AddV2", "Sub"):
        total = (first or 0) + (last or 0) * (-1 if op.type == "Sub" else 1)
        return -math.inf if total <= -MASKED else None
    return 1.0 if op.type == "LogicalOr" and 1 in values else None


def _subscripts(op: tf.Operation) -> list[list[str | int]]:
    """Names the axes of a product's inputs and output, as an einsum would."""
    if op.type == "Einsum":
        texts = op.get_attr("equation").decode().replace("->", ",").split(",")
    else:
        flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        first, second = map(op.get_attr, flags)
        texts = ["...ji" if first else "...ij", "...kj" if second else "...jk", "...ik"]
    found: list[list[str | int]] = []
    for text, tensor in zip(texts, [*op.inputs, op.outputs[0]], strict=True):
        before, _, after = text.partition("...")
        require(tensor.shape.rank is not None)
        found.append([*before, *range(len(before) + len(after) - tensor.shape.rank, 0), *after])
    return found
