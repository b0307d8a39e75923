"""Computes a vocabulary's logits and their cross-entropy in blocks of rows, to save memory.

The logits, their softmax and its gradient each take rows × vocabulary values, which is often more
than the rest of the pass. Here only one block of them exists at a time. The backward pass computes
each block's logits again, so the layer takes a third to a half more time.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from dist_train.compat import tapes
from dist_train.rewrites.weight_paths import behind, inner_size
from dist_train.step.forward_graph import ForwardGraph
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import GraphEdit

LEAST_WORDS = 2**12
BLOCK_VALUES = 2**24  # The logits in one block.
MOST_VALUES = 2**28  # A micro-batch with more logits is chunked even without `recompute`.
_CROSS_ENTROPY = "SparseSoftmaxCrossEntropyWithLogits"


class _Head(NamedTuple):
    """A product whose result, with an optional bias, is read by a cross-entropy and by argmaxes."""

    product: tf.Operation
    bias: tf.Tensor | None
    loss: tf.Operation
    others: list[tf.Operation]  # The argmaxes, and the ops that read only a shape.


class ChunkedLoss(GraphEdit):
    name = "chunked_loss"

    def suits(self, context: UpdateContext) -> bool:
        losses = (op for op in context.analysis.graph.get_operations() if op.type == _CROSS_ENTROPY)
        sizes = [op.inputs[0].shape.num_elements() for op in losses if is_vocabulary(op.inputs[0])]
        if context.options.recompute:
            return any(size is None or size > BLOCK_VALUES for size in sizes)
        return any(size and size > MOST_VALUES for size in sizes)

    def edit(self, context: UpdateContext, forward: ForwardGraph) -> None:
        operations = forward.operations()
        for loss in operations:
            is_large = loss.type == _CROSS_ENTROPY and is_vocabulary(loss.inputs[0])
            if is_large and (head := _head(loss, set(operations))):
                _substitute(forward, head)


def is_vocabulary(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.rank and (tensor.shape[-1] or 0) >= LEAST_WORDS)


def _head(loss: tf.Operation, live: set[tf.Operation]) -> _Head | None:
    words, bias, added = loss.inputs[0].shape[-1], None, None
    product = behind(loss.inputs[0]).op
    if product.type in ("BiasAdd", "AddV2"):
        added, bias, product = product, product.inputs[1], behind(product.inputs[0]).op
        if not bias.shape.rank or not bias.shape[-1] == bias.shape.num_elements() == words:
            return None
    inner = inner_size(product)
    if not inner or product.inputs[1].shape.num_elements() != inner * words:
        return None
    if any(user in live for user in loss.outputs[1].consumers()):
        return None
    logits = (added or product).outputs[0]
    others, waiting = [], [product.outputs[0]]
    while waiting:
        tensor = waiting.pop()
        if not tensor.shape.rank or tensor.shape[-1] != words:
            return None
        for user in (user for user in tensor.consumers() if user in live and user is not loss):
            if user is added or behind(user.outputs[0] if user.outputs else logits) is behind(
                tensor
            ):
                waiting += user.outputs
            elif user.type == "Shape" or (_is_argmax(user) and behind(tensor) is logits):
                others.append(user)
            else:
                return None
    return _Head(product, bias, loss, others)


def _is_argmax(op: tf.Operation) -> bool:
    last = op.type == "ArgMax" and (-1, op.inputs[0].shape.rank - 1)
    return bool(last and tf.get_static_value(op.inputs[1]) in last)


def _substitute(forward: ForwardGraph, head: _Head) -> None:
    words, labels = head.loss.inputs[0].shape[-1], head.loss.inputs[1]
    x, kernel = head.product.inputs
    kernel = tf.reshape(kernel, [-1, words])
    x = tf.reshape(x, [-1, kernel.shape[0]])
    bias = tf.zeros([words], x.dtype) if head.bias is None else tf.reshape(head.bias, [-1])
    losses, best = _in_blocks(x, kernel, bias, labels, head.loss.outputs[0].dtype)
    for op in head.others:
        leading, dtype = _leading_shape(op.inputs[0], head.product), op.outputs[0].dtype
        if op.type == "Shape":
            forward.substitute(op.outputs[0], tf.cast(tf.concat([leading, [words]], 0), dtype))
        else:
            forward.substitute(op.outputs[0], tf.reshape(tf.cast(best, dtype), leading))
    forward.substitute(head.loss.outputs[0], losses)


def _leading_shape(tensor: tf.Tensor, product: tf.Operation) -> tf.Tensor:
    """Returns the shape of some logits without their last axis, and does not compute them."""
    op = tensor.op
    if op is product:
        return tf.shape(product.inputs[0])[: tensor.shape.rank - 1]
    before = _leading_shape(op.inputs[0], product)
    if op.type != "Reshape":
        return before
    stand_in = tf.zeros([tf.reduce_prod(before)], tf.bool)
    return tf.shape(tf.reshape(stand_in, op.inputs[1][:-1]))


def _in_blocks(
    x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, labels: tf.Tensor, dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each row's loss and its most likely word, for `x` of shape [rows, width]."""
    height, rows = max(1, BLOCK_VALUES // kernel.shape[1]), tf.shape(x)[0]
    count = (rows + height - 1) // height
    learns_kernel, learns_bias = tapes.is_watched(kernel), tapes.is_watched(bias)

    def blocks(tensor: tf.Tensor) -> tf.Tensor:
        gaps = [[0, count * height - rows]] + [[0, 0]] * (tensor.shape.rank - 1)
        return tf.reshape(tf.pad(tensor, gaps), [count, height, *tensor.shape[1:]])

    def scored(x: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        logits = tf.cast(tf.cast(x @ kernel, bias.dtype) + bias, dtype)
        losses, errors = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
            features=logits, labels=labels
        )
        return losses, tf.argmax(logits, -1), errors

    def gradient(upstream: tf.Tensor) -> list[tf.Tensor | None]:
        def of_block(given: Sequence[tf.Tensor], sums: list[tf.Tensor]) -> _Turn:
            x, labels, upstream = given
            errors = tf.cast(scored(x, labels)[2] * upstream[:, None], x.dtype)
            parts = [tf.matmul(x, errors, transpose_a=True)] if learns_kernel else []
            parts += [tf.reduce_sum(tf.cast(errors, dtype), 0)] if learns_bias else []
            sums = [total + tf.cast(part, dtype) for total, part in zip(sums, parts, strict=True)]
            return [tf.matmul(errors, kernel, transpose_b=True)], sums

        learned = [kernel] * learns_kernel + [bias] * learns_bias
        given = [blocks(each) for each in (x, labels, tf.convert_to_tensor(upstream))]
        zeros = [tf.zeros(each.shape, dtype) for each in learned]
        (by_x,), sums = _looped(
            of_block, given, [tf.TensorSpec([height, x.shape[1]], x.dtype)], zeros
        )
        sums = [tf.cast(total, each.dtype) for total, each in zip(sums, learned, strict=True)]
        return [by_x[:rows], sums[0] if learns_kernel else None, sums[-1] if learns_bias else None]

    with tapes.paused():
        specs = [tf.TensorSpec([height], each) for each in (dtype, tf.int64)]
        found, _ = _looped(
            lambda given, _: (scored(*given)[:2], []), [blocks(x), blocks(labels)], specs, []
        )
        losses, best = (each[:rows] for each in found)
    tapes.record_op([losses], [x, kernel, bias], gradient)
    return losses, best


_Turn = tuple[Sequence[tf.Tensor], list[tf.Tensor]]  # A block's outputs, and the new sums.


def _looped(
    body: Callable[[Sequence[tf.Tensor], list[tf.Tensor]], _Turn],
    blocks: Sequence[tf.Tensor],
    specs: Sequence[tf.TensorSpec],
    sums: list[tf.Tensor],
) -> _Turn:
    """Calls `body` on one block after the other. Returns its outputs joined, and the last sums."""
    count = tf.shape(blocks[0])[0]

    def turn(n: tf.Tensor, arrays: list[tf.TensorArray], sums: list[tf.Tensor]) -> tuple:
        outputs, sums = body([each[n] for each in blocks], sums)
        return n + 1, [a.write(n, output) for a, output in zip(arrays, outputs, strict=True)], sums

    arrays = [tf.TensorArray(spec.dtype, count, element_shape=spec.shape) for spec in specs]
    _, arrays, sums = tf.while_loop(
        lambda n, *_: n < count, turn, (0, arrays, sums), parallel_iterations=1
    )
    pairs = zip(arrays, specs, strict=True)
    return [tf.reshape(array.stack(), [-1, *spec.shape[1:]]) for array, spec in pairs], sums
