"""A record: one line of metrics.jsonl."""

import math
from collections.abc import Mapping
from typing import Any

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
