"""A model's outputs as a flat list of tensors with a row per example, and back."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from dist_train.compat.keras_passes import ATTACHMENTS
from dist_train.compat.tensor_types import Count, Nest


@dataclasses.dataclass(frozen=True)
class OutputForm:
    """How flat tensors make up a nest of outputs.

    Attributes:
        nest: The outputs, with `None` for each tensor.
        members: For each flat tensor: its output's position, and the attribute that it is of
            that output, or "" for the output itself.
        specs: The tensors' own shapes and types. A scalar travels repeated on every row.
    """

    nest: Nest
    members: list[tuple[int, str]]
    specs: list[tf.TensorSpec]

    def rebuild(self, flat: Sequence[tf.Tensor]) -> Nest:
        outputs = tf.nest.flatten(self.nest)
        for (position, name), spec, rows in zip(self.members, self.specs, flat, strict=True):
            tensor = tf.identity(tf.cast(rows[0] if spec.shape.rank == 0 else rows, spec.dtype))
            if name:
                setattr(outputs[position], name, tensor)
            else:
                outputs[position] = tensor
        return tf.nest.pack_sequence_as(self.nest, outputs)


def flatten(outputs: Nest, rows: Count) -> tuple[list[tf.Tensor], OutputForm]:
    """Flattens outputs, and the masks that Keras has attached, to tensors of shape [rows, ...]."""
    flat, members, specs, others = [], [], [], []
    for position, output in enumerate(tf.nest.flatten(outputs)):
        is_tensor = isinstance(output, tf.Tensor | tf.Variable) or hasattr(output, "trainable")
        others.append(None if is_tensor else output)
        parts = {"": output} | {name: getattr(output, name, None) for name in ATTACHMENTS}
        for name, part in parts.items() if is_tensor else ():
            if part is not None:
                tensor = tf.convert_to_tensor(part)
                flat.append(tf.repeat(tensor[None], rows) if tensor.shape.rank == 0 else tensor)
                members.append((position, name))
                specs.append(tf.TensorSpec(tensor.shape, tensor.dtype))
    return flat, OutputForm(tf.nest.pack_sequence_as(outputs, others), members, specs)


def wide(dtype: tf.DType) -> tf.DType:
    """Returns the type in which to store and send a tensor, which every device supports."""
    if dtype.is_integer:
        return tf.int64
    return tf.float64 if dtype == tf.float64 else tf.float32
