"""Checkpoints, and runs that go on from them."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
import tasks
import tensorflow as tf
from helpers import (
    assert_close,
    assert_identical,
    config,
    regression,
    scalar_task,
    trained,
    w,
    weights,
)
from processes import (
    COLD,
    SMALL,
    TESTS,
    final_tensors,
    finish,
    need_programs,
    records,
    run,
    start,
    wait_for,
    wait_for_pid,
)

import dist_train as dt
from dist_train.storage import checkpoint
from dist_train.storage.migrate import FORMAT
from dist_train.storage.workdir import Workdir


class Crash(Exception):
    pass


def crash_at(step):
    def hook(runner, event):
        if event.step == step:
            raise Crash

    return [hook]


def saved(workdir):
    return checkpoint.names(Workdir(str(workdir)))


@pytest.mark.parametrize(
    ("params", "extra"),
    [
        pytest.param({}, {"precision": "mixed_float16"}, marks=pytest.mark.core),
        ({"grow_to": 7}, {"shard_optimizer": True}),
    ],
)
@pytest.mark.slow
@pytest.mark.sampled(2)
def test_a_broken_run_ends_identical_to_an_unbroken_one(tmp_path, params, extra):
    def settings(name):
        return config(
            2,
            2,
            batch_size=8,
            shuffle=True,
            epochs=9,
            log_every=4,
            checkpoint_every=3,
            workdir=tmp_path / name,
            **extra,
        )

    whole = trained(tasks.everything, settings("whole"), params=params)
    assert whole.step == 30  # Early stopping ends it, after six epochs of five updates.
    for step in (8, 20):
        with pytest.raises(Crash):
            trained(tasks.everything, settings("broken"), params=params, hooks=crash_at(step))
    resumed = dt.Runner(tasks.everything, settings("broken"))
    assert (resumed.step, resumed.params["width"]) == (20, params.get("grow_to", 6))
    resumed.train()
    assert_identical(final_tensors(tmp_path / "broken"), final_tensors(tmp_path / "whole"))
    assert records(tmp_path / "broken") == records(tmp_path / "whole")
    assert dt.Runner(tasks.everything, settings("broken")).train() == []


@pytest.mark.slow
def test_a_run_resumes_on_other_layouts(tmp_path):
    common = {"batch_size": 5, "shuffle": True, "epochs": 3}
    for replicas, k, shard in ((2, 2, True), (1, 3, False), (3, 1, True)):
        runner = dt.Runner(
            regression, config(replicas, k, shard_optimizer=shard, workdir=tmp_path, **common)
        )
        runner.train(steps=None if replicas == 3 else 4)
    assert runner.step == 15
    assert_close(weights(runner), weights(trained(regression, config(1, **common))))


def test_a_dataset_replays_and_says_so(tmp_path, capsys):
    task = scalar_task(lambda: tf.data.Dataset.from_tensor_slices((2.0 ** np.arange(8),) * 2))
    settings = config(batch_size=2, shuffle=True, workdir=tmp_path, quiet=False)
    dt.Runner(task, settings).train(steps=2)
    assert w(trained(task, settings)) == -255 / 2
    assert "Replaying this epoch's first 4 elements" in capsys.readouterr().err


def test_the_last_few_and_the_best_are_kept(tmp_path):
    task = scalar_task([1] * 4, eval_data=(-np.ones(2),) * 2)
    trained(
        task,
        config(batch_size=2, epochs=5, checkpoint_every=1, keep_checkpoints=2, workdir=tmp_path),
    )
    assert saved(tmp_path) == ["step-000000002", "step-000000009", "step-000000010"]
    assert w(dt.Runner.open(tmp_path, "best", task=task)) == -2
    assert tf.train.load_variable(f"{tmp_path}/checkpoints/step-000000009/tensors", "model/w") == -9


def test_saves_also_come_by_time(tmp_path):
    trained(
        scalar_task([1] * 6),
        config(batch_size=2, log_every=1, checkpoint_seconds=0, workdir=tmp_path),
    )
    assert saved(tmp_path) == [f"step-00000000{step}" for step in (1, 2, 3)]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[0] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("tensors.data-00000-of-00001", flip_a_bit),
        ("tensors.data-00000-of-00001", lambda path: os.truncate(path, 3)),
        ("tensors.index", os.remove),
        ("manifest.json", os.remove),
        (
            "manifest.json",
            lambda path: path.write_text(path.read_text().replace('"step": 4', '"step": 5')),
        ),
    ],
)
def test_damage_falls_back_to_the_checkpoint_before(tmp_path, capsys, file, damage):
    task, settings = (
        scalar_task([1] * 8),
        config(1, batch_size=2, log_every=1, checkpoint_every=2, workdir=tmp_path),
    )
    trained(task, settings)
    before = records(tmp_path)
    damage(tmp_path / "checkpoints/step-000000004" / file)
    runner = dt.Runner(task, settings)
    assert runner.step == 2 and "the one before it is used" in capsys.readouterr().err
    runner.train()
    assert (final_tensors(tmp_path)["model/w"], records(tmp_path)) == (-4, before)


def test_a_run_with_no_whole_checkpoint_is_not_silently_restarted(tmp_path):
    task, settings = scalar_task([1, 1]), config(1, batch_size=2, workdir=tmp_path)
    trained(task, settings)
    flip_a_bit(tmp_path / "checkpoints/step-000000001/manifest.json")
    with pytest.raises(dt.UsageError, match="Every checkpoint"):
        dt.Runner(task, settings)


@pytest.mark.slow
def test_changes_are_refused_with_the_difference_unless_asked_for(tmp_path):
    first = trained(regression, config(batch_size=8, workdir=tmp_path), params={"width": 5})
    changed = {"batch_size": 4, "seed": 1, "epochs": 2, "workdir": tmp_path}
    with pytest.raises(dt.UsageError) as caught:
        dt.Runner(regression, config(**changed), {"width": 6})
    for line in ("width: 5 before, 6 now", "seed: 0 before, 1 now", "batch_size: 8 before, 4 now"):
        assert line in str(caught.value)
    with pytest.raises(dt.UsageError, match="task: 'helpers:regression' before"):
        dt.Runner(tasks.small, first.config)
    allowed = dt.Runner(regression, config(**changed, allow_changes=True), {"width": 6, "lr": 0.01})
    assert np.array_equal(weights(allowed)[0][:, :5], weights(first)[0])
    assert allowed.task.optimizer.learning_rate.numpy() == np.float32(0.01)
    assert trained(regression, config(**changed)).step == 3 + 6


@pytest.mark.slow
def test_init_from_takes_weights_only(tmp_path):
    first = trained(regression, config(batch_size=8, workdir=tmp_path / "a"))
    second = dt.Runner(regression, config(1, batch_size=4, seed=5, init_from=tmp_path / "a"))
    assert all(map(np.array_equal, weights(second), weights(first)))
    assert second.step == second.task.optimizer.iterations.numpy() == 0


def test_a_stale_runner_cannot_overwrite_a_newer_ones_work(tmp_path):
    stale, fresh = (
        dt.Runner(regression, config(1, batch_size=8, workdir=tmp_path)) for _ in range(2)
    )
    fresh.train()
    with pytest.raises(dt.UsageError, match="Another runner has trained"):
        stale.train()


def test_a_url_workdir_goes_through_tensorflows_file_layer(tmp_path):
    """file:// takes the same branches as gs://."""
    settings = config(
        batch_size=4,
        log_every=2,
        checkpoint_every=1,
        keep_checkpoints=1,
        workdir=f"file://{tmp_path}/run",
    )
    task = scalar_task([1] * 24)
    with pytest.raises(Crash):
        trained(task, settings, hooks=crash_at(4))
    assert w(trained(task, settings)) == -6
    assert [record["step"] for record in records(tmp_path / "run")] == [2, 4, 6]
    assert saved(settings.workdir) == ["step-000000006"]


@pytest.mark.core
@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_workdir_of_each_format_opens_whole(tmp_path, number):
    shutil.copytree(TESTS / f"fixtures/format_{number}", tmp_path / "run")
    stored = final_tensors(tmp_path / "run")
    described = json.loads((tmp_path / "run/run.json").read_text())
    runner = dt.Runner(
        tasks.everything, dt.Config(**described["config"] | {"workdir": tmp_path / "run"})
    )
    assert (runner.step, runner.params["width"]) == (7, 7)
    assert runner.engine.program.plan.has_lanes == (number > 2)  # Streamed files keep their order.
    assert_identical(runner.engine.state.snapshot(), stored)
    expected = json.loads((TESTS / "fixtures/continued.json").read_text())
    losses = {f"{r['split']} {r['step']}": r["loss"] for r in runner.train()}
    # The stored answer has one record for the 13 examples before the epoch's end and the 16 after.
    losses["train 12"] = (13 * losses.pop("train 10") + 16 * losses["train 12"]) / 29
    assert losses == pytest.approx(expected, rel=1e-4)


def test_a_later_format_is_refused(tmp_path, cli):
    shutil.copytree(TESTS / "fixtures/format_1", tmp_path / "run")
    path = tmp_path / "run/run.json"
    path.write_text(path.read_text().replace('"format": 1', '"format": 99'))
    assert "Upgrade dist_train" in cli("train", f"--workdir={tmp_path / 'run'}", code=2)


@pytest.mark.slow
def test_a_live_run_is_guarded_and_a_killed_one_resumes(tmp_path, cli, monkeypatch):
    flags = SMALL, "--cpu_devices=2", "--checkpoint_every=3"
    cli("train", *flags, f"--workdir={tmp_path / 'whole'}")
    workdir, marker = f"--workdir={tmp_path / 'run'}", tmp_path / "marker"
    process = start("train", *flags, workdir, env={"ACT": f"0 6 wait {marker}"})
    pid = wait_for_pid(marker)
    assert cli("status", workdir).startswith("run: running")
    assert f"process {pid}" in cli("train", workdir, code=2)
    process.kill()
    finish(process, -signal.SIGKILL)
    assert cli("status", workdir).startswith("run: dead")
    assert "Resuming from step" in cli("train", workdir)
    assert_identical(final_tensors(tmp_path / "run"), final_tensors(tmp_path / "whole"))
    assert records(tmp_path / "run") == records(tmp_path / "whole")
    assert "the environment variable ACT" in cli("train", workdir, code=2)
    monkeypatch.setenv("ACT", f"0 6 wait {marker}")
    assert "The run ended at step 12" in cli("train", workdir)
    cli("train", workdir, "--epochs=4")
    assert cli("status", workdir).startswith("run: finished at step 16")


@pytest.mark.parametrize("how", ["SIGINT", "stop"])
@pytest.mark.slow
@pytest.mark.sampled(2)
def test_a_request_to_stop_saves_and_exits_75(tmp_path, cli, how):
    process = start(
        "train",
        SMALL,
        "--steps=100000000",
        "--log_every=100000000",
        "--eval_every=100000000",
        f"--workdir={tmp_path}",
        env=COLD,
    )
    wait_for(lambda: Workdir(str(tmp_path)).last_status().get("step"))
    if how == "stop":
        cli("stop", f"--workdir={tmp_path}")
    else:
        process.send_signal(signal.SIGINT)
    output = finish(process, 75)
    step = final_tensors(tmp_path)["optimizer/objective_0/iteration"]
    assert f"Stopped at step {step}." in output
    assert output.startswith("Using OneDeviceStrategy"), (
        "TensorFlow's start-up noise should be hidden"
    )


@pytest.mark.slow
def test_sigterm_in_an_evaluation_leaves_it_to_the_resume(tmp_path, cli):
    marker, workdir = tmp_path / "marker", tmp_path / "run"
    task = f"--task={TESTS / 'tasks.py'}:slow_evaluation"
    process = start(
        "train",
        task,
        f"--set=marker={marker}",
        "--batch_size=8",
        "--nojit_compile",
        f"--workdir={workdir}",
    )
    wait_for(marker.exists)
    process.terminate()
    finish(process, 75)
    assert [record["split"] for record in records(workdir)] == ["train"]
    cli("train", f"--workdir={workdir}")
    assert [(record["split"], record["step"]) for record in records(workdir)] == [
        ("train", 4),
        ("eval", 4),
    ]


@pytest.mark.slow
def test_a_full_disk_is_named_and_spares_earlier_checkpoints(tmp_path):
    need_programs("unshare", "mount", root=True)
    (tmp_path / "disk").mkdir()
    script = (
        'mount -t tmpfs -o size=700k none disk && "$@"; code=$?; cp -r disk/run kept; exit $code'
    )
    flags = SMALL, "--set=width=4000", "--checkpoint_every=1", "--workdir=disk/run"
    output = run(
        "train",
        *flags,
        code=1,
        cwd=tmp_path,
        prefix=["unshare", "--mount", "sh", "-c", script, "sh"],
    )
    assert (
        "No space left" in output
        and "Earlier checkpoints are whole" in output
        and "Traceback" not in output
    )
    assert final_tensors(tmp_path / "kept")["optimizer/objective_0/iteration"] == 2
