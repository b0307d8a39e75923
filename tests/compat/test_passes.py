"""Pins what `draws`, `keras_passes` and `patching` rely on in Keras and TensorFlow."""

import concurrent.futures

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import config

from dist_train.compat import draws, keras_passes
from dist_train.distribute import strategy as strategies

pytestmark = pytest.mark.core

DRAWS = [
    lambda: tf.random.uniform([4]),
    lambda: tf.random.uniform([4], 0, 1000, tf.int32),
    lambda: tf.random.normal([4]),
    lambda: tf.random.truncated_normal([4]),
    lambda: tf.random.gamma([4], 2.0),
    lambda: tf.random.poisson([4], 100.0),
    lambda: tf.random.categorical(tf.zeros([4, 1000]), 1),
    lambda: tf.random.shuffle(tf.range(20)),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_stateful_draws_follow_a_key(draw):
    def drawn(key):
        with draws.made_stateless(lambda: tf.constant([key, 0])):
            return draw().numpy().tolist()

    assert drawn(1) == drawn(1) != drawn(2)


def test_plain_layers_give_an_example_the_same_output_in_any_batch():
    stack = [keras.layers.Dropout(0.5), keras.layers.GaussianNoise(1.0)]
    model = keras.Sequential([*stack, keras.layers.BatchNormalization()])
    x = tf.reshape(tf.range(6.0), [3, 2])
    with draws.made_constant(), keras_passes.frozen_statistics():
        np.testing.assert_allclose(model(x, training=True)[2:], model(x[2:], training=True))
    assert not np.allclose(model(x, training=True)[2:], model(x[2:], training=True))


def test_one_replica_holds_for_its_own_thread_and_block():
    strategy = strategies.create(config(2))
    with concurrent.futures.ThreadPoolExecutor() as pool, keras_passes.one_replica():
        assert strategy.num_replicas_in_sync == 1
        assert pool.submit(lambda: strategy.num_replicas_in_sync).result() == 2
    assert strategy.num_replicas_in_sync == 2


def test_a_layers_losses_list_the_added_ones_first():
    layer = keras.layers.Dense(1, None, False, "ones", None, "l2", activity_regularizer="l1")
    layer(tf.constant([[3.0]]))
    with keras_passes.on_reading_losses(lambda _, losses, added: [losses[:added], losses[added:]]):
        np.testing.assert_allclose(layer.losses, [[0.03], [0.01]], 1e-6)


def test_an_activation_attaches_its_logits():
    assert (
        getattr(keras.activations.softmax(tf.ones([1, 2])), keras_passes.ATTACHMENTS[1]) is not None
    )


def test_adam_takes_its_age_from_the_count_that_is_shifted():
    variable, adam = keras.Variable(0.0), keras.optimizers.Adam(1.0)
    adam.build([variable])
    adam.iterations.assign(2000)
    with keras_passes.counting_from([adam], {id(variable.value): 2000}):
        adam.apply([tf.constant(1.0)], [variable])
    assert (variable.numpy(), adam.iterations.numpy()) == pytest.approx((-1, 2001), 1e-4)


@pytest.mark.parametrize(
    "schedule",
    [
        keras.optimizers.schedules.CosineDecay(0.0, 5, warmup_target=0.1, warmup_steps=3),
        keras.optimizers.schedules.CosineDecay(0.1, 5, warmup_target=0.1, warmup_steps=0),
        keras.optimizers.schedules.CosineDecayRestarts(0.1, 3, t_mul=1.0),
        keras.optimizers.schedules.CosineDecayRestarts(0.1, 3, t_mul=2.0),
    ],
)
def test_a_cosine_schedule_gives_the_same_rates_without_a_branch(schedule):
    with keras_passes.branchless_schedules():
        rate = tf.function(lambda step: schedule(step), autograph=False)
        rate = rate.get_concrete_function(tf.TensorSpec([], tf.int64))
    assert not any(op.type.endswith("If") for op in rate.graph.get_operations())
    steps = tf.range(12, dtype=tf.int64)
    np.testing.assert_allclose([*map(rate, steps)], [*map(schedule, steps)], rtol=1e-6)
