"""Instruction tuning on a tiny random model, from a file of pairs to a folder for Transformers."""

import json
import string

import keras
import numpy as np
import pytest
from helpers import config, regression
from processes import records

import dist_train as dt
from dist_train.export import export
from dist_train.recipes import hub, pairs

PAIRS = [("Say é\u2028twice.", "é é"), ("2 + 2?", "4.0"), ("Two\nlines", "")]
LINES = [json.dumps({"prompt": p, "answer": a}, ensure_ascii=False) for p, a in PAIRS]
CLEAN = "\n".join(LINES)
SAVED = {
    "clean": f"{CLEAN}\n".encode(),
    "Windows": "\r\n\r\n".join(LINES).encode("utf-8-sig"),
    "PowerShell": "\r\n".join(LINES).encode("utf-16"),
    "old Mac": "\r".join(LINES).encode(),
    "joined files": b"".join(line.encode("utf-8-sig") for line in LINES),
    "commas": ",\n".join([*LINES, ""]).encode(),
    "a number": CLEAN.replace('"4.0"', "4.0").encode(),
    "one list": json.dumps(list(map(json.loads, LINES)), indent=2).encode(),
}
FAULTS = {
    "line 3 of .* is not JSON": f"{LINES[0]}\n\n{LINES[1][:-3]}\n{LINES[2]}".encode(),
    "line 1 of .* double quotes": b"{'prompt': 'a', 'answer': 'b'}",
    r"line 4 of .* no 'answer'.*\['prompt', 'output'\].*answer_key": (
        f'{CLEAN}\n{{"prompt": "a", "output": "b"}}'.encode()
    ),
    "'answer' at item 1 of .* is null": b'[{"prompt": "a", "answer": null}]',
    "has the key 'prompt' twice": b'{"prompt": "a", "answer": "b", "prompt": "c", "answer": "d"}',
    "not a JSON object": b'"a"',
    "half of a character": rb'{"prompt": "\ud83d", "answer": "b"}',
    "not UTF-8": '{"prompt": "é", "answer": "b"}'.encode("cp1252"),
}


def read(folder, content):
    (folder / "pairs.jsonl").write_bytes(content)
    return [pair[:2] for pair in pairs.read(str(folder / "pairs.jsonl"), "prompt", "answer")]


def test_files_as_people_save_them_read_like_a_clean_one(tmp_path):
    assert {name: read(tmp_path, each) for name, each in SAVED.items()} == dict.fromkeys(
        SAVED, PAIRS
    )


def test_a_fault_in_the_file_is_named_with_its_line(tmp_path):
    for message, content in FAULTS.items():
        with pytest.raises(dt.UsageError, match=message):
            read(tmp_path, content)


def test_only_a_keras_hub_model_is_exported_for_transformers(tmp_path):
    runner = dt.Runner(regression, config(1, batch_size=4))
    with pytest.raises(dt.UsageError, match="needs a KerasHub"):
        export(runner, str(tmp_path / "tuned"), for_transformers=True)
    with pytest.raises(dt.UsageError, match="add --for_transformers"):
        export(runner, str(tmp_path / "model.safetensors"))
    assert not list(tmp_path.iterdir())


TOKENS = ["<|endoftext|>", "Ċ", "Ġ", *string.ascii_letters, "zz"]  # Ċ is a line's end, Ġ a space.


@pytest.fixture
def tiny_gpt2(monkeypatch):
    """Stands in for any preset. Its tokens are letters."""
    models = hub.keras_hub().models

    def from_preset(*_):
        keras.utils.set_random_seed(0)
        tokenizer = models.GPT2Tokenizer({token: n for n, token in enumerate(TOKENS)}, ["z z"])
        backbone = models.GPT2Backbone(len(TOKENS), 1, 2, 8, 32, 0.0, max_sequence_length=48)
        for weight in backbone.weights:  # So that attention has an effect.
            weight.assign(keras.random.normal(weight.shape, stddev=0.5))
        model = models.GPT2CausalLM(backbone, models.GPT2CausalLMPreprocessor(tokenizer))
        model.jit_compile = False
        return model

    monkeypatch.setattr(hub, "from_preset", from_preset)


def ids(text):
    return [TOKENS.index(letter) for letter in text.replace("\n", "Ċ").replace(" ", "Ġ")]


@pytest.mark.extras
def test_it_learns_the_answers_alone_and_exports_the_merged_model(tiny_gpt2, tmp_path, cli):
    given = [(f"say {letter * (1 + n % 3)}", letter) for n, letter in enumerate("abcdefghijk")]
    given += [("say " + "a" * 36, "b"), ("too " + "long" * 12, "c")]
    path, workdir, to = (str(tmp_path / name) for name in ("pairs.jsonl", "run", "tuned"))
    with open(path, "w") as file:
        file.writelines(json.dumps({"q": q, "answer": a}) + "\n" for q, a in given)
    params = {"data": path, "prompt_key": "q", "rank": 2, "lr": 0.1}
    settings = config(2, batch_size=4, epochs=2, workdir=workdir, trim_padding=True)
    with pytest.raises(dt.UsageError, match=r"over 48 tokens.*line 13 of"):
        dt.Runner("instruct", settings, params)
    runner = dt.Runner("instruct", settings, params | {"skip_longer": True})
    runner.train()

    *_, score, text = records(tmp_path / "run")
    prompt, _ = text["sample_1"].split("\n", 1)
    answer = dict(given)[prompt]
    tokens = np.array([ids(f"{prompt}\n{answer}")])
    x = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    trained = runner.predict(dt.data.arrays(x))
    labels = np.array([*ids(answer), 0])
    losses = keras.losses.sparse_categorical_crossentropy(labels, trained[0, -2:], from_logits=True)
    assert score["loss"] == pytest.approx(np.mean(losses), rel=1e-5)

    printed = cli("export", f"--workdir={workdir}", "--for_transformers", f"--to={to}")
    assert "warning" not in printed
    models = hub.keras_hub().models
    loaded = models.GPT2CausalLM(models.Backbone.from_preset(to))
    assert list(models.GPT2Tokenizer.from_preset(to)(f"{prompt}\n")) == ids(f"{prompt}\n")
    np.testing.assert_allclose(loaded(x), trained, atol=1e-5)
    assert np.abs(hub.from_preset()(x) - trained).max() > 0.01

    (tmp_path / "tuned/tokenizer.json").write_text("{}")
    with pytest.raises(dt.UsageError, match="holds other files"):
        export(runner, to, for_transformers=True)
    np.testing.assert_array_equal(runner.predict(dt.data.arrays(x)), trained)


@pytest.mark.extras
def test_lora_is_merged_for_an_exporter_that_reads_only_the_frozen_weights(tmp_path):
    from safetensors.numpy import load_file

    def task():
        backbone = hub.keras_hub().models.GemmaBackbone(16, 1, 2, 1, 8, 16, 4)
        backbone.enable_lora(2)
        for weight in backbone.trainable_weights:
            weight.assign(keras.random.normal(weight.shape, seed=0))
        x = {"token_ids": np.ones((2, 3), "int32"), "padding_mask": np.ones((2, 3), "int32")}
        data = x, np.zeros((2, 3, 8), "float32")
        return dt.Task(
            model=backbone, optimizer=keras.optimizers.SGD(), loss="mse", train_data=data
        )

    runner = dt.Runner(task, config(1, batch_size=2, self_check=False))
    export(runner, str(tmp_path), for_transformers=True)
    own = {w.name: w.numpy() for w in runner.task.model.weights if "/query/" in w.path}
    merged = own["kernel"] + own["lora_kernel_a"] @ own["lora_kernel_b"]  # [head, input, output]
    written = load_file(tmp_path / "model.safetensors")["model.layers.0.self_attn.q_proj.weight"]
    np.testing.assert_allclose(written, merged.transpose(0, 2, 1).reshape(8, 8), atol=1e-6)
