"""Removes from a batch's outputs the rows and the positions that only filled it up."""

import collections
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from dist_train.compat.tensor_types import ArrayNest, Nest, SpecNest
from dist_train.data.elements import ElementFormat
from dist_train.data.pipeline import InputPipeline
from dist_train.engine.program import Program
from dist_train.errors import UsageError

# By an output's position, the padded inputs whose length it may have, as in `masked_inputs`.
# It is `None` if no input is padded.
Followed = Mapping[int, Sequence[int]] | None


def followed_inputs(
    program: Program, pipeline: InputPipeline, call: Callable[[Sequence[tf.Tensor]], Nest]
) -> Followed:
    """Finds them by giving each padded input another length, for one example."""
    if not (masked := pipeline.format.masked_inputs):
        return None

    def output_lengths(lengths: Sequence[int]) -> list[int | None]:
        leaves = list(pipeline.format.sample(pipeline.first, 1))
        for pair, length in zip(masked, lengths, strict=True):
            for n in pair:
                leaves[n] = tf.gather(leaves[n], [0] * length, axis=1)
        outputs = map(tf.convert_to_tensor, tf.nest.flatten(call(leaves)))
        return [each.shape[1] if each.shape.rank > 1 else None for each in outputs]

    followed: dict[int, list[int]] = {}
    with program.tracker.eagerly(program.group.host), program.objectives[0].without_statistics():
        for longer in range(len(masked)) if len(masked) > 1 else ():
            try:
                found = output_lengths([2 + (n == longer) for n in range(len(masked))])
            except (ValueError, tf.errors.InvalidArgumentError):
                continue  # It has to be as long as another input.
            for output, length in enumerate(found):
                candidates = followed.setdefault(output, list(range(len(masked))))
                candidates[:] = [n for n in candidates if (n == longer) == (length == 3)]
    return collections.defaultdict(lambda: range(len(masked)), followed)


def lengths(format: ElementFormat, leaves: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns a zero and then each padded input's real length, as [row, 1 + inputs]."""
    masks = (leaves[mask] for _, mask in format.masked_inputs)
    steps = (tf.reduce_any(mask, list(range(2, mask.shape.rank))) for mask in masks)
    counts = [tf.reduce_sum(tf.cast(each, tf.int64), 1) for each in steps]
    return tf.stack([tf.zeros(tf.shape(leaves[0])[:1], tf.int64), *counts], 1)


def real_rows(
    flat: list[list[tf.Tensor]],
    rows: np.ndarray,
    specs: SpecNest,
    kept_whole: bool,
    followed: Followed,
) -> ArrayNest:
    """Joins the replicas' outputs. One whose shape varies becomes an array of arrays.

    Args:
        flat: Each output from every replica, and last what `lengths` has returned.
        rows: The number of real rows on each replica.
    """
    if not rows.any():
        raise UsageError("The data was empty. A generator must start afresh each time.")

    def real(parts: Sequence[tf.Tensor]) -> np.ndarray:
        kept = []
        for part, of_batch, count in zip(parts, flat[-1], rows, strict=True):
            if count and not kept_whole and part.shape[:1] != of_batch.shape[:1]:
                raise UsageError(
                    f"An output of the model has the shape {part.shape} for {of_batch.shape[0]} "
                    "examples. Give it one row for each."
                )
            if count:
                kept.append(part.numpy() if kept_whole else part.numpy()[:count])
        array = np.concatenate(kept)
        return array.astype("float32") if array.dtype.name == "bfloat16" else array

    *arrays, of_inputs = map(real, flat)
    for n, spec in enumerate(tf.nest.flatten(specs)):
        if spec.shape.rank and not spec.shape[1:].is_fully_defined():
            ragged = np.empty(len(arrays[n]), object)
            for row, values in enumerate(arrays[n]):
                if followed is not None and spec.shape[1] is None:
                    values = values[: _one_of(of_inputs[row, 1:], followed[n])]
                ragged[row] = values
            arrays[n] = ragged
    return tf.nest.pack_sequence_as(specs, arrays)


def _one_of(lengths: np.ndarray, candidates: Sequence[int]) -> int:
    if len(found := {int(lengths[n]) for n in candidates}) != 1:
        raise UsageError(
            "An output's length varies, and it is not clear which padded input it follows. Batch "
            "the data yourself, with padded_batch."
        )
    return found.pop()
