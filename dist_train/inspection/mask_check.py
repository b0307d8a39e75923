"""Builds the check, for each batch, of what the length proof assumes about attention masks.

A softmax ignores masked positions only while at least one position is open. With none, it spreads
its weight over all of them, and the result depends on the padded length. So the ops that compute
each mask from the data are copied into the input pipeline, and an example with a real position that
attends to nothing keeps all of its padding. So does one whose gathered positions lie in it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from dist_train.compat import graph_copy, tapes
from dist_train.data.padding import MaskCheck
from dist_train.inspection.graphs import sources
from dist_train.inspection.length_flow import MASKED, LengthWalk, Observed
from dist_train.inspection.rows import Mixes, require

_OF_SHAPES = ("Shape", "OnesLike", "ZerosLike")
# Ops whose results are the model's own numbers, whatever their inputs hold.
_ENDS_A_MASK = {"MatMul", "BatchMatMulV2", "Einsum", "Softmax", "Tanh", "Sigmoid", "Sin", "Cos"}
_ENDS_A_MASK |= {"Equal", "NotEqual", "Greater", "Less", "ResourceGather", *_OF_SHAPES}


def build(
    walk: LengthWalk, observed: Observed, leaves: Sequence[tf.Tensor], sequence: int
) -> MaskCheck:
    """Raises `Mixes` if a mask does not follow from the data alone.

    Args:
        leaves: The inputs of the graph that has been walked.
        sequence: The index of one that has an axis of positions.
    """

    def check(lengths: tf.Tensor, *given: tf.Tensor) -> tf.Tensor:
        copier = _Copier(
            walk,
            observed,
            {t.name: copy for t, copy in zip(leaves, given, strict=True)},
            given[sequence],
        )
        verdicts = [tf.ones_like(lengths, tf.bool)]
        opened = {
            (copier.is_open(c.scores, c.sign).ref(), c.axis, c.others, c.scores.shape.rank)
            for c in walk.choices
        }
        for is_open, axis, others, rank in opened:
            verdicts.append(_has_an_open_key(is_open.deref(), rank, axis, others, lengths))
        for indices in map(copier.of_data, walk.lookups):
            flat = tf.reshape(indices, [tf.size(lengths), -1])
            is_real = (flat >= 0) & (flat < tf.cast(lengths, flat.dtype)[:, None])
            verdicts.append(tf.reduce_all(is_real, 1))
        return tf.reduce_all(verdicts, 0)

    specs = [tf.TensorSpec([None], tf.int32), *map(tf.TensorSpec.from_tensor, leaves)]
    with tf.init_scope():
        traced = graph_copy.trace(check, specs)
    # On their way to a GPU, int32 leaves are widened.
    return lambda *given: traced(
        *(tf.cast(x, spec.dtype) for x, spec in zip(given, specs, strict=True))
    )


def _has_an_open_key(
    is_open: tf.Tensor, rank: int, axis: int, others: Sequence[int], lengths: tf.Tensor
) -> tf.Tensor:
    """Returns, as [rows], whether every real query of an example has an open key."""
    require(is_open.shape.rank is not None)
    is_open = is_open[(None,) * (rank - is_open.shape.rank) + (...,)]
    is_fine = tf.reduce_any(is_open, axis, keepdims=True)
    ends = tf.reshape(lengths, [-1] + [1] * (rank - 1))
    for other in others:
        shape = [-1 if n == other else 1 for n in range(rank)]
        is_fine |= tf.reshape(tf.range(tf.shape(is_open)[other]), shape) >= ends
    return tf.reduce_all(is_fine & (ends > 0), list(range(1, rank)))


class _Copier:
    """Copies the ops behind masks. Equal ops, as in each layer of a model, are copied once."""

    def __init__(
        self,
        walk: LengthWalk,
        observed: Observed,
        given: Mapping[str, tf.Tensor],
        sequence: tf.Tensor,
    ) -> None:
        self._walk, self._seen = walk, observed
        self._copies: dict[str, tf.Tensor | None] = dict(given)
        self._rows, self._length = tf.shape(sequence)[0], tf.shape(sequence)[1]
        self._made: dict[Hashable, Sequence[tf.Tensor]] = {}
        self._all_open, self._none_open = tf.constant(True), tf.constant(False)

    def is_open(self, scores: tf.Tensor, sign: int) -> tf.Tensor:
        """Returns where `sign` times some scores holds no mask, in a shape that broadcasts."""
        op = scores.op
        if (copy := self._copy(scores)) is not None:
            if copy.shape.rank == 0 and (value := tf.get_static_value(copy)) is not None:
                return self._all_open if sign * float(value) > -MASKED else self._none_open
            return self._once(
                (sign, copy.ref()), lambda: sign * tf.cast(copy, tf.float32) > -MASKED
            )
        if op.type in ("Identity", "Cast", "StopGradient"):
            return self.is_open(op.inputs[0], sign)
        if op.type in ("Add", "AddV2", "Sub"):
            one = self.is_open(op.inputs[0], sign)
            other = self.is_open(op.inputs[1], -sign if op.type == "Sub" else sign)
            return self._both(one, other)
        if op.type == "SelectV2":
            one, other = (self.is_open(branch, sign) for branch in op.inputs[1:])
            if one is other:
                return one
            chosen = self._holds(op.inputs[0])
            if other is self._none_open:
                return self._both(chosen, one)
            key = chosen.ref(), one.ref(), other.ref()
            return self._once(key, lambda: (chosen & one) | (~chosen & other))
        # Anything else has to be the model's own scores, with no mask inside.
        tails = [axis.tail or 0 for axis in self._walk[scores].axes.values()]
        require(all(abs(tail) < MASKED for tail in tails))
        behind = sources([scores], lambda op: op.type not in _ENDS_A_MASK)
        require(not any(self._may_be_mask(tensor) for op in behind for tensor in op.outputs))
        return self._all_open

    def _may_be_mask(self, tensor: tf.Tensor) -> bool:
        """Returns whether a tensor is a large constant, or data that may hold any number."""
        if not tensor.dtype.is_floating:
            return False
        if tensor.name in self._seen.values:
            return bool(np.any(np.abs(np.asarray(self._seen.values[tensor.name][1])) >= MASKED))
        return tensor.op.type == "Placeholder"

    def _holds(self, condition: tf.Tensor) -> tf.Tensor:
        """Copies a condition, but does not broadcast it over the attention's heads."""
        op = condition.op
        if op.type == "LogicalAnd":
            return self._both(*map(self._holds, op.inputs))
        if op.type == "BroadcastTo":
            return self._holds(op.inputs[0])
        if op.type == "OnesLike" or (op.type == "Fill" and tf.get_static_value(op.inputs[1])):
            return self._all_open
        return self.of_data(condition)

    def of_data(self, tensor: tf.Tensor) -> tf.Tensor:
        """Copies a tensor. Raises `Mixes` if it depends on weights or draws."""
        if (copy := self._copy(tensor)) is None:
            raise Mixes
        return copy

    def _both(self, one: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
        if one is self._all_open or other is self._all_open:
            return other if one is self._all_open else one
        return self._once((one.ref(), other.ref()), lambda: one & other)

    def _once(self, key: Hashable, make: Callable[[], tf.Tensor]) -> tf.Tensor:
        if key not in self._made:
            self._made[key] = [make()]
        return self._made[key][0]

    def _copy(self, tensor: tf.Tensor) -> tf.Tensor | None:
        """Returns `None` for a tensor that depends on weights or draws."""
        waiting = [tensor]
        while waiting:
            if (top := waiting[-1]).name in self._copies:
                waiting.pop()
                continue
            inputs = [] if top.op.type in _OF_SHAPES else list(top.op.inputs)
            if missing := [each for each in inputs if each.name not in self._copies]:
                waiting += missing
            else:
                self._copies[top.name] = self._new(top, [self._copies[t.name] for t in inputs])
        return self._copies[tensor.name]

    def _new(self, tensor: tf.Tensor, inputs: Sequence[tf.Tensor | None]) -> tf.Tensor | None:
        op = tensor.op
        if op.type == "Placeholder":
            outside = tapes.captures(op.graph).get(op)
            return (
                None if tensor.dtype == tf.resource or tf.is_symbolic_tensor(outside) else outside
            )
        if op.type in _OF_SHAPES:
            return self._of_shape(op)
        calls_a_graph = any(each.type in ("func", "list(func)") for each in op.op_def.attr)
        if op.op_def.is_stateful or calls_a_graph or any(each is None for each in inputs):
            return None
        attributes = tuple(v.SerializeToString() for _, v in sorted(op.node_def.attr.items()))
        key = op.type, attributes, *(each.ref() for each in inputs if each is not None)
        if key not in self._made:
            self._made[key] = graph_copy.clone(op, inputs, "").outputs
        return self._made[key][tensor.value_index]

    def _of_shape(self, op: tf.Operation) -> tf.Tensor | None:
        """Computes a shape from the rows and the length, without the tensor that has it."""
        source, sizes = op.inputs[0], []
        for n, pair in enumerate(zip(*self._walk.shapes(source), strict=True)):
            if pair[0] != pair[1] and pair != self._seen.lengths:
                return None
            is_rows = (
                n == 0
                and not (source.shape.rank and source.shape[0])
                and pair[0] == self._seen.rows
            )
            sizes.append("length" if pair[0] != pair[1] else "rows" if is_rows else pair[0])

        def make() -> tf.Tensor:
            named = {"length": self._length, "rows": self._rows}
            shape = (
                tf.stack([named.get(size, size) for size in sizes])
                if sizes
                else tf.zeros([0], tf.int32)
            )
            if op.type == "Shape":
                return tf.cast(shape, op.outputs[0].dtype)
            return (tf.ones if op.type == "OnesLike" else tf.zeros)(shape, source.dtype)

        return self._once((op.type, op.outputs[0].dtype, *sizes), make)
