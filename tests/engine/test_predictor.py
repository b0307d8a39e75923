"""Predictions keep the data's order, and drop what filled up its batches."""

import csv
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import config, regression, regression_data
from processes import TESTS, finish, start_group

import dist_train as dt
from dist_train.export import export
from dist_train.storage import predictions

X, Y = regression_data(23)


@pytest.mark.core
def test_every_kind_of_data_gives_the_model_s_own_outputs():
    runner = dt.Runner(regression, config(3, 2, batch_size=12, shuffle=True))
    expected = runner.task.model(X).numpy()
    examples = tf.data.Dataset.from_tensor_slices(X)
    for data, count in ((X, 23), ((X, Y), 23), (X[:1], 1), (examples.batch(5), 23)):
        np.testing.assert_allclose(runner.predict(data), expected[:count], atol=1e-6)
    assert [len(part) for part in runner.predictions(X)] == [6, 6, 6, 5]
    with pytest.raises(dt.UsageError, match="no predict_data"):
        runner.predict()


def test_outputs_whose_length_varies_are_each_cut_to_their_own():
    lines = [np.arange(1, n, dtype="int64") for n in (3, 6, 2, 5, 4)]
    spec = tf.TensorSpec([None], tf.int64)
    data = tf.data.Dataset.from_generator(lambda: iter(lines), output_signature=spec)

    def task():
        model = keras.Sequential([keras.layers.Embedding(6, 2, mask_zero=True)])
        pairs = dt.data.dataset(data.map(lambda ids: (ids, ids % 2)), batched=False)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return dt.Task(model=model, optimizer=keras.optimizers.SGD(), loss=loss, train_data=pairs)

    runner = dt.Runner(task, config(2, batch_size=4))
    table = runner.task.model.get_weights()[0]
    for actual, line in zip(
        runner.predict(dt.data.dataset(data, batched=False)), lines, strict=True
    ):
        np.testing.assert_array_equal(actual, table[line])


@pytest.mark.slow
def test_an_output_is_cut_to_the_input_that_it_follows_and_to_no_other():
    lengths = [(3, 5), (7, 2), (2, 6)]
    pairs = [{"s": np.ones((s, 2), "f"), "t": np.full((t, 2), 0.5, "f")} for s, t in lengths]
    specs = dict.fromkeys("st", tf.TensorSpec([None, 2]))
    data = tf.data.Dataset.from_generator(lambda: iter(pairs), output_signature=specs)

    def runner_of(output):
        def task():
            inputs = {name: keras.Input([None, 2], name=name) for name in "st"}
            pooled = map(keras.layers.GlobalAveragePooling1D(), inputs.values())
            outputs = {"y": keras.layers.Dense(1)(sum(pooled)), "other": output(inputs["t"])}
            model, labelled = keras.Model(inputs, outputs), data.map(lambda x: (x, {"y": [1.0]}))
            optimizer = keras.optimizers.SGD()
            return dt.Task(model=model, optimizer=optimizer, loss={"y": "mse"}, train_data=labelled)

        return dt.Runner(task, config(2, batch_size=4))

    for layer in keras.layers.Dense(2), keras.layers.UpSampling1D():
        outputs = runner_of(layer).predict(data)["other"]
        for actual, pair in zip(outputs, pairs, strict=True):
            np.testing.assert_allclose(actual, layer(pair["t"][None])[0], atol=1e-6)
    with pytest.raises(dt.UsageError, match="one row for each"):
        runner_of(lambda x: keras.ops.reshape(x, [-1, 2])).predict(data)


def test_the_command_writes_each_format_and_two_workers_write_the_same(tmp_path, cli):
    workdir = f"--workdir={tmp_path / 'run'}"
    task = f"--task={TESTS / 'tasks.py'}:two_ways"
    cli("train", task, workdir, "--batch_size=8", "--cpu_devices=1", "--nojit_compile")
    workers = start_group("predict", workdir, f"--to={tmp_path / 'workers.npz'}")
    for ending in ("npz", "csv", "jsonl"):
        cli("predict", workdir, f"--to={tmp_path / 'out'}.{ending}", "--cpu_devices=2")
    task = dt.Runner.open(tmp_path / "run").task
    score, kind = (output.numpy() for output in task.model(list(task.predict_data)))
    list(map(finish, workers))
    for name in ("out.npz", "workers.npz"):
        np.testing.assert_allclose(np.load(tmp_path / name)["score"], score, atol=1e-6)
        np.testing.assert_allclose(np.load(tmp_path / name)["kind"], kind, atol=1e-6)
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["score", "kind_0", "kind_1", "kind_2"]
    np.testing.assert_allclose(np.float32(rows), np.hstack([score, kind]), atol=1e-6)
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    np.testing.assert_allclose([line["kind"] for line in lines], kind, atol=1e-6)

    assert "Wrote 5 " in cli("predict", workdir, f"--to={tmp_path / 'a.csv'}", "--eval_set=few")
    assert "Did you mean 'few'" in cli("predict", workdir, "--to=a.csv", "--eval_set=fw", code=2)
    assert "picks the format" in cli("predict", workdir, "--to=a.txt", code=2)


def test_kept_members_come_back_beside_their_outputs_and_never_reach_the_model(tmp_path):
    def task():
        age = keras.Input((1,), name="age")
        model = keras.Model({"age": age}, keras.layers.Dense(1, name="risk")(age))
        data = {"age": np.arange(8)}, np.ones(8)
        return dt.Task(model=model, optimizer=keras.optimizers.SGD(), loss="mse", train_data=data)

    runner = dt.Runner(task, config(2, batch_size=4))
    data = {"age": np.arange(7), "name": np.array(list("=bcdéfg")), "row": np.arange(7) + 2**40}
    data["date"] = np.arange(7) / 3 + 20240101  # float32 has too few digits for it.
    found = runner.predict(data, keep=["name", "row", "age", "date"])
    assert list(found) == ["name", "row", "age", "date", "risk"]
    assert all(found[name].tolist() == data[name].tolist() for name in data)
    np.testing.assert_allclose(found["risk"], runner.task.model({"age": data["age"]}), rtol=1e-6)
    predictions.write(str(tmp_path / "a.npz"), [found])
    assert np.load(tmp_path / "a.npz")["name"].tolist() == data["name"].tolist()
    predictions.write(str(tmp_path / "a.csv"), [found])
    rows = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert [float(row["date"]) for row in rows] == data["date"].tolist()
    with pytest.raises(dt.UsageError, match="Did you mean 'name'"):
        runner.predict(data, keep=["nam"])

    export(runner, str(tmp_path / "model"))  # It takes what the model declares, and not the data.
    (spec,) = tf.saved_model.load(tmp_path / "model").signatures["serving_default"].inputs[:1]
    assert (spec.shape, spec.dtype) == ((None, 1), tf.float32)
    with pytest.raises(dt.UsageError, match=r"does not write \.h5"):
        export(runner, str(tmp_path / "model.h5"))
