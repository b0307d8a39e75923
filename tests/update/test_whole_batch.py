"""Losses that need the whole batch, against a plain tape on one device."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from gates import gate_tasks
from helpers import assert_close, check_against_reference, config, copies, cut, trained, weights

import dist_train as dt
from dist_train.inspection import decision

pytestmark = pytest.mark.slow

layers = keras.layers
X = gate_tasks.normal(4, count=15)
MASKS = X, np.float32(gate_tasks.normal(6, count=15) > 0.3)


def dice(data=MASKS, loss=None, **fields):
    def task():
        return dt.Task(
            model=keras.Sequential([layers.Dense(6, "sigmoid")]),
            optimizer=keras.optimizers.SGD(1.0),
            loss=loss or keras.losses.Dice(),
            train_data=data() if callable(data) else data,
            **fields,
        )

    return task


def dice_loss(model, batch):
    return keras.losses.dice(batch[1], model(batch[0]))


@pytest.mark.parametrize(
    ("replicas", "k", "jit"),
    [
        pytest.param(2, 2, False, marks=pytest.mark.core),
        (3, 1, False),
        (1, 3, True),
    ],
)
def test_dice_is_found_and_is_the_whole_batchs(replicas, k, jit, capsys):
    settings = config(replicas, k, batch_size=7, jit_compile=jit, quiet=False)
    runner = check_against_reference(dice(), settings, cut(MASKS, 7), dice_loss)
    assert capsys.readouterr().err.count("needs the whole batch") == 1
    each = [dice_loss(runner.task.model, batch) for batch in cut(MASKS, 7)]
    assert runner.evaluate(MASKS)["loss"] == pytest.approx(
        np.average(each, weights=[7, 7, 1]), 1e-5
    )


@pytest.mark.parametrize("k", [1, 2])
def test_batches_of_a_size_that_only_the_data_tells(k):
    task = dice(lambda: tf.data.Dataset.from_tensor_slices(MASKS).batch(4))
    check_against_reference(task, config(2, k), cut(MASKS, 4 * k), dice_loss)


@pytest.mark.parametrize("k", [1, 2])
def test_info_nce_trains_its_temperature_and_moves_its_state_once(k):
    data = gate_tasks.contrastive().train_data

    def loss(model, batch):
        return gate_tasks.info_nce(model.tower(batch[0]), model.tower(batch[1]), model.log_scale)

    runner = dt.Runner(gate_tasks.contrastive, config(2, k, batch_size=8))
    alone = gate_tasks.contrastive()
    model, optimizer, losses = alone.model, alone.objectives[0].optimizer, []
    model.set_weights(runner.task.model.get_weights())
    for batch in cut(data, 8):
        with tf.GradientTape() as tape:
            losses.append(loss(model, batch))
        optimizer.apply(tape.gradient(losses[-1], model.trainable_weights), model.trainable_weights)
    (record,) = runner.train()[:1]
    assert_close([v.numpy() for v in runner.task.model.trainable_weights], model.trainable_weights)
    assert abs(model.log_scale - 1) > 1e-3 and copies(runner, runner.task.model.calls) == [3, 3]
    assert record["loss"] == pytest.approx(np.average(losses, weights=[8, 8, 3]), 1e-5)
    assert record["batch_loss"] == pytest.approx(np.mean(losses), 1e-5)


def test_a_masked_mean_is_found_though_the_checked_examples_all_have_one_length():
    y = np.abs(gate_tasks.normal(6, count=40))
    y[np.setdiff1d(np.arange(40), np.linspace(0, 39, 8, dtype=int))[:20], 2:] = 0
    y[1:5] = 0

    def masked(y, output):
        mask = tf.cast(y > 0, tf.float32)
        return tf.reduce_sum((y - output) ** 2 * mask) / tf.reduce_sum(mask)

    data = gate_tasks.normal(4, count=40), y
    settings = config(2, 5, batch_size=20)
    check_against_reference(
        dice(data, masked), settings, cut(data, 20), lambda m, b: masked(b[1], m(b[0]))
    )


def test_both_passes_draw_alike_and_statistics_move_once():
    """For a loss that is separable anyway, the two paths must give the same run."""

    def task(whole):
        stack = [layers.Dense(5, activity_regularizer="l2"), layers.BatchNormalization()]
        made = gate_tasks.classifier([*stack, layers.Dropout(0.5)], X)
        return dataclasses.replace(made, whole_batch=whole)

    two, one = (
        trained(task, config(2, 2, batch_size=8), params={"whole": x}) for x in (True, False)
    )
    assert two.engine.program.objectives[0].gathers_outputs
    assert_close(weights(two), weights(one))
    for ours, theirs in zip(two.history, one.history, strict=True):
        assert [ours["loss"], ours["accuracy"]] == pytest.approx(
            [theirs["loss"], theirs["accuracy"]]
        )


def test_draws_from_tf_random_are_the_same_in_both_passes():
    """Each example trains its own weight by its draw, and the loss reports the draws' mean."""

    def task():
        table = tf.Variable(tf.ones([8]))

        def forward(batch):
            return tf.gather(table, batch[0]) * tf.random.uniform(tf.shape(batch[0]))

        objective = dt.Objective(
            table, keras.optimizers.SGD(1.0), lambda _, out: out, forward=forward
        )
        return dt.Task(model=[table], objectives=[objective], train_data=(np.arange(8),))

    runner = trained(task, config(2, 2, batch_size=8))
    draws = 8 * (1 - weights(runner)[0])
    assert len(set(draws)) == 8 and runner.history[0]["loss"] == pytest.approx(draws.mean(), 1e-5)


def test_a_loss_that_may_not_be_gathered_is_trained_uncut(monkeypatch, capsys):
    settings = config(2, batch_size=7)
    check_against_reference(dice(whole_batch=False), settings, cut(MASKS, 7), dice_loss)
    assert "Leave whole_batch unset" in capsys.readouterr().err
    monkeypatch.setattr(decision, "MOST_GATHERED_BYTES", 100)
    assert dt.Runner(dice(), settings).engine.program.level == "uncut"
    assert "Return a value per example or token" in capsys.readouterr().err


def test_a_resumed_run_keeps_its_choice(tmp_path):
    trained(dice(), config(2, batch_size=7, steps=1, workdir=tmp_path))
    resumed = trained(dice(), config(2, batch_size=7, steps=2, workdir=tmp_path, self_check=False))
    assert_close(weights(resumed), weights(trained(dice(), config(1, batch_size=7, steps=2))))
