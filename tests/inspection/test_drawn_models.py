"""A few of the models that soak/differential.py draws by the hundred, one of each kind."""

import drawn_models
import pytest


@pytest.mark.slow
@pytest.mark.parametrize("seed", [15, 16, 17, 3, 24])
def test_a_drawn_model_trains_as_in_keras_on_every_device(seed):
    assert drawn_models.outcome(seed) == "same, cut"
