"""Runs the scripts in keras_programs under plain Keras and under `dist-train run`."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "keras_programs"
SCRIPT = str(FOLDER / "main.py")


def plainly(name, path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [SCRIPT, name, str(path)])
    runpy.run_path(SCRIPT, run_name="__main__")
    return json.loads(path.read_text())


def assert_same_result(actual, expected, tolerance=2e-5):
    for ours, theirs in zip(actual["histories"], expected["histories"], strict=True):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            np.testing.assert_allclose(ours[name], theirs[name], tolerance, tolerance, err_msg=name)
    for ours, theirs in zip(actual["weights"], expected["weights"], strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)
