"""Records what the user's data code can change, so that a look at the data can be undone."""

import collections
import contextlib
import copy
import functools
import io
import itertools
import pickle
import random
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeGuard

import keras
import numpy as np
import tensorflow as tf

from dist_train.data import checksums
from dist_train.host import python_draws, user_code

_LONGEST_SEARCHED = 1000  # The members of a longer list are taken to be data, and not state.
_COPIED_BYTES = 2**26
_LONGEST_PICKLED = 100_000
_Undo = Callable[[], object]


class PythonState:
    """The state that some functions and loaders can reach, as it is now.

    That is the closures and globals that the user's functions name, the attributes of the user's
    objects, lists, dicts, deques and arrays, random generators, and positions in files. Until
    `restore`, each `Dataset` among them is replaced by `stand_in(dataset)`, and each iterator
    records what is taken from it.

    Args:
        roots: Functions, loaders, and dicts that hold them.
        keeping: Functions whose caller keeps what they yield, so that their iterators need not.
    """

    def __init__(
        self,
        roots: Iterable[object],
        stand_in: Callable[[tf.data.Dataset], tf.data.Dataset],
        keeping: Iterable[object] = (),
    ) -> None:
        self._stand_in, self._copied_bytes = stand_in, 0
        self._seen: dict[int, object] = {}
        self._undo: list[_Undo] = []
        self._swaps: list[_Undo] = []
        self._recorders: dict[int, _Recorder] = {}
        self._is_reversible: list[Callable[[], bool]] = []
        self._undo.append(functools.partial(python_draws.set_state, python_draws.get_state()))
        self._waiting: list[object] = []
        for gives_back, values in ((False, keeping), (True, roots)):
            self._gives_back = gives_back
            self._waiting += values
            while self._waiting:
                if id(value := self._waiting.pop()) not in self._seen:
                    self._seen[id(value)] = value
                    self._record(value)

    def is_reversible(self) -> bool:
        return all(check() for check in self._is_reversible)

    def equals(self, other: "PythonState") -> bool:
        """Returns whether two records of the same roots would put back the same values."""
        undos = ([u for u in s._undo if isinstance(u, functools.partial)] for s in (self, other))
        return _alike(*([undo.args for undo in each] for each in undos))

    def restore(self) -> bool:
        """Undoes every change, or none if some cannot be undone. Returns whether it could.

        A part would be worse than none: labels might return to an order that their images have
        left. What was taken from an iterator is put back in either case.
        """
        is_reversible = self.is_reversible()
        for undo in [*self._undo, *self._swaps] if is_reversible else self._swaps:
            undo()
        return is_reversible

    def _record(self, value: object) -> None:
        if isinstance(value, types.FunctionType):
            self._record_function(value)
        elif isinstance(value, types.MethodType):
            self._waiting += [value.__func__, value.__self__]
        elif isinstance(value, types.BuiltinMethodType):  # Such as a file's `readline`.
            self._waiting.append(value.__self__)
        elif isinstance(value, functools.partial):
            self._waiting += [value.func, value.args, value.keywords]
        elif isinstance(value, dict | list | set | tuple):
            self._record_container(value)
        elif isinstance(value, np.ndarray):
            self._record_array(value)
        elif undo := _undo_of_generator(value):
            self._undo.append(undo)
        elif isinstance(value, keras.Layer):
            self._waiting += [v.value for v in value.variables if v.name == "seed_generator_state"]
        elif isinstance(value, tf.random.Generator | keras.random.SeedGenerator):
            self._waiting.append(value.state.value if _is_of_keras(value) else value.state)
        elif isinstance(value, tf.Variable):
            if value.dtype.is_integer:  # A counter or a seed. Weights are left alone.
                self._undo.append(functools.partial(_put_value, value, value.numpy()))
        elif _is_users_object(value):
            self._waiting += [vars(value), type(value)]
        elif isinstance(value, type):
            self._record_class(value)
        elif self._gives_back and isinstance(value, collections.deque):
            self._undo.append(functools.partial(_put_queued, value, list(value)))
            self._waiting += list(value) if len(value) <= _LONGEST_SEARCHED else []
        elif self._gives_back and isinstance(value, io.IOBase):
            self._record_file(value)
        elif isinstance(value, Iterator) or hasattr(type(value), "get_nowait"):
            self._is_reversible.append(lambda: False)  # Such as a queue.
        elif isinstance(value, Sized) and hasattr(type(value), "__setitem__"):
            before = _contents(value)  # Such as a table.
            self._is_reversible.append(lambda: _contents(value) == before)

    def _record_file(self, file: io.IOBase) -> None:
        """Records where a file is read. What is written to it, as to a log, stays there."""
        if (position := _position_in(file)) is None:
            self._is_reversible.append(lambda: False)
        elif not file.writable() or isinstance(file, io.StringIO | io.BytesIO):
            self._undo.append(functools.partial(file.seek, position))
            self._is_reversible.append(lambda: not file.closed)
        elif file.readable():
            self._is_reversible.append(lambda: _position_in(file) == position)

    def _record_class(self, kind: type) -> None:
        if user_code.is_users(kind):
            self._undo.append(functools.partial(_put_attributes, kind, dict(vars(kind))))
            self._waiting += vars(kind).values()
        self._waiting += kind.__bases__

    def _record_function(self, function: types.FunctionType) -> None:
        if user_code.is_library(function.__code__.co_filename):
            self._waiting.append(getattr(function, "__wrapped__", None))
            return
        self._waiting += [function.__defaults__, function.__kwdefaults__]
        for cell in user_code.cells(function).values():
            put = functools.partial(setattr, cell, "cell_contents")
            self._record_place(cell, None, cell.cell_contents, put)
        named = function.__globals__
        for name in (name for name in user_code.names(function.__code__) if name in named):
            self._record_place(named, name, named[name], functools.partial(named.__setitem__, name))

    def _record_container(
        self, held: dict[object, object] | list[object] | set[object] | tuple[object, ...]
    ) -> None:
        if not isinstance(held, tuple):
            before = list(held.items() if isinstance(held, dict) else held)
            self._undo.append(functools.partial(_put_members, held, before))
        if len(held) > _LONGEST_SEARCHED:
            return
        if isinstance(held, dict):
            for key, value in list(held.items()):
                self._follow(value, functools.partial(held.__setitem__, key))
        elif isinstance(held, list):
            for index, value in enumerate(held):
                self._follow(value, functools.partial(held.__setitem__, index))
        else:
            self._waiting += held

    def _record_place(
        self, owner: object, name: str | None, value: object, put: Callable[[object], None]
    ) -> None:
        """Records a closure's cell or a global, which several functions may name."""
        if (key := hash((id(owner), name))) not in self._seen:
            self._seen[key] = owner
            self._undo.append(functools.partial(put, value))
            self._follow(value, put)

    def _follow(self, value: object, put: Callable[[object], None]) -> None:
        """Searches `value`, or replaces it for the look by calling `put`."""
        owner = value.__self__ if isinstance(value, types.MethodType) else value
        if isinstance(owner, tf.data.Dataset):
            stand_in = self._stand_in(owner)
            put(
                getattr(stand_in, value.__name__)
                if isinstance(value, types.MethodType)
                else stand_in
            )
            self._swaps.append(functools.partial(put, value))
        elif self._gives_back and _is_plain_iterator(value):
            recorder = self._recorders.setdefault(id(value), _Recorder(value))
            put(recorder)
            self._swaps.append(lambda: put(recorder.from_the_start))
            # The state that has made those items has to stay as they have left it.
            self._is_reversible.append(lambda: not recorder.taken)
        else:
            self._waiting.append(value)

    def _record_array(self, array: np.ndarray) -> None:
        if not array.flags.writeable or not array.size:
            return
        if self._copied_bytes + array.nbytes <= _COPIED_BYTES and not isinstance(array, np.memmap):
            self._copied_bytes += array.nbytes
            self._undo.append(functools.partial(np.copyto, array, array.copy()))
        else:
            before = checksums.of_sample(array)
            self._is_reversible.append(lambda: checksums.of_sample(array) == before)


class _Recorder:
    """An iterator that keeps what it has taken from another."""

    def __init__(self, items: Iterator[object]) -> None:
        self._items = items
        self.taken: list[object] = []

    def __iter__(self) -> "_Recorder":
        return self

    def __next__(self) -> object:
        item = next(self._items)
        self.taken.append(tf.nest.map_structure(copied, item))
        return item

    @functools.cached_property
    def from_the_start(self) -> Iterator[object]:
        return itertools.chain(self.taken, self._items) if self.taken else self._items


def copied(member: object) -> object:
    """Copies an array, since a generator may fill the same one again."""
    return member.copy() if isinstance(member, np.ndarray) else member


def _alike(one: object, other: object) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, dict) and isinstance(other, dict):
        return _alike(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_alike, one, other))
    if isinstance(one, np.ndarray | np.generic) and isinstance(other, np.ndarray | np.generic):
        return one.tobytes() == other.tobytes()
    return isinstance(one, int | float | str) and one == other


def _is_plain_iterator(value: object) -> TypeGuard[Iterator[object]]:
    return isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools")


def _contents(container: Sized) -> list[int]:
    """Returns a container's length and a checksum, as far as its library gives them."""
    found = []
    with contextlib.suppress(Exception):
        found.append(len(container))
        if found[0] <= _LONGEST_PICKLED:
            # Arrays stay out of band, so that their memory is not copied.
            buffers: list[pickle.PickleBuffer] = []
            found.append(zlib.crc32(pickle.dumps(container, 5, buffer_callback=buffers.append)))
            found += (zlib.crc32(each.raw()[:_COPIED_BYTES]) for each in buffers)
    return found


def _put_attributes(kind: type, before: dict[str, object]) -> None:
    for name, value in before.items():
        if vars(kind).get(name) is not value:
            setattr(kind, name, value)


def _is_of_keras(value: object) -> bool:
    return any(kind.__module__.startswith("keras.") for kind in type(value).__mro__)


def _is_users_object(value: object) -> bool:
    if isinstance(value, keras.utils.PyDataset | types.SimpleNamespace):
        return True
    if isinstance(value, type | types.ModuleType | tf.Module) or not hasattr(value, "__dict__"):
        return False
    return user_code.is_users(type(value)) and not _is_of_keras(value)


def _undo_of_generator(value: object) -> _Undo | None:
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return functools.partial(setattr, bits, "state", copy.deepcopy(bits.state))
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state(legacy=False))
    if isinstance(value, random.Random):
        with contextlib.suppress(NotImplementedError):  # SystemRandom has no state.
            return functools.partial(value.setstate, value.getstate())
    return None


def _put_value(variable: tf.Variable, value: np.ndarray) -> None:
    if not np.array_equal(variable.numpy(), value):
        variable.assign(value)


def _position_in(file: io.IOBase) -> int | None:
    """Returns the position in an open file, or `None` if the file cannot go back to one."""
    with contextlib.suppress(OSError, ValueError):
        return file.tell() if file.seekable() else None
    return None


def _put_queued(held: collections.deque[object], before: list[object]) -> None:
    if list(map(id, held)) != list(map(id, before)):
        held.clear()
        held.extend(before)


def _put_members(
    held: dict[object, object] | list[object] | set[object], before: list[object]
) -> None:
    if isinstance(held, list):
        if len(held) != len(before) or any(a is not b for a, b in zip(held, before, strict=True)):
            held[:] = before
    elif isinstance(held, set):
        held.intersection_update(before)
        held.update(before)
    else:
        was: dict[object, object] = dict(before)  # type: ignore[arg-type]
        for key in held.keys() - was.keys():
            del held[key]
        for key, value in was.items():
            if key not in held or held[key] is not value:
                held[key] = value
