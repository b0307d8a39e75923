"""`dist-train selftest`: known answers and a short benchmark on this machine's devices."""

import dataclasses
import platform
import time
import traceback

import keras
import numpy as np
import tensorflow as tf

import dist_train
from dist_train.check import known_answers
from dist_train.check.findings import Findings
from dist_train.config import Config
from dist_train.distribute import strategy as strategies
from dist_train.distribute.worker_group import WorkerGroup, group_of
from dist_train.runner import Runner
from dist_train.task import Task

_WIDTH, _ROWS_PER_REPLICA, _TIMED_SECONDS = 1024, 128, 3.0


def run(config: Config) -> Findings:
    """A case that crashes is a finding too, so that the report is always whole."""
    findings, group = Findings(), group_of(strategies.create(config))
    config = dataclasses.replace(config, shuffle=False, quiet=True)
    versions = f"TensorFlow {tf.__version__}, Keras {keras.__version__}"
    findings.ok("versions", f"dist_train {dist_train.__version__}, {versions}")
    findings.ok("system", f"Python {platform.python_version()} on {platform.platform()}")
    findings.ok("devices", f"{strategies.describe(group.strategy)}{_model_names(group)}")
    for case in known_answers.CASES:
        if case is known_answers.a_checkpoint_resumes and group.size > 1:
            continue  # The workers share no folder that is known here.
        name = case.__name__.replace("_", " ")
        try:
            got, right = case(config)
        except Exception:
            findings.fault("answer", f"{name}: crashed\n{traceback.format_exc()}")
            continue
        if np.allclose(got, right, rtol=1e-5):
            findings.ok("answer", name)
        else:
            findings.fault("answer", f"{name}: got {np.asarray(got).tolist()}, not {right}")
    try:
        findings.ok("speed", _speed(config, group))
    except Exception:
        findings.fault("speed", f"crashed\n{traceback.format_exc()}")
    return findings.conclude()


def _model_names(group: WorkerGroup) -> str:
    devices = tf.config.list_physical_devices(group.policy.name)
    names = {tf.config.experimental.get_device_details(each).get("device_name") for each in devices}
    return "".join(f", {name}" for name in sorted(filter(None, names)))


def _speed(config: Config, group: WorkerGroup) -> str:
    size = _ROWS_PER_REPLICA * group.replicas

    def task() -> Task:
        x = np.random.default_rng(0).standard_normal((16 * size, _WIDTH), "float32")
        model = keras.Sequential([keras.layers.Dense(_WIDTH, "relu") for _ in range(4)])
        return Task(model=model, optimizer=keras.optimizers.Adam(), loss="mse", train_data=(x, x))

    runner = Runner(task, dataclasses.replace(config, batch_size=size, accumulation_steps=2))
    began = time.perf_counter()
    runner.train(steps=1)
    first, updates, seconds = time.perf_counter() - began, 2, 0.0
    while seconds < _TIMED_SECONDS / 2:
        updates, began = 2 * updates, time.perf_counter()
        runner.train(steps=updates)
        seconds = float(group.gather([time.perf_counter() - began]).max())
    return (
        f"four dense layers of {_WIDTH}, batch {size}: {1e3 * seconds / updates:.3g} ms per "
        f"update, and {first:.1f} s to the first. {runner.engine.describe()}"
    )
