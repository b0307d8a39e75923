"""Turns what a loss function returns into sums, which add exactly across any split of a batch."""

import functools
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from dist_train.compat import internals
from dist_train.errors import UsageError

PER_EXAMPLE = "per example"


class Weighted(NamedTuple):
    """A loss's values with their weights, and the factor on their mean."""

    values: Any
    weights: Any = None
    factor: float = 1.0


class Term(NamedTuple):
    """A micro-batch's part of one mean. The update's mean is Σ total / Σ weight.

    Terms with equal `divisor`s always have equal weights, so they can share one backward
    pass and one accumulator.
    """

    total: tf.Tensor
    weight: tf.Tensor
    divisor: Hashable


def example_weights(batch: Any) -> Any:
    return batch[2] if isinstance(batch, tuple) and len(batch) == 3 else None


def combine(rank: int, weights: Any, *masks: Any) -> Any:
    """The product of the weights and of those masks that fit values of `rank`, or `None`."""
    factors = [] if weights is None else [weights]
    factors += [m for m in masks if m is not None and (rank == 0 or m.shape.rank <= rank)]
    if len(factors) < 2:
        return next(iter(factors), None)
    most = max(factor.shape.rank for factor in factors)
    return functools.reduce(tf.multiply, [_extend(tf.cast(f, tf.float32), most) for f in factors])


def read(result: Any, batch: Any, rows: tf.Tensor) -> dict[str, Term]:
    """The terms of an objective's result, by name. A lone term's name is empty."""
    named = result if isinstance(result, Mapping) else {"": result}
    terms = {}
    for name, value in named.items():
        if value is None:
            raise UsageError("The loss returned None. Return a value per example or per token.")
        if not isinstance(value, tuple):
            value = tf.convert_to_tensor(value)
            target = batch[1] if isinstance(batch, tuple) and len(batch) > 1 else None
            masks = internals.get_mask(value), internals.get_mask(target)
            value = value, combine(value.shape.rank, example_weights(batch), *masks)
        terms[name] = _term(name, Weighted(*value), rows)
    return terms


def _extend(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    while tensor.shape.rank < rank:
        tensor = tensor[..., None]
    return tensor


def _term(name: str, weighted: Weighted, rows: tf.Tensor) -> Term:
    values = tf.convert_to_tensor(weighted.values)
    if values.dtype != tf.float64:
        values = tf.cast(values, tf.float32)
    values = values if weighted.factor == 1 else values * weighted.factor
    count = tf.cast(rows, values.dtype)
    scalar = values.shape.rank == 0
    fixed = values.shape.rank is not None and values.shape[1:].is_fully_defined()
    items = math.prod(values.shape[1:]) if fixed else 1

    if weighted.weights is None:
        if scalar:
            return Term(values * count, count, PER_EXAMPLE)
        if not fixed:
            return Term(tf.reduce_sum(values), tf.cast(tf.size(values), values.dtype), name)
        # Some losses return a value per pair or per selected token rather than per row.
        length = tf.cast(tf.shape(values)[0], values.dtype)
        return Term(tf.reduce_sum(values) / items, length, PER_EXAMPLE)

    weights = tf.stop_gradient(tf.cast(weighted.weights, values.dtype))
    if scalar:
        return Term(
            tf.math.multiply_no_nan(values, tf.reduce_sum(weights)), tf.reduce_sum(weights), name
        )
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
        return Term(total / items, tf.reduce_sum(weights), id(weighted.weights))
    return Term(total, tf.reduce_sum(tf.broadcast_to(spread, tf.shape(values))), name)
