"""What a run tells of itself, and the scores that users add."""

import json
import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import changed, config, regression, regression_data, scalar_task, trained, weights
from processes import TESTS, records

import dist_train as dt
from dist_train.task import planned


def test_each_epoch_has_a_record_with_the_norm_before_clipping():
    task = scalar_task([1, 3, 10, 30], optimizer=lambda: keras.optimizers.SGD(clipnorm=0.1))
    history = trained(task, config(2, batch_size=2, epochs=2)).history
    assert [(record["step"], record["gradient_norm"]) for record in history] == [(2, 11), (4, 11)]


def test_a_row_that_is_looked_up_twice_counts_once_in_the_norm():
    def task():
        model = keras.Sequential([keras.layers.Embedding(2**20, 1)])
        rows = np.int32([7, 9, 7, 7])
        return dt.Task(
            model=model,
            optimizer=keras.optimizers.SGD(),
            loss=lambda _, p: p,
            train_data=(rows, rows),
        )

    (record,) = trained(task, config(2, 2, batch_size=4)).history
    assert record["gradient_norm"] == pytest.approx(np.hypot(3 / 4, 1 / 4))


@pytest.mark.slow
def test_total_steps_is_known_in_a_task_and_in_its_schedule():
    seen = []

    class Decay(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 1 - tf.cast(step, "float32") / dt.total_steps()

    def optimizer():
        seen.append(dt.total_steps())
        return keras.optimizers.SGD(Decay())

    task = scalar_task([1] * 3, optimizer=optimizer)
    runner = trained(task, config(2, batch_size=2, epochs=2))
    assert seen[-1] == 4 and weights(runner) == [-(1 + 0.75 + 0.5 + 0.25)]
    seen.clear()
    runner.rebuild()
    assert seen == [4]
    filtered = tf.data.Dataset.from_tensor_slices(([1.0], [1.0])).filter(lambda *_: True)
    with pytest.raises(dt.UsageError, match="does not tell its size"):
        dt.Runner(scalar_task(lambda: filtered, optimizer=optimizer), config(1, batch_size=1))
    with pytest.raises(dt.UsageError, match="only inside its task function"):
        dt.total_steps()
    assert planned.length(dt.Config(epochs=5, steps_per_epoch=2), 3, False).steps == 8


def test_more_evaluation_sets_and_the_averaged_weights(tmp_path, cli):
    x, y = regression_data(7, seed=1)
    task = changed(
        eval_sets=lambda: {"far": (x, y)},
        optimizer=lambda: keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.9),
    )
    runner = trained(task, config(2, batch_size=8, monitor="far/mae", workdir=tmp_path))
    model, live = runner.task.model, weights(runner)
    assert runner.history[-1]["far/mae"] == pytest.approx(np.abs(model(x) - y).mean())
    assert "The best far/mae is" in cli("status", f"--workdir={tmp_path}")
    averaged = runner.evaluate(ema=True)["far/loss"]
    assert all(map(np.array_equal, weights(runner), live))
    runner.task.optimizer.finalize_variable_values(model.trainable_weights)
    assert averaged == pytest.approx(np.square(model(x) - y).mean())


def test_a_hook_s_own_scores_are_recorded_monitored_and_kept_from_older_hooks(tmp_path, cli):
    kinds = set()

    def bleu(runner, event):
        kinds.add(event.kind)
        if event.kind == "epoch" and runner.is_chief:
            runner.log({"bleu": [0, 5, 9, 8, 7, 20][event.epoch]})

    settings = config(1, batch_size=23, epochs=20, monitor="bleu", patience=2, workdir=tmp_path)
    runner = trained(scalar_task([1] * 23), settings, hooks=[bleu])
    assert (
        kinds == {"train", "epoch"}
        and dt.Runner.open(
            tmp_path, "best", task=scalar_task([1] * 23), monitor="loss", patience=None
        ).step
        == 2
    )
    assert cli("status", f"--workdir={tmp_path}").strip() == (
        "run: finished early at step 4 with training loss -3"
        ": bleu made no gain in 2 evaluations. "
        "The best bleu is 9, at step 2."
    )
    runner.log({"bleu": 10})
    assert [record["bleu"] for record in records(tmp_path) if "bleu" in record] == [5, 9, 8, 7, 10]
    with pytest.raises(dt.UsageError, match="cannot be named 'step'"):
        runner.log({"step": 1})


def test_a_monitor_that_no_hook_logs_is_an_error_once_the_run_is_saved(tmp_path):
    settings = config(1, batch_size=23, monitor="val_mae", workdir=tmp_path)
    with pytest.raises(dt.UsageError, match="Did you mean 'mae'"):
        trained(regression, settings, hooks=[lambda *_: None])
    assert dt.Runner.open(tmp_path, monitor="loss").step == 1


def test_a_report_compares_runs_and_names_their_commit(tmp_path, cli):
    (tmp_path / "my_tasks.py").write_text((TESTS / "tasks.py").read_text())
    identity = "-c", "user.name=a", "-c", "user.email=a@localhost"
    for command in (
        ["init"],
        ["add", "."],
        [*identity, "commit", "-m", "a"],
        ["rev-parse", "HEAD"],
    ):
        commit = subprocess.check_output(["git", "-C", tmp_path, *command], text=True).strip()
    for name, seed in (("a", 1), ("<b>", 2)):
        flags = (
            f"--workdir={tmp_path / 'runs' / name}",
            f"--seed={seed}",
            "--steps=0",
            "--batch_size=8",
        )
        cli("train", f"--task={tmp_path / 'my_tasks.py'}:two_ways", "--cpu_devices=1", *flags)
    described = json.loads((tmp_path / "runs/a/run.json").read_text())
    assert described["commit"] == commit and described["versions"]["keras"] == keras.__version__
    assert "runs/report.html" in cli("report", f"--workdir={tmp_path / 'runs'}")
    both = (f"--workdir={tmp_path / 'runs' / name}" for name in ("<b>", "a"))
    cli("report", *both, f"--to={tmp_path / 'both.html'}")
    page = (tmp_path / "runs/report.html").read_text()
    assert page.partition("<img")[0] == (tmp_path / "both.html").read_text().partition("<img")[0]
    assert "<td>seed</td><td>2</td><td>1</td>" in page and "batch_size" not in page
    assert "<b>" not in page and "<td>&lt;b&gt;</td><td>loss</td>" in page
