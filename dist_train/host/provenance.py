"""What a run was made with: the libraries' versions, and the commit of the task's code."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import subprocess

COMMIT_VARIABLE = "DIST_TRAIN_COMMIT"  # For code that a launch has sent without its repository.
_LIBRARIES = ("dist-train", "tensorflow", "tensorflow-tpu", "keras", "keras-hub", "numpy")


@functools.cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def commit(path: str | None) -> str | None:
    """Returns the commit that a file or folder is in, with `-dirty` after edits.

    `None` outside git.
    """
    if not path or not os.path.exists(path):
        return None
    folder, name = (path, ".") if os.path.isdir(path) else os.path.split(os.path.abspath(path))

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", folder, *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=10, check=True
        ).stdout

    try:
        git("ls-files", "--error-unmatch", "--", name)  # A package may merely lie in a checkout.
        edited = git("status", "--porcelain", "--untracked-files=no")
        return git("rev-parse", "HEAD").strip() + ("-dirty" if edited else "")
    except (OSError, subprocess.SubprocessError):
        return os.environ.get(COMMIT_VARIABLE)
