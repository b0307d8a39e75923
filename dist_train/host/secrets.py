"""Tells secrets from other text, so that nothing that a run writes or prints holds one."""

import itertools
import os
import re
from collections.abc import Sequence

_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|credential|(api|access|private)_?key"
    r"|(^_*|(access|api|auth|bearer|github|hf|hub|session|tracking)_)token$",
    re.IGNORECASE,
)
_NAMES_ITS_PLACE = re.compile(r"_(file|path|dir|name|env)$", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"(?<=://)([^/\s:@]*):[^/\s@]+(?=@)")
_FILE = re.compile(
    r".*\.(pem|key|p12|env)|id_(rsa|ecdsa|ed25519).*|(kaggle|token|.*service.?account.*)\.json"
)
_SHORTEST = 8  # A shorter value, such as "true", would be found in any text.
HIDDEN = "***"


def is_secret_name(name: str) -> bool:
    """Returns whether a parameter, flag or attribute of this name holds a secret.

    `pad_token` does not.
    """
    name = name.replace("-", "_")
    return bool(_NAME.search(name)) and not _NAMES_ITS_PLACE.search(name)


def is_secret_file(path: str) -> bool:
    return any(is_secret_name(part) or _FILE.fullmatch(part) for part in path.split("/"))


def redacted(text: str) -> str:
    """Removes from `text` the passwords of URLs, and the values of secret variables."""
    for name, value in os.environ.items():
        is_secret = is_secret_name(name) or name.upper().endswith("_TOKEN")
        if is_secret and len(value) >= _SHORTEST and not os.path.isabs(value):
            text = text.replace(value, HIDDEN)
    return _PASSWORD_IN_URL.sub(rf"\1:{HIDDEN}", text)


def in_arguments(arguments: Sequence[str]) -> str | None:
    """Names the first argument of a command that gives away a secret, if one does."""
    for argument, following in itertools.zip_longest(arguments, arguments[1:], fillvalue=""):
        name, is_pair, value = argument.removeprefix("--set=").lstrip("-").partition("=")
        if not is_pair and argument.startswith("-") and not following.startswith("-"):
            value = following
        if is_secret(name, value) or redacted(argument) != argument:
            return redacted(name)
    return None


def is_secret(name: str, value: object) -> bool:
    """Returns whether a named value is text that may not be recorded."""
    return (
        isinstance(value, str)
        and bool(value)
        and (is_secret_name(name) or redacted(value) != value)
    )
