"""Finds the maps of a user's `Dataset` that a resume need not run for the elements that it skips.

`skip` computes every element that it drops. Moving it in front of a `map` gives the same elements
if the map has no state. It can pass a `batch` too, by skipping that many more. It cannot pass a
`shuffle`, but the shuffle can move with it, since its order does not depend on the values.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from dist_train.compat import dataset_graphs, datasets, internals
from dist_train.data import caches
from dist_train.data.order import no_autograph

_BATCHES = ("Batch", "PaddedBatch")
# TensorFlow calls these ops stateful, but running them changes nothing.
_CHANGE_NOTHING = {"Assert", "If", "Case", "While", "StatefulPartitionedCall", "ReadFile"}
_CHANGE_NOTHING |= {"LookupTableFindV2", "LookupTableSizeV2", "ReadVariableOp", "ResourceGather"}
_SMALL_BUFFER = 2**28  # Bytes.
_MEASURED_ELEMENTS = 8


class Shortcut(NamedTuple):
    """A dataset's stages, in the order in which a resume applies them.

    Attributes:
        source: The stage that is read from its start.
        shuffles: The stages that come next, before the skip.
        later: The stages after the skip, of which the first is a map.
    """

    source: tf.data.Dataset
    shuffles: list[tf.data.Dataset]
    later: list[tf.data.Dataset]

    def elements_per_result(self, index: int = 0) -> int:
        """Returns how many inputs of `later[index]` make one element of the whole dataset."""
        count = 1
        for stage in self.later[index:]:
            if datasets.kind(stage) in _BATCHES:
                count *= int(datasets.argument(stage, "batch_size"))
        return count

    def placeholders(self, source: tf.data.Dataset) -> tf.data.Dataset:
        """Returns a dataset as long as the whole one, which runs none of the later maps."""
        zeros = source.map(no_autograph(lambda *_: 0))
        for stage in (each for each in self.later if datasets.kind(each) in _BATCHES):
            size, drops = (datasets.argument(stage, n) for n in ("batch_size", "drop_remainder"))
            zeros = zeros.batch(size, drops).map(no_autograph(lambda _: 0))
        return zeros


def shortcut(
    dataset: tf.data.Dataset,
    buffers: Sequence[int | tf.Tensor],
    operations: Callable[[tf.data.Dataset, bool], set[str]],
    look: Callable[[tf.data.Dataset], tf.data.Dataset],
) -> Shortcut | None:
    """Returns the order that skips the most maps, or `None` if every map has to run.

    Args:
        buffers: The sizes of the shuffles that the caller adds after `dataset`.
        operations: Returns the kinds of op in a stage. Its second argument says whether the
            elements keep their positions. Draws that are keyed by position are then left out.
        look: Returns a stage in a form that can be read without a trace.
    """
    # A kernel that keeps a random stream would start it afresh in a pipeline of another form.
    if any(_draws(kind) for each in datasets.stages(dataset) for kind in operations(each, True)):
        return None
    stage = dataset
    candidates: list[tuple[Shortcut, list[tuple[tf.data.Dataset, int]]]] = []
    shuffles: list[tf.data.Dataset] = []
    later: list[tf.data.Dataset] = []
    shuffled = [(dataset, int(size)) for size in buffers]
    while True:
        kind = datasets.kind(stage)
        if kind == "Shuffle" and datasets.is_reseeded(stage):
            shuffles.insert(0, stage)
            shuffled.append((stage, int(datasets.argument(stage, "buffer_size"))))
        elif kind in ("Prefetch", "Options") or (kind in _BATCHES and not shuffled):
            later.insert(0, stage)
        elif kind == "Map" and _is_one_for_one(stage, operations(stage, not shuffled)):
            later.insert(0, stage)
            (source,) = datasets.inputs(stage)
            candidates.append((Shortcut(source, list(shuffles), list(later)), list(shuffled)))
        else:
            break
        (stage,) = datasets.inputs(stage)
    for found, moved in reversed(candidates):
        # A look at a source with state would leave a trace, and later maps may read that state.
        kinds = (kind for each in datasets.stages(found.source) for kind in operations(each, True))
        if moved and any(_has_state(kind) for kind in kinds if "Dataset" not in kind):
            continue
        if all(_fits_buffer(found.source, shuffle, size, look) for shuffle, size in moved):
            return found
    return None


def _draws(kind: str) -> bool:
    definition = internals.op_definition(kind)
    return bool(definition and any(attribute.name == "seed" for attribute in definition.attr))


def _is_one_for_one(stage: tf.data.Dataset, kinds: set[str]) -> bool:
    """Returns whether a map gives one result for each element, and does nothing else."""
    if any("Dataset" in kind or _has_state(kind) for kind in kinds):
        return False
    return bool(datasets.argument(stage, "preserve_cardinality"))


def _has_state(kind: str) -> bool:
    definition = internals.op_definition(kind)
    is_stateful = "PyFunc" in kind or bool(definition and definition.is_stateful)
    return is_stateful and kind not in _CHANGE_NOTHING


def _fits_buffer(
    source: tf.data.Dataset,
    shuffled: tf.data.Dataset,
    size: int,
    look: Callable[[tf.data.Dataset], tf.data.Dataset],
) -> bool:
    """Returns whether a shuffle of `source` would take little memory, or no more than it does now.

    A map may shrink its elements, as resizing a photo does. So a few of them are measured.
    """
    has_state = any(map(datasets.written_variables, datasets.stages(source)))
    if has_state or dataset_graphs.python_code(source):  # A look would have to be undone.
        return False
    length = datasets.length(source)
    held = min((count for count in (size, length) if count > 0), default=_SMALL_BUFFER)
    with datasets.eagerly_beside(source):
        first = look(source).take(_MEASURED_ELEMENTS).map(no_autograph(caches.bytes_of))
        sizes = [int(each) for each in first.as_numpy_iterator()]
    needed = sum(sizes) / max(1, len(sizes))
    specs = (s for s in tf.nest.flatten(shuffled.element_spec) if isinstance(s, tf.TensorSpec))
    least = sum((s.shape.num_elements() or 0) * s.dtype.size for s in specs if s.dtype.is_numeric)
    return needed * held <= _SMALL_BUFFER or needed <= least
