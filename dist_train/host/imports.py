"""Runs code at the moment when a user's program first imports a package."""

import contextlib
import dataclasses
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence


@contextlib.contextmanager
def before_first(pattern: str, action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` once, when the block is about to load a module whose name matches `pattern`.

    No part of that module has run by then, and `action` may import it.
    """
    finder = _Finder(pattern, action)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        finder.remove()


@dataclasses.dataclass(eq=False)
class _Finder(importlib.abc.MetaPathFinder):
    """Lets Python's other finders find a module, and then substitutes `_Loader`.

    It does not call `action` itself, since a program may look for a module and not load it.
    """

    pattern: str
    action: Callable[[], None]
    is_searching: bool = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if self.is_searching or not re.fullmatch(self.pattern, name):
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec:
            spec.loader = _Loader(self)
        return spec

    def remove(self) -> bool:
        """Takes this finder out of Python's list, and returns whether it was still there."""
        if is_listed := self in sys.meta_path:
            sys.meta_path.remove(self)
        return is_listed


@dataclasses.dataclass(eq=False)
class _Loader(importlib.abc.Loader):
    """Calls the finder's `action`, and then imports the module in the ordinary way."""

    finder: _Finder
    real_spec: importlib.machinery.ModuleSpec | None = None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        if self.finder.remove():
            self.finder.action()
        module = importlib.import_module(spec.name)
        self.real_spec = module.__spec__
        return module

    def exec_module(self, module: types.ModuleType) -> None:
        module.__spec__ = self.real_spec  # Python has replaced it with the one that names us.
