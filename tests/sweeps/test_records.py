"""A sweep's folder after accidents."""

import errno
import os
import shutil

import filelock
import pytest
import tasks
from helpers import config, scalar_task
from processes import TESTS, contents

import dist_train as dt

TASK = scalar_task([1, 1])


def sweep(workdir, epochs=(1, 2, 3), task=TASK, **settings):
    found = dt.sweep(
        task, config(1, **{"batch_size": 2, "workdir": workdir} | settings), {"epochs": epochs}
    )
    return [(trial["values"]["epochs"], trial["scores"]["step"]) for trial in found]


def test_a_gap_a_lost_record_and_refusals_lose_no_trial(tmp_path):
    ranked = sweep(tmp_path)
    assert ranked == [(3, 3), (2, 2), (1, 1)]
    shutil.rmtree(tmp_path / "trials/000")
    assert sweep(tmp_path) == ranked

    for lose_the_record in (False, True):
        if lose_the_record:
            (tmp_path / "sweep.json").unlink()
        before = contents(tmp_path)
        with pytest.raises(dt.UsageError, match="seed: 0 before, 1 now"):
            sweep(tmp_path, seed=1)
        with pytest.raises(dt.UsageError, match="another workdir"):
            dt.Runner(TASK, config(1, batch_size=2, workdir=tmp_path))
        assert contents(tmp_path) == before
    trials = contents(tmp_path / "trials")
    assert sweep(tmp_path) == ranked and contents(tmp_path / "trials") == trials

    (tmp_path / "trials/001/trial.json").write_text("")
    with pytest.raises(dt.UsageError, match=r"trial\.json is damaged"):
        sweep(tmp_path)


def test_someone_elses_trials_are_refused_untouched(tmp_path):
    (tmp_path / "trials").mkdir()
    (tmp_path / "trials/patients.csv").write_text("1")
    with pytest.raises(dt.UsageError, match="holds trials"):
        sweep(tmp_path)
    assert list(contents(tmp_path)) == ["trials/patients.csv"]


def test_another_default_would_mix_two_studies(tmp_path):
    def task(lr=1.0):
        return TASK()

    sweep(tmp_path, [1], task)
    task.__defaults__ = (2.0,)
    with pytest.raises(dt.UsageError, match=r"default of lr: 1\.0 before, 2\.0 now"):
        sweep(tmp_path, [1, 2], task)


def test_an_absurd_grid_is_refused_at_once(tmp_path):
    grid = {name: range(1, 101) for name in ("seed", "epochs", "batch_size", "log_every")}
    with pytest.raises(dt.UsageError, match="the limit is 100,000"):
        dt.sweep(TASK, config(1, workdir=tmp_path), grid)


def test_a_sweep_of_format_1_opens_and_goes_on(tmp_path):
    shutil.copytree(TESTS / "fixtures/sweep_format_1", tmp_path / "sweep")
    before = contents(tmp_path / "sweep/trials/000")
    settings = dt.Config(
        **tasks.small.config_defaults | {"steps": 4, "workdir": tmp_path / "sweep"}
    )
    found = dt.sweep(tasks.small, settings, {"width": [3, 2]})
    assert {t["values"]["width"]: t["state"] for t in found} == {3: "finished", 2: "finished"}
    assert contents(tmp_path / "sweep/trials/000") == before
    reopened = dt.Runner.open(tmp_path / "sweep/trials/000")
    assert reopened.evaluate()["loss"] == pytest.approx(3.3597, abs=1e-4)


def test_a_range_from_0_to_1_is_a_fraction_or_is_refused():
    def task(typed: float = 0, free=None): ...

    assert isinstance(dt.Range.parse(task, "typed", "0:1").high, float)
    with pytest.raises(dt.UsageError, match=r"only 0 and 1.*0\.0:1\.0"):
        dt.Range.parse(task, "free", "0:1")


@pytest.mark.parametrize(("owner", "name"), [(os, "listdir"), (filelock.FileLock, "acquire")])
def test_a_stores_error_ends_the_sweep_and_fails_no_trial(owner, name, tmp_path, monkeypatch):
    real = getattr(owner, name)

    def failing(subject, *more, **options):
        if "trials/000" in str(getattr(subject, "lock_file", subject)):
            raise OSError(errno.EIO, "Input/output error")
        return real(subject, *more, **options)

    with monkeypatch.context() as patch, pytest.raises(dt.StorageError):
        patch.setattr(owner, name, failing)
        sweep(tmp_path, [1])
    assert sweep(tmp_path, [1]) == [(1, 1)]


def test_trials_rank_by_their_last_or_their_best_evaluation(tmp_path):
    def task(second: float = 0.0):
        def score(runner, event):
            if event.kind == "epoch":
                runner.log({"error": second if event.epoch == 2 else 3 - 2 * second})

        return dt.Task(**vars(TASK()) | {"hooks": [score]})

    settings = config(1, batch_size=2, epochs=2, monitor="error", workdir=tmp_path)
    for rank_by, expected in [("last", [(0.5, 0.5), (1.5, 1.5)]), ("best", [(1.5, 0), (0.5, 0.5)])]:
        found = dt.sweep(task, settings, {"second": [0.5, 1.5]}, rank_by=rank_by)
        assert [(trial["values"]["second"], trial["score"]) for trial in found] == expected
    assert "best error,best step" in (tmp_path / "results.csv").read_text()
