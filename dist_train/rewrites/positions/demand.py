"""Follows a pass backwards from its results, to find which positions of each tensor are read.

A product with a weight from the data reads only the positions whose weight is not 0, and a slice or
a gather reads those that it names. Such a demand carries over to the inputs of any op that treats
each position on its own, which attention does for its queries. Every other op reads everything.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from dist_train.compat import tapes
from dist_train.inspection.operations import READS_NO_VALUES, RULES, Algebra
from dist_train.inspection.products import is_matrix_product
from dist_train.inspection.rows import slice_entry
from dist_train.rewrites.pass_axes import PassAxes, operands, reshaped
from dist_train.rewrites.positions.positionwise import Positionwise
from dist_train.step.forward_graph import ForwardGraph


@dataclasses.dataclass(frozen=True)
class Selector:
    """An op that reads only some positions of one input.

    Attributes:
        place: The op's place in the pass, which gives selectors the same order in every process.
        position: The index of that input.
    """

    place: int
    position: int
    op: tf.Operation

    @property
    def is_bounded(self) -> bool:
        """Returns whether shapes alone limit the number of positions that it reads."""
        return self.op.type in ("StridedSlice", "GatherV2")


# A position is read if all selectors of any one set read it. With one empty set, all are.
Selection = frozenset[frozenset[Selector]]
EVERYTHING: Selection = frozenset([frozenset()])


class Demand(NamedTuple):
    """The positions that are read of a tensor.

    Attributes:
        axes: Its axes of examples and of positions, or the one axis into which both are merged.
    """

    axes: tuple[int, ...]
    selection: Selection


_ALL = Demand((), EVERYTHING)
_BOUNDED = "Softmax", "Tanh", "Sigmoid", "SelectV2", "GatherV2", "Max", "Maximum", "Minimum"


class Demands:
    """The demand on each tensor of a pass.

    Attributes:
        selecting: The ops that are selectors, each with the index of an input that it selects from.
        of_shapes: The ops that read only the shape of a tensor with a row for each position.
    """

    def __init__(self, forward: ForwardGraph, axes: PassAxes, positions: Positionwise) -> None:
        self._axes, self._positions = axes, positions
        self._demands = dict.fromkeys((tensor.name for tensor in forward.results), _ALL)
        self.selecting: dict[tf.Operation, int] = {}
        self.of_shapes = {
            op
            for op in axes.operations
            if op.type in READS_NO_VALUES
            and op.type != "ShapeN"
            and self._positions.lead(op.inputs[0])
        }
        self._learned = self._find_learned()
        for place, op in reversed(list(enumerate(axes.operations))):
            if op not in self.of_shapes:
                for n, tensor in enumerate(operands(op)):
                    self._add(tensor, self._selected(Selector(place, n, op), self._carried(op, n)))

    def selection(self, op: tf.Operation) -> Selection:
        """Returns the positions that are read of an op's outputs, along their leading axes."""
        found = [self._demands[t.name] for t in op.outputs if t.name in self._demands]
        leading = tuple(range(self._positions.lead(op.outputs[0])))
        if not found or any(demand.axes != leading for demand in found):
            return EVERYTHING
        return _union([demand.selection for demand in found])

    def _find_learned(self) -> set[tf.Operation]:
        """Finds the ops that follow from more than the data. No selector may depend on one."""
        found: set[tf.Operation] = set()
        for op in (op for op in self._axes.operations if op not in self.of_shapes):
            earlier = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
            if op.op_def.is_stateful or is_matrix_product(op) or not found.isdisjoint(earlier):
                found.add(op)
        return found

    def _add(self, tensor: tf.Tensor, demand: Demand) -> None:
        before = self._demands.setdefault(tensor.name, demand)
        joined = Demand(demand.axes, _union([before.selection, demand.selection]))
        self._demands[tensor.name] = joined if before.axes == demand.axes else _ALL

    def _carried(self, op: tf.Operation, position: int) -> Demand:
        """Returns the demand on an input that follows from the demands on the op's outputs."""
        read = {
            n: self._demands[t.name] for n, t in enumerate(op.outputs) if t.name in self._demands
        }
        if not read or _ALL in read.values() or op.op_def.is_stateful:
            return _ALL
        if op.type == "Reshape":
            return _ALL if position else self._before_reshape(op, read[0])
        if not (self._stays_finite(op) or self._positions.inputs(op) is not None):
            return _ALL
        labels = self._axes.labels(op)
        if labels is None or position >= len(labels.inputs) or max(read) >= len(labels.outputs):
            return _ALL
        names, *others = {
            tuple(_label(labels.outputs[n], axis) for axis in demand.axes)
            for n, demand in read.items()
        }
        own = list(labels.inputs[position])
        if others or any(name is None or own.count(name) != 1 for name in names):
            return _ALL
        axes, shape = tuple(map(own.index, names)), self._axes.shape(op.inputs[position])
        n, demand = next(iter(read.items()))
        sizes = [self._axes.shape(op.outputs[n])[axis] for axis in demand.axes]
        if max(axes) >= len(shape) or [shape[axis] for axis in axes] != sizes:  # It is broadcast.
            return _ALL
        return Demand(axes, _union([demand.selection for demand in read.values()]))

    def _stays_finite(self, op: tf.Operation) -> bool:
        """Returns whether an op may get other positions' values where its result is not read.

        A logarithm, say, could then be infinite, and a weight of 0 would turn that into NaN.
        """
        algebra = RULES[op.type].algebra if op.type in RULES else None
        if algebra is Algebra.QUOTIENT:
            return not self._axes.has_examples(op.inputs[1])
        return algebra in (Algebra.PRODUCT, Algebra.SUM) or op.type in _BOUNDED

    def _before_reshape(self, op: tf.Operation, demand: Demand) -> Demand:
        before, after = (self._axes.shape(t)[: max(demand.axes) + 1] for t in reshaped(op))
        if before == after and None not in before:
            return demand
        lead, own_lead = map(self._positions.lead, reshaped(op))
        is_leading = lead and demand.axes == tuple(range(own_lead))
        return Demand(tuple(range(lead)), demand.selection) if is_leading else _ALL

    def _selected(self, selector: Selector, carried: Demand) -> Demand:
        """Narrows the demand on an input, if the op is a selector for it."""
        op, tensor = selector.op, selector.op.inputs[selector.position]
        if not ((lead := self._positions.lead(tensor)) and tensor.op in self._learned):
            return carried
        if not self._selects(op, selector.position, lead):
            return carried
        leading = tuple(range(lead))
        before = carried.selection if carried.axes == leading else EVERYTHING
        if before != EVERYTHING and self._axes.certain_shape(tensor)[lead:].num_elements() > 1:
            return carried  # Moving wide rows once more would cost more than it saves.
        self.selecting[op] = selector.position
        return Demand(leading, frozenset(each | {selector} for each in before))

    def _selects(self, op: tf.Operation, position: int, lead: int) -> bool:
        shape = self._axes.shape(op.inputs[position])
        if op.type in ("Mul", "MulNoNan") or (op.type == "SelectV2" and position):
            mask = mask_of(op, position)
            is_by_position = self._axes.shape(mask) == (*shape[:lead], *[1] * len(shape[lead:]))
            # A sharded weight comes from no op with state, and its gradient needs every position.
            return is_by_position and not (mask.op in self._learned or tapes.is_watched(mask))
        if lead != 2 or position:
            return False
        if op.type == "GatherV2":
            is_along = op.get_attr("batch_dims") == 1 and self._axes.numbers(op.inputs[2]) == [1]
            return is_along and op.inputs[1].op not in self._learned
        if op.type != "StridedSlice" or op.inputs[1].shape[0] is None:
            return False
        entry = slice_entry(op, len(shape), 1)
        is_single = entry is not None and op.get_attr("shrink_axis_mask") >> entry & 1
        return bool(is_single) and self._axes.numbers(op.inputs[1]) is not None


def mask_of(op: tf.Operation, position: int) -> tf.Tensor:
    """Returns the factor on an input of a product, or the condition of a `tf.where`."""
    return op.inputs[0 if op.type == "SelectV2" else 1 - position]


def _label(labels: Sequence[Hashable], axis: int) -> Hashable:
    return labels[axis] if axis < len(labels) else None


def _union(selections: Sequence[Selection]) -> Selection:
    """Leaves out the sets that select only a part of what another does."""
    sets = frozenset().union(*selections)
    return frozenset(each for each in sets if not any(other < each for other in sets))
