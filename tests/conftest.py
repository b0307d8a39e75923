import gc
import os
import signal

import filelock
import pytest

import dist_train  # noqa: F401  # isort: skip  (It sets the environment for TensorFlow.)
import processes

from dist_train.cli.main import main
from dist_train.distribute import strategy

os.environ.pop("TF_CONFIG", None)
os.environ["CUDA_VISIBLE_DEVICES"] = ""
strategy.logical_cpus(8)
gc.freeze()  # Spares each collection a walk over TensorFlow's modules.


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps prepared data and launch records out of the user's own folders."""
    home = tmp_path_factory.mktemp("home")
    os.environ["XDG_STATE_HOME"] = str(home / "state")
    os.environ["TFDS_DATA_DIR"] = str(home / "tfds")
    os.environ["MPLCONFIGDIR"] = str(home / "matplotlib")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, checks its exit code, and returns what it printed."""

    def run(*arguments, code=0):
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            actual = main(["dist-train", *map(str, arguments)])
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        output = "".join(capsys.readouterr())
        assert actual == code, output
        return output

    return run


@pytest.fixture(scope="session")
def two_worker_result(tmp_path_factory):
    """The tensors at the end of an unbroken local run of `tasks.small` on two workers."""
    shared = (
        tmp_path_factory.getbasetemp().parent
        if os.environ.get("PYTEST_XDIST_WORKER")
        else tmp_path_factory.getbasetemp()
    )
    with filelock.FileLock(shared / "unbroken.lock"):
        if not (shared / "unbroken").exists():
            processes.run(
                "launch",
                "--workers=2",
                "--",
                "train",
                processes.SMALL,
                f"--workdir={shared / 'unbroken'}",
            )
    return processes.final_tensors(shared / "unbroken")
