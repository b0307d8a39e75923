"""Pins each private name, so that an upgrade fails here first and says what moved."""

import contextlib
import re
from unittest import mock

import keras
import pytest
import tensorflow as tf
from processes import ROOT

from dist_train.compat import collectives, internals

pytestmark = pytest.mark.core


def test_no_other_module_uses_private_names():
    private = re.compile(
        r"keras\.src|tensorflow\.python|__internal__|\b(layer|optimizer|dataset|strategy|variable)\._[a-z]"
    )
    users = [
        path.name
        for path in (ROOT / "dist_train").rglob("*.py")
        if private.search(path.read_text())
    ]
    assert users == ["internals.py"]


def test_masks():
    assert internals.get_mask(
        keras.layers.Embedding(3, 1, mask_zero=True)(tf.constant([[1, 0]]))
    ).numpy().tolist() == [[True, False]]
    steps = tf.constant([[[1.0], [9.0]]])
    internals.set_mask(steps, tf.constant([[True, False]]))
    assert keras.layers.GlobalAveragePooling1D()(steps) == 1


def test_added_losses_and_sublayers():
    inner = keras.layers.ActivityRegularization(l1=1.0)
    model = keras.Sequential([inner, keras.layers.Dense(1, kernel_regularizer="l2")])
    model(tf.constant([[3.0]]))
    assert inner in internals.sublayers(model)
    assert (internals.take_added_losses(model), internals.take_added_losses(model)) == ([3], [])


def test_the_default_seed_generator():
    def draw():
        with internals.default_seed_generator(keras.random.SeedGenerator(1)):
            return keras.random.normal([])

    assert draw() == draw() != keras.random.normal([])


def test_autograph_within_a_plain_trace():
    def sign(x):
        if x > 0:
            return 1
        return -1

    assert tf.function(internals.with_autograph(sign), autograph=False)(tf.constant(-2)) == -1


def test_written_handles():
    read, written = tf.Variable(1.0), tf.Variable(1.0)
    (handle,) = internals.written_handles(
        tf.function(lambda x: written.assign(read + x)).get_concrete_function(tf.ones([]))
    )
    assert handle is written.handle


def test_optimizers():
    variable, stand_in, schedule = (
        keras.Variable(1.0),
        keras.Variable(1.0),
        keras.optimizers.schedules.CosineDecay(1, 9),
    )
    optimizer = keras.optimizers.AdamW(schedule, weight_decay=0.5)
    optimizer.exclude_from_weight_decay([variable])
    internals.share_decay_exclusion(optimizer, variable, stand_in)
    optimizer.apply([tf.zeros([])], [stand_in])
    assert stand_in.numpy() == 1
    assert internals.optimized_variables(optimizer)[0] is stand_in
    assert internals.learning_rate_source(optimizer) is schedule
    before = optimizer._distribution_strategy
    with (
        collectives.local_updates([optimizer]),
        mock.patch.object(before.extended, "update") as spy,
    ):
        optimizer.apply([tf.zeros([])], [stand_in])
    assert not spy.called and optimizer._distribution_strategy is before


def test_datasets():
    numbers = tf.data.Dataset.range(4)
    pipelines = (
        numbers,
        numbers.batch(2).map(tf.abs),
        numbers.padded_batch(2),
        numbers.batch(2).unbatch(),
    )
    assert list(map(internals.ends_in_batch, pipelines)) == [False, True, True, False]
    assert "Abs" in internals.dataset_operations(pipelines[1])


def test_custom_gradients():
    names = []
    with internals.recording_custom_gradients(names):
        tf.function(tf.custom_gradient(lambda x: (x, lambda dy: dy))).get_concrete_function(
            tf.ones([])
        )
    assert len(names) <= 1  # Later TensorFlows keep these with the graph instead.
    recorded = set(names)
    internals.forget_custom_gradients(names)
    assert not recorded & set(internals.ops._gradient_registry.list())


def test_ops_can_share_a_stack_trace():
    def lines(shared):
        with tf.Graph().as_default(), shared:
            first = tf.constant(1)
            second = tf.constant(2)
        return {tuple(frame.lineno for frame in t.op.traceback) for t in (first, second)}

    assert len(lines(internals.one_stack_trace())) == 1
    assert len(lines(contextlib.nullcontext())) == 2


def test_a_function_can_stay_a_call():
    def runs(attributes):
        inner = tf.function(tf.sin, experimental_attributes=attributes)
        outer = tf.function(lambda x: inner(x) + 1)
        with internals.context.collect_graphs() as graphs:
            outer(tf.ones([]))
        return {node.op for node in graphs[0].node}

    assert "PartitionedCall" in runs(internals.NOT_INLINED) - runs({})
