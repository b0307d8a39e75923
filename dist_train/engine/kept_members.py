"""Carries members of each example, such as its id, past the model and into its predictions."""

import json
from collections.abc import Collection, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat.tensor_types import Nest, SpecNest
from dist_train.data.order import no_autograph
from dist_train.data.sources import KEPT, Source
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError, suggest

# One entry: the name of a member's dtype, and its tensor of shape [1, row, ...] on each replica.
Parts = Mapping[str, Sequence[tf.Tensor]]


def set_apart(source: Source, keep: Sequence[str], inputs: Collection[str]) -> Source:
    """Maps each element to `(x, {KEPT: members})`. The model never looks at a label's place.

    Args:
        inputs: The keys of `x` that the model takes. Empty: it takes no dict.
    """

    def split(*element: Nest) -> tuple[Nest, Nest]:
        x = keras.utils.unpack_x_y_sample_weight(element)[0]
        members = {k: v for part in element if isinstance(part, Mapping) for k, v in part.items()}
        for name in (name for name in keep if name not in members):
            raise UsageError(
                f"The examples have no member {name!r} to keep. Give each as a dict that holds it. "
                + (suggest(name, members) if members else "")
            )
        if isinstance(x, Mapping):
            x = {k: v for k, v in x.items() if (k in inputs if inputs else k not in keep)}
            if len(x) == 1 and not inputs:
                (x,) = x.values()
        return x, {KEPT: {name: _packed(members[name], name) for name in keep}}

    return source.map(no_autograph(split))


def _packed(member: Nest, name: str) -> dict[str, tf.Tensor]:
    """Returns a member under the name of its dtype.

    The pipeline rounds float64 to float32 for the model, so such a member travels as its bits.
    """
    if not isinstance(member, tf.Tensor):
        raise UsageError(f"The member {name!r} is not one dense tensor, so it cannot be kept.")
    bits = tf.bitcast(member, tf.int64) if member.dtype == tf.float64 else member
    return {member.dtype.name: bits}


def parts_of(leaves: Sequence[tf.Tensor], spec: SpecNest, group: WorkerGroup) -> dict[str, Parts]:
    """Picks the kept members out of a batch's flat tensors."""
    element = tf.nest.pack_sequence_as(spec, leaves[: len(tf.nest.flatten(spec))])
    return {
        name: {dtype: group.parts(leaf) for dtype, leaf in packed.items()}
        for name, packed in element[1][KEPT].items()
    }


def joined(member: Parts, rows: np.ndarray, group: WorkerGroup) -> np.ndarray:
    """Joins a member's real rows over all workers, in the dtype that the data gave it."""
    ((dtype, parts),) = member.items()
    array = _joined(parts, rows, group)
    if dtype == "float64":
        return array.view(np.float64)
    return array.astype(np.float32) if dtype == "bfloat16" else array  # No file format has it.


def _joined(parts: Sequence[tf.Tensor], rows: np.ndarray, group: WorkerGroup) -> np.ndarray:
    counts = rows[group.first_replica :]
    local = np.concatenate([p.numpy()[0, :n] for p, n in zip(parts, counts, strict=False)])
    is_text = local.dtype == object
    if is_text:
        local = np.vectorize(lambda v: v.decode(errors="surrogateescape"), [object])(local)
    if group.size == 1:
        return local
    everyones = (json.loads(text) for text in group.gather_text(json.dumps(local.tolist())))
    return np.array([row for listed in everyones for row in listed], local.dtype)
