"""A call of `fit` that is stopped goes on to the result of an unbroken one, whatever it keeps."""

import collections
import dataclasses
import itertools
import random

import keras
import numpy as np
import pandas
import pytest
import tensorflow as tf
from against_keras import X, Y, assert_alike, fitted, small, under_ours
from stops import StopAfter, calls_in, interrupted, stop_at

from dist_train.fitting import script
from dist_train.host import python_draws
from dist_train.storage import checkpoint
from dist_train.storage.workdir import Workdir

stock = keras.callbacks
SPEC = tf.TensorSpec([None, 3]), tf.TensorSpec([None, 2])
Point = collections.namedtuple("Point", "epoch loss")


@dataclasses.dataclass(slots=True)
class Best:
    loss: float


def at_epoch_end(function):
    return stock.LambdaCallback(on_epoch_end=function)


def nudge(model, amount):
    model.weights[0].assign_add(0.1 * amount * np.ones(model.weights[0].shape, "float32"))


def tables(model):
    table, points, best = pandas.DataFrame(columns=["loss", "name"]), [], Best(9.0)

    def note(epoch, logs):
        table.loc[len(table)] = logs["loss"], f"epoch {epoch}"
        points.append(Point(epoch, Best(logs["loss"])))
        best.loss = min(best.loss, logs["loss"])

    def found():
        return (
            table["loss"].tolist(),
            table["name"].tolist(),
            [p.loss.loss for p in points],
            best.loss,
        )

    return {"callbacks": [at_epoch_end(note)]}, found


def draws(model):
    own = [np.random.default_rng(), np.random.RandomState(1), random.Random()]

    def disturb(batch, logs):
        drawn = np.random.rand() + random.random() + float(tf.random.uniform([]))
        nudge(model, drawn + float(keras.random.uniform([])) + sum(g.random() for g in own))

    return {"callbacks": [stock.LambdaCallback(on_train_batch_end=disturb)]}, np.random.rand


class OnTheModel(stock.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if not epoch:
            self.model.losses_so_far = []
            self.averages = [tf.Variable(weight) for weight in self.model.get_weights()]
        self.model.losses_so_far.append(logs["loss"])
        for average, weight in zip(self.averages, self.model.weights, strict=True):
            weight.assign(average.assign(0.5 * (average + weight)))


def on_the_model(model):
    return {"callbacks": [OnTheModel()]}, lambda: list(model.losses_so_far)


def without_effect(model):
    """Keras does not trace again for a Python number, so the loss keeps the first one."""
    settings = {"factor": 1.0}
    model.compile(keras.optimizers.SGD(0.1), lambda y, p: settings["factor"] * (y - p) ** 2)
    raised = at_epoch_end(lambda epoch, _: settings.update(factor=2.0 + epoch))
    return {"callbacks": [raised]}, lambda: settings["factor"]


def on_the_optimizer(model):
    def slow_down(epoch, logs):
        model.optimizer.momentum *= 0.5

    return {"callbacks": [at_epoch_end(slow_down)]}, lambda: model.optimizer.momentum


def editing_the_arrays(model):
    """Keras has copied them, so the edit does not reach this call."""
    x = X[:10].copy()
    options = {"x": x, "y": Y[:10], "batch_size": 2}
    return options | {"callbacks": [at_epoch_end(lambda *_: np.negative(x, out=x))]}, x.tolist


def power_of(exponent):
    return lambda y, output: keras.ops.abs(y - output) ** exponent


def recompiled(at):
    def case(model):
        def change(epoch, logs):
            if epoch == at:
                model.layers[0].trainable = False
                model.compile(keras.optimizers.Adam(0.03), power_of(1.5 + epoch), metrics=["mae"])
                model.make_train_function()

        return {"callbacks": [at_epoch_end(change)]}, lambda: model.layers[0].trainable

    return case


def frozen_under_one_optimizer(model):
    def change(epoch, logs):
        if epoch == 0:
            model.layers[0].trainable = False
            model.make_train_function(force=True)

    return {"callbacks": [at_epoch_end(change)]}, lambda: len(model.optimizer.variables)


def generator_with_state(draw, is_endless=False):
    def case(model):
        own = np.random.default_rng()

        def generate():
            for rows in (own if draw == "own" else np.random).permutation(10).reshape(5, 2):
                yield X[rows], Y[rows]

        data = tf.data.Dataset.from_generator(generate, output_signature=SPEC)
        return {"x": data.repeat(), "steps_per_epoch": 4} if is_endless else {"x": data}, tuple

    return case


def layer_in_a_map(model):
    noise = keras.layers.GaussianNoise(1.0)
    data = tf.data.Dataset.from_tensor_slices((X[:10], Y[:10])).batch(2)
    return {"x": data.map(lambda x, y: (noise(x, training=True), y))}, tuple


class Noisy(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.noise = np.random.default_rng()

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return X[index : index + 2] + self.noise.normal(size=3), Y[index : index + 2]


class Staged(stock.Callback):
    """Keeps two names for one dict, a counter that it makes late, and swaps a function."""

    def __init__(self):
        self.stages = [{"rate": 0.1}, {"rate": 0.05}]
        self.now, self.scaled = self.stages[0], lambda rate: rate

    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            self.now, self.scaled, self.seen = self.stages[1], doubled, collections.Counter()
        self.seen.update(["end"])
        self.now["rate"] /= 1 + self.seen["end"]
        self.model.optimizer.learning_rate = self.scaled(sum(s["rate"] for s in self.stages))


def doubled(rate):
    return 2 * rate


def frozen_to_no_effect(model):
    model.compile(keras.optimizers.Adam(0.05), "mse")
    freeze = at_epoch_end(lambda *_: setattr(model.layers[0], "trainable", False))
    return {"callbacks": [freeze]}, tuple


CASES = {
    "aliases and functions": lambda model: ({"callbacks": [Staged()]}, tuple),
    "frozen without compiling again": frozen_to_no_effect,
    "tables and records": tables,
    "draws": draws,
    "state on the model": on_the_model,
    "a number that the trace holds": without_effect,
    "a setting of the optimizer": on_the_optimizer,
    "an edit to the arrays": editing_the_arrays,
    "compiled again earlier": recompiled(0),
    "frozen under one optimizer": frozen_under_one_optimizer,
    "a generator's own draws": generator_with_state("own"),
    "a generator's global draws": generator_with_state("global"),
    "an endless generator": generator_with_state("own", is_endless=True),
    "a random layer in a map": layer_in_a_map,
    "a loader's own draws": lambda model: ({"x": Noisy()}, tuple),
}


def program_of(case, stop):
    def run():
        model = small()
        options, found = case(model)
        data = {} if "x" in options else {"x": X[:10], "y": Y[:10], "batch_size": 2}
        options["callbacks"] = [*options.get("callbacks", ()), stop()]
        history = model.fit(**data, **options, epochs=3, verbose=0).history
        return history, model.get_weights(), found()

    return run


def seeded(program):
    """`dist-train run` does this, and the harness seeds the rest."""

    def run():
        python_draws.supply_seeds(0)
        return program()

    return run


@pytest.mark.parametrize("name", CASES)
def test_a_stop_in_mid_epoch_changes_nothing(tmp_path, capsys, name):
    program = seeded(program_of(CASES[name], lambda: StopAfter(7)))
    expected = under_ours(program, 1, 1)
    interrupted(program, tmp_path)
    for _ in range(2):  # It resumes, and is then restored.
        assert_alike(under_ours(program, 1, 1, workdir=tmp_path), expected, 0)
    assert calls_in(tmp_path) == ["fit-001"] and "warning" not in capsys.readouterr().err


def test_a_stop_right_after_a_callback_has_compiled_again_changes_nothing(tmp_path):
    program = program_of(recompiled(1), lambda: stop_at(1))
    expected = under_ours(program, 2, 1)
    interrupted(program, tmp_path, 2)
    assert_alike(under_ours(program, 2, 1, workdir=tmp_path), expected, 0)


def test_state_that_cannot_be_stored_is_named_and_the_rest_goes_on(tmp_path, capsys):
    def program():
        rates, seen = (0.1 / n for n in itertools.count(1)), []
        schedule = stock.LearningRateScheduler(lambda epoch: seen.append(epoch) or next(rates))
        fitted(small(), epochs=4, callbacks=[schedule, stop_at(1)])
        return seen

    interrupted(program, tmp_path)
    assert "cannot hold rates in the callback LearningRateScheduler" in capsys.readouterr().err
    assert under_ours(program, 1, 1, workdir=tmp_path) == [0, 1, 2, 3]
    assert "does not hold rates" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["best.weights.h5", "best.keras"])
def test_a_script_that_loads_its_own_file_resumes(tmp_path, name):
    def program(path=tmp_path / name):
        model = small(optimizer=keras.optimizers.Adam(0.1))
        if path.exists() and name.endswith(".keras"):
            model = keras.saving.load_model(path)
        elif path.exists():
            model.load_weights(path)
        saver = stock.ModelCheckpoint(path, save_weights_only=name.endswith(".h5"))
        slower = stock.LearningRateScheduler(lambda _, rate: rate / 2)
        return fitted(model, epochs=4, callbacks=[saver, slower, StopAfter(5)])

    expected = under_ours(lambda: program(tmp_path / f"other-{name}"), 1, 1)
    interrupted(program, tmp_path / "run")
    assert_alike(under_ours(program, 1, 1, workdir=tmp_path / "run"), expected, 0)
    assert calls_in(tmp_path / "run") == ["fit-001"]


class Shuffling(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = np.arange(10)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[self.order[index::2]], Y[self.order[index::2]]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


@pytest.mark.parametrize(
    ("data", "steps"),
    [
        (lambda: ((X[n % 9 :][:2], Y[n % 9 :][:2]) for n in range(99)), 2),
        (lambda: rows().batch(4).repeat(), 2),
        (lambda: rows().shuffle(11).batch(6), None),
        (Shuffling, None),
    ],
)
def test_kerass_own_loop_goes_on_in_its_data(tmp_path, data, steps):
    def program():
        model, shared = small(run_eagerly=True), data()
        first = fitted(model, shared, steps_per_epoch=steps)
        return first, fitted(
            model, shared, steps_per_epoch=steps, epochs=3, callbacks=[StopAfter(3)]
        )

    expected = under_ours(program, 1, 1)
    interrupted(program, tmp_path)
    assert_alike(under_ours(program, 1, 1, workdir=tmp_path), expected, 0)


@pytest.mark.parametrize(
    ("data", "updates"),
    [
        (lambda: {"x": X, "y": Y, "batch_size": 3}, 6),
        (lambda: {"x": X, "y": Y, "batch_size": 3}, 2),
        (lambda: {"x": rows().shuffle(11).batch(3).filter(lambda *_: True)}, 8),
        (lambda: {"x": Noisy()}, 7),
    ],
)
def test_kerass_own_loop_goes_on_from_the_step_of_a_stop(tmp_path, capsys, data, updates):
    def program():
        script.seed(0)
        python_draws.supply_seeds(0)
        model, events = small(keras.layers.Dropout(0.2), run_eagerly=True, metrics=["mae"]), []
        note = stock.LambdaCallback(
            on_epoch_begin=lambda *_: events.append(-1),
            on_train_batch_end=lambda batch, logs: events.append(batch),
        )
        callbacks = [note, StopAfter(updates)]
        history = model.fit(**data(), epochs=3, callbacks=callbacks, verbose=0).history
        return history, model.get_weights(), events

    expected = under_ours(program, 1, 1)
    interrupted(program, tmp_path)
    manifest = checkpoint.latest_manifest(Workdir(str(tmp_path / "fit-001")))
    assert manifest["progress"]["cursor"]["step"] == updates
    assert_alike(under_ours(program, 1, 1, workdir=tmp_path), expected, 0)
    assert "another order" not in capsys.readouterr().err


def test_kerass_own_loop_keeps_the_python_state_of_its_step_and_its_loaders(tmp_path):
    class Warming(keras.Loss):
        calls = 0

        def call(self, y, output):
            self.calls += 1
            return min(1, self.calls / 20) * (y - output) ** 2

    class Median(keras.Metric):
        def __init__(self):
            super().__init__(name="median")
            self.errors = []

        def update_state(self, y, output, sample_weight=None):
            self.errors.append(float(np.abs(y - output).mean()))

        def result(self):
            return np.float32(np.median(self.errors))

        def reset_state(self):
            self.errors = []

    class Scaled(Shuffling):
        factor = 1.0

        def __getitem__(self, index):
            return X[index::2] * self.factor, Y[index::2]

        def on_epoch_end(self):
            self.factor *= 1.1

    def program():
        model, data = small(run_eagerly=True, loss=Warming(), metrics=[Median()]), Scaled()
        harder = at_epoch_end(lambda *_: setattr(data, "factor", data.factor + 1))
        return fitted(
            model, data, epochs=4, validation_data=Scaled(), callbacks=[harder, StopAfter(5)]
        )

    expected = under_ours(program, 1, 1)
    interrupted(program, tmp_path)
    assert_alike(under_ours(program, 1, 1, workdir=tmp_path), expected, 0)


def test_a_later_call_resumes_with_the_rate_that_its_callback_has_set(tmp_path):
    def program():
        model, halve = small(), stock.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=9.0)
        for updates in (99, 10):  # The second call takes over the engine of the first.
            found = fitted(model, batch_size=4, epochs=4, callbacks=[halve, StopAfter(updates)])
        return found

    expected = under_ours(program, 1, 1)
    interrupted(program, tmp_path)
    assert_alike(under_ours(program, 1, 1, workdir=tmp_path), expected, 0)


def test_other_groups_for_batch_norm_are_other_work(tmp_path):
    def program():
        return fitted(small(keras.layers.BatchNormalization()))

    found = [under_ours(program, 1, k, workdir=tmp_path) for k in (1, 2)]
    assert found[0][0] != found[1][0] and len(calls_in(tmp_path)) == 2


def test_a_finished_call_trains_anew_if_a_file_that_its_callback_read_differs(tmp_path):
    def program(rate):
        (tmp_path / "rate.txt").write_text(str(rate))
        schedule = stock.LearningRateScheduler(lambda _: float((tmp_path / "rate.txt").read_text()))
        return fitted(small(), callbacks=[schedule])[0]["learning_rate"][0]

    for rate, calls in ((0.5, 1), (0.5, 1), (0.25, 2)):
        assert under_ours(lambda r=rate: program(r), 1, 1, workdir=tmp_path / "run") == rate
        assert len(calls_in(tmp_path / "run")) == calls


def test_what_a_callback_made_at_its_start_is_there_after_a_rerun(tmp_path):
    class Copying(stock.Callback):
        def on_train_begin(self, logs=None):
            self.path, self.twin = "models/best.keras", keras.models.clone_model(self.model)

    def program():
        fitted(small(), callbacks=[callback := Copying()])
        return callback.path, len(callback.twin.weights)

    assert [under_ours(program, 1, 1, workdir=tmp_path) for _ in range(2)] == [
        ("models/best.keras", 4)
    ] * 2


def test_a_restored_call_says_so_though_it_is_not_verbose(tmp_path, capsys):
    for _ in range(2):
        under_ours(lambda: fitted(small()), 1, 1, workdir=tmp_path, quiet=False)
    assert f"restored from {tmp_path}/fit-001" in capsys.readouterr().err
