"""Reduce: what a replica has summed, packed into few buffers and summed over the replicas once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from dist_train.compat.tensor_types import Variable
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.update.context import UpdateContext

Slices = tuple[tf.Tensor, tf.Tensor]  # A sparse gradient: indices as [n], and values as [n, ...].


class Sums(NamedTuple):
    """Everything that adds up over micro-batches and replicas.

    Attributes:
        examples: The number of examples, as a scalar.
        totals: Σ wℓ for each term of the loss, as [term].
        weights: Σ w for each term, as [term].
        changes: What the forward pass added to each variable that it writes, in its shape.
        gradients: The gradient of the scaled totals, for each dense `(divisor, variable)`.
    """

    examples: tf.Tensor
    totals: tf.Tensor
    weights: tf.Tensor
    changes: list[tf.Tensor]
    gradients: list[tf.Tensor]


def sum_dtype(variable: Variable) -> tf.DType:
    return tf.float64 if tf.as_dtype(variable.dtype) == tf.float64 else tf.float32


def change_dtype(variable: Variable, group: WorkerGroup) -> tf.DType:
    """Returns the type in which a variable's changes are summed: exact for a counter."""
    is_counter = variable.dtype.is_integer and not group.policy.static_shapes
    return tf.float64 if is_counter else sum_dtype(variable)


class GradientPacker:
    """Lays `Sums` out in buffers.

    Small tensors share a flat buffer, since a collective's cost is then mostly its launch.
    Large ones travel as they are, which saves copying them in and out.
    """

    def __init__(self, context: UpdateContext) -> None:
        analysis, options, group = context.analysis, context.options, context.group

        def like(variable: Variable) -> tf.TensorSpec:
            return tf.TensorSpec(variable.shape, sum_dtype(variable))

        per_term = tf.TensorSpec([len(analysis.terms)])
        gradients = [like(variable) for _, variable in analysis.dense]
        changes = [tf.TensorSpec(v.shape, change_dtype(v, group)) for v in analysis.state]
        self.specs = Sums(tf.TensorSpec([]), per_term, per_term, changes, gradients)
        self._group = group
        self._limit = options.pack_bytes
        self._flat = [tf.TensorSpec([]), *tf.nest.flatten(self.specs)]  # `more` goes first.
        narrow = tf.as_dtype(options.reduce_dtype if group.replicas > 1 else "float32")

        self._buffers: list[tuple[tf.DType, list[int]]] = []
        filling: dict[tf.DType, tuple[list[int], int]] = {}
        for index, spec in enumerate(self._flat):
            is_gradient = index >= len(self._flat) - len(gradients)
            dtype = narrow if is_gradient and spec.dtype == tf.float32 else spec.dtype
            size = spec.shape.num_elements() * dtype.size
            if is_gradient and size >= self._limit:
                self._buffers.append((dtype, [index]))
                continue
            members, used = filling.get(dtype, ([], 0))
            if not members or (is_gradient and used >= self._limit):
                members, used = [], 0
                self._buffers.append((dtype, members))
            members.append(index)
            filling[dtype] = members, used + size

    def zeros(self, leaves: Sequence[tf.Tensor] = ()) -> Sums:
        return tf.nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), self.specs)

    def pack(self, sums: Sums, more: tf.Tensor) -> list[tf.Tensor]:
        """Flattens `sums` into buffers. `more` is 1 if this replica has more data, and else 0."""
        flat = [more, *tf.nest.flatten(sums)]
        buffers = []
        for dtype, members in self._buffers:
            parts = [tf.cast(flat[index], dtype) for index in members]
            flattened = [tf.reshape(part, [-1]) for part in parts]
            buffers.append(parts[0] if len(parts) == 1 else tf.concat(flattened, 0))
        return buffers

    def unpack(self, buffers: list[tf.Tensor]) -> tuple[Sums, tf.Tensor]:
        """Returns the sums, and how many replicas have more data in this epoch."""
        flat: dict[int, tf.Tensor] = {}
        for (_, members), buffer in zip(self._buffers, buffers, strict=True):
            specs = [self._flat[index] for index in members]
            sizes = [spec.shape.num_elements() for spec in specs]
            parts = [buffer] if len(members) == 1 else tf.split(buffer, sizes)
            for index, spec, part in zip(members, specs, parts, strict=True):
                flat[index] = tf.cast(tf.reshape(part, spec.shape), spec.dtype)
        more, *rest = (flat[index] for index in range(len(flat)))
        return tf.nest.pack_sequence_as(self.specs, rest), more

    def reduce(
        self, buffers: list[tf.Tensor], slices: list[Slices]
    ) -> tuple[list[tf.Tensor], list[Any]]:
        """Sums the buffers over all replicas, and joins their sparse gradients.

        Call it in a replica.
        """
        if self._group.replicas == 1:
            return buffers, slices
        # Joining two buffers would make the one that is ready wait for the other.
        joined = 1 if self._group.overlaps else self._limit
        options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=joined)

        def across(strategy: tf.distribute.Strategy, values: list[tf.Tensor]) -> list[Any]:
            reduced: dict[int, Any] = {}
            for dtype in dict.fromkeys(dtype for dtype, _ in self._buffers):  # NCCL takes one.
                indices = [
                    n for n, (buffer_dtype, _) in enumerate(self._buffers) if buffer_dtype == dtype
                ]
                pairs = [(values[index], values[index]) for index in indices]
                results = strategy.extended.batch_reduce_to("SUM", pairs, options)
                reduced |= dict(zip(indices, results, strict=True))
            return [reduced[index] for index in range(len(values))]

        # Not `context.all_reduce`, which also builds a gradient for itself.
        context = tf.distribute.get_replica_context()
        buffers = context.merge_call(across, (buffers,))
        return buffers, [tuple(self._group.all_gather(pair)) for pair in slices]
