"""A task's hyperparameters: checking them, reading them from text, and storing them."""

import ast
import hashlib
import inspect
import math
import numbers
import os
import pathlib
import re
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from dist_train.errors import UsageError, suggest
from dist_train.host import secrets
from dist_train.settings import TRUTH
from dist_train.task.loading import TaskFunction

SECRET = {"$object": "a secret"}
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def complete(function: TaskFunction, given: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the function's defaults. Unknown and missing names are errors."""
    known = declared(function)
    for name in given:
        _parameter(function, name)
    values = {name: given.get(name, parameter.default) for name, parameter in known.items()}
    for name, value in values.items():
        if value is inspect.Parameter.empty:
            raise UsageError(
                f"The task needs a value for {name!r}. Give --set={name}=... or params."
            )
    values |= given
    # A path is stored as text, and has to come back as what the function expects.
    paths = (n for n, v in values.items() if isinstance(v, str) and _takes_only_paths(known.get(n)))
    return values | {name: pathlib.Path(values[name]).expanduser() for name in paths}


def declared(function: TaskFunction) -> dict[str, inspect.Parameter]:
    return {n: p for n, p in inspect.signature(function).parameters.items() if p.kind in _NAMED}


def defaults(function: TaskFunction) -> dict[str, Any]:
    """Returns the function's default values, in stored form."""
    known = declared(function).items()
    return {
        name: encode(each.default, name) for name, each in known if each.default is not each.empty
    }


def unknown(function: TaskFunction, names: Iterable[str]) -> list[str]:
    return [] if takes_any(function) else [n for n in names if n not in declared(function)]


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    shared = [name for name in now if name in before and before[name] != now[name]]
    shared = [name for name in shared if SECRET not in (before[name], now[name])]
    return [f"{name}: {before[name]!r} before, {now[name]!r} now" for name in shared]


def takes_any(function: TaskFunction) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)


def parse(function: TaskFunction, name: str, text: str) -> object:
    """Reads a typed value, as the type that the parameter's annotation or default shows."""
    parameter = _parameter(function, name)
    if _is_path(parameter) and text.lower() not in ("none", "null"):
        return pathlib.Path(text).expanduser()
    allowed = _types(parameter)
    if bool in allowed and str not in allowed and text.lower() in TRUTH:
        return TRUTH[text.lower()]
    try:
        value = _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        value = text
    if not allowed or type(value) in allowed:
        return value
    if str in allowed and float not in allowed:
        return text
    if float in allowed and not isinstance(value, bool):
        try:
            return float(text)
        except ValueError:
            pass
    if int in allowed and isinstance(value, float) and value.is_integer():
        return int(value)
    if bool in allowed and type(value) is int and value in (0, 1):
        return bool(value)
    for kind in allowed & {tuple, list}:
        if isinstance(value, tuple | list | numbers.Real):
            return kind([value] if isinstance(value, numbers.Real) else value)
    if str in allowed:
        return text
    names = " or ".join(sorted(kind.__name__ for kind in allowed))
    raise UsageError(f"{name}={text} is not valid: the task's {name} takes {names}.")


def split(text: str) -> list[str]:
    """Cuts `1,(2,3),'a,b'` at the commas that are outside brackets and quotes."""
    parts, depth, quote = [""], 0, ""
    for character in text:
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and not parts[-1].strip().rstrip("([{,: ")[-1:].isalnum():
            quote = character
        else:
            depth += (character in "([{") - (character in ")]}")
            if character == "," and depth == 0:
                parts.append("")
                continue
        parts[-1] += character
    # A comma at the end adds no value.
    return [part.strip() for part in (parts if parts[-1].strip() else parts[:-1])]


def encode(value: Any, name: str = "") -> Any:
    """Returns a JSON form that `decode` reverses. Other objects keep only enough to be compared.

    A secret is not kept at all, so it has to be given again, and may then be another.
    """
    if secrets.is_secret(name, value):
        return dict(SECRET)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else {"$float": str(value)}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list):
        return [encode(member, name) for member in value]
    if isinstance(value, tuple):
        return {"$tuple": encode(list(value), name)}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: encode(member, key) for key, member in value.items()}
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return encode(value.item())
    name = getattr(value, "__qualname__", type(value).__qualname__)
    digest = (
        " " + hashlib.sha256(value.tobytes()).hexdigest()[:12] if hasattr(value, "tobytes") else ""
    )
    return {"$object": name + digest}


def decode(stored: Any) -> Any:
    if isinstance(stored, list):
        return [decode(member) for member in stored]
    if not isinstance(stored, dict):
        return stored
    if "$tuple" in stored:
        return tuple(decode(stored["$tuple"]))
    if "$float" in stored:
        return float(stored["$float"])
    return {key: decode(member) for key, member in stored.items()}


def is_opaque(stored: object) -> bool:
    """Returns whether an encoded value holds an object that `decode` cannot bring back."""
    if isinstance(stored, dict):
        return "$object" in stored or any(map(is_opaque, stored.values()))
    return isinstance(stored, list) and any(map(is_opaque, stored))


def revive(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored parameters that can be brought back."""
    return {name: decode(value) for name, value in stored.items() if not is_opaque(value)}


def _parameter(function: TaskFunction, name: str) -> inspect.Parameter | None:
    known = declared(function)
    if name not in known and not takes_any(function):
        raise UsageError(f"The task has no parameter {name!r}. {suggest(name, known)}")
    return known.get(name)


def _is_path(parameter: inspect.Parameter | None) -> bool:
    if parameter is None:
        return False
    named = re.search(r"\bPath\b", str(parameter.annotation))
    return bool(named) or isinstance(parameter.default, pathlib.PurePath)


def _takes_only_paths(parameter: inspect.Parameter | None) -> bool:
    return _is_path(parameter) and not re.search(
        r"\bstr\b", str(parameter and parameter.annotation)
    )


def takes_only_integers(function: TaskFunction, name: str) -> bool:
    return _types(_parameter(function, name)) - {types.NoneType} == {int}


def _types(parameter: inspect.Parameter | None) -> set[type]:
    """Returns the plain types that a parameter takes, or none if it does not say."""
    plain = {bool, int, float, str, tuple, list, dict, types.NoneType}
    if parameter is None:
        return set()
    hint = parameter.annotation
    if isinstance(hint, str):  # From `from __future__ import annotations`.
        by_name = {kind.__name__: kind for kind in plain} | {"None": types.NoneType}
        found = {by_name.get(part.split("[")[0].strip()) for part in hint.split("|")}
    else:
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        found = {typing.get_origin(m) or m for m in (typing.get_args(hint) if is_union else [hint])}
    if found <= plain:
        return typing.cast(set[type], found)
    default = type(parameter.default)
    if default is int:  # An unannotated `rate=0` may well take 0.5.
        return {int, float}
    return {default} if default in plain - {types.NoneType} else set()
