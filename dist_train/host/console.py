"""Messages for the person at the terminal. They go to stderr, above any progress bar."""

import sys

from tqdm import tqdm


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)
    sys.stderr.flush()


def warn(message: str) -> None:
    say(f"warning: {message}")
