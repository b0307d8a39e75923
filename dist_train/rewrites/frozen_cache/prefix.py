"""Finds the part of a forward pass that is a fixed function of each example."""

import hashlib
from collections.abc import Collection, Mapping

import tensorflow as tf

from dist_train.compat import custom_gradients, graph_copy, tapes, traced_functions
from dist_train.inspection import products
from dist_train.inspection.operations import READS_NO_VALUES
from dist_train.rewrites.pass_axes import PassAxes, operands
from dist_train.step.forward_graph import ForwardGraph


class FrozenPrefix:
    """The ops that depend on no trained weight, written variable, random draw or other example.

    Attributes:
        outputs: Its costly tensors that the rest of the pass reads, each with the examples first.
        operations: The ops that compute those from `leaves` and `weights`.
        leaves: The micro-batch's tensors that it reads.
        weights: Every other tensor that it reads: variables' values or handles, and captured ones.
        shape_readers: The pass's `Shape` ops that would keep it running.

    Args:
        frozen: The `id` of each handle of a variable that training does not change.
    """

    def __init__(self, forward: ForwardGraph, axes: PassAxes, frozen: Collection[int]) -> None:
        self._axes, self._frozen = axes, frozen
        self._captured = tapes.captures(forward.leaves[0].graph)
        self._given = {leaf.name for leaf in forward.leaves}
        self._by_example = {leaf.name for leaf in forward.leaves if self._has_fixed_rows(leaf)}
        self._fixed: set[str] = set()  # The same for every micro-batch.
        self._of_sizes: set[str] = set()  # The same for every micro-batch of one size.
        inside, costly = set(), set()
        for op in axes.operations:
            if self._admit(op):
                inside.add(op)
                is_product = products.is_matrix_product(op) or products.is_convolution(op)
                if is_product or any(tensor.name in costly for tensor in op.inputs):
                    costly |= {tensor.name for tensor in op.outputs} & self._by_example
        read = (t for op in axes.operations if op not in inside for t in op.inputs)
        self.outputs = list({t.name: t for t in read if t.name in costly}.values())
        self.shape_readers = [
            op for op in axes.operations if op.type == "Shape" and op.inputs[0].name in costly
        ]
        computed = {op for op in inside if op.type != "ReadVariableOp"}
        self.operations = graph_copy.needed_for([t.op for t in self.outputs], computed.__contains__)
        sources = {t.name: t for op in self.operations for t in op.inputs if t.op not in computed}
        self.leaves = [tensor for name, tensor in sources.items() if name in self._given]
        self.weights = [tensor for name, tensor in sources.items() if name not in self._given]

    def digest(self) -> bytes:
        """Identifies the function from `leaves` and `weights` to `outputs`."""
        numbers = {tensor.name: n for n, tensor in enumerate([*self.leaves, *self.weights])}
        parts: list[object] = [(t.dtype, t.shape[1:]) for t in self.leaves]
        parts += [(tensor.dtype, tapes.value_shape(tensor)) for tensor in self.weights]
        for op in self.operations:
            attributes = sorted(item for item in op.node_def.attr.items() if item[0][0] != "_")
            parts += [op.type, [numbers[tensor.name] for tensor in op.inputs]]
            parts += [(name, value.SerializeToString()) for name, value in attributes]
            numbers |= {tensor.name: len(numbers) + n for n, tensor in enumerate(op.outputs)}
        parts += [numbers[tensor.name] for tensor in self.outputs]
        return hashlib.sha256(repr(parts).encode()).digest()

    def computed(self, leaves: Mapping[str, tf.Tensor]) -> list[tf.Tensor]:
        """Returns `outputs` for other examples, which are given by the names of `self.leaves`."""
        copies = {tensor.name: tensor for tensor in self.weights} | dict(leaves)
        for op in self.operations:
            inputs = [copies[tensor.name] for tensor in op.inputs]
            is_copy = custom_gradients.is_silu(op)
            outputs = inputs if is_copy else traced_functions.recreate(op, inputs).outputs
            copies |= {old.name: new for old, new in zip(op.outputs, outputs, strict=True)}
        return [copies[tensor.name] for tensor in self.outputs]

    def _admit(self, op: tf.Operation) -> bool:
        """Classifies an op's outputs. Returns whether it is a part of the prefix."""
        names = [tensor.name for tensor in op.outputs]
        calls_a_graph = any(each.type in ("func", "list(func)") for each in op.op_def.attr)
        is_read = op.type in ("ReadVariableOp", "ResourceGather")
        if calls_a_graph or op.type == "Placeholder" or (op.op_def.is_stateful and not is_read):
            return False
        if not all(self._is_known(tensor) for tensor in op.inputs) or not op.outputs:
            return False
        outputs = op.outputs[:1] if custom_gradients.is_silu(op) else op.outputs
        if all(map(self._is_fixed, op.inputs)) and not self._axes.has_examples(op.outputs[0]):
            self._fixed.update(names)
        elif all(map(self._has_fixed_rows, outputs)) and self._is_by_example(op):
            self._by_example.update(tensor.name for tensor in outputs)
        elif op.type in READS_NO_VALUES or self._by_example.isdisjoint(t.name for t in op.inputs):
            if self._axes.has_examples(op.outputs[0]):
                return False
            self._of_sizes.update(names)
        else:
            return False
        return True

    def _is_by_example(self, op: tf.Operation) -> bool:
        """Returns False if the result may depend on an example's place, or on the batch's size."""
        labels = self._axes.labels(op)
        if op.type == "Reshape" or op.type in READS_NO_VALUES:
            return True
        if labels is None:
            return False
        rows = labels.outputs[0][self._axes.row_axis(op.outputs[0]) or 0]
        for n, tensor in enumerate(operands(op)):
            if tensor.name in self._by_example or n in labels.shapes:
                continue
            own = labels.inputs[n] if n < len(labels.inputs) else ()
            sizes = zip(own, self._axes.shape(tensor), strict=False)
            is_constant = self._is_fixed(tensor) or self._axes.is_constant(tensor)
            if not is_constant or any(label == rows and size != 1 for label, size in sizes):
                return False
        return True

    def _has_fixed_rows(self, tensor: tf.Tensor) -> bool:
        """Returns whether each example has rows of its own, of one shape in every micro-batch."""
        axis, shape = self._axes.row_axis(tensor), self._axes.certain_shape(tensor)
        if not self._axes.is_apart(tensor) or axis is None or not shape.rank:
            return False
        others = [size for n, size in enumerate(shape) if n != axis]
        return None not in others and None not in self._axes.shape(tensor)

    def _is_known(self, tensor: tf.Tensor) -> bool:
        name = tensor.name
        return name in self._by_example or name in self._of_sizes or self._is_fixed(tensor)

    def _is_fixed(self, tensor: tf.Tensor) -> bool:
        if (outside := self._captured.get(tensor.op)) is None or tensor.name in self._given:
            return tensor.name in self._fixed
        if tensor.dtype == tf.resource:
            return id(outside) in self._frozen
        return _is_number(tensor.dtype) and not tf.is_symbolic_tensor(outside)


def _is_number(dtype: tf.DType) -> bool:
    return bool(dtype.is_floating or dtype.is_integer)
