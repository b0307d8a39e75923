"""A sweep's outcome: the ranking, as a table, a CSV file and a plot."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from dist_train import hooks
from dist_train.host import console
from dist_train.report import plots
from dist_train.report.labels import shortened
from dist_train.storage import files, records, sweep_files
from dist_train.storage.workdir import Workdir, storage_errors
from dist_train.task import params as parameters

Trial = Mapping[str, Any]


def show(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return "" if value is None else str(value)


def label(trial: Trial) -> str:
    return ", ".join(f"{name}={show(value) or None}" for name, value in _values(trial).items())


def outcome(trial: Trial, monitor: str) -> str:
    """Describes how a trial has ended, in one line."""
    if "scores" not in trial:
        return f"trial {trial['number']} {trial['state']}: {trial['error']}"
    ending = f"{trial['state']} at step {trial['scores'].get('step', 0)}"
    return f"trial {trial['number']} {ending}: {monitor} {show(trial['score'])}"


def latest(run: Workdir) -> dict[str, Any]:
    """Returns the last value of each score. A hook's come in records of their own."""
    found = run.records("eval") or run.records("train")
    return {name: value for record in found for name, value in record.items()}


def best(run: Workdir, monitor: str, mode: str) -> dict[str, Any] | None:
    """Returns the `step` and `score` of a run's best evaluation, or else of its best record."""
    history, sign = run.records("eval") or run.records("train"), hooks.sign(monitor, mode)
    scored = [record for record in history if isinstance(record.get(monitor), int | float)]
    found = min(scored, key=lambda record: sign * record[monitor], default=None)
    return found and {"step": found["step"], "score": found[monitor]}


def by_choice(trial: Trial, rank_by: str | None) -> dict[str, Any]:
    """Returns a trial whose `score` is the one that ranks it."""
    is_by_best = rank_by == "best" and trial.get("best")
    return {**trial, "score": trial["best"]["score"]} if is_by_best else dict(trial)


def ranked(sweep: Workdir) -> tuple[list[dict[str, Any]], str]:
    """Returns the trials, best first, and the score that ranks them.

    Pruned ones follow finished ones.
    """
    stored = sweep_files.stored_sweep(sweep.path) or {}
    config = stored["config"]
    sign = hooks.sign(config["monitor"], config["monitor_mode"])
    trials = [
        t | {"workdir": sweep_files.trial_workdir(sweep, t["number"]).path}
        for t in sweep_files.stored_trials(sweep)
    ]
    for trial in (trial for trial in trials if "scores" in trial and "best" not in trial):
        trial["best"] = best(Workdir(trial["workdir"]), config["monitor"], config["monitor_mode"])
    trials = [by_choice(trial, stored["search"]["rank_by"]) for trial in trials]
    trials.sort(
        key=lambda t: (
            t.get("score") is None,
            t["state"] != "finished",
            sign * (t.get("score") or 0),
        )
    )
    return trials, config["monitor"]


def rows(trials: Sequence[Trial], monitor: str) -> list[list[object]]:
    """Returns a header, and a row for each trial."""
    swept = list(dict.fromkeys(name for trial in trials for name in trial["values"]))
    scores = list(dict.fromkeys(name for trial in trials for name in trial.get("scores", ())))
    return [
        ["rank", "trial", "state", *swept, *scores, f"best {monitor}", "best step", "error"]
    ] + [
        [
            *(rank, trial["number"], trial["state"]),
            *map(_values(trial).get, swept),
            *map(trial.get("scores", {}).get, scores),
            *map((trial.get("best") or {}).get, ("score", "step")),
            trial.get("error"),
        ]
        for rank, trial in enumerate(trials, 1)
    ]


def table(trials: Sequence[Trial], monitor: str, rank_by: str) -> str:
    columns = (
        [" ".join(show(cell).split()) for cell in column]
        for column in zip(*rows(trials, monitor), strict=True)
    )
    cells = list(zip(*(shortened(column, 70) for column in columns), strict=True))
    lines = console.aligned(cells)
    return "\n".join([f"Ranked by {'best ' if rank_by == 'best' else ''}{monitor}:", *lines])


def figure(trials: Sequence[Trial], monitor: str) -> Figure:
    scored = [trial for trial in trials if trial.get("score") is not None]
    names = list(trials[0]["values"]) if trials else []
    points = {name: [(_values(t)[name], t["score"], t["state"]) for t in scored] for name in names}
    return plots.scores_against_parameters(points, monitor)


def write(sweep: Workdir) -> list[dict[str, Any]]:
    trials, monitor = ranked(sweep)
    text = io.StringIO()
    csv.writer(text).writerows([map(records.as_cell, row) for row in rows(trials, monitor)])
    with storage_errors(sweep.path):
        files.write(sweep / "results.csv", text.getvalue().encode())
        files.write(sweep / "results.png", plots.render(figure(trials, monitor), "png"))
    return trials


def _values(trial: Trial) -> dict[str, Any]:
    return {
        name: json.dumps(value) if parameters.is_opaque(value) else parameters.decode(value)
        for name, value in trial["values"].items()
    }
