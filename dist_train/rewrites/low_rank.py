"""Computes x · (W + c·A·B), as Keras writes LoRA, in the form x·W + (x·A) · (c·B).

The first form needs a gradient of W's size, only to reduce it to those of A and B. That is a third
of the work in each adapted layer.
"""

from typing import NamedTuple

import tensorflow as tf

from dist_train.compat import graph_copy, tapes
from dist_train.rewrites.weight_paths import behind, inner_size
from dist_train.step.forward_graph import ForwardGraph
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import GraphEdit

LEAST_WEIGHTS = 2**14  # Below that, three more ops cost more than they save.
_LEAST_REDUCTION = 4  # B's width over its rank.


class _Factors(NamedTuple):
    """The parts of a kernel W + c·A·B. As matrices, A has `rank` columns and B that many rows.

    Attributes:
        transpose: An op that reorders the kernel's other axes than the last, if there is one.
    """

    base: tf.Tensor
    scale: tf.Tensor | None
    down: tf.Tensor
    up: tf.Tensor
    rank: int
    transpose: tf.Operation | None


class FactoredLowRank(GraphEdit):
    name = "factored_lora"

    def suits(self, context: UpdateContext) -> bool:
        analysis = context.analysis
        return analysis.training and any(map(_factors, analysis.graph.get_operations()))

    def edit(self, context: UpdateContext, forward: ForwardGraph) -> None:
        for op in forward.operations():
            if (factors := _factors(op)) and not tapes.is_watched(factors.base):
                forward.substitute(op.outputs[0], _factored(op, factors))


def _ends_with_columns(op: tf.Operation) -> bool:
    """Returns whether the last axis of a product's second input only becomes its result's last."""
    if op.type != "Einsum" or len(op.inputs) != 2 or not op.inputs[1].shape.is_fully_defined():
        return inner_size(op) is not None
    equation = op.get_attr("equation").decode()
    last = equation.partition("->")[0][-1]
    return bool(last.isalpha() and equation.endswith(last) and equation.count(last) == 2)


def _keeps_last_axis(op: tf.Operation) -> bool:
    order = tf.get_static_value(op.inputs[1]) if op.type == "Transpose" else None
    return (
        order is not None and order[-1] == len(order) - 1 and op.inputs[0].shape.is_fully_defined()
    )


def _factors(op: tf.Operation) -> _Factors | None:
    if not _ends_with_columns(op) or op.outputs[0].shape.rank is None:
        return None
    kernel, total, transpose = op.inputs[1].shape, behind(op.inputs[1]).op, None
    if _keeps_last_axis(total):
        transpose, total = total, behind(total.inputs[0]).op
    if kernel.num_elements() < LEAST_WEIGHTS or total.type != "AddV2":
        return None
    if any(tensor.shape != total.outputs[0].shape for tensor in total.inputs):
        return None
    for base, change in (total.inputs, total.inputs[::-1]):
        scale, product = None, behind(change).op
        if product.type == "Mul":
            scale, scaled = sorted(product.inputs, key=lambda tensor: tensor.shape.rank != 0)
            product = behind(scaled).op
        if (scale is None or scale.shape.rank == 0) and (rank := inner_size(product)):
            width = product.inputs[1].shape.num_elements() // rank
            ends = [kernel[-1], *(transpose.outputs[0].shape[-1:] if transpose else ())]
            if all(end % width == 0 for end in ends) and width >= _LEAST_REDUCTION * rank:
                return _Factors(base, scale, product.inputs[0], product.inputs[1], rank, transpose)
    return None


def _factored(op: tf.Operation, factors: _Factors) -> tf.Tensor:
    x, kernel = op.inputs
    rank = factors.rank
    up = tf.reshape(tf.cast(factors.up, kernel.dtype), [rank, -1])
    if factors.scale is not None:
        up *= tf.cast(factors.scale, kernel.dtype)

    def times(weight: tf.Tensor, columns: int) -> tf.Tensor:
        if transpose := factors.transpose:
            weight = tf.reshape(weight, [*transpose.inputs[0].shape[:-1], -1])
            weight = tf.transpose(weight, transpose.inputs[1])
        weight = tf.reshape(tf.cast(weight, kernel.dtype), [*kernel.shape[:-1], columns])
        return graph_copy.clone_on_tape(op, [x, weight]).outputs[0]

    # Attention's heads may lie side by side along the last axis, each with its own part of A.
    groups, plain = kernel.shape[-1] // up.shape[1], times(factors.base, kernel.shape[-1])
    thin = times(factors.down, groups * rank)
    sizes = [size or tf.shape(thin)[n] for n, size in enumerate(thin.shape[:-1])]
    # `tf.einsum` may be flattened, which would merge the heads with the positions.
    inputs = [tf.reshape(thin, [*sizes, groups, rank]), up]
    change = tf.raw_ops.Einsum(inputs=inputs, equation="...r,rw->...w")
    return plain + tf.reshape(change, [*sizes, kernel.shape[-1]])
