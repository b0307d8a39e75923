"""Turns dataclass fields into absl flags, and a command line into the values that it gives."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from absl import flags

from dist_train.cli import flagfile
from dist_train.errors import UsageError, suggest
from dist_train.settings import SettingKind, as_flag


@dataclasses.dataclass(frozen=True)
class Option:
    """One flag. Without a `kind` it takes text, and may be repeated."""

    help: str
    kind: SettingKind | None = None
    default: object = None


def text(help: str, default: str | None = None) -> Option:
    return Option(help, SettingKind(str), default)


def switch(help: str) -> Option:
    return Option(help, SettingKind(bool), False)


def of_fields(settings: type, only: Iterable[str] | None = None) -> dict[str, Option]:
    return {
        field.name: Option(
            field.metadata["help"], field.metadata.get("kind"), field.default or None
        )
        for field in dataclasses.fields(settings)
        if only is None or field.name in only
    }


def define(options: Mapping[str, Option]) -> flags.FlagValues:
    values = flags.FlagValues()
    for name, option in options.items():
        if option.kind is None:
            flags.DEFINE_multi_string(
                name, None, f"{option.help}. May be repeated", flag_values=values
            )
            continue
        flags.DEFINE_flag(as_flag(name, option.kind, option.default, option.help), values)
    return values


def parse(options: Mapping[str, Option], arguments: Sequence[str]) -> dict[str, Any]:
    """Returns the flags that `arguments` gives, and no defaults."""
    values, expanded = define(options), flagfile.expand(arguments)
    _check_values(options, expanded)
    takes_one = "workdir" in options and options["workdir"].kind
    if takes_one and len({each for each in arguments if each.startswith("--workdir=")}) > 1:
        raise UsageError("--workdir is given twice. Give one.")
    try:
        stray = values(["dist-train", *expanded])[1:]
    except flags.UnrecognizedFlagError as error:
        raise UsageError(
            f"Unknown flag --{error.flagname}. {suggest(error.flagname, options)}"
        ) from None
    except flags.Error as error:
        raise UsageError(str(error.__cause__ or error.__context__ or error)) from None
    if len(stray) == 1 and "folder" in options and not values["folder"].present:
        values["folder"].parse(stray.pop())
    if stray:
        more = ", and a script goes after --" if stray[0].endswith(".py") else ""
        raise UsageError(f"Unexpected argument {stray[0]!r}. Flags are written --name=value{more}.")
    return {name: values[name].value for name in options if values[name].present}


def divide(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns a command's own flags, and what follows the first `--`."""
    at = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:at], arguments[at + 1 :]


def _check_values(options: Mapping[str, Option], arguments: Sequence[str]) -> None:
    """Refuses a flag that has no value, as happens when a shell variable is unset.

    Without this, such a flag would take the next flag as its value.
    """
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        option = options.get(argument[2:]) if argument.startswith("--") else None
        takes_value = option is not None and not (option.kind and option.kind.holds is bool)
        swallows = takes_value and following.lstrip("-").partition("=")[0] in options
        if argument == "--workdir=" or (swallows and following.startswith("--")):
            raise UsageError(f"{argument.rstrip('=')} has no value. Give it one, or leave it out.")


def describe(options: Mapping[str, Option]) -> str:
    lines = []
    for name, option in options.items():
        kind = option.kind
        notes = (
            ["repeatable"] if kind is None else [" | ".join(kind.words)] if not kind.holds else []
        )
        notes += [f"default: {option.default}"] if option.default else []
        about = option.help + (f" ({'; '.join(notes)})" if notes else "")
        lines.append(flags.text_wrap(about, 100, " " * 24, f"  --{name}".ljust(23) + " "))
    return "\n".join(lines)


def pairs(flag: str, texts: Iterable[str], join: bool = False) -> dict[str, str]:
    """Reads repeated `name=value` flags. A later value wins, or with `join` follows a comma."""
    found: dict[str, str] = {}
    for given in texts:
        name, has_value, value = given.partition("=")
        if not has_value or not (name := name.strip()):
            raise UsageError(f"--{flag}={given} needs a name and a value: --{flag}=name=value.")
        found[name] = f"{found[name].rstrip(',')},{value}" if join and name in found else value
    return found


def require(given: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if given.get(name) is None:
            raise UsageError(f"This command needs --{name}.")
