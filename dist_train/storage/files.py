"""The file layer under every workdir: the local disk, `gs://` or `s3://`.

Errors keep their kind. An absent file raises `FileNotFoundError`, a forbidden one
`PermissionError`, and a store that does not answer `UnavailableError`. No other error is ever
taken for absence. Local paths use the standard library, so that commands which only look at a run
do not have to import TensorFlow.
"""

import contextlib
import errno
import glob
import json
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from dist_train.errors import DamagedError, StorageError, UnavailableError
from dist_train.storage import s3

_CHUNK = 2**22


def is_remote(path: str) -> bool:
    return "://" in path


def absolute(path: str) -> str:
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def join(*parts: str) -> str:
    return posixpath.join(*parts)


@contextlib.contextmanager
def tensorflow_errors(path: str) -> Iterator[Any]:
    """Yields TensorFlow's file system, and turns its errors into Python's."""
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        message = re.sub(r"\{\{.*?\}\} |\s*\[Op:.*", "", error.message)
        if isinstance(error, tf.errors.NotFoundError):
            raise FileNotFoundError(message) from None
        if isinstance(error, tf.errors.PermissionDeniedError | tf.errors.UnauthenticatedError):
            raise PermissionError(message) from None
        kinds = tf.errors
        passing = kinds.UnavailableError | kinds.AbortedError | kinds.DeadlineExceededError
        if is_remote(path) and isinstance(error, passing):  # The client has retried already.
            raise UnavailableError(
                f"{path} is not answering: {message[-300:]} Nothing is lost. Try again later."
            ) from None
        raise OSError(message) from None


def _remote(path: str) -> contextlib.AbstractContextManager[Any]:
    """Opens the client for a URL. Each has the methods of `tf.io.gfile` that are used here."""
    return s3.client(path) if is_s3(path) else tensorflow_errors(path)


def is_s3(path: str) -> bool:
    """Returns whether a path is on S3, which TensorFlow cannot read or write by itself."""
    return path.startswith("s3://")


@contextlib.contextmanager
def staged(folder: str) -> Iterator[str]:
    """Yields a folder for TensorFlow to write in, whose files are in `folder` after the block."""
    with (
        tempfile.TemporaryDirectory() if is_s3(folder) else contextlib.nullcontext(folder) as local
    ):
        with tensorflow_errors(folder):
            yield local
        for parent, _, names in os.walk(local) if is_s3(folder) else ():
            for source in (os.path.join(parent, name) for name in names):
                with _remote(folder) as store:
                    store.copy(source, join(folder, os.path.relpath(source, local)), overwrite=True)


@contextlib.contextmanager
def local_copies(paths: Sequence[str]) -> Iterator[list[str]]:
    """Yields the files in one local folder with a plain name, which TensorFlow's patterns need."""
    is_plain = not set(tempfile.gettempdir()) & set("*?[\\")
    with tempfile.TemporaryDirectory(dir=None if is_plain else "/tmp") as folder:
        copies = [os.path.join(folder, path.rpartition("/")[2]) for path in paths]
        for source, target in zip(paths, copies, strict=True):
            if is_remote(source):
                with open(target, "wb") as file:
                    file.writelines(chunks(source))
            else:
                os.symlink(source, target)
        yield copies


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Gives an `OSError` a message with its cause and its fix."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        fix = "Check the path and the store"
        if isinstance(error, PermissionError):
            fix = "Get permission for it"
        elif error.errno in (errno.ENOSPC, errno.EDQUOT) or not is_remote(path):
            fix = "Free some space or fix the access"
        raise StorageError(
            f"Could not {action} {path}: {error}. Earlier checkpoints are whole. {fix}, and run "
            "again to resume."
        ) from None


def exists(path: str) -> bool:
    try:
        if is_remote(path):
            with _remote(path) as gfile:
                return bool(gfile.exists(path))
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def version(path: str) -> tuple[int, int]:
    """Returns a file's size, and the time of its last change in nanoseconds."""
    if not is_remote(path):
        return (local := os.stat(path)).st_size, local.st_mtime_ns
    with _remote(path) as gfile:
        return (found := gfile.stat(path)).length, found.mtime_nsec


def matching(pattern: str) -> list[str]:
    """Returns the paths that match a shell pattern, sorted."""
    if not is_remote(pattern):
        return sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    with contextlib.suppress(FileNotFoundError), _remote(pattern) as gfile:
        return sorted(gfile.glob(pattern))
    return []


def makedirs(path: str) -> None:
    if not is_remote(path):
        os.makedirs(path, exist_ok=True)
    elif not _is_bucket(path):
        with tensorflow_errors(path) as gfile:
            gfile.makedirs(path)


def listdir(path: str) -> list[str]:
    """Returns the names in a directory, sorted. A missing directory has none."""
    if not is_remote(path):
        try:
            return sorted(os.listdir(path))
        except (FileNotFoundError, NotADirectoryError):
            return []
    for _ in range(3):
        with contextlib.suppress(FileNotFoundError), _remote(path) as gfile:
            return sorted(name.rstrip("/") for name in gfile.listdir(path))
        if is_s3(path):
            return []
        # TensorFlow's listing calls every failure "not found". `stat` tells them apart.
        try:
            with tensorflow_errors(path) as gfile:
                if not gfile.stat(path).is_directory:
                    return []
        except FileNotFoundError:
            return []
    raise UnavailableError(f"{path} is there but cannot be listed. Nothing is lost. Try again.")


def remove_tree(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not is_remote(path):
            shutil.rmtree(path)
            return
        with _remote(path) as gfile:
            gfile.rmtree(path)


def remove_empty_folder(path: str) -> None:
    if not _is_bucket(path):
        remove_tree(path)
    else:
        remove(f"{path}/")  # The placeholder that other tools make for a folder.


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not is_remote(path):
            os.remove(path)
            return
        with _remote(path) as gfile:
            gfile.remove(path)


def chunks(path: str) -> Iterator[bytes]:
    """Yields a file's content, read to its end and not to a size that may have been cached."""
    with contextlib.ExitStack() as stack:
        opener = stack.enter_context(_remote(path)).GFile if is_remote(path) else open
        file = stack.enter_context(opener(path, "rb"))
        while len(chunk := file.read(_CHUNK)) == _CHUNK:
            yield chunk
        yield chunk


def read(path: str) -> bytes:
    if is_s3(path):
        with s3.client(path) as store:
            return store.read(path)
    return b"".join(chunks(path))


def append(path: str, content: bytes) -> None:
    """Appends to a file. On an object store, that sends the whole file again."""
    if not is_remote(path):
        with open(path, "ab") as file:
            file.write(content)
    else:
        write(path, (read(path) if exists(path) else b"") + content)


def touch(path: str) -> None:
    """Makes an empty file, with no temporary one beside it that a crash could leave."""
    (write if is_remote(path) else append)(path, b"")


def write(path: str, content: bytes, durable: bool = True) -> None:
    """Replaces a file in one step: a reader, or a crash, finds the old content or the new."""
    partial = path if _is_bucket(path) else f"{path}.{uuid.uuid4().hex[:8]}.partial"
    try:
        if is_remote(path):
            with _remote(path) as gfile:
                with gfile.GFile(partial, "wb") as file:
                    file.write(content)
                if partial != path:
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
        if partial != path:
            with contextlib.suppress(OSError):
                remove(partial)
        raise


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yields a local path with the same file name, whose content becomes `path` at the end."""
    folder, _, name = path.rpartition("/")
    makedirs(folder or "/")
    beside = None if is_remote(path) else folder or "/"
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside) as scratch:
        yield os.path.join(scratch, name)
        if beside:
            os.replace(os.path.join(scratch, name), path)
        else:
            with _remote(path) as gfile:
                gfile.copy(os.path.join(scratch, name), path, overwrite=True)


def sync(path: str) -> None:
    """Waits until a file or directory would outlast a power cut. Object stores always do."""
    if not is_remote(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_json(path: str) -> Any:
    """Returns a JSON file's content, or `None` if there is no such file."""
    with explained("read", path):
        try:
            content = read(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
    try:
        return json.loads(content)
    except ValueError as error:
        raise DamagedError(
            f"{path} is damaged ({error}). Restore it from a copy, or move it away."
        ) from None


def write_json(path: str, value: object, durable: bool = True) -> None:
    write(path, (json.dumps(value, indent=2) + "\n").encode(), durable)


def _is_bucket(path: str) -> bool:
    """Returns whether a path is in an object store, which has atomic uploads and no folders."""
    return path.startswith(("gs://", "s3://"))
