"""Tells the user's code from that of libraries, and finds what it refers to."""

import contextlib
import os
import sys
import sysconfig
import types

OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), OURS)


def is_library(path: str) -> bool:
    return path.startswith((*_LIBRARIES, "<frozen ")) or f"{os.sep}site-packages{os.sep}" in path


def is_users(owner: type | types.ModuleType) -> bool:
    module = owner if isinstance(owner, types.ModuleType) else sys.modules.get(owner.__module__)
    if (path := getattr(module, "__file__", None)) is not None:
        return not is_library(path)
    if module is None:  # A file that was run without being imported, unless the class is C's.
        return any(isinstance(member, types.FunctionType) for member in vars(owner).values())
    return module.__name__ == "__main__"  # As in a notebook.


def names(code: types.CodeType) -> list[str]:
    """The globals and attributes that a function names, in its inner functions too."""
    inner = (names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return list(dict.fromkeys([*code.co_names, *(name for own in inner for name in own)]))


def cells(function: types.FunctionType) -> dict[str, types.CellType]:
    """The variables that a function takes from those around it, if they have been assigned."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            if cell.cell_contents is not cell and name != "__class__":
                found[name] = cell
    return found
