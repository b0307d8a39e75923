"""Reads a text file that a person has saved."""

import os

import charset_normalizer

from dist_train.errors import UsageError


def read_text(path: str, role: str) -> str:
    """Returns the text of a UTF-8 or UTF-16 file. `role` names the file in an error."""
    try:
        # Other encodings could only be guessed, and a wrong guess would change the text.
        found = charset_normalizer.from_path(
            os.path.expanduser(path), cp_isolation=["utf_8", "utf_16"], threshold=float("inf")
        ).best()
    except OSError as error:
        raise UsageError(f"{role} {path} cannot be read: {error.strerror}.") from None
    if found is None or "\0" in str(found):
        raise UsageError(f"{role} {path} is not UTF-8 text. Save it as UTF-8.")
    return str(found).replace("\ufeff", "").removesuffix("\x1a")
