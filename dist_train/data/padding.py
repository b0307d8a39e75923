"""Finds the padding at the end of each example, and cuts updates so that little of it is left."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import tensorflow as tf

from dist_train.data.layout import ceil

_MOST_ROWS = 2  # A piece of short examples has up to this many times a micro-batch's rows.
_COSTS_TRIED = 64
# Takes each example's length as [rows], and the leaves. Returns which examples may be trimmed.
MaskCheck = Callable[..., tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Padding:
    """Where some data is padded. The values are guessed from a sample.

    A wrong guess only saves less, since a position is dropped only if it does hold those values.

    Attributes:
        values: For each leaf of shape [rows, length, ...], by its index, the value that pads it.
            `None` is for a leaf whose padding may hold anything.
        length: The padded length, or `None` if that varies.
        is_static: Whether a compiler needs few lengths, and the row counts as they are.
        keeps_rows: Whether each micro-batch must keep its number of rows.
        checks: What the proof has assumed of the data. An example that fails one is kept whole.
    """

    values: Mapping[int, float | None]
    length: int | None
    is_static: bool = False
    keeps_rows: bool = False
    checks: Sequence[MaskCheck] = ()

    @property
    def unit(self) -> int:
        """Returns the number that lengths are rounded up to a multiple of."""
        return 8 * int(ceil(self.length or 1, 8 * (4 if self.is_static else 16)))

    @property
    def rounded_lengths(self) -> list[int]:
        assert self.length
        return [*range(self.unit, self.length, self.unit), self.length]

    def real_lengths(self, leaves: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns each example's length without its padding, as [rows]. The least is 1."""
        is_real = {
            n: tf.reduce_any(leaves[n] != tf.cast(value, leaves[n].dtype), _inner_axes(leaves[n]))
            for n, value in self.values.items()
            if value is not None
        }
        in_any = tf.reduce_any(list(is_real.values()), 0)
        full = tf.shape(in_any)[1]
        lengths = tf.reduce_max(tf.where(in_any, tf.range(full) + 1, 1), 1)
        passed = [check(lengths, *leaves) for check in self.checks]
        return tf.where(tf.reduce_all(passed, 0), lengths, full) if passed else lengths

    def rounded(self, lengths: tf.Tensor, leaves: Sequence[tf.Tensor]) -> tf.Tensor:
        full = tf.shape(leaves[next(iter(self.values))])[1]
        return tf.minimum(ceil(lengths, self.unit) * self.unit, full)

    def trimmed(self, leaves: Sequence[tf.Tensor], length: tf.Tensor | int) -> list[tf.Tensor]:
        """Cuts leaves of shape [rows, padded length, ...] to [rows, length, ...].

        The new length is unknown to the trace, so that the model builds one graph for all.
        """
        return [
            tf.compat.v1.placeholder_with_default(leaf[:, :length], self.shape(n, leaf.shape))
            if n in self.values
            else leaf
            for n, leaf in enumerate(leaves)
        ]

    def shape(self, leaf: int, shape: Sequence[int | None]) -> list[int | None]:
        """Returns a leaf's shape of [rows, ...] after trimming."""
        return [shape[0], None, *shape[2:]] if leaf in self.values else list(shape)

    def regrouped(
        self, leaves: Sequence[tf.Tensor], rows: tf.Tensor
    ) -> tuple[tuple[tf.Tensor, ...], tf.Tensor, tf.Tensor]:
        """Sorts one host's part of an update by length, and cuts it into pieces again.

        Args:
            leaves: Each of shape [replica, micro-batch, row, ...].
            rows: The real rows, as [replica, micro-batch].

        Returns:
            The new `leaves` and `rows`, and each piece's length as [replica, micro-batch].
        """
        width = tf.shape(leaves[0])[2]
        flat = [_flat(leaf) for leaf in leaves]
        if not self.length:
            flat = of_one_length(flat, self.values, least=0)
        is_real = tf.reshape(tf.range(width) < rows[..., None], [-1])
        lengths = tf.where(is_real, self.rounded(self.real_lengths(flat), flat), 0)
        if rows.shape == (1, 1):  # An uncut batch keeps its order.
            whole = tuple(leaf[None, None] for leaf in flat)
            return whole, rows, tf.reduce_max(lengths)[None, None]

        order = tf.argsort(lengths, direction="DESCENDING", stable=True)
        lengths = tf.gather(lengths, order)
        # Pieces go to the replicas in turn, there and back, so that their totals are alike.
        replicas, count = rows.shape
        piece_at = np.arange(count * replicas).reshape(count, replicas).T
        piece_at[:, 1::2] = piece_at[::-1, 1::2].copy()
        if self.keeps_rows:
            sizes = tf.gather(tf.reshape(rows, [-1]), np.argsort(piece_at.ravel()))
        else:
            sizes = _of_similar_cost(lengths, tf.reduce_sum(rows), piece_at.size, width)
            width = tf.maximum(tf.reduce_max(sizes), 1)
        rows, starts = (tf.gather(x, piece_at) for x in (sizes, tf.cumsum(sizes, exclusive=True)))
        ranks = tf.where(tf.range(width) < rows[..., None], starts[..., None] + tf.range(width), 0)
        static = [*rows.shape, leaves[0].shape[2] if self.keeps_rows else None]
        chosen = tf.ensure_shape(tf.gather(order, ranks), static)
        extents = tf.where(rows > 0, tf.gather(lengths, ranks[..., 0]), 0)
        return tuple(tf.gather(leaf, chosen) for leaf in flat), rows, extents


def of_one_length(
    leaves: Sequence[tf.Tensor], padded: Collection[int], least: int | tf.Tensor = 1
) -> list[tf.Tensor]:
    """Pads some leaves of shape [row, length, ...] with zeros, to the longest of them.

    Args:
        padded: The indices of those leaves.
        least: The least length that they get.
    """
    result = list(leaves)
    most = tf.reduce_max([least, *(tf.shape(leaves[n])[1] for n in padded)])
    for n in padded:
        shape = leaves[n].shape
        gaps = [[0, 0], [0, most - tf.shape(leaves[n])[1]]] + [[0, 0]] * (shape.rank - 2)
        result[n] = tf.ensure_shape(tf.pad(leaves[n], gaps), [shape[0], None, *shape[2:]])
    return result


def find(
    sample: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec], inputs: Sequence[int]
) -> Padding | None:
    """Guesses the padding from the leaves of a few examples. Returns `None` without sequences.

    Args:
        specs: The leaves of a micro-batch.
        inputs: The leaves that go to the model, as opposed to labels and weights.
    """
    arrays = {n: leaf.numpy() for n, leaf in enumerate(sample) if leaf.dtype != tf.string}
    sequences = [n for n in inputs if n in arrays and is_sequence(specs[n])]
    if not sequences:
        return None
    padded = (n for n in sequences if _pad_value(arrays[n]) is not None)
    first = max(padded, key=lambda n: arrays[n].shape[1], default=sequences[0])
    length, seen = specs[first].shape[1], arrays[first].shape[1]
    alike = [n for n in arrays if specs[n].shape.rank > 1 and specs[n].shape[1] == length]
    shapes = (spec.shape[1 + (n in alike) :] for n, spec in enumerate(specs))
    if not all(shape.is_fully_defined() for shape in shapes):
        return None
    if seen < 2 or any(arrays[n].shape[1] != seen for n in alike):
        return None
    values = {n: _pad_value(arrays[n]) for n in alike}
    if not length:  # Batches of different lengths are joined with zeros.
        values = {n: 0.0 if value == 0 else None for n, value in values.items()}
    if all(value is None for value in values.values()):
        values = dict.fromkeys(alike, 0.0)
    return Padding(values, length)


def is_sequence(spec: tf.TensorSpec) -> bool:
    """Returns whether a leaf looks like tokens, a mask, or a vector for each step."""
    return bool(spec.shape.rank == (3 if spec.dtype.is_floating else 2))


def _pad_value(examples: np.ndarray) -> float | None:
    """Returns the value with the longest runs at the end of examples, if any has runs."""
    steps = np.asarray(examples, float).reshape(*examples.shape[:2], -1)

    def padded(value: float) -> int:
        runs = np.cumprod((steps == value).all(2)[:, ::-1], axis=1).sum(1)
        return int(runs[(runs > 1) & (runs < steps.shape[1])].sum())

    best = max([0.0, *np.unique(steps[:, -1, 0]).tolist()], key=padded)
    return best if padded(best) else None


def _of_similar_cost(
    lengths: tf.Tensor, examples: tf.Tensor, pieces: int, width: tf.Tensor
) -> tf.Tensor:
    """Returns the rows of each piece for which the most rows × length in any piece is least.

    Args:
        lengths: In descending order. Only the first `examples` count.
        width: The rows of a micro-batch. No piece costs more than one of those would.
    """
    costs = ceil(width * lengths[0] * tf.range(1, _COSTS_TRIED + 1), _COSTS_TRIED)
    lengths = tf.maximum(tf.pad(lengths, [[0, 1]]), 1)

    def next_end(start: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        rows = tf.clip_by_value(costs // tf.gather(lengths, start), 1, _MOST_ROWS * width)
        return tf.minimum(start + rows, examples)

    step = tf.autograph.experimental.do_not_convert(next_end)
    ends = tf.scan(step, tf.range(pieces), tf.zeros_like(costs))
    ends = ends[:, tf.argmax(ends[-1] == examples)]
    return ends - tf.pad(ends[:-1], [[1, 0]])


def _flat(leaf: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(leaf)
    flat = tf.reshape(leaf, tf.concat([[tf.reduce_prod(shape[:3])], shape[3:]], 0))
    return tf.ensure_shape(flat, [leaf.shape[:3].num_elements(), *leaf.shape[3:]])


def _inner_axes(leaf: tf.Tensor) -> list[int]:
    return list(range(2, leaf.shape.rank))
