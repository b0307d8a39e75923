"""The tasks and the program whose workdirs are kept in fixtures/, as a release wrote them.

To record them, call `record()` in an empty folder, with that release on the path. From format 3
on, they hold digests of this code, so only its comments and formatting may change.
"""

import json
import pathlib
import signal

import keras
import numpy as np
import tasks
import tensorflow as tf

import dist_train as dt

X = np.random.default_rng(0).normal(size=(22, 3)).astype("float32")
# They are read from a file, since another processor might compute other last bits.
Y = np.float32(json.loads((pathlib.Path(__file__).parent / "fixtures/labels.json").read_text()))
Y = Y[:, None]
SETTINGS = {"cpu_devices": 2, "accumulation_steps": 2, "jit_compile": False, "quiet": True}


def frozen_and_gathered():
    """A frozen table that is large enough to be stored apart, and a loss on the whole batch."""
    table = np.tile(np.float32([[0.5, -1.0, 0.25, 2.0]]), (2**16, 1))
    start = keras.initializers.Constant(table)
    frozen = keras.layers.Embedding(2**16, 4, embeddings_initializer=start, trainable=False)
    inputs = keras.Input((3,)), keras.Input((), dtype="int32")
    output = keras.layers.Dense(1)(keras.layers.concatenate([inputs[0], frozen(inputs[1])]))
    return dt.Task(
        model=keras.Model(inputs, output),
        optimizer=keras.optimizers.Adam(0.05),
        loss=lambda y, output: tf.sqrt(tf.reduce_mean(tf.square(y - output))),
        train_data=((X, np.arange(22, dtype="int32")), Y),
    )


def train_frozen_and_gathered(workdir, steps):
    config = dt.Config(**SETTINGS, batch_size=8, steps=steps, workdir=workdir)
    runner = dt.Runner(frozen_and_gathered, config)
    runner.train()
    return runner


class Counting(keras.callbacks.Callback):
    """Keeps a list and an array, and sends SIGTERM during one update if `stops()` says so."""

    def __init__(self, stops):
        self.stops, self.batches, self.losses = stops, [], np.zeros(1)

    def on_train_batch_end(self, batch, logs=None):
        self.batches.append(batch)
        self.losses = self.losses + logs["loss"]
        if len(self.batches) == 5 and self.stops():
            signal.raise_signal(signal.SIGTERM)


def two_calls(workdir, stops=False):
    """A program with dropout, a variable outside its model, and callbacks that keep state."""
    with dt.scope(dt.Config(**SETTINGS, workdir=workdir)):
        keras.utils.set_random_seed(1)
        factor = tf.Variable(1.0, trainable=False)
        layers = keras.layers.Dense(4, "tanh"), keras.layers.Dropout(0.25), keras.layers.Dense(1)
        model = keras.Sequential([keras.Input((3,)), *layers])
        model.compile("adam", "mse", metrics=["mae"])
    first = dt.fit(model, X, Y, batch_size=8, epochs=2, verbose=0)
    model.compile(keras.optimizers.SGD(0.1, 0.5), lambda y, output: factor * tf.abs(y - output))
    callbacks = [
        Counting(lambda: stops),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: factor.assign(0.5 * factor)),
        keras.callbacks.LearningRateScheduler(lambda _, rate: 0.8 * rate),
        keras.callbacks.EarlyStopping(min_delta=9, patience=2, restore_best_weights=True),
    ]
    second = dt.fit(
        model, X, Y, batch_size=8, epochs=9, validation_data=(X, Y), callbacks=callbacks, verbose=0
    )
    return {
        "first": first.history["loss"],
        "second": second.history["loss"],
        "validation": second.history["val_loss"],
        "batches": callbacks[0].batches,
        "losses": callbacks[0].losses.tolist(),
        "weights": flat(model.get_weights()),
    }


def sweep(workdir, widths):
    config = dt.Config(**tasks.small.config_defaults | {"steps": 4, "workdir": workdir})
    return dt.sweep(tasks.small, config, {"width": widths})


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays]).tolist()


def record():
    train_frozen_and_gathered("frozen", steps=4)
    unbroken = train_frozen_and_gathered(None, steps=9).task.model
    results = {"frozen": flat(unbroken.trainable_weights), "program": two_calls(None)}
    try:
        two_calls("program", stops=True)
    except dt.Interrupted:
        results["sweep"] = sweep("sweep", [3])[0]["score"]
    pathlib.Path("results.json").write_text(json.dumps(results, indent=1) + "\n")
