"""The outer loop: records, hooks, several runners, and mistakes in a task."""

import gc
import glob
import signal
import time
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Scalar, config, regression, scalar_task, trained, w, weights
from processes import records
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import dist_train as dt


def test_intervals_need_not_divide_each_other(tmp_path):
    events = []
    settings = config(
        batch_size=5, steps=11, log_every=3, eval_every=4, steps_per_loop=5, workdir=tmp_path
    )
    runner = trained(
        regression, settings, hooks=[lambda _, event: events.append(f"{event.kind} {event.step}")]
    )
    assert ", ".join(events) == (
        "train 3, eval 4, train 5, epoch 5, train 6, eval 8, train 9, train 10, epoch 10, "
        "train 11, eval 11"
    )
    written = records(tmp_path)
    assert [(r["split"], r["step"], r["loss"]) for r in written] == [
        (r["split"], r["step"], r["loss"]) for r in runner.history
    ]
    assert {k: written[-1][k] for k in ("loss", "mae")} == runner.evaluate()
    (path,) = glob.glob(f"{tmp_path}/tensorboard/eval/*")
    losses = {
        e.step: tf.make_ndarray(v.tensor)
        for e in EventFileLoader(path).Load()
        for v in e.summary.value
        if v.tag == "loss"
    }
    assert losses == {r["step"]: r["loss"] for r in written if r["split"] == "eval"}


def test_a_hook_can_stop_a_run_and_set_its_rate():
    def steer(runner, event):
        runner.task.optimizer.learning_rate.assign(10.0)
        if event.step == 2:
            runner.stop()

    runner = trained(scalar_task([1] * 20, hooks=[steer]), config(batch_size=2, log_every=1))
    assert (runner.step, w(runner), runner.train()) == (2, -11, [])
    runner.train(steps=1)
    assert runner.step == 3


def test_early_stopping():
    # w falls with each epoch, so the loss on x = -1 only gets worse.
    task = scalar_task([1, 1], eval_data=(-np.ones(2),) * 2)
    assert trained(task, config(batch_size=2, epochs=50, patience=3)).epoch == 4
    assert trained(task, config(batch_size=2, epochs=6, patience=3, monitor_mode="max")).epoch == 6


def test_micro_batch_size_derives_the_accumulation():
    runner = trained(scalar_task(range(1, 21)), config(2, batch_size=20, micro_batch_size=3))
    assert (
        runner.engine.pipeline.layout.micro_batches,
        runner.engine.pipeline.rows,
        w(runner),
    ) == (
        4,
        3,
        -10.5,
    )


@pytest.mark.slow
def test_interleaved_runners_do_not_affect_each_other():
    import tasks

    def runner(seed):
        return dt.Runner(tasks.everything, config(2, 2, batch_size=8, shuffle=True, seed=seed))

    alone = runner(1)
    alone.train(steps=8)
    first, second = runner(1), runner(2)
    for _ in range(2):
        first.train(steps=4)
        second.train(steps=3)
    assert first.strategy is second.strategy
    assert all(map(np.array_equal, weights(first), weights(alone)))


@pytest.mark.core
def test_a_runners_graphs_and_variables_die_with_it():
    def task():
        layers = [
            keras.layers.Dense(3, tf.nn.silu),
            keras.layers.BatchNormalization(synchronized=True),
            keras.layers.Dense(2),
        ]
        return dt.Task(**vars(regression()) | {"model": keras.Sequential(layers)})

    runner = trained(task, config(batch_size=8))
    held = [
        runner.engine.train_loop.function.get_concrete_function().graph,
        runner.task.model.weights[0].value,
    ]
    references = list(map(weakref.ref, held))
    del runner, held
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_tensorflows_default_strategy_is_one_device():
    runner = trained(
        scalar_task([1, 3]), config(None, batch_size=2), strategy=tf.distribute.get_strategy()
    )
    assert (runner.strategy.num_replicas_in_sync, w(runner)) == (1, -2)


@pytest.mark.parametrize("part", ["model", "optimizer"])
@pytest.mark.slow
def test_reusing_part_of_an_earlier_run_is_explained(part):
    earlier = trained(regression, config(batch_size=8))
    with pytest.raises(
        dt.UsageError, match=f"{part} already belongs to an earlier run.*inside the task"
    ):
        dt.Runner(
            lambda: dt.Task(**vars(regression()) | {part: getattr(earlier.task, part)}),
            earlier.config,
        )


def test_a_model_made_outside_the_task_works_on_one_device_only():
    model = Scalar()
    assert w(trained(scalar_task([1, 3], model=lambda: model), config(1, batch_size=2))) == -2
    other = Scalar()
    with pytest.raises(dt.UsageError, match="made outside the task function"):
        dt.Runner(scalar_task([1, 3], model=lambda: other), config(2, batch_size=2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"loss": lambda y, out: tf.cast(tf.argmax(out, 1), "float32")}, "reaches none"),
        (
            lambda: {"optimizer": keras.optimizers.SGD(gradient_accumulation_steps=2)},
            "set accumulation_steps",
        ),
        (lambda: {"optimizer": "adam"}, "must be a Keras 3 optimizer"),
        (lambda: {"loss": "mean_squared_eror"}, "Did you mean 'mean_squared_error'"),
        (lambda: {"loss": keras.losses.MeanSquaredError}, "must be a Keras loss"),
        (lambda: {"loss": None}, "has no loss, and the model adds none"),
        (lambda: {"optimizer": None}, "either an optimizer and a loss"),
        (lambda: {"metrics": ["mae", "mae"]}, "Two metrics"),
        (lambda: {"loss": lambda y, out: keras.layers.Dense(1)(out)}, "created anew on every call"),
        (lambda: {"hooks": [dt.EarlyStopping("mea")]}, "Did you mean 'mae'"),
        (lambda: {"hooks": [dt.EarlyStopping()], "eval_data": None}, "no eval_data"),
    ],
)
def test_mistakes_in_a_task_are_named_before_training(change, message):
    with pytest.raises(dt.UsageError, match=message):
        dt.Runner(lambda: dt.Task(**vars(regression()) | change()), config(batch_size=4))


def test_a_signal_in_a_program_raises_interrupted_and_training_can_go_on():
    def interrupt(runner, event):
        if event.step == 2:
            signal.raise_signal(signal.SIGINT)

    before = signal.getsignal(signal.SIGINT)
    runner = dt.Runner(scalar_task([1] * 10, hooks=[interrupt]), config(batch_size=2, log_every=1))
    with pytest.raises(dt.Interrupted) as caught:
        runner.train()
    assert (caught.value.code, runner.step, signal.getsignal(signal.SIGINT)) == (75, 2, before)
    runner.train()
    assert w(runner) == -5


def test_profile_steps_writes_a_trace(tmp_path):
    trained(regression, config(batch_size=4, profile_steps="2,4", workdir=tmp_path))
    (trace,) = tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    assert b"MatMul" in trace.read_bytes()


@pytest.mark.slow
@pytest.mark.soak
def test_a_run_warns_when_its_input_starves_it(capsys):
    def slowly():
        while True:
            time.sleep(0.25)
            yield np.ones(2, "float32"), np.ones(2, "float32")

    task = scalar_task(
        lambda: tf.data.Dataset.from_generator(slowly, output_signature=(tf.TensorSpec([2]),) * 2)
    )
    trained(task, config(steps=40))
    assert "waiting for input" in capsys.readouterr().err
    assert trained(scalar_task([1, 2]), config(batch_size=2)).engine.seconds_waited() == 0
