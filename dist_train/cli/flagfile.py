"""Reads flag files as people save them."""

import os
import re
from collections.abc import Sequence

from dist_train.errors import UsageError
from dist_train.host.text_files import read_text

_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’"}
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:\s*=\s*|\s+(?!--|#)|(?=\s)|$)")
_PATHS = ("workdir", "init_from", "to", "task", "flagfile", "code", "requirements", "ssh_config")
_BARE_VALUE_END = re.compile(r"\s+(?:#|--[A-Za-z])|$")


def expand(arguments: Sequence[str], within: tuple[str, ...] = ()) -> list[str]:
    """Replaces each `--flagfile` with the flags in its file."""
    expanded: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        name, has_value, path = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            expanded.append(argument)
            continue
        path = os.path.expanduser(path if has_value else next(remaining, ""))
        beside = os.path.join(os.path.dirname(within[-1]), path) if within else path
        path = os.path.abspath(beside if os.path.exists(beside) else path)
        if path in within:
            raise UsageError(f"The flag file {path} includes itself. Remove that line.")
        expanded += expand(read(path), (*within, path))
    return expanded


def read(path: str) -> list[str]:
    flags = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", read_text(path, "The flag file")), 1):
        rest = re.sub(r"\s+\\$", "", line.strip())  # As pasted from a shell command.
        while rest and not rest.startswith(("#", "//")):
            match = _FLAG.match(rest)
            if not match:
                raise UsageError(
                    f"{path}, line {number}: {rest!r} is not a flag. Write --name=value, or "
                    "start the line with # to make it a comment."
                )
            name, rest = match[1], rest[match.end() :]
            if match[0] == name:
                flags.append(name)
            else:
                commented = rest.startswith("#") and match[0][-1].isspace()
                value, rest = ("", "") if commented else _value(rest, f"{path}, line {number}")
                if name.lstrip("-") in _PATHS:
                    value = _with_variables(value, f"{path}, line {number}")
                flags.append(f"{name}={value}")
            rest = rest.strip()
    return flags


def _value(text: str, where: str) -> tuple[str, str]:
    """Splits a value from the rest of its line. Backslashes are kept, for Windows paths."""
    key = re.match(r"\w+=", text)  # As in --set=name="some text".
    for start in (0, *([key.end()] if key else ())):
        closing = _QUOTES.get(text[start : start + 1])
        end = text.find(closing, start + 1) if closing else -1
        if closing and end < 0:
            raise UsageError(f"{where}: a quote is opened and never closed. Close or remove it.")
        if end > 0 and not text[end + 1 : end + 2].strip():
            return text[:start] + text[start + 1 : end], text[end + 1 :]
    bare = _BARE_VALUE_END.search(text)
    assert bare
    if text[: bare.start()].endswith("\\"):
        raise UsageError(f"{where}: the value ends in a backslash. Remove it, or quote the value.")
    return text[: bare.start()], text[bare.start() :]


def _with_variables(path: str, where: str) -> str:
    expanded = os.path.expandvars(path)
    if unset := re.search(r"\$\{?([A-Za-z_]\w*)", expanded):
        raise UsageError(
            f"{where}: the variable {unset[1]} is not set. Set it, or write the path out."
        )
    return expanded
