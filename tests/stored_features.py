"""The tasks whose unfinished runs are kept in fixtures/features_of_format_3.

Each task uses a feature that adds state to a checkpoint, or that decides the order of the data. To
record the runs, call `record()` in an empty folder, with the release on the path. The runs hold
digests of this code and of stored_script.py, so only comments and formatting may change there.
"""

import json
import pathlib
import subprocess
import sys

import grain
import keras
import numpy as np
import tensorflow as tf
from stored_runs import SETTINGS, X, Y, flat

import dist_train as dt

SCRIPT = pathlib.Path(__file__).with_name("stored_script.py")
SCRIPT_FLAGS = "--cpu_devices=2", "--accumulation_steps=2", "--jit_compile=false"
STOP, END = 4, 8  # With three updates in an epoch, a run stops in the middle of its second.


def regression(data, *layers):
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)])
    return dt.Task(model=model, optimizer=keras.optimizers.Adam(0.05), loss="mse", train_data=data)


def large_table():
    """The table is just large enough to be sharded. Its rows repeat, so git stores it cheaply."""
    start = keras.initializers.Constant(np.tile(np.float32([[0.5, -1.0, 0.25, 2.0]]), (2**14, 1)))
    table = keras.layers.Embedding(2**14, 4, embeddings_initializer=start)
    model = keras.Sequential([keras.Input((), dtype="int32"), table, keras.layers.Dense(1)])
    ids = np.arange(22, dtype="int32") % 11 * 1500  # They lie in both replicas' shards.
    optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
    return dt.Task(model=model, optimizer=optimizer, loss="mse", train_data=(ids, Y))


def dense():
    return regression((X, Y), keras.layers.Dense(5, "tanh"))


def batch_norm():
    layers = keras.layers.Dense(4, use_bias=False), keras.layers.BatchNormalization(momentum=0.5)
    return regression((X, Y), *layers)


def example(index):
    return X[index % 22], Y[index % 21]


def grain_map():
    return regression(grain.MapDataset.range(22).shuffle(seed=3).map(example))


def grain_iter():
    """An epoch has eight batches of 40, so the iterator has stored a state before the stop."""
    kept = grain.MapDataset.range(480).shuffle(seed=3).filter(lambda index: index % 3)
    return regression(kept.map(example).to_iter_dataset())


def parse(record):
    values = tf.io.decode_raw(record, tf.float32, fixed_length=16)
    return tf.ensure_shape(values[:3], [3]), tf.ensure_shape(values[3:], [1])


def tfrecords():
    """Writes its three files into the current folder."""
    rows = np.concatenate([X, Y], axis=1)
    for number, part in enumerate(np.split(rows, [5, 15])):
        with tf.io.TFRecordWriter(f"rows-0000{number}-of-00003") as writer:
            for row in part:
                writer.write(row.tobytes())
    return regression(dt.data.tfrecords("rows-*", parse))


def pipeline():
    cached = tf.data.Dataset.from_tensor_slices((X, Y)).map(lambda x, y: (2 * x, y)).cache()
    augmented = cached.shuffle(16, seed=5).map(lambda x, y: (x + tf.random.uniform([3]), y))
    return regression(augmented.batch(8).prefetch(2))


RUNS = {
    "shard_weights": (large_table, {"batch_size": 8, "shard_weights": True}),
    "shard_optimizer": (dense, {"batch_size": 8, "shard_optimizer": True}),
    "batch_norm": (batch_norm, {"batch_size": 8}),
    "grain_map": (grain_map, {"batch_size": 8}),
    "grain_iter": (grain_iter, {"batch_size": 40}),
    "tfrecords": (tfrecords, {"batch_size": 8}),
    "pipeline": (pipeline, {"accumulation_steps": 1}),
}


def runner_of(name, workdir):
    task, settings = RUNS[name]
    return dt.Runner(task, dt.Config(**SETTINGS | settings, steps=END, workdir=workdir))


def result_of(runner):
    """Returns the model's weights, and of the large table only the rows that were trained."""
    weights = runner.task.model.get_weights()
    return flat([array[::1500] if len(array) > 1500 else array for array in weights])


def record():
    results = {}
    for name in RUNS:
        runner_of(name, name).train(steps=STOP)
        unbroken = runner_of(name, None)
        unbroken.train()
        results[name] = result_of(unbroken)
    for path in pathlib.Path().glob("rows-*"):
        path.unlink()

    command = sys.executable, "-m", "dist_train", "run", *SCRIPT_FLAGS
    subprocess.run([*command, "--", SCRIPT], check=True)
    results["script"] = json.loads(pathlib.Path("result.json").read_text())
    pathlib.Path("result.json").unlink()
    pathlib.Path("stop").touch()
    assert subprocess.run([*command, "--workdir=script", "--", SCRIPT]).returncode == 75
    pathlib.Path("stop").unlink()
    pathlib.Path("results.json").write_text(json.dumps(results, indent=1) + "\n")
