"""`eval` and `export`."""

import json
import types

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import config
from processes import SMALL, TESTS, records, run

import dist_train as dt
from dist_train.export import export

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


LOAD_BY_NAME = """
import sys
sys.modules["dist_train"] = None
import keras, numpy as np, tensorflow as tf
x = dict(np.load("x.npz"))
out = tf.saved_model.load("saved").signatures["serving_default"](**x)
model = keras.saving.load_model("before.keras")
model.load_weights("heads.weights.h5", skip_mismatch=True)
np.savez("out", **out, from_heads=model([x["size"], x["shop"]])[1])
"""


def test_an_export_keeps_its_names_and_may_hold_only_what_was_trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = dt.Runner(f"{TESTS}/tasks.py:two_ways", config(2, batch_size=8))
    export(runner, "before.keras")
    runner.train()
    export(runner, "saved")
    export(runner, "heads.weights.h5", trainable_only=True)
    with h5py.File("heads.weights.h5") as file:
        stored = []
        file.visititems(lambda _, item: stored.append(getattr(item, "shape", None)))
    assert sorted(filter(None, stored)) == [(1,), (3,), (4, 1), (4, 3)]
    np.savez("x.npz", **dict(zip(("size", "shop"), runner.task.predict_data, strict=True)))
    run(program=["-c", LOAD_BY_NAME], cwd=tmp_path)
    out, (score, kind) = np.load("out.npz"), runner.predict()
    for name, expected in {"score": score, "kind": kind, "from_heads": kind}.items():
        np.testing.assert_allclose(out[name], expected, atol=1e-6)
    with pytest.raises(dt.UsageError, match="Only a KerasHub backbone"):
        export(runner, "a.lora.h5", trainable_only=True)


class Tokenizing(keras.Model):
    """Has the attributes of a KerasHub task."""

    def __init__(self, **converters):
        super().__init__()
        self.table = keras.layers.Embedding(4, 1)
        self.words = keras.layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=2)
        self.preprocessor = types.SimpleNamespace(tokenizer=self.words, **converters)

    def build(self, shape):
        self.table.build(shape)
        self.words.build([None])

    def call(self, x):
        return tf.reduce_mean(self.table(x), 1)

    def preprocess_samples(self, x):
        return self.preprocessor.tokenizer(x)


def test_a_model_that_trained_on_tokens_is_exported_to_take_text(tmp_path):
    def runner_of(**converters):
        def task():
            data, optimizer = (np.int64([[2, 3]] * 4), np.ones(4)), keras.optimizers.SGD()
            model = Tokenizing(**converters)
            return dt.Task(model=model, optimizer=optimizer, loss="mse", train_data=data)

        return dt.Runner(task, config(1, batch_size=4, self_check=False))

    export(runner := runner_of(), str(tmp_path / "saved"), with_preprocessing=True)
    served = tf.saved_model.load(tmp_path / "saved")(["a b", "b"])
    np.testing.assert_allclose(served, runner.task.model(np.int64([[2, 3], [3, 0]])), atol=1e-6)
    with pytest.raises(dt.UsageError, match="preprocessed already"):
        export(runner_of(image_converter=abs), str(tmp_path / "other"), with_preprocessing=True)
