"""Notes the files and variables that callbacks read, since a run's result may depend on them."""

import builtins
import contextlib
import functools
import inspect
import io
import os
import pathlib
import zlib
from collections.abc import Callable, Mapping

import h5py
import numpy as np
import tensorflow as tf

from dist_train.compat.patching import wrapped
from dist_train.data import checksums
from dist_train.host import secrets, user_code

_OF_THE_SYSTEM = "/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/usr/lib", "/usr/share/"
_AT_HOME = os.path.expanduser("~/.")
_MOST = 1000  # More files than this are data, which a loader reads.
# Each function that opens a file by its path and a mode, with the path's position.
_OPENERS = [(builtins, "open", 0), (io, "open", 0), (np.lib.npyio.DataSource, "open", 1)]
_OPENERS += [
    (h5py.File, "__init__", 1),
    (tf.io.gfile.GFile, "__init__", 1),
    (tf.io, "read_file", 0),
]
_PROBES = [(os.path, "exists"), (os.path, "isfile"), (tf.io.gfile, "exists")]
_PROBES += [(c, n) for c in pathlib.Path.__mro__ for n in ("exists", "is_file") if n in vars(c)]
# A record's key is a path, or one of these and a name.
_EXISTS, _VARIABLE = "whether there is a file ", "the environment variable "
_HAND_ON = {"dispatch", "get", "getenv", "__contains__", "_probe", "_getenv"}


class ReadFiles:
    """Holds a checksum of each as it was first read, unless the same code has written it."""

    def __init__(self, stored: Mapping[str, int | None]) -> None:
        self._checksums = dict(stored)  # `None` marks a file that has been written.
        self._is_noting = self._is_copying = False

    def to_json(self) -> dict[str, int | None]:
        return dict(self._checksums)

    def watching(self) -> contextlib.ExitStack:
        """Notes what this thread reads in the block."""
        stack = contextlib.ExitStack()
        for owner, name, position in _OPENERS:
            stack.enter_context(wrapped(owner, name, functools.partial(self._open, position)))
        for owner, name in _PROBES:
            stack.enter_context(wrapped(owner, name, self._probe))
        stack.enter_context(wrapped(type(os.environ), "__getitem__", self._getenv))
        stack.enter_context(wrapped(type(os.environ), "__iter__", self._list_environment))
        self._is_copying = False
        return stack

    def _open(
        self, position: int, original: Callable[..., object], *given: object, **named: object
    ) -> object:
        file, mode = (*given, None, None)[position : position + 2]
        if path := _path_of(file):
            if set(str(mode or named.get("mode", ""))) & set("wax+"):
                self._checksums[path] = None
            else:
                self._note(path)
        return original(*given, **named)

    def _probe(self, original: Callable[..., object], *given: object, **named: object) -> object:
        if given and _is_asked_by_user() and (path := _path_of(given[0])):
            self._note(_EXISTS + path)
        return original(*given, **named)

    def _getenv(self, original: Callable[..., object], environment: object, name: object) -> object:
        is_noted = isinstance(name, str) and name != "TF_CONFIG" and not self._is_copying
        if is_noted and _is_asked_by_user():
            self._note(f"{_VARIABLE}{name}")
        return original(environment, name)

    def _list_environment(self, original: Callable[..., object], environment: object) -> object:
        """Keeps a copy of it, as for a child process, from counting every variable of a launch."""
        self._is_copying = True
        return original(environment)

    def _note(self, key: str) -> None:
        if not (key in self._checksums or self._is_noting or len(self._checksums) > _MOST):
            self._is_noting = True  # Taking the checksum reads it too.
            try:
                if (found := _checksum(key)) is not None:
                    self._checksums[key] = found
            finally:
                self._is_noting = False


def changed(stored: Mapping[str, int | None]) -> list[str]:
    """Returns the keys of a record that no longer give what was read.

    A file that has gone counts only if the code asks whether it is there.
    """
    written = {key for key, was in stored.items() if was is None}
    read = (key for key in stored if key.removeprefix(_EXISTS) not in written)
    return [key for key in read if _checksum(key) not in (stored[key], None)]


def _checksum(key: str) -> int | None:
    if key.startswith(_EXISTS):
        return int(os.path.isfile(key.removeprefix(_EXISTS)))
    if key.startswith(_VARIABLE):
        value = os.environ.get(name := key.removeprefix(_VARIABLE))
        return None if secrets.is_secret(name, value) else zlib.crc32(ascii(value).encode())
    with contextlib.suppress(OSError):
        return checksums.of_file(os.path.abspath(key)) if os.path.isfile(key) else None
    return None


def _path_of(file: object) -> str | None:
    """Returns `None` for code, the system's files, caches and files that may hold credentials."""
    if not isinstance(file, str | os.PathLike) or not isinstance(path := os.fspath(file), str):
        return None
    whole = os.path.abspath(path)
    is_code = user_code.is_library(whole) or path.endswith((".py", ".pyc"))
    is_hidden = os.path.basename(whole).startswith(".") or whole.startswith(_AT_HOME)
    return None if is_code or is_hidden or whole.startswith(_OF_THE_SYSTEM) else path


def _is_asked_by_user() -> bool:
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while (
        frame
        and frame.f_code.co_name in _HAND_ON
        and user_code.is_library(frame.f_code.co_filename)
    ):
        frame = frame.f_back
    return bool(frame and not user_code.is_library(frame.f_code.co_filename))
