"""Runs a short micro-batch in the shape of a full one, so that one TPU program serves both.

The extra rows are copies of a real example. The pass is traced once to find where it adds up or
counts rows, and then again with a mask at each of those places. That covers the loss, the metrics
and batch norm alike, in the user's code as in Keras's.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import tensorflow as tf

from dist_train.compat import graph_copy, keras_passes, static_shapes, tapes
from dist_train.inspection import levels, proof, row_sums
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.inspection.row_sums import CountInput, Inputs, RowsInput, Unmaskable
from dist_train.update.accumulate import StepInputs
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import Pass, Rewrite
from dist_train.update.sums import Sums
from dist_train.update.whole_batch import MOVING_ROWS

_Plan = Mapping[str, tuple[str, Inputs]]  # Each op's type and inputs, by its name in the pass.


class RowMasks(Rewrite):
    name = "row_masks"

    def applies(self, context: UpdateContext) -> bool:
        pipeline, analysis = context.pipeline, context.analysis
        if context.always_full or analysis.syncs or pipeline.format.padding:
            return False
        if analysis.objective.joins_terms:  # A custom gradient may turn a row's zeros into more.
            return False
        return analysis.objective.keeps_rows_apart or (pipeline.rows == 1 and not pipeline.may_grow)

    def wrap_pass(self, context: UpdateContext, add: Pass) -> Pass:
        def masked(
            sums: Sums, leaves: Sequence[tf.Tensor], inputs: StepInputs, *rest: object
        ) -> object:
            def on(given: Sequence[tf.Tensor]) -> object:
                return add(sums, given, inputs, *rest)

            if not inputs.real_rows:
                return on(leaves)
            return on_real_rows(on, leaves, inputs.real_rows[0], context.analysis)

        return cast(Pass, masked)


def on_real_rows(
    body: Callable[[Sequence[tf.Tensor]], object],
    leaves: Sequence[tf.Tensor],
    rows: tf.Tensor,
    analysis: GraphAnalysis,
) -> object:
    """Returns `body(leaves)` with only the first `rows` rows counted, or raises `Unmaskable`.

    Args:
        leaves: Tensors of a known shape [width, ...].
        rows: From 1 to the width.
    """
    # Where a wider batch may follow, any obstacle to its masks has to show before training.
    if (width := leaves[0].shape[0]) == 1 and not analysis.pipeline.may_grow:
        return body(leaves)
    count = proof.prime_count(analysis, leaves)
    with tapes.inlining_functions(), static_shapes.of_calls(), keras_passes.counting_by_label():
        plan = _plan(body, leaves, count)
        if width == 1:
            return body(leaves)
        with tf.name_scope("padded") as scope, _masking(plan, scope, width, rows):
            return body(leaves)


def _plan(
    body: Callable[[Sequence[tf.Tensor]], object], leaves: Sequence[tf.Tensor], count: int
) -> _Plan:
    def reference(*given: tf.Tensor) -> None:
        with tf.name_scope("padded"):
            body(given)

    specs = [tf.TensorSpec([count, *leaf.shape[1:]], leaf.dtype) for leaf in leaves]
    try:
        with graph_copy.backward_passes() as spans:
            graph = graph_copy.trace(reference, specs).graph
    except (ValueError, TypeError, tf.errors.OpError) as error:
        raise Unmaskable(f"the step fails on other sizes: {levels.summary(error)}") from None
    every = graph.get_operations()
    operations = [op for op in every if f"/{MOVING_ROWS}/" not in op.name]
    backward = {every[position] for span in spans.get(graph, ()) for position in span}
    return {
        op.name.removeprefix("padded/"): (op.type, inputs)
        for op, inputs in row_sums.find(operations, backward, count).items()
    }


@contextlib.contextmanager
def _masking(plan: _Plan, scope: str, width: int, rows: tf.Tensor) -> Iterator[None]:
    waiting, differs = dict(plan), "the step builds another graph for another number of rows"

    def edit(name: str, kind: str, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        planned, changes = waiting.pop(name.removeprefix(scope), (kind, {}))
        if planned != kind:
            raise Unmaskable(differs)
        for position, change in changes.items():
            tensor = inputs[position]
            if isinstance(change, CountInput):
                expected, value = change.factor * float(width) ** change.powers, _value(tensor)
                if value is None or not np.allclose(value, expected, 1e-2, 0):
                    raise Unmaskable(differs)
                inputs[position] = _recounted(tensor, change, rows)
            elif tensor.shape[change.axis] == change.repeats * width * change.inner:
                inputs[position] = _masked(tensor, change, kind, width, rows)
            else:
                raise Unmaskable(differs)
        return inputs

    with graph_copy.editing_inputs(edit):
        yield
    if waiting:
        raise Unmaskable(differs)


def _value(tensor: tf.Tensor) -> np.ndarray | None:
    value = static_shapes.constant_value(tensor)
    return None if value is None else np.asarray(value, float)


def _recounted(tensor: tf.Tensor, count: CountInput, rows: tf.Tensor) -> tf.Tensor:
    """Returns the value that a count would have with only the real rows."""
    dtype = tensor.dtype if tensor.dtype.size > 2 else tf.float32
    real, factor = tf.cast(rows, dtype), tf.constant(count.factor.astype(dtype.as_numpy_dtype))
    value = factor * tf.where(count.powers > 0, real, 1) * tf.where(count.powers > 1, real, 1)
    if (count.powers < 0).any():
        value /= tf.where(count.powers < 0, real, 1)
    return tf.broadcast_to(tf.cast(value, tensor.dtype), tensor.shape)


def _masked(tensor: tf.Tensor, at: RowsInput, kind: str, width: int, rows: tf.Tensor) -> tf.Tensor:
    """Gives the extra rows the value that leaves a reduction of this `kind` as it is."""
    is_real = tf.range(tensor.shape[at.axis]) // at.inner % width < rows
    is_real = tf.reshape(is_real, [-1] + [1] * (tensor.shape.rank - at.axis - 1))
    if kind == "Mean":  # It divides by the width.
        wide = tf.float64 if tensor.dtype == tf.float64 else tf.float32
        tensor = tf.cast(tf.cast(tensor, wide) * (width / tf.cast(rows, wide)), tensor.dtype)
    neutral = kind == "All"
    if kind in ("Max", "Min"):
        neutral = tensor.dtype.min if kind == "Max" else tensor.dtype.max
    return tf.where(is_real, tensor, np.array(neutral, tensor.dtype.as_numpy_dtype))
