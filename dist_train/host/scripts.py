"""Runs a user's Python program inside this process."""

import builtins
import importlib.machinery
import os
import re
import runpy
import sys
import types
from collections.abc import Sequence


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", os.path.basename(program)))


def run_as_main(command: Sequence[str]) -> None:
    """Runs `script.py ...` or `-m module ...` as `python` would. Exiting with 0 just returns."""
    before, is_module = (sys.argv, list(sys.path), sys.modules["__main__"]), command[0] == "-m"
    sys.argv = list(command[1:] if is_module else command)
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0])))
    try:
        if is_module:
            runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        else:
            _run_file(os.path.abspath(command[0]))
    except SystemExit as ending:  # As from absl's app.run.
        if ending.code:
            raise
    finally:
        sys.argv, sys.path[:], sys.modules["__main__"] = before


def _run_file(path: str) -> None:
    """Runs a file with an absolute `__file__`. `runpy` would put that path in `sys.argv` too."""
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(loader.source_to_code(loader.get_data(path), path), vars(module))
