"""Messages for the person at the terminal. They go to stderr, above any progress bar."""

import os
import sys
from typing import TextIO

from tqdm import tqdm

from dist_train.host import secrets


def say(message: str, stream: TextIO | None = None) -> None:
    """Prints a message without secrets. A closed pipe or terminal does not end the run."""
    stream = stream or sys.stderr
    try:
        tqdm.write(secrets.redacted(message), file=stream)
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def warn(message: str) -> None:
    say(f"warning: {message}")
