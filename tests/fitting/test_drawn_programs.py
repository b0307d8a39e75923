"""A few of the scripts that soak/differential.py draws by the hundred."""

import drawn_programs
import pytest


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
@pytest.mark.sampled(2)
def test_a_drawn_script_trains_as_in_keras_and_in_our_loop(seed):
    assert drawn_programs.outcome(seed) in ("same, cut", "same, uncut")
