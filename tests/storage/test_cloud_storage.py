"""A gs:// workdir, through TensorFlow's real client and an emulator that injects faults."""

import json
import subprocess
import sys

import pytest
from helpers import assert_identical
from processes import SMALL, TESTS, environment, final_tensors, finish, records, run, start

pytestmark = pytest.mark.slow
QUICK_RETRIES = {"GCS_RETRY_CONFIG_INIT_DELAY_TIME_US": 1000, "GCS_RETRY_CONFIG_MAX_RETRIES": 2}
WORKDIR = "--workdir=gs://b/run [1]"


@pytest.fixture
def remote(bucket):
    """Like `cli`, in one process that has the emulator's environment."""
    variables = environment(**bucket.environment, **QUICK_RETRIES)
    command = [sys.executable, TESTS / "storage/cloud_cases.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=variables, **pipes) as child:

        def command_line(*arguments, code=0):
            print(json.dumps(arguments), file=child.stdin, flush=True)
            actual, output = json.loads(child.stdout.readline())
            assert actual == code, output
            return output

        yield command_line


def download(bucket, folder):
    for name, content in bucket.objects.items():
        path = folder / name.removeprefix("b/run [1]/")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            path.write_bytes(content)
    return folder


def test_outages_and_refusals_lose_nothing(bucket, remote, cli, tmp_path):
    flags = SMALL, "--checkpoint_every=2", "--keep_checkpoints=2", "--eval_every=12"
    remote("train", *flags, WORKDIR, "--steps=6")

    def committed():
        return sorted(name for name in bucket.objects if name.endswith("manifest.json"))

    before = dict(bucket.objects)
    for pattern, status, code, message in [
        ("run.json", 503, 69, "Nothing is lost"),
        ("run.json", 403, 1, "permission"),
        ("list .*checkpoints", 503, 69, "Nothing is lost"),
        ("read .*tensors.data", 503, 69, "Nothing is lost"),
        ("read .*manifest", 403, 1, "permission"),
    ]:
        bucket.fail(pattern, status)
        output = remote("train", WORKDIR, "--steps=12", code=code)
        assert message in output and "damaged" not in output and "elete" not in output
        assert bucket.objects == before, pattern

    # Listings that fail while old checkpoints are being removed never cost the new one.
    def listings_fail(request):
        saved = "b/run [1]/checkpoints/step-000000008/manifest.json" in bucket.objects
        return 503 if saved and request.verb == "list" and "checkpoints" in request.name else None

    bucket.fault = listings_fail
    assert "could not be removed yet" in remote("train", WORKDIR, "--steps=8")
    assert "step-000000008" in committed()[-1]
    bucket.fail("write .*step-000000010/manifest", 503)
    remote("train", WORKDIR, "--steps=12", code=69)
    bucket.fail("", 429, times=2)
    assert "Resuming from step 8" in remote("train", WORKDIR, "--steps=12")
    assert remote("status", WORKDIR).startswith("run: finished at step 12")

    cli("train", *flags, f"--workdir={tmp_path}/local")
    fetched = download(bucket, tmp_path / "fetched")
    assert_identical(final_tensors(fetched), final_tensors(tmp_path / "local"))
    steps = [record["step"] for record in records(fetched) if record["split"] == "train"]
    assert steps == [2, 4, 6, 8, 10, 12]


def test_a_record_each_update_costs_no_request(bucket, remote):
    remote("train", SMALL, WORKDIR, "--steps=300", "--log_every=1", "--eval_every=300")
    written = [request for request in bucket.requests if request.verb in ("write", "copy")]
    metrics = bucket.objects["b/run [1]/metrics.jsonl"]
    assert len(metrics.splitlines()) == 301 and len(written) < 60
    assert sum(request.size for request in written if "metrics" in request.name) == 2 * len(metrics)


def test_a_dataset_whose_preparation_was_killed_is_prepared_again(bucket):
    program = [
        "-c",
        "import dist_train as dt, datasets\n"
        "print('SIZE', dt.data.tfds(datasets.Numbers(data_dir='gs://b/data')).size)",
    ]

    def kill_before_the_shards_are_in_place(request):
        if request.verb == "copy" and "1.0.0/numbers-train" in request.name:
            first.kill()
            return 503
        return None

    bucket.fault = kill_before_the_shards_are_in_place
    first = start(program=program, env=bucket.environment)
    finish(first, -9)
    assert "b/data/numbers/1.0.0/dataset_info.json" in bucket.objects
    bucket.fault = lambda request: None
    assert "SIZE 23" in run(program=program, env=bucket.environment)
    assert not any(name.endswith(".preparing") for name in bucket.objects)
