"""`dist-train check`, here and for a TPU."""

import dataclasses
import re

import keras
import numpy as np
import pytest
import tasks
import tensorflow as tf
from helpers import config, regression
from processes import SMALL, need

import dist_train as dt
from dist_train.check import compiler, local, tpu

V5E = compiler.Target.parse("v5e-8")


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(local, "_TIMED_SECONDS", 0.05)


@pytest.fixture
def with_compiler():
    need(compiler.is_installed(), "the TPU compiler: dist-train check --install_compiler")


def changed(**fields):
    return lambda: dt.Task(**vars(regression()) | {name: make() for name, make in fields.items()})


def test_an_exact_task_passes_and_writes_nothing(cli, tmp_path):
    output = cli("check", SMALL, "--cpu_devices=2", f"--workdir={tmp_path}/run")
    assert float(re.search(r"gradient is (\S+) from", output)[1]) < 1e-5
    assert all(
        text in output
        for text in (
            "1 of training and 1 of evaluation",
            "compiles",
            "bottleneck",
            "peak",
            "Passed",
        )
    )
    assert not list(tmp_path.iterdir())


def test_layers_that_explain_a_gap_are_named(capsys):
    assert not local.check(tasks.everything, {}, config(2, 2, batch_size=8)).faults
    assert re.search(
        r"batch_normalization \(BatchNormalization\).*dropout \(Dropout\)", capsys.readouterr().out
    )


def test_a_loss_that_mixes_examples_is_a_fault(capsys):
    task = changed(loss=lambda: lambda y, out: tf.reduce_sum((y - out) ** 2))
    assert local.check(task, {}, config(2, 2, batch_size=8)).faults == ["exactness"]
    assert "dense.1/" in capsys.readouterr().out


def test_nonfinite_updates_are_a_fault(cli):
    assert "FAULT updates" in cli("check", SMALL, "--set=lr=1e30", code=1)


def generated(spec, value):
    return lambda: tf.data.Dataset.from_generator(
        lambda: [(value, [0, 0])] * 9, output_signature=(spec, tf.TensorSpec([2]))
    )


def behind(function):
    return lambda: keras.Sequential([keras.layers.Lambda(function), keras.layers.Dense(2)])


def lacking(x):
    return tf.strings.to_number(tf.strings.as_string(x))


@pytest.mark.parametrize(
    ("task", "target", "faults", "message"),
    [
        (changed(model=behind(lacking)), "v5e-8", ["operations"], "AsString"),
        (
            changed(train_data=generated(tf.TensorSpec([3]), [1, 2, 3])),
            "v5e-32",
            ["callbacks"],
            "calls Python",
        ),
        (
            changed(
                model=behind(lambda x: tf.reduce_sum(x, 1)),
                eval_data=lambda: None,
                train_data=generated(tf.TensorSpec([None, 3]), [[1, 2, 3]]),
            ),
            "v5e-8",
            ["shapes"],
            "dynamic shapes",
        ),
        (
            changed(
                model=lambda: Words(),
                eval_data=lambda: None,
                train_data=lambda: (np.full((9, 3), "1"), np.ones((9, 2))),
            ),
            "v5e-8",
            ["strings", "operations"],
            "holds strings",
        ),
    ],
)
def test_what_a_tpu_would_reject_is_named(capsys, task, target, faults, message):
    assert (
        tpu.check(task, {}, dt.Config(batch_size=32), compiler.Target.parse(target)).faults
        == faults
    )
    assert message in capsys.readouterr().out


class Words(tf.Module):
    def __init__(self):
        self.dense = keras.layers.Dense(2)

    def __call__(self, x):
        return self.dense(tf.strings.to_number(x))


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
def test_digits_compiles_for_a_v5e(with_compiler, cli, precision):
    output = cli("check", "--task=digits", "--target=v5e-8", f"--precision={precision}")
    assert re.search("training +compiles, and fits.*\n.*evaluation +compiles, and fits", output)


def test_a_task_too_large_for_the_chip_fails_and_is_told_what_fits(with_compiler, capsys):
    """Each example keeps a 4096² float32 matrix, 64 MiB, so 16 GiB hold 256 at the very most."""

    def model():
        x = keras.Input((3,))
        wide = keras.layers.Dense(4096)(x)
        square = keras.ops.tanh(wide[:, :, None] * wide[:, None, :])
        return keras.Model(
            x, keras.ops.mean(keras.layers.Dense(2)(keras.ops.matmul(square, square)), 1)
        )

    def task():
        data = np.ones((4096, 3), "float32"), np.ones((4096, 2), "float32")
        return dt.Task(model=model(), optimizer=keras.optimizers.SGD(), loss="mse", train_data=data)

    one_chip = dataclasses.replace(V5E, replicas=1)
    assert tpu.check(task, {}, dt.Config(batch_size=1024), one_chip).faults == ["training"]
    output = capsys.readouterr().out
    assert (
        "does not fit" in output
        and 16 <= int(re.search(r"micro_batch_size=(\d+)", output)[1]) <= 512
    )
