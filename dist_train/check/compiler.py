"""The TPU compiler's environment, and the chips that it can compile for."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, Self

from dist_train import console
from dist_train.errors import Error, UsageError

# tpu_compiler.py uses private parts of JAX, so the versions are exact.
_PACKAGES = ("jax==0.10.2", "jaxlib==0.10.2", "libtpu==0.0.42.1", "requests")
# By generation: a small topology, its accelerator type, the memory of one TensorFlow device in
# GiB, and how many of the units in a type's name make one such device.
_CHIPS = {
    "v2": ("v2:2x2", "v2-8", 8, 1),
    "v3": ("v3:2x2", "v3-8", 16, 1),
    "v4": ("v4:2x2x1", "v4-8", 32, 2),
    "v5e": ("v5e:2x2", "v5litepod-4", 16, 1),
    "v5p": ("v5p:2x2x1", "v5p-8", 95, 2),
    "v6e": ("v6e:2x2", "v6e-4", 32, 1),
}


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    topology: str
    accelerator_type: str
    memory: int
    replicas: int
    is_pod: bool

    @classmethod
    def parse(cls, name: str) -> Self:
        match = re.fullmatch(r"(\w+)-([1-9]\d*)", name.replace("v5litepod", "v5e"))
        if not match or match[1] not in _CHIPS:
            raise UsageError(
                f"--target={name} is not a TPU. Write v5e-8 or the like, with {', '.join(_CHIPS)}."
            )
        topology, kind, gibibytes, per_device = _CHIPS[match[1]]
        units = int(match[2])
        return cls(name, topology, kind, gibibytes * 2**30, max(1, units // per_device), units > 8)


def _home() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("DIST_TRAIN_TPU_COMPILER") or os.path.join(
        cache, "dist_train", "tpu-compiler"
    )


def _python() -> str:
    return os.path.join(_home(), "bin", "python")


def is_installed() -> bool:
    return os.path.exists(os.path.join(_home(), "-".join(_PACKAGES[:3])))


def install() -> None:
    if not is_installed():
        console.say(f"Installing the TPU compiler in {_home()}.")
        for command in (
            [sys.executable, "-m", "venv", _home()],
            [_python(), "-m", "pip", "install", "--quiet", *_PACKAGES],
        ):
            if subprocess.call(command):
                raise Error(
                    f"`{' '.join(command)}` failed. The TPU compiler needs Linux on x86-64."
                )
        open(os.path.join(_home(), "-".join(_PACKAGES[:3])), "w").close()
    console.say("The TPU compiler is ready.")


def _without_network() -> list[str]:
    """A prefix that leaves a command no network at all, where the system allows it."""
    for flags in ("--net", "-rn") if shutil.which("unshare") else ():
        if not subprocess.call(["unshare", flags, "true"], stderr=subprocess.DEVNULL):
            return ["unshare", flags]
    return []


@contextlib.contextmanager
def started(target: Target) -> Iterator[Callable[[str], dict[str, Any]]]:
    """Yields a function from StableHLO to the program's `bytes`, or the compiler's `error`."""
    script = os.path.join(os.path.dirname(__file__), "tpu_compiler.py")
    with tempfile.TemporaryDirectory() as folder, open(os.path.join(folder, "log"), "w+") as log:
        environment = {
            n: v for n, v in os.environ.items() if not n.startswith(("TPU_", "JAX_"))
        } | {
            # With these three, libtpu has nothing to ask the cloud's metadata server.
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_ACCELERATOR_TYPE": target.accelerator_type,
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_LOG_DIR": folder,
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
            "JAX_PLATFORMS": "cpu",
        }
        command = [*_without_network(), _python(), "-I", script, target.topology]
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            text=True,
        ) as child:

            def compile_program(program: str) -> dict[str, Any]:
                assert child.stdin and child.stdout
                path = os.path.join(folder, "program.mlir")
                with open(path, "w", encoding="utf-8") as file:
                    file.write(program)
                with contextlib.suppress(BrokenPipeError):
                    os.write(child.stdin.fileno(), os.fsencode(path) + b"\n")
                if answer := child.stdout.readline():
                    return dict(json.loads(answer))
                log.seek(0)
                raise Error(f"The TPU compiler crashed:\n{log.read()[-2000:]}")

            yield compile_program
