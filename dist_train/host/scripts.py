"""Runs a user's Python program inside this process."""

import os
import re
import runpy
import sys
from collections.abc import Sequence


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", os.path.basename(program)))


def run_as_main(command: Sequence[str]) -> None:
    """Runs `script.py ...` or `-m module ...` as `python` would. Exiting with 0 just returns."""
    before, is_module = (sys.argv, list(sys.path)), command[0] == "-m"
    sys.argv = list(command[1:] if is_module else command)
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.abspath(command[0])))
    try:
        if is_module:
            runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(command[0], run_name="__main__")
    except SystemExit as ending:  # As from absl's app.run.
        if ending.code:
            raise
    finally:
        sys.argv, sys.path[:] = before
