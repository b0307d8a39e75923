"""What finished models leave behind. Each case needs a process with no other XLA function."""

import json

import pytest
from processes import TESTS, run

pytestmark = pytest.mark.slow


@pytest.mark.core
def test_xla_programs_go_with_their_runner_and_never_from_under_a_live_function():
    output = run(program=[TESTS / "compat/cleanup_cases.py"])
    found = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    assert found == {
        "in use by a live runner": True,
        "left after a runner": 0,
        "left beside the user's function": 4,  # A cache and its profiler, on each of two devices.
    }
