"""Splits a scalar that Keras has computed from one micro-batch into terms that add up.

Keras returns one number, which may mix means over examples, means over a mask and sums. We call
each masked mean or sum a *part*, and give Keras its value behind a `stop_gradient`. The number's
gradient with respect to a part is that part's factor. What remains after subtracting the parts is a
plain mean.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import keras
import tensorflow as tf

from dist_train.compat import keras_passes, keras_training
from dist_train.compat.tensor_types import Count
from dist_train.model import marks
from dist_train.step import terms


class _Part(NamedTuple):
    label: str
    value: tf.Tensor
    held: tf.Tensor  # What Keras was given in place of `value`.
    divisor: tf.Tensor | None
    kind: str | None
    total: tf.Tensor | None  # As in `terms.Weighted`.


class Reductions:
    """The parts of one pass.

    Args:
        kinds: The objective's, in which each new term's way of adding up is noted.
    """

    def __init__(self, kinds: dict[str, str], rows: Count) -> None:
        self._kinds, self.rows = kinds, rows
        self._graph = tf.compat.v1.get_default_graph()
        self._parts: dict[int, _Part] = {}
        self.tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)

    @property
    def is_at_top(self) -> bool:
        """Returns False inside a branch or a graph loop, whose tensors cannot be terms."""
        return tf.compat.v1.get_default_graph() is self._graph

    @contextlib.contextmanager
    def watching(self, added_losses: bool) -> Iterator[None]:
        """Makes parts of Keras's reductions, and if asked of what `add_loss` was given."""

        def reduced(
            loss: tf.Tensor, reduction: str, divisor: tf.Tensor | None, total: tf.Tensor | None
        ) -> tf.Tensor:
            if reduction != "sum" and divisor is None:
                return loss
            return self._hold(
                "part", loss, divisor, terms.SUM if reduction == "sum" else None, total
            )

        def read(_: keras.Layer, losses: list[tf.Tensor], added: int) -> list[tf.Tensor]:
            tensors = [tf.convert_to_tensor(loss) for loss in losses[:added]]
            held = [self._hold("added", v, None, terms.kind_of_sum(v, self.rows)) for v in tensors]
            return held + losses[added:]

        with (
            self.tape,
            keras_training.on_reducing(reduced),
            keras_passes.on_reading_losses(read) if added_losses else contextlib.nullcontext(),
        ):
            yield

    def split(self, value: tf.Tensor, name: str = "") -> dict[str, terms.Weighted]:
        """Returns terms whose values and gradients add up to those of `value`'s sum.

        Call it inside `watching`.
        """
        value = tf.convert_to_tensor(value)
        if value.shape.rank != 0:
            self._kinds.setdefault(name, terms.kind_of_sum(value, self.rows))
        value = tf.reduce_sum(value if value.dtype == tf.float64 else tf.cast(value, tf.float32))
        parts, found = list(self._parts.values()), {}
        with self.tape.stop_recording():
            factors = self.tape.gradient(value, [part.held for part in parts]) if parts else []
        for part, factor in zip(parts, factors, strict=True):
            if factor is not None:
                term_name = f"{name} {part.label}".lstrip()
                value -= tf.cast(tf.reduce_sum(factor * part.held), value.dtype)
                total = None if part.total is None else factor * part.total
                scaled = tf.reduce_sum(factor * part.value)
                found[term_name] = terms.Weighted(scaled, part.divisor, total=total)
                if part.kind:
                    self._kinds.setdefault(term_name, part.kind)
        return {name: terms.Weighted(value)} | found

    def rejoined(self, value: tf.Tensor) -> tf.Tensor:
        """Returns a scalar with its parts joined to the gradient again."""
        if not self._parts or value.shape.rank != 0:
            return value
        parts = self.split(value, "(rejoined)").values()
        return tf.add_n([tf.cast(term.values, value.dtype) for term in parts])

    def _hold(
        self,
        label: str,
        value: tf.Tensor,
        divisor: tf.Tensor | None,
        kind: str | None,
        total: tf.Tensor | None = None,
    ) -> tf.Tensor:
        if not (self.is_at_top and value.dtype.is_floating):
            return value
        if id(value) not in self._parts:
            held = tf.stop_gradient(value, name=marks.HELD)
            self.tape.watch(held)
            label = f"({label} {len(self._parts) + 1})"
            self._parts[id(value)] = _Part(label, value, held, divisor, kind, total)
        return self._parts[id(value)].held
