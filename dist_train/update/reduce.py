"""Reduce: what a replica has summed, packed into few buffers and summed over the replicas once."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from dist_train.update.context import UpdateContext
from dist_train.update.sums import Slices, Sums


class GradientPacker:
    """Lays `Sums` out in buffers.

    Small tensors share a flat buffer, since a collective's cost is then mostly its launch.
    Large ones travel as they are, which saves copying them in and out.
    """

    def __init__(self, context: UpdateContext) -> None:
        analysis, options, group = context.analysis, context.options, context.group

        per_term = tf.TensorSpec([len(analysis.terms)])
        gradients = [how.spec for how in context.gradient_sums]
        changes = [tf.TensorSpec(v.shape, context.change_dtype(v)) for v in analysis.state]
        self.specs = Sums(tf.TensorSpec([]), per_term, per_term, changes, gradients)
        self._group = group
        self._limit = options.pack_bytes
        self._flat = [tf.TensorSpec([]), *tf.nest.flatten(self.specs)]  # `more` goes first.
        self._buffers: list[tuple[tf.DType, list[int]]] = []
        filling: dict[tf.DType, tuple[list[int], int]] = {}
        self._reduced_already: set[int] = set()  # The buffers for which `is_reduced` holds.
        by_index = dict(enumerate(context.gradient_sums, len(self._flat) - len(gradients)))
        for index, spec in enumerate(self._flat):
            how, is_gradient = by_index.get(index), index in by_index
            if how and how.is_reduced:
                self._reduced_already.add(len(self._buffers))
                self._buffers.append((spec.dtype, [index]))
                continue
            dtype = context.sent_dtype(how.variable) if how else spec.dtype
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
        zeros = functools.cache(lambda spec: tf.zeros(spec.shape, spec.dtype))
        return tf.nest.map_structure(zeros, self.specs)

    def pack(self, sums: Sums, more: tf.Tensor) -> list[tf.Tensor]:
        """Flattens `sums` into buffers. `more` is 1 if this replica has more data, and else 0."""
        flat = [more, *tf.nest.flatten(sums)]
        buffers, reshaped = [], _Reshaper()
        for dtype, members in self._buffers:
            parts = [tf.cast(flat[index], dtype) for index in members]
            flattened = (reshaped(part, (-1,)) for part in parts)
            buffers.append(parts[0] if len(parts) == 1 else tf.concat(list(flattened), 0))
        return buffers

    def unpack(self, buffers: list[tf.Tensor]) -> tuple[Sums, tf.Tensor]:
        """Returns the sums, and how many replicas have more data in this epoch."""
        flat: dict[int, tf.Tensor] = {}
        reshaped = _Reshaper()
        for (_, members), buffer in zip(self._buffers, buffers, strict=True):
            specs = [self._flat[index] for index in members]
            sizes = [spec.shape.num_elements() for spec in specs]
            parts = [buffer] if len(members) == 1 else tf.split(buffer, sizes)
            for index, spec, part in zip(members, specs, parts, strict=True):
                flat[index] = tf.cast(reshaped(part, tuple(spec.shape)), spec.dtype)
        more, *rest = (flat[index] for index in range(len(flat)))
        return tf.nest.pack_sequence_as(self.specs, rest), more

    def reduce(
        self, buffers: list[tf.Tensor], slices: list[Slices]
    ) -> tuple[list[tf.Tensor], list[Slices]]:
        """Sums the buffers over all replicas, and joins their sparse gradients.

        Call it in a replica.
        """
        if self._group.replicas == 1:
            return buffers, slices
        # Joining two buffers would make the one that is ready wait for the other.
        joined = 1 if self._group.backend.overlaps else self._limit
        options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=joined)

        dtypes = {
            n: dtype for n, (dtype, _) in enumerate(self._buffers) if n not in self._reduced_already
        }

        def across(
            strategy: tf.distribute.Strategy, values: dict[int, tf.Tensor]
        ) -> dict[int, tf.Tensor]:
            reduced: dict[int, tf.Tensor] = {}
            for dtype in dict.fromkeys(dtypes.values()):  # NCCL takes one at a time.
                indices = [index for index in dtypes if dtypes[index] == dtype]
                pairs = [(values[index], values[index]) for index in indices]
                results = strategy.extended.batch_reduce_to("SUM", pairs, options)
                reduced |= dict(zip(indices, results, strict=True))
            return reduced

        # Not `context.all_reduce`, which also builds a gradient for itself.
        context = tf.distribute.get_replica_context()
        reduced = context.merge_call(across, ({index: buffers[index] for index in dtypes},))
        buffers = [reduced.get(index, buffer) for index, buffer in enumerate(buffers)]
        return buffers, [tuple(self._group.collectives.concat(pair)) for pair in slices]


class _Reshaper:
    """Reshapes many tensors with few ops: one constant for each shape, and no op for no change."""

    def __init__(self) -> None:
        self._constant = functools.cache(lambda shape: tf.constant(shape, tf.int32))

    def __call__(self, tensor: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
        has_shape = tensor.shape.rank == 1 if shape == (-1,) else tensor.shape == shape
        return tensor if has_shape else tf.reshape(tensor, self._constant(shape))
