"""Draws a script with several calls of `fit` from a seed, and kills, reruns and edits it.

Every run is a real process. They are forked from a server that has imported TensorFlow.
"""

import gc
import json
import multiprocessing
import os
import pathlib
import random
import signal
import string
import sys
import tempfile
import time

SCRIPT = string.Template("""
import json, os, pathlib, sys
import keras, numpy as np, tensorflow as tf
from absl import flags

flags.DEFINE_float("decay", 0.8, "")
FLAGS = flags.FLAGS
FLAGS(sys.argv)
X = np.random.default_rng($seed).normal(size=(24, 3)).astype("float32")
Y = np.tanh(X[:, :1] - X[:, 1:2])
Y[17] += $label
seen, results = [], []

def loss(y, output):
    return keras.ops.sum(keras.ops.abs(y - output) ** $power, -1)

def compiled(model):
    model.compile(keras.optimizers.$optimizer, loss, metrics=["mae"])
    return model

def build():
    layers = keras.layers.Dense(4, "$activation"), keras.layers.Dropout(0.2), keras.layers.Dense(1)
    return compiled(keras.Sequential([keras.Input((3,)), *layers]))

class Batches(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = np.arange(24)
    def __len__(self):
        return 3
    def __getitem__(self, index):
        rows = self.order[8 * index : 8 * index + 8]
        return X[rows], Y[rows]
    def on_epoch_end(self):
        np.random.shuffle(self.order)

def generate():
    while True:
        for rows in np.random.permutation(24).reshape(3, 8):
            yield X[rows], Y[rows]

class Total:
    value = 0.0

class Tally(keras.callbacks.Callback):
    def __init__(self):
        self.counts, self.total, self.epochs = np.zeros(2), Total(), tf.Variable(0)
    def on_epoch_end(self, epoch, logs):
        self.counts[epoch % 2] += 1
        self.total.value += logs["loss"]
        self.epochs.assign_add(1)

class Pruned(Exception):
    pass

def prune(epoch, logs):
    if epoch == 1:
        raise Pruned

def shared():
    data = $data
    stopper = keras.callbacks.EarlyStopping("loss", 0.3, 2, mode="min", restore_best_weights=True)
    return data, [Tally(), $callbacks]

def fit(model, data, callbacks):
    slower = keras.callbacks.LearningRateScheduler(lambda _, rate: rate * FLAGS.decay * $factor)
    history = model.fit(**data, epochs=$epochs, verbose=0, callbacks=[*callbacks, slower]).history
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.ModelCheckpoint):
            model.load_weights("best.weights.h5")
        if isinstance(callback, keras.callbacks.CSVLogger):
            history["rows"] = pathlib.Path("log.csv").read_text()
    tally = callbacks[0]
    counted = tally.counts.tolist(), tally.total.value, int(tally.epochs), list(seen)
    return [history, counted, [weight.tolist() for weight in model.get_weights()]]

data, callbacks = shared()
$calls
pathlib.Path("results.json").write_text(json.dumps(results))
""")
CALLS = [
    """model = build()
for phase in range(2):
    results.append(fit(compiled(model), data, callbacks))""",
    """for fold in range(2):
    results.append(fit(build(), data, callbacks))""",
    """for trial in range(2):
    record = pathlib.Path(f"trial-{trial}.json")
    if not record.exists():
        keras.utils.set_random_seed(trial)
        seen.clear()
        pathlib.Path("partial").write_text(json.dumps(fit(build(), *shared())))
        os.replace("partial", record)
    results.append(json.loads(record.read_text()))""",
    """try:
    fit(build(), shared()[0], [*callbacks, keras.callbacks.LambdaCallback(on_epoch_end=prune)])
except Pruned:
    results.append(fit(build(), data, callbacks))""",
]
DATA = [
    "dict(x=X, y=Y, batch_size=8, validation_data=(X[:6], Y[:6]))",
    "dict(x=tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(24).batch(8))",
    "dict(x=Batches())",
    "dict(x=generate(), steps_per_epoch=4)",
]
CALLBACKS = [
    "stopper",
    'keras.callbacks.ModelCheckpoint("best.weights.h5", "loss", save_weights_only=True)',
    'keras.callbacks.CSVLogger("log.csv")',
    'keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs["loss"]))',
    'keras.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=9)',
]
OPTIMIZERS = ["SGD(0.05, 0.5)", "Adam(0.02)", "RMSprop(0.01)"]
EDITS = {
    "activation": "sigmoid",
    "power": 1.5,
    "optimizer": "SGD(0.05, 0.6)",
    "factor": 0.5,
    "flag": "--decay=0.6",
    "label": 3,
}


def drawn(seed):
    draw = random.Random(seed)
    parts = {"seed": seed, "label": 0, "power": 2, "factor": 1, "activation": "tanh"}
    parts |= {"optimizer": draw.choice(OPTIMIZERS), "epochs": draw.randint(3, 5)}
    parts |= {"data": DATA[seed // 4 % 4], "calls": CALLS[seed % 4], "flag": "--decay=0.8"}
    return parts | {"callbacks": ", ".join(draw.sample(CALLBACKS, draw.randint(1, 3)))}, draw


def _work(folder, flag, seed):
    from dist_train.cli.main import main

    gc.disable()  # It saves a tenth of the time.
    os.chdir(folder)
    with open("said.txt", "w") as said:
        for descriptor in (1, 2):
            os.dup2(said.fileno(), descriptor)
    flags = ["--nojit_compile", "--workdir=run", f"--checkpoint_every={1 + seed % 5}"]
    flags += ["--cpu_devices=2", "--accumulation_steps=2"] * (seed % 7 == 0)  # These take longer.
    sys.exit(main(["dist-train", "run", *flags, "--", "script.py", flag]))


def run(folder, parts, blow=None):
    """Returns the exit code and the results. `blow` is a signal, and the seconds before it."""
    folder.mkdir(exist_ok=True)
    (folder / "script.py").write_text(parts.get("comment", "") + SCRIPT.substitute(parts))
    (results := folder / "results.json").unlink(missing_ok=True)
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(["dist_train.fitting.script", __name__])
    process = server.Process(target=_work, args=(folder, parts["flag"], parts["seed"]))
    process.start()
    began = time.monotonic()
    process.join(blow[1] if blow else 600)
    if process.is_alive():
        os.kill(process.pid, blow[0] if blow else signal.SIGKILL)
        process.join()
    found = json.loads(results.read_text()) if process.exitcode == 0 else None
    return process.exitcode, found, time.monotonic() - began


def outcome(seed):
    """Says how a script ended once it had been killed and run again, and after an edit."""
    parts, draw = drawn(seed)
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = pathlib.Path(scratch, "whole"), pathlib.Path(scratch, "broken")

        def said(folder):
            return (folder / "said.txt").read_text()[-2000:]

        code, expected, seconds = run(whole, parts)
        assert code == 0, said(whole)
        number = draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        run(broken, parts, (number, draw.uniform(0.2, 1) * seconds))
        code, actual, _ = run(broken, parts | {"comment": "# A comment is no change.\n"})
        assert code == 0 or "differs from it" in said(broken), said(broken)
        assert code or actual == expected, f"{actual} != {expected}\n{said(broken)}"
        killed = f"refused ({said(broken)})" if code else "same"

        for record in whole.glob("trial-*.json"):
            record.unlink()
        name, value = draw.choice(list(EDITS.items()))
        code, edited, _ = run(whole, parts | {name: value})
        assert code == 0, said(whole)
        assert all(new[2] != old[2] for new, old in zip(edited, expected, strict=True)), name
        return f"{killed} after a kill, new after an edit"
