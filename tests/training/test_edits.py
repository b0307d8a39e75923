"""A task or a sweep whose code, flags or data have changed is refused. A comment is no change."""

import string

import keras
import pytest
from absl import flags
from helpers import config, regression, regression_data, trained

import dist_train as dt

flags.DEFINE_float("factor_of_the_loss", 1.0, "")
TASK = string.Template("""
import keras, numpy as np, dist_train as dt
from absl import flags
$comment
def loss(y, output):
    return FLAGS.factor_of_the_loss * (y - output) ** $power

FLAGS = flags.FLAGS

def task(width=2):
    layers = keras.layers.Dense(width, "$activation"), keras.layers.Dense(1)
    data = np.loadtxt("$rows", ndmin=2)
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 5, $decay)
    return dt.Task(
        model=keras.Sequential(layers),
        optimizer=keras.optimizers.SGD(rate),
        loss=loss,
        train_data=dt.data.arrays(data, data).map(lambda x, y: (x * $scale, y)),
        eval_data=(data, data),
    )
""")


@pytest.fixture
def task(tmp_path):
    flags.FLAGS.mark_as_parsed()
    (rows := tmp_path / "rows.txt").write_text("0.5\n" * 100)
    parts = {"comment": "", "power": 2, "activation": "relu", "decay": 0.9, "scale": 1}

    def edited(**edits):
        scope = {"__name__": "__main__"}
        exec(TASK.substitute(parts | edits, rows=rows), scope)
        return scope["task"]

    yield edited
    flags.FLAGS.factor_of_the_loss = 1.0


def test_an_edited_task_is_refused_with_what_differs(task, tmp_path):
    settings = {"batch_size": 50, "workdir": tmp_path / "run"}
    trained(task(), config(1, **settings))
    assert dt.Runner(task(comment="\n# A comment.\n"), config(2, 2, **settings)).step == 2
    for named, edit in {
        "the loss": {"power": 4},
        "the model": {"activation": "tanh"},
        "the optimizer": {"decay": 0.5},
        "the code that makes train_data": {"scale": 2},
    }.items():
        with pytest.raises(dt.UsageError, match=f"\n  {named}: changed\n"):
            dt.Runner(task(**edit), config(1, **settings))
    flags.FLAGS.factor_of_the_loss = 0.5
    with pytest.raises(dt.UsageError, match=r"--factor_of_the_loss: 1\.0 before, 0\.5 now"):
        dt.Runner(task(), config(1, **settings))
    trained(task(), config(1, **settings, epochs=2, allow_changes=True))
    (tmp_path / "rows.txt").write_text("0.5\n" * 99 + "0.6\n")
    with pytest.raises(dt.UsageError, match="checkpoint:\n  train_data: changed\nUndo"):
        dt.Runner(task(), config(1, **settings))


def test_a_task_is_the_same_however_many_models_the_process_has_made(tmp_path):
    def task():
        inner = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        model = keras.Model(x := keras.Input((3,)), inner(x))
        return dt.Task(**vars(regression()) | {"model": model})

    settings = config(1, batch_size=23, workdir=tmp_path)
    trained(task, settings)
    assert dt.Runner(task, settings).step == 1


def test_a_sweep_does_not_rank_trials_of_other_code_or_data(task, tmp_path):
    def sweep(function, **more):
        settings = config(1, batch_size=100, workdir=tmp_path / "sweep", **more)
        return dt.sweep(function, settings, {"width": [2]})

    first = sweep(task())
    assert sweep(task(comment="# A comment.")) == first
    with pytest.raises(dt.UsageError, match="the task function: changed"):
        sweep(task(power=4))
    (tmp_path / "rows.txt").write_text("0.6\n" * 100)
    with pytest.raises(dt.UsageError, match="train_data: changed"):
        sweep(task())
    assert sweep(task(), allow_changes=True) == first


def test_a_longer_run_says_that_its_schedule_is_stretched_and_keeps_its_names(tmp_path, capsys):
    def task():
        x, y = regression_data()
        rate = keras.optimizers.schedules.CosineDecay(0.01, dt.total_steps())
        return dt.Task(
            model=keras.layers.Dense(2, "sigmoid"),
            optimizer=keras.optimizers.SGD(rate),
            loss="mse",
            metrics=[keras.metrics.AUC()],
            train_data=(x, y > 0),
            eval_data=(x, y > 0),
        )

    for epochs in (1, 2):
        runner = trained(
            task, config(1, batch_size=8, epochs=epochs, workdir=tmp_path, monitor="auc")
        )
    assert runner.step == 6 and "auc" in runner.history[-1]
    assert "total_steps() was 3 and is now 6" in capsys.readouterr().err
