"""Digests Python values by their content: arrays, the user's code, and Keras's objects.

The user's functions count by their instructions, so comments and formatting do not, and by the
values that they refer to. A library's functions and objects count by their names.
"""

import argparse
import collections
import dis
import enum
import functools
import hashlib
import os
import sys
import types
from collections.abc import Collection, Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf
from absl import flags

from dist_train.compat import datasets, internals, keras_structure
from dist_train.host import secrets, user_code

# The last number goes up whenever the same objects would get another digest.
MADE_WITH = f"Python {sys.version_info[0]}.{sys.version_info[1]}, Keras {keras.__version__}, "
MADE_WITH += f"TensorFlow {tf.__version__}, method 1"
_PLAIN = types.EllipsisType | int | float | complex | str | bytes | range | slice | None
_NAMED = enum.Enum | np.dtype | np.generic | tf.DType | tf.TensorShape
_NO_EFFECT = ("NOP", "RESUME", "EXTENDED_ARG", "NOT_TAKEN")
_CHUNK_BYTES = 2**24
_SAMPLED_ROWS = 256  # Of an array that is mapped from a file, and may be larger than memory.
_STAGE_SETTINGS = ("tensors", "batch_size", "drop_remainder", "count", "buffer_size", "filenames")


class Digests:
    """Makes the digests of one run.

    Attributes:
        flags: The absl flags that the digested code reads, by name.

    Args:
        reads_variables: Whether variables count by their values, and so does whatever the code
            itself changes as it runs.
    """

    def __init__(self, reads_variables: bool) -> None:
        self.flags: dict[str, object] = {}
        self._reads_variables = reads_variables

    def of(self, value: object, without: Collection[object] = ()) -> str:
        """Returns a digest of `value`, in which the objects in `without` are left out."""
        digest, waiting = hashlib.sha256(), collections.deque([value])
        seen = {id(each): (-1, each) for each in without}  # It keeps each alive, and so its `id`.
        while waiting:
            each = waiting.popleft()
            if isinstance(each, _PLAIN | _NAMED):
                digest.update(f"{each!r};".encode(errors="replace"))
            elif id(each) in seen and not isinstance(each, tuple):
                digest.update(f"#{seen[id(each)][0]};".encode())
            elif isinstance(each, np.ndarray) and each.dtype != object:
                digest.update(f"{each.shape}{each.dtype};".encode())
                for chunk in _chunks(each):
                    digest.update(chunk.data)
            else:
                if not isinstance(each, tuple):
                    seen[id(each)] = len(seen), each
                parts = self._parts(each)
                digest.update(f"({len(parts)};".encode())
                waiting += parts
        return digest.hexdigest()[:16]

    def _parts(self, value: object) -> list[object]:
        if isinstance(value, Mapping):
            return [] if value is os.environ else _sorted_items(value)
        if isinstance(value, list | tuple | collections.deque):
            return list(value)
        if isinstance(value, set | frozenset):
            return [sorted(repr(v) if isinstance(v, _PLAIN) else type(v).__name__ for v in value)]
        if isinstance(value, os.PathLike):
            return [os.fspath(value)]
        if isinstance(value, keras.Variable | tf.Variable):
            return self._of_variable(value)
        if isinstance(value, types.FunctionType | types.MethodType | functools.partial | type):
            return self._of_code(value)
        if isinstance(value, types.CodeType):
            return _instructions(value)
        if isinstance(value, flags.FlagHolder):
            return self._of_flag(value.name, flags.FLAGS)
        if isinstance(value, tf.data.Dataset):
            return _of_dataset(value)
        return self._of_object(value) if (data := _as_arrays(value)) is None else data

    def _of_variable(self, variable: keras.Variable | tf.Variable) -> list[object]:
        attached = [getattr(variable, name, None) for name in ("regularizer", "constraint")]
        value = np.asarray(tf.convert_to_tensor(variable)) if self._reads_variables else None
        return [tuple(variable.shape), bool(variable.trainable), *attached, value]

    def _of_code(self, code: object) -> list[object]:
        if isinstance(code, functools.partial):
            return [code.func, code.args, code.keywords]
        if isinstance(code, types.MethodType):
            return [code.__func__, code.__self__]
        if isinstance(code, type):
            users_classes = [kind for kind in code.__mro__ if user_code.is_users(kind)]
            base = code.__mro__[len(users_classes)] if users_classes else code
            members = (
                {n: v for n, v in vars(kind).items() if _is_member(n)} for kind in users_classes
            )
            return [_library_name(base), *members]
        assert isinstance(code, types.FunctionType)
        if user_code.is_library(code.__code__.co_filename):
            return [_library_name(code), getattr(code, "__wrapped__", None)]
        names = user_code.names(code.__code__)
        referred = {name: code.__globals__[name] for name in names if name in code.__globals__}
        referred |= {name: cell.cell_contents for name, cell in user_code.cells(code).items()}
        if not self._reads_variables:  # A cache or a counter is not part of a definition.
            changed = user_code.changed_by(code.__code__)
            referred = {name: value for name, value in referred.items() if name not in changed}
        values = {n: self._as_used(v, names) for n, v in without_secrets(referred).items()}
        return [code.__code__, code.__defaults__, code.__kwdefaults__, values]

    def _as_used(self, value: object, names: list[str]) -> object:
        """Reduces a module or a program's flags to the members that a function names."""
        if isinstance(value, flags.FlagValues):
            return [self._of_flag(name, value) for name in names if name in value]
        if isinstance(value, argparse.Namespace):
            return {name: flag for name, flag in vars(value).items() if name in names}
        if isinstance(value, types.ModuleType) and user_code.is_users(value):
            return {name: vars(value)[name] for name in names if name in vars(value)}
        return value

    def _of_flag(self, name: str, values: flags.FlagValues) -> list[object]:
        if name in values and not secrets.is_secret(name, values[name].value):
            self.flags[name] = values[name].value
        return [name]

    def _of_object(self, value: object) -> list[object]:
        kind = type(value)
        if isinstance(value, property | staticmethod | classmethod):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, tf.types.experimental.PolymorphicFunction):
            return [value.python_function]
        if isinstance(value, types.ModuleType):
            return [] if user_code.is_users(value) else [value.__name__]
        if any(each.__module__.startswith(("keras.", "keras_hub.")) for each in kind.__mro__):
            has_attributes, is_users = hasattr(value, "__dict__"), user_code.is_users(kind)
            found = keras_structure.attributes(value, is_users) if has_attributes else {}
            parts: list[object] = [kind, without_secrets(found)]
            if isinstance(value, keras.Layer):
                parts += keras_structure.connections(value)
                parts += [value.get_vocabulary()] if _has_vocabulary(value) else []
            return parts
        is_record = isinstance(value, argparse.Namespace | types.SimpleNamespace | tf.Module)
        if is_record or user_code.is_users(kind):
            return [kind, without_secrets(keras_structure.other_attributes(value))]
        return [kind, getattr(kind, "to_dict", lambda _: None)(value)]


def _as_arrays(value: object) -> list[object] | None:
    """Returns the arrays behind a tensor, a table or a sparse matrix, or else `None`."""
    if isinstance(value, np.ndarray):
        return [value.shape, *value.ravel().tolist()]
    if isinstance(value, tf.Tensor):
        is_data = not tf.is_symbolic_tensor(value) and value.dtype not in (tf.resource, tf.variant)
        return [np.asarray(value)] if is_data else []
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        return list(tf.nest.flatten(value, expand_composites=True))
    if to_array := getattr(type(value), "to_numpy", None):
        return [to_array(value)]
    if to_rows := getattr(type(value), "tocsr", None):
        rows = to_rows(value)
        return [rows.data, rows.indices, rows.indptr]
    return None


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the array's bytes, without a copy of more than a few of its rows."""
    if isinstance(array, np.memmap) and array.ndim and len(array) > _SAMPLED_ROWS:
        array = array[np.linspace(0, len(array) - 1, _SAMPLED_ROWS, dtype=int)]
    array = np.atleast_1d(array)
    rows = max(1, _CHUNK_BYTES * len(array) // max(1, array.nbytes))
    for first in range(0, len(array), rows):
        yield np.ascontiguousarray(array[first : first + rows]).reshape(-1).view(np.uint8)


def _of_dataset(dataset: tf.data.Dataset) -> list[object]:
    parts: list[object] = []
    for stage in datasets.stages(dataset):
        parts += [datasets.kind(stage), *(datasets.argument(stage, n) for n in _STAGE_SETTINGS)]
        for function in datasets.functions(stage):
            operations = list(internals.operations(function.graph))
            constants = [
                tf.get_static_value(op.outputs[0]) for op in operations if op.type == "Const"
            ]
            parts += [[op.type for op in operations], constants, list(function.captured_inputs)]
    return parts


def _instructions(code: types.CodeType) -> list[object]:
    kept = [each for each in dis.get_instructions(code) if each.opname not in _NO_EFFECT]

    def argument(each: dis.Instruction) -> object:
        if each.opcode in dis.hasjrel:  # Its offset depends on the instructions that are left out.
            return sum(other.offset < each.argval for other in kept)
        return each.argval

    return [(each.opname, argument(each)) for each in kept]


def without_secrets(named: Mapping[str, object]) -> dict[str, object]:
    """Drops secret values, so that renewing a token does not count as a change."""
    return {name: value for name, value in named.items() if not secrets.is_secret(name, value)}


def _sorted_items(mapping: Mapping[object, object]) -> list[object]:
    keys = list(mapping)
    if all(isinstance(key, _PLAIN) for key in keys):
        keys.sort(key=repr)
    return [(key, mapping[key]) for key in keys]


def _is_member(name: str) -> bool:
    is_special = name in ("__init__", "__call__", "__getitem__", "__iter__", "__len__")
    return is_special or not name.startswith("__")


def _library_name(code: type | types.FunctionType) -> str:
    """Names a library's function or class. Ours share one name, since releases rename them."""
    name = code.__qualname__ if isinstance(code, type) else code.__code__.co_qualname
    return "ours" if (code.__module__ or "").startswith("dist_train.") else name


def _has_vocabulary(layer: keras.Layer) -> bool:
    return type(layer).__module__.startswith("keras.") and hasattr(layer, "get_vocabulary")
