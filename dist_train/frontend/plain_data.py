"""Plain data, as a checkpoint holds it: numbers, text, times, arrays, and containers of these."""

import collections
import contextlib
import datetime
import json
import pathlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

PREFIX = "callback/"  # Of the arrays, among a checkpoint's tensors.
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, collections.deque)}
_SCALARS: dict[str, Callable[[Any], object]] = {
    "float": float,
    "time": datetime.datetime.fromisoformat,
    "seconds": lambda seconds: datetime.timedelta(seconds=seconds),
    "path": pathlib.Path,
}


class _NotPlain(Exception):
    pass


def encode(value: Any, tensors: dict[str, np.ndarray], copies: bool = True) -> Any:
    """Converts a value to JSON for `decode`. Floats become text, since JSON has no infinity."""
    if isinstance(value, np.ndarray | np.generic | tf.Tensor | tf.Variable):
        # A mapped array is in its file, and may be larger than memory.
        if isinstance(value, np.memmap) or np.asarray(value).dtype.kind not in "biufc":
            raise _NotPlain
        name = f"{PREFIX}{len(tensors)}"
        tensors[name] = np.asarray(value).copy() if copies else np.asarray(value)
        return {"array": name}
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return {"float": repr(value)}
    if isinstance(value, datetime.datetime):
        return {"time": value.isoformat()}
    if isinstance(value, datetime.timedelta):
        return {"seconds": value.total_seconds()}
    if isinstance(value, pathlib.Path):
        return {"path": str(value)}
    if isinstance(value, dict):
        return {"dict": [[encode(v, tensors, copies) for v in pair] for pair in value.items()]}
    if type(value) in _CONTAINERS.values():
        return {type(value).__name__: [encode(member, tensors, copies) for member in value]}
    raise _NotPlain


def decode(form: Any, tensors: Mapping[str, np.ndarray]) -> Any:
    if not isinstance(form, dict):
        return form
    ((kind, content),) = form.items()
    if kind == "array":
        return tensors[content][()]
    if kind in _SCALARS:
        return _SCALARS[kind](content)
    if kind == "dict":
        return {decode(key, tensors): decode(value, tensors) for key, value in content}
    return _CONTAINERS[kind](decode(member, tensors) for member in content)


def checksum(value: object) -> int | None:
    """Tells whether a value has changed. `None` if it is not plain."""
    arrays: dict[str, np.ndarray] = {}
    with contextlib.suppress(_NotPlain, RecursionError):
        found = zlib.crc32(json.dumps(encode(value, arrays, copies=False)).encode())
        for array in arrays.values():
            found = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, found)
        return found
    return None


def texts(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Yields each text among a value's members, with the name that it goes by."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, member in value.items():
            yield from texts(key if isinstance(key, str) else name, member)
    elif type(value) in _CONTAINERS.values():
        for member in value:  # type: ignore[attr-defined]
            yield from texts(name, member)
