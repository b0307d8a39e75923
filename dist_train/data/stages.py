"""Tells from the stages of a user's `Dataset` what its passes have in common."""

import math
from collections.abc import Iterator

import tensorflow as tf

from dist_train.compat import datasets, reseeding
from dist_train.data.caches import fills_with_like_draws

ONE_FOR_ONE = ("Map", "Prefetch", "Options", "Restructured")
_MOST_SKIPPED_ORDERS = 256  # Each takes an iterator, and a call may plan a million epochs.
_WORK_OF_AN_OP = 2**10


def draws_freely(stage: tf.data.Dataset) -> bool:
    """Returns whether a user's dataset has unseeded draws that no cache keeps."""
    if datasets.kind(stage) in ("Cache", "Snapshot", "Equivalent"):
        return False
    return reseeding.has_free_draws(stage) or any(map(draws_freely, datasets.inputs(stage)))


def repeats_draws(dataset: tf.data.Dataset) -> bool:
    """Returns whether a global seed makes any unseeded draw of a user's dataset repeat another."""
    is_ours = any(datasets.kind(stage) == "Equivalent" for stage in datasets.stages(dataset))
    return draws_freely(dataset) or (not is_ours and fills_with_like_draws(dataset))


def differs_by_pass(stage: tf.data.Dataset, order_counts: bool = False) -> bool:
    """Returns whether two passes may give other examples, and not only another order of them."""
    if is_fixed(stage):
        return draws_freely(stage)
    kind = datasets.kind(stage)
    if reseeding.has_free_draws(stage):
        return True
    if datasets.is_reseeded(stage) and (order_counts or kind != "Shuffle"):
        return True
    if kind in ("Batch", "PaddedBatch"):
        order_counts = order_counts or bool(datasets.argument(stage, "drop_remainder"))
    elif kind == "Map":  # A function of a batch may mix its examples.
        order_counts = order_counts or datasets.ends_in_batch(stage)
    elif kind not in (*ONE_FOR_ONE, "Shuffle"):
        order_counts = True
    return any(differs_by_pass(each, order_counts) for each in datasets.inputs(stage))


def advance_shuffles(stage: tf.data.Dataset, passes: int, unread: int) -> None:
    """Moves a user's shuffles on as Keras's iterators would. Ours have seeds of their own.

    Args:
        passes: The iterators that Keras would have read from.
        unread: Those that it would only have made. A shuffle opens its input when it is read.
    """
    if datasets.is_reseeded(stage):
        datasets.skip_orders(stage, min(passes + unread, _MOST_SKIPPED_ORDERS))
    if not is_fixed(stage):
        for each in datasets.inputs(stage):
            advance_shuffles(each, passes, 0 if datasets.kind(stage) == "Shuffle" else unread)


def uses(
    stage: tf.data.Dataset, branch: tuple[int, ...] = ()
) -> Iterator[tuple[tf.data.Dataset, tuple[int, ...]]]:
    """Yields each stage that is not before a fixed one, with the inputs that lead to it."""
    yield stage, branch
    before = [] if is_fixed(stage) else datasets.inputs(stage)
    for n, each in enumerate(before):
        yield from uses(each, branch + (n,) * (len(before) > 1))


def is_endless(stage: tf.data.Dataset) -> bool:
    return bool(datasets.length(stage) == tf.data.INFINITE_CARDINALITY)


def certain_length(stage: tf.data.Dataset) -> int:
    """Returns the number of elements that a sound pass must have, or 0 if that is not known.

    A mixture can report itself endless and still end, so a `take` of one proves nothing.
    """
    if any(datasets.kind(each) == "DirectedInterleave" for each in datasets.stages(stage)):
        return 0
    return max(0, datasets.length(stage))


def work(dataset: tf.data.Dataset) -> float:
    """Estimates the values that one pass computes. It is infinite wherever a size is unknown.

    So it is finite only without `ignore_errors`, where tf.data's rewrites change nothing but speed.
    """
    stages = list(datasets.stages(dataset))
    lengths, per_element = list(map(datasets.length, stages)), 0
    graphs = (function.graph for stage in stages for function in datasets.functions(stage))
    for op in (op for graph in graphs for op in graph.get_operations()):
        if "PyFunc" in op.type or any(value.func.name for value in op.node_def.attr.values()):
            return math.inf
        for tensor in op.outputs:
            if not tensor.shape[1:].is_fully_defined() or tensor.dtype in (tf.string, tf.variant):
                return math.inf
            per_element += _WORK_OF_AN_OP + math.prod(size or 1 for size in tensor.shape)
    return math.inf if min(lengths) < 0 else max(lengths) * per_element


def is_fixed(stage: tf.data.Dataset) -> bool:
    """Returns whether a stage gives its elements in one order, however often it is read."""
    kind = datasets.kind(stage)
    return kind in ("Cache", "Snapshot") or (kind == "Shuffle" and not datasets.is_reseeded(stage))
