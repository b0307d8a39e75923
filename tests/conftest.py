import collections
import gc
import os
import shutil
import signal
import subprocess
import sys
import zlib

import filelock
import numpy as np
import pytest

import dist_train  # noqa: F401  # isort: skip  (It sets the environment for TensorFlow.)
import keras
import long_run_graph
import processes
import tensorflow as tf
from keras.src.trainers import trainer
from stand_ins import gcs, s3

from dist_train.backends import group_of
from dist_train.backends.gpu.backend import GpuBackend
from dist_train.cli.main import main
from dist_train.compat import collectives
from dist_train.distribute import strategy
from dist_train.host import signals

os.environ.pop("TF_CONFIG", None)
os.environ["CUDA_VISIBLE_DEVICES"] = ""
strategy.logical_cpus(8)
long_run_graph.make_default()
gc.set_threshold(100_000)  # Tracing makes many objects, and little garbage.
gc.freeze()  # Spares each collection a walk over TensorFlow's modules.

# These tests are about what surrounds the updates, or about commands that are short for users too.
# A long run's graph would cost them a sixth more time.
SHORT_RUNS = (
    *("cli/", "recipes/", "report/", "selftest/", "sweeps/", "task/"),
    *("test_absl_program.py", "test_docs.py", "test_export.py", "test_secrets.py"),
    *("fitting/test_left_alone.py", "fitting/test_reruns.py", "gates/test_first_hour.py"),
    *("storage/test_cloud_storage.py", "storage/test_faults.py", "storage/test_frozen_stores.py"),
    *("training/test_accidents.py", "training/test_edits.py", "training/test_init_from.py"),
    "training/test_trackers.py",
    # Their workers get none of the tests' environment.
    *("cluster/targets/test_kubernetes.py", "cluster/targets/test_ssh.py"),
)


def pytest_addoption(parser):
    help = "run only a fifth of the tests that are not `core`, and those with a short run's graph"
    parser.addoption("--at-the-floors", action="store_true", help=help)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Marks all but every nth case of a `sampled(n)` test as `soak`. Those marked `core` stay."""
    seen = collections.Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            if seen[item.function] % sampled.args[0] and not item.get_closest_marker("core"):
                item.add_marker("soak")
            seen[item.function] += 1
    if config.getoption("--at-the-floors"):
        items[:] = filter(is_run_at_the_floors, items)


def is_run_at_the_floors(item):
    """The newest versions run every test. A checksum of its name picks one for the oldest too."""
    is_needed = any(map(item.get_closest_marker, ("core", "extras"))) or "/compat/" in item.nodeid
    return is_needed or zlib.crc32(item.nodeid.encode()) % 5 == 0


@pytest.fixture(autouse=True)
def short_collections():
    """The same for whatever earlier tests have left alive."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_draws(request):
    """Makes a test draw the same numbers, whichever tests its process has run before."""
    keras.utils.set_random_seed(zlib.crc32(request.node.nodeid.encode()))
    tf.random.set_seed(None)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps prepared data and launch records out of the user's own folders."""
    home = tmp_path_factory.mktemp("home")
    os.environ["XDG_STATE_HOME"] = str(home / "state")
    os.environ["TFDS_DATA_DIR"] = str(home / "tfds")
    os.environ["MPLCONFIGDIR"] = str(home / "matplotlib")


@pytest.fixture
def short_run(monkeypatch):
    """Lets a short run skip Grappler, XLA and the replicas' own pipelines, as a user's does."""
    monkeypatch.setenv(long_run_graph.SHORT_RUN, "1")


@pytest.fixture(autouse=True)
def short_runs_where_asked(request):
    is_asked = request.config.getoption("--at-the-floors")
    is_listed = request.path.relative_to(processes.TESTS).as_posix().startswith(SHORT_RUNS)
    if is_listed or (is_asked and not request.node.get_closest_marker("core")):
        request.getfixturevalue("short_run")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, checks its exit code, and returns what it printed."""

    def run(*arguments, code=0):
        handlers = {number: signal.getsignal(number) for number in signals.SIGNALS}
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
def gpus():
    """Two CPU replicas that get a GPU's loop, with TensorFlow's collectives."""
    made = collectives.mirrored_strategy(["/CPU:0", "/CPU:1"], 500)
    group_of(made).backend = GpuBackend(group_of(made))
    return made


@pytest.fixture
def keras_sees_a_gpu(monkeypatch):
    """Keras then compiles every model with XLA that has not been told otherwise."""
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", trainer.model_supports_jit)


def shared_folder(tmp_path_factory):
    """A folder that all of xdist's processes see."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """The folder into which a wheel of the package has been installed."""
    shared = shared_folder(tmp_path_factory)
    source, site, python = shared / "source", shared / "site", [sys.executable, "-m"]
    with filelock.FileLock(shared / "wheel.lock"):
        if not site.exists():
            shutil.copytree(processes.ROOT / "dist_train", source / "dist_train")
            for name in ("pyproject.toml", "README.md"):
                shutil.copy(processes.ROOT / name, source)
            build = "build", "--wheel", "--no-isolation", "-o", "."
            subprocess.run([*python, *build], cwd=source, check=True)
            install = "pip", "install", "--no-index", "--no-deps", f"--target={site}"
            subprocess.run([*python, *install, *source.glob("*.whl")], check=True)
    return site


@pytest.fixture
def two_worker_result(tmp_path_factory, short_runs_where_asked):
    """The tensors at the end of an unbroken local run of `tasks.small` on two workers."""
    name = "unbroken" + os.environ.get(long_run_graph.SHORT_RUN, "")  # The graphs round apart.
    workdir = shared_folder(tmp_path_factory) / name
    with filelock.FileLock(workdir.with_suffix(".lock")):
        if not workdir.exists():
            train = "train", processes.SMALL, f"--workdir={workdir}"
            # Forked workers are compared with these.
            processes.run("launch", "--workers=2", "--", *train, env=processes.COLD)
    return processes.final_tensors(workdir)


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """The folder of `datasets.Numbers`, in five files, for each of TFDS's formats."""
    import datasets

    forms = "tfrecord", "array_record"
    return {form: datasets.prepare(tmp_path_factory.mktemp(form), 5, form) for form in forms}


@pytest.fixture(scope="session")
def fashion_files(tmp_path_factory):
    """Random images, in the four files of Fashion-MNIST."""
    folder, random = tmp_path_factory.mktemp("fashion"), np.random.default_rng(0)
    for stem, count in (("train", 256), ("t10k", 8)):
        (folder / f"{stem}-images-idx3-ubyte").write_bytes(bytes(16) + random.bytes(count * 784))
        labels = random.integers(0, 10, count, "uint8").tobytes()
        (folder / f"{stem}-labels-idx1-ubyte").write_bytes(bytes(8) + labels)
    return str(folder)


@pytest.fixture
def bucket():
    """The Cloud Storage emulator. Give its `environment` to the processes that use it."""
    processes.need(gcs.is_isolated(), "a network of its own: run it under unshare --net")
    processes.need_programs("openssl")
    with gcs.serving() as serving:
        yield serving


@pytest.fixture
def s3_bucket():
    """A real S3 server. Give its `environment` to the processes that use it."""
    processes.need(gcs.is_isolated(), "a network of its own: run it under unshare --net")
    processes.need(s3.MINIO.exists(), "MinIO, which `make clusters` installs")
    with s3.serving() as serving:
        yield serving


@pytest.fixture
def small_edits(monkeypatch, capsys):
    """Applies the edits of the graph to small models too, and fails if the audit drops one."""
    import edited_passes

    edited_passes.lower_thresholds(monkeypatch.setattr)
    yield
    assert "goes on without it" not in capsys.readouterr().err
