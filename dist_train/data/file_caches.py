"""Clears the lock that a killed run leaves on the file of `Dataset.cache(path)`."""

import atexit
import contextlib
import functools
import glob
import os

import filelock


@functools.cache
def claim(path: str) -> None:
    """Marks a cache as this process's. A mark that nobody holds shows that its maker was killed.

    Without such a mark, TensorFlow's lock may be another program's, and is left alone.
    """
    mark = f"{path}.dist-train"
    if "://" in path or os.path.exists(f"{path}.index"):  # It is remote, or whole already.
        return
    was_marked, lock = os.path.exists(mark), filelock.FileLock(mark, thread_local=False)
    with contextlib.suppress(OSError):  # Another run has it, or TensorFlow has an error to report.
        lock.acquire(timeout=0)
        atexit.register(_release, lock)
        for stale in glob.glob(f"{glob.escape(path)}_*.lockfile") if was_marked else ():
            os.remove(stale)


def _release(lock: filelock.BaseFileLock) -> None:
    with contextlib.suppress(OSError):
        os.remove(lock.lock_file)
