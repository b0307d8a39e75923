"""Reads a user's text file."""

import codecs
import os

from dist_train.errors import UsageError


def read_lines(path: str) -> list[bytes]:
    """The lines that are not blank, in UTF-8."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read()
    except OSError as error:
        raise UsageError(
            f"text={path} cannot be read: {error.strerror}. Name a text file."
        ) from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16").encode()
    return [line for line in content.removeprefix(codecs.BOM_UTF8).splitlines() if line.strip()]
