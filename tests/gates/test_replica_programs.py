"""benchmarks/replica_programs.py, with JAX's CPU in place of a GPU."""

import os
import subprocess

import pytest
from processes import ROOT, jax_python, run

pytestmark = pytest.mark.slow


def test_an_exported_gpu_program_reaches_the_cpus_losses_without_tensorflow(tmp_path):
    python = jax_python()
    script, only = ROOT / "benchmarks/replica_programs.py", ("cnn", "narrow")
    run("export", tmp_path, *only, program=[script])
    command = [python, script, "run", tmp_path, *only, "--rounds=1"]
    table = subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, text=True)
    assert all(row in table for row in ("| cnn | dist_train |", "| cnn | JAX |", "| narrow |"))
