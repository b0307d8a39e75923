"""Keeps local copies of remote files, and small facts about files, in the user's cache folder."""

import hashlib
import os

import filelock

from dist_train.storage import files


def cache_path(kind: str, path: str) -> str:
    """Returns a place in the cache for this version of a file. A changed file gets another."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    key = hashlib.sha256(repr((path, files.version(path))).encode()).hexdigest()[:32]
    return os.path.join(home, "dist_train", kind, key)


def cached(path: str) -> str:
    """Returns a local copy of a remote file, which is downloaded once on each machine."""
    copy = cache_path("downloads", path)
    os.makedirs(os.path.dirname(copy), exist_ok=True)
    with filelock.FileLock(f"{copy}.lock"):
        if not os.path.exists(copy):
            with files.replacing(copy) as partial, open(partial, "wb") as file:
                file.writelines(files.chunks(path))
    return copy
