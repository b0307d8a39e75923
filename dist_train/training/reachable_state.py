"""The state of a callback, a hook or a loader: the plain data in its reach that has changed."""

import contextlib
import json
import os
import pickle
import re
import types
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dist_train.host import secrets, user_code
from dist_train.model import paths
from dist_train.training import aliases, places, plain_data

_SHORT = 2**16  # Characters of JSON.
_LARGEST_DATA_BYTES, _LONGEST_DATA = 2**24, 100_000


class _Seen(NamedTuple):
    """A place's value at one moment.

    Attributes:
        checksum: `None` if the value is not plain, or is a holder that is followed place by place.
        trace: For any other value, something that differs once it has been changed in place.
    """

    value: object
    checksum: int | None
    trace: object = None


class ReachableState:
    """Follows one object from before its first use.

    Attributes:
        unplaced: The stored paths that `load` has found no place for.
        unkept: Once the run has ended, the paths of values that only `on_train_begin` can make.

    Args:
        saved_elsewhere: Returns the model and its parts, which a checkpoint holds already.
        skips_large: Whether large arrays and lists are taken to be data that does not change.
    """

    def __init__(
        self,
        root: object,
        saved_elsewhere: Callable[[], Collection[object]] = tuple,
        skips_large: bool = False,
    ) -> None:
        self._root, self._saved_elsewhere, self._skips_large = root, saved_elsewhere, skips_large
        self._as_given = self._as_begun = self._look()
        self._kept: set[str] = set()
        self.unkept: list[str] = []
        self.unplaced: list[str] = []

    def note_beginning(self) -> None:
        """Records the state after `on_train_begin`, which a resume makes again by itself."""
        self._as_begun, self.unkept = self._look(), []

    def note_end(self) -> None:
        """Marks what `on_train_begin` made for storing, since a finished call never repeats it.

        Text other than a path is left out, since it may be a secret that the callback has read.
        """
        for path, now in self._look().items():
            if not _differs(now, self._as_given.get(path)) or _is_within(path, self.unkept):
                continue
            if not _is_plain(now):
                self.unkept += [path] if _matters(now, self._as_given.get(path)) else []
            elif all(_is_path(text) for _, text in plain_data.texts(path, now.value)):
                self._kept.add(path)
            elif not (_holds_secret(path, now.value) or _is_from_environment(now.value)):
                self.unkept += [] if _differs(now, self._as_begun.get(path)) else [path]

    def first_values(self) -> dict[str, object]:
        """Returns the root, and the object that each place held before the first use."""
        return {"": self._root} | {path: seen.value for path, seen in self._as_given.items()}

    def save(self, tensors: plain_data.Tensors) -> tuple[dict[str, object], list[str]]:
        """Returns the changed values as JSON, and the paths of those that cannot be stored.

        The values' arrays are added to `tensors`.
        """
        stored: dict[str, object] = {}
        lost: list[str] = []
        seen = self._look()
        changed = {p for p in seen if p in self._kept or _differs(seen[p], self._as_begun.get(p))}
        links = aliases.find(
            {path: each.value for path, each in seen.items()},
            {path: each.value for path, each in self._as_given.items()},
            changed,
        )
        for path, now in seen.items():
            if _is_within(path, stored) or _is_within(path, lost):
                continue
            if path in links:
                stored[path] = {aliases.KEY: links[path]}
            elif path not in changed:
                continue
            elif not _is_plain(now):
                lost += [path] if _matters(now, self._as_begun.get(path)) else []
            elif not _holds_secret(path, now.value):
                stored[path] = plain_data.encode(now.value, tensors)
        return stored, lost

    def short_values(self) -> dict[str, object]:
        """Returns, as JSON, every value that holds no array, whether it has changed or not."""
        found: dict[str, object] = {}
        for path, place in self._places():
            if places.is_holder(place.value) or _is_large(place.value):
                continue
            arrays: plain_data.Tensors = {}
            with contextlib.suppress(plain_data.NotPlain, RecursionError):
                form = plain_data.encode(place.value, arrays, copies=False)
                is_short = not arrays and len(json.dumps(form)) <= _SHORT
                found |= {path: form} if is_short and not _holds_secret(path, place.value) else {}
        return found

    def links(self) -> dict[str, object]:
        """Returns, for `put`, the places that hold a member of another's value."""
        found = aliases.find({path: place.value for path, place in self._places()}, {}, ())
        return {path: {aliases.KEY: link} for path, link in found.items()}

    def load(self, stored: Mapping[str, object], tensors: Mapping[str, np.ndarray]) -> None:
        """Puts stored values back. From now on they are stored whether they change or not."""
        self.unplaced = self.put(stored, tensors)
        self._kept |= stored.keys()

    def put(self, stored: Mapping[str, object], tensors: Mapping[str, np.ndarray]) -> list[str]:
        """Puts values in their places. Returns the paths that have none."""
        found, unplaced = dict(self._places()), []
        links = {path: form for path, form in stored.items() if aliases.is_link(form)}
        first = self.first_values() | {path: place.value for path, place in found.items()}
        for path, form in stored.items():
            try:
                if path in links:
                    continue
                if isinstance(form, str) and _holds_secret(path, form):
                    continue  # An earlier release may have stored it.
                if path not in found:
                    setattr(*self._owner(path, found), plain_data.decode(form, tensors))
                    continue
                new = plain_data.decode(form, tensors, old := found[path].value)
                if new is not old or found[path].is_copy:
                    found[path].rebind(new)
            except plain_data.NotPlain:
                unplaced.append(path)
        now = {path: place.value for path, place in self._places()} if links else {}
        for path, form in links.items():
            try:
                value = aliases.follow(form, first, now)
                if path in found:
                    found[path].rebind(value)
                else:
                    setattr(*self._owner(path, found), value)
            except (plain_data.NotPlain, LookupError):
                unplaced.append(path)
        return unplaced

    def _owner(self, path: str, found: Mapping[str, places.Place]) -> tuple[object, str]:
        """Returns the object and the name of an attribute that does not exist yet."""
        owner, _, name = path.rpartition(".")
        holders = {"": self._root} | {each: place.value for each, place in found.items()}
        if isinstance(self._root, places.OfModel):
            holders |= dict(paths.walk(self._root.model))
        function, _, new_global = path.rpartition(":")
        if ":" in name and isinstance(holder := holders.get(function), types.FunctionType):
            return _Globals(holder), new_global
        if ":" in name or owner not in holders:
            raise plain_data.NotPlain
        return holders[owner], name

    def _look(self) -> dict[str, _Seen]:
        return {path: _seen(place.value) for path, place in self._places()}

    def _places(self) -> Iterator[tuple[str, places.Place]]:
        for path, place in places.within(self._root, self._saved_elsewhere()):
            if not (self._skips_large and _is_large(place.value)):
                yield path, place


class _Globals:
    """Sets a function's globals as attributes."""

    def __init__(self, function: types.FunctionType) -> None:
        self.__dict__ = function.__globals__


def shown(path: str) -> str:
    """Returns the last name in a path, which is the one that the user knows the value by."""
    return next((n for n in reversed(re.split("[.:]", path)) if not n.isdigit()), "") or path


def _seen(value: object) -> _Seen:
    if places.is_holder(value):
        return _Seen(value, None, len(value) if isinstance(value, list | tuple | dict) else None)
    if (checksum := plain_data.checksum(value)) is not None:
        return _Seen(value, checksum)
    return _Seen(value, None, None if _is_reopened(value) else _trace(value))


def _trace(value: object) -> object:
    if isinstance(value, types.GeneratorType):
        frame = value.gi_frame
        return frame and (frame.f_lasti, [plain_data.checksum(v) for v in frame.f_locals.values()])
    if not isinstance(value, list | tuple | dict | np.memmap):
        with contextlib.suppress(Exception):  # The bytes are only compared, and never loaded.
            return zlib.crc32(pickle.dumps(value))
    return len(value) if isinstance(value, list | tuple | dict) else None


def _differs(now: _Seen, before: _Seen | None) -> bool:
    if before is None or now.checksum is not None:
        return before is None or now.checksum != before.checksum
    return now.value is not before.value or now.trace != before.trace


def _is_plain(seen: _Seen) -> bool:
    is_record = seen.checksum is None and plain_data.is_record(seen.value)
    return seen.checksum is not None or (is_record and plain_data.checksum(seen.value) is not None)


def _matters(now: _Seen, before: _Seen | None) -> bool:
    """Returns whether a resume would miss a changed value that cannot be stored."""
    leaves = (
        tf.nest.flatten(now.value) if isinstance(now.value, list | tuple | dict) else [now.value]
    )
    if _is_another_function(now.value, before and before.value):
        return True
    if all(tf.is_symbolic_tensor(leaf) or _is_reopened(leaf) for leaf in leaves):
        return False
    is_replaced_alike = before is not None and type(before.value) is type(now.value)
    return not (places.is_holder(now.value) and is_replaced_alike and now.trace == before.trace)  # type: ignore[union-attr]


def _is_another_function(now: object, before: object) -> bool:
    """Returns whether a place holds a schedule, or a function of the user's with other code."""
    code, earlier = (getattr(each, "__code__", None) for each in (now, before))
    is_users = code is not None and not user_code.is_library(code.co_filename)
    is_schedule = isinstance(now, keras.optimizers.schedules.LearningRateSchedule)
    return is_schedule or (is_users and code is not earlier)


def _is_reopened(value: object) -> bool:
    """Returns whether code makes a value as it needs it, as it does a file or a function."""
    if isinstance(value, types.GeneratorType | keras.Layer | keras.Metric):
        return False
    return callable(value) or hasattr(value, "close") or isinstance(value, types.ModuleType)


def _is_large(value: object) -> bool:
    if isinstance(value, np.ndarray | tf.Tensor | tf.Variable):
        return (tf.TensorShape(value.shape).num_elements() or 0) * 4 > _LARGEST_DATA_BYTES
    if isinstance(value, list | tuple | dict) and len(value) <= _LONGEST_DATA:
        members = value.values() if isinstance(value, dict) else value
        return sum(getattr(member, "nbytes", 0) for member in members) > _LARGEST_DATA_BYTES
    is_table = hasattr(type(value), "to_numpy") or isinstance(value, list | tuple | dict | set)
    return is_table and isinstance(value, Sized) and len(value) > _LONGEST_DATA


def _is_within(path: str, holders: Collection[str]) -> bool:
    return any(path[: found.start()] in holders for found in re.finditer("[.:]", path))


def _is_path(text: str) -> bool:
    """Returns whether a text looks like a file's name, or is too short to be a secret."""
    has_extension = re.fullmatch(r"[\w./ -]*\.[a-z0-9]{1,8}", text) is not None
    return len(text) < secrets.SHORTEST or has_extension or os.path.exists(text.replace("\0", ""))


def _is_from_environment(value: object) -> bool:
    return isinstance(value, str) and value in os.environ.values()


def _holds_secret(path: str, value: object) -> bool:
    name = path.replace(":", ".").rpartition(".")[2]
    return any(secrets.is_secret(*pair) for pair in plain_data.texts(name, value))
