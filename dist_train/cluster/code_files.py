"""Chooses the files of the user's that a launch sends."""

import fnmatch
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence

from dist_train.cluster.process import PACKAGE
from dist_train.errors import UsageError
from dist_train.host import secrets

# These mark whole folders, as an environment or a workdir.
_NOT_CODE = {"pyvenv.cfg", "run.json", "sweep.json", "program.json", "launch.json"}


def chosen(root: str, patterns: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the files to send, and those left out that the code might have needed.

    Python's sources and what git tracks are sent, unless their names tell of a secret. Anything
    else has to match one of `patterns`, or lie in a folder that does.
    """
    tracked, known = _in_git(root, "--cached"), _in_git(root, "--cached", "--others")
    candidates = [
        n for n in visible(root) if not os.path.realpath(f"{root}/{n}").startswith(f"{PACKAGE}/")
    ]
    candidates = [name for name in candidates if not known or _is_among(name, known)]
    sent = {name for name in candidates if name.endswith(".py") or _is_among(name, tracked)}
    sent = {name for name in sent if not secrets.is_secret_file(name)}
    for pattern in map(os.path.normpath, patterns):
        found = {name for name in _walk(root, hides=False) if _matches(name, pattern)}
        if not found:
            raise UsageError(f"--include={pattern} matches no file in {os.path.normpath(root)}.")
        sent |= found
    return sorted(sent), sorted(set(candidates) - sent - {"requirements.txt"})


def visible(root: str) -> Iterator[str]:
    """Yields the files under `root`, without hidden ones, bytecode, environments and workdirs."""
    return _walk(root, hides=True)


def _walk(root: str, hides: bool) -> Iterator[str]:
    def shown(names: list[str]) -> list[str]:
        return [n for n in names if n != "__pycache__" and not (hides and n.startswith("."))]

    for folder, subfolders, names in os.walk(root):
        is_code = folder == root or not _NOT_CODE & set(names)
        subfolders[:] = shown(subfolders) if is_code else []
        paths = (os.path.join(folder, name) for name in shown(names) if is_code)
        yield from (os.path.relpath(path, root) for path in paths if os.path.isfile(path))


def _matches(name: str, pattern: str) -> bool:
    """Matches a file against a pattern. As in a shell, a hidden file needs an explicit dot."""
    if "/." in f"/{name}" and "/." not in f"/{pattern}":
        return False
    return fnmatch.fnmatch(name, pattern) or fnmatch.fnmatch(name, f"{pattern}/*")


def _in_git(root: str, *which: str) -> set[str]:
    if not shutil.which("git"):
        return set()
    query = ["git", "ls-files", *which, "--exclude-standard", "-z"]
    listed = subprocess.run(query, cwd=root, capture_output=True, check=False).stdout
    return {os.fsdecode(name).rstrip("/") for name in listed.split(b"\0") if name}


def _is_among(name: str, listed: set[str]) -> bool:
    """Returns whether git lists a file, or for a source, a submodule that holds it."""
    parts = name.split("/")
    folders = ("/".join(parts[:n]) for n in range(1, len(parts)))
    return name in listed or (name.endswith(".py") and not listed.isdisjoint(folders))
