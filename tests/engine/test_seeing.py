"""What a run shows of itself: the cause of a NaN, values under a debugger, and its speed."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gates import gate_tasks
from helpers import assert_close, config, regression_data, trained, weights

import dist_train as dt
from dist_train.engine import throughput

layers = keras.layers


def regression(x=None, y=None, middle=(), loss="mse", batched=False):
    def task():
        clean = regression_data(32)
        data = tuple(c if given is None else given for given, c in zip((x, y), clean, strict=True))
        model = keras.Sequential([*(make() for make in middle), layers.Dense(2, name="head")])
        data = tf.data.Dataset.from_tensor_slices(data).batch(4) if batched else data
        return dt.Task(model=model, optimizer=keras.optimizers.SGD(), loss=loss, train_data=data)

    return task


def with_value(member, row, value):
    array = np.abs(regression_data(32)[member]) + 1
    array[row, 1] = value
    return array


def root():
    return layers.Lambda(keras.ops.sqrt, name="root")


def norm_of_nothing(y, output):
    return tf.sqrt(tf.reduce_sum(tf.square(output * y[:, 1:]), -1))


@pytest.mark.parametrize(
    ("task", "settings", "expected"),
    [
        (
            regression(x=with_value(0, 21, np.nan)),
            {"shuffle": True},
            "example 21 of train_data has nan in its input, at [1]. Repair",
        ),
        (
            regression(y=with_value(1, 21, np.inf), batched=True),
            {"batch_size": None},
            "Step 3 was not finite: row 1 of element 5 (in the order of epoch 1) of train_data has "
            "inf in its label",
        ),
        (
            regression(x=with_value(0, 21, -1), middle=[root]),
            {"precision": "mixed_float16"},
            "root (Lambda) is the first whose output is not finite, for example 21 of train_data",
        ),
        (
            regression(y=with_value(1, 21, -1), loss=lambda y, output: tf.math.log(y) * output),
            {},
            "the loss is not finite for example 21 of train_data, though",
        ),
        (
            regression(y=with_value(1, 21, 0), loss=norm_of_nothing),
            {},
            "the gradient of head/bias is not",
        ),
    ],
)
def test_the_first_update_that_is_not_finite_is_explained(task, settings, expected, capsys):
    runner = trained(task, config(2, 2, **{"batch_size": 8} | settings))
    said = capsys.readouterr().err
    assert expected in said and "Lower the learning rate" not in said
    assert runner.step == 4 and runner.history[-1]["skipped_updates"] >= 1


def test_explaining_changes_nothing_even_on_a_device_that_runs_ahead(gpus, capsys):
    x, y = regression_data(32)
    x[10] = np.nan
    norm, kept = [layers.BatchNormalization], np.r_[:8, 16:32]
    runner = dt.Runner(regression(x, y, norm), config(None, batch_size=8), strategy=gpus)
    runner.engine.tuned.updates_per_second = 1000
    runner.train()
    assert "Step 2 was not finite: example 10" in capsys.readouterr().err
    without = trained(regression(x[kept], y[kept], norm), config(1, batch_size=8))
    assert_close(weights(runner), weights(without))


def test_an_overflow_under_loss_scaling_is_no_fault_but_a_divergence_names_its_cause(capsys):
    large = regression(y=np.full((32, 2), 100, "float32"))
    runner = trained(large, config(1, batch_size=8, precision="mixed_float16"))
    assert runner.history[-1]["skipped_updates"] and "finite" not in capsys.readouterr().err
    with pytest.raises(dt.DivergedError, match=r"example 8 .* has nan in its input") as caught:
        x = np.where(np.arange(32)[:, None] < 4, 1, np.full((32, 3), np.nan))
        trained(regression(x), config(1, batch_size=4, max_nonfinite=2))
    assert "learning rate" not in str(caught.value)


def test_run_eagerly_shows_real_values_and_makes_the_same_updates():
    seen = []

    def task(peeks):
        def loss(y, logits):
            if peeks:
                seen.append(y.numpy().tolist())
            return keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)

        return dt.Task(**vars(gate_tasks.cnn()) | {"loss": loss})

    eager = trained(task, config(batch_size=8, run_eagerly=True), params={"peeks": True})
    compiled = trained(task, config(1, batch_size=8), params={"peeks": False})
    assert_close(weights(eager), weights(compiled))
    for name in ("loss", "accuracy"):
        assert_close(*([record[name] for record in r.history] for r in (eager, compiled)))
    labels = eager.task.train_data[1].tolist()
    assert all(labels[start : start + 8] in seen for start in (0, 8, 16))


def test_records_count_tokens_operations_and_memory():
    def task():
        x = np.ones((16, 5), "int32")
        stack = [
            layers.Embedding(9, 4),
            layers.Conv1D(6, 2),
            layers.EinsumDense("abc,cd->abd", (4, 7)),
        ]
        return gate_tasks.classifier([*stack, layers.Flatten()], x, eval_data=None)

    runner = trained(task, config(1, batch_size=4))
    record = runner.history[-1]
    forward = 4 * (2 * 4 * 6) + 4 * 6 * 7 + 28 * 3  # Each product also has two gradients.
    assert throughput.flops(runner.engine.program.analyses[0]) == 4 * 2 * 3 * forward
    per_example = [
        record[f"{unit}_per_second"] / record["examples_per_second"] for unit in ("tokens", "flops")
    ]
    assert per_example == pytest.approx([5, 6 * forward], rel=1e-3)
    assert record["peak_memory"] > 2**27 and "mfu" not in record


def test_status_lists_a_folder_of_runs(tmp_path, cli):
    for name in ("a", "b"):
        trained(regression(), config(1, batch_size=8, steps=0, workdir=tmp_path / name))
    assert cli("status", f"--workdir={tmp_path}").splitlines() == [
        f"{name}  finished at step 0: 0 of 0 steps" for name in "ab"
    ]
