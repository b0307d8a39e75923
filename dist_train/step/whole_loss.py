"""A loss on the outputs of a whole batch, and each micro-batch's part of its gradient."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from dist_train.compat.tensor_types import Count, Gradient, Nest, Variable
from dist_train.model import paths
from dist_train.step import outputs as output_forms
from dist_train.step import terms
from dist_train.step.outputs import OutputForm
from dist_train.step.terms import Role, Term

_SURROGATE = "(pulled)"  # A term whose value is 0, and whose gradient is a whole-batch loss's.


class WholeBatchLoss(NamedTuple):
    """What each example carries of a whole-batch loss, so that it adds up like any other.

    Attributes:
        terms: The total and the weight of each term.
        gradients: Of the loss by the variables that it reads itself, by their position.
        changes: What it did to each variable of `GraphAnalysis.state`.
    """

    terms: dict[str, tuple[tf.Tensor, tf.Tensor]]
    gradients: dict[int, tf.Tensor]
    changes: Sequence[tf.Tensor] = ()


# Takes a micro-batch's flat outputs. Returns the gradient of the batch's summed loss with respect
# to each output, in that output's shape, and the rest of what the loss has computed.
OutputGradients = Callable[
    [list[tf.Tensor], OutputForm], tuple[Sequence[tf.Tensor], WholeBatchLoss]
]


def score(
    loss: Callable[..., dict[str, Term]],
    batch: Nest,
    flat: Sequence[tf.Tensor],
    form: OutputForm,
    training: bool,
    variables: Sequence[Variable],
    scale: tf.Tensor | float = 1.0,
    is_divided_later: bool = True,
) -> tuple[list[tf.Tensor], WholeBatchLoss]:
    """Computes the loss on a whole batch, and returns what `OutputGradients` describes.

    Args:
        flat: The outputs of every example, each of shape [examples, ...].
        scale: Keeps 16-bit gradients in range while they are computed.
        is_divided_later: Whether the update divides the gradients by the number of examples.
    """
    rows, watched = terms.rows_of(flat), [paths.backing(v) for v in variables]
    count = tf.cast(rows, tf.float32)
    flat = [tf.cast(output, output_forms.wide(output.dtype)) for output in flat]
    floats = [output for output in flat if output.dtype.is_floating and watched]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch([*floats, *watched])
        found = loss(batch, form.rebuild(flat), training, rows)
        means = [
            term.total if term.divisor == terms.SUM else tf.math.divide_no_nan(*term[:2])
            for term in found.values()
            if term.role is not Role.LOG
        ]
        total = tf.add_n([tf.zeros([]), *(tf.cast(mean, tf.float32) for mean in means)]) * scale
    output_gradients, gradients = tape.gradient(total, [floats, watched]) if watched else ([], [])

    def per_example(term: Term) -> tuple[tf.Tensor, tf.Tensor]:
        total, weight = (tf.cast(part, tf.float32) for part in term[:2])
        return total if term.divisor == terms.SUM else total / count, weight / count

    def unscaled(gradient: Gradient, factor: tf.Tensor | float = 1.0) -> tf.Tensor:
        return tf.convert_to_tensor(gradient) * tf.cast(factor / scale, gradient.dtype)

    undivided = count if is_divided_later else 1.0
    by_output = dict(zip(map(id, floats), output_gradients, strict=True))
    return [
        () if by_output.get(id(output)) is None else unscaled(by_output[id(output)], undivided)
        for output in flat
    ], WholeBatchLoss(
        {name: per_example(term) for name, term in found.items()},
        {n: unscaled(g, undivided / count) for n, g in enumerate(gradients) if g is not None},
    )


def surrogate_terms(
    flat: Sequence[tf.Tensor],
    output_gradients: Sequence[tf.Tensor],
    parts: WholeBatchLoss,
    roles: Mapping[str, Role],
    watched: Sequence[tf.Variable],
    rows: Count,
    divisor: str,
) -> dict[str, Term]:
    """Returns a micro-batch's part of a whole-batch loss. `divisor` is that of its gradient."""
    count = tf.cast(rows, tf.float32)
    pairs = [
        pair
        for pair in zip(flat, output_gradients, strict=True)
        if watched and tf.is_tensor(pair[1])
    ]
    pairs = [(output, gradient) for output, gradient in pairs if output.dtype.is_floating]
    pairs += [(watched[n], g * tf.cast(count, g.dtype)) for n, g in parts.gradients.items()]
    products = (
        tf.reduce_sum(tf.cast(value, gradient.dtype) * gradient) for value, gradient in pairs
    )
    pulled = tf.add_n([tf.zeros([]), *(tf.cast(product, tf.float32) for product in products)])
    found = {
        name: Term(t * count, w * count, None, role=roles[name])
        for name, (t, w) in parts.terms.items()
    }
    return found | {
        _SURROGATE: Term(pulled - tf.stop_gradient(pulled), count, divisor, role=Role.PENALTY)
    }
