"""`dist-train selftest`. tests/gates/test_first_hour.py runs its steps."""

import functools

import pytest

from dist_train.selftest import driver

pytestmark = pytest.mark.slow


def test_the_report_outlives_each_failure_and_holds_no_secret(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "marked-secret")
    own_steps = functools.partial(driver.run, steps="selftest.failing_steps", seconds=1)
    monkeypatch.setattr(driver, "run", own_steps)
    flags = "--cpu_devices=2", f"--to={tmp_path}/report.txt"
    cli("selftest", *flags, code=1)
    assert [" ".join(line.split()) for line in (tmp_path / "report.txt").open()] == [
        "ok devices 2 replicas",
        "FAULT miscounts got 2, with ***",
        "FAULT dies the process died with the exit code -6",
        "FAULT hangs no answer within 1 seconds",
        "ok last reached",
        "Failed: miscounts, dies, hangs.",
    ]
    assert "new file" in cli("selftest", *flags, code=2)


def test_devices_that_are_not_there_end_it_with_the_reason(cli, tmp_path):
    said = cli("selftest", "--gpus=0", f"--to={tmp_path}/report.txt", code=1)
    assert "is not a choice among the 0 GPUs" in said and said.count("FAULT") == 1
