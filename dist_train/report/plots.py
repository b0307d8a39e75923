"""The figures of reports and sweeps. Users' text is never read as markup."""

import io
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dist_train.report.labels import shortened

Curve = Sequence[tuple[float, float]]
_MARKS = {"resume": ("restart", "#777777", ":"), "rebuild": ("rebuild", "#b5179e", "--")}
_MARKS["best"] = ("best", "#2a9d54", "-.")


def _plain(text: object) -> str:
    return _distinct([text])[0]


def _distinct(texts: Sequence[object]) -> list[str]:
    short = shortened([" ".join(str(text).split()) for text in texts], 40)
    return [text.replace("$", r"\$") for text in short]


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    columns = max(1, min(count, 2))
    lines = max(1, -(-count // columns))
    figure = Figure(figsize=(5.6 * columns, 3.3 * lines), layout="constrained")
    panels = [figure.add_subplot(lines, columns, index + 1) for index in range(count)]
    for panel in panels:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _spans_decades(values: Sequence[float]) -> bool:
    return bool(values) and min(values) > 0 and max(values) / min(values) >= 100


def curves(
    charts: Mapping[str, Mapping[str, Curve]], marks: Sequence[tuple[str, int]] = ()
) -> Figure:
    """Draws a panel for each chart, with a vertical line for each `(kind, step)`."""
    figure, panels = _panels(len(charts))
    labels = dict.fromkeys(label for lines in charts.values() for label in lines)
    colors = {label: f"C{index}" for index, label in enumerate(labels)}
    for panel, (title, lines) in zip(panels, charts.items(), strict=True):
        for label, points in lines.items():
            steps, values = zip(*points, strict=True)
            panel.plot(
                steps,
                values,
                marker="o" if len(points) < 30 else "",
                markersize=3,
                color=colors[label],
                label=_plain(label),
            )
        for kind, (label, color, style) in _MARKS.items():
            for index, step in enumerate(
                sorted({step for marked, step in marks if marked == kind})
            ):
                panel.axvline(
                    step, color=color, linestyle=style, linewidth=1, label=None if index else label
                )
        if _spans_decades([value for points in lines.values() for _, value in points]):
            panel.set_yscale("log")
        panel.set(title=_plain(title), xlabel="step")
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    drawn = {line.get_label(): line for panel in panels for line in panel.get_lines()}
    if named := [line for label, line in drawn.items() if not str(label).startswith("_")]:
        figure.legend(handles=named, loc="outside upper left", ncols=5, frameon=False)
    return figure


def scores_against_parameters(
    points: Mapping[str, Sequence[tuple[Any, float, str]]], score: str
) -> Figure:
    """Returns a panel for each parameter, from its `(value, score, state)` in every trial."""
    figure, panels = _panels(len(points))
    for panel, (name, trials) in zip(panels, points.items(), strict=True):
        numeric = all(type(value) in (int, float) for value, _, _ in trials)
        labels = _distinct([value for value, _, _ in trials])
        placed: list[tuple[Any, float, str]] = [
            (value if numeric else label, y, state)
            for label, (value, y, state) in zip(labels, trials, strict=True)
        ]
        for state, marker in (("finished", "o"), ("pruned", "x")):
            if in_state := [(x, y) for x, y, its in placed if its == state]:
                panel.plot(*zip(*in_state, strict=True), marker, label=state)
        values = sorted({x for x, _, state in placed if state == "finished"})
        if numeric and (len(points) == 1 or len(values) < len(placed) / 2):
            medians = [
                statistics.median(y for x, y, s in placed if x == v and s == "finished")
                for v in values
            ]
            panel.plot(values, medians, color="C0", alpha=0.4)
        if numeric and _spans_decades([x for x, _, _ in placed]):
            panel.set_xscale("log")
        elif all(type(x) is int for x, _, _ in placed):
            panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        if any(state == "pruned" for _, _, state in placed):
            panel.legend(frameon=False)
        panel.set(xlabel=_plain(name), ylabel=_plain(score))
    return figure


def render(figure: Figure, kind: str) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=110)
    return image.getvalue()
