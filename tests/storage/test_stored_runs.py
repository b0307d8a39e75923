"""What a release has written opens, and goes on to the result that the release would have had."""

import json
import shutil

import numpy as np
import pytest
import stored_runs
from processes import TESTS, contents

from dist_train.storage.migrate import FORMAT


@pytest.fixture(params=range(2, FORMAT + 1))
def results(tmp_path, request):
    shutil.copytree(
        TESTS / f"fixtures/more_of_format_{request.param}", tmp_path, dirs_exist_ok=True
    )
    return json.loads((tmp_path / "results.json").read_text())


def test_a_frozen_store_and_a_plan_resume(tmp_path, results):
    runner = stored_runs.train_frozen_and_gathered(tmp_path / "frozen", steps=9)
    trained = stored_runs.flat(runner.task.model.trainable_weights)
    np.testing.assert_allclose(trained, results["frozen"], atol=1e-5)
    assert len(list((tmp_path / "frozen/checkpoints").glob("frozen-*"))) == 1


@pytest.mark.core
def test_a_program_that_stopped_in_its_second_call_resumes(tmp_path, results):
    before = contents(tmp_path / "program/fit-001/checkpoints")
    for name, values in stored_runs.two_calls(tmp_path / "program").items():
        np.testing.assert_allclose(values, results["program"][name], atol=1e-5, err_msg=name)
    assert contents(tmp_path / "program/fit-001/checkpoints") == before


def test_a_sweep_goes_on(tmp_path, results):
    before = contents(tmp_path / "sweep/trials/000")
    scores = {
        t["values"]["width"]: t["score"] for t in stored_runs.sweep(tmp_path / "sweep", [3, 2])
    }
    assert scores.keys() == {3, 2} and scores[3] == results["sweep"]
    assert contents(tmp_path / "sweep/trials/000") == before
