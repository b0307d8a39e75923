"""Finds task functions by name, and names them so that another process can find them."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import types
from collections.abc import Callable
from typing import Any

from dist_train.errors import UsageError, suggest

RECIPES = (
    "autoencoder",
    "contrastive",
    "digits",
    "fashion_mnist",
    "gan",
    "gpt2",
    "instruct",
    "language_model",
    "lora",
    "low_rank",
    "microbatch",
    "pretrained_classifier",
    "text_mixture",
)

CALL_OF_FIT = "dist_train.fitting.call:_run.<locals>.keras_fit"  # Its name in a workdir.
OWN_LOOP = "dist_train:<Loop>"
TaskFunction = Callable[..., Any]
_task_folders: set[str] = set()
_FORMS = "A task is file.py:function, module:function or a recipe's name"


def load(task: str | TaskFunction) -> TaskFunction:
    """Returns the function that `task` is or names. Errors in its module pass through."""
    if not isinstance(task, str):
        if not callable(task):
            raise UsageError(
                f"Give the task function itself, not a {type(task).__name__}: the runner has "
                "to call it inside the strategy's scope."
            )
        return task
    check(task)
    source, _, name = (f"dist_train.recipes.{task}:{task}" if task in RECIPES else task).rpartition(
        ":"
    )
    module = _from_file(source) if source.endswith(".py") else _from_module(source)
    try:
        function = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        defined = [
            n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise UsageError(f"{source} has no function {name!r}. {suggest(name, defined)}") from None
    if not callable(function):
        raise UsageError(
            f"{task} is a {type(function).__name__}, not a function that returns a Task."
        )
    return function


def check(task: str) -> None:
    """Refuses what can be seen to be wrong without importing anything."""
    source, _, name = task.rpartition(":")
    if task in RECIPES:
        return
    if not source or not name:
        raise UsageError(f"Unknown task {task!r}. {_FORMS}. {suggest(task, RECIPES)}")
    if task == OWN_LOOP:
        raise UsageError(
            "This run is a program's own loop, whose model only the program can make. Run the "
            "program again, which restores the loop's state, and use the model there."
        )
    if task == CALL_OF_FIT:
        raise UsageError(
            "This run is a script's call of fit, whose model only the script can make. Run the "
            "script again, which restores the call, and use the model there. A task can also "
            "start from its weights with init_from."
        )
    if "<" in name:
        raise UsageError(f"{task} is a local function, which cannot be imported. Give --task.")
    if source.endswith(".py") and not os.path.isfile(source):
        raise UsageError(f"The task's file {source} does not exist. {_FORMS}.")


def reference(task: str | TaskFunction) -> str:
    """Returns the name under which a workdir records a task."""
    if isinstance(task, str):
        source, _, name = task.rpartition(":")
        return f"{os.path.abspath(source)}:{name}" if source.endswith(".py") else task
    while isinstance(task, functools.partial):
        task = task.func
    named: Any = task if inspect.isroutine(task) else type(task)
    module, name = named.__module__, named.__qualname__
    if module == f"dist_train.recipes.{name}":
        return str(name)
    path = getattr(sys.modules.get(module), "__file__", None)
    by_file = "." not in module or module.startswith("dist_train_tasks_")
    return f"{os.path.abspath(path) if path and by_file else module}:{name}"


def source_file(function: TaskFunction) -> str | None:
    """Returns the file of a task function's module."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(sys.modules.get(function.__module__), "__file__", None)


def is_plain(task: str | TaskFunction) -> bool:
    """Returns whether `reference` identifies the task fully, as it does not for a partial."""
    return isinstance(task, str) or inspect.isfunction(task)


def identity(task: str) -> str:
    """Returns what stays the same when a task's code moves to another folder or machine."""
    source, _, name = task.rpartition(":")
    stem = os.path.basename(source)[:-3] if source.endswith(".py") else source.rpartition(".")[2]
    return f"{stem}:{name}" if stem else name


def _from_file(path: str) -> types.ModuleType:
    path = os.path.abspath(path)
    folder, name = os.path.dirname(path), os.path.basename(path)[:-3]
    if getattr(sys.modules.get(name), "__file__", None) == path:
        return sys.modules[name]
    _look_first_in(folder)
    # As a member of a package that stands for its folder, the file can import `.neighbour` too.
    package = f"dist_train_tasks_{hashlib.sha256(os.fsencode(folder)).hexdigest()[:8]}"
    sys.modules.setdefault(package, types.ModuleType(package)).__path__ = [folder]
    with open(path, "rb") as file:
        is_relative = re.search(rb"^\s*from \.", file.read(), re.MULTILINE)
    if is_relative or name in sys.modules:
        name = f"{package}.{name.replace('.', '_')}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _look_first_in(folder: str) -> None:
    """Puts a task's folder first on the import path, as Python does for a script."""
    for name, module in list(sys.modules.items()):
        home = os.path.dirname(getattr(module, "__dict__", {}).get("__file__") or "")
        if home in _task_folders - {folder} and os.path.exists(f"{folder}/{name}.py"):
            del sys.modules[name]
    _task_folders.add(folder)
    sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]


def _from_module(name: str) -> types.ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"The task's module {name!r} is not installed. {_FORMS}.") from None
