import os

import pytest

import dist_train  # noqa: F401  (It sets TensorFlow's environment, so it comes first.)
from dist_train import strategy

os.environ.pop("TF_CONFIG", None)
os.environ["CUDA_VISIBLE_DEVICES"] = ""
strategy.logical_cpus(8)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps prepared data and launch records out of the user's own folders."""
    home = tmp_path_factory.mktemp("home")
    os.environ["XDG_STATE_HOME"] = str(home / "state")
    os.environ["TFDS_DATA_DIR"] = str(home / "tfds")
    os.environ["MPLCONFIGDIR"] = str(home / "matplotlib")
