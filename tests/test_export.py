"""`eval` and `export`."""

import json

import numpy as np
import pytest
from processes import SMALL, TESTS, records, run

import dist_train as dt

pytestmark = pytest.mark.slow

LOAD = """
import sys
sys.modules["dist_train"] = None
import keras, numpy as np, tensorflow as tf
x = np.load("x.npy")
saved, raw = tf.saved_model.load("saved"), tf.saved_model.load("raw")
out = {"keras": keras.saving.load_model("m.keras")(x), "saved": saved(x)}
out["ema"] = keras.saving.load_model("ema.keras")(x)
np.savez("out", raw=raw.serve(np.eye(24, dtype="float32")), **out)
"""


def test_exports_load_without_dist_train_and_predict_the_same(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    common = "--cpu_devices=2", "--nojit_compile"
    cli(
        "train",
        f"--task={TESTS}/tasks.py:everything",
        "--batch_size=8",
        "--shard_optimizer",
        "--workdir=a",
        *common,
    )
    cli("train", "--task=low_rank", "--epochs=1", "--workdir=b", *common)
    for flags in (["--to=m.keras"], ["--to=ema.keras", "--ema"], ["--to=saved"]):
        cli("export", "--workdir=a", *flags)
    cli("export", "--workdir=b", "--to=raw")
    assert "not a keras.Model" in cli("export", "--workdir=b", "--to=raw.keras", code=2)
    assert "no EMA weights" in cli("export", "--workdir=b", "--to=raw", "--ema", code=2)
    assert "holds other files" in cli("export", "--workdir=a", "--to=b", code=2)
    x = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")
    np.save("x.npy", x)
    run(program=["-c", LOAD], cwd=tmp_path)

    out, task, factored = (
        np.load("out.npz"),
        dt.Runner.open("a", shard_optimizer=False).task,
        dt.Runner.open("b").task.model,
    )
    for name in ("keras", "saved"):
        np.testing.assert_allclose(out[name], task.model(x), atol=1e-6)
    task.optimizer.finalize_variable_values(task.model.trainable_variables)
    np.testing.assert_allclose(out["ema"], task.model(x), atol=1e-6)
    assert not np.allclose(out["ema"], out["keras"], atol=1e-3)
    np.testing.assert_allclose(out["raw"], factored.left @ factored.right, atol=1e-6)


def test_eval_scores_the_latest_or_the_best(tmp_path, cli):
    workdir = f"--workdir={tmp_path}"
    cli("train", SMALL, workdir, "--monitor=mae", "--monitor_mode=max", "--cpu_devices=2")
    scored = [record for record in records(tmp_path) if record["split"] == "eval"]
    best = max(scored, key=lambda record: record["mae"])
    assert best is not scored[-1]
    for which, record in (("latest", scored[-1]), ("best", best)):
        printed = json.loads(cli("eval", workdir, f"--checkpoint={which}").splitlines()[0])
        assert printed == pytest.approx({name: record[name] for name in ("step", "loss", "mae")})
    assert "No checkpoint is named" in cli("eval", workdir, "--checkpoint=5", code=2)
