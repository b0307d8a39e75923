"""Keeps a `tf.cond` as one op, so that TensorFlow loads a graph with many variables sooner."""

from collections.abc import Callable

import tensorflow as tf

from dist_train.compat import internals


def unlowered_cond(
    condition: tf.Tensor,
    if_true: Callable[[], None],
    if_false: Callable[[], None],
    is_local: Callable[[tf.Tensor], bool],
) -> None:
    """Works as `tf.cond`, but keeps each branch as a function if it needs only one device.

    TensorFlow otherwise copies both branches into the outer graph with a `Switch` for each input,
    and each of its passes over that graph then takes longer.

    Args:
        is_local: Returns whether a captured resource is on the device that runs the branch.
    """
    graph = tf.compat.v1.get_default_graph()
    earlier = len(graph.get_operations())
    tf.cond(condition, if_true, if_false)
    for op in graph.get_operations()[earlier:]:
        if op.type == "If" and _needs_one_device(op, is_local):
            op._set_attr("_lower_using_switch_merge", tf.compat.v1.AttrValue(b=False))


def _needs_one_device(op: tf.Operation, is_local: Callable[[tf.Tensor], bool]) -> bool:
    branches = op._true_graph, op._false_graph
    inner_ops = (each for branch in branches for each in internals.operations(branch))
    captured = (each for branch in branches for each in branch.external_captures)
    return all(each.device in ("", op.device) for each in inner_ops) and all(
        is_local(each) for each in captured if each.dtype == tf.resource
    )
