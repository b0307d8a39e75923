"""A few of the tasks that soak/differential.py draws by the hundred."""

import drawn_tasks
import pytest


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 8))]
)
@pytest.mark.sampled(3)
def test_a_drawn_task_trains_and_scores_as_in_keras(seed, request):
    if seed % 2 == 0:
        request.getfixturevalue("short_run")
    assert drawn_tasks.outcome(seed) == "same"
