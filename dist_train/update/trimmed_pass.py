"""Scales a trimmed pass's results to those that the full padded length would have given."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from dist_train.model.terms import Term
from dist_train.update.context import UpdateContext


class FullLength:
    """Applies one micro-batch's `LengthPowers`. It does nothing where the data is not trimmed."""

    def __init__(self, context: UpdateContext, leaves: Sequence[tf.Tensor]) -> None:
        padding, powers = context.pipeline.format.padding, context.analysis.length_powers
        self._results = powers.results if padding else {}
        self._variables = powers.variables if padding else ()
        if padding and (self._results or self._variables):
            length = tf.shape(leaves[next(iter(padding.values))])[1]
            self._ratio = padding.length / tf.cast(length, tf.float32)

    def term(self, name: str, term: Term) -> Term:
        total = self._scaled(term.total, self._results.get((name, "total"), 0))
        weight = self._scaled(term.weight, self._results.get((name, "weight"), 0))
        return term._replace(total=total, weight=weight)

    @contextlib.contextmanager
    def scaling_writes(self) -> Iterator[None]:
        """Scales what the block adds to variables, as a metric's mean over positions does."""
        before = [variable.read_value() for variable, _ in self._variables]
        yield
        for (variable, power), value in zip(self._variables, before, strict=True):
            variable.assign(value + self._scaled(variable.read_value() - value, power))

    def _scaled(self, value: tf.Tensor, power: int) -> tf.Tensor:
        return value * tf.cast(self._ratio**power, value.dtype) if power else value
