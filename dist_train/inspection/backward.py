"""Shows what a custom gradient does with the examples.

A true derivative is linear in the upstream gradient, and mixes examples only where the forward pass
does. A `tf.custom_gradient` may do anything, so its own graph is followed as well.
"""

import enum
from collections.abc import Callable, Sequence

import tensorflow as tf

from dist_train.compat import custom_gradients, draws, internals, tapes
from dist_train.inspection import flows as scales
from dist_train.inspection.flows import ONE, SOME_SUM, UPSTREAM, Flow, Kind, Scale

# Follows a graph from the flows of its placeholders, and returns those of some of its tensors.
Follow = Callable[[tf.Graph, dict[tf.Operation, Flow], Sequence[tf.Tensor]], list[Flow]]


class Backward(enum.IntEnum):
    """What a custom gradient needs in order to be exact."""

    LINEAR = 0  # Nothing: the gradients of a batch's pieces add up, in any scale.
    BY_EXAMPLE = 1  # Each example's upstream gradient in its true scale, as for a clip by value.
    WHOLE = 2  # The whole batch at once, as for a clip by norm.


def classify(
    op: tf.Operation,
    inputs: Sequence[Flow],
    outputs: Sequence[Flow],
    flow_of: Callable[[tf.Tensor], Flow],
    follow: Follow,
) -> Backward:
    """Follows the custom gradient of `op`, whose inputs and outputs have the given flows."""
    try:
        graph, upstream, gradients = custom_gradients.traced(op)
    except Exception:  # It is the user's code, and training will report its errors.
        return Backward.WHOLE
    for inner in internals.operations(graph):
        if draws.is_draw(inner.type) or tapes.resources(inner)[1]:  # It may record the gradient.
            return Backward.WHOLE
    captured = {inside: flow_of(outside) for inside, outside in tapes.captures(graph).items()}
    wanted = [
        (gradient, flow)
        for gradient, flow in zip(gradients, inputs, strict=False)
        if gradient is not None and flow.is_differentiable
    ]
    for result, factor in ((Backward.LINEAR, scales.power(UPSTREAM)), (Backward.BY_EXAMPLE, ONE)):
        pairs = zip(upstream, outputs, strict=True)
        start = {dy.op: _gradient_by(flow, factor) for dy, flow in pairs if dy is not None}
        found = follow(graph, captured | start, [gradient for gradient, _ in wanted])
        if all(_fits(got, flow, factor) for got, (_, flow) in zip(found, wanted, strict=True)):
            return result
    return Backward.WHOLE


def _gradient_by(flow: Flow, factor: Scale) -> Flow:
    """Returns the flow of the loss's gradient by a tensor, if the loss is `factor` times a sum."""
    if flow.is_constant:  # A weight's gradient is a sum over the examples.
        return Flow(Kind.SHARED, scales.product(factor, scales.power(SOME_SUM)))
    if flow.kind is Kind.EXAMPLE and not factor:
        return Flow(Kind.EXAMPLE)
    if flow.kind is Kind.ROWS and (factor or not flow.scale):
        return Flow(Kind.ROWS, scales.product(factor, scales.inverse(flow.scale)), flow.layout or 1)
    divisor = scales.divisor(flow.scale) if flow.kind is Kind.SHARED and factor else None
    if divisor is None:
        return Flow(Kind.MIXED)
    return Flow(Kind.SHARED, scales.product(factor, scales.inverse(divisor)))


def _fits(gradient: Flow, flow: Flow, factor: Scale) -> bool:
    expected = _gradient_by(flow, factor)
    if gradient.is_zero:
        return True
    if gradient.kind is not expected.kind or expected.kind is Kind.MIXED:
        return False
    scale = scales.anonymous(gradient.scale) if flow.is_constant else gradient.scale
    return scale == expected.scale and gradient.layout in (None, expected.layout)
