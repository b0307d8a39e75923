"""Gives one worker of two other data or weights, and prints what comes of each case."""

import json
import pathlib
import sys

import dist_train as dt  # isort: skip
import grain
import keras
import numpy as np
import tensorflow as tf
from helpers import Scalar, config, scalar_task, trained

from dist_train.host import hardware

WORKER = hardware.worker_index()
SAME = np.ones(40, "float32")
LATE = np.float32([*SAME[:30], WORKER, *SAME[31:]])


def train(data, fields=None, **settings):
    trained(scalar_task(data, **fields or {}), config(None, batch_size=4, **settings))


def assigned():
    model = Scalar()
    model.w.assign(float(WORKER))
    return model


def fit(start, **options):
    with dt.scope(config(None)):
        dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(start))
        model = keras.Sequential([keras.Input((1,)), dense])
        model.compile("sgd", "mse")
        dt.fit(model, SAME[:, None], SAME[:, None], verbose=0, **options)
    return round(model.get_weights()[0].item(), 5)


def fit_with(*first, rate=0.1, callbacks=()):
    with dt.scope(config(None)):
        model = keras.Sequential([keras.Input((1,)), *first, keras.layers.Dense(1, name="d")])
        model.compile(keras.optimizers.SGD(rate), "mse")
        dt.fit(model, SAME[:, None], SAME[:, None], verbose=0, callbacks=list(callbacks))


def looked_up():
    words = [1, 2] if WORKER else [2, 1]
    return keras.layers.IntegerLookup(vocabulary=words, output_mode="one_hot")


class Drifts(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.set_weights([each + WORKER for each in self.model.get_weights()])


def stream():
    return tf.data.Dataset.from_tensor_slices((SAME, LATE))


def grain_split():
    rows = np.random.default_rng(WORKER).permutation(30).astype("float32")
    return grain.MapDataset.source([*SAME[:10], *rows]).map(lambda x: (x, np.float32(0)))


def augmented():
    """Each worker draws other noise from the ninth example on, as racing threads would."""
    noise = tf.random.Generator.from_seed(0)

    def noisy(index, row):
        return row[0] + noise.normal([]) * (1.0 + WORKER * tf.cast(index > 7, tf.float32)), row[1]

    return tf.data.Dataset.from_tensor_slices((SAME, SAME)).enumerate().map(noisy)


def main(folder):
    cases = {
        "late label": lambda: train(lambda: (SAME, LATE)),
        "late validation row": lambda: fit(1.0, validation_data=(LATE[:, None], SAME[:, None])),
        "grain split": lambda: train(grain_split),
        "assigned weights": lambda: train([1], {"model": assigned}),
        "weights in a scope": lambda: fit(2.0 + WORKER),
        "late in a stream": lambda: train(stream),
        "before a save": lambda: train(stream, steps=9, workdir=folder / "run"),
        "augmented": lambda: train(augmented),
        "vocabulary": lambda: fit_with(looked_up()),
        "constant": lambda: fit_with(keras.layers.Rescaling(1.0 + WORKER)),
        "schedule": lambda: fit_with(rate=keras.optimizers.schedules.CosineDecay(0.1, 2 + WORKER)),
        "batch size": lambda: fit(1.0, batch_size=4 + WORKER),
        "callback": lambda: fit_with(callbacks=[Drifts()]),
    }
    found = {}
    for name, case in cases.items():
        try:
            found[name] = case() or "trained"
        except dt.UsageError as error:
            found[name] = str(error).partition(". ")[0]
    print("RESULT", json.dumps(found))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
