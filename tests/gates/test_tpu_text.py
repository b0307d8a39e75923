"""Models that begin by turning strings into numbers, which a TPU's host does for them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import config, trained

import dist_train as dt
from dist_train.export import export

pytestmark = pytest.mark.slow

layers = keras.layers

TEXTS = np.array(
    ["a b", "B, c d a e", "", "zz", "c a", "d", "b b b", "a", "e c", "d a", "c"], object
)
LABELS = np.float32(np.arange(11) % 3)[:, None]


def vectorizer(length=3):
    return layers.TextVectorization(vocabulary=list("abcd"), output_sequence_length=length)


def sequential(length=3):
    stack = [vectorizer(length), layers.Embedding(6, 2), layers.GlobalAveragePooling1D()]
    return keras.Sequential([*stack, layers.Dense(1)])


def assert_same_weights(model, plain):
    for ours, theirs in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_task_trains_predicts_exports_and_goes_on_elsewhere_with_strings(tpu, tmp_path):
    def task():
        model = sequential()
        model.layers[1].embeddings_initializer = keras.initializers.RandomNormal(seed=1)
        model.layers[3].kernel_initializer = keras.initializers.RandomNormal(seed=2)
        data, sgd = (TEXTS, LABELS), keras.optimizers.SGD(0.1)
        return dt.Task(model=model, optimizer=sgd, loss="mse", train_data=data, eval_data=data)

    plain, batches = task().model, tf.data.Dataset.from_tensor_slices((TEXTS, LABELS)).batch(8)
    plain.compile(keras.optimizers.SGD(0.1), "mse")
    plain.fit(batches, shuffle=False, verbose=0)
    settings = {"batch_size": 8, "workdir": str(tmp_path / "run")}
    runner = trained(task, config(None, **settings), strategy=tpu)
    assert_same_weights(runner.task.model, plain)
    assert runner.evaluate()["loss"] == pytest.approx(plain.evaluate(batches, verbose=0), 1e-5)
    expected = plain(tf.constant(TEXTS))
    np.testing.assert_allclose(runner.predict(TEXTS), expected, atol=1e-5)
    export(runner, str(tmp_path / "saved"))
    saved = tf.saved_model.load(tmp_path / "saved")
    np.testing.assert_allclose(saved.serve(tf.constant(TEXTS)), expected, atol=1e-5)

    plain.fit(batches, shuffle=False, verbose=0)
    assert_same_weights(trained(task, config(1, epochs=2, **settings)).task.model, plain)


def test_fit_takes_several_inputs_and_a_shared_layer(tpu):
    def compiled():
        inputs = {name: keras.Input((1,), dtype="string") for name in ("z", "a", "tag", "id")}
        inputs["n"], words = keras.Input((1,)), vectorizer()
        lookup = layers.StringLookup(vocabulary=list("ad"), output_mode="one_hot")
        hashing = layers.Hashing(5, output_mode="multi_hot")
        parts = [words(inputs["z"]), words(inputs["a"]), lookup(inputs["tag"])]
        parts = [keras.ops.cast(each, "float32") for each in (*parts, hashing(inputs["id"]))]
        model = keras.Model(inputs, layers.Dense(1)(layers.concatenate([*parts, inputs["n"]])))
        model.compile(keras.optimizers.SGD(0.01), "mse")
        return model

    x = {"z": TEXTS, "a": TEXTS[::-1], "tag": TEXTS[:, None], "id": TEXTS, "n": LABELS**2}
    data = tf.data.Dataset.from_tensor_slices((x, LABELS)).batch(5)
    given, plain = {"validation_data": data, "shuffle": False, "verbose": 0}, compiled()
    with dt.scope(dt.Config(accumulation_steps=1, fallback=False), strategy=tpu):
        model = compiled()
        model.set_weights(plain.get_weights())
        history = dt.fit(model, data, **given).history
    for name, values in plain.fit(data, **given).history.items():
        assert history[name] == pytest.approx(values, 1e-5)
    assert_same_weights(model, plain)


def test_texts_that_are_padded_to_the_longest_are_refused_before_training(tpu):
    def task():
        model, sgd = sequential(None), keras.optimizers.SGD()
        return dt.Task(model=model, optimizer=sgd, loss="mse", train_data=(TEXTS, LABELS))

    with pytest.raises(dt.UsageError, match="output_sequence_length"):
        dt.Runner(task, config(None, batch_size=8), strategy=tpu).train()
