"""Gives a peer dist_train's runtime settings, in an environment that lacks dist_train."""

import pathlib
import runpy

_SETTINGS = runpy.run_path(str(pathlib.Path(__file__).parents[1] / "dist_train" / "runtime.py"))
_SETTINGS["set_default_environment"]()
apply = _SETTINGS["tune_allocator"]
divide_cores = _SETTINGS["divide_cores"]
