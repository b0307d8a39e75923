"""Sweeps and reports."""

import csv
import html.parser

import keras
import numpy as np
import pytest
from helpers import assert_close, config, regression_data, scalar_task
from processes import SMALL, finish, is_alive, records, start, wait_for, wait_for_pid

import dist_train as dt
from dist_train import report
from dist_train.compat import shared_loads

pytestmark = pytest.mark.slow

CALLS = []


def bowl(lr: float = 1.0, label: str = ""):
    """After n updates, the score is (n·lr − 4)²."""
    CALLS.append(lr)
    if lr == 13:
        raise RuntimeError("unlucky")
    made = scalar_task([-1, -1], optimizer=lambda: keras.optimizers.SGD(lr))()
    score = keras.metrics.MeanSquaredError("score")
    return dt.Task(**vars(made) | {"eval_data": (np.ones(2), np.full(2, 4.0)), "metrics": [score]})


def settings(workdir, **more):
    return config(
        1,
        **{"batch_size": 2, "epochs": 2, "monitor": "score", "workdir": workdir, "max_nonfinite": 1}
        | more,
    )


def test_a_grid_ranks_trials_records_failures_and_resumes(tmp_path):
    trials = dt.sweep(
        bowl, settings(tmp_path), {"lr": [1.0, 13.0, 2.0, float("inf")], "epochs": [2, 3]}
    )
    outcome = [
        (t["values"]["lr"], t["values"]["epochs"], t["state"], t.get("score")) for t in trials
    ]
    assert outcome[:4] == [
        (2, 2, "finished", 0),
        (1, 3, "finished", 1),
        (1, 2, "finished", 4),
        (2, 3, "finished", 4),
    ]
    assert [state for _, _, state, _ in outcome[4:]] == ["failed"] * 2 + ["diverged"] * 2
    with open(tmp_path / "results.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (rows[0]["lr"], rows[0]["score"], rows[4]["error"]) == (
        "2.0",
        "0.0",
        "RuntimeError: unlucky",
    )
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    CALLS.clear()
    assert len(dt.sweep(bowl, settings(tmp_path), {"lr": [1.0, 3.0], "epochs": [2]})) == 9
    assert CALLS == [1.0, 1.0, 2.0, 2.0, 3.0]  # The finished trials are only compared.
    with pytest.raises(dt.UsageError, match="batch_size: 2 before, 1 now"):
        dt.sweep(bowl, settings(tmp_path, batch_size=1), {"lr": [1.0], "epochs": [2]})


def noisy(lr: float = 0.1):
    stack = [keras.layers.Dense(4, "tanh"), keras.layers.Dropout(0.5), keras.layers.Dense(2)]
    model, optimizer = keras.Sequential([keras.Input((3,)), *stack]), keras.optimizers.Adam(lr)
    return dt.Task(model=model, optimizer=optimizer, loss="mse", train_data=regression_data())


def test_a_trial_that_calls_an_earlier_loop_ends_as_a_run_of_its_own(tmp_path, monkeypatch):
    shared, find = [], shared_loads.SharedLoads.find

    def note(loads, function):
        shared.append(bool(found := find(loads, function)))
        return found

    monkeypatch.setattr(shared_loads.SharedLoads, "find", note)
    given = {"batch_size": 4, "epochs": 2}
    swept = config(2, workdir=tmp_path, monitor="loss", **given)
    trials = dt.sweep(noisy, swept, {"lr": [0.1, 0.2]})
    assert shared == [False, True]
    alone = dt.Runner(noisy, config(2, **given), {"lr": 0.2})
    alone.train()
    (later,) = (dt.Runner.open(t["workdir"], task=noisy) for t in trials if t["number"] == 1)
    assert_close(later.task.model.get_weights(), alone.task.model.get_weights(), tolerance=0)


@pytest.mark.parametrize("method", ["random", "bayesian"])
@pytest.mark.sampled(2)
def test_a_search_stays_in_range_and_is_the_same_when_resumed(tmp_path, method):
    def search(name, trials):
        space = {"lr": dt.Range(0.1, 9.0, log=True), "label": ["a", "b"]}
        found = dt.sweep(bowl, settings(tmp_path / name), space, search=method, trials=trials)
        return [(trial["values"]["lr"], trial["score"]) for trial in found]

    search("resumed", 1)
    whole = search("whole", 3)
    assert search("resumed", 3) == whole and len({lr for lr, _ in whole}) == 3
    assert all(
        0.1 <= lr <= 9 and score == pytest.approx((2 * lr - 4) ** 2, rel=1e-4)
        for lr, score in whole
    )


def test_a_trial_behind_the_median_is_pruned(tmp_path, cli, capsys):
    config = settings(tmp_path / "a", epochs=3, quiet=False)
    trials = dt.sweep(bowl, config, {"lr": [1.0, 1.1, 1.2, 0.1, 1.3]}, prune=True)
    assert "pruned" in capsys.readouterr().err.partition("lr=1.3")[0]  # Before the next trial.
    for folder in (tmp_path, tmp_path / "a"):
        assert "5 trials. The best is trial 4 (lr=1.3)" in cli("status", f"--workdir={folder}")
    assert [
        (t["values"]["lr"], t["state"], t["scores"]["step"]) for t in (trials[0], trials[-1])
    ] == [(1.3, "finished", 3), (0.1, "pruned", 1)]


def test_trials_run_side_by_side_and_a_killed_sweep_resumes(tmp_path, cli, monkeypatch):
    workdir, marker = tmp_path / "sweep", tmp_path / "marker"
    flags = SMALL, f"--workdir={workdir}", "--grid=seed=1,2", "--checkpoint_every=3", "--parallel=2"
    monkeypatch.setenv("ACT", f"0 10 wait {marker}")  # A finished trial is known by it.
    sweep = start("sweep", *flags)
    waiting = wait_for_pid(marker)
    (done,) = wait_for(
        lambda: [p for p in workdir.glob("trials/*/trial.json") if "finished" in p.read_text()]
    )
    written = done.stat().st_mtime_ns
    sweep.kill()
    finish(sweep, -9)
    wait_for(lambda: not is_alive(waiting), 30)
    assert "Ranked by loss" in cli("sweep", f"--workdir={workdir}", "--parallel=1")
    assert done.stat().st_mtime_ns == written
    for trial in workdir.glob("trials/*"):
        assert [r["step"] for r in records(trial) if r["split"] == "train"] == [2, 4, 6, 8, 10, 12]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid=widht=1,2"], "Did you mean 'width'"),
        (["--grid=precision=float32,half"], "not valid"),
        (["--grid=width=1,1"], "repeat"),
        (["--space=lr=0.1:1"], "needs search=random"),
        (["--space=lr=1:0", "--search=random", "--trials=2"], "low < high"),
        ([], "nothing to sweep"),
    ],
)
def test_sweep_mistakes_come_before_any_trial(tmp_path, cli, flags, message):
    assert message in cli("sweep", SMALL, f"--workdir={tmp_path}", *flags, code=2)
    assert not (tmp_path / "trials").exists()


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], []
        with open(path, encoding="utf-8") as file:
            self.feed(file.read())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def test_parameter_values_stay_text_in_the_page_and_the_csv(tmp_path):
    labels = ["<script>alert(1)</script>", "=1+1", "$\\frac{$", 'a,"b"\nc']
    dt.sweep(bowl, settings(tmp_path), {"label": labels})
    page = Page(report.write(str(tmp_path)))
    assert "script" not in page.tags and set(labels) <= set(page.text)
    assert len(page.sources) == 2 and all(
        source.startswith("data:image/") for source in page.sources
    )
    with open(tmp_path / "results.csv", newline="") as file:
        assert [row["label"] for row in csv.DictReader(file)] == [labels[0], "'=1+1", *labels[2:]]


def test_a_runs_report_marks_restarts_and_rebuilds(tmp_path, cli):
    dt.Runner(bowl, settings(tmp_path)).train(steps=1)
    runner = dt.Runner(bowl, settings(tmp_path, epochs=3))
    runner.rebuild({"label": "<b>"})
    runner.train(steps=2)
    page = Page(cli("report", f"--workdir={tmp_path}").strip())
    assert {"restart", "rebuild", "examples_per_second", "batch_size"} <= set(
        page.text
    ) and "b" not in page.tags
