"""Runs a few examples through an objective, plainly or as training does, for the audit."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dist_train.compat import internals, variables
from dist_train.compat.tensor_types import Gradient
from dist_train.data import samples
from dist_train.data.batching import ReplicaBatch
from dist_train.inspection.row_sums import Unmaskable
from dist_train.rewrites import row_masks
from dist_train.rewrites.sharding import split
from dist_train.rewrites.sharding.weight_shards import WeightShards
from dist_train.rewrites.trim_padding import TrimPadding
from dist_train.step import whole_loss
from dist_train.step.outputs import OutputForm
from dist_train.update.accumulate import accumulator_for
from dist_train.update.context import UpdateContext
from dist_train.update.reduce import GradientPacker
from dist_train.update.rewrite import Rewrite
from dist_train.update.sums import Slices, Sums
from dist_train.update.whole_batch import WholeBatch

_ROWS = 2  # In each of up to three micro-batches.
_BUCKETS = 4099  # A sparse gradient's rows are added into so many, since its table may be huge.


class Result(NamedTuple):
    """What is summed over the examples: each term's total and weight, gradients and metrics."""

    totals: list[np.ndarray]
    weights: list[np.ndarray]
    gradients: list[np.ndarray]
    metrics: list[np.ndarray]  # What has been added to the variables that are compared.


class AuditPasses:
    """The first worker's replicas get the examples. Each method gives `None` if its pass fails.

    Args:
        earlier: The objectives that come before this one in an update.
        example: The position in the sample of the only example to run. `None`: several run.
    """

    def __init__(
        self,
        context: UpdateContext,
        shards: WeightShards,
        earlier: Sequence[UpdateContext],
        example: int | None,
    ) -> None:
        self._context, self._analysis, self._group = context, context.analysis, context.group
        self._shards = shards
        self._earlier = [each.analysis.objective for each in earlier]
        pipeline = context.pipeline
        self._sample = samples.examples(pipeline)
        shape = len(self._group.devices), pipeline.layout.micro_batches
        self._rows = np.zeros(shape, np.int32)
        self._first = example or 0
        self._extra_rows = int(context.uses(row_masks.RowMasks))
        if example is None:
            self._rows[[0, 0, -1], [0, -1, 0]] = max(
                1, min(_ROWS, pipeline.rows - self._extra_rows)
            )
        else:
            self._rows[0, 0] = 1
        if self._analysis.objective.needs_whole_batch:
            self._rows[...] = pipeline.rows
        written = () if self._analysis.training else self._analysis.metric_variables
        self._metrics = [v for v in written if context.tracker.merges.get(id(v), "sum") == "sum"]

    def plain(self) -> Result | None:
        """Traces the objective alone, with no rewrite, and runs it on one copy of whole weights."""
        group, pipeline = self._group, self._context.pipeline
        self._shards.variables.join()
        self._clear_metrics()
        first = group.host if self._shards.weights else group.backend.plain_device
        devices = dict.fromkeys([first, group.host])
        attempts = [self._rows]
        if self._rows.size == group.size == 1:  # A step that is not cut may name its batch size.
            attempts.append(np.full_like(self._rows, pipeline.rows))
        for rows in attempts if group.is_chief and not self._analysis.syncs else ():
            for device in devices:
                with contextlib.suppress(Exception):  # Training reports the user's errors.
                    result, self._rows = self._on_one_device(rows, device, self._metrics), rows
                    return result
        return None

    def rewritten(self, rewrites: Sequence[Rewrite]) -> Result | None:
        """Runs the accumulation and the reduce on all replicas, with these rewrites."""
        context, group = self._context, self._group
        is_trimmed = any(isinstance(rewrite, TrimPadding) for rewrite in rewrites)
        batch = self._batch(is_trimmed)
        context = dataclasses.replace(
            context,
            pipeline=context.pipeline if is_trimmed else context.pipeline.trimming(None),
            analysis=dataclasses.replace(self._analysis, pooled=()),
            rewrites=[each for each in context.rewrites if each in rewrites or not each.is_audited],
            jit=False,
            always_full=False,
            row_counts=group.backend.fixed_row_counts(np.asarray(batch.rows)),
        )
        packer = GradientPacker(context)
        accumulator = (WholeBatch if self._analysis.outputs else accumulator_for)(context, packer)

        def reduced(buffers: list[tf.Tensor], slices: list[Slices]) -> tuple[Sums, list[Slices]]:
            buffers, slices = packer.reduce(buffers, slices)
            return packer.unpack(buffers)[0], slices

        def audited(parts: ReplicaBatch) -> tuple[Sums, list[Slices]]:
            if self._earlier:
                group.strategy.run(self._skip_earlier_objectives)
            return accumulator.run(parts, reduced)

        self._shards.variables.split()
        self._clear_metrics()
        try:
            with tf.device(group.host), group.backend.running_once():
                parts = tf.nest.map_structure(lambda x: group.per_replica(tf.unstack(x)), batch)
                # A call of the `tf.function` itself would count towards a warning of retracing.
                traced = tf.function(audited, autograph=False).get_concrete_function(parts)
                if any(rewrite.remembers for rewrite in rewrites):
                    traced(parts)
                    self._clear_metrics()
                return self._result(*traced(parts))
        except (ValueError, TypeError, LookupError, tf.errors.InvalidArgumentError):
            if group.size > 1:  # The other workers may be waiting in a collective.
                raise
            return None

    def with_and_without_masks(self) -> tuple[Result | None, Result | None]:
        """Runs on the host with an extra row under `RowMasks`, and plainly. Every write counts."""
        self._shards.variables.join()
        plain = None
        with contextlib.suppress(Exception):  # Training reports the user's errors.
            plain = self._on_one_device(self._rows, self._group.host, self._analysis.written)
        try:
            masked = plain and self._on_one_device(
                self._rows, self._group.host, self._analysis.written, is_padded=True
            )
        except Unmaskable:  # The loop then finds that out too, and uses no masks.
            masked = plain
        return masked, plain

    def _clear_metrics(self) -> None:
        for copy in (copy for variable in self._metrics for copy in self._group.parts(variable)):
            copy.assign(tf.zeros_like(copy))

    def _skip_earlier_objectives(self) -> None:
        """Tells a replayed `train_step` that its earlier updates have changed nothing."""
        for objective in self._earlier:
            objective.before_apply()
            objective.after_apply()

    def _examples(self, rows: np.ndarray) -> np.ndarray:
        """Returns the sample's index for each row, as [replica, micro-batch, row]."""
        starts = np.cumsum(rows).reshape(rows.shape) - rows + self._first
        width = min(rows.max() + self._extra_rows, self._context.pipeline.rows)
        return (starts[..., None] + np.arange(width)) % self._sample[0].shape[0]

    def _batch(self, is_trimmed: bool) -> ReplicaBatch:
        """Returns the examples as the input pipeline would, with a leading axis of replicas."""
        format, lead = self._context.pipeline.format, self._rows.shape
        with tf.device(self._group.host):
            leaves = tuple(tf.gather(leaf, self._examples(self._rows)) for leaf in self._sample)
            leaves = self._context.pipeline.streams.delivery.as_delivered(leaves)
            rows = tf.constant(self._rows * self._group.is_chief)
            sizes = [leaves[n].shape[3:].as_list() for n in format.varying if format.batched]
            extents = tuple(tf.broadcast_to(each, [*lead, len(each)]) for each in sizes)
            if format.padding and is_trimmed:
                leaves, rows, lengths = format.padding.regrouped(leaves, rows)
                extents = (lengths,)
            return ReplicaBatch(leaves, rows, extents, tf.zeros(lead[:1]))

    def _result(self, sums: Sums, slices: list[Slices]) -> Result:
        def first(value: tf.distribute.DistributedValues) -> np.ndarray:
            return np.asarray(self._group.parts(value)[0])

        gradients = [
            np.concatenate(self._group.parts(total)) if variable in self._shards else first(total)
            for (_, variable), total in zip(self._analysis.dense, sums.gradients, strict=True)
        ]
        gradients += [np.asarray(_in_buckets(*map(first, pair))) for pair in slices]
        metrics = [np.sum(self._group.parts(variable), 0) for variable in self._metrics]
        return Result(list(first(sums.totals)), list(first(sums.weights)), gradients, metrics)

    def _on_one_device(
        self, rows: np.ndarray, device: str, watched: Sequence[tf.Variable], is_padded: bool = False
    ) -> Result:
        """Runs each piece alone. With `is_padded`, one more example follows it under a mask.

        Args:
            watched: The variables whose changes are the result's `metrics`.
        """
        examples, tracker = self._examples(rows), self._context.tracker
        pieces = [examples[at][:count] for at, count in np.ndenumerate(rows) if count]
        if self._analysis.outputs:  # In the order in which a whole-batch loss gets them.
            is_real = np.arange(examples.shape[-1]) < rows.T[..., None]
            pieces = [np.swapaxes(examples, 0, 1)[is_real]]

        def of_piece(leaves: Sequence[tf.Tensor]) -> Result:
            return self._of_piece(leaves, watched)

        def of_padded(leaves: list[tf.Tensor]) -> object:
            real = tf.constant(leaves[0].shape[0] - 1)
            return row_masks.on_real_rows(of_piece, leaves, real, self._analysis)

        function = tf.function(of_padded if is_padded else of_piece, autograph=False)

        def run(piece: np.ndarray) -> Result:
            if is_padded:
                piece = np.append(piece, (piece[-1] + 1) % self._sample[0].shape[0])
            leaves = [tf.gather(leaf, piece) for leaf in self._sample]
            result = function.get_concrete_function(leaves)(leaves)
            return tf.nest.map_structure(np.array, result)  # A copy, which frees the device.

        with (
            tracker.eagerly(device),
            tracker.closed(),
            variables.unpacked(),
            internals.without_grappler(),
        ):
            results = map(run, pieces)
            return functools.reduce(lambda a, b: tf.nest.map_structure(np.add, a, b), results)

    def _of_piece(self, leaves: Sequence[tf.Tensor], watched: Sequence[tf.Variable]) -> Result:
        context, analysis, objective = self._context, self._analysis, self._analysis.objective
        batch = context.pipeline.format.assemble(leaves)

        def output_gradients(
            flat: list[tf.Tensor], form: OutputForm
        ) -> tuple[list[tf.Tensor], whole_loss.WholeBatchLoss]:
            given = batch, flat, form, True, analysis.variables, context.optimizer.loss_scale()
            return whole_loss.score(objective.score, *given, not objective.joins_terms)

        self._skip_earlier_objectives()
        before = [tf.cast(variable.read_value(), tf.float64) for variable in watched]
        with variables.restoring(analysis.written):
            result = objective.run(
                batch,
                analysis.training,
                analysis.variables,
                context.loss_factor(),
                analysis.divisor_names,
                output_gradients if analysis.outputs else None,
            )
            after = [tf.cast(variable.read_value(), tf.float64) for variable in watched]
        found = {
            (divisor, id(variable)): gradient
            for divisor, gradients in enumerate(result.gradients)
            for variable, gradient in zip(analysis.variables, gradients, strict=True)
        }
        dense = [self._dense(found[divisor, id(v)], v) for divisor, v in analysis.dense]
        sparse = (found[divisor, id(variable)] for divisor, variable in analysis.sparse)
        terms = [result.terms[name] for name in analysis.terms]
        return Result(
            [term.total for term in terms],
            [term.weight for term in terms],
            dense + [_in_buckets(each.indices, each.values) for each in sparse],
            list(map(tf.subtract, after, before)),
        )

    def _dense(self, gradient: Gradient, variable: tf.Variable) -> tf.Tensor:
        """Returns a gradient, or this worker's slices of it."""
        whole = tf.ensure_shape(tf.cast(tf.convert_to_tensor(gradient), tf.float32), variable.shape)
        if variable not in self._shards:
            return whole
        rows = split.as_rows(whole, self._group.replicas)
        return tf.reshape(rows[: len(self._group.devices)], [-1])


def _in_buckets(indices: np.ndarray | tf.Tensor, values: np.ndarray | tf.Tensor) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(tf.cast(values, tf.float32), indices % _BUCKETS, _BUCKETS)
