"""Gives the tests' short runs the graph of a user's long run.

A small run on CPUs skips Grappler, the compiled optimizer and the pipeline for each replica, since
they cost more than a few updates can repay. Nearly every test is such a run, so without this
module the tests would cover a graph that no real training uses.
"""

import importlib.machinery
import os
import sys

SHORT_RUN = "TESTS_SHORT_RUN_GRAPH"  # While this is set, the package decides as it does for users.
_AUTOTUNE = "dist_train.engine.autotune"


def make_default():
    """Patches the package's rule for short runs, now or when the package is imported."""
    if _AUTOTUNE in sys.modules:
        _patch(sys.modules[_AUTOTUNE])
    else:
        sys.meta_path.insert(0, _Finder)


def _patch(autotune):
    is_too_short = autotune._is_too_short
    autotune._is_too_short = lambda *arguments: SHORT_RUN in os.environ and is_too_short(*arguments)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        _patch(module)


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != _AUTOTUNE:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = _Loader(name, spec.origin)
        return spec
