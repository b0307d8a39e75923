"""The import paths of release 0.1.0, and what importing them loads."""

import importlib

import pytest
from processes import run

import dist_train as dt
from dist_train import moved


@pytest.mark.parametrize(
    "path",
    [
        "config.Config",
        "errors.UsageError",
        "export.export",
        "hooks.EarlyStopping",
        "recipes.RECIPES",
        "report.write",
        "runner.Runner",
        "runtime.prepare_for_tpu",
        "sweeps.driver.sweep",
        "sweeps.plan.Range",
        "task.Objective",
        "workdir.Workdir",
    ],
)
def test_released_paths_still_import(path):
    module, _, name = f"dist_train.{path}".rpartition(".")
    assert getattr(importlib.import_module(module), name)


def test_an_old_name_is_the_same_module_as_the_new():
    for old, new in moved.MOVED.items():
        assert importlib.import_module(old) is importlib.import_module(new)
    assert dt.signals is importlib.import_module("dist_train.host.signals")


def test_the_command_line_the_cluster_and_storage_load_no_tensorflow():
    modules = "dist_train.cli.main, dist_train.cluster.pod, dist_train.storage.checkpoint"
    assert (
        run(program=["-c", f"import sys, {modules}; print('tensorflow' in sys.modules)"])
        == "False\n"
    )
