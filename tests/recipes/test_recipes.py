"""Every recipe runs from an installed wheel, outside the checkout, on two replicas."""

import gzip
import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_close, config, trained
from processes import TESTS

import dist_train as dt
from dist_train.recipes import RECIPES, text_mixture
from dist_train.recipes.hub import ON_PRETRAINED

pytestmark = pytest.mark.slow

PROGRAM = """
import json, sys
import dist_train
from dist_train.cli.main import main
assert "site" in dist_train.__file__, dist_train.__file__
for name, flags in json.loads(sys.argv[1]).items():
    flags += [f"--task={name}", f"--workdir={name}", "--cpu_devices=2"]
    assert not main(["dist-train", "train", *flags])
"""


def last_records(workdir, split="eval"):
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [record for record in lines if record["split"] == split]


def fake_fashion_files(folder):
    """Images whose brightness is their label."""
    for stem in ("train", "t10k"):
        labels = np.arange(256, dtype="uint8") % 2
        (folder / f"{stem}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(bytes(8) + labels.tobytes())
        )
        (folder / f"{stem}-images-idx3-ubyte").write_bytes(
            bytes(16) + np.repeat(labels * 255, 784).tobytes()
        )


def test_recipes_from_a_wheel(tmp_path, wheel):
    variables = os.environ | {"PYTHONPATH": f"{wheel}:{TESTS / 'quick_start'}"}
    digits = [
        wheel / "bin/dist-train",
        "train",
        "--task=digits",
        "--cpu_devices=2",
        "--workdir=digits",
    ]
    first_run = variables | {"TFDS_DATA_DIR": str(tmp_path / "tfds")}
    said = subprocess.check_output(digits, cwd=tmp_path, env=first_run, stderr=subprocess.STDOUT)
    starts = [line.split()[0] for line in said.decode().splitlines()]
    assert list(dict.fromkeys(starts)) == ["Using", "Preparing", "Each", "step", "Finished"]

    fake_fashion_files(tmp_path)
    plain = "--nojit_compile"
    flags = {
        "autoencoder": [plain, "--epochs=3"],
        "contrastive": [plain, f"--set=files={tmp_path}", "--steps=3", "--batch_size=256"],
        "fashion_mnist": [plain, f"--set=files={tmp_path}", "--steps=10"],
        "gan": [plain, "--steps=20"],
        "language_model": [plain, "--steps=20", "--set=blocks=1"],
        "low_rank": [],
        "microbatch": [plain, "--steps=60", "--set=width=64", "--set=lr=0.003"],
        "text_mixture": [plain, "--steps=20", "--set=blocks=1", "--set=length=32"],
    }
    assert sorted([*flags, "digits", *ON_PRETRAINED]) == list(RECIPES)
    subprocess.run(
        [sys.executable, "-c", PROGRAM, json.dumps(flags)], cwd=tmp_path, env=variables, check=True
    )
    scores = {name: last_records(tmp_path / name)[-1] for name in [*flags, "digits"]}
    assert scores["digits"]["accuracy"] >= 0.97
    assert scores["fashion_mnist"]["accuracy"] == 1
    assert scores["contrastive"]["neighbour_accuracy"] == 1
    assert scores["autoencoder"]["loss"] < 0.06  # Guessing zero scores 0.6.
    assert scores["language_model"]["loss"] < np.log(258) / 2
    assert scores["text_mixture"]["sentences/loss"] < scores["text_mixture"]["reference/loss"] < 4
    assert scores["microbatch"]["loss"] < 0.4  # Guessing zero scores 0.56.
    assert 0 < scores["gan"]["pixel_error"] < 0.4
    assert scores["low_rank"]["loss"] < 2e-4  # The noise alone is 1e-4.
    assert json.loads((tmp_path / "low_rank/events.jsonl").read_text().splitlines()[-1])[
        "params"
    ] == {"rank": 3}


def test_the_language_models_curves_coincide_on_a_users_text(tmp_path):
    text = tmp_path / "my book.txt"
    text.write_bytes(
        "\r\n".join("naïve words "[: 2 + n % 11] * (1 + n % 3) for n in range(60)).encode(
            "utf-8-sig"
        )
    )
    params = {"text": str(text), "length": 16, "width": 8, "blocks": 1}
    one, many = (
        [
            r["loss"]
            for r in trained(
                "language_model", config(*layout, batch_size=16, log_every=1), params=params
            ).history
        ]
        for layout in ((1, 1), (2, 4))
    )
    assert_close(many, one)
    with pytest.raises(dt.UsageError, match="cannot be read"):
        dt.Runner("language_model", config(batch_size=4), {"text": "missing.txt"})


def test_a_mixture_follows_its_weights_and_no_packed_document_sees_another(tmp_path):
    for letter in "ab":
        (tmp_path / letter).write_text("\n".join(letter * (2 + n % 7) for n in range(100)))
    sources = {str(tmp_path / "a"): 3, str(tmp_path / "b"): 1}
    task = text_mixture.text_mixture(sources, length=24, width=8, blocks=1)
    rows = list(itertools.islice(task.train_data, 200))
    counts = [sum((targets == ord(c) + 1).sum() for _, targets, _ in rows) for c in "ab"]
    assert counts[0] / counts[1] == pytest.approx(3, rel=0.1)
    assert list(task.eval_sets) == list(sources)

    x = next(x for x, *_ in rows if x["segments"].max() > 2)
    second = x["segments"] == 2
    alone = {name: np.pad(v[second], (0, (~second).sum())) for name, v in x.items()}
    packed, apart = (task.model({n: v[None] for n, v in each.items()})[0] for each in (x, alone))
    np.testing.assert_allclose(packed[second], apart[: second.sum()], atol=1e-5)
