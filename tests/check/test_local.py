"""`dist-train check`, on the devices that are here."""

import re

import pytest
import tasks
import tensorflow as tf
from helpers import changed, config
from processes import SMALL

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


def test_a_loss_that_mixes_examples_is_a_fault(capsys):
    task = changed(loss=lambda: lambda y, out: tf.reduce_sum((y - out) ** 2))
    assert local.check(task, {}, config(2, 2, batch_size=8)).faults == ["exactness"]
    assert "dense.1/" in capsys.readouterr().out


def test_nonfinite_updates_are_a_fault(cli):
    assert "FAULT updates" in cli("check", SMALL, "--set=lr=1e30", code=1)
