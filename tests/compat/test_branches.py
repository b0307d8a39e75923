"""A branch stays one op only if it needs one device."""

import pytest
import tensorflow as tf

from dist_train.compat import branches


@pytest.mark.parametrize(
    ("device", "is_local", "is_lowered"),
    [("", True, False), ("", False, True), ("/CPU:0", True, True)],
)
def test_a_branch_is_lowered_if_it_may_reach_another_device(device, is_local, is_lowered):
    variable = tf.Variable(1.0)

    def add():
        with tf.device(device):
            variable.assign_add(1.0)

    @tf.function(input_signature=[tf.TensorSpec([], tf.bool)], autograph=False)
    def step(condition):
        branches.unlowered_cond(condition, add, lambda: None, lambda _: is_local)

    for condition in (True, False, True):
        step(condition)
    assert variable.numpy() == 3
    (branch,) = (
        op for op in step.get_concrete_function().graph.get_operations() if op.type == "If"
    )
    assert branch.get_attr("_lower_using_switch_merge") == is_lowered
