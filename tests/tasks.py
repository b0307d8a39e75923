"""Tasks that the tests run in other processes. Hooks and flags let a test steer them."""

import json
import os
import signal
import time

import keras
import numpy as np
import tensorflow as tf

import dist_train as dt
from dist_train.host import signals


def worker_index():
    return json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {}).get("index", 0)


def first_time(marker):
    """True once for each path, in whichever process asks."""
    try:
        open(marker, "x").close()
    except FileExistsError:
        return False
    return True


@dt.defaults(batch_size=8, accumulation_steps=2, steps=12, log_every=2, jit_compile=False)
def small(width: int = 4, lr: float = 0.05, note: str = ""):
    """`note` is written to $NOTE_FILE. $ACT is `worker step action marker`, done once."""
    if "NOTE_FILE" in os.environ:
        with open(os.environ["NOTE_FILE"] + str(worker_index()), "w", newline="") as file:
            file.write(note)
    x = np.random.default_rng(0).normal(size=(29, 3)).astype("float32")

    def act(runner, event):
        name = "act".upper()  # Computed, so that only a run that has ended is known by it.
        worker, step, action, marker = os.environ.get(name, "0 -1 - -").split(" ", 3)
        if (worker_index(), event.step) == (int(worker), int(step)) and first_time(marker):
            with open(marker, "w") as file:
                file.write(str(os.getpid()))
            if action == "wait":  # For a signal, which ends the wait.
                signals.stop_requested.wait(120)
            elif action == "raise":
                raise ConnectionError("the hook's socket is dead")
            else:
                os.kill(os.getpid(), getattr(signal, action))

    return dt.Task(
        model=keras.Sequential([keras.layers.Dense(width, "tanh"), keras.layers.Dense(1)]),
        optimizer=keras.optimizers.Adam(lr),
        loss="mse",
        metrics=["mae"],
        train_data=(x, x[:, :1] ** 2),
        eval_data=(x[:9], x[:9, :1] ** 2),
        hooks=[act],
    )


def everything(width: int = 6, grow_to: int = 0):
    """Has every kind of state that a resume must restore."""
    random = np.random.default_rng(0)
    x, y = random.normal(size=(37, 4)).astype("float32"), random.integers(0, 3, 37)

    def jitter(x, y, seed):
        return x + 0.1 * tf.random.stateless_normal([4], seed), y

    def grow(runner, event):
        if event.kind == "epoch" and width < grow_to:
            runner.rebuild({"width": width + 1})

    # A bias before batch norm has no gradient but rounding, which Adam would turn into steps.
    layers = keras.layers
    model = keras.Sequential(
        [
            layers.Dense(width, use_bias=False),
            layers.BatchNormalization(),
            layers.Dropout(0.2),
            layers.Dense(3),
        ]
    )
    adam = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 40), use_ema=True)
    return dt.Task(
        model=model,
        optimizer=keras.optimizers.LossScaleOptimizer(adam, 2.0**8, dynamic_growth_steps=3),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        train_data=dt.data.arrays(x, y).map(jitter),
        eval_data=(x, y),
        hooks=[dt.EarlyStopping(patience=5, min_delta=10.0), grow],
    )


def slow_evaluation(marker: str = ""):
    def crawl():
        first = first_time(marker)
        for _ in range(100_000 if first else 3):
            time.sleep(0.001)
            yield np.ones(3, "float32"), np.ones(1, "float32")

    def elements():
        if os.path.exists(marker + ".built"):
            yield from crawl()
        else:
            yield np.ones(3, "float32"), np.ones(1, "float32")

    data = tf.data.Dataset.from_generator(
        elements, output_signature=(tf.TensorSpec([3]), tf.TensorSpec([1]))
    )
    hooks = [lambda runner, event: open(marker + ".built", "w").close()]
    return dt.Task(**vars(small()) | {"eval_data": data, "hooks": hooks})


@dt.defaults(
    batch_size=8, accumulation_steps="auto", shuffle=False, jit_compile=False, self_check=False
)
def greedy():
    """From the example 20 on, more than two at once ask for more memory than any machine has."""
    weight = tf.Variable(0.0)

    def loss(batch):
        (x,) = batch
        heavy = (tf.reduce_max(x) >= 20) & (tf.size(x) > 2)
        ballast = tf.fill([tf.where(heavy, tf.constant(2**50, tf.int64), 1)], x[0])
        return weight * (x + tf.reduce_min(ballast) - x[0])

    objective = dt.Objective(weight, keras.optimizers.SGD(1.0), loss)
    return dt.Task(model=[weight], objectives=[objective], train_data=(np.arange(32.0),))


@dt.defaults(batch_size=2, shuffle=False, jit_compile=False, log_every=1)
def blocking(marker: str = ""):
    """Its input stops for good after a few updates."""

    def elements():
        for _ in range(40):
            yield np.ones(3, "float32"), np.ones(1, "float32")
        time.sleep(10**6)

    spec = tf.TensorSpec([3]), tf.TensorSpec([1])
    data = tf.data.Dataset.from_generator(elements, output_signature=spec)
    hooks = [lambda runner, event: event.step > 15 and first_time(marker)]
    return dt.Task(**vars(small()) | {"train_data": data, "eval_data": None, "hooks": hooks})


def broken():
    return {}["the user's own mistake"]


def two_ways():
    """Named inputs and outputs, a lookup table, a frozen layer, and more than one set of data."""
    random = np.random.default_rng(0)
    inputs = [keras.Input((2,), name="size"), keras.Input((), dtype="int64", name="shop")]
    shops = keras.layers.IntegerLookup(vocabulary=[5, 7], output_mode="one_hot")(inputs[1])
    both = keras.layers.concatenate([inputs[0], shops])
    shared = keras.layers.Dense(4, "tanh", name="shared", trainable=False)(both)
    outputs = [keras.layers.Dense(n, name=name)(shared) for name, n in (("score", 1), ("kind", 3))]
    x = random.normal(size=(21, 2)).astype("float32"), random.choice([5, 7, 9], 21)
    y = tuple(random.normal(size=(21, n)).astype("float32") for n in (1, 3))
    return dt.Task(
        model=keras.Model(inputs, outputs),
        optimizer=keras.optimizers.SGD(0.1),
        loss="mse",
        train_data=(x, y),
        eval_sets={"few": tuple(tuple(column[:5] for column in part) for part in (x, y))},
        predict_data=x,
    )
