"""A run's records: the lines of metrics.jsonl.

An object store cannot append. There a live run writes its new records as segments, each named by
the number of records before it, and joins them to metrics.jsonl when it ends.
"""

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any

from dist_train.storage import files

METRICS = "metrics.jsonl"
SEGMENTS = "metrics.segments"
_POSITION = ("step", "epoch", "split", "time")


def scores(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in _POSITION}


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as null."""
    if isinstance(value, dict):
        return {name: finite(member) for name, member in value.items()}
    if isinstance(value, list):
        return [finite(member) for member in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_line(value: Mapping[str, Any]) -> bytes:
    return json.dumps(finite(value), allow_nan=False).encode() + b"\n"


def parse(line: bytes, *keys: str) -> dict[str, Any] | None:
    """The object on a line, if it has `keys`. A line may be cut short, or someone else's."""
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


def settle(folder: str, count: int) -> int:
    """Leaves the first `count` records in metrics.jsonl and no others. Returns how many it has.

    Lines that are no records stay where they are.
    """
    path, kept, found = files.join(folder, METRICS), [], 0
    for line in _all_lines(folder):
        is_record = _record(line) is not None
        if not is_record or found < count:
            kept.append(line + b"\n")
            found += is_record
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
