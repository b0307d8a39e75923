import shutil
import subprocess
import sys

import pytest
from processes import ROOT


@pytest.fixture
def wheel(tmp_path):
    """The folder into which a wheel of the package has been installed."""
    source, python = tmp_path / "source", [sys.executable, "-m"]
    shutil.copytree(ROOT / "dist_train", source / "dist_train")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [*python, "build", "--wheel", "--no-isolation", "-o", "."], cwd=source, check=True
    )
    install = "pip", "install", "--no-index", "--no-deps", "--target=site", *source.glob("*.whl")
    subprocess.run([*python, *install], cwd=tmp_path, check=True)
    return tmp_path / "site"
