"""Keeps a pass that XLA does not compile from waiting for its own GPU.

TensorFlow's GPU kernels do most int32 arithmetic in the host's memory, and read a random seed
there. A value that the GPU has computed must then be copied back, which stalls the host. Keras's
`accuracy`, `Embedding` and `Dropout` all do that. Such ops are replaced by equal ones that stay on
the device.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import ParamSpec, TypeVar, cast

import numpy as np
import tensorflow as tf

from dist_train.compat import graph_copy, kernels
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import LossFunction, Pass, Rewrite

# The fixed Philox key with which TensorFlow scrambles a seed.
_SCRAMBLING_KEY = np.array([0x02461E29_3EC8F720], np.uint64)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class HostCopies(Rewrite):
    name = "host_copies"

    def applies(self, context: UpdateContext) -> bool:
        return not (context.jit or context.tracker.runs_eagerly)

    def wrap_pass(self, context: UpdateContext, add: Pass) -> Pass:
        return cast(Pass, avoiding(add))

    def wrap_loss(self, context: UpdateContext, loss: LossFunction) -> LossFunction:
        return avoiding(loss)


def avoiding(body: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Wraps a function, to rewrite the ops that it adds to the graph."""
    on_device: set[Hashable] = set()

    def replacement(op: tf.Operation) -> list[tf.Tensor] | None:
        given = [name for name, x in kernels.inputs(op) if x.ref() in on_device]
        outputs = None if op.op_def.is_stateful else _replacement(op, given)
        on_device.update(x.ref() for x in outputs or op.outputs if _is_on_device(x))
        return outputs

    return graph_copy.replacing(body, replacement)


def _is_on_device(tensor: tf.Tensor) -> bool:
    op = tensor.op
    name, _ = list(kernels.outputs(op))[tensor.value_index]
    is_pinned = "CPU" in op.device
    return not (op.type == "Const" or is_pinned or name in kernels.host_arguments(op))


def _replacement(op: tf.Operation, on_device: Sequence[str]) -> list[tf.Tensor] | None:
    """Computes an op's outputs in another way, if that spares a copy to the host.

    Args:
        on_device: Names the inputs that are in the GPU's memory.
    """
    if not on_device:
        # Gradients work out shapes with this op, whose kernel would take them to the GPU.
        if op.type == "DynamicStitch" and op.outputs[0].dtype == tf.int32:
            with tf.device("/device:CPU:0"):
                return list(kernels.with_types(op, op.inputs, {}).outputs)
        return None
    if op.type == "Cast" and {op.inputs[0].dtype, op.outputs[0].dtype} == {tf.int32, tf.int64}:
        return [_cast(op.inputs[0], op.outputs[0].dtype)]
    if kernels.host_arguments(op).isdisjoint(on_device):
        return None
    if op.type == "StatelessRandomGetKeyCounter":
        return _key_and_counter(op.inputs[0])
    for attribute in kernels.type_attributes(op, tf.int32):
        wide = {attribute: tf.int64}
        on_host, widened = kernels.host_arguments(op, wide), kernels.arguments_of(op, attribute)
        if on_host.isdisjoint([*widened, *on_device]):
            inputs = [_cast(x, tf.int64) if n in widened else x for n, x in kernels.inputs(op)]
            outputs = kernels.outputs(kernels.with_types(op, inputs, wide))
            # Narrowing the result wraps it around, as int32 arithmetic would have.
            return [_cast(x, tf.int32) if name in widened else x for name, x in outputs]
    return None


def _cast(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Casts between int32 and int64. An idle op keeps Grappler from moving reshapes to int32."""
    return tf.cast(tf.bitwise.bitwise_or(tf.cast(tensor, tf.int64), 0), dtype)


def _key_and_counter(seed: tf.Tensor) -> list[tf.Tensor]:
    """Scrambles a seed of two words as TensorFlow does, with one round of its generator."""
    bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=[2],
        key=_SCRAMBLING_KEY,
        counter=tf.bitcast(_cast(seed, tf.int64), tf.uint64),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=tf.int64,
    )
    return [tf.bitcast(words, tf.uint64) for words in (bits[:1], bits * [0, 1])]
