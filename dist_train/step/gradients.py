"""The backward pass: one for each divisor that a loss's terms have."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import tensorflow as tf

from dist_train.compat.tensor_types import Gradient
from dist_train.step import terms
from dist_train.step.terms import Term

_JOINED = "(joined)"  # A term whose value is 0, and whose gradient is that of the whole loss.


@dataclasses.dataclass
class PassResult:
    """The result of one forward and backward pass over a micro-batch.

    Attributes:
        terms: The means that make up the loss, by name.
        divisors: For each divisor, the names of the terms that share it.
        gradients: For each divisor, the gradient of its terms' totals by each variable, or `None`.
    """

    terms: dict[str, Term]
    divisors: list[list[str]]
    gradients: list[list[Gradient]]  # `None` where the loss does not reach a variable.


def differentiate(
    tape: tf.GradientTape,
    found: dict[str, Term],
    watched: Sequence[tf.Variable],
    scale: tf.Tensor | float,
    divisors: list[list[str]] | None,
    joins_terms: bool,
) -> PassResult:
    """Runs one backward pass for each group of terms that share a divisor.

    `tape` must be persistent. Each gradient has its variable's shape, and is that of `scale` times
    the group's totals.

    Args:
        joins_terms: Run one backward pass, from `scale` times the sum of the terms' means. Its
            result belongs to one more term, which is not divided.
    """
    if joins_terms and watched:
        trained = [found[name] for names in by_divisor(found) for name in names]
        upstream = [_share_of_mean(term) * tf.cast(scale, term.total.dtype) for term in trained]
        gradients = tape.gradient([term.total for term in trained], watched, upstream)
        joined = Term(tf.zeros([]), trained[0].weight, terms.SUM, role=terms.Role.PENALTY)
        return PassResult(found | {_JOINED: joined}, [[_JOINED]], [list(gradients)])
    divisors = divisors or by_divisor(found)
    groups = ([found[name] for name in names] for names in divisors if watched)
    return PassResult(found, divisors, [_gradients(tape, t, watched, scale) for t in groups])


def by_divisor(found: Mapping[str, Term]) -> list[list[str]]:
    """Groups the names of the terms that are trained."""
    names: dict[Hashable, list[str]] = {}
    for name, term in found.items():
        if term.divisor is not None and term.role is not terms.Role.LOG:
            names.setdefault(term.divisor, []).append(name)
    return list(names.values())


def _share_of_mean(term: Term) -> tf.Tensor:
    one = tf.ones([], term.total.dtype)
    weight = one if term.divisor == terms.SUM else tf.cast(term.weight, one.dtype)
    return tf.math.divide_no_nan(one, weight)


def _gradients(
    tape: tf.GradientTape,
    shared: Sequence[Term],
    watched: Sequence[tf.Variable],
    scale: tf.Tensor | float,
) -> list[Gradient | None]:
    totals, first = [term.total for term in shared], shared[0]
    gradients = tape.gradient(totals, watched, [tf.cast(scale, total.dtype) for total in totals])
    if not first.is_weighted_scalar:
        return list(gradients)

    def unless_empty(gradient: Gradient) -> Gradient:
        """Zeroes the gradient of a weighted mean that is 0 / 0 on this micro-batch."""
        if isinstance(gradient, tf.IndexedSlices):
            values = unless_empty(gradient.values)
            return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
        return tf.where(first.weight == 0, tf.zeros_like(gradient), gradient)

    return [gradient if gradient is None else unless_empty(gradient) for gradient in gradients]
