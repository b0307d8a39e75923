"""Fine-tunes a classifier on TFRecord files, and writes predictions that carry their ids.

    python absl_program.py --mode=prepare --data=data
    python absl_program.py --data=data --init_from=data/start.keras --workdir=runs/a
    dist-train predict --workdir=runs/a --keep=id --to=predictions.csv

`prepare` makes up some data and a starting model, in place of your own.
"""

import os

from absl import app, flags

import dist_train as dt  # isort: skip  (It comes before TensorFlow, whose defaults it sets.)
import keras
import numpy as np
import tensorflow as tf

DATA = flags.DEFINE_string("data", "data", "The folder of train-*.tfrecord and test-*.tfrecord.")
LR = flags.DEFINE_float("lr", 1e-2, "The learning rate.")
MODE = flags.DEFINE_enum("mode", "train", ["prepare", "train"], "What to do.")
dt.define_flags(batch_size=64, epochs=3)

FEATURES = {
    "id": tf.io.FixedLenFeature([], tf.string),
    "values": tf.io.FixedLenFeature([8], tf.float32),
    "label": tf.io.FixedLenFeature([], tf.int64),
}


def make_model() -> keras.Model:
    return keras.Sequential(
        [keras.Input((8,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(2)]
    )


def labelled(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    example = tf.io.parse_single_example(record, FEATURES)
    return example["values"], example["label"]


def identified(record: tf.Tensor) -> dict[str, tf.Tensor]:
    return tf.io.parse_single_example(record, {name: FEATURES[name] for name in ("id", "values")})


def task() -> dt.Task:
    return dt.Task(
        model=make_model(),
        optimizer=keras.optimizers.Adam(LR.value),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        train_data=dt.data.tfrecords(f"{DATA.value}/train-*.tfrecord", labelled),
        eval_data=dt.data.tfrecords(f"{DATA.value}/test-*.tfrecord", labelled),
        predict_data=dt.data.tfrecords(f"{DATA.value}/test-*.tfrecord", identified),
    )


def prepare() -> None:
    os.makedirs(DATA.value, exist_ok=True)
    random = np.random.default_rng(0)
    for name in ("train-0", "train-1", "train-2", "train-3", "test-0"):
        with tf.io.TFRecordWriter(f"{DATA.value}/{name}.tfrecord") as writer:
            for row, values in enumerate(random.normal(size=(250, 8))):
                example = tf.train.Example()
                feature = example.features.feature
                feature["id"].bytes_list.value.append(f"{name}/{row}".encode())
                feature["values"].float_list.value.extend(values)
                feature["label"].int64_list.value.append(int(values[:4].sum() > 0))
                writer.write(example.SerializeToString())
    make_model().save(f"{DATA.value}/start.keras")


def main(argv: list[str]) -> None:
    if MODE.value == "prepare":
        prepare()
    else:
        dt.Runner(task, dt.Config.from_flags()).train()


if __name__ == "__main__":
    app.run(main)
