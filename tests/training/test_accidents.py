"""Ordinary accidents: other people's files, edited tasks, and every way out of a run."""

import functools
import shutil
import signal
import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import config, regression, scalar_task, trained, w
from processes import (
    COLD,
    SMALL,
    TESTS,
    contents,
    final_tensors,
    finish,
    is_idle,
    need_programs,
    records,
    start,
    start_group,
    wait_for,
    wait_for_pid,
)

import dist_train as dt
from dist_train.export import export
from dist_train.storage.workdir import Workdir

ONES = scalar_task([1] * 8)


def settings(workdir, **more):
    return config(1, **{"batch_size": 2, "workdir": workdir} | more)


@pytest.mark.parametrize(
    "name", ["checkpoints/step-500/model", "metrics.jsonl", "stop", "sweep.json"]
)
def test_someone_elses_files_are_refused_untouched(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(dt.UsageError, match="another workdir"):
        dt.Runner(ONES, settings(tmp_path))
    assert contents(tmp_path) == before


def test_a_run_without_its_manifests_is_refused_and_one_without_its_record_resumes(tmp_path):
    trained(ONES, settings(tmp_path / "a", checkpoint_every=2))
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("manifest.json"))
    before = contents(tmp_path / "b")
    with pytest.raises(dt.UsageError, match="copy those files too"):
        dt.Runner(ONES, settings(tmp_path / "b"))
    assert contents(tmp_path / "b") == before
    (tmp_path / "a/run.json").unlink()
    assert dt.Runner(ONES, settings(tmp_path / "a")).step == 4


@pytest.mark.parametrize("name", ["widths=[64,32]", "back\\slash*"])
def test_a_path_is_no_pattern(tmp_path, name):
    trained(ONES, settings(tmp_path / name))
    assert w(dt.Runner(ONES, settings(tmp_path / name))) == -4


def rated(lr: float = 1.0):
    return scalar_task([1] * 8, optimizer=lambda: keras.optimizers.SGD(lr))()


def test_a_runner_writes_nothing_until_it_trains(tmp_path):
    first, _ = (dt.Runner(rated, settings(tmp_path / "a"), {"lr": lr}) for lr in (0.01, 0.5))
    assert not (tmp_path / "a").exists()
    first.train()
    assert Workdir(str(tmp_path / "a")).description()["params"] == {"lr": 0.01}


def test_a_failed_hook_saves_and_is_called_again_but_those_before_it_are_not(tmp_path):
    calls = []

    def fragile(runner, event):
        calls.append("fragile")
        if len(calls) == 2:
            raise BrokenPipeError

    hooks = [lambda runner, event: calls.append("first"), fragile]
    with pytest.raises(BrokenPipeError):
        trained(ONES, settings(tmp_path), hooks=hooks)
    assert final_tensors(tmp_path)["model/w"] == -4
    trained(ONES, settings(tmp_path), hooks=hooks)
    assert calls == ["first", "fragile", "fragile", "first", "fragile"]
    assert [record["step"] for record in records(tmp_path)] == [4]


def test_an_input_error_leaves_the_step_count_true_and_saves(tmp_path):
    def checked(x, y):
        return tf.debugging.check_numerics(x, "bad record"), y

    def data():
        x = np.float32([1] * 37 + [np.nan] * 3)
        return tf.data.Dataset.from_tensor_slices((x, x)).map(checked)

    runner = dt.Runner(scalar_task(data), settings(tmp_path))
    for _ in range(2):
        with pytest.raises(tf.errors.InvalidArgumentError, match="bad record"):
            runner.train()
        assert 10 < runner.step == runner.task.optimizer.iterations.numpy() == -w(runner)
    assert final_tensors(tmp_path)["model/w"] == w(runner)


def test_the_best_is_saved_before_a_hook_rebuilds(tmp_path):
    def wipe(runner, event):
        if event.kind == "eval":
            runner.rebuild(weights=[np.float32(7)])

    task = scalar_task([1] * 4, eval_data=(np.ones(2),) * 2)
    trained(task, settings(tmp_path), hooks=[wipe])
    assert [w(dt.Runner.open(tmp_path, which, task=task)) for which in ("best", "latest")] == [
        -2,
        7,
    ]


def test_a_run_with_no_finite_score_says_why_it_has_no_best(tmp_path):
    task = scalar_task([1] * 4, eval_data=(np.full(2, np.nan),) * 2)
    trained(task, settings(tmp_path))
    with pytest.raises(dt.UsageError, match="no evaluation of it has a finite score"):
        dt.Runner.open(tmp_path, "best", task=task)


def test_an_edited_task_is_shown_and_a_removed_parameter_strands_nothing(tmp_path, capsys):
    def task(lr=1.0, unused=0):
        return rated(lr)

    trained(task, settings(tmp_path))

    def task(lr=0.5, unused=0):
        return scalar_task([1] * 10)()

    with pytest.raises(dt.UsageError, match="8 before, 10 now"):
        dt.Runner(task, settings(tmp_path))

    def task(lr=0.5, unused=0):
        return rated(lr)

    dt.Runner(task, settings(tmp_path, quiet=False))
    assert "default of lr: 1.0 before, 0.5 now" in capsys.readouterr().err

    def task(lr=1.0):
        return rated(lr)

    with pytest.raises(dt.UsageError, match="unused: a parameter before"):
        dt.Runner(task, settings(tmp_path))
    assert w(dt.Runner(task, settings(tmp_path, allow_changes=True))) == -4


def test_an_export_keeps_the_live_weights_and_refuses_a_file(tmp_path):
    averaging = functools.partial(keras.optimizers.SGD, 1.0, use_ema=True, ema_momentum=0.5)
    runner = trained(scalar_task([1] * 8, optimizer=averaging), settings(None))
    (tmp_path / "file").touch()
    with pytest.raises(dt.UsageError, match="is a file"):
        export(runner, str(tmp_path / "file"), ema=True)
    assert w(runner) == -4


@pytest.mark.slow
def test_a_closed_pipe_does_not_end_a_run_and_sighup_saves_it(tmp_path):
    marker, workdir = tmp_path / "marker", tmp_path / "run"
    process = start("train", SMALL, f"--workdir={workdir}", env={"ACT": f"0 6 wait {marker}"})
    process.stdout.close()
    wait_for_pid(marker)
    process.send_signal(signal.SIGHUP)
    assert process.wait(120) == 75
    assert final_tensors(workdir)["optimizer/objective_0/iteration"] == 6


@pytest.mark.slow
@pytest.mark.parametrize(("numbers", "code"), [([signal.SIGINT] * 2, 130), ([signal.SIGTERM], 1)])
@pytest.mark.sampled(2)
def test_a_run_whose_input_blocks_can_be_ended(tmp_path, numbers, code):
    flags = f"--task={TESTS / 'tasks.py'}:blocking", f"--set=marker={tmp_path}/marker"
    process = start("train", *flags, env={"DIST_TRAIN_BLOCKED_SECONDS": 2, **COLD})
    wait_for((tmp_path / "marker").exists)
    wait_for(lambda: is_idle(process.pid))
    for number in numbers:
        process.send_signal(number)
        wait_for(lambda: is_idle(process.pid))
    finish(process, code)


@pytest.mark.slow
def test_a_hook_that_fails_on_one_worker_lets_the_group_save(tmp_path):
    act = {"ACT": f"1 6 raise {tmp_path / 'marker'}"}
    chief, other = start_group("train", SMALL, f"--workdir={tmp_path}/run", env=act)
    assert "socket is dead" in finish(other, 1) and "another worker" in finish(chief, 1)
    assert final_tensors(tmp_path / "run")["optimizer/objective_0/iteration"] == 6


def test_looking_at_a_run_writes_nothing_to_it(tmp_path, cli):
    trained(ONES, settings(tmp_path / "run"))
    (tmp_path / "run/lock").unlink(missing_ok=True)
    before, workdir = contents(tmp_path / "run"), f"--workdir={tmp_path}/run"
    assert "finished" in cli("status", workdir)
    cli("logs", workdir)
    cli("report", workdir, f"--to={tmp_path}/page.html")
    assert contents(tmp_path / "run") == before


@pytest.mark.slow
def test_the_best_of_another_model_no_longer_applies(tmp_path):
    def task(width=2):
        made = regression(width)
        scale = 1 if width == 2 else 100
        return dt.Task(**vars(made) | {"eval_data": (made.eval_data[0], scale * made.eval_data[1])})

    trained(task, settings(tmp_path, steps=1))
    trained(task, settings(tmp_path, steps=2, allow_changes=True), params={"width": 3})
    assert dt.Runner.open(tmp_path, "best", task=task).step == 2


@pytest.fixture
def small_disk(tmp_path):
    """A disk of 1 MiB, with a function that fills it and one that frees it again."""
    need_programs("mount", root=True)
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", disk], check=True)

    def fill():
        with pytest.raises(OSError, match="No space"):
            (disk / "ballast").write_bytes(bytes(2**21))

    yield disk, fill, (disk / "ballast").unlink
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_is_named_and_a_retry_works(small_disk):
    disk, fill, free = small_disk
    runner = trained(ONES, settings(None))
    actions = [
        lambda: export(runner, str(disk / "model")),
        lambda: dt.sweep(ONES, settings(disk / "sweep"), {"epochs": [1]}),
    ]
    for action in actions:
        fill()
        with pytest.raises(dt.StorageError, match="Free some space"):
            action()
        free()
        action()
    assert tf.saved_model.load(str(disk / "model"))([2.0]) == -8
