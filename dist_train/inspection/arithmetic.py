"""Works out the `Flow` of an op's outputs from those of its inputs, for ops that call no graph."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable

import numpy as np
import tensorflow as tf

from dist_train.compat import static_shapes
from dist_train.inspection import flows as scales
from dist_train.inspection.flows import CONSTANT, COUNT, ONE, SOME_SUM, UPSTREAM, Flow, Kind, Scale
from dist_train.inspection.operations import (
    COPIES,
    FILLS,
    ON_SIZES,
    READS_NO_VALUES,
    RULES,
    TAKES_SIZES,
    Algebra,
    Rule,
    rounds,
)
from dist_train.inspection.rows import Mixes, Rows, is_selection, require

NEAR = 3  # A whole number this close to the number of examples is computed from it.
_GUARD = 1e-5  # A constant up to this size that is added to a divisor only guards against 0.
_FLOORED = "a floor under a sum"  # Such a sum serves as a divisor, and as nothing else.
_MOST_SIZES = 16  # A longer constant is not a shape.
_EXTREMES = {"Max": Kind.MAX, "Maximum": Kind.MAX, "Min": Kind.MIN, "Minimum": Kind.MIN}
# How many of an op's first inputs make its result 0 where they are 0.
_FACTORS = dict.fromkeys(("Mul", "MulNoNan", "LogicalAnd", "GatherV2"), 2)
_FACTORS |= dict.fromkeys(("RealDiv", "DivNoNan", "Sum", "Mean", "Neg", "BroadcastTo", "Where"), 1)
_LOOKUPS = ("GatherV2", "ResourceGather", "GatherNd", "ResourceGatherNd")
# For each op that adds rows into bins: the inputs that hold the bins, and the values.
_INTO_BINS = {
    "UnsortedSegmentSum": (1, 0),
    "ScatterNd": (0, 1),
    "Bincount": (0, 2),
    "DenseBincount": (0, 2),
    "HistogramFixedWidth": (0, 2),
}


class Arithmetic:
    """Each method raises `Mixes` where it cannot show how an output depends on the examples.

    Args:
        constants: The numbers in a trace for another batch size. Python has computed any other
            from the batch's size.
    """

    def __init__(
        self,
        rows: Rows,
        is_differentiable: Callable[[tf.Tensor], bool],
        constants: Collection[float] | None,
    ) -> None:
        self._constants = constants
        self._counted: set[Hashable] = {COUNT}  # The sums that cannot be negative.
        self._rows, self._is_differentiable = rows, is_differentiable
        self._trained_sums: set[Hashable] = set()
        self._names: dict[Hashable, int] = {}
        self._name_of: dict[Hashable, int] = {}

    def flow(self, op: tf.Operation, given: list[Flow], output: tf.Tensor) -> Flow:
        kinds = {flow.kind for flow in given}
        if op.type in READS_NO_VALUES:
            return self._of_shape(op, given[output.value_index], output)
        require(Kind.MIXED not in kinds)
        if kinds & {Kind.MAX, Kind.MIN}:
            return self._of_extremes(op, given)
        if Kind.EXAMPLE in kinds:
            require(all(flow.is_constant or flow.kind is Kind.EXAMPLE for flow in given))
            return Flow(Kind.EXAMPLE)
        if kinds <= {Kind.SHARED} and (found := self._without_examples(op, given, output)):
            return found
        if op.type == "StopGradient" and given[0].kind in (Kind.SHARED, Kind.ROWS):
            scale = frozenset((self._stopped(s), power) for s, power in given[0].scale)
            given = [dataclasses.replace(given[0], scale=scale)]
        if op.type in _LOOKUPS:
            return self._looked_up(op, given, output)
        if op.type == "Where":
            return self._selected(op, given[0])
        if op.type in _INTO_BINS:
            return self._binned(op, given, output)
        if op.type in ("Select", "SelectV2"):
            require(not given[0].scale)
            given = [dataclasses.replace(given[0], is_zero=True), *given[1:]]
            return self._by_rule(op, Rule(Algebra.SUM), given, output)
        require(op.type in RULES)
        if kinds & {Kind.POSITIONS, Kind.COORDINATES}:
            return self._of_positions(op, given, output)
        return self._by_rule(op, RULES[op.type], given, output)

    def name(self, tensor: tf.Tensor) -> int:
        """Returns a number that is equal for tensors which are computed in the same way."""
        waiting = [tensor]
        while waiting:
            op = (top := waiting[-1]).op
            inputs = list(op.inputs[:1] if op.type in COPIES and not rounds(op) else op.inputs)
            if missing := [each for each in inputs if each.ref() not in self._name_of]:
                waiting += missing
                continue
            names = tuple(self._name_of[each.ref()] for each in inputs)
            if op.type in COPIES and not rounds(op):
                if op.type == "StopGradient" and self._is_differentiable(op.inputs[0]):
                    names = (self._names.setdefault((op.type, names[0]), len(self._names)),)
                self._name_of[waiting.pop().ref()] = names[0]
                continue
            is_opaque = op.op_def.is_stateful or op.type == "Placeholder"
            attributes = () if is_opaque else sorted(op.node_def.attr.items())
            settings = tuple(v.SerializeToString() for k, v in attributes if k[0] != "_")
            key = top.ref() if is_opaque else (op.type, top.value_index, names, settings)
            self._name_of[waiting.pop().ref()] = self._names.setdefault(key, len(self._names))
        return self._name_of[tensor.ref()]

    def _stopped(self, symbol: Hashable) -> Hashable:
        """Renames a sum whose gradient is stopped, since the two cancel only in value."""
        if symbol not in self._trained_sums:
            return symbol
        return self._names.setdefault(("StopGradient", symbol), len(self._names))

    def _by_rule(self, op: tf.Operation, rule: Rule, given: list[Flow], output: tf.Tensor) -> Flow:
        every = list(zip(op.inputs, given, strict=True))
        values = every[rule.values]
        settings = [flow for n, flow in enumerate(given) if n not in range(len(given))[rule.values]]
        require(all(flow.kind is Kind.SHARED for flow in settings))
        require(op.type in TAKES_SIZES or all(flow.is_constant for flow in settings))
        rows = [(tensor, flow) for tensor, flow in values if flow.kind is Kind.ROWS]
        require(all(flow.kind in (Kind.SHARED, Kind.ROWS) for _, flow in values))
        algebra = Algebra.NONLINEAR if op.type == "Cast" and rounds(op) else rule.algebra
        is_zero = algebra is not Algebra.NONLINEAR and all(flow.is_zero for _, flow in values)
        self._check_cancelling(algebra, values)
        if not rows:
            scale = self._shared_scale(op, algebra, values)
            kind = Kind.ROWS if self._rows.axes(output) and op.type in FILLS else Kind.SHARED
            require(kind is Kind.ROWS or not self._rows.axes(output))
            return Flow(kind, scale, is_zero=is_zero)
        drops_factor = op.type == "Sign" and all(
            symbol in self._counted and self._vanishes_with(symbol, op.inputs)
            for symbol in dict(given[0].scale)
        )
        scale = ONE if drops_factor else self._scale(algebra, [flow for _, flow in values])
        require(SOME_SUM not in dict(scale))
        if not self._rows.has_none(output):
            layout = self._rows.layout_after(op, rule, rows, output)
            return Flow(Kind.ROWS, scale, layout, is_zero=is_zero)
        if op.type in ("Max", "Min"):
            return Flow(_EXTREMES[op.type], cause=op)
        require(rule.adds_up)
        layout = self._rows.common_layout([flow for _, flow in rows])
        if op.type == "Einsum":
            self._rows.check_same_subscript(op, rows)
        if op.type == "Mean":
            scale = scales.product(scale, scales.power(_count_of(layout), -1))
        is_one_number = op.type in ("Sum", "Mean") and output.shape.num_elements() == 1
        symbol: Hashable = self.name(op.inputs[0]) if is_one_number else SOME_SUM
        if is_one_number and _is_filled(op.inputs[0]):
            symbol = COUNT
        elif is_one_number and self._is_differentiable(op.inputs[0]):
            self._trained_sums.add(symbol)
        elif is_one_number and _counts(op.inputs[0]):
            self._counted.add(symbol)
        return Flow(Kind.SHARED, scales.product(scale, scales.power(symbol)), cause=op)

    def _check_cancelling(self, algebra: Algebra, values: list[tuple[tf.Tensor, Flow]]) -> None:
        """Raises `Mixes` if a sum cancels that may be 0 in a piece, unless the result is 0 too."""
        if algebra not in (Algebra.PRODUCT, Algebra.QUOTIENT):
            return
        factors = [flow.scale for _, flow in values]
        if algebra is Algebra.QUOTIENT:
            factors[1] = scales.inverse(factors[1])
        above, below = (
            {s for f in factors for s, power in f if power * sign > 0} for sign in (1, -1)
        )
        for symbol in above & below - {UPSTREAM, _FLOORED, *self._trained_sums}:
            require(self._vanishes_with(symbol, [tensor for tensor, _ in values]))

    def _vanishes_with(self, symbol: Hashable, factors: Iterable[tf.Tensor]) -> bool:
        """Returns whether a product is 0 in any piece in which the sum `symbol` has only zeros."""
        seen, waiting = set(), list(factors)
        while waiting and symbol != COUNT:
            if self.name(tensor := waiting.pop()) == symbol:
                return True
            op = tensor.op
            is_that_sum = op.type in ("Sum", "Mean") and self.name(op.inputs[0]) == symbol
            if op not in seen and not (is_that_sum and tensor.shape.num_elements() == 1):
                seen.add(op)
                waiting += _factors(op)
        return symbol == COUNT

    def _scale(self, algebra: Algebra, given: list[Flow]) -> Scale:
        factors = [flow.scale for flow in given]
        if algebra is Algebra.QUOTIENT:
            require(SOME_SUM not in dict(factors[1]))
            require(given[1].kind is Kind.ROWS or not given[1].is_zero)
            return scales.product(factors[0], scales.inverse(factors[1] - scales.power(_FLOORED)))
        if algebra is Algebra.PRODUCT:
            return scales.product(*factors)
        first, *others = {flow.scale for flow in given if not flow.is_zero} or [ONE]
        require(not others and (algebra is Algebra.SUM or not first))
        return first

    def _shared_scale(
        self, op: tf.Operation, algebra: Algebra, values: list[tuple[tf.Tensor, Flow]]
    ) -> Scale:
        real = [(t, f) for t, f in values if not f.is_zero and not self._is_guard(op, t, f, values)]
        if algebra is Algebra.SUM or op.type == "Maximum":
            if len(real) == 1 and op.outputs[0].shape.num_elements() == 1:
                require(algebra is Algebra.SUM or not any(f.is_zero for _, f in values))
                floor = ONE if algebra is Algebra.SUM else scales.power(_FLOORED)
                return scales.product(real[0][1].scale, floor)
            require(algebra is Algebra.SUM)
            scale = scales.added({flow.scale for _, flow in real} or {ONE})
        else:
            scale = self._scale(algebra, [flow for _, flow in values])
            # Only a factor that is one number leaves it known which sum a tensor holds.
            if op.outputs[0].shape.num_elements() != 1 and scales.sums_in(scale):
                scale = scales.anonymous(scale)
        if scale is None:
            raise Mixes
        return scale

    def _is_guard(
        self, op: tf.Operation, tensor: tf.Tensor, flow: Flow, values: list[tuple[tf.Tensor, Flow]]
    ) -> bool:
        """Returns whether a constant only keeps a count that it is combined with from being 0."""
        if not flow.is_constant or (value := _small_value(tensor)) is None or value.size != 1:
            return False
        if any(UPSTREAM in dict(each.scale) for _, each in values):
            return False
        is_count = all(each is tensor or _counts(each) for each, _ in values)
        return bool(0 < value <= (1 if op.type == "Maximum" and is_count else _GUARD))

    def _without_examples(
        self, op: tf.Operation, given: list[Flow], output: tf.Tensor
    ) -> Flow | None:
        """Returns the flow of an output of shared inputs, or `None` if a rule must tell."""
        found = {flow.scale for flow in given} - {ONE}
        has_rows = bool(self._rows.axes(output))
        if op.type == "Const" and has_rows:
            value = tf.get_static_value(output)
            first = np.take(value, [0], self._rows.axis(output, None))
            require((value == first).all())
            return dataclasses.replace(self._of_value(np.ravel(first)[:1], first), kind=Kind.ROWS)
        if op.type == "Range" and has_rows:
            start, _, step = map(_small_value, op.inputs)
            require(start == 0 and step == 1 and output.shape[0] == self._rows.count)
            return Flow(Kind.POSITIONS, layout=1, extent=self._rows.count)
        if op.type in FILLS and op.type not in RULES and has_rows:
            self._rows.axis(output, None)
            value = given[1] if op.type == "Fill" else CONSTANT
            return Flow(Kind.ROWS, value.scale, is_zero=value.is_zero)
        if op.type == "BroadcastGradientArgs":
            return CONSTANT  # It names axes.
        if found and op.type in ("FloorDiv", "FloorMod", "Sub") and output.dtype.is_integer:
            require(self._keeps_multiples(op))
        if op.type == "Const" or (found and op.type in ON_SIZES and output.dtype.is_integer):
            if (value := _small_value(output)) is not None:
                flow = self._of_value(value, value)
                require(flow.scale or op.type != "Const" or not self._follows_batch(value))
                return flow
            if len(found) == 1 and op.type in ("StridedSlice", "Pack", "ConcatV2", "Prod"):
                return Flow(Kind.SHARED, found.pop())
        if op.type in ("Equal", "NotEqual", "Greater", "Less") and found == {scales.power(COUNT)}:
            require(any(flow.is_zero for flow in given))  # No piece of a batch is empty.
            return CONSTANT
        if op.type == "Minimum" and found == {scales.power(COUNT)} and "/pfor/" in op.name:
            return CONSTANT  # `tf.vectorized_map` only chooses between equal ways to transpose.
        if found or has_rows:
            return None
        copies = op.type in COPIES or op.type in ("BroadcastTo", "Tile", "Fill")
        return Flow(Kind.SHARED, is_zero=copies and given[op.type == "Fill"].is_zero)

    def _follows_batch(self, value: np.ndarray) -> bool:
        """Returns whether Python has computed a number from the batch's size, as `n - 1` is."""
        if value.size != 1 or not np.isfinite(number := float(value.item())):
            return False
        if abs(number - self._rows.count) <= NEAR:
            return True
        is_new = self._constants is not None and number not in self._constants
        return is_new and value.dtype.kind not in "iu" and number not in (0, 1)

    def _keeps_multiples(self, op: tf.Operation) -> bool:
        """Returns False for sizes such as half of a batch, or all but one of its examples.

        They are neither constant, nor proportional to the batch.
        """
        first, second = map(_small_value, op.inputs)
        if first is None or second is None:
            return True
        if op.type != "Sub":
            return not np.any(first % np.maximum(second, 1))
        follows_batch = [(size != 0) & (size % self._rows.count == 0) for size in (first, second)]
        return not np.any(
            np.logical_or(*follows_batch) & ((first - second) % self._rows.count != 0)
        )

    def _of_value(self, some: np.ndarray, whole: np.ndarray) -> Flow:
        """Returns a constant's flow. A multiple of the number of examples counts as that."""
        if some.dtype.kind not in "iuf" or not some.size:
            return CONSTANT
        numbers, count = np.abs(np.ravel(some).astype(float)), self._rows.count
        numbers = numbers[(numbers > 0) & (numbers < 2**40)]
        for exponent in (2, 1):
            if (numbers % count**exponent == 0).any():
                return Flow(Kind.SHARED, scales.power(COUNT, exponent))
        shares = 1 / (numbers * count)
        is_share = (shares < 1000) & (np.abs(shares - shares.round()) < 3e-7 * shares)
        return Flow(
            Kind.SHARED, scales.power(COUNT, -1) if is_share.any() else ONE, is_zero=not whole.any()
        )

    def _of_shape(self, op: tf.Operation, given: Flow, output: tf.Tensor) -> Flow:
        if op.type == "Rank":
            return CONSTANT
        source = op.inputs[output.value_index]
        is_known = source.shape.is_fully_defined()
        require(is_known or given.kind is not Kind.MIXED)
        has_rows = bool(self._rows.axes(source)) or is_selection(given.layout)
        if op.type in ("ZerosLike", "OnesLike"):
            layout = given.layout if is_selection(given.layout) else None
            require(len(self._rows.axes(source)) < 2)
            kind = Kind.ROWS if has_rows else Kind.SHARED
            return Flow(kind, layout=layout, is_zero=op.type == "ZerosLike")
        return Flow(Kind.SHARED, scales.power(_count_of(given.layout)) if has_rows else ONE)

    def _of_extremes(self, op: tf.Operation, given: list[Flow]) -> Flow:
        extreme = next(flow for flow in given if flow.kind in (Kind.MAX, Kind.MIN))
        require(op.type in COPIES or _EXTREMES.get(op.type) is extreme.kind)
        require(all(flow.is_constant or flow.kind is extreme.kind for flow in given))
        return extreme

    def _selected(self, op: tf.Operation, mask: Flow) -> Flow:
        require(mask.kind is Kind.ROWS and self._rows.axis(op.inputs[0], mask.layout) == 0)
        layout = self.name(op.inputs[0]), mask.layout
        return Flow(Kind.COORDINATES, layout=layout, extent=op.inputs[0].shape[0])

    def _of_positions(self, op: tf.Operation, given: list[Flow], output: tf.Tensor) -> Flow:
        first, *others = given[RULES[op.type].values]
        require(first.kind in (Kind.POSITIONS, Kind.COORDINATES))
        kind = first.kind
        if op.type in ("Pack", "ConcatV2"):
            axis = op.get_attr("axis") if op.type == "Pack" else _small_value(op.inputs[-1])
            require(axis in (-1, output.shape.rank - 1))
            require(op.type == "Pack" or kind is Kind.COORDINATES or op.inputs[0].shape[-1] == 1)
            require(all(flow.kind is Kind.ROWS and not flow.scale for flow in others))
            kind = Kind.COORDINATES
        else:
            require(op.type in COPIES or op.type in ("Tile", "BroadcastTo"))
            columns = op.inputs[0].shape[-1]
            if kind is Kind.COORDINATES and output.shape[-1] != columns:
                require(columns == 1)
                kind = Kind.POSITIONS
        as_rows = [dataclasses.replace(first, kind=Kind.ROWS), *given[1:]]
        layout = self._by_rule(op, RULES[op.type], as_rows, output).layout
        return dataclasses.replace(first, kind=kind, layout=layout)

    def _looked_up(self, op: tf.Operation, given: list[Flow], output: tf.Tensor) -> Flow:
        (table, indices), (source, index) = op.inputs[:2], given[:2]
        require(not index.scale and all(flow.is_constant for flow in given[2:]))
        if source.kind is Kind.SHARED:
            if index.kind is Kind.SHARED:
                return Flow(Kind.SHARED, self._shared_scale(op, Algebra.SUM, [(table, source)]))
            require(index.kind is Kind.ROWS and not scales.sums_in(source.scale))
            self._rows.axis(output, index.layout)
            return Flow(Kind.ROWS, source.scale, index.layout)
        require(source.kind is Kind.ROWS)
        rows_axis = self._rows.axis(table, source.layout)
        axis = 0 if op.type == "GatherNd" else _small_value(op.inputs[2])
        require(axis is not None)
        layout = source.layout
        if index.kind in (Kind.POSITIONS, Kind.COORDINATES):
            is_matrix = index.kind is Kind.COORDINATES or indices.shape[-1] == 1
            require(is_matrix if op.type == "GatherNd" else index.kind is Kind.POSITIONS)
            require(rows_axis == axis % table.shape.rank and table.shape[rows_axis] == index.extent)
            indexed = index.layout[1] if isinstance(index.layout, tuple) else 1
            require(source.layout is None or indexed in (None, source.layout))
            layout = index.layout
        elif index.kind is Kind.ROWS:
            batch_axes = op.get_attr("batch_dims") if op.type == "GatherV2" else 0
            require(rows_axis < batch_axes + (indices.shape.rank if batch_axes < 0 else 0))
            layout = self._rows.common_layout([source, index])
        else:
            indexed_axes = range(indices.shape[-1]) if op.type == "GatherNd" else [axis]
            require(
                index.is_constant and rows_axis not in [n % table.shape.rank for n in indexed_axes]
            )
        self._rows.axis(output, layout)
        return Flow(Kind.ROWS, source.scale, layout)

    def _binned(self, op: tf.Operation, given: list[Flow], output: tf.Tensor) -> Flow:
        bins, values = (given[position] for position in _INTO_BINS[op.type])
        require(not bins.scale and {bins.kind, values.kind} <= {Kind.ROWS, Kind.SHARED})
        require(all(flow.is_constant or flow is bins or flow is values for flow in given))
        if op.type == "UnsortedSegmentSum" and bins.is_constant and values.kind is Kind.ROWS:
            # The gradient of a gather along another axis, which leaves the examples apart.
            require(self._rows.axis(op.inputs[0], values.layout) >= op.inputs[1].shape.rank)
            self._rows.axis(output, values.layout)
            return Flow(Kind.ROWS, values.scale, values.layout)
        require(op.type != "DenseBincount" or not op.get_attr("binary_output"))
        require(not self._rows.axes(output) and not scales.sums_in(values.scale))
        self._rows.common_layout([bins, values])
        return Flow(Kind.SHARED, scales.product(values.scale, scales.power(SOME_SUM)), cause=op)


def _count_of(layout: Hashable) -> Hashable:
    """Returns the symbol for the number of rows. That of selected rows is the sum of their mask."""
    return layout[0] if isinstance(layout, tuple) else COUNT


def _factors(op: tf.Operation) -> list[tf.Tensor]:
    """Returns the inputs that make an op's result 0 where they are 0."""
    if op.type == "SelectV2":
        otherwise = _small_value(op.inputs[2])
        return list(op.inputs[:2]) if otherwise is not None and not otherwise.any() else []
    return list(op.inputs[: _FACTORS.get(op.type, int(op.type in COPIES))])


def _is_filled(tensor: tf.Tensor) -> bool:
    """Returns whether every example has the same computed value."""
    while tensor.op.type in COPIES:
        tensor = tensor.op.inputs[0]
    return bool(tensor.op.type == "Fill" and tensor.op.inputs[1].op.type != "Const")


def _counts(tensor: tf.Tensor) -> bool:
    """Returns whether a tensor is a sum of whole numbers."""
    while tensor.op.type in COPIES or tensor.op.type == "Sum":
        if tensor.dtype.is_integer or tensor.dtype.is_bool:
            break
        tensor = tensor.op.inputs[0]
    return bool(tensor.dtype.is_integer or tensor.dtype.is_bool)


def _small_value(tensor: tf.Tensor) -> np.ndarray | None:
    is_small = tensor.shape.is_fully_defined() and tensor.shape.num_elements() <= _MOST_SIZES
    is_number = tensor.dtype.is_floating or tensor.dtype.is_integer
    return static_shapes.constant_value(tensor) if is_small and is_number else None
