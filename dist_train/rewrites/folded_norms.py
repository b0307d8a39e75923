"""Multiplies a frozen batch norm into the convolution before it.

Such a norm scales and shifts each channel. Scaling the kernel instead spares two passes over the
activations, and leaves a convolution with a bias, which the libraries fuse with its activation.
"""

from typing import NamedTuple

import keras
import tensorflow as tf

from dist_train.compat import graph_copy
from dist_train.model import paths
from dist_train.step.forward_graph import ForwardGraph
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import GraphEdit

_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")


class _Chain(NamedTuple):
    """The tensor `result`, which is (convolution + bias) · scale + shift."""

    bias: tf.Tensor | None
    scale: tf.Tensor
    shift: tf.Tensor
    result: tf.Tensor


class FoldedNorms(GraphEdit):
    name = "folded_norms"
    skips_work = False

    def suits(self, context: UpdateContext) -> bool:
        analysis = context.analysis
        if context.has_fixed_shapes or analysis.operations.isdisjoint(_CONVOLUTIONS):
            return False  # XLA fuses the norm by itself.
        moved = {id(variable) for variable in analysis.written}
        layers = paths.layers(analysis.objective.parts).values()
        norms = (each for each in layers if isinstance(each, keras.layers.BatchNormalization))
        return any(norm.built and id(norm.moving_mean.value) not in moved for norm in norms)

    def edit(self, context: UpdateContext, forward: ForwardGraph) -> None:
        operations = forward.operations()
        live = set(operations)
        for op in (op for op in operations if op.type in _CONVOLUTIONS):
            if not (chain := _chain(op, live)):
                continue
            x, kernel = op.inputs
            channels = kernel.shape[-1:] if op.type == "Conv2D" else kernel.shape[-2:]
            scale, shift = (tf.reshape(each, [-1]) for each in (chain.scale, chain.shift))
            if chain.bias is not None:
                shift += tf.reshape(chain.bias, [-1]) * scale
            folded = graph_copy.clone_on_tape(op, [x, kernel * tf.reshape(scale, channels)])
            forward.substitute(chain.result, tf.nn.bias_add(folded.outputs[0], shift))


def _chain(op: tf.Operation, live: set[tf.Operation]) -> _Chain | None:
    """Follows a convolution's output, as long as one op alone reads each result."""
    tensor, steps = op.outputs[0], list[tuple[str, tf.Tensor, tf.Tensor]]()
    if op.get_attr("data_format") != b"NHWC" or not op.inputs[1].shape.is_fully_defined():
        return None
    while len(steps) < 3 and len(users := [u for u in tensor.consumers() if u in live]) == 1:
        others = [each for each in users[0].inputs if each is not tensor]
        if users[0].type in ("AddV2", "BiasAdd", "Mul") and _is_per_channel(others, tensor):
            steps.append(("*" if users[0].type == "Mul" else "+", others[0], users[0].outputs[0]))
        elif users[0].type != "Identity":
            break
        tensor = users[0].outputs[0]
    signs = "".join(sign for sign, _, _ in steps)
    if signs.startswith("*+"):
        return _Chain(None, steps[0][1], *steps[1][1:])
    return _Chain(steps[0][1], steps[1][1], *steps[2][1:]) if signs == "+*+" else None


def _is_per_channel(others: list[tf.Tensor], tensor: tf.Tensor) -> bool:
    if len(others) != 1 or not (shape := others[0].shape).is_fully_defined():
        return False
    return bool(0 < shape.rank <= 4 and shape[-1] == shape.num_elements() == tensor.shape[-1])
