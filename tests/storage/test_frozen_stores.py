"""Frozen weights are stored once in a workdir, and stay safe."""

import shutil

import keras
import numpy as np
import pytest
from helpers import assert_identical, config, regression_data, trained
from processes import final_tensors

import dist_train as dt
from dist_train.storage import checkpoint_writer


def adapter(frozen: int = 2):
    wide = [keras.layers.Dense(600, "tanh", name=f"wide{n}") for n in range(3)]
    for layer in wide[:frozen] + wide[2:] * (frozen > 0):
        layer.trainable = False
    model = keras.Sequential([*wide, keras.layers.Dense(2, name="head")])
    optimizer = keras.optimizers.Adam()
    return dt.Task(model=model, optimizer=optimizer, loss="mse", train_data=regression_data())


def settings(workdir, steps, **more):
    return config(1, batch_size=8, steps=steps, workdir=workdir, checkpoint_every=1, **more)


def stores(workdir):
    return sorted((workdir / "checkpoints").glob("frozen-*"))


def size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.core
@pytest.mark.slow
def test_one_store_serves_resumes_rebuilds_and_init_from(tmp_path):
    trained(adapter, settings(tmp_path, 2))
    (store,) = stores(tmp_path)
    runner = trained(adapter, settings(tmp_path, 5))
    assert stores(tmp_path) == [store]
    assert size(tmp_path / "checkpoints/step-000000005") < 0.05 * size(store)
    assert_identical(
        final_tensors(tmp_path), trained(adapter, settings(None, 5)).engine.state.snapshot()
    )
    other = dt.Runner(adapter, settings(None, 1, seed=1, init_from=tmp_path))
    assert_identical(other.weights, runner.weights)

    runner.rebuild({"frozen": 1})  # What is still frozen is still taken from the store.
    runner.train(3)
    assert stores(tmp_path) == [store]
    runner.rebuild({"frozen": 0})
    runner.train(1)
    assert stores(tmp_path) == [store]  # Older checkpoints need it.
    runner.train(2)
    assert not stores(tmp_path)
    assert_identical(final_tensors(tmp_path), runner.engine.state.snapshot())


def test_a_frozen_weight_that_a_hook_changes_is_stored_again(tmp_path):
    def swap(runner, event):
        if event.kind == "epoch":
            kernel = runner.weights["wide1/kernel"]
            kernel.assign(np.transpose(kernel.numpy()))

    runner = trained(adapter, settings(tmp_path, 4), hooks=[swap])
    assert len(stores(tmp_path)) == 2
    assert_identical(final_tensors(tmp_path), runner.engine.state.snapshot())


def test_a_lost_or_half_written_store_is_never_relied_on(tmp_path, monkeypatch):
    runner, save = dt.Runner(adapter, settings(tmp_path, 9)), checkpoint_writer._save_bundle

    def full_disk(folder, tensors):
        digest = save(folder, tensors)
        if "frozen-" in folder:
            raise OSError("No space left on device")
        return digest

    with monkeypatch.context() as patch, pytest.raises(dt.StorageError):
        patch.setattr(checkpoint_writer, "_save_bundle", full_disk)
        runner.train(1)
    assert not stores(tmp_path)
    runner.train(1)
    shutil.rmtree(*stores(tmp_path))
    runner.train(1)
    assert_identical(final_tensors(tmp_path), runner.engine.state.snapshot())

    (data,) = stores(tmp_path)[0].glob("*.data-*")
    data.write_bytes(data.read_bytes()[::-1])
    with pytest.raises(dt.UsageError, match=r"Every checkpoint .* is damaged"):
        dt.Runner(adapter, settings(tmp_path, 9))
