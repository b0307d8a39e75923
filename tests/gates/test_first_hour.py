"""The steps of `selftest`, with a GPU's loop and Keras's GPU defaults, and as TPU programs."""

import pytest

import dist_train as dt
from dist_train.distribute import strategy as strategies
from dist_train.selftest import first_hour, known_answers

pytestmark = pytest.mark.slow

# test_tpu_programs.py has what the known answers would show of a TPU.
BEYOND_THE_LOOP = list(first_hour.STEPS)[1 + len(known_answers.CASES) :]
ON_A_TPU = [name for name in BEYOND_THE_LOOP if not name.startswith(("speed", "mixed", "running"))]


def outcome(name, strategy, monkeypatch, **settings):
    monkeypatch.setattr(strategies, "create", lambda _: strategy)
    monkeypatch.setattr(first_hour, "_TIMED_SECONDS", 0.01)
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
