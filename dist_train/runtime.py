"""Process-wide settings that TensorFlow's speed depends on. The user's own always win.

They also apply to the user's own code, so none of them may choose a kernel or change a result.
"""

import contextlib
import ctypes
import functools
import gc
import os
import platform
import sys
import tempfile
from collections.abc import Iterator

from dist_train.errors import UsageError

_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4
_FROZEN_BY_PYTHON = 10_000  # Python 3.12 starts with a few hundred frozen objects.


def set_default_environment() -> None:
    """Sets the variables that TensorFlow reads on import, where they are unset."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # A cached size or absence would hide what another process has just written to gs://.
    os.environ.setdefault("GCS_STAT_CACHE_MAX_AGE", "0")


def divide_cores(replicas: int) -> int:
    """Asks for a thread pool per logical CPU. Returns their size, or 0 for TensorFlow's own.

    In one shared pool, every replica splits every op over all the cores, and they get in each
    other's way. It has to happen before TensorFlow's runtime starts.
    """
    if "TF_NUM_INTRAOP_THREADS" in os.environ:
        return 0
    if os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1") != "1":
        return 0
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, cores // replicas)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@functools.cache
def tune_allocator() -> None:
    """Makes glibc reuse large blocks.

    By default it maps each large tensor afresh, and every update pays a page fault for
    every page of every gradient.
    """
    libc = _glibc()
    chosen = any(name.startswith("MALLOC_") for name in os.environ)
    if libc is None or chosen or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    # Threads' arenas give back a heap as soon as it is empty, unless it counts as padding.
    libc.mallopt(_M_TOP_PAD, 64 * 2**20)


def release_memory() -> None:
    """Hands free pages back to the system, as between one model and the next."""
    if libc := _glibc():
        libc.malloc_trim(0)


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Spaces out Python's garbage collections, for work that makes many objects and keeps them.

    Importing TensorFlow and tracing a graph both do, and each full collection walks every object.
    """
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], 100_000))
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextlib.contextmanager
def collecting_only_new() -> Iterator[None]:
    """Keeps the objects that exist now out of the garbage collections in the block.

    A full collection would walk all of TensorFlow's modules, which takes a quarter of a second.
    """
    is_frozen = gc.get_freeze_count() > _FROZEN_BY_PYTHON
    if not is_frozen:
        gc.freeze()
    try:
        yield
    finally:
        if not is_frozen:
            gc.unfreeze()


@contextlib.contextmanager
def quiet_start() -> Iterator[None]:
    """Holds back what native code prints while it loads, and shows it only on failure.

    These lines come before TensorFlow's logging is set up, so no log level hides them.
    """
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") in ("0", "1"):
        yield
        return
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile() as held, collecting_rarely():
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(saved, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(saved, 2)
            os.close(saved)


def prepare_for_tpu(tpu: str) -> None:
    """Points TensorFlow at libtpu. It has to happen before TensorFlow is imported."""
    if tpu != "local":
        # A pod's chips belong to the servers on its hosts, not to the process that drives them.
        os.environ.setdefault("TPU_LOAD_LIBRARY", "0")
        return
    try:
        import libtpu
    except ImportError:
        return  # Making the strategy reports the missing TPU.
    os.environ.setdefault("NEXT_PLUGGABLE_DEVICE_USE_C_API", "true")
    os.environ.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", libtpu.get_library_path())


def prepare_for_tpu_in_time(tpu: str) -> None:
    """Calls `prepare_for_tpu`, and raises if TensorFlow has been imported without its settings."""
    before = set(os.environ)
    prepare_for_tpu(tpu)
    if "tensorflow" in sys.modules and set(os.environ) != before:
        raise UsageError(
            "It is too late to prepare the TPU, since TensorFlow has been imported. Start the "
            f"program with `dist-train exec --tpu={tpu} -- python ...`, or call "
            f'dist_train.runtime.prepare_for_tpu("{tpu}") before importing TensorFlow or Keras.'
        )


def holds_local_tpu() -> bool:
    """Returns whether importing TensorFlow takes this host's chips for this process."""
    return "NEXT_PLUGGABLE_DEVICE_USE_C_API" in os.environ
