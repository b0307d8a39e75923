"""Turns what a loss function returns into sums, which add exactly across any split of a batch."""

import enum
import functools
import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import tensorflow as tf

from dist_train.compat import internals
from dist_train.compat.tensor_types import Count, Nest
from dist_train.errors import UsageError

PER_EXAMPLE = "per example"
# How a scalar's values on the parts of a batch make up its value on the whole.
MEAN, SUM = "mean", "sum"


class Role(enum.Enum):
    """What a term is for."""

    LOSS = enum.auto()  # It is minimised, and its weight tells whether a batch had examples.
    PENALTY = enum.auto()  # It is minimised too, as what `add_loss` was given is.
    LOG = enum.auto()  # It is only added up to be shown.


class Weighted(NamedTuple):
    """A loss's values with their weights, and the factor on their mean.

    Attributes:
        total: For one value that is a weighted mean, the sum behind it. Weights of both signs may
            cancel within a micro-batch, and the mean would then not tell that sum.
    """

    values: tf.Tensor
    weights: tf.Tensor | None = None
    factor: tf.Tensor | float = 1.0
    role: Role = Role.LOSS
    total: tf.Tensor | None = None


class Term(NamedTuple):
    """A micro-batch's part of one mean. The update's mean is Σ total / Σ weight.

    Attributes:
        divisor: Terms for which it is equal always have equal weights, so they can share one
            backward pass and one accumulator. `SUM` is a term that is not divided, and `None`
            one that is only reported.
        values: What the loss returned. `read` sets it.
    """

    total: tf.Tensor
    weight: tf.Tensor
    divisor: Hashable
    values: tf.Tensor = None
    role: Role = Role.LOSS
    has_own_total: bool = False  # As in `Weighted.total`.

    @property
    def is_weighted_scalar(self) -> bool:
        """Returns whether the loss has divided by its own weights, which may sum to 0 here."""
        is_scalar = self.values is not None and self.values.shape.rank == 0
        is_scalar &= not self.has_own_total
        return is_scalar and self.divisor not in (PER_EXAMPLE, SUM) and self.role is not Role.LOG


def log_term(metric: str, rank: int) -> str:
    """Names the term behind a metric's value. `rank` counts the metric's earlier values."""
    return f"(log) {metric}" + (f" ({rank + 1})" if rank else "")


def logged_name(term: str) -> str:
    """Returns the inverse of `log_term`, for messages."""
    return term.removeprefix("(log) ").split(" (")[0]


def subject(name: str, role: Role) -> str:
    """Names a term in a message."""
    if role is Role.LOG:
        return f"the metric {logged_name(name)!r}"
    if role is Role.PENALTY:
        return "a penalty from add_loss"
    return f"the loss {name!r}" if name and name[0] != "(" else "the loss"


def example_weights(batch: Nest) -> tf.Tensor | None:
    return batch[2] if isinstance(batch, tuple) and len(batch) == 3 else None


def combine(rank: int, weights: tf.Tensor | None, *masks: tf.Tensor | None) -> tf.Tensor | None:
    """Multiplies the weights by the masks that fit values of `rank`, if there are any."""
    factors = [] if weights is None else [weights]
    factors += [m for m in masks if m is not None and (rank == 0 or m.shape.rank <= rank)]
    if len(factors) < 2:
        return next(iter(factors), None)
    most = max(factor.shape.rank for factor in factors)
    return functools.reduce(tf.multiply, [_extend(tf.cast(f, tf.float32), most) for f in factors])


def weighted_sum(values: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
    """Sums `values` of shape [rows, ...], times `weights` over their leading axes."""
    if weights is not None:
        while weights.shape.rank > values.shape.rank:
            weights = weights[..., 0]
        spread = _extend(tf.cast(weights, values.dtype), values.shape.rank)
        values = tf.math.multiply_no_nan(values, spread)
    return tf.reduce_sum(values)


def read(
    result: Nest, batch: Nest, rows: Count, kinds: Mapping[str, str], weighs: bool
) -> dict[str, Term]:
    """Returns the terms of an objective's result, by name. A lone term's name is empty.

    Args:
        rows: The examples in the batch, as an int where that is known.
        kinds: `MEAN` or `SUM`, for scalars that are not the mean under their weights.
        weighs: Whether the batch's third member weights the values that have no weights.
    """
    named = result if isinstance(result, Mapping) else {"": result}
    terms = {}
    for name, value in named.items():
        if value is None:
            raise UsageError("The loss returned None. Return a value per example or per token.")
        if not isinstance(value, tuple):
            value = tf.convert_to_tensor(value)
            target = batch[1] if isinstance(batch, tuple) and len(batch) > 1 else None
            masks = internals.get_mask(value), internals.get_mask(target)
            weights = example_weights(batch) if weighs else None
            value = value, combine(value.shape.rank, weights, *masks)
        weighted = Weighted(*value)
        values = tf.convert_to_tensor(weighted.values)
        if values.dtype != tf.float64:
            values = tf.cast(values, tf.float32)
        if not isinstance(weighted.factor, int | float) or weighted.factor != 1:
            values *= tf.cast(weighted.factor, values.dtype)
        if weighted.total is not None:
            total, weight = (tf.cast(x, values.dtype) for x in (weighted.total, weighted.weights))
            term = Term(total, tf.stop_gradient(weight), (name,), has_own_total=True)
        elif values.shape.rank == 0:
            term = _scalar(name, values, weighted.weights, rows, kinds.get(name))
        else:
            term = _mean(name, values, weighted.weights, rows)
        terms[name] = term._replace(values=values, role=weighted.role)
    return terms


def rows_of(batch: Nest) -> Count:
    first = tf.nest.flatten(batch)[0]
    return tf.shape(first)[0] if first.shape[0] is None else first.shape[0]


def kind_of_sum(summed: tf.Tensor, rows: Count) -> str:
    """Returns how a tensor's sum most likely adds up: as a sum if it has a row for each example."""
    length = summed.shape[0] if summed.shape.rank else 0
    return SUM if length is None or (isinstance(rows, int) and length == rows) else MEAN


def _extend(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    while tensor.shape.rank < rank:
        tensor = tensor[..., None]
    return tensor


def _scalar(
    name: str, value: tf.Tensor, weights: tf.Tensor | None, rows: Count, kind: str | None
) -> Term:
    count = tf.cast(rows, value.dtype)
    if kind == SUM:
        return Term(value, count, SUM)
    if kind == MEAN or weights is None:
        return Term(value * count, count, PER_EXAMPLE)
    weight = tf.reduce_sum(tf.stop_gradient(tf.cast(weights, value.dtype)))
    return Term(tf.math.multiply_no_nan(value, weight), weight, (name,))


def _mean(name: str, values: tf.Tensor, given: tf.Tensor | None, rows: Count) -> Term:
    """Divides by Σ |w|, so that weights of both signs, such as advantages, keep their direction."""
    fixed = values.shape.rank is not None and values.shape[1:].is_fully_defined()
    items = math.prod(values.shape[1:]) if fixed else 1
    if given is None:
        if not fixed:
            return Term(tf.reduce_sum(values), tf.cast(tf.size(values), values.dtype), (name,))
        # Some losses return a value per pair or per selected token rather than per row.
        per_row = isinstance(rows, int) and values.shape[0] == rows
        length = tf.cast(tf.shape(values)[0], values.dtype)
        return Term(tf.reduce_sum(values) / items, length, PER_EXAMPLE if per_row else (name,))

    weights = tf.stop_gradient(tf.cast(given, values.dtype))
    while weights.shape.rank > values.shape.rank and weights.shape[-1] == 1:
        weights = weights[..., 0]
    if weights.shape.rank > values.shape.rank:
        raise UsageError(
            f"The weights have shape {weights.shape}, but the loss has only {values.shape}. "
            "Return a value per token from the loss, or give a weight per example."
        )
    spread = _extend(weights, values.shape.rank)
    total = tf.reduce_sum(tf.math.multiply_no_nan(values, spread))
    if fixed and weights.shape.rank == 1:
        return Term(total / items, tf.reduce_sum(tf.abs(weights)), id(given))
    return Term(total, tf.reduce_sum(tf.broadcast_to(tf.abs(spread), tf.shape(values))), (name,))
