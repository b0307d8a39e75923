"""The steps of `selftest`, with a GPU's loop and Keras's GPU defaults, and as TPU programs."""

import pytest

import dist_train as dt
from dist_train.check import local
from dist_train.distribute import strategy as strategies
from dist_train.selftest import first_hour, known_answers

pytestmark = pytest.mark.slow

BEYOND_THE_LOOP = list(first_hour.STEPS)[1 + len(known_answers.CASES) :]
# test_tpu_programs.py has what the other steps would show.
ON_A_TPU = [
    "bfloat16 and int8 weights with LoRA",
    "evaluate and predict",
    "export and reload",
    "a Keras script",
    "check",
    "sweep",
]


def outcome(name, strategy, monkeypatch, **settings):
    monkeypatch.setattr(strategies, "create", lambda _: strategy)
    monkeypatch.setattr(first_hour, "_TIMED_SECONDS", 0.01)
    monkeypatch.setattr(local, "_TIMED_SECONDS", 0.01)
    monkeypatch.setattr(first_hour, "_WIDTH", 8)
    monkeypatch.setattr(first_hour, "_HUNGRY_VALUES", 4)
    return first_hour.STEPS[name](dt.Config(quiet=True, **settings))


@pytest.mark.parametrize("name", first_hour.STEPS)
def test_with_the_loop_of_a_gpu(name, gpus, keras_sees_a_gpu, monkeypatch):
    settings = {} if name in BEYOND_THE_LOOP else {"jit_compile": False}
    assert "left out" not in outcome(name, gpus, monkeypatch, **settings)


@pytest.mark.parametrize("name", ON_A_TPU)
def test_as_tpu_programs(name, tpu, monkeypatch):
    assert "left out" not in outcome(name, tpu, monkeypatch)
