"""`dist-train selftest`."""

import pytest

from dist_train.check import known_answers, selftest

pytestmark = pytest.mark.slow


def test_the_report_holds_every_answer_and_a_wrong_one_fails(cli, tmp_path, monkeypatch):
    def miscounts(config):
        return [1.0, 2.0], 1

    monkeypatch.setattr(known_answers, "CASES", (*known_answers.CASES, miscounts))
    monkeypatch.setattr(selftest, "_TIMED_SECONDS", 0.1)
    flags = "--cpu_devices=2", "--nojit_compile", f"--to={tmp_path}/report.txt"
    cli("selftest", *flags, code=1)
    report = (tmp_path / "report.txt").read_text()
    assert report.count("ok    answer") == len(known_answers.CASES) - 1
    assert "FAULT answer      miscounts: got [1.0, 2.0], not 1" in report
    assert "2 CPU replicas" in report and "ms per update" in report
    assert "new file" in cli("selftest", *flags, code=2)
