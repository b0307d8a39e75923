"""`dist-train check`, on the devices that are here."""

import re

import drawn_tasks
import keras
import numpy as np
import pytest
import tasks
import tensorflow as tf
from gates import gate_tasks
from helpers import changed, config
from processes import SMALL

import dist_train as dt
from dist_train.check import local


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(local, "_TIMED_SECONDS", 0.05)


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


@pytest.mark.slow
def test_layers_that_explain_a_gap_are_named(capsys):
    assert not local.check(tasks.everything, {}, config(2, 2, batch_size=8)).faults
    assert re.search(
        r"batch_normalization \(BatchNormalization\).*dropout \(Dropout\)", capsys.readouterr().out
    )


@pytest.mark.slow
def test_a_model_that_mixes_examples_is_a_fault_that_dropout_does_not_excuse(capsys):
    def model():
        centred = keras.layers.Lambda(lambda x: x - tf.reduce_mean(x, 0))
        return keras.Sequential([centred, keras.layers.Dropout(0.5), keras.layers.Dense(2)])

    settings = config(2, 2, batch_size=8, self_check=False)
    assert local.check(changed(model=model), {}, settings).faults == ["exactness"]
    assert "dense/" in capsys.readouterr().out


def test_a_task_that_would_train_on_one_device_is_a_fault():
    def model():
        centred = keras.layers.Lambda(lambda x: x - tf.reduce_mean(x, 0))
        return keras.Sequential([centred, keras.layers.Dense(2)])

    assert local.check(changed(model=model), {}, config(2, batch_size=8)).faults == ["task"]


def test_data_that_differs_between_two_builds_is_not_blamed_on_the_model(capsys):
    random = np.random.default_rng(0)

    def task():
        return gate_tasks.classifier([], random.normal(size=(8, 2)).astype("float32"))

    assert not local.check(task, {}, config(2, batch_size=8)).faults
    assert "makes other data each time" in "".join(capsys.readouterr())


def compiled():
    model = keras.Sequential([keras.layers.Dense(3, "softmax", kernel_regularizer="l2")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    data = gate_tasks.normal(4, count=16), [n % 3 for n in range(16)]
    return dt.Task(model=model, train_data=data, class_weight={1: 4.0})


@pytest.mark.slow
@pytest.mark.parametrize("task", [gate_tasks.contrastive, drawn_tasks.Drawn(3).task, compiled])
def test_the_reference_agrees_on_whole_batches_and_on_several_outputs(task, capsys):
    assert not local.check(task, {}, config(2, 2, batch_size=8)).faults
    assert float(re.search(r"gradient is (\S+) from", capsys.readouterr().out)[1]) < 1e-5


def test_nonfinite_updates_are_a_fault(cli):
    assert "FAULT updates" in cli("check", SMALL, "--set=lr=1e30", code=1)
