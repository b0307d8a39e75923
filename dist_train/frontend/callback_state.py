"""The state of a Keras callback: those of its attributes that are plain data and have changed."""

import collections
import copy
import datetime
import pathlib
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import keras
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
_COPIED_BYTES = 2**20  # A larger array is taken not to change in place.


class _NotPlain(Exception):
    pass


class CallbackState:
    """Made before a callback's first event, so that what it was constructed with is not saved."""

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self._callback = callback
        self._first: dict[str, tuple[Any, list[Any]]] = {}
        for name, (form, arrays) in self._plain().items():
            kept = [copy.copy(a) if np.asarray(a).nbytes <= _COPIED_BYTES else a for a in arrays]
            self._first[name] = form, kept
        self.note_beginning()

    def note_beginning(self) -> None:
        """What `on_train_begin` has made cannot be lost, since a resumed run makes it again."""
        self._given = dict(vars(self._callback))

    def lost(self) -> list[str]:
        """The attributes that have changed, and that a checkpoint cannot hold."""
        new = {n: v for n, v in self._attributes().items() if self._given.get(n) is not v}
        is_reopened = (n for n, v in new.items() if callable(v) or hasattr(v, "close"))
        return sorted(new.keys() - self._plain(new).keys() - set(is_reopened))

    def save(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """The changed attributes as JSON. Their arrays are added to `tensors`."""
        plain = self._plain()
        changed = [name for name, now in plain.items() if not _same(now, self._first.get(name))]
        return {name: encode(vars(self._callback)[name], tensors) for name in changed}

    def load(self, stored: dict[str, Any], tensors: dict[str, Any]) -> None:
        for name, form in stored.items():
            old, new = vars(self._callback).get(name), decode(form, tensors)
            # The program may hold the same list, and a defaultdict has to stay one.
            if isinstance(old, MutableMapping | set) and isinstance(new, dict | set):
                old.clear()
                old.update(new)
            elif isinstance(old, list | collections.deque) and type(old) is type(new):
                old.clear()
                old.extend(new)
            else:
                setattr(self._callback, name, new)

    def _attributes(self) -> dict[str, Any]:
        # Keras turns `min_delta` round once in each process, when it chooses its `monitor_op`.
        skipped = {"params", *["min_delta"] * hasattr(self._callback, "monitor_op")}
        return {name: v for name, v in vars(self._callback).items() if name not in skipped}

    def _plain(self, among: Mapping[str, object] | None = None) -> dict[str, tuple[Any, list[Any]]]:
        found = {}
        for name, value in (self._attributes() if among is None else among).items():
            arrays: dict[str, Any] = {}
            try:
                found[name] = encode(value, arrays, copies=False), list(arrays.values())
            except _NotPlain:
                continue
        return found


def encode(value: Any, tensors: dict[str, Any], copies: bool = True) -> Any:
    """JSON for `decode`. Floats are written as text, since JSON has no infinity."""
    if isinstance(value, np.ndarray | np.generic | tf.Tensor):
        if np.asarray(value).dtype.kind not in "biufc":
            raise _NotPlain
        name = f"{PREFIX}{len(tensors)}"
        tensors[name] = np.array(value) if copies else value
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


def decode(form: Any, tensors: Mapping[str, Any]) -> Any:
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


def _same(now: tuple[Any, list[Any]], first: tuple[Any, list[Any]] | None) -> bool:
    if first is None or now[0] != first[0]:
        return False
    return all(a is b or np.array_equal(a, b) for a, b in zip(now[1], first[1], strict=True))
