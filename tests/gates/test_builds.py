"""Process-wide conditions that a run must work under."""

import os
import subprocess

import pytest
from processes import ROOT, SMALL, environment, need, run
from stand_ins import gcs

pytestmark = pytest.mark.slow

DETERMINISTIC = """
import dist_train as dt, tensorflow as tf
from helpers import config, scalar_task, trained, w
tf.config.experimental.enable_op_determinism()
print("w is", w(trained(scalar_task(range(1, 9)), config(2, 2, batch_size=8))))
"""


def test_a_run_trains_with_op_determinism_on():
    assert "w is -4.5" in run(program=["-c", DETERMINISTIC])


@pytest.mark.libtpu
def test_the_tensorflow_for_tpus_trains_on_a_cpu_though_it_has_no_xla_for_one():
    python = ROOT / ".venv-tpu/bin/python"
    need(os.path.exists(python), "the TPU requirements: make .venv-tpu/installed")
    need(gcs.is_isolated(), "a network of its own, for libtpu: run it under unshare --net")
    command = [python, "-m", "dist_train", "train", SMALL, "--cpu_devices=1", "--jit_compile=auto"]
    variables = environment(TPU_SKIP_MDS_QUERY=1, TPU_LOAD_LIBRARY=0)
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "has no XLA for the device" in done.stderr, done.stderr
