"""First weights from Keras's files and from `tf.train.Checkpoint`s."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, config, copies, regression_data

import dist_train as dt
from dist_train.export import export

layers = keras.layers


def backbone():
    return keras.Sequential([keras.Input((3,)), layers.Dense(4), layers.BatchNormalization()])


def started_from(path, model=backbone, **settings):
    def task():
        x, _ = regression_data(8)
        optimizer = keras.optimizers.Adam()
        return dt.Task(model=model(), optimizer=optimizer, loss="mse", train_data=(x, x[:, :1]))

    return dt.Runner(task, config(batch_size=4, init_from=path, self_check=False, **settings))


@pytest.fixture
def stored():
    model, random = backbone(), np.random.default_rng(0)
    model.set_weights([random.uniform(1, 2, weight.shape) for weight in model.weights])
    return model


def as_keras_2(model):
    """The object graph of a `tf.keras` model, which numbered its layers."""
    held = ({w.name: tf.Variable(w.numpy()) for w in layer.weights} for layer in model.layers)
    numbered = {f"layer_with_weights-{n}": tf.train.Checkpoint(**v) for n, v in enumerate(held)}
    return tf.train.Checkpoint(**numbered)


def managed(model, path):
    tf.train.CheckpointManager(tf.train.Checkpoint(net=model, step=tf.Variable(1)), path, 1).save()


SAVERS = {
    "a.keras": lambda model, path: model.save(path),
    "a.weights.h5": lambda model, path: model.save_weights(path),
    "a.hdf5": lambda model, path: model.save(path),
    "prefix": lambda model, path: tf.train.Checkpoint(model).write(path),
    "folder": managed,
    "of_keras_2": lambda model, path: tf.train.Checkpoint(model=as_keras_2(model)).write(path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_each_kind_of_file_reaches_every_replica(name, stored, tmp_path):
    SAVERS[name](stored, str(tmp_path / name))
    runner = started_from(tmp_path / name)
    for variable, expected in zip(runner.weights.values(), stored.get_weights(), strict=True):
        assert_close(copies(runner, variable), [expected] * 2, tolerance=0)


def test_a_backbone_is_found_inside_the_model_and_the_rest_is_named(stored, tmp_path, capsys):
    stored.compile("adam", "mse")
    stored.train_on_batch(np.ones((2, 3)), np.ones((2, 4)))
    stored.save(tmp_path / "a.keras")

    def with_head():
        inner = backbone()
        inner.layers[0].enable_lora(2)
        return keras.Sequential([inner, layers.Dense(1, name="head")])

    runner = started_from(tmp_path / "a.keras", with_head, quiet=False)
    said = capsys.readouterr().err
    assert "loaded 6 of 10" in said and "head/kernel" in said and "lora_kernel_a" in said
    dense = runner.task.model.layers[0].layers[0]
    assert_close([dense.kernel.numpy()], stored.get_weights()[:1])
    assert dense.lora_kernel_a.numpy().any() and not runner.task.optimizer.iterations.numpy()


def test_a_file_that_is_missing_damaged_or_of_another_model_is_refused(tmp_path):
    with pytest.raises(dt.UsageError, match="does not exist"):
        started_from(tmp_path / "a.keras")
    (tmp_path / "a.keras").write_text("Not found")
    with pytest.raises(dt.UsageError, match=r"a\.keras cannot be read"):
        started_from(tmp_path / "a.keras")
    np.savez(tmp_path / "a.npz")
    with pytest.raises(dt.UsageError, match=r"cannot read .*a\.npz\. Give a workdir"):
        started_from(tmp_path / "a.npz")
    keras.Sequential([keras.Input((3,)), layers.Dense(9)]).save(tmp_path / "a.keras")
    with pytest.raises(dt.UsageError, match="No weight"):
        started_from(tmp_path / "a.keras")


def adaptable(rank=None):
    """Has each kind of stock layer that takes an adapter."""
    adapted = [
        layers.Embedding(4, 3),
        layers.Conv1D(3, 1),
        layers.EinsumDense("abc,cd->abd", (None, 2)),
        layers.Dense(1),
    ]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *adapted])
    for layer in adapted if rank else ():
        layer.enable_lora(rank)
    return model


IDS = np.arange(12, dtype="int32").reshape(4, 3) % 4


def adapting(rank, **settings):
    def task():
        data, optimizer = (IDS, np.ones((4, 3, 1), "float32")), keras.optimizers.SGD(0.5)
        return dt.Task(model=adaptable(rank), optimizer=optimizer, loss="mse", train_data=data)

    return dt.Runner(task, config(1, batch_size=4, self_check=False, **settings))


def test_every_adapter_can_learn_and_none_is_dropped_in_silence(tmp_path):
    (base := adaptable()).save_weights(tmp_path / "base.weights.h5")
    runner = adapting(2, init_from=tmp_path / "base.weights.h5", workdir=tmp_path / "run")
    model = runner.task.model
    assert_close([model(IDS)], [base(IDS)], tolerance=1e-6)
    runner.train()
    factors = [weight for weight in model.weights if weight.name.startswith("lora_")]
    assert len(factors) == 8 and all(factor.numpy().any() for factor in factors)

    for rank in (None, 1):
        with pytest.raises(dt.UsageError, match="has trained a LoRA adapter"):
            adapting(rank, init_from=tmp_path / "run")
    export(runner, str(tmp_path / "merged.weights.h5"))
    for rank, path in ((None, "merged.weights.h5"), (2, "run")):
        assert_close([adapting(rank, init_from=tmp_path / path).task.model(IDS)], [model(IDS)])
