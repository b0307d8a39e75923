"""A sweep's outcome: the ranking, as a table, a CSV file and a plot."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

from dist_train import hooks
from dist_train.report import plots
from dist_train.report.labels import shortened
from dist_train.storage import files, sweep_files
from dist_train.storage.workdir import Workdir, storage_errors
from dist_train.task import params as parameters

Trial = Mapping[str, Any]


def show(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return "" if value is None else str(value)


def label(trial: Trial) -> str:
    return ", ".join(f"{name}={show(value) or None}" for name, value in _values(trial).items())


def ranked(sweep: Workdir) -> tuple[list[dict[str, Any]], str]:
    """The trials, best first, and the score that ranks them. Pruned ones follow finished ones."""
    config = (sweep_files.stored_sweep(sweep.path) or {})["config"]
    sign = hooks.sign(config["monitor"], config["monitor_mode"])
    trials = [
        t | {"workdir": sweep_files.trial_workdir(sweep, t["number"]).path}
        for t in sweep_files.stored_trials(sweep)
    ]
    trials.sort(
        key=lambda t: (
            t.get("score") is None,
            t["state"] != "finished",
            sign * (t.get("score") or 0),
        )
    )
    return trials, config["monitor"]


def rows(trials: Sequence[Trial]) -> list[list[Any]]:
    """A header, and a row for each trial."""
    swept = list(dict.fromkeys(name for trial in trials for name in trial["values"]))
    scores = list(dict.fromkeys(name for trial in trials for name in trial.get("scores", ())))
    return [["rank", "trial", "state", *swept, *scores, "error"]] + [
        [
            *(rank, trial["number"], trial["state"]),
            *map(_values(trial).get, swept),
            *map(trial.get("scores", {}).get, scores),
            trial.get("error"),
        ]
        for rank, trial in enumerate(trials, 1)
    ]


def table(trials: Sequence[Trial], monitor: str) -> str:
    columns = (
        [" ".join(show(cell).split()) for cell in column]
        for column in zip(*rows(trials), strict=True)
    )
    cells = list(zip(*(shortened(column, 70) for column in columns), strict=True))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join([f"Ranked by {monitor}:", *lines])


def figure(trials: Sequence[Trial], monitor: str) -> Any:
    scored = [trial for trial in trials if trial.get("score") is not None]
    names = list(trials[0]["values"]) if trials else []
    points = {name: [(_values(t)[name], t["score"], t["state"]) for t in scored] for name in names}
    return plots.scores_against_parameters(points, monitor)


def write(sweep: Workdir) -> list[dict[str, Any]]:
    trials, monitor = ranked(sweep)
    text = io.StringIO()
    csv.writer(text).writerows([map(_cell, row) for row in rows(trials)])
    with storage_errors(sweep.path):
        files.write(sweep / "results.csv", text.getvalue().encode())
        files.write(sweep / "results.png", plots.render(figure(trials, monitor), "png"))
    return trials


def _values(trial: Trial) -> dict[str, Any]:
    return {
        name: json.dumps(value) if parameters.is_opaque(value) else parameters.decode(value)
        for name, value in trial["values"].items()
    }


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    risky = isinstance(value, str) and (
        value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r")
    )
    return f"'{value}" if risky else value
