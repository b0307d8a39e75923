"""`evaluate` and `predict` in a scope use every device, and cannot be told from plain Keras's."""

import re
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import config
from processes import result_of, run

import dist_train as dt
from dist_train.scoring import calls, dealer

X = np.random.default_rng(0).normal(size=(83, 6)).astype("float32")
Y = (X.sum(1, keepdims=True) > 0).astype("float32")
WEIGHTS = np.linspace(0, 2, len(X), dtype="float32")
layers = keras.layers


@pytest.fixture
def devices(monkeypatch):
    """Makes every call count as long, and lists the device of each batch that is computed ahead."""
    for name in ("_SET_UP_SECONDS", "_SECONDS_PER_OP", "_SECONDS_PER_XLA_OP", "_SHORTEST_STEP"):
        monkeypatch.setattr(calls, name, 0)
    found, original = [], dealer._Device.run

    def noted(device, arguments):
        result = original(device, arguments)
        leaves = tf.nest.flatten(result, expand_composites=True)
        found.append(next(leaf for leaf in leaves if leaf.dtype.is_floating).device[-5:])
        return result

    monkeypatch.setattr(dealer._Device, "run", noted)
    return found


def classifier(*first, kind=keras.Model, **options):
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((6,))
    for make in first:
        x = make()(x)
    model = kind(inputs, layers.Dense(1, "sigmoid", activity_regularizer="l2")(layers.Dense(8)(x)))
    metrics = ["accuracy", keras.metrics.AUC(name="auc")]
    model.compile("sgd", "binary_crossentropy", weighted_metrics=metrics, **options)
    return model


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    tf.nest.assert_same_structure(actual, expected)
    for one, other in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        assert type(one) is type(other) and getattr(one, "dtype", 0) == getattr(other, "dtype", 0)
        if isinstance(one, tf.RaggedTensor):
            one, other = one.to_list(), other.to_list()
        np.testing.assert_equal(one, other)


def as_in_keras(program, **settings):
    """Checks that a function returns the same bits in a scope as outside one."""
    expected = program()
    with dt.scope(config(3, **settings)):
        assert_same(program(), expected)
    assert not [thread for thread in threading.enumerate() if "scoring" in thread.name]


def scored(model, **options):
    options = {"batch_size": 4, "verbose": 0} | options
    scores = model.evaluate(X, Y, sample_weight=WEIGHTS, **options)
    state = [variable.numpy() for variable in model.variables + model.metrics_variables]
    return scores, state, model.predict(X, **options), getattr(model, "traces", 0)


class Centered(keras.Layer):
    def call(self, x):
        return x - keras.ops.mean(x, axis=0)


class Rounded(keras.Layer):
    def call(self, x):
        return keras.ops.cast(x, "int64")


COUNTS = {"vocabulary": [0, 1], "output_mode": "count"}


class OwnSteps(keras.Model):
    traces = 0

    def test_step(self, data):
        self.traces += 1
        self.compute_metrics(data[0], data[1], outputs := self(data[0]))
        return {"largest": tf.reduce_max(outputs)}  # Keras returns the last batch's.

    def predict_step(self, x):
        kept = tf.ragged.boolean_mask(x * self(x), x > 0)
        return {"kept": kept, "parts": (self(x), tf.argmax(x, 1))}


SHARED = {
    "plain": lambda: scored(classifier()),
    "mixes its examples": lambda: scored(classifier(Centered, layers.BatchNormalization)),
    "a table": lambda: scored(classifier(Rounded, lambda: layers.IntegerLookup(**COUNTS))),
    "own steps": lambda: scored(classifier(kind=OwnSteps)),
}


@pytest.mark.core
@pytest.mark.parametrize("name", SHARED)
def test_results_and_metrics_are_keras_s_bit_for_bit(name, devices, capsys):
    as_in_keras(SHARED[name])
    assert set(devices) == {"CPU:0", "CPU:1", "CPU:2"} and len(devices) >= 2 * 15
    assert not capsys.readouterr().err


def test_a_step_keeps_its_xla(devices, tmp_path):
    model = classifier(jit_compile=True)
    scores, _, outputs, _ = scored(model)
    with dt.scope(config(2)):
        ours = scored(model)
    assert ours[0] == pytest.approx(scores, rel=1e-6) and len(devices) >= 2 * 15
    assert_same(ours[2], outputs)
    devices.clear()  # A rerun needs the same bits, which only an unsplit step gives under XLA.
    as_in_keras(lambda: scored(model), workdir=str(tmp_path))
    assert 15 <= len(devices) < 2 * 15


def test_the_progress_bar_and_callbacks_see_what_they_see_in_keras(devices, monkeypatch):
    class Noting(keras.callbacks.Callback):
        def on_test_begin(self, logs=None):
            self.model.set_weights([2 * weight for weight in self.model.get_weights()])
            seen.append(self.model.predict(X[:3], verbose=0))

        def on_test_end(self, logs=None):
            seen.append(logs)

    def update(bar, step, values=None, finalize=None):
        seen.append((bar.target, step, [(k, np.asarray(v)) for k, v in values or ()], finalize))

    def program():
        seen.clear()
        return scored(classifier(), verbose=1, callbacks=[Noting()]), list(seen)

    seen = []
    monkeypatch.setattr(keras.utils.Progbar, "update", update)
    as_in_keras(program)
    assert len(seen) > 2 * 21 and len(devices) >= 2 * 15


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("steps", [None, 12, 30])
def test_no_batch_is_read_that_keras_would_not_read(steps, devices):
    def program():
        reads = tf.Variable(0)

        def count(x, y):
            reads.assign_add(1)
            return x, y

        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.inject_prefetch = False
        data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).filter(lambda *_: True)
        data, model = data.map(count).with_options(options), classifier()
        scores = model.evaluate(data, steps=steps, verbose=0, return_dict=True)
        return scores, int(reads), model.predict(data, steps=steps, verbose=0), int(reads)

    as_in_keras(program)
    assert len(set(devices)) == 3


def test_a_generator_of_named_inputs_whose_lengths_vary(devices):
    def batches():
        for n in range(24):
            ids = np.arange(3 * (2 + n % 4)).reshape(3, -1) % 7
            yield {"z": ids, "a": X[n : n + 3]}, Y[n : n + 3]

    def program():
        keras.utils.set_random_seed(0)
        inputs = {"z": keras.Input((None,), dtype="int64", name="z")}
        inputs["a"] = keras.Input((6,), name="a")
        tokens = layers.GRU(2, return_sequences=True)(layers.Embedding(7, 2)(inputs["z"]))
        pooled = layers.GlobalMaxPooling1D()(tokens) + layers.Dense(2)(inputs["a"])
        model = keras.Model(inputs, [layers.Dense(1)(pooled), tokens])
        model.compile("sgd", ["mse", None])
        labelled = ((x, (y, y)) for x, y in batches())
        return model.evaluate(labelled, verbose=0), model.predict(batches(), verbose=0)

    as_in_keras(program)
    assert len(devices) >= 2 * 12


@pytest.mark.parametrize("fault", ["data", "step"])
def test_an_error_comes_at_its_own_batch(fault, devices):
    def checked(x):
        return tf.debugging.check_numerics(x, "a bad row")

    def program():
        x = X.copy()
        x[50] = np.nan
        data = tf.data.Dataset.from_tensor_slices((x, Y)).batch(4)
        if fault == "data":
            model, data = classifier(), data.map(lambda x, y: (checked(x), y))
        else:
            model = classifier(lambda: layers.Lambda(checked, (6,)))
        with pytest.raises(tf.errors.InvalidArgumentError, match="a bad row"):
            model.evaluate(data, verbose=0)
        return float(model.get_metrics_result()["accuracy"])

    as_in_keras(program)
    assert devices


class AlwaysDropping(layers.Dropout):
    def call(self, x):
        return super().call(x, training=True)


def stopping():
    model = classifier()

    def stop(batch, logs):
        model.stop_evaluating = model.stop_predicting = batch == 9

    methods = {"on_test_batch_end": stop, "on_predict_batch_end": stop}
    return scored(model, callbacks=[keras.callbacks.LambdaCallback(**methods)])


def on_a_chosen_device():
    with tf.device("/CPU:1"):
        model = classifier()
    return scored(model)


@tf.function
def noise(x):
    return tf.cond(tf.size(x) > 0, lambda: x + tf.random.normal(tf.shape(x), seed=1), lambda: x)


LEFT_TO_KERAS = {
    "a callback for each batch": stopping,
    "a seed generator": lambda: scored(classifier(lambda: AlwaysDropping(0.5))),
    "a stateful draw": lambda: scored(classifier(lambda: layers.Lambda(lambda x: noise(x), (6,)))),
    "several steps at once": lambda: scored(classifier(steps_per_execution=2)),
    "a chosen device": on_a_chosen_device,
}


@pytest.mark.parametrize("name", LEFT_TO_KERAS)
def test_a_call_that_cannot_run_ahead_is_left_to_keras(name, devices, capsys):
    as_in_keras(LEFT_TO_KERAS[name])
    assert not devices and not capsys.readouterr().err


def test_a_small_call_claims_no_devices(monkeypatch):
    monkeypatch.setattr(calls, "Dealer", None)
    as_in_keras(lambda: scored(classifier(), batch_size=42))


SCRIPT = """
import keras, numpy as np
from dist_train.scoring import calls
calls._SET_UP_SECONDS = calls._SECONDS_PER_OP = calls._SHORTEST_STEP = 0
start = calls.Dealer.start
calls.Dealer.start = lambda *given: print("Dealing") or start(*given)
x = np.random.normal(size=(64, 3))
model = keras.Sequential([keras.layers.Dense(4, "relu"), keras.layers.Dense(3)])
model.compile("sgd", "mse")
model.fit(x, x, verbose=0)
labels = model.predict(x, batch_size=4, verbose=0) + model.evaluate(x, x, 4, verbose=0)
model.fit(x, labels, verbose=0)
print("RESULT", model.evaluate(x, x, verbose=0))
"""


@pytest.mark.slow
def test_a_script_that_trains_on_its_predictions_is_restored_on_other_devices(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    outputs = [
        run("run", f"--cpu_devices={count}", "--workdir=run", "--", "script.py", cwd=tmp_path)
        for count in (2, 1)
    ]
    assert [output.count("Dealing") for output in outputs] == [2, 0]
    assert result_of(outputs[0]) == result_of(outputs[1])
    assert len(re.findall("(?i)restor", outputs[1])) == 2
    assert not (tmp_path / "run/fit-003").exists()


def test_data_that_sets_a_weight_is_not_read_ahead(devices):
    def program():
        model, options = classifier(), tf.data.Options()
        options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
        bias = model.layers[-1].bias.value

        def setting(x):
            bias.assign(x[0, :1])
            return x

        data = tf.data.Dataset.from_tensor_slices(X).batch(4).map(setting).with_options(options)
        return model.evaluate(data.map(lambda x: (x, x[:, :1] > 0)), verbose=0)

    as_in_keras(program)
    assert not devices


class OwnFunction(keras.Model):
    def make_test_function(self, force=False):
        step = tf.function(self.test_step)
        self.test_function = lambda iterator: step(iterator.get_next())


def test_a_model_that_reads_the_iterator_itself_is_left_to_keras(devices):
    as_in_keras(lambda: classifier(kind=OwnFunction).evaluate(X, Y, batch_size=4, verbose=0))
    assert not devices
