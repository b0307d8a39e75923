"""The bytes that each worker reads in an epoch of streamed files, over its fair share.

python benchmarks/bytes_read.py
"""

import os
import pathlib
import subprocess
import sys
import tempfile
import time

import dist_train as dt  # isort: skip  (It sets the environment.)
import keras
import numpy as np
import psutil
import tensorflow_datasets as tfds

EXAMPLES, VALUES = 2**13, 2**15
# The workers, the files, the reader and the split.
CASES = [
    (2, 16, "tfds", "train"),
    (4, 37, "tfds", "train[:90%]"),
    (2, 16, "tfrecords", "train"),
    (2, 16, "grain", "train"),
]


class Noise(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        tensor = tfds.features.Tensor(shape=[VALUES], dtype=np.uint8, encoding="bytes")
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict({"x": tensor})
        )

    def _split_generators(self, downloads):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        random = np.random.default_rng(0)
        return ((n, {"x": random.integers(0, 256, VALUES, "uint8")}) for n in range(EXAMPLES))


def source(reader, folder, split):
    if reader == "tfds":
        return dt.data.tfds(folder, split, cache=False).map(lambda e: (e["x"], [0.0]))
    if reader == "grain":
        import grain

        rows = grain.MapDataset.source(tfds.builder_from_directory(folder).as_data_source(split))
        return rows.shuffle(0).map(lambda e: (e["x"], [0.0]))
    decode = tfds.builder_from_directory(folder).info.features.deserialize_example
    return dt.data.tfrecords(f"{folder}/*.tfrecord-*", lambda r: (decode(r)["x"], [0.0]))


def counted(reader: str = "", data: str = "", split: str = "", to: str = ""):
    """Notes how much this process has read at the end of each epoch."""

    def count(runner, event):
        if event.kind == "train":
            time.sleep(1)  # For the reader to get as far ahead as it will.
            with open(f"{to}/read-{os.getpid()}", "a") as file:
                print(psutil.Process().io_counters().read_chars, file=file)

    return dt.Task(
        model=keras.Sequential([keras.layers.Rescaling(1 / 255), keras.layers.Dense(1)]),
        optimizer=keras.optimizers.SGD(1e-6),
        loss="mse",
        train_data=source(reader, data, split),
        hooks=[count],
    )


def main():
    for workers, count, reader, split in CASES:
        with tempfile.TemporaryDirectory() as folder:
            form = "array_record" if reader == "grain" else "tfrecord"
            builder = Noise(data_dir=folder, file_format=form)
            builder.download_and_prepare(
                download_config=tfds.download.DownloadConfig(num_shards=count)
            )
            values = {"reader": reader, "data": builder.data_dir, "split": split, "to": folder}
            command = [
                *(sys.executable, "-m", "dist_train", "launch", f"--workers={workers}", "--"),
                *("train", f"--task={__file__}:counted", f"--workdir={folder}/run"),
                *("--batch_size=256", "--epochs=6", "--log_every=1000"),
                *(f"--set={name}={value}" for name, value in values.items()),
            ]
            subprocess.run(command, capture_output=True, check=True)
            share = builder.info.splits[split].num_examples * VALUES / workers
            # The first epoch is left out, since it also loads Python's modules.
            counts = [np.loadtxt(path) for path in pathlib.Path(folder).glob("read-*")]
            most = max(np.diff(each).mean() for each in counts) / share
            print(f"| {workers} | {count} | {reader}, `{split}` | {most:.2f} |", flush=True)


if __name__ == "__main__":
    main()
