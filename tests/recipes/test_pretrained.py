"""The recipes on real pretrained weights, shortened: from a wheel, over a kill, to an export."""

import os
import pathlib
import signal
import subprocess
import sys
from pydoc_data.topics import topics

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, config, trained
from processes import finish, need, records, result_of, run, start, wait_for

import dist_train as dt
from dist_train.data.order import Order
from dist_train.export import export

pytestmark = pytest.mark.extras

PRETRAINED = pathlib.Path(sys.prefix) / "pretrained"
FASHION = "/usr/share/datasets/fashion-mnist"
# TensorFlow's own allocator then fails as a GPU's does. Four replicas share it, at 900 MiB each.
CAP = {
    "TF_CPU_ALLOCATOR_USE_BFC": 1,
    "TF_CPU_BFC_MEM_LIMIT_IN_MB": 3600,
    "TF_ENABLE_ONEDNN_OPTS": 0,
}
WITHOUT_US = """
import sys
sys.modules["dist_train"] = None
import keras, keras_hub, numpy as np, tensorflow as tf
"""


@pytest.fixture
def killed_and_resumed(tmp_path, wheel, monkeypatch):
    need((PRETRAINED / "fetched").exists(), "the weights that `make pretrained` fetches")
    monkeypatch.chdir(tmp_path)

    def train(*flags, after):
        command = [sys.executable, wheel / "bin/dist-train", "train", "--workdir=run", *flags]
        variables = os.environ | {"PYTHONPATH": str(wheel)}
        with subprocess.Popen(command, env=variables) as process:
            committed = tmp_path / f"run/checkpoints/step-{after:09d}/manifest.json"
            wait_for(lambda: committed.exists() or process.poll() is not None)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        subprocess.run(command[:4], env=variables, check=True)
        assert '"resume"' in (tmp_path / "run/events.jsonl").read_text()
        return [record for record in records(tmp_path / "run") if record["split"] == "eval"]

    return train


def size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_lora_learns_from_text_and_its_adapter_loads_in_keras_hub(killed_and_resumed, tmp_path):
    prose = [line for line in topics["assignment"].splitlines() if line[:1].isupper()][:20]
    (tmp_path / "text.txt").write_text("\n".join(prose))
    given = f"preset={PRETRAINED / 'distilgpt2'}", "text=text.txt", "length=8", "lr=0.02"
    flags = "--task=lora", "--batch_size=6", "--epochs=3", "--checkpoint_every=1", "--eval_every=3"
    scores = killed_and_resumed(*flags, "--nojit_compile", *(f"--set={v}" for v in given), after=1)
    losses = [record["loss"] for record in records(tmp_path / "run") if record["split"] == "train"]
    assert len(scores) == 3 and losses[-1] < losses[0] - 0.5
    (store,) = (tmp_path / "run/checkpoints").glob("frozen-*")
    assert size(tmp_path / "run/checkpoints/step-000000009") < 0.05 * size(store)

    runner = dt.Runner.open("run", jit_compile=False)
    export(runner, "adapter.lora.h5", trainable_only=True)
    export(runner, "saved", with_preprocessing=True)
    program = f"""
model = keras_hub.models.CausalLM.from_preset({str(PRETRAINED / "distilgpt2")!r})
model.preprocessor.sequence_length = 8
model.backbone.load_lora_weights("adapter.lora.h5")
adapted = model(model.preprocessor({prose[:3]!r})[0])
np.savez("out", adapted=adapted, saved=tf.saved_model.load("saved")(tf.constant({prose[:3]!r})))
"""
    run(program=["-c", WITHOUT_US + program], cwd=tmp_path)
    expected = runner.predict(dt.data.arrays(prose[:3]))
    for actual in np.load("out.npz").values():
        np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_all_of_gpt2_trains_under_a_cap_at_which_the_unsharded_run_fails(tmp_path):
    prose = [line for line in topics["assignment"].splitlines() if line[:1].isupper()][:18]
    (tmp_path / "text.txt").write_text("\n".join(prose))
    given = f"preset={PRETRAINED / 'distilgpt2'}", "text=text.txt", "length=16"
    flags = "train", "--task=gpt2", "--epochs=3", "--checkpoint_every=2", "--log_every=1"
    flags += tuple(f"--set={value}" for value in given)
    flags += ("--cpu_devices=4",)
    capped = {"cwd": tmp_path, "env": CAP}

    refused = run(*flags, "--noshard_weights", "--workdir=whole", code=1, **capped)
    assert "Set shard_weights" in refused
    sharded = start(*flags, "--workdir=run", **capped)
    committed = tmp_path / "run/checkpoints/step-000000002/manifest.json"
    wait_for(lambda: committed.exists() or sharded.poll() is not None, 900)
    sharded.kill()
    finish(sharded, -signal.SIGKILL)
    assert "Resuming from step 2" in run("train", "--workdir=run", "--cpu_devices=2", cwd=tmp_path)

    run("export", "--workdir=run", "--to=model.keras", cwd=tmp_path)
    program = f"""
model = keras.saving.load_model("model.keras")
tokens, labels, weights = model.preprocessor({prose[::10]!r})
losses = keras.losses.sparse_categorical_crossentropy(labels, model(tokens), from_logits=True)
print("RESULT", np.average(losses, weights=weights))
"""
    loss = result_of(run(program=["-c", WITHOUT_US + program], cwd=tmp_path))
    *training, last = records(tmp_path / "run")
    assert last["step"] == 6 and loss == pytest.approx(last["loss"], rel=1e-4)
    assert training[-1]["loss"] < training[0]["loss"] - 0.5


def test_the_classifier_trains_its_head_and_then_everything(killed_and_resumed, tmp_path, cli):
    need(os.path.isdir(FASHION), "Debian's dataset-fashion-mnist")
    given = (
        f"preset={PRETRAINED / 'resnet18.a1_in1k'}",
        f"files={FASHION}",
        "examples=512",
        "side=32",
    )
    flags = "--task=pretrained_classifier", "--epochs=3", "--batch_size=32"
    head, _, whole = killed_and_resumed(*flags, *(f"--set={v}" for v in given), after=16)
    assert whole["test/accuracy"] > max(head["test/accuracy"], 0.6)

    cli("predict", "--workdir=run", "--to=test.npz")
    runner = dt.Runner.open("run")
    export(runner, "saved", with_preprocessing=True)
    test = runner.task.predict_data.open(0, 1).elements(Order.of_look(), tf.constant(0, tf.int64))
    images, labels = next(iter(test.batch(128)))
    np.save("images.npy", images)
    program = 'np.save("out", tf.saved_model.load("saved")(np.load("images.npy")))'
    run(program=["-c", WITHOUT_US + program], cwd=tmp_path)
    (predicted,) = np.load("test.npz").values()
    np.testing.assert_allclose(np.load("out.npy"), predicted, atol=1e-3)
    assert np.mean(predicted.argmax(1) == labels) == whole["test/accuracy"]


def test_dt_fit_takes_raw_text_as_keras_hub_s_own_fit_does():
    import keras_hub

    def classifier():
        keras.utils.set_random_seed(0)
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
        hub = keras_hub.models
        tokenizer = hub.DistilBertTokenizer(vocabulary=words)
        backbone = hub.DistilBertBackbone(8, 1, 2, 4, 4, dropout=0.0, max_sequence_length=6)
        preprocessor = hub.DistilBertTextClassifierPreprocessor(tokenizer, sequence_length=6)
        model = hub.DistilBertTextClassifier(backbone, 2, preprocessor, dropout=0.0)
        model.compile(keras.optimizers.SGD(0.5))
        return model

    x, y = ["good film", "bad", "bad bad film", "film", "good"], [1, 0, 0, 1, 1]
    plain = classifier()
    expected = plain.fit(x, y, 3, verbose=0, shuffle=False).history
    with dt.scope(config(2, 2)):
        model = classifier()
    assert dt.fit(model, x, y, 3, verbose=0).history["loss"] == pytest.approx(expected["loss"])
    runner = trained(
        lambda: dt.Task(model=classifier(), train_data=(x, y)), config(2, batch_size=3)
    )
    for actual in (model, runner.task.model):
        assert_close(actual.get_weights(), plain.get_weights())


@pytest.mark.parametrize("kind", ["DistilBert", "GPT2"])
def test_keras_hub_s_models_are_trimmed_sharded_and_recomputed_exactly(kind, capsys):
    import keras_hub

    tokens = np.random.default_rng(0).integers(1, 300, (10, 32)) * np.tri(10, 32, 2, dtype=int)
    x = {"token_ids": tokens, "padding_mask": tokens > 0}

    def task():
        backbone = getattr(keras_hub.models, f"{kind}Backbone")(300, 2, 2, 256, 8, dropout=0.0)
        if kind == "GPT2":
            backbone.enable_lora(2)
            model, data = keras_hub.models.GPT2CausalLM(backbone), (x, tokens, tokens > 0)
        else:
            model = keras_hub.models.DistilBertTextClassifier(backbone, 2, dropout=0.0)
            data = x, tokens[:, 0] % 2
        model.compile(keras.optimizers.SGD(0.1), jit_compile=False)
        return dt.Task(model=model, train_data=data)

    ours = trained(task, config(2, batch_size=5, shard_weights=True, recompute=True, quiet=False))
    assert ours.engine.pipeline.format.padding and ours.engine.shards.weights
    assert ("besides the LoRA" in "".join(capsys.readouterr())) == (kind == "GPT2")
    keras.utils.set_random_seed(0)
    plain = dt.Runner(task, config(1, batch_size=5, trim_padding=False))
    plain.train()
    assert_close(ours.task.model.get_weights(), plain.task.model.get_weights())
