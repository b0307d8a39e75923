"""The state of a Keras callback: the plain data within its reach that it has changed.

That is its attributes, those of its helper objects, and the variables that its functions name.
"""

import collections
import functools
import types
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import variables
from dist_train.frontend import plain_data
from dist_train.host import secrets, user_code


class _Place(NamedTuple):
    """An attribute, a closure's cell or a global."""

    value: object
    rebind: Callable[[object], None]


class _Seen(NamedTuple):
    value: object
    checksum: int | None  # `None` if the value is not plain.


class CallbackState:
    """Follows one callback from before its first event.

    Args:
        saved_elsewhere: The model and its parts, which a checkpoint holds already.
    """

    def __init__(self, callback: object, saved_elsewhere: Collection[object] = ()) -> None:
        self._callback, self._saved_elsewhere = callback, saved_elsewhere
        self._as_given = self._as_begun = self._look()
        self._kept: set[str] = set()

    def note_beginning(self) -> None:
        """Records the state after `on_train_begin`, which a resume makes again by itself."""
        self._as_begun = self._look()

    def note_end(self) -> None:
        """Marks what `on_train_begin` made for storing, since a finished call never repeats it.

        Text is left out, since it may be a secret that the callback has read.
        """
        for path, now in self._look().items():
            is_new = path not in self._as_given or now.checksum != self._as_given[path].checksum
            if is_new and not any(plain_data.texts(path, now.value)):
                self._kept.add(path)

    def lost(self) -> list[str]:
        """Returns the values that have changed, and that a checkpoint cannot hold."""

        def is_lost(path: str, now: _Seen) -> bool:
            before = self._as_begun.get(path)
            is_same = before and before.value is now.value and before.checksum is None
            is_reopened = callable(now.value) or hasattr(now.value, "close")
            return now.checksum is None and not is_same and not is_reopened

        return sorted(path for path, now in self._look().items() if is_lost(path, now))

    def save(self, tensors: dict[str, np.ndarray]) -> dict[str, object]:
        """Returns the changed values as JSON. Their arrays are added to `tensors`."""
        return {
            path: plain_data.encode(now.value, tensors)
            for path, now in self._look().items()
            if now.checksum is not None and not _holds_secret(path, now.value)
            if path in self._kept or now.checksum != self._as_begun.get(path, _Seen(0, 0)).checksum
        }

    def load(self, stored: Mapping[str, object], tensors: Mapping[str, np.ndarray]) -> None:
        places = dict(self._places())
        for path, form in stored.items():
            new, (owner, _, name) = plain_data.decode(form, tensors), path.rpartition(".")
            if _holds_secret(path, new):
                continue
            self._kept.add(path)
            if path in places:
                _put(places[path], new)
            elif ":" not in name and (not owner or owner in places):
                setattr(places[owner].value if owner else self._callback, name, new)

    def _look(self) -> dict[str, _Seen]:
        return {
            path: _Seen(place.value, plain_data.checksum(place.value))
            for path, place in self._places()
        }

    def _places(self) -> Iterator[tuple[str, _Place]]:
        visited = {id(each) for each in self._saved_elsewhere}
        waiting = collections.deque([("", self._callback)])
        while waiting:
            path, holder = waiting.popleft()
            for name, place in _inside(holder):
                value, full_path = place.value, f"{path}{name}".removeprefix(".")
                is_lent = isinstance(value, tf.Variable) and variables.is_distributed(value)
                if id(value) in visited or is_lent:
                    continue
                yield full_path, place
                if _has_places(value):
                    visited.add(id(value))
                    waiting.append((full_path, value))


def _has_places(value: object) -> bool:
    kinds = types.FunctionType | types.MethodType | functools.partial | types.SimpleNamespace
    holders = keras.Layer | keras.Metric | keras.Variable | np.random.Generator
    is_helper = user_code.is_users(type(value)) and hasattr(value, "__dict__")
    return isinstance(value, kinds | holders) or is_helper


def _inside(holder: object) -> Iterator[tuple[str, _Place]]:
    """Yields the places in one object, each with the end of its path."""

    def attribute(owner: object, name: str) -> tuple[str, _Place]:
        return f".{name}", _Place(getattr(owner, name), functools.partial(setattr, owner, name))

    def fixed(*values: object) -> Iterator[tuple[str, _Place]]:
        return ((f":{n}", _Place(value, lambda _: None)) for n, value in enumerate(values))

    if isinstance(holder, types.FunctionType):
        if user_code.is_library(holder.__code__.co_filename):
            return
        scope, cells = holder.__globals__, user_code.cells(holder)
        for name in (name for name in user_code.names(holder.__code__) if name in scope):
            yield f":{name}", _Place(scope[name], functools.partial(scope.__setitem__, name))
        yield from ((f":{n}", attribute(cell, "cell_contents")[1]) for n, cell in cells.items())
    elif isinstance(holder, types.MethodType):
        yield from fixed(holder.__self__)
    elif isinstance(holder, functools.partial):
        yield from fixed(holder.func, *holder.args, *holder.keywords.values())
    elif isinstance(holder, keras.Variable):
        yield from fixed(holder.value)
    elif isinstance(holder, keras.Layer | keras.Metric):
        yield from fixed(*holder.variables)
    elif isinstance(holder, np.random.Generator):
        yield attribute(holder.bit_generator, "state")
    else:
        # Keras negates `min_delta` on first use in each process, when it sets `monitor_op`.
        skipped = {"_model", "params", *(["min_delta"] if hasattr(holder, "monitor_op") else [])}
        yield from (attribute(holder, name) for name in list(vars(holder)) if name not in skipped)
        for kind in filter(user_code.is_users, type(holder).__mro__):
            for name, member in vars(kind).items():
                if isinstance(member, types.FunctionType | list | dict | set | np.ndarray):
                    yield f":{name}", _Place(member, functools.partial(setattr, kind, name))


def _put(place: _Place, new: Any) -> None:
    """Changes a value in place where it can, since the script may hold the same object."""
    old = place.value
    if isinstance(old, tf.Variable):
        old.assign(new)
    elif isinstance(old, MutableMapping | set) and isinstance(new, dict | set):
        old.clear()
        old.update(new)
    elif isinstance(old, list | collections.deque) and type(old) is type(new):
        old.clear()
        old.extend(new)
    elif isinstance(old, np.ndarray) and old.flags.writeable and _is_alike(old, np.asarray(new)):
        old[...] = new
    else:
        place.rebind(new)


def _is_alike(old: np.ndarray, new: np.ndarray) -> bool:
    return old.shape == new.shape and old.dtype == new.dtype


def _holds_secret(path: str, value: object) -> bool:
    name = path.replace(":", ".").rpartition(".")[2]
    return any(secrets.is_secret(*pair) for pair in plain_data.texts(name, value))
