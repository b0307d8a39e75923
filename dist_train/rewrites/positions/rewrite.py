"""Runs the position-wise ops of a pass on its live positions alone, packed along one axis.

A position is live if a result reads it (demand.py), and it is not padding that the trimming proof
has shown to have no effect. Packing starts at each large product with a weight, and goes on through
the ops that treat each position on its own. Any other op, such as attention, gets unpacked inputs.
Random draws keep their full shape, so they are those of the plain pass.
"""

import contextlib
import functools
import math
from typing import NamedTuple

import tensorflow as tf

from dist_train.compat import graph_copy
from dist_train.data.padding import is_sequence
from dist_train.inspection import products
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.partition.constants import Misfit
from dist_train.rewrites.chunked_loss import ChunkedLoss, is_vocabulary
from dist_train.rewrites.pass_axes import PassAxes, Shape, operands
from dist_train.rewrites.positions import packing as packings
from dist_train.rewrites.positions.demand import EVERYTHING, Demands, Selection, mask_of
from dist_train.rewrites.positions.packing import Packing, Packings
from dist_train.rewrites.positions.positionwise import Positionwise, keeps_rows
from dist_train.step.forward_graph import ForwardGraph
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import GraphEdit

LEAST_WEIGHTS = 2**16  # With a smaller weight, moving a row costs about what multiplying it does.
_SHORT_LENGTH = 16  # Taken to be one that the model accepts, where the data has no fixed length.


class LivePositions(GraphEdit):
    name = "live_positions"

    def suits(self, context: UpdateContext) -> bool:
        analysis = context.analysis
        if _sequence(context) is None or analysis.pooled or analysis.objective.needs_whole_batch:
            return False
        return is_worthwhile(analysis, context.group.backend.least_packed_work)

    def edit(self, context: UpdateContext, forward: ForwardGraph) -> None:
        padding, sequence = context.pipeline.format.padding, _sequence(context)
        trimmed = padding.values if padding else ()
        longest = (padding and padding.length) or _SHORT_LENGTH
        with contextlib.suppress(Misfit):
            axes = PassAxes(forward, context.pipeline.rows, trimmed, longest)
            if sequence is not None and (axes.length or forward.leaves[sequence].shape[1]):
                _Packer(context, forward, axes, forward.leaves[sequence]).run()


def is_worthwhile(analysis: GraphAnalysis, least_work: int) -> bool:
    """Returns whether a pass has a large weight, and enough products to repay counting rows."""
    sizes = [variable.shape.num_elements() or 0 for variable in analysis.captured]
    found = filter(products.is_matrix_product, analysis.graph.get_operations())
    work = [products.multiplications(op) for op in found]
    is_enough = None in work or sum(filter(None, work)) >= least_work
    return max(sizes, default=0) >= LEAST_WEIGHTS and bool(work) and is_enough


def _sequence(context: UpdateContext) -> int | None:
    """Returns the index of a leaf of shape [rows, length, ...] that goes to the model."""
    if padding := context.pipeline.format.padding:
        return next(iter(padding.values))
    specs = context.pipeline.specs()
    inputs = (n for n in context.pipeline.format.input_leaves if is_sequence(specs[n]))
    return next((n for n in inputs if (specs[n].shape[1] or 0) > 1), None)


class _Packed(NamedTuple):
    """A tensor's rows at the places of a packing, as [packed rows, ...]."""

    rows: tf.Tensor
    packing: Packing


class _Packer:
    """Edits one pass."""

    def __init__(
        self, context: UpdateContext, forward: ForwardGraph, axes: PassAxes, sequence: tf.Tensor
    ) -> None:
        self._context, self._forward, self._axes = context, forward, axes
        self._length = axes.length or sequence.shape[1]
        self._positions = Positionwise(axes, self._length)
        self._demands = Demands(forward, axes, self._positions)
        self._after_packing: set[tf.Operation] = set()
        padding = context.pipeline.format.padding
        # Where examples meet, a long one could read the padding of a short one.
        self._skips_padding = bool(padding and context.analysis.objective.keeps_rows_apart)
        lengths = None
        if padding and self._skips_padding:
            lengths = functools.partial(padding.real_lengths, forward.leaves)
        self._packings = Packings(sequence, lengths, context.has_fixed_shapes)
        self._packed: dict[str, _Packed] = {}
        self._gathered: dict[tuple[str, int, Packing], tf.Tensor] = {}

    def run(self) -> None:
        kept = [op for op in self._axes.operations if not self._pack(op)]
        if not self._packed:
            return
        read: dict[str, tf.Tensor] = {}
        for op in kept:
            if op in self._demands.of_shapes:
                self._forward.substitute(op.outputs[0], self._of_shape(op))
            else:
                read |= {tensor.name: tensor for tensor in op.inputs if tensor.name in self._packed}
        for name, tensor in read.items():
            rows, packing = self._packed[name]
            whole = tf.reshape(tf.gather(rows, packing.slots), self._full_shape(tensor))
            self._forward.substitute(tensor, whole)
        # The spare position's value may be infinite, where a dead one's own would not have been.
        for op, position in self._demands.selecting.items():
            if op.type == "Mul" and op in self._after_packing:
                x, mask = op.inputs[position], mask_of(op, position)
                live = tf.where(tf.not_equal(mask, 0), x, tf.zeros([], x.dtype))
                self._forward.substitute(op.outputs[0], live * mask)

    def _pack(self, op: tf.Operation) -> bool:
        """Computes an op on packed rows, if it can be and that saves work."""
        given = operands(op)
        # These inputs may hold another position's row where none is read.
        unpacked = [t for t in given if t.op in self._after_packing and t.name not in self._packed]
        before = {self._packed[t.name].packing for t in given if t.name in self._packed}
        if (before or unpacked) and op not in self._demands.of_shapes:
            self._after_packing.add(op)
        selection = self._demands.selection(op) if op.outputs else None
        if selection is None or (selection == EVERYTHING and not self._skips_padding):
            return False
        is_large = self._is_large_product(op, selection)
        is_wanted = before or is_large or (unpacked and selection != EVERYTHING)
        by_position = self._positions.inputs(op) if is_wanted else None
        if by_position is None or op in self._demands.selecting or op in self._demands.of_shapes:
            return False
        # Only a product gains enough from fewer rows to pay for gathering them.
        stays = len(before) == 1 and not (unpacked or products.is_matrix_product(op))
        packing = before.pop() if stays else self._packings.of(selection)
        lead = self._positions.lead(op.outputs[0])
        if keeps_rows(op):
            outputs = [self._rows(given[0], self._positions.lead(given[0]), packing)]
        else:
            inputs = list(given)
            for n in by_position:
                rows = self._rows(given[n], lead, packing, by_position[n])
                inputs[n] = tf.reshape(rows, [*[1] * (lead - 1), -1, *rows.shape[1:]])
            if is_large and packing.count is not None:
                (position,) = by_position
                outputs = [packings.on_first_rows(op, inputs, position, lead - 1, packing.count)]
            else:
                outputs = list(graph_copy.clone_on_tape(op, inputs).outputs)
        for old, new in zip(op.outputs, outputs, strict=False):
            rows = tf.reshape(new, [-1, *self._axes.certain_shape(old)[lead:]])
            self._packed[old.name] = _Packed(rows, packing)
        return True

    def _is_large_product(self, op: tf.Operation, selection: Selection) -> bool:
        weights = [tensor for tensor in op.inputs if not self._axes.has_examples(tensor)]
        if not (products.is_matrix_product(op) and len(weights) == 1):
            return False
        size = self._axes.certain_shape(weights[0]).num_elements() or 0
        if not self._context.has_fixed_shapes or packings.is_bounded(selection):
            return size >= LEAST_WEIGHTS
        context, padding = self._context, self._context.pipeline.format.padding
        positions = context.pipeline.rows * ((padding and padding.length) or self._length)
        is_chunked = context.uses(ChunkedLoss) and is_vocabulary(op.outputs[0])
        is_enough = size * positions >= context.group.backend.least_packed_work
        return size >= LEAST_WEIGHTS and is_enough and not is_chunked

    def _rows(self, tensor: tf.Tensor, lead: int, packing: Packing, shape: Shape = ()) -> tf.Tensor:
        """Returns a tensor's rows at the places of a packing, as [packed rows, ...]."""
        shape = shape or self._axes.shape(tensor)
        source, indices = self._packed.get(tensor.name), packing.places
        if source and source.packing is packing:
            return source.rows
        if (key := (tensor.name, len(shape), packing)) not in self._gathered:
            if source:
                indices = tf.gather(source.packing.slots, indices)
            elif lead == 2 and shape[:2] != (self._axes.rows, self._length):
                length = tf.cast(self._packings.length, indices.dtype)
                indices = indices // length if shape[1] == 1 else indices % length
            flat = tf.reshape(source.rows if source else tensor, [-1, *shape[lead:]])
            self._gathered[key] = tf.gather(flat, indices)
        return self._gathered[key]

    def _full_shape(self, tensor: tf.Tensor) -> tf.Tensor:
        lead, sizes = self._positions.lead(tensor), [self._packings.rows, self._packings.length]
        leading = sizes if lead == 2 else [math.prod(sizes)]
        return tf.stack([*leading, *self._axes.certain_shape(tensor)[lead:]])

    def _of_shape(self, op: tf.Operation) -> tf.Tensor:
        """Computes an op that reads only a shape, without the tensor that has it."""
        shape, dtype = self._full_shape(op.inputs[0]), op.outputs[0].dtype
        if op.type.endswith("Like"):
            return (tf.ones if op.type == "OnesLike" else tf.zeros)(shape, dtype)
        of_shape = {"Shape": tf.identity, "Size": tf.reduce_prod, "Rank": tf.size}[op.type]
        return of_shape(tf.cast(shape, dtype))
