"""Tells whether the third member of an `Objective`'s batch holds weights, or is more data."""

import numpy as np
import tensorflow as tf

from dist_train.compat.tensor_types import Nest
from dist_train.errors import UsageError
from dist_train.step import terms
from dist_train.step.objective import BoundObjective


def has_one(batch: Nest) -> bool:
    third = terms.example_weights(batch)
    return bool(third is not None and tf.is_tensor(third) and third.dtype != tf.string)


def detect_weights(objective: BoundObjective, batch: tuple[tf.Tensor, ...]) -> None:
    """Sets `objective.weighs`, by running the loss with that member changed."""
    third, given = batch[2], np.asarray(batch[2], float)
    other = tf.zeros_like(third) if given.any() else tf.ones_like(third)
    with objective.without_randomness():
        real = _unweighted(objective, batch)
        try:
            changed = _unweighted(objective, (*batch[:2], other))
        except (ValueError, tf.errors.InvalidArgumentError):  # Lengths, say. Weights may be 0.
            return
    is_read = any(not np.array_equal(real[name], changed.get(name, ()), True) for name in real)
    scalars = [name for name, values in real.items() if values.ndim == 0]
    if not is_read:
        objective.weighs = True
        objective.kinds |= dict.fromkeys(scalars, terms.MEAN)
        if scalars and len(scalars) == len(real):
            raise UsageError(
                "The loss returns one number for the batch, which the weights in the batch's third "
                "member cannot reach. Return a value per example. If that member does not hold "
                "weights, return (value, None)."
            )
        return

    first, is_binary = batch[0], np.isin(given, (0, 1)).all()
    is_twin = tf.is_tensor(first) and (first.shape, first.dtype) == (third.shape, third.dtype)
    shape = given.shape[:-1] if given.ndim > 1 and given.shape[-1] == 1 else given.shape
    fits = all(values.shape[: len(shape)] == shape for values in real.values() if values.ndim)
    silences = not any(np.nan_to_num(values).any() for values in changed.values())
    is_mask = is_binary and len(shape) > 1
    could_be = fits and (given >= 0).all() and (silences or is_mask or not given.any())
    objective.weighs = bool(could_be and (is_binary or not is_twin or len(scalars) == len(real)))
    if objective.weighs and len(scalars) < len(real):
        raise UsageError(
            "The loss reads the batch's third member, which would also weight its values. Say "
            "which is meant: return (values, weights), or (values, None) for a plain mean."
        )


def _unweighted(objective: BoundObjective, batch: Nest) -> dict[str, np.ndarray]:
    """Returns the loss's values, but for those that come with weights of their own."""
    result = objective.result(batch, objective.forward(batch, True), True)
    named = result if isinstance(result, dict) else {"": result}
    plain = {name: v for name, v in named.items() if not isinstance(v, tuple | type(None))}
    return {name: np.asarray(values, float) for name, values in plain.items()}
