"""Ordinary Keras scripts give the weights and the History that plain `fit` gives them."""

import json

import pytest
from keras_runs import SCRIPT, assert_same_result, plainly

slow, core = pytest.mark.slow, pytest.mark.core
PROGRAMS = [
    pytest.param("transfer_learning", marks=slow),
    pytest.param("imbalanced_classes", marks=core),
    pytest.param("several_inputs_and_outputs", marks=core),
    pytest.param("masked_rnn", marks=slow),
    pytest.param("transformer", marks=slow),
    pytest.param("segmentation", marks=slow),
    pytest.param("siamese_network", marks=slow),
    pytest.param("distillation", marks=slow),
    pytest.param("sparse_autoencoder", marks=slow),
    pytest.param("endpoint_layer", marks=slow),
    pytest.param("recommender", marks=slow),
    pytest.param("time_series", marks=slow),
    pytest.param("files_in_a_py_dataset", marks=slow),
    pytest.param("accumulating_from_a_generator", marks=slow),
    pytest.param("own_callback", marks=slow),
    pytest.param("text_classification", marks=slow),
    "own_step_with_compiled_parts",
    pytest.param("variational_autoencoder", marks=slow),
    pytest.param("gan", marks=slow),
    pytest.param("gan_from_one_pass", marks=core),
    pytest.param("wasserstein_gan", marks=slow),
    pytest.param("self_supervision_with_an_averaged_network", marks=slow),
    pytest.param("adversarial_training", marks=slow),
    pytest.param("q_learning", marks=slow),
]


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled(3)
def test_a_script_learns_and_reports_as_under_plain_fit(name, cli, tmp_path, monkeypatch, request):
    """Batches of 10 become micro-batches of 4, 3 and 3, which two replicas share unevenly."""
    expected = plainly(name, tmp_path / "plain.json", monkeypatch)
    request.getfixturevalue("keras_sees_a_gpu")  # The script's own evaluate and predict use XLA.
    flags = "--cpu_devices=2", "--accumulation_steps=3", "--nojit_compile"
    said = cli("run", *flags, "--", SCRIPT, name, tmp_path / "ours.json")
    assert_same_result(json.loads((tmp_path / "ours.json").read_text()), expected)
    assert "warning: " not in said
