"""Digests Python values by their content: arrays, and the code that runs outside any graph.

The user's functions count by their instructions, so comments and formatting do not, and by the
values that they name. Code in an installed package counts by that package's source.
"""

import argparse
import collections
import contextlib
import copyreg
import datetime
import dis
import enum
import functools
import hashlib
import os
import random
import sys
import time
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf
from absl import flags

from dist_train.compat import keras_structure
from dist_train.host import packages, secrets, user_code

# The last number goes up whenever the same work would get another digest.
VERSIONS = f"Python {sys.version_info[0]}.{sys.version_info[1]}, Keras {keras.__version__}, "
VERSIONS += f"TensorFlow {tf.__version__}, method 2"
_PLAIN = types.EllipsisType | int | float | complex | str | bytes | range | slice | None
_NAMED = enum.Enum | np.dtype | np.generic | tf.DType | tf.TensorShape
_NO_EFFECT = ("NOP", "RESUME", "EXTENDED_ARG", "NOT_TAKEN")
_CHUNK_BYTES = 2**24
_SAMPLED_ROWS = 256  # Of an array that is mapped from a file, which counts by its version too.
_STARTED = time.time() - 600  # The program may have run for a while before it imported us.
# The methods of a step. A callback may send them into branches that the first trace did not take.
_OF_STEPS = {"call", "__call__", "train_step", "compute_loss", "compute_metrics", "update_step"}
# Methods that Keras runs when code calls one of its own.
_RUN_BY = {
    "predict_step": ("predict", "predict_on_batch"),
    "test_step": ("evaluate", "test_on_batch"),
}
_MOST_FOREIGN = 10_000  # Objects of libraries. More of them are a client or a whole framework.


class Digests:
    """Makes digests.

    A module, a program's flags, the environment and a model are too large to count whole. They
    count by the members that any of the digested code names.

    Attributes:
        mapped_files: The files behind the memory-mapped arrays that it has met.
        met: What the last digest has met that code can change: objects by their `id`, also those
            that it left out, and globals and closures by their name.
        assigned: The names among those that its code assigns.

    Args:
        reads_variables: Whether variables count by their values, and so does whatever the code
            itself changes as it runs.
        is_lenient: Whether to leave out what often differs between two starts of the same work:
            text that is not written in the code, lists that the code appends to, and the state of
            the global generators.
        reads_order: Whether the order of a dict's keys counts.
        of_dataset: Returns the digest of a `Dataset`. Without it, one is left unknown.
    """

    def __init__(
        self,
        reads_variables: bool,
        *,
        is_lenient: bool = False,
        reads_order: bool = True,
        of_dataset: Callable[[tf.data.Dataset], str] | None = None,
    ) -> None:
        self.mapped_files: list[str] = []
        self._reads_variables, self._is_lenient = reads_variables, is_lenient
        self._reads_order, self._of_dataset = reads_order, of_dataset
        self._foreign, self._has_unknown = 0, False
        self.met: set[int | str] = set()
        self.assigned: set[str] = set()
        self._kept_alive: list[object] = []  # So that no other object gets an `id` in `met`.
        self._names: set[str] = set()
        self._spaces: list[tuple[object, set[str]]] = []  # Each with the names that have counted.

    @property
    def is_complete(self) -> bool:
        """Returns whether it has followed every object that it has met."""
        return self._foreign <= _MOST_FOREIGN and not self._has_unknown

    def of(
        self, value: object, without: Collection[object] = (), layers: Collection[object] = ()
    ) -> str:
        """Returns a digest of `value`.

        Args:
            without: Objects to leave out.
            layers: A model, its layers, optimizers and metrics, which the code can reach though it
                holds none of them.
        """
        digest, waiting = hashlib.sha256(), collections.deque([value])
        # It keeps each object alive, and so its `id`.
        seen = {id(each): (-1, each) for each in (*without, *layers)}
        self._names, self._spaces = set(), [(each, set()) for each in (os.environ, *layers)]
        self.met, self.assigned = set(), set()
        while waiting or (waiting := self._newly_named()):
            each = waiting.popleft()
            if _is_mutable(each):
                self._kept_alive.append(each)
                self.met.add(id(each))
            if isinstance(each, _PLAIN | _NAMED):
                digest.update(f"{self._shown(each)!r};".encode(errors="replace"))
                if isinstance(each, enum.Enum) and user_code.is_users(type(each)):
                    waiting.append(_methods_of(type(each)))
            elif id(each) in seen and (seen[id(each)][0] < 0 or not isinstance(each, tuple)):
                digest.update(f"#{seen[id(each)][0]};".encode())
            elif isinstance(each, np.ndarray) and each.dtype != object:
                digest.update(f"{each.shape}{each.dtype};".encode())
                for chunk in self._chunks(each):
                    digest.update(chunk.data)
                if isinstance(each, np.ma.MaskedArray):
                    waiting.append(np.ma.getmaskarray(each))
            else:
                if not isinstance(each, tuple):
                    seen[id(each)] = len(seen), each
                parts = self._parts(each)
                digest.update(f"({len(parts)};".encode())
                waiting += parts
        return digest.hexdigest()[:16]

    def may_steer(self, other: "Digests") -> bool:
        """Returns whether the code of its last digest can change anything in the other's."""
        objects = {each for each in self.met if isinstance(each, int)}
        return bool((objects | self.assigned) & other.met)

    def _shown(self, value: object) -> object:
        if isinstance(value, float) and _is_now(value):
            return None
        return "" if isinstance(value, str) and self._is_lenient else value

    def _newly_named(self) -> collections.deque[object]:
        """Returns the members of modules and the like that have been named since the last call."""
        found: collections.deque[object] = collections.deque()
        for space, counted in self._spaces if self._names else ():
            members = self._members(space)
            if new := sorted(members.keys() - counted):
                counted.update(new)
                found.append({name: members[name] for name in new})
        return found

    def _members(self, space: object) -> Mapping[str, object]:
        names = self._names
        if space is os.environ:
            used = names & os.environ.keys() if names & {"environ", "getenv"} else set()
            used -= {"TF_CONFIG"}  # Each launch has other ports.
            return {name: [os.environb[os.fsencode(name)]] for name in used if not _is_secret(name)}
        if isinstance(space, flags.FlagValues):
            return {name: space[name].value for name in names if name in space}
        if isinstance(space, keras.Layer | keras.Optimizer | keras.Metric):
            return _named_in_part(space, names)
        if space is sys:
            return {"argv": [each.encode() for each in sys.argv[1:]]} if "argv" in names else {}
        if space is random or space is np or space is np.random:
            is_used = self._reads_variables and not self._is_lenient
            is_used &= space is not np or "random" in names
            state = random.getstate if space is random else np.random.get_state
            return {"state": state()} if is_used else {}
        is_whole = isinstance(space, argparse.Namespace) and bool(
            names & {"vars", "__dict__", "getattr"}
        )
        members = vars(space).items()
        return {n: v for n, v in members if (is_whole or n in names) and not n.startswith("__")}

    def _parts(self, value: object) -> list[object]:
        if _is_space(value):
            self._spaces += [] if value is os.environ else [(value, set())]
            return []
        if isinstance(value, Mapping):
            return [*_sorted_items(value), *self._of_container(value)]
        if isinstance(value, list | tuple | collections.deque):
            return [*value, *self._of_container(value)]
        if isinstance(value, set | frozenset):
            each = Digests(self._reads_variables, is_lenient=self._is_lenient)
            return [sorted(repr(v) if isinstance(v, _PLAIN) else each.of(v) for v in value)]
        if isinstance(value, os.PathLike):
            return [os.fspath(value)]
        if isinstance(value, keras.Variable | tf.Variable):
            return self._of_variable(value)
        if isinstance(value, types.FunctionType | types.MethodType | functools.partial | type):
            return self._of_code(value)
        if isinstance(value, types.CodeType):
            return [repr(_instructions(value)).encode(errors="replace")]
        if isinstance(value, types.GeneratorType):
            frame = value.gi_frame
            return [_as_function(frame), frame.f_locals] if frame else []
        if isinstance(value, flags.FlagHolder):
            return [{value.name: flags.FLAGS[value.name].value}]
        if isinstance(value, datetime.datetime) and _is_now(value.timestamp()):
            return []
        return self._of_object(value) if (data := _as_arrays(value)) is None else data

    def _of_container(self, value: Collection[object]) -> list[object]:
        """Returns what tells containers with the same members apart. A plain one has nothing."""
        found: list[object] = []
        if isinstance(value, Mapping) and self._reads_order:
            keys = [repr(key) for key in value if isinstance(key, _PLAIN)]
            found += [] if keys == sorted(keys) else [repr(keys).encode(errors="replace")]
        if isinstance(value, collections.deque):
            found.append(value.maxlen)
        if isinstance(value, collections.defaultdict):
            found.append(value.default_factory)
        if user_code.is_users(type(value)):
            found += [type(value), getattr(value, "__dict__", None)]
        return found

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
                {n: v for n, v in vars(kind).items() if _is_member(n, v)} for kind in users_classes
            )
            return [self._library_name(base), *members]
        assert isinstance(code, types.FunctionType)
        cells = {name: cell.cell_contents for name, cell in user_code.cells(code).items()}
        if user_code.is_library(code.__code__.co_filename):
            closure = [cells] if packages.fingerprint(code.__module__ or "") else []
            if isinstance(registry := getattr(code, "registry", None), Mapping):
                closure.append(dict(registry))  # As by `singledispatch`.
            return [self._library_name(code), getattr(code, "__wrapped__", None), *closure]
        names = user_code.names(code.__code__)
        referred = {name: code.__globals__[name] for name in names if name in code.__globals__}
        referred |= cells
        self._names |= {*names, *user_code.texts(code.__code__)}
        self._names |= {value for value in referred.values() if isinstance(value, str)}
        self.met |= referred.keys()
        self.assigned |= user_code.changed_by(code.__code__)
        changed = set()  # A cache or a counter is not part of a definition.
        if self._is_lenient or not self._reads_variables:
            changed = user_code.changed_by(code.__code__, by_appending=self._reads_variables)
        values = {name: value for name, value in referred.items() if name not in changed}
        imported = list(map(_imported, user_code.imports(code.__code__)))
        return [code.__code__, code.__defaults__, code.__kwdefaults__, values, imported, vars(code)]

    def _of_object(self, value: object) -> list[object]:
        kind = type(value)
        if isinstance(value, property | staticmethod | classmethod):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, tf.types.experimental.PolymorphicFunction):
            return [value.python_function]
        if isinstance(value, types.ModuleType):
            return [value.__name__, packages.fingerprint(value.__name__).encode()]
        if isinstance(value, tf.data.Dataset | tf.data.Iterator):
            is_known = self._of_dataset and isinstance(value, tf.data.Dataset)
            self._has_unknown |= not is_known
            return [self._of_dataset(value).encode()] if self._of_dataset and is_known else []
        if isinstance(value, tf.lookup.StaticHashTable | tf.lookup.experimental.MutableHashTable):
            return [
                dict(sorted(zip(*(part.numpy().tolist() for part in value.export()), strict=True)))
            ]
        if isinstance(value, tf.random.Generator):
            return [value.state]
        if any(each.__module__.startswith(("keras.", "keras_hub.")) for each in kind.__mro__):
            is_own = not kind.__module__.startswith(("keras.", "keras_hub."))
            found = keras_structure.attributes(value, is_own) if hasattr(value, "__dict__") else {}
            found.pop("verbose", None)
            words = getattr(value, "get_vocabulary", None) if not is_own else None
            return [kind, found, *([words()] if words else [])]
        if isinstance(value, tf.Module):
            return [kind, keras_structure.other_attributes(value)]
        if kind.__module__.startswith("dist_train."):  # Such as a hook of ours, or the runner.
            public = {n: v for n, v in getattr(value, "__dict__", {}).items() if n[0] != "_"}
            return [{name: v for name, v in public.items() if isinstance(v, _PLAIN)}]
        if kind.__module__.startswith(("tensorflow.", "tqdm.")):
            return [kind]
        if wrapped := getattr(value, "__dict__", {}).get("__wrapped__"):  # As by `lru_cache`.
            return [kind, wrapped]
        self._foreign += not user_code.is_users(kind)
        return [kind, *_state_of(value)] if self._foreign <= _MOST_FOREIGN else [kind]

    def _library_name(self, code: type | types.FunctionType) -> str | bytes:
        """Names a library's function or class. Ours share one name, since releases rename them."""
        name = code.__qualname__ if isinstance(code, type) else code.__code__.co_qualname
        module = code.__module__ or ""
        name = "ours" if module.startswith("dist_train.") else name + packages.fingerprint(module)
        return name.encode() if self._is_lenient else name

    def _chunks(self, array: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the array's bytes, without a copy of more than a few of its rows."""
        if isinstance(array, np.memmap) and array.ndim and len(array) > _SAMPLED_ROWS:
            self.mapped_files += [os.fspath(array.filename)] if array.filename else []
            array = array[np.linspace(0, len(array) - 1, _SAMPLED_ROWS, dtype=int)]
        array = np.atleast_1d(array)
        rows = max(1, _CHUNK_BYTES * len(array) // max(1, array.nbytes))
        for first in range(0, len(array), rows):
            yield np.ascontiguousarray(array[first : first + rows]).reshape(-1).view(np.uint8)


def of_weights(variables: Iterable[keras.Variable | tf.Variable]) -> str:
    """Returns a digest of the variables' values."""
    return Digests(reads_variables=True, reads_order=False).of(list(variables))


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
        return [to_array(value), *(list(axis) for axis in getattr(value, "axes", ()))]
    if to_rows := getattr(type(value), "tocsr", None):
        rows = to_rows(value)
        return [rows.data, rows.indices, rows.indptr]
    return None


def _state_of(value: object) -> list[object]:
    """Returns what `pickle` would store of an object. An open file or a lock has nothing."""
    with contextlib.suppress(Exception):
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced.encode()]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
    return [getattr(value, "__dict__", None) if user_code.is_users(type(value)) else None]


def _as_function(frame: types.FrameType) -> types.FunctionType:
    """Returns a running generator's function, which leads to the globals that it names."""
    cells = tuple(types.CellType() for _ in frame.f_code.co_freevars)
    return types.FunctionType(frame.f_code, frame.f_globals, closure=cells)


def _instructions(code: types.CodeType) -> list[object]:
    kept = [each for each in dis.get_instructions(code) if each.opname not in _NO_EFFECT]

    def argument(each: dis.Instruction) -> object:
        if each.opcode in dis.hasjrel:  # Its offset depends on the instructions that are left out.
            return sum(other.offset < each.argval for other in kept)
        if isinstance(each.argval, types.CodeType):
            return _instructions(each.argval)
        return sorted(map(repr, each.argval)) if isinstance(each.argval, frozenset) else each.argval

    return [(each.opname, argument(each)) for each in kept]


def _is_space(value: object) -> bool:
    """Returns whether a value counts only by the members that the code names."""
    if isinstance(value, types.ModuleType):
        return value in (sys, random, np, np.random) or user_code.is_users(value)
    return value is os.environ or isinstance(value, flags.FlagValues | argparse.Namespace)


def _named_in_part(
    part: keras.Layer | keras.Optimizer | keras.Metric, names: Collection[str]
) -> dict[str, object]:
    """Returns the attributes and the user's methods of a part of a model that some code names.

    Any code may call the model, or send its step into a branch that the first trace did not take.
    Code that changes what trains brings every setting into play.
    """
    members = _methods_of(type(part))
    if isinstance(part, keras.Layer):
        members |= {name: vars(part)[name] for name in keras_structure.own_attributes(part)}
        members |= {n: v for n, v in vars(part).items() if isinstance(v, keras.Initializer)}
        members |= {"name": part.name} if "layers" in names else {}
        members |= {"loss": part.loss} if getattr(part, "compiled", False) else {}
    elif user_code.is_users(type(part)):
        members |= keras_structure.attributes(part, True)
    wanted = {*names, *_OF_STEPS, "loss"}
    wanted |= {method for method, callers in _RUN_BY.items() if wanted & set(callers)}
    found = {name: v for name, v in members.items() if name in wanted and name != "__init__"}
    is_retrained = "trainable" in names and isinstance(part, keras.Layer)
    return found | (keras_structure.attributes(part, False) if is_retrained else {})


def _methods_of(kind: type) -> dict[str, object]:
    """Returns what the user's classes among a class's ancestors define."""
    kinds = reversed([each for each in kind.__mro__ if user_code.is_users(each)])
    members = {name: member for each in kinds for name, member in vars(each).items()}
    if issubclass(kind, enum.Enum):  # The others are its values and its bookkeeping.
        return {n: v for n, v in members.items() if isinstance(v, types.FunctionType | property)}
    return members


def _is_mutable(value: object) -> bool:
    kinds = dict | list | set | np.ndarray | tf.Variable | keras.Variable | argparse.Namespace
    is_object = not isinstance(value, type | enum.Enum) and user_code.is_users(type(value))
    return is_object or isinstance(value, kinds | types.SimpleNamespace | keras.utils.PyDataset)


def _imported(name: str) -> object:
    """Returns a module that a function imports as it runs, or the checksum of its source."""
    module = sys.modules.get(name)
    is_users = module is not None and user_code.is_users(module)
    return [packages.fingerprint(name).encode(), module if is_users else None]


def _is_secret(variable: str) -> bool:
    """Tells a secret's variable, so that renewing a token does not count as a change."""
    return secrets.is_secret(variable, os.environ[variable])


def _is_now(seconds: float) -> bool:
    """Returns whether a number is a time at which this process has run, as a timer's start is."""
    return _STARTED <= seconds <= time.time()


def _sorted_items(mapping: Mapping[object, object]) -> list[object]:
    keys = list(mapping)
    if all(isinstance(key, _PLAIN) for key in keys):
        keys.sort(key=repr)
    items = ((key, mapping[key]) for key in keys)
    return [(k, v) for k, v in items if not (isinstance(k, str) and secrets.is_secret(k, v))]


def _is_member(name: str, value: object) -> bool:
    return isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc_"))
