"""The absl flags that a user's program defines for itself, which a run records like parameters."""

import re
import sys
from collections.abc import Collection, Mapping

from absl import flags

from dist_train.errors import UsageError
from dist_train.host import secrets, user_code

_settings: set[str] = set()


def record_all_but(settings: Collection[str]) -> None:
    """Makes `recorded` report the program's flags, other than those named like `settings`."""
    _settings.update(settings)


def recorded() -> dict[str, list[str]]:
    """Returns each flag's value as it would be typed. A repeated flag has several."""
    found = {}
    for name, flag in _of_program().items():
        if flag.boolean and flag.value is not None:
            typed = [str(flag.value).lower()]
        else:
            line = flag.serialize() if flag.serializer else ""
            typed = re.split(f"(?:^|\n)--{re.escape(name)}=", line)[1:]
        if not secrets.is_secret_name(name) and not any(secrets.is_secret(name, t) for t in typed):
            found[name] = typed
    return found


def is_defined(name: str) -> bool:
    return name in _of_program()


def restore(stored: Mapping[str, list[str]]) -> None:
    """Parses flags again, as `recorded` gave them. One that no longer exists is left out."""
    for name, flag in _of_program().items():
        if name in stored:
            flag.unparse()
            try:
                for text in stored[name]:
                    flag.parse(text)
            except flags.Error as error:
                raise UsageError(f"The program's {error}") from None


def differences(before: Mapping[str, list[str]], now: Mapping[str, list[str]]) -> list[str]:
    def show(typed: list[str]) -> str:
        return ", ".join(typed) or "unset"

    changed = (name for name in now if before.get(name, now[name]) != now[name])
    return [f"--{name}: {show(before[name])} before, {show(now[name])} now" for name in changed]


def _of_program() -> dict[str, flags.Flag]:
    """Returns the flags of the user's modules, if the program takes its config from flags."""
    found: dict[str, flags.Flag] = {}
    for name, defined in flags.FLAGS.flags_by_module_dict().items() if _settings else ():
        module = sys.modules.get(name, sys.modules["__main__"])  # That one goes by its file's path.
        if user_code.is_users(module):
            found |= {flag.name: flag for flag in defined if flag.name not in _settings}
    return found
