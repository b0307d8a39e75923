"""The recipes on real pretrained weights, on fake GPUs and as TPU programs."""

import dataclasses

import pytest
from gates.test_fake_gpus import partitioned
from helpers import config
from processes import need
from recipes.test_pretrained import PRETRAINED

import dist_train as dt
from dist_train.recipes.hub import ON_PRETRAINED

pytestmark = pytest.mark.extras


def recipes(*in_ci):
    """Runs a test on every recipe. Those not named take minutes, and count as `soak`."""
    cases = [pytest.param(n, marks=() if n in in_ci else pytest.mark.soak) for n in ON_PRETRAINED]
    return pytest.mark.parametrize("recipe", cases, indirect=True)


@pytest.fixture
def recipe(request, fashion_files):
    """A recipe's name, and parameters that make it short."""
    need((PRETRAINED / "fetched").exists(), "the weights that `make pretrained` fetches")
    if request.param == "pretrained_classifier":
        preset = str(PRETRAINED / "resnet18.a1_in1k")
        return request.param, {"preset": preset, "files": fashion_files, "examples": 32, "side": 32}
    short = {"samples": 1} if request.param == "instruct" else {"length": 8}
    return request.param, {"preset": str(PRETRAINED / "distilgpt2")} | short


@recipes("lora", "pretrained_classifier")
def test_on_fake_gpus_the_loop_places_and_nothing_leaves_its_device(recipe):
    name, params = recipe
    case = {"of": "recipe", "name": name, "params": params, "gpus": "0,1", "batch_size": 8}
    (found,) = partitioned(case | {"jit_compile": False})
    assert found["all_reduces"] and not found["copies_to_host"] + found["relays"]


@recipes("pretrained_classifier")
def test_the_tpu_programs_train_as_cpus_do(recipe, tpu):
    name, params = recipe
    # With XLA, the CPU's dropout draws what the chip's draws.
    draws = name != "pretrained_classifier"
    settings = config(2, batch_size=4, steps=10, log_every=1, jit_compile=draws)
    losses = []
    for strategy in (tpu, None):
        own = dataclasses.replace(settings, cpu_devices=None) if strategy else settings
        runner = dt.Runner(name, own, params, strategy=strategy)
        losses.append([record["loss"] for record in runner.train(steps=2)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and losses[0][0] != losses[0][1]
