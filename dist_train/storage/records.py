"""A run's records: the lines of metrics.jsonl.

An object store cannot append. There a live run writes its new records as segments, each named by
the number of records before it, and joins them to metrics.jsonl when it ends.
"""

import contextlib
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

from tqdm import tqdm

from dist_train.errors import UsageError
from dist_train.storage import files
from dist_train.storage.progress import Best

METRICS = "metrics.jsonl"
SEGMENTS = "metrics.segments"
# The scores that describe the machine's work, and differ from one run to the next.
# Each comes with the way that it is shown.
MEASURES: dict[str, Callable[[float], str]] = {
    "examples_per_second": lambda n: f"{n:,.0f} examples/s" if n >= 100 else f"{n:.3g} examples/s",
    "tokens_per_second": lambda n: f"{n:,.0f} tokens/s",
    "flops_per_second": lambda n: tqdm.format_sizeof(n, "FLOP/s"),
    "mfu": lambda n: f"{n:.0%} MFU",
    "peak_memory": lambda n: f"{n / 2**30:.2f} GiB",
}
TEXT = "text"  # The split of the records that hold logged texts.
_POSITION = ("step", "epoch", "split", "time")


def scores(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in _POSITION}


def checked_scores(given: Mapping[str, SupportsFloat | str]) -> dict[str, float | str]:
    """Returns a user's own scores and texts, as a record holds them."""
    try:
        found = {name: _number_or_text(value) for name, value in given.items()}
    except (AttributeError, TypeError, ValueError):
        raise UsageError(
            f"log takes a dict of numbers or texts by name, not {given!r:.200}."
        ) from None
    for name in (name for name in found if name in _POSITION or not isinstance(name, str)):
        raise UsageError(f"A score cannot be named {name!r}. Give it a name of its own.")
    return found


def _number_or_text(value: SupportsFloat | str) -> float | str:
    return str(value) if isinstance(value, str) else float(value)


def divided(logged: Mapping[str, float | str]) -> tuple[dict[str, float], dict[str, str]]:
    """Returns the numbers, and the texts."""
    numbers = {name: value for name, value in logged.items() if not isinstance(value, str)}
    return numbers, {name: value for name, value in logged.items() if isinstance(value, str)}


def describe_best(best: Best) -> str:
    return f"The best {best['monitor']} is {best['score']:.4g}, at step {best['step']}"


def finite(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, with `None`."""
    if isinstance(value, dict):
        return {name: finite(member) for name, member in value.items()}
    if isinstance(value, list):
        return [finite(member) for member in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_line(value: Mapping[str, Any]) -> bytes:
    return json.dumps(finite(value), allow_nan=False).encode() + b"\n"


def as_cell(value: object) -> object:
    """Prefixes text with an apostrophe where a spreadsheet would run it as a formula."""
    risky = isinstance(value, str) and (
        value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r")
    )
    return f"'{value}" if risky else value


def parse(line: bytes, *keys: str) -> dict[str, Any] | None:
    """Parses a line, if it is an object with `keys`. It may be cut short, or not ours."""
    with contextlib.suppress(ValueError):
        value = json.loads(line)
        if isinstance(value, dict) and value.keys() >= set(keys):
            return value
    return None


def lines_of(path: str) -> list[bytes]:
    try:
        return files.read(path).splitlines()
    except FileNotFoundError:
        return []


def read(folder: str) -> list[dict[str, Any]]:
    return list(filter(None, map(_record, _all_lines(folder))))


def write_segment(folder: str, first: int, records: list[dict[str, Any]]) -> None:
    files.makedirs(files.join(folder, SEGMENTS))
    files.write(files.join(folder, SEGMENTS, f"{first:012d}"), b"".join(map(as_line, records)))


def truncate(
    folder: str, count: int, before_dropping: Callable[[list[Any]], None] | None = None
) -> int:
    """Leaves the first `count` records in metrics.jsonl and no others. Returns how many it has.

    Lines that are no records stay where they are.
    """
    path, kept, dropped, found = files.join(folder, METRICS), [], [], 0
    for line in _all_lines(folder):
        if (record := _record(line)) is None or found < count:
            kept.append(line + b"\n")
            found += record is not None
        else:
            dropped.append(record)
    if dropped and before_dropping:
        before_dropping(dropped)
    content = b"".join(kept)
    if content != (files.read(path) if files.exists(path) else b""):
        files.write(path, content)
    # The last goes first, so that a crash in between leaves no gap.
    for name in reversed(_segments(folder)):
        files.remove(files.join(folder, SEGMENTS, name))
    return found


def _record(line: bytes) -> dict[str, Any] | None:
    return parse(line, "step", "split")


def _segments(folder: str) -> list[str]:
    return [name for name in files.listdir(files.join(folder, SEGMENTS)) if name.isdigit()]


def _all_lines(folder: str) -> list[bytes]:
    lines = lines_of(files.join(folder, METRICS))
    count = sum(_record(line) is not None for line in lines)
    for name in _segments(folder):
        if int(name) <= count:
            new = lines_of(files.join(folder, SEGMENTS, name))[count - int(name) :]
            lines += new
            count += len(new)
    return lines
