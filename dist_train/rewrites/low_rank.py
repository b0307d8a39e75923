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
    """The parts of a kernel W + c·A·B. As matrices, A has `rank` columns and B that many rows."""

    base: tf.Tensor
    scale: tf.Tensor | None
    down: tf.Tensor
    up: tf.Tensor
    rank: int


class FactoredLowRank(GraphEdit):
    name = "factored_lora"

    def suits(self, context: UpdateContext) -> bool:
        analysis = context.analysis
        return analysis.training and any(map(_factors, analysis.graph.get_operations()))

    def edit(self, context: UpdateContext, forward: ForwardGraph) -> None:
        for op in forward.operations():
            if (factors := _factors(op)) and not tapes.is_watched(factors.base):
                forward.substitute(op.outputs[0], _factored(op, factors))


def _factors(op: tf.Operation) -> _Factors | None:
    if inner_size(op) is None or op.outputs[0].shape.rank is None:
        return None
    kernel = op.inputs[1].shape
    if kernel.num_elements() < LEAST_WEIGHTS or (total := behind(op.inputs[1]).op).type != "AddV2":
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
            if kernel[-1] % width == 0 and width >= _LEAST_REDUCTION * rank:
                return _Factors(base, scale, product.inputs[0], product.inputs[1], rank)
    return None


def _factored(op: tf.Operation, factors: _Factors) -> tf.Tensor:
    x, kernel = op.inputs
    rank = factors.rank
    up = tf.reshape(tf.cast(factors.up, kernel.dtype), [rank, -1])
    if factors.scale is not None:
        up *= tf.cast(factors.scale, kernel.dtype)

    def times(weight: tf.Tensor, columns: int) -> tf.Tensor:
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
