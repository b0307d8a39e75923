"""The graph loops that compute a cross-entropy and its gradient, block of logits by block."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from dist_train.compat import tapes

_Turn = tuple[Sequence[tf.Tensor], list[tf.Tensor]]  # A block's outputs, and the new sums.


def scored_in_blocks(
    x: tf.Tensor,
    kernel: tf.Tensor,
    bias: tf.Tensor,
    labels: tf.Tensor,
    mask: tf.Tensor,
    measures: Callable[[tf.Tensor], list[tf.Tensor]],
    height: int,
) -> list[tf.Tensor]:
    """Returns each row's loss, and then what `measures` makes of its logits.

    Args:
        x: Of shape [rows, width].
        mask: The factor on each row's logits in the loss, whose type it has.
        height: The rows in one block.
    """
    rows = tf.shape(x)[0]
    count, dtype = (rows + height - 1) // height, mask.dtype
    learns_kernel, learns_bias = tapes.is_watched(kernel), tapes.is_watched(bias)

    def blocks(tensor: tf.Tensor) -> tf.Tensor:
        gaps = [[0, count * height - rows]] + [[0, 0]] * (tensor.shape.rank - 1)
        return tf.reshape(tf.pad(tensor, gaps), [count, height, *tensor.shape[1:]])

    def scored(
        x: tf.Tensor, labels: tf.Tensor, mask: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns a block's logits, its losses, and their gradient by the logits."""
        logits = tf.cast(x @ kernel, bias.dtype) + bias
        given = {
            "features": tf.math.multiply_no_nan(tf.cast(logits, dtype), mask[:, None]),
            "labels": labels,
        }
        return logits, *tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(**given)

    def results(given: Sequence[tf.Tensor], sums: list[tf.Tensor]) -> _Turn:
        logits, losses, _ = scored(*given)
        return [losses, *measures(logits)], sums

    def gradient(upstream: tf.Tensor) -> list[tf.Tensor | None]:
        def of_block(given: Sequence[tf.Tensor], sums: list[tf.Tensor]) -> _Turn:
            x, labels, mask, upstream = given
            errors = tf.cast(scored(x, labels, mask)[2] * (mask * upstream)[:, None], x.dtype)
            parts = [tf.matmul(x, errors, transpose_a=True)] if learns_kernel else []
            parts += [tf.reduce_sum(tf.cast(errors, dtype), 0)] if learns_bias else []
            sums = [total + tf.cast(part, dtype) for total, part in zip(sums, parts, strict=True)]
            return [tf.matmul(errors, kernel, transpose_b=True)], sums

        learned = [kernel] * learns_kernel + [bias] * learns_bias
        given = [blocks(each) for each in (x, labels, mask, tf.convert_to_tensor(upstream))]
        zeros = [tf.zeros(each.shape, dtype) for each in learned]
        (by_x,), sums = _looped(of_block, given, zeros)
        sums = [tf.cast(total, each.dtype) for total, each in zip(sums, learned, strict=True)]
        return [by_x[:rows], sums[0] if learns_kernel else None, sums[-1] if learns_bias else None]

    with tapes.paused():
        found = [each[:rows] for each in _looped(results, [*map(blocks, (x, labels, mask))], [])[0]]
    tapes.record_op(found[:1], [x, kernel, bias], gradient)
    return found


def _looped(
    body: Callable[[Sequence[tf.Tensor], list[tf.Tensor]], _Turn],
    blocks: Sequence[tf.Tensor],
    sums: list[tf.Tensor],
) -> _Turn:
    """Calls `body` on one block after the other. Returns its outputs joined, and the last sums."""
    count = tf.shape(blocks[0])[0]
    forms = body([each[0] for each in blocks], sums)[0]  # Only their shapes are used.

    def turn(
        n: tf.Tensor, arrays: list[tf.TensorArray], sums: list[tf.Tensor]
    ) -> tuple[tf.Tensor, list[tf.TensorArray], list[tf.Tensor]]:
        outputs, sums = body([each[n] for each in blocks], sums)
        return n + 1, [a.write(n, output) for a, output in zip(arrays, outputs, strict=True)], sums

    arrays = [tf.TensorArray(form.dtype, count, element_shape=form.shape) for form in forms]
    _, arrays, sums = tf.while_loop(
        lambda n, *_: n < count, turn, (0, arrays, sums), parallel_iterations=1
    )
    pairs = zip(arrays, forms, strict=True)
    return [tf.reshape(array.stack(), [-1, *form.shape[1:]]) for array, form in pairs], sums
