"""One self-contained HTML page about a run or a sweep."""

import base64
import datetime
import html
import json
import os
from collections.abc import Sequence
from typing import Any

from dist_train.cluster import monitor
from dist_train.report import plots, sweep_results
from dist_train.storage import files, sweep_files
from dist_train.storage.workdir import Workdir, storage_errors
from dist_train.task import params as parameters

_NOT_CURVES = ("step", "epoch", "time")
_TRIALS_DRAWN = 10
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: 0; overflow-wrap: anywhere }
h2 { margin-top: 1.6em; font-size: 1.15em }
img { max-width: 100% }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2em 1.5em .2em 0; border-bottom: 1px solid #e2e2e2 }
td { white-space: pre-wrap }
"""


def write(workdir: str, to: str | None = None) -> str:
    """Writes the page, and returns its path."""
    folder = Workdir(workdir)
    sweep = sweep_files.stored_sweep(workdir)
    described = sweep or folder.required_description()
    sections = _sweep_sections(folder) if sweep else _run_sections(folder)
    if described["params"]:
        shown = [
            (name, str(value)) for name, value in parameters.decode(described["params"]).items()
        ]
        sections["Parameters"] = _table([("name", "value"), *shown])
    settings = [
        (name, str(value)) for name, value in described["config"].items() if value is not None
    ]
    sections["Settings"] = _table([("name", "value"), *settings])

    title = html.escape(f"{'Sweep of ' if sweep else ''}{described['task'].rpartition('/')[2]}")
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        (
            '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
            "img-src data:; style-src 'unsafe-inline'\">"
        ),
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        f"<p>{html.escape(folder.path)}<br>{html.escape(monitor.run_summary(folder))}</p>",
        *(f"<h2>{heading}</h2>{body}" for heading, body in sections.items()),
        "</html>",
    ]
    read_only = not files.is_remote(folder.path) and not os.access(folder.path, os.W_OK)
    path = files.absolute(to or "report.html") if to or read_only else folder / "report.html"
    with storage_errors(path):
        files.makedirs(path.rpartition("/")[0] or "/")
        files.write(path, "\n".join(page).encode())
    return path


def _run_sections(folder: Workdir) -> dict[str, str]:
    charts: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for record in folder.records():
        for name, value in record.items():
            if name not in _NOT_CURVES and isinstance(value, int | float):
                charts.setdefault(name, {}).setdefault(record["split"], []).append(
                    (record["step"], value)
                )
    events = folder.events()
    notices = dict.fromkeys(event["text"] for event in events if event["kind"] == "notice")
    events = [event for event in events if event["kind"] != "notice"]
    marks = [(event["kind"], event["step"]) for event in events]
    if not charts:
        return {"Curves": "<p>There are no records yet.</p>"}
    last = [
        (split, records[-1]) for split in ("train", "eval") if (records := folder.records(split))
    ]
    names = ["step", *charts]
    sections = {
        "Last records": _table(
            [("", *names), *((split, *map(record.get, names)) for split, record in last)]
        ),
        "Curves": _image(plots.curves(charts, marks), f"{', '.join(charts)} against the step"),
    }
    if notices:
        sections["Notices"] = _table([("what the run said",), *((text,) for text in notices)])
    if events:
        listed = [
            (
                _moment(e["time"]),
                e["step"],
                "restart" if e["kind"] == "resume" else e["kind"],
                e.get("devices") or json.dumps(e.get("params")),
            )
            for e in events
        ]
        sections["Restarts and rebuilds"] = _table([("time", "step", "event", "with"), *listed])
    return sections


def _sweep_sections(folder: Workdir) -> dict[str, str]:
    trials, score = sweep_results.ranked(folder)
    charts: dict[str, dict[str, plots.Curve]] = {}
    for trial in trials[:_TRIALS_DRAWN]:
        own = Workdir(trial["workdir"])
        for split, name in (("eval", score), ("train", "loss"), ("train", "examples_per_second")):
            points = [(r["step"], r[name]) for r in own.records(split) if r.get(name) is not None]
            if points:
                charts.setdefault(f"{split} {name}", {})[
                    f"{trial['number']}: {sweep_results.label(trial)}"
                ] = points
    return {
        "Trials": _table(sweep_results.rows(trials)),
        "Score against each parameter": _image(
            sweep_results.figure(trials, score), f"{score} against each parameter"
        ),
        "Curves of the best trials": _image(plots.curves(charts), "The best trials' curves"),
    }


def _moment(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _image(figure: Any, description: str) -> str:
    encoded = base64.b64encode(plots.render(figure, "svg")).decode()
    return f'<img alt="{html.escape(description)}" src="data:image/svg+xml;base64,{encoded}">'


def _table(rows: Sequence[Sequence[Any]]) -> str:
    def line(row: Any, tag: str) -> str:
        return (
            "<tr>"
            + "".join(f"<{tag}>{html.escape(sweep_results.show(cell))}</{tag}>" for cell in row)
            + "</tr>"
        )

    body = "".join(line(row, "td") for row in rows[1:])
    return f"<div><table>{line(rows[0], 'th')}{body}</table></div>"
