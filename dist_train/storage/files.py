"""The file layer under every workdir: the local disk, or a URL such as `gs://`.

Local paths use the standard library, so that commands which only look at a run do not have
to import TensorFlow.
"""

import contextlib
import json
import os
import posixpath
import shutil
import uuid
from collections.abc import Iterator
from typing import Any


def is_remote(path: str) -> bool:
    return "://" in path


def absolute(path: str) -> str:
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def join(*parts: str) -> str:
    return posixpath.join(*parts)


@contextlib.contextmanager
def _gfile() -> Iterator[Any]:
    """TensorFlow's file systems, with their errors turned into Python's."""
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(error.message) from None
    except tf.errors.OpError as error:
        raise OSError(error.message) from None


def exists(path: str) -> bool:
    if not is_remote(path):
        return os.path.exists(path)
    with _gfile() as gfile:
        return bool(gfile.exists(path))


def makedirs(path: str) -> None:
    if not is_remote(path):
        os.makedirs(path, exist_ok=True)
        return
    with _gfile() as gfile:
        gfile.makedirs(path)


def listdir(path: str) -> list[str]:
    """The names in a directory, sorted. A missing directory has none."""
    try:
        if not is_remote(path):
            return sorted(os.listdir(path))
        with _gfile() as gfile:
            return sorted(name.rstrip("/") for name in gfile.listdir(path))
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove_tree(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not is_remote(path):
            shutil.rmtree(path)
            return
        with _gfile() as gfile:
            gfile.rmtree(path)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not is_remote(path):
            os.remove(path)
            return
        with _gfile() as gfile:
            gfile.remove(path)


def read(path: str) -> bytes:
    if not is_remote(path):
        with open(path, "rb") as file:
            return file.read()
    with _gfile() as gfile, gfile.GFile(path, "rb") as file:
        return bytes(file.read())


def append(path: str, content: bytes) -> None:
    if not is_remote(path):
        with open(path, "ab") as file:
            file.write(content)
        return
    with _gfile() as gfile, gfile.GFile(path, "ab") as file:
        file.write(content)


def write(path: str, content: bytes, durable: bool = True) -> None:
    """Replaces a file in one step: a reader, or a crash, finds the old content or the new."""
    partial = f"{path}.{uuid.uuid4().hex[:8]}.partial"
    try:
        if is_remote(path):
            with _gfile() as gfile:
                with gfile.GFile(partial, "wb") as file:
                    file.write(content)
                gfile.rename(partial, path, overwrite=True)
            return
        with open(partial, "wb") as file:
            file.write(content)
        if durable:
            sync(partial)
        os.replace(partial, path)
        if durable:
            sync(os.path.dirname(path) or ".")
    except OSError:
        with contextlib.suppress(OSError):
            remove(partial)
        raise


def sync(path: str) -> None:
    """Waits until a file or directory would outlast a power cut. Object stores always do."""
    if not is_remote(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_json(path: str) -> Any:
    """A JSON file's content, or `None` if there is no such file."""
    try:
        return json.loads(read(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def write_json(path: str, value: Any, durable: bool = True) -> None:
    write(path, (json.dumps(value, indent=2) + "\n").encode(), durable)
