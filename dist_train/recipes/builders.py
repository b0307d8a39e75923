"""TFDS builders for the recipes' image data, which read local files and download nothing."""

import gzip
import importlib.resources
import os
import zlib
from collections.abc import Iterator

import numpy as np
import tensorflow_datasets as tfds

import dist_train.data  # noqa: F401  (It quietens TFDS.)
from dist_train.errors import UsageError

Example = tuple[int, dict[str, np.ndarray | int]]  # With its key.


class _LabelledImages(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    side: int

    def _info(self) -> tfds.core.DatasetInfo:
        image = tfds.features.Tensor(
            shape=(self.side, self.side, 1), dtype=np.uint8, encoding="bytes"
        )
        features = {"image": image, "label": tfds.features.ClassLabel(num_classes=10)}
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
        )

    def _generate_examples(self, pixels: np.ndarray, labels: np.ndarray) -> Iterator[Example]:
        for index, image in enumerate(pixels.reshape(-1, self.side, self.side, 1)):
            yield index, {"image": image, "label": int(labels[index])}


class UciDigits(_LabelledImages):
    """1,797 handwritten digits by E. Alpaydin and C. Kaynak, from the UCI repository. CC BY 4.0."""

    side = 8

    def _split_generators(
        self, downloads: tfds.download.DownloadManager
    ) -> dict[str, Iterator[Example]]:
        table = importlib.resources.files("dist_train.recipes") / "uci_digits/digits.csv.gz"
        lines = gzip.decompress(table.read_bytes()).decode().splitlines()
        rows = np.loadtxt(lines, np.uint8, delimiter=",")
        return {"train": self._generate_examples(rows[:, :64], rows[:, 64])}


class FashionMnistFiles(_LabelledImages):
    """Fashion-MNIST by Zalando Research, from a folder of its four IDX files. MIT licence."""

    side = 28

    def __init__(self, folder: str, **options: str) -> None:
        self._paths = {
            split: [
                _find(folder, f"{stem}-{part}-ubyte") for part in ("images-idx3", "labels-idx1")
            ]
            for split, stem in (("train", "train"), ("test", "t10k"))
        }
        # Other files must not be taken for those that were prepared before.
        sizes = [os.path.getsize(path) for paths in self._paths.values() for path in paths]
        labels = b"".join(_read_idx(path, 0).tobytes() for _, path in self._paths.values())
        digest = zlib.crc32(repr(sizes).encode() + labels)
        super().__init__(config=tfds.core.BuilderConfig(name=f"{digest:08x}"), **options)

    def _split_generators(
        self, downloads: tfds.download.DownloadManager
    ) -> dict[str, Iterator[Example]]:
        return {
            split: self._generate_examples(_read_idx(images, 16), _read_idx(labels, 8))
            for split, (images, labels) in self._paths.items()
        }


def _find(folder: str, name: str) -> str:
    for path in (os.path.join(os.path.expanduser(folder), name + end) for end in (".gz", "")):
        if os.path.isfile(path):
            return path
    raise UsageError(f"{folder} has no {name}.gz. Name a folder with Fashion-MNIST's four files.")


def _read_idx(path: str, header: int) -> np.ndarray:
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        return np.frombuffer(file.read(), np.uint8, offset=header)
