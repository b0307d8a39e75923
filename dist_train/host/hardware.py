"""What can be learned about a machine and its group without TensorFlow."""

import ctypes
import importlib.metadata
import itertools
import os
import pathlib
import platform
import re
import shutil
import subprocess

from dist_train.errors import UsageError
from dist_train.host import platforms


def worker_addresses() -> list[str]:
    return platforms.cluster().addresses


def worker_count() -> int:
    """Returns the number of workers in the cluster, or 0 without one."""
    return len(worker_addresses())


def worker_index() -> int:
    return platforms.cluster().rank


def is_chief() -> bool:
    """Returns whether this process is the first worker, as a process that trains alone is.

    Your own callbacks and scripts run on every worker. Guard what should happen once with this:

    ```python
    if dt.is_chief():
        plot.savefig("curves.png")
    ```
    """
    return worker_index() == 0


def processor() -> str:
    """Names the kind of CPU, whose instructions may decide how floats are rounded."""
    path = pathlib.Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def visible_gpus() -> list[str]:
    """Lists this process's NVIDIA GPUs, as `CUDA_VISIBLE_DEVICES` would name them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        # CUDA reads the list up to its first entry that is neither an index nor a UUID.
        names = map(str.strip, listed.split(","))
        return list(itertools.takewhile(re.compile(r"\d+|(GPU|MIG)-\S+").fullmatch, names))
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    return answer.stdout.split() if answer.returncode == 0 else []


def divide_gpus(parts: int, chosen: str | None = None) -> list[str | None]:
    """Returns a `CUDA_VISIBLE_DEVICES` for each of `parts` processes, or `None` without GPUs."""
    cards = visible_gpus()
    if chosen:
        if any(int(index) >= len(cards) for index in chosen.split(",")):
            raise UsageError(f"gpus={chosen} is not a choice among this host's {len(cards)} GPUs.")
        cards = [cards[int(index)] for index in chosen.split(",")]
    if not cards:
        return [None] * parts
    if len(cards) % parts:
        raise UsageError(
            f"{len(cards)} GPUs cannot be divided equally among {parts} processes. Change "
            "their number, or choose cards with CUDA_VISIBLE_DEVICES."
        )
    each = len(cards) // parts
    return [",".join(cards[start : start + each]) for start in range(0, len(cards), each)]


def why_gpu_is_unusable(built_with_cuda: bool) -> str | None:
    """Explains why TensorFlow sees no GPU, or returns `None` if the machine shows none."""
    if not shutil.which("nvidia-smi") or not visible_gpus():
        return None
    start = "This machine has an NVIDIA GPU, but TensorFlow cannot use it:"
    if not built_with_cuda:
        return f"{start} this build has no CUDA. Replace it with the `tensorflow` package."
    installed = {(dist.name or "").lower() for dist in importlib.metadata.distributions()}
    if not any(name.startswith("nvidia-cudnn") for name in installed):
        return f'{start} the CUDA libraries are missing. Run `pip install ".[gpu]"` in a clone.'
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return f"{start} the driver's libcuda.so.1 does not load. In Docker, pass --gpus=all."
    return f"{start} the driver may be too old for its CUDA. TF_CPP_MIN_LOG_LEVEL=0 shows more."


def memory() -> int:
    """Returns the host's bytes of memory, or its container's limit if that is lower."""
    path = pathlib.Path("/sys/fs/cgroup/memory.max")
    limit = path.read_text().strip() if path.exists() else ""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(physical, int(limit)) if limit.isdigit() else physical


def peak_memory() -> int:
    """Returns this process's peak resident bytes. `getrusage` can report its parent's."""
    return _status_bytes("VmHWM")


def resident_memory() -> int:
    """Returns this process's resident bytes."""
    return _status_bytes("VmRSS")


def _status_bytes(field: str) -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))
