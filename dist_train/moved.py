"""Keeps the import paths of release 0.1.0 working, for modules that have moved since."""

import importlib
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

_FOLDERS = {
    "distribute": ("strategy",),
    "host": ("console", "hardware", "signals"),
    "report": ("plots",),
    "storage": ("checkpoint", "files", "progress", "workdir"),
    "task": ("loading", "params"),
}
MOVED = {
    f"dist_train.{name}": f"dist_train.{folder}.{name}"
    for folder, names in _FOLDERS.items()
    for name in names
} | {"dist_train.sweeps.results": "dist_train.report.sweep_results"}


class Redirect:
    """An import finder and loader that answers an old name with the module itself."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
