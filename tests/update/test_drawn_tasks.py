"""A few of the tasks that soak/differential.py draws by the hundred."""

import drawn_tasks
import pytest

from dist_train.engine import autotune


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 8))]
)
@pytest.mark.sampled(3)
def test_a_drawn_task_trains_and_scores_as_in_keras(seed, monkeypatch):
    if seed % 2:  # As in a long run, with Grappler's rewrites and a pipeline for each replica.
        monkeypatch.setattr(autotune, "MEASURE_FROM_UPDATES", 0)
    assert drawn_tasks.outcome(seed) == "same"
