"""`dist_train.scope` and `dist_train.fit`: their arguments, their inputs and their workdir."""

import dataclasses
import inspect
import signal

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from helpers import assert_close, config, regression_data

import dist_train as dt
from dist_train.frontend.fit_arguments import FitArguments

X, Y = regression_data()
QUIET = {"batch_size": 10, "shuffle": False, "verbose": 0}


def compiled(*more, optimizer="adam"):
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((3,)), *(make() for make in more), keras.layers.Dense(2)])
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def scoped(settings, *more):
    with dt.scope(settings):
        return compiled(*more)


class Terminates(keras.callbacks.Callback):
    """Sends this process SIGTERM during one update, if it is `armed`."""

    def __init__(self, at, armed):
        self._at, self._armed, self.seen = at, lambda: armed, []

    def on_train_batch_end(self, batch, logs=None):
        self.seen.append(batch)
        if len(self.seen) == self._at and self._armed():
            signal.raise_signal(signal.SIGTERM)


def test_the_arguments_are_those_of_keras():
    ours, theirs = (inspect.signature(f).parameters for f in (FitArguments, keras.Model.fit))
    assert [(p.name, p.default) for p in ours.values()] == [
        (p.name, p.default) for p in theirs.values()
    ][1:]


@pytest.mark.core
@pytest.mark.slow
def test_a_fitted_model_is_plain_keras_and_shows_its_bar(tmp_path, capsys):
    plain, model = compiled(), scoped(config(2, 2))
    expected = plain.fit(X, Y, epochs=2, **QUIET)
    history = dt.fit(model, scipy.sparse.csr_matrix(X), Y, 10, 2, shuffle=False)
    assert history is model.history and history.params["steps"] == 3
    assert history.history["mae"] == pytest.approx(expected.history["mae"], 1e-5)
    shown = capsys.readouterr().out
    assert "Epoch 2/2" in shown and "3/3" in shown and "mae: " in shown
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(plain.evaluate(X, Y, verbose=0), 1e-5)
    model.save(tmp_path / "model.keras")
    with dt.scope(config(2, 1)):
        model = keras.saving.load_model(tmp_path / "model.keras")
    for each, fit in ((plain, keras.Model.fit), (model, dt.fit)):
        fit(each, X, Y, **QUIET)  # The loaded optimizer goes on.
        each.compile("sgd", "mae")  # Outside the scope.
        fit(each, X, Y, **QUIET)
    assert_close(model.get_weights(), plain.get_weights())


@pytest.mark.parametrize("cut", [{"micro_batch_size": 2}, {"accumulation_steps": "auto"}])
def test_a_dataset_s_batch_is_one_update_however_it_is_cut(cut):
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(10)
    plain, model = compiled(), scoped(dataclasses.replace(config(2), **cut))
    plain.fit(data, verbose=0, shuffle=False)
    dt.fit(model, data, verbose=0)
    assert int(model.optimizer.iterations) == 3
    assert_close(model.get_weights(), plain.get_weights())


def test_what_cannot_work_is_refused_with_the_fix():
    model, data = (
        scoped(config(batch_size=8, fallback=False)),
        tf.data.Dataset.from_tensor_slices((X, Y[:, 0])),
    )
    for message, arguments in {
        "batch_size=4, and the config has 8": {"x": X, "y": Y, "batch_size": 4},
        "one row per example": {"x": X, "y": Y[:5]},
        "Batch it": {"x": data},
        "cannot be given beside it": {"x": data.batch(2), "y": Y},
        "needs arrays": {"x": data.batch(2), "validation_split": 0.1},
        "Multiply the two": {"x": X, "y": Y, "sample_weight": X[:, 0], "class_weight": {0: 2}},
    }.items():
        with pytest.raises(dt.UsageError, match=message):
            dt.fit(model, **arguments)


class Reshuffling(keras.utils.PyDataset):
    def __init__(self, **options):
        super().__init__(**options)
        self.order = np.arange(len(X))

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = self.order[8 * index : 8 * index + 8]
        return X[rows] + np.random.normal(0, 0.1, (len(rows), 3)), Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


@pytest.mark.slow
def test_a_rerun_restores_finished_calls_and_resumes_the_next(tmp_path, cli):
    def program(folder, armed=False, rate=0.1):
        stock = keras.callbacks
        model = scoped(
            config(2, 2, workdir=folder, shuffle=True), lambda: keras.layers.Dropout(0.3)
        )
        first = dt.fit(model, X, Y, 10, verbose=0)
        model.compile(keras.optimizers.SGD(rate), "mse")
        callbacks = [
            Terminates(8, armed),
            stock.LearningRateScheduler(lambda _, rate: rate / 2),
            stock.EarlyStopping(min_delta=9, patience=3, restore_best_weights=True),
            stock.CSVLogger(f"{folder}.csv"),
        ]
        second = dt.fit(
            model, Reshuffling(), epochs=9, validation_data=(X, Y), callbacks=callbacks, verbose=0
        )
        rows = folder.with_suffix(".csv").read_text()
        weights = [weight.tolist() for weight in model.get_weights()]
        return first.history, second.history, second.epoch, callbacks[0].seen, rows, weights

    expected = program(tmp_path / "unbroken")
    assert expected[2] == [0, 1, 2, 3]
    with pytest.raises(dt.Interrupted):
        program(tmp_path / "run", armed=True)
    assert "stopped in call 2 of fit at step 8" in cli("status", f"--workdir={tmp_path / 'run'}")
    assert program(tmp_path / "run") == expected
    assert program(tmp_path / "run") == expected  # Now both are only restored.
    edited = program(tmp_path / "run", rate=0.2)
    assert edited[0] == expected[0] and edited[1] != expected[1]


@pytest.mark.parametrize("options", [{"workers": 2, "use_multiprocessing": True}])
def test_a_py_dataset_s_processes_read_what_one_thread_would(options):
    models = [scoped(config(1)) for _ in range(2)]
    for model, own in zip(models, ({}, options), strict=True):
        dt.fit(model, Reshuffling(**own), epochs=2, verbose=0)
    assert_close(*(model.get_weights() for model in models), tolerance=0)


def test_a_program_s_workdir_is_not_taken_for_a_run_s(tmp_path, cli):
    dt.fit(scoped(config(1, workdir=tmp_path)), X, Y, epochs=0)
    assert "holds a program" in cli("train", "--task=digits", f"--workdir={tmp_path}", code=2)
    assert "does not exist" in cli("run", "--", tmp_path / "absent.py", code=2)
    assert "goes after --" in cli("run", "script.py", code=2)
