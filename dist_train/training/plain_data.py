"""Plain data, as a checkpoint holds it: numbers, text, times, arrays, tables, and containers.

An object of the user's own class is plain if its attributes are. Nothing is pickled, so reading a
checkpoint runs no code from it.
"""

import argparse
import collections
import contextlib
import datetime
import enum
import json
import pathlib
import sys
import types
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dist_train.host import user_code

PREFIX = "callback/"  # Of the arrays, among a checkpoint's tensors.
NAMESPACES = types.SimpleNamespace | argparse.Namespace
Tensors = dict[str, np.ndarray]
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_DICTS: dict[str, type] = {
    kind.__name__: kind
    for kind in (collections.Counter, collections.defaultdict, collections.OrderedDict)
}
_FACTORIES = _CONTAINERS | _DICTS | {kind.__name__: kind for kind in (dict, int, float, str, bool)}
_SCALARS: dict[str, Callable[[Any], object]] = {
    "float": float,
    "time": datetime.datetime.fromisoformat,
    "seconds": lambda seconds: datetime.timedelta(seconds=seconds),
    "path": pathlib.Path,
    "bytes": bytes.fromhex,
}
# Each kind of array, with what makes one from a NumPy array.
_ARRAYS: dict[str, tuple[type | types.UnionType, Callable[[np.ndarray], object]]] = {
    "array": (np.ndarray | np.generic, lambda array: array.copy()[()]),
    "variable": (tf.Variable, tf.Variable),
    "keras variable": (keras.Variable, keras.Variable),
    "tensor": (tf.Tensor, tf.constant),
}


class NotPlain(Exception):
    pass


def encode(value: Any, tensors: Tensors, copies: bool = True) -> Any:
    """Converts a value to JSON for `decode`, and adds its arrays to `tensors`.

    Floats become text, since JSON has no infinity.
    """

    def inner(member: object) -> object:
        return encode(member, tensors, copies)

    for kind, (classes, _) in _ARRAYS.items():
        if isinstance(value, classes):
            return _of_array(kind, value, tensors, copies)
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, enum.Enum) and user_code.is_users(type(value)):
        return {"enum": [type(value).__module__, type(value).__qualname__, inner(value.value)]}
    if isinstance(value, float):
        return {"float": repr(value)}
    if isinstance(value, datetime.datetime):
        return {"time": value.isoformat()}
    if isinstance(value, datetime.timedelta):
        return {"seconds": value.total_seconds()}
    if isinstance(value, pathlib.Path):
        return {"path": str(value)}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, dict):
        form = {"dict": [[inner(key), inner(member)] for key, member in value.items()]}
        if type(value) in _DICTS.values():
            factory = getattr(value, "default_factory", None)
            return {"dict of": [type(value).__name__, getattr(factory, "__name__", None), form]}
        return form
    if is_record(value):
        members = attributes(value)
        return {"object": [type(value).__module__, type(value).__qualname__, inner(members)]}
    if isinstance(value, collections.deque) and value.maxlen is not None:
        return {"window": [value.maxlen, inner(list(value))]}
    for kind, container in _CONTAINERS.items():
        if isinstance(value, container):
            return {kind: list(map(inner, value))}
    if (pandas := sys.modules.get("pandas")) and isinstance(
        value, pandas.DataFrame | pandas.Series
    ):
        table = value if value.ndim == 2 else value.to_frame(0)
        columns = [[str(column.dtype), column.tolist()] for _, column in table.items()]
        labels = list(table.columns) if value.ndim == 2 else value.name
        index = table.index.tolist(), list(table.index.names)
        return {"table": inner([value.ndim, labels, index, columns])}
    raise NotPlain


def decode(form: Any, tensors: Mapping[str, np.ndarray], old: Any = None) -> Any:
    """Returns the encoded value. Where it can, that is `old` changed in place.

    The program may hold the same object elsewhere.

    Raises:
        NotPlain: If the value is of a class that the program no longer has.
    """
    if not isinstance(form, dict):
        return form
    ((kind, content),) = form.items()
    if kind in _SCALARS:
        return _SCALARS[kind](content)
    if kind in _ARRAYS:
        return _as_array(kind, np.asarray(tensors[content]), old)
    if kind == "list array":
        shape, dtype, members = content
        return np.array(decode(members, tensors), dtype).reshape(shape)
    if kind == "dict of":
        return decode(content[2], tensors, _empty_dict(*content[:2]) if old is None else old)
    if kind == "dict":
        before = old if isinstance(old, MutableMapping) else {}
        keys = [decode(key, tensors) for key, _ in content]
        present = before.__getitem__ if getattr(before, "default_factory", None) else before.get
        members = (decode(v, tensors, present(k)) for k, (_, v) in zip(keys, content, strict=True))
        return _refilled(before, dict(zip(keys, members, strict=True)))
    if kind == "object":
        return _as_record(content, tensors, old)
    if kind == "enum":
        is_alike = [type(old).__module__, type(old).__qualname__] == content[:2]
        return (type(old) if is_alike else _class_named(*content[:2]))(decode(content[2], tensors))
    if kind == "window":
        window = collections.deque(decode(content[1], tensors), content[0])
        return _refilled(old, window) if isinstance(old, collections.deque) else window
    if kind == "table":
        return _as_table(decode(content, tensors), old)
    container = _CONTAINERS[kind]
    earlier = iter(list(old) if isinstance(old, list | tuple) else ())
    # A member that is an array may be shared, so only variables take their values in place.
    places = (each if _holds_variables(each) else None for each in earlier)
    new = container([decode(member, tensors, next(places, None)) for member in content])
    is_mutable = isinstance(old, container) and container not in (tuple, frozenset)
    return _refilled(old, new) if is_mutable else new


def checksum(value: object) -> int | None:
    """Tells whether a value has changed. `None` if it is not plain."""
    arrays: Tensors = {}
    with contextlib.suppress(NotPlain, RecursionError):
        found = zlib.crc32(json.dumps(encode(value, arrays, copies=False)).encode())
        for array in arrays.values():
            found = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, found)
        return found
    return None


def texts(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Yields each text among a plain value's members, with the name that it goes by."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, member in value.items():
            yield from texts(key if isinstance(key, str) else name, member)
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        for member in value:
            yield from texts(name, member)
    elif is_record(value):
        yield from texts(name, attributes(value))


def is_record(value: object) -> bool:
    """Returns whether a value is an object of the user's that is nothing but its attributes."""
    kind = type(value)
    if isinstance(value, NAMESPACES) or (hasattr(kind, "_fields") and isinstance(value, tuple)):
        return True
    return kind is not object and all(map(user_code.is_users, kind.__mro__[:-1]))


def attributes(value: object) -> dict[str, object]:
    """Returns an object's attributes, those in slots and the fields of a named tuple too."""
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", ()), value, strict=False))
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    found = {
        name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)
    }
    return found | getattr(value, "__dict__", {})


def _of_array(kind: str, value: Any, tensors: Tensors, copies: bool) -> Any:
    # A mapped array is in its file, and may be larger than memory.
    is_handle = tf.is_tensor(value) and value.dtype in (tf.resource, tf.variant)
    if isinstance(value, np.memmap) or tf.is_symbolic_tensor(value) or is_handle:
        raise NotPlain
    array = np.asarray(value if kind == "array" else value.numpy())
    if array.dtype.kind in "biufc" or array.dtype == tf.bfloat16.as_numpy_dtype:
        tensors[name := f"{PREFIX}{len(tensors)}"] = array.copy() if copies else array
        return {kind: name}
    if kind != "array" or array.dtype.kind not in "OSU":
        raise NotPlain
    members = encode(array.ravel().tolist(), tensors, copies)
    return {"list array": [array.shape, array.dtype.str, members]}


def _as_array(kind: str, array: np.ndarray, old: object) -> object:
    if isinstance(old, tf.Variable | keras.Variable) and old.shape == array.shape:
        old.assign(array)
        return old
    is_alike = isinstance(old, np.ndarray) and (old.shape, old.dtype) == (array.shape, array.dtype)
    if isinstance(old, np.ndarray) and is_alike and old.flags.writeable:
        old[...] = array
        return old
    return _ARRAYS[kind][1](array)


def _empty_dict(kind: str, factory: str | None) -> object:
    if factory and factory not in _FACTORIES:
        raise NotPlain
    return _DICTS[kind](*([_FACTORIES[factory]] if factory else []))


def _as_record(content: list[Any], tensors: Mapping[str, np.ndarray], old: object) -> object:
    module, name, form = content
    kind: Any = type(old)
    if (kind.__module__, kind.__qualname__) != (module, name):
        kind, old = _class_named(module, name), None
    if issubclass(kind, tuple):
        return kind(**decode(form, tensors))
    found = kind.__new__(kind) if old is None else old
    for attribute, value in decode(form, tensors, attributes(found)).items():
        object.__setattr__(found, attribute, value)
    return found


def _class_named(module: str, name: str) -> type:
    """Finds a record's class among those that exist. The latest of several wins."""
    waiting: list[type] = [object]
    while waiting:
        kind = waiting.pop()
        if (kind.__qualname__, getattr(kind, "__module__", None)) == (name, module):
            is_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
            if is_tuple or issubclass(kind, NAMESPACES) or user_code.is_users(kind):
                return kind
        waiting += type.__subclasses__(kind)
    raise NotPlain


def _as_table(content: list[Any], old: Any) -> object:
    import pandas

    rank, labels, (rows, names), columns = content
    index = pandas.Index(rows)
    index.names = names[: index.nlevels]
    series = [pandas.Series(values, index, dtype) for dtype, values in columns]
    if rank == 1:
        table = series[0].rename(labels)
    else:
        table = pandas.DataFrame(dict(enumerate(series)), index).set_axis(labels, axis=1)
    if type(old) is not type(table):
        return table
    type(table).__init__(old, table)
    return old


def _refilled(old: Any, new: Any) -> Any:
    old.clear()
    (old.update if isinstance(old, MutableMapping | set) else old.extend)(new)
    return old


def _holds_variables(value: object) -> bool:
    return any(isinstance(leaf, tf.Variable | keras.Variable) for leaf in tf.nest.flatten(value))
