"""Computes a vocabulary's logits and their cross-entropy in blocks of rows, to save memory.

The logits, their softmax and its gradient each take rows × vocabulary values, which is often more
than the rest of the pass. Here only one block of them exists at a time. The backward pass computes
each block's logits again, so the layer takes a third to a half more time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from dist_train.compat import tapes, traced_functions
from dist_train.inspection.graphs import sources
from dist_train.inspection.operations import ELEMENTWISE
from dist_train.rewrites.logit_blocks import scored_in_blocks
from dist_train.rewrites.weight_paths import behind, inner_size
from dist_train.step.forward_graph import ForwardGraph
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import GraphEdit

LEAST_WORDS = 2**12
BLOCK_VALUES = 2**24  # The logits in one block.
MOST_VALUES = 2**28  # A micro-batch with more logits is chunked even without `recompute`.
_CROSS_ENTROPY = "SparseSoftmaxCrossEntropyWithLogits"


class _Head(NamedTuple):
    """A product whose result, with an optional bias, is read by a cross-entropy and by argmaxes.

    Attributes:
        mask: A factor on each row of the cross-entropy's logits, as Keras's `ignore_class` has.
    """

    product: tf.Operation
    bias: tf.Tensor | None
    logits: tf.Tensor
    mask: tf.Tensor | None
    loss: tf.Operation
    argmaxes: list[tf.Operation]
    shapes: list[tf.Operation]


class ChunkedLoss(GraphEdit):
    name = "chunked_loss"
    skips_work = False

    def suits(self, context: UpdateContext) -> bool:
        losses = (op for op in context.analysis.graph.get_operations() if op.type == _CROSS_ENTROPY)
        sizes = [op.inputs[0].shape.num_elements() for op in losses if _words(op) >= LEAST_WORDS]
        if context.options.recompute:
            return any(size is None or size > BLOCK_VALUES for size in sizes)
        return any(size and size > MOST_VALUES for size in sizes)

    def edit(self, context: UpdateContext, forward: ForwardGraph) -> None:
        operations = forward.operations()
        for loss in operations:
            is_large = loss.type == _CROSS_ENTROPY and _words(loss) >= LEAST_WORDS
            if is_large and (head := _head(loss, operations)):
                _substitute(forward, head)


def is_vocabulary(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.rank and (tensor.shape[-1] or 0) >= LEAST_WORDS)


def _words(loss: tf.Operation) -> int:
    """Returns the number of classes, or 0. TensorFlow hides it when it flattens the logits."""
    logits = loss.inputs[0]
    if logits.shape[-1] is None and logits.op.type == "Reshape":
        logits = logits.op.inputs[0]
    return (logits.shape[-1] or 0) if logits.shape.rank else 0


def _head(loss: tf.Operation, live: Sequence[tf.Operation]) -> _Head | None:
    words, bias, added = _words(loss), None, None
    scored = logits = behind(loss.inputs[0])
    mask = None
    if masked := _masked(scored.op):
        logits, mask = behind(masked[0]), masked[1]
        shape = masked[0].shape
        is_by_row = shape.rank and mask.shape.rank and list(mask.shape) == [*shape[:-1], 1]
        if not is_by_row or tapes.is_watched(mask):
            return None
    product = logits.op
    if product.type in ("BiasAdd", "AddV2"):
        added, bias, product = product, product.inputs[1], behind(product.inputs[0]).op
        if not bias.shape.rank or not bias.shape[-1] == bias.shape.num_elements() == words:
            return None
    inner = inner_size(product)
    if not inner or product.inputs[1].shape.num_elements() != inner * words:
        return None
    if any(user in live for user in loss.outputs[1].consumers()):
        return None
    head = _Head(product, bias, logits, mask, loss, [], [])
    following = {product.outputs[0].name}
    for op in (op for op in live if any(tensor.name in following for tensor in op.inputs)):
        if op.type == "Shape":
            head.shapes.append(op)
        elif _is_argmax(op) and _follows(op.inputs[0], logits):
            head.argmaxes.append(op)
        elif op is not loss:
            if len(op.outputs) != 1 or not (op is loss.inputs[0].op or _ends_with(op, words)):
                return None
            is_a_copy = behind(op.outputs[0]) is behind(op.inputs[0])
            if not (op in (added, scored.op) or is_a_copy or _follows(op.outputs[0], logits)):
                return None
            following.add(op.outputs[0].name)
    # The loop cannot take labels that it computes itself, such as pseudo-labels.
    behind_targets = sources([loss.inputs[1], *([] if mask is None else [mask])], lambda _: True)
    return head if set(head.argmaxes).isdisjoint(behind_targets) else None


def _masked(op: tf.Operation) -> tuple[tf.Tensor, tf.Tensor] | None:
    """Returns x and the mask of `x * mask`, or of `where(mask, x, 0)`. Keras has had both."""
    if op.type == "SelectV2" and op.inputs[2].shape.rank == 0:
        return (op.inputs[1], op.inputs[0]) if tf.get_static_value(op.inputs[2]) == 0 else None
    return (op.inputs[0], op.inputs[1]) if op.type == "Mul" else None


def _ends_with(op: tf.Operation, words: int) -> bool:
    return bool(op.outputs[0].shape.rank and op.outputs[0].shape[-1] == words)


def _follows(tensor: tf.Tensor, logits: tf.Tensor) -> bool:
    """Returns whether each entry comes from the same logit, as in what Keras's argmax compares."""
    if behind(tensor) is logits:
        return True
    if tensor.op.type == "Reshape":
        return _follows(tensor.op.inputs[0], logits)
    is_elementwise = tensor.op.type in (*ELEMENTWISE, "Bitcast")
    inputs = [each for each in tensor.op.inputs if each.shape.rank != 0]
    is_alike = bool(inputs) and all(each.shape.rank == tensor.shape.rank for each in inputs)
    return is_elementwise and is_alike and all(_follows(each, logits) for each in inputs)


def _on_block(tensor: tf.Tensor, logits: tf.Tensor, block: tf.Tensor) -> tf.Tensor:
    """Computes a tensor that `_follows` the logits, from one block of them."""
    if tensor.shape.rank == 0:
        return tensor
    if behind(tensor) is logits:
        return tf.cast(block, tensor.dtype)
    if tensor.op.type == "Reshape":
        return _on_block(tensor.op.inputs[0], logits, block)
    inputs = [_on_block(each, logits, block) for each in tensor.op.inputs]
    return traced_functions.recreate(tensor.op, inputs).outputs[0]


def _is_argmax(op: tf.Operation) -> bool:
    last = op.type == "ArgMax" and (-1, op.inputs[0].shape.rank - 1)
    return bool(last and tf.get_static_value(op.inputs[1]) in last)


def _substitute(forward: ForwardGraph, head: _Head) -> None:
    words, labels = _words(head.loss), head.loss.inputs[1]
    x, kernel = head.product.inputs
    kernel = tf.reshape(kernel, [-1, words])
    x = tf.reshape(x, [-1, kernel.shape[0]])
    bias = tf.zeros([words], x.dtype) if head.bias is None else tf.reshape(head.bias, [-1])
    dtype = head.loss.outputs[0].dtype
    mask = tf.ones_like(labels, dtype) if head.mask is None else tf.reshape(head.mask, [-1])

    def measures(block: tf.Tensor) -> list[tf.Tensor]:
        return [tf.argmax(_on_block(op.inputs[0], head.logits, block), -1) for op in head.argmaxes]

    given, height = (x, kernel, bias, labels, tf.cast(mask, dtype)), max(1, BLOCK_VALUES // words)
    losses, *best = scored_in_blocks(*given, measures, height)
    for op in head.shapes:
        shape = tf.concat([_leading_shape(op.inputs[0], head.product), [words]], 0)
        forward.substitute(op.outputs[0], tf.cast(shape, op.outputs[0].dtype))
    for op, indices in zip(head.argmaxes, best, strict=True):
        indices = tf.reshape(indices, _leading_shape(op.inputs[0], head.product))
        forward.substitute(op.outputs[0], tf.cast(indices, op.outputs[0].dtype))
    forward.substitute(head.loss.outputs[0], losses)


def _leading_shape(tensor: tf.Tensor, product: tf.Operation) -> tf.Tensor:
    """Returns the shape of some logits without their last axis, and does not compute them."""
    op = tensor.op
    if op is product:
        return tf.shape(product.inputs[0])[: tensor.shape.rank - 1]
    before = _leading_shape(next(filter(is_vocabulary, op.inputs), op.inputs[0]), product)
    if op.type != "Reshape":
        return before
    stand_in = tf.zeros([tf.reduce_prod(before)], tf.bool)
    return tf.shape(tf.reshape(stand_in, op.inputs[1][:-1]))
