"""Cuts a source into updates, and each update into one batch per replica."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from dist_train.compat.tensor_types import Count, Nest, SpecNest
from dist_train.data import agreement
from dist_train.data.elements import ElementFormat, Leaves
from dist_train.data.layout import (
    BatchLayout,
    assign_any_update,
    assign_full_update,
    assign_rows,
    assign_update,
    ceil,
    split,
)
from dist_train.data.order import Order, no_autograph, numbered
from dist_train.data.sources import DatasetSource, IndexedSource, Source

_BULK_VALUES = 2**16
_NOT_MASKED = (
    "The model's mask hides all of an example, or not all of its padding, so its result would "
    "depend on the other examples' lengths. Filter out the examples that hold nothing but padding."
)
_UNEVEN = (
    "A batch's members differ in length, though the first batch's did not. To have such batches "
    "kept whole, start the data with one. The lengths:"
)


_NOT_ALIKE = (
    "The batches of one update differ in shape, and a TPU needs one. Pad them to one shape, or set "
    "accumulation_steps=1."
)

_Stack = tuple[Leaves, tf.Tensor, Leaves]  # An update's batches, their rows, and their extents.
_Block = tuple[Leaves, tf.Tensor]  # The elements of one update, and their number.


class ReplicaBatch(NamedTuple):
    """One replica's part of one update.

    Attributes:
        leaves: The data, stacked as [micro-batch, row, ...] and filled up to one shape.
        rows: The real rows of each micro-batch. The model never sees the others.
        extents: For batched data whose lengths vary, each micro-batch's own sizes after the
            row axis, per varying leaf. For trimmed data, only each micro-batch's length.
        more: 1 if this worker has more data in this epoch, else 0.
        whole_loss_parts: What each example carries of a whole-batch loss. That loss's gradients
            with respect to the outputs then follow the data in `leaves`.
        digests: On several workers that each read the whole update, a digest of each member of it.
            `Delivery` takes them out before the batch reaches a replica.
    """

    leaves: Leaves
    rows: tf.Tensor
    extents: Leaves
    more: tf.Tensor
    whole_loss_parts: Any = ()  # A `WholeBatchLoss`, from a layer above.
    digests: tf.Tensor | tuple[()] = ()

    def at_least_one_row(self) -> "ReplicaBatch":
        return self._replace(rows=tf.maximum(self.rows, 1))

    def micro_batch(self, index: Count, format: ElementFormat) -> list[tf.Tensor]:
        """Returns the leaves of one micro-batch as [row, ...], without their padding."""
        leaves = [leaf[index][: self.rows[index]] for leaf in self.leaves]
        if format.padding:  # The stand-in for an empty micro-batch needs a position too.
            return format.padding.trimmed(leaves, tf.maximum(self.extents[0][index], 1))
        for position, extent in zip(format.varying, self.extents, strict=False):
            size = tf.concat([[self.rows[index]], extent[index]], 0)
            leaf = tf.slice(leaves[position], tf.zeros_like(size), size)
            leaves[position] = tf.ensure_shape(leaf, [None, *format.shapes[position]])
        return leaves


def epoch_batches(
    source: Source,
    format: ElementFormat,
    layout: BatchLayout,
    local_replicas: range,
    order: Order,
    start: tf.Tensor,
) -> tf.data.Dataset:
    """Returns one stacked `ReplicaBatch` for each update, from position `start` on.

    Each tensor has a leading axis for `local_replicas`, so a leaf has the shape [replica, micro-
    batch, row, ...].

    An update is cut into micro-batches first, and those are cut among the replicas, so that a
    synchronised batch norm sees the same examples on any number of replicas. An epoch with no data
    gives one update with no rows.
    """
    updates = _dealt_updates(source, format, layout, local_replicas, order, start)
    if not (padding := format.padding):
        return updates

    def by_length(batch: ReplicaBatch) -> ReplicaBatch:
        leaves, rows, lengths = padding.regrouped(batch.leaves, batch.rows)
        return batch._replace(leaves=leaves, rows=rows, extents=(lengths,))

    return updates.map(no_autograph(by_length))


def _dealt_updates(
    source: Source,
    format: ElementFormat,
    layout: BatchLayout,
    local_replicas: range,
    order: Order,
    start: tf.Tensor,
) -> tf.data.Dataset:
    def with_digests(batch: ReplicaBatch, update: Leaves) -> ReplicaBatch:
        if not format.compared:
            return batch
        digests = agreement.of_update([update[index] for index in format.compared])
        return batch._replace(digests=tf.stack([digests] * len(local_replicas)))

    def deal_stack(stack: _Stack, *rest: tf.Tensor) -> ReplicaBatch:
        shaped = _of_one_shape(format, stack) if format.buckets or format.why_unbucketed else stack
        return with_digests(_deal_batches(layout, local_replicas, shaped, *rest), stack[0])

    if format.batched:
        blocks = _look_ahead(_stacked_batches(source, format, layout, order, start))
        return blocks.map(no_autograph(deal_stack))

    deferred = loads_own_rows(source, format)
    if deferred and isinstance(source, IndexedSource):
        permutation = order.permutation(source.size)
        if not (source.transforms or format.padding):
            return _in_bulk(source, format, layout, local_replicas, permutation, start)
        blocks = _index_blocks(permutation, source.size, layout.stride, start)
    elif deferred:
        keys = source.keys_in_lanes(order, start, layout.wanted_lanes(local_replicas, source.lanes))
        blocks = _look_ahead(_counted(keys.batch(layout.stride)))
    elif format.varying or format.kept_whole:
        examples = _noted(source, format, order, start).map(_spread(format.flatten, format.spec))
        blocks = _look_ahead(_counted(examples.padded_batch(layout.stride)))
    else:  # A map for each example would cost more than a small model does.
        blocks = _look_ahead(_counted(_noted(source, format, order, start).batch(layout.stride)))

    def deal(index: tf.Tensor, block: tuple[Leaves, tf.Tensor, tf.Tensor]) -> ReplicaBatch:
        keys, count, more = block
        indices, rows = assign_update(layout, local_replicas, count)
        for check in () if format.is_unpadded else format.mask_checks:
            is_hidden = tf.reduce_all(format.ignores_padding(check, keys))
            tf.debugging.Assert(is_hidden | (count == 0), [_NOT_MASKED])
        if not deferred:
            padded = format.buckets.padded(keys) if format.buckets else keys
            leaves = tuple(format.narrow(tf.gather(leaf, indices)) for leaf in padded)
        elif source.transforms:
            wanted, slots = tf.unique(tf.reshape(indices, [-1]))
            seeds = order.key(1, start + index * layout.stride + tf.cast(wanted, tf.int64))
            made = _transform_each(source, format, source.load(tf.gather(keys[0], wanted)), seeds)
            leaves = tuple(tf.gather(leaf, tf.reshape(slots, indices.shape)) for leaf in made)
        else:
            loaded = source.load(tf.gather(keys[0], indices))
            leaves = tuple(map(format.narrow, tf.nest.flatten(loaded)))
        if deferred and source.taken and not order.is_look:
            positions = start + index * layout.stride + tf.cast(indices, tf.int64)
            source.taken.tap(order.epoch, positions, checksums(format, leaves, tf.size(indices)))
        return with_digests(
            ReplicaBatch(leaves, rows, (), tf.fill([len(local_replicas)], more)), keys
        )

    threads = tf.data.AUTOTUNE if deferred and source.transforms else None
    return numbered(blocks).map(no_autograph(deal), num_parallel_calls=threads)


def loads_own_rows(source: Source, format: ElementFormat) -> bool:
    """Returns whether keys are dealt out first, so that each worker loads only its own examples.

    Lengths that vary are padded to the longest of the whole update, which needs every example.
    """
    return not (format.batched or format.varying or isinstance(source, DatasetSource))


def checksums(format: ElementFormat, elements: Nest, count: Count) -> tf.Tensor:
    """Returns int64 of shape [count], for leaves that each hold `count` elements."""
    leaves = map(format.narrow, tf.nest.flatten(elements))
    prints = [tf.fingerprint(tf.reshape(leaf, [count, tf.size(leaf) // count])) for leaf in leaves]
    return tf.bitcast(tf.fingerprint(tf.concat(prints, 1)), tf.int64)


def _noted(
    source: Source, format: ElementFormat, order: Order, start: tf.Tensor
) -> tf.data.Dataset:
    """Returns the source's elements, and has its `Taken` note each one that is read."""
    elements = source.elements(order, start)
    if not (taken := source.taken) or order.is_look:
        return elements

    def note(position: tf.Tensor, element: Nest) -> Nest:
        taken.tap(order.epoch, position, checksums(format, element, 1))
        return element

    return numbered(elements, start).map(no_autograph(note))


def empty_like(spec: SpecNest) -> Nest:
    """Returns zeros for a nest of specs, with 1 for each unknown size."""
    return tf.nest.map_structure(
        lambda leaf: tf.zeros([1 if size is None else size for size in leaf.shape], leaf.dtype),
        spec,
    )


def _spread(function: Callable[[Nest], Nest], spec: SpecNest) -> Callable[..., Nest]:
    """Undoes the way `Dataset.map` spreads a tuple over its function's arguments."""
    return no_autograph(lambda *parts: function(parts if type(spec) is tuple else parts[0]))


def _in_bulk(
    source: IndexedSource,
    format: ElementFormat,
    layout: BatchLayout,
    local_replicas: range,
    permutation: tf.Tensor,
    start: Count,
) -> tf.data.Dataset:
    """Builds the batches of many updates at a time, with their replicas along one axis.

    For a small model, running a pipeline once per update would cost more than the update.
    """
    size = layout.stride
    values = sum(leaf.shape.num_elements() for leaf in tf.nest.flatten(format.spec))
    span = size * max(1, _BULK_VALUES // max(1, values * size))

    def deal(first: tf.Tensor) -> ReplicaBatch:
        keys = permutation[first : first + span]
        earlier = (tf.size(keys) - 1) // size  # The updates before the last, which may be short.
        full = assign_full_update(layout, local_replicas)
        last = assign_any_update(layout, local_replicas, tf.size(keys) - earlier * size)
        indices, rows = (
            tf.concat([tf.broadcast_to(of_full, [earlier, *of_full.shape]), of_last[None]], 0)
            for of_full, of_last in zip(full, last, strict=True)
        )
        starts = tf.range(earlier + 1) * size
        dealt = tf.gather(keys, indices + starts[:, None, None, None])
        loaded = source.load(tf.reshape(dealt, [-1, *full[0].shape[1:]]))
        more = tf.cast(first + tf.cast(starts, tf.int64) + size < source.size, tf.float32)
        return ReplicaBatch(
            leaves=tuple(map(format.narrow, tf.nest.flatten(loaded))),
            rows=tf.reshape(rows, [-1, layout.micro_batches]),
            extents=(),
            more=tf.reshape(tf.tile(more[:, None], [1, len(local_replicas)]), [-1]),
        )

    return tf.data.Dataset.range(start, source.size, span).map(no_autograph(deal))


def _index_blocks(permutation: tf.Tensor, total: int, size: int, start: Count) -> tf.data.Dataset:
    def block(first: tf.Tensor) -> Nest:
        keys = permutation[first : first + size]
        return (keys,), tf.size(keys), tf.cast(first + size < total, tf.float32)

    return tf.data.Dataset.range(start, total, size).map(no_autograph(block))


def _counted(batches: tf.data.Dataset) -> tf.data.Dataset:
    def count(*parts: Nest) -> Nest:
        leaves = tuple(tf.nest.flatten(parts))
        return leaves, tf.shape(leaves[0])[0]

    return batches.map(no_autograph(count))


def _look_ahead(blocks: tf.data.Dataset) -> tf.data.Dataset:
    """Adds to each `(payload, count)` whether another follows, by holding it back one step."""
    end = empty_like(blocks.element_spec)

    def hold(held: _Block, block: _Block) -> tuple[_Block, tuple[Leaves, tf.Tensor, tf.Tensor]]:
        return block, (*held, tf.cast(block[1] > 0, tf.float32))

    delayed = blocks.concatenate(tf.data.Dataset.from_tensors(end)).scan(end, no_autograph(hold))
    return delayed.filter(no_autograph(lambda _, count, more: (count > 0) | (more == 0)))


def _transform_each(
    source: Source, format: ElementFormat, loaded: Nest, seeds: tf.Tensor
) -> Leaves:
    def transform(pair: tuple[Nest, tf.Tensor]) -> Leaves:
        return format.flatten(source.transform(*pair))

    specs = [
        tf.TensorSpec(leaf.shape, format.narrow(tf.zeros([], leaf.dtype)).dtype)
        for leaf in tf.nest.flatten(format.spec)
    ]
    return tuple(
        tf.map_fn(no_autograph(transform), (loaded, seeds), fn_output_signature=tuple(specs))
    )


def _stacked_batches(
    source: Source, format: ElementFormat, layout: BatchLayout, order: Order, start: tf.Tensor
) -> tf.data.Dataset:
    def measure(element: Nest) -> Nest:
        leaves = format.flatten(element)
        extents = tuple(tf.shape(leaves[index])[1:] for index in format.varying)
        sizes = [tf.shape(leaf)[0] for leaf in leaves]
        if len(sizes) > 1 and not format.is_fixed:
            tf.debugging.Assert(tf.reduce_min(sizes) == tf.reduce_max(sizes), [_UNEVEN, sizes])
        return leaves, sizes[0], extents

    batches = _noted(source, format, order, start).map(_spread(measure, format.spec))
    stacks = (batches.batch if format.is_fixed else batches.padded_batch)(layout.stride)
    return stacks.map(no_autograph(lambda *stack: (stack, tf.size(stack[1]))))


def _of_one_shape(format: ElementFormat, stack: _Stack) -> _Stack:
    """Pads an update's batches to their bucket, or else checks that they have one shape."""
    leaves, sizes, extents = stack
    are_alike = tf.reduce_all([tf.reduce_all(extent == extent[:1]) for extent in extents])
    if not (buckets := format.buckets):
        tf.debugging.Assert(are_alike, [_NOT_ALIKE])
        return stack
    lead = tf.shape(leaves[0])[:2]
    flat = [_reshaped(leaf, [lead[0] * lead[1]], 2) for leaf in leaves]
    padded = buckets.padded(flat)
    lengths = tf.repeat(tf.reduce_max([extent[:, 0] for extent in extents], 0), lead[1])
    is_filler = tf.reshape(tf.range(lead[1]) >= sizes[:, None], [-1])
    checks = [check(lengths, *padded) | is_filler for check in format.mask_checks]
    is_hidden = tf.reduce_all(checks) if checks else tf.constant(True)
    tf.debugging.Assert(is_hidden | are_alike, [_NOT_MASKED])
    chosen = tf.cond(is_hidden, lambda: list(padded), lambda: flat)
    stacked = (_reshaped(new, [lead[0], lead[1]], 1) for new in chosen)
    return tuple(map(tf.ensure_shape, stacked, (leaf.shape for leaf in leaves))), sizes, extents


def _reshaped(leaf: tf.Tensor, lead: list[tf.Tensor], axes: int) -> tf.Tensor:
    """Replaces the first `axes` axes of a leaf by some of the sizes `lead`."""
    reshaped = tf.reshape(leaf, tf.concat([lead, tf.shape(leaf)[axes:]], 0))
    return tf.ensure_shape(reshaped, [None] * len(lead) + leaf.shape[axes:].as_list())


def _deal_batches(
    layout: BatchLayout,
    local_replicas: range,
    stack: _Stack,
    count: Count,
    more: tf.Tensor,
) -> ReplicaBatch:
    leaves, sizes, extents = stack
    height = leaves[0].shape[1] or tf.shape(leaves[0])[1]
    index = tf.range(layout.micro_batches)
    present = tf.minimum(index // layout.cuts, tf.size(sizes) - 1)
    sizes = tf.where(index // layout.cuts < count, tf.gather(sizes, present), 0)
    offsets, sizes = split(sizes, layout.cuts, index % layout.cuts)
    width = ceil(ceil(height, layout.cuts), layout.replicas)
    indices, rows = assign_rows(
        present * height + offsets, sizes, layout.replicas, local_replicas, width
    )
    lead = [len(local_replicas), layout.micro_batches]

    def deal(leaf: tf.Tensor) -> tf.Tensor:
        flat = _reshaped(leaf, [tf.reduce_prod(tf.shape(leaf)[:2])], 2)
        static = [*lead, width if isinstance(width, int) else None, *leaf.shape[2:]]
        return tf.ensure_shape(tf.gather(flat, indices), static)

    return ReplicaBatch(
        tuple(map(deal, leaves)),
        tf.ensure_shape(rows, lead),
        tuple(tf.stack([tf.gather(extent, present)] * len(local_replicas)) for extent in extents),
        tf.fill([len(local_replicas)], more),
    )
