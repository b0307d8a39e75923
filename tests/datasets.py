"""Small datasets in the formats that TFDS and the recipes read."""

import numpy as np
import tensorflow_datasets as tfds

COUNT = 23


class Numbers(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "id": np.int64,
            "more": {"twice": np.float32},
            "image": tfds.features.Image(shape=(2, 2, 1)),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("id", "id"),
        )

    def _split_generators(self, downloads):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for n in range(COUNT):
            yield n, {"id": n, "more": {"twice": 2.0 * n}, "image": np.full((2, 2, 1), n, "uint8")}


def prepare(folder, files, form="tfrecord"):
    builder = Numbers(data_dir=folder, file_format=form)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(num_shards=files))
    return builder.data_dir
