"""The format of a source's elements: their leaves, whether they are batched, and their padding."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from dist_train.compat import datasets, internals, remote_python
from dist_train.compat.tensor_types import Nest, SpecNest
from dist_train.data import looks
from dist_train.data.buckets import Buckets
from dist_train.data.columns import is_none, not_dense
from dist_train.data.order import Order
from dist_train.data.padding import Padding, of_one_length
from dist_train.data.sources import DatasetSource, Source
from dist_train.errors import UsageError

Leaves = tuple[tf.Tensor, ...]


class ElementFormat:
    """Flattens elements for the pipeline, and puts micro-batches back together for the task.

    Examples whose lengths vary get one more leaf for each varying one, which is true where
    the example is real. After padding it becomes that tensor's Keras mask.

    Attributes:
        padding: What is trimmed from each micro-batch, if anything is.
        is_unpadded: Whether each example is a micro-batch of its own, from which `assemble` cuts
            the padding that the pipeline has added.
        compared: The positions of the leaves that workers compare in each update.
        buckets: On a TPU, the lengths to which varying ones are padded, if that is exact.
        why_unbucketed: The reason, if it is not.
        mask_checks: What each padded example has to pass, for its padding to have no effect.

    Args:
        kept_whole: The elements are batches that cannot be cut, such as a graph's nodes and
            labels. Each travels as one example, with the shapes of its varying leaves.
    """

    padding: Padding | None = None
    buckets: Buckets | None = None
    why_unbucketed = ""
    is_unpadded = False
    compared: Sequence[int] = ()
    mask_checks: Sequence[Callable[..., tf.Tensor]] = ()

    def __init__(self, spec: SpecNest, batched: bool, keep_float64: bool, kept_whole: bool) -> None:
        self.spec = spec
        self.batched = batched = batched and not kept_whole
        self.kept_whole = kept_whole
        self._keep_float64 = keep_float64
        specs = tf.nest.flatten(spec)
        for leaf in specs:
            if not isinstance(leaf, tf.TensorSpec):
                raise UsageError(
                    f"The data holds a {type(leaf).__name__}. Give dense tensors: unbatched "
                    "examples whose lengths vary are padded and masked for you."
                )
        self._count = len(specs)
        self.is_fixed = all(leaf.shape.is_fully_defined() for leaf in specs)
        self.shapes = [leaf.shape[1:] if batched else leaf.shape for leaf in specs]
        self.varying = [n for n, shape in enumerate(self.shapes) if not shape.is_fully_defined()]
        self._masked = [] if batched or kept_whole else self.varying
        self._inputs = len(tf.nest.flatten(spec[0])) if isinstance(spec, tuple) else self._count

    @property
    def lengths_vary(self) -> bool:
        """Returns whether micro-batches differ in more than their number of rows."""
        return bool(self.varying or self.padding)

    @property
    def padded_leaves(self) -> list[int]:
        """Returns the positions of the leaves that reach the model with padding of ours."""
        masks = range(self._count, self._count + len(self._masked))
        return [] if self.is_unpadded else [*self._masked, *masks]

    @property
    def input_leaves(self) -> list[int]:
        """Returns the positions of the model's inputs and of their masks among the leaves."""
        masks = enumerate(self._masked, self._count)
        return [*range(self._inputs), *(n for n, index in masks if index < self._inputs)]

    def narrow(self, leaf: tf.Tensor) -> tf.Tensor:
        """Casts float64, which is NumPy's default, to float32, unless it is to be kept."""
        if leaf.dtype == tf.float64 and not self._keep_float64:
            return tf.cast(leaf, tf.float32)
        return leaf

    def flatten(self, element: Nest) -> Leaves:
        """Returns an element's tensors, followed by a mask or a shape for each one that varies."""
        leaves = [
            self.narrow(tf.ensure_shape(leaf, spec.shape))
            for leaf, spec in zip(tf.nest.flatten(element), tf.nest.flatten(self.spec), strict=True)
        ]
        for index in self._masked:
            sizes = self.shapes[index].as_list()
            axes = 1 + max(axis for axis, size in enumerate(sizes) if size is None)
            real = tf.ones(tf.shape(leaves[index])[:axes], tf.bool)
            leaves.append(tf.ensure_shape(real, sizes[:axes]))
        if self.kept_whole:
            leaves += [tf.shape(leaves[index], tf.int64) for index in self.varying]
        return tuple(leaves)

    def assemble(self, leaves: Sequence[tf.Tensor]) -> Nest:
        """Puts leaves of shape [row, ...] back into the structure that the task's data has."""
        tensors = [
            _AS_GIVEN[spec.dtype](leaf) if leaf.dtype != spec.dtype in _AS_GIVEN else leaf
            for leaf, spec in zip(leaves, tf.nest.flatten(self.spec), strict=False)
        ]
        if self.kept_whole:
            tensors = [tensor[0] for tensor in tensors]
            for index, size in zip(self.varying, leaves[self._count :], strict=True):
                real = tf.slice(tensors[index], tf.zeros_like(size[0]), size[0])
                tensors[index] = tf.ensure_shape(real, self.shapes[index])
        for index, mask in zip(self._masked, leaves[self._count :], strict=False):
            if self.is_unpadded:
                tensors[index], mask = _without_padding(tensors[index], mask)
            # Layers understand one kind of mask on an input: over the steps of [batch, step, n].
            if index >= self._inputs or (tensors[index].shape.rank, mask.shape.rank) == (3, 2):
                tensors[index] = tf.identity(tensors[index])
                internals.set_mask(tensors[index], mask)
        return tf.nest.pack_sequence_as(self.spec, tensors)

    @property
    def masked_inputs(self) -> list[tuple[int, int]]:
        """Returns the positions of each input that we pad, and of its mask, among the leaves."""
        masks = enumerate(self._masked, self._count)
        return [(index, mask) for mask, index in masks if index < self._inputs]

    def with_unknown_lengths(self, leaves: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Hides the sizes that vary in the data from a trace, for leaves of shape [row, ...]."""
        found = list(leaves)
        for n in self.varying:
            shape = [found[n].shape[0], *self.shapes[n]]
            found[n] = tf.compat.v1.placeholder_with_default(found[n], shape)
        for position, n in enumerate(self._masked, self._count):
            shape = found[n].shape[: found[position].shape.rank]
            found[position] = tf.compat.v1.placeholder_with_default(found[position], shape)
        return found

    def of_one_length(self, leaves: Sequence[tf.Tensor], least: int = 1) -> list[tf.Tensor]:
        """Pads the padded leaves of shape [row, length, ...] further, to the longest of them."""
        return of_one_length(leaves, self.padded_leaves, least)

    def ignores_padding(
        self, check: Callable[..., tf.Tensor], leaves: Sequence[tf.Tensor]
    ) -> tf.Tensor:
        """Returns whether each example of a padded batch passes one of `mask_checks`, as [row]."""
        leaves = self.of_one_length(leaves)
        is_real = tf.reduce_any(leaves[self._count :], 0)
        lengths = tf.maximum(tf.math.count_nonzero(is_real, 1, dtype=tf.int32), 1)
        return check(lengths, *leaves) | (lengths == tf.shape(is_real)[1])

    def sample(self, elements: Sequence[Nest], rows: int) -> Leaves:
        """Returns the leaves of `rows` examples, repeating `elements` as needed."""
        if self.varying or self.batched:
            elements = elements[:1]
        columns = zip(*map(self.flatten, elements), strict=True)
        leaves = [column[0] if self.batched else tf.stack(column) for column in columns]
        return tuple(tf.gather(leaf, tf.range(rows) % leaf.shape[0]) for leaf in leaves)

    def joined(self, elements: Sequence[Nest]) -> Leaves:
        """Returns the leaves of one batch of `elements`.

        Batches whose lengths vary cannot be joined, so only the first of them is used.
        """
        columns = zip(*map(self.flatten, elements), strict=True)
        if self.batched:
            return tuple(tf.concat(column[:1] if self.varying else column, 0) for column in columns)
        leaves = tuple(map(_padded_stack, columns))
        if not self.is_unpadded:
            return leaves
        # Such examples never share a batch, so a sample of them takes the first one's shape.
        shapes = (leaf.shape for leaf in self.flatten(elements[0]))
        leaves = tuple(x[:, *map(slice, shape)] for x, shape in zip(leaves, shapes, strict=True))
        return (*leaves[: self._count], *map(tf.ones_like, leaves[self._count :]))

    def specs(self, rows: int) -> list[tf.TensorSpec]:
        """Returns the leaves of a micro-batch of `rows` examples."""
        leaves = tf.function(self.flatten, autograph=False).get_concrete_function(self.spec).outputs
        return [tf.TensorSpec([rows, *leaf.shape[self.batched :]], leaf.dtype) for leaf in leaves]


def _as_int32(leaf: tf.Tensor) -> tf.Tensor:
    """Undoes `WithHostHeader`'s widening. The maximum keeps Grappler from undoing it any sooner."""
    return tf.cast(tf.maximum(leaf, tf.int32.min), tf.int32)


def _as_strings(leaf: tf.Tensor) -> tf.Tensor:
    """Stands in for strings that `WithNextShape` has kept on the host, and that no op reads."""
    return tf.constant("", shape=[size or 1 for size in leaf.shape])


_AS_GIVEN = {tf.int32: _as_int32, tf.string: _as_strings}


def _without_padding(leaf: tf.Tensor, mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Cuts a leaf of shape [row, ...], and its mask, to the positions that are real in any row."""
    axes, kept = range(mask.shape.rank), [slice(None)] * mask.shape.rank
    least = tf.cast(tf.shape(mask)[0] == 0, tf.int32)  # With no rows, one position is kept.
    for axis in (axis for axis in axes[1:] if mask.shape[axis] is None):
        is_real = tf.reduce_any(mask, [other for other in axes if other != axis])
        kept[axis] = slice(tf.maximum(tf.math.count_nonzero(is_real, dtype=tf.int32), least))
    return leaf[*kept], mask[*kept]


def _padded_stack(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    most = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    gaps = [[[0, n - size] for n, size in zip(most, t.shape, strict=True)] for t in tensors]
    return tf.stack([tf.pad(t, g) if most else t for t, g in zip(tensors, gaps, strict=True)])


def has_uneven_members(element: Nest) -> bool:
    """Returns whether a batch's members differ in length, so that it cannot be cut."""
    return len({leaf.shape[:1].num_elements() for leaf in tf.nest.flatten(element)}) > 1


class Preview(NamedTuple):
    """What the start of a source shows.

    Attributes:
        first: The first few elements.
        again: The same elements as a second pass gives them, if they were read twice.
        is_constant: Whether nothing that a hook does can change the elements.
        reads_variables: Whether the maps of a source that can seek use a variable.
    """

    spec: SpecNest
    first: list[Nest]
    again: list[Nest] | None
    is_constant: bool
    reads_variables: bool = False


def peek(source: Source, count: int, name: str, twice: bool = False) -> Preview:
    """Reads up to `count` elements of an opened source, which messages call `name`."""
    if source.size == 0:
        raise UsageError(f"{name} is empty. Check its split, paths and filters.")
    order = Order.of_look()._replace(draws_apart=source.draws_apart)  # Runs store these elements.
    one_pass = functools.partial(source.elements, order, tf.constant(0, tf.int64))
    with looks.undone(source):
        elements = one_pass()
        if remote_python.drives_a_cluster() and datasets.calls_python(elements):
            remote_python.allow_calls()
        first = _read(elements, count)
        again = _read(one_pass(), count) if twice and not source.is_at_hand else None
    spec = elements.element_spec
    if any(map(is_none, tf.nest.flatten(spec))):
        raise not_dense(None)
    if first:  # Python functions lose shapes. Take the rank from the data, and let every size vary.
        spec = tf.nest.map_structure(_with_rank, spec, first[0])
    if not isinstance(source, DatasetSource):  # Its keys are ours, and only its maps are in doubt.
        reads_variables = any(each.graph.variables for each in datasets.functions(elements))
        return Preview(spec, first, again, datasets.is_constant(elements), reads_variables)
    if not source.transforms and (rows := datasets.rows_of_every_batch(source.dataset)):
        # Keras traces for the shapes that it meets, and a stateful layer needs to know them.
        spec = tf.nest.map_structure(functools.partial(_with_rows, rows), spec)
    is_constant = all(map(datasets.is_constant, datasets.stages(elements)))
    return Preview(spec, first, again, is_constant and not source.pipeline.obstacle)


def _read(elements: tf.data.Dataset, count: int) -> list[Nest]:
    iterator = iter(elements.take(count))
    # On a pod, reading past the end would be an error on the remote host.
    taken = (iterator.get_next_as_optional() for _ in range(count))
    return [element.get_value() for element in taken if element.has_value()]


def _with_rows(rows: int, spec: tf.TypeSpec) -> tf.TypeSpec:
    is_dense = isinstance(spec, tf.TensorSpec) and spec.shape.rank
    return tf.TensorSpec([rows, *spec.shape[1:]], spec.dtype) if is_dense else spec


def _with_rank(spec: tf.TypeSpec, value: tf.Tensor) -> tf.TypeSpec:
    if isinstance(spec, tf.TensorSpec) and spec.shape.rank is None:
        return tf.TensorSpec([None] * value.shape.rank, spec.dtype)
    return spec


def looks_batched(
    source: Source, spec: SpecNest, element: Nest, input_rank: int | None
) -> bool | None:
    """Returns whether elements are batches, or `None` if nothing tells.

    Args:
        source: The opened source.
        spec: The spec of its elements.
        element: One of them, or `None`.
        input_rank: The rank of the model's first input, if the model declares it.
    """
    if source.batched is not None:
        return source.batched
    leaves = tf.nest.flatten(spec if element is None else element)
    if any(leaf.shape.rank == 0 for leaf in leaves):
        return False
    if len({leaf.shape[0] for leaf in leaves} - {None}) > 1:
        return False
    made_by_batching = isinstance(source, DatasetSource) and datasets.ends_in_batch(source.dataset)
    if input_rank is not None:
        if leaves[0].shape.rank >= input_rank:
            return True
        # Keras lets a last axis of size 1 be left out, so one axis fewer settles less.
        if leaves[0].shape.rank == input_rank - 1:
            return None if made_by_batching else False
    return True if made_by_batching else None
