"""Runs a module of an unpacked bundle, in an environment with the bundle's packages.

Usage: python bootstrap.py [MODULE ARGUMENT...]

This is the first thing to run on another machine. It uses the standard library alone, and
works from Python 3.8 on, since a TPU VM's own Python is older than dist_train needs.
"""

import fcntl
import glob
import hashlib
import os
import re
import shutil
import subprocess
import sys

BAD_INPUT = 2


def run(*command: str, folder: str) -> None:
    if subprocess.call(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, cwd=folder):
        print(f"error: setting up the environment failed at: {' '.join(command)}", file=sys.stderr)
        sys.exit(BAD_INPUT)


def environment_for(bundle: str) -> str:
    """Returns the interpreter of an environment with the bundle's requirements.

    The environment is made once on each machine.
    """
    requirements = os.path.join(bundle, "requirements.txt")
    if not os.path.exists(requirements):
        return sys.executable
    with open(requirements, "rb") as file:
        listed = file.read()
    has_gpu = shutil.which("nvidia-smi") and re.search(rb"(?m)^tensorflow\s*[=<>~]", listed)
    cuda = ["tensorflow[and-cuda]"] if has_gpu else []
    key = hashlib.sha256(listed + repr((sys.version, cuda)).encode()).hexdigest()[:16]
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    home = os.path.join(cache, "dist_train", "environments", key)
    python, ready = os.path.join(home, "bin", "python"), os.path.join(home, "ready")
    os.makedirs(os.path.dirname(home), exist_ok=True)
    with open(home + ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(ready):
            shutil.rmtree(home, ignore_errors=True)
            code = os.path.join(bundle, "code")
            if sys.version_info[:2] >= (3, 11):  # noqa: UP036
                run(sys.executable, "-m", "venv", home, folder=code)
            else:
                tools = home + ".tools"
                run(
                    sys.executable,
                    "-m",
                    "pip",
                    "install",
                    "-qU",
                    "--target",
                    tools,
                    "uv",
                    folder=code,
                )
                run(
                    os.path.join(tools, "bin", "uv"),
                    "venv",
                    "--seed",
                    "--python",
                    "3.11",
                    home,
                    folder=code,
                )
            pip = python, "-m", "pip", "--quiet"
            run(*pip, "install", "-r", requirements, *cuda, folder=code)
            # A package that needs `tensorflow`, as KerasHub does, has written it over the TPU's.
            tpu = re.search(rb"(?m)^tensorflow-tpu\S*", listed)
            if tpu and glob.glob(f"{home}/lib/*/site-packages/tensorflow-[0-9]*.dist-info"):
                run(*pip, "uninstall", "--yes", "tensorflow", folder=code)
                run(*pip, "install", "--force-reinstall", "--no-deps", tpu[0].decode(), folder=code)
            open(ready, "w").close()
    return python


def main() -> None:
    bundle = os.path.dirname(os.path.abspath(__file__))
    python = environment_for(bundle)
    paths = [os.path.join(bundle, "lib"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if os.path.exists(os.path.join(bundle, "commit.txt")):
        with open(os.path.join(bundle, "commit.txt")) as file:
            os.environ["DIST_TRAIN_COMMIT"] = file.read()
    os.chdir(os.path.join(bundle, "code"))
    if sys.argv[1:]:
        os.execv(python, [python, "-m", *sys.argv[1:]])


if __name__ == "__main__":
    main()
