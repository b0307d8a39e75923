"""Runs the programs that `TPUStrategy` traces, and compares them with the same task on CPUs."""

import dataclasses

import keras
import numpy as np
import pytest
from gates import gate_tasks
from gates.on_tpu import assert_same_run, on_both
from helpers import config, trained
from keras_runs import assert_same_result, plainly

import dist_train as dt
from dist_train.fitting.call import in_place_of_keras
from dist_train.recipes import RECIPES
from dist_train.recipes.hub import ON_PRETRAINED
from dist_train.task import loading

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        pytest.param("dense", {"epochs": 2, "shard_optimizer": True}, marks=pytest.mark.core),
        ("transformer", {"batch_size": 10}),
        ("lstm", {"accumulation_steps": 1}),
        ("large_table", {"batch_size": 10, "accumulation_steps": 1}),
        ("dropout", {"jit_compile": True}),  # With XLA, the CPU draws what the chip draws.
        ("across_rows", {"batch_size": 14, "accumulation_steps": 1, "self_check": False}),
        ("uneven_batches", {"batch_size": None}),
        ("padded", {"batch_size": 10, "trim_padding": True}),
        ("wide", {"batch_size": 10, "recompute": True}),
        ("wide", {"batch_size": 10, "shard_weights": True, "pack_megabytes": 0.3}),
        ("two_objectives", {}),
        ("contrastive", {}),
        ("growing", {"epochs": 2}),
        ("bare", {"accumulation_steps": "auto", "steps_per_loop": "auto"}),
    ],
)
@pytest.mark.sampled(4)
def test_a_tpu_program_trains_and_scores_as_cpus_do(tpu, task, settings):
    settings = config(2, 2, **{"batch_size": 8, "shuffle": True} | settings)
    assert_same_run(*on_both(tpu, getattr(gate_tasks, task), settings))


def test_a_tpu_program_computes_live_positions_and_factors_lora(tpu, small_edits):
    on_tpu, on_cpus = on_both(tpu, gate_tasks.answers, config(2, batch_size=8, steps=2))
    assert {"live_positions", "factored_lora"} <= set(on_tpu.engine.rewrites_in_use())
    assert_same_run(on_tpu, on_cpus)


@pytest.mark.parametrize("name", ["imbalanced_classes", "gan_from_one_pass"])
@pytest.mark.sampled(2)
def test_a_keras_script_trains_as_under_plain_fit(tpu, name, tmp_path, monkeypatch):
    expected = plainly(name, tmp_path / "plain.json", monkeypatch)
    monkeypatch.setattr(keras.Model, "fit", in_place_of_keras)
    with dt.scope(dt.Config(accumulation_steps=2), strategy=tpu):
        assert_same_result(plainly(name, tmp_path / "ours.json", monkeypatch), expected)


def test_predictions_keep_their_order(tpu):
    runner = dt.Runner(gate_tasks.bare, config(None, 2, batch_size=8), strategy=tpu)
    x = runner.task.train_data[0][:7]
    np.testing.assert_allclose(runner.predict(x), runner.task.model(x), atol=1e-6)


def test_bfloat16_agrees_to_its_own_rounding(tpu):
    settings = config(2, 2, batch_size=8, precision="mixed_bfloat16", reduce_dtype="bfloat16")
    on_tpu, on_cpus = on_both(tpu, gate_tasks.bare, settings)
    assert on_tpu.task.model.layers[0].compute_dtype == "bfloat16"
    assert_same_run(on_tpu, on_cpus, tolerance=2**-8)


def test_a_checkpoint_moves_from_a_tpu_to_cpus_and_back(tpu, tmp_path):
    def task():
        return dt.Task(**vars(gate_tasks.dense()) | {"eval_data": None})

    def settings(steps, replicas, **more):
        return config(replicas, 2, batch_size=8, shuffle=True, steps=steps, **more)

    trained(task, settings(1, None, workdir=tmp_path, shard_optimizer=True), strategy=tpu)
    trained(task, settings(2, 1, workdir=tmp_path))
    back = trained(task, settings(4, None, workdir=tmp_path), strategy=tpu)
    unbroken = trained(task, settings(4, 2))
    back.history = unbroken.history = []
    assert_same_run(back, unbroken)


def test_a_divergence_lands_on_its_update(tpu):
    def task():
        x = gate_tasks.normal(4, count=64)
        x[16:] = np.nan
        return gate_tasks.classifier([], x, eval_data=None)

    runner = dt.Runner(task, config(None, batch_size=8, max_nonfinite=2), strategy=tpu)
    with pytest.raises(dt.DivergedError, match="at step 4"):
        runner.train()


@pytest.mark.parametrize("recipe", sorted(set(RECIPES) - set(ON_PRETRAINED)))
@pytest.mark.sampled(4)
def test_every_recipe(tpu, recipe, fashion_files):
    params = {
        "contrastive": {"files": fashion_files, "width": 4},
        "fashion_mnist": {"files": fashion_files},
        "language_model": {"blocks": 1, "length": 8, "width": 8},
        "microbatch": {"width": 16},
        "text_mixture": {"blocks": 1, "length": 16, "width": 8},
    }.get(recipe, {})
    function = loading.load(recipe)
    sizes = {n: function.config_defaults.get(n) for n in ("batch_size", "accumulation_steps")}
    sizes["batch_size"] = sizes["batch_size"] and 16
    sizes["accumulation_steps"] = sizes["accumulation_steps"] or 2
    draws = recipe in ("digits", "fashion_mnist", "gan")
    settings = config(2, steps=10, log_every=1, jit_compile=draws, **sizes)
    on_tpu = dataclasses.replace(settings, cpu_devices=None)
    runners = dt.Runner(recipe, on_tpu, params, strategy=tpu), dt.Runner(recipe, settings, params)
    # Adam turns the rounding of a gradient near zero into a step, so the losses are compared.
    ours, theirs = ([record["loss"] for record in runner.train(steps=2)] for runner in runners)
    assert ours == pytest.approx(theirs, rel=1e-4) and ours[0] != ours[1]
