"""Reads a user's text file."""

import re

from dist_train.host.text_files import read_text


def read_lines(path: str) -> list[str]:
    """Returns the lines that are not blank."""
    return [line for line in re.split("[\r\n]", read_text(path, "The text file")) if line.strip()]
