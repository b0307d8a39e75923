"""Keeps XLA's programs on disk, so that a restart loads what the last start compiled."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import pathlib
import re
import shlex
import shutil

_FLAG = "--tf_xla_persistent_cache_directory"
_MOST_BYTES = 2**29


@functools.cache
def start() -> pathlib.Path | None:
    """Starts TensorFlow with XLA's disk cache on, and returns the cache's folder.

    TensorFlow reads its flags when it first lists its devices. Under absl, importing it does that.
    """
    given = os.environ.get("TF_XLA_FLAGS", "")
    folder = None if _FLAG in given else _usable_folder()
    ours = f"{_FLAG}={shlex.quote(str(folder))} --tf_xla_persistent_cache_device_types=CPU"
    os.environ["TF_XLA_FLAGS"] = f"{ours} {given}" if folder else given
    try:
        importlib.import_module("tensorflow").config.list_physical_devices()
    finally:  # A child process may run on another host, so it must not inherit the folder.
        os.environ["TF_XLA_FLAGS"] = given
    return folder


def prune() -> None:
    """Removes the oldest programs beyond the limit, and any that a power cut has cut short."""
    if not (folder := start()):
        return
    with contextlib.suppress(OSError):  # Another process is at it.
        found = [(path.stat(), path) for path in folder.parent.glob("*/*.pb")]
        total = 0
        for info, path in sorted(found, key=lambda pair: -pair[0].st_mtime):
            total += info.st_size
            if total > _MOST_BYTES or not _is_whole(path, info.st_size):
                path.unlink()


@functools.cache
def _is_whole(path: pathlib.Path, size: int) -> bool:
    """Returns whether an entry parses. TensorFlow fails on one that does not, and keeps it."""
    from google.protobuf import empty_pb2, message

    try:
        empty_pb2.Empty.FromString(path.read_bytes())
    except message.DecodeError:
        return False
    return size > 0


def _usable_folder() -> pathlib.Path | None:
    """Returns a folder for this compiler and processor, since the cache's keys name neither.

    A program that cannot be stored fails its call, so there is no cache without room for one.
    """
    names = "tensorflow", "tensorflow-cpu"
    versions = [d.version for name in names for d in importlib.metadata.distributions(name=name)]
    if not versions or versions[0].startswith("2.20."):  # It prints an error for each load.
        return None
    home = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    try:
        processor = pathlib.Path("/proc/cpuinfo").read_text()
        features = re.findall(r"^(?:flags|Features|model name)\s*:.*", processor, re.MULTILINE)
        info = versions, os.environ.get("XLA_FLAGS"), sorted(set(features))
        folder = home / "dist_train/xla" / hashlib.sha256(repr(info).encode()).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        has_room = shutil.disk_usage(folder).free > 4 * _MOST_BYTES
    except OSError:
        return None
    is_plain = not {"'", '"', "\\"} & set(str(folder))  # TensorFlow's flags have no escapes.
    return folder if has_room and is_plain and os.access(folder, os.W_OK) else None
