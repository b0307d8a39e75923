"""A run calls an earlier run's function only where that gives what its own would."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

from dist_train.compat import internals, shared_loads


def scaling(variable, factor=2.0, swaps=False, name="step", draws=False):
    """Returns a function that multiplies `variable`, within a branch of a function of its own."""

    @tf.function(autograph=False)
    def inner(x):
        def product():
            scale = tf.random.uniform([], seed=1) if draws else factor
            return (x - variable if swaps else variable - x) * scale

        return tf.cond(x > 0, product, variable.read_value)

    def outer(x):
        with tf.name_scope(name):
            return [variable.assign(inner(x)).read_value()]

    return tf.function(outer, autograph=False).get_concrete_function(tf.TensorSpec([]))


@pytest.fixture
def run():
    """Calls a function in a new run. Returns its result, and whether it ran an earlier one."""
    loads = shared_loads.SharedLoads()

    def call(function):
        with loads.run():
            caller = shared_loads.caller(function)
            (result,) = caller([tf.constant(1.0)])
        return float(result), getattr(caller, "func", None) is not internals.call_flat

    return call


def test_a_shared_function_writes_the_new_variable_and_does_not_hold_the_old_one(run):
    old, new = tf.Variable(3.0), tf.Variable(5.0)
    assert run(scaling(old)) == (4, False)
    held = weakref.ref(old.handle)
    old = None
    gc.collect()
    assert held() is None
    assert run(scaling(new, name="renamed")) == (8, True)
    assert new.numpy() == 8


@pytest.mark.parametrize(
    ("change", "expected"), [({"factor": 2.5}, 5), ({"swaps": True}, -4)], ids=str
)
def test_another_constant_or_edge_is_not_shared(run, change, expected):
    run(scaling(tf.Variable(3.0)))
    assert run(scaling(tf.Variable(3.0), **change)) == (expected, False)


def test_a_kernel_that_draws_starts_afresh(run):
    first, second = (run(scaling(tf.Variable(3.0), draws=True)) for _ in range(2))
    assert first == second == (first[0], False)


def test_a_miss_lets_go_of_the_kept_functions_so_that_their_programs_can_be_freed(run):
    found = [run(scaling(tf.Variable(3.0), factor)) for factor in (2.0, 2.0, 3.0, 2.0, 2.0)]
    np.testing.assert_equal([is_shared for _, is_shared in found], [0, 1, 0, 0, 1])
