"""TensorFlow Datasets as a source."""

import contextlib
import copy
import functools
import logging
import os
import sys
import time
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import filelock
import numpy as np
import tensorflow as tf

from dist_train.compat import tfds_downloads
from dist_train.compat.tensor_types import Nest
from dist_train.data import checksums
from dist_train.data.record_files import FileInstruction, RecordFiles
from dist_train.data.sources import IndexedSource, Source
from dist_train.errors import UsageError, suggest
from dist_train.host import console, hardware
from dist_train.storage import downloads, files

if TYPE_CHECKING:  # Importing it takes seconds.
    from array_record.python.array_record_data_source import ArrayRecordDataSource
    from tensorflow_datasets.core import DatasetBuilder, DatasetInfo

_ARRAY_RECORD = "array_record"
# TFDS warns of data that is not prepared yet, of any config, and of its own use of an old name.
_NEEDLESS = "has no dataset_info.json", "Using custom data configuration", "FeatureConnector."
logging.getLogger("absl").addFilter(lambda said: not any(n in said.getMessage() for n in _NEEDLESS))


Features: TypeAlias = str | Sequence["Features"] | Mapping[str, "Features"]


def tfds(
    name: "str | os.PathLike[str] | DatasetBuilder",
    split: str = "train",
    *,
    features: Features | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    cache: bool | None = None,
) -> Source:
    """Makes a source from TensorFlow Datasets, which downloads the data if it has to.

    ```python
    train_data = dt.data.tfds("fashion_mnist", "train[:90%]")
    ```

    Args:
        name: A dataset's name, the directory of a prepared one, or a `DatasetBuilder`.
        split: A split, with TFDS's slices and sums: `train[:90%]`, `train+validation`.
        features: The element, as a nest of feature names: `("image", "label")` or
            `({"a": "image", "b": "objects/area"}, "label")`. By default the dataset's
            supervised keys, or else a dict of everything. Only these are decoded.
        data_dir: Where TFDS keeps prepared data.
        cache: Whether to decode once into memory. By default, if that takes under 512 MB.
    """
    if files.is_s3(str(data_dir)):
        raise UsageError("TFDS cannot prepare data on S3. Name a prepared dataset's folder there.")
    is_on_s3 = files.is_s3(str(name))
    local = _metadata_of(str(name)) if is_on_s3 else name
    builder = _prepared(local, os.fspath(data_dir) if data_dir else None)
    info = builder.info
    try:
        instructions = list(info.splits[split].file_instructions)
    except (KeyError, ValueError, AssertionError) as error:
        raise UsageError(
            f"{info.name} has no split {split!r} ({error}). It has {', '.join(info.splits)}, "
            "and takes slices such as train[:90%]."
        ) from None
    if is_on_s3:
        instructions = [
            FileInstruction(files.join(str(name), os.path.basename(i.filename)), i.skip, i.take)
            for i in instructions
        ]
    folder = os.path.dirname(instructions[0].filename) if instructions else ""
    present = set(files.listdir(folder)) if folder else set()
    if missing := [i.filename for i in instructions if os.path.basename(i.filename) not in present]:
        raise UsageError(
            f"{info.name} is only partly prepared: {missing[0]} is missing. Remove the folder "
            f"{folder}, and run again to prepare it anew."
        )
    decode = _decoder(info, features or info.supervised_keys)
    if getattr(info.file_format, "value", None) == _ARRAY_RECORD:
        return _ArrayRecords(instructions).map(decode)
    if getattr(info.file_format, "value", "tfrecord") != "tfrecord":
        raise UsageError(f"{info.name} is stored as {info.file_format}. Prepare it as tfrecord.")
    return RecordFiles(instructions, decode, cache)


def _prepared(
    name: "str | os.PathLike[str] | DatasetBuilder", data_dir: str | None
) -> "DatasetBuilder":
    import tensorflow_datasets as library

    if isinstance(name, library.core.DatasetBuilder):
        builder = name
    elif files.exists(files.join(os.fspath(name), "dataset_info.json")):
        return library.builder_from_directory(os.fspath(name))
    else:
        builder = _named_builder(library, os.fspath(name), data_dir)
    if _is_whole(builder):
        return builder
    if not sys.stderr.isatty():
        library.disable_progress_bar()
    root = os.fspath(builder.data_dir_root)
    if not files.is_remote(root):
        os.makedirs(root, exist_ok=True)
        with filelock.FileLock(os.path.join(root, f".{builder.name}.lock")):
            _download(builder)
    elif hardware.worker_index() == 0:
        _download(builder)
    else:  # Object stores have no locks, so the other workers wait for the first.
        while not _is_whole(builder):
            time.sleep(5)
    return library.builder_from_directory(builder.data_dir)


def _metadata_of(folder: str) -> str:
    """Downloads the small files that describe a prepared dataset, and returns their folder."""
    if not files.exists(described := files.join(folder, "dataset_info.json")):
        raise UsageError(f"{folder} is not a prepared TFDS dataset: it has no dataset_info.json.")
    local = downloads.cache_path("tfds", described)
    files.makedirs(local)
    for name in (name for name in files.listdir(folder) if name.endswith((".json", ".txt"))):
        files.write(files.join(local, name), files.read(files.join(folder, name)))
    return local


def _mark(builder: "DatasetBuilder") -> str:
    """Returns the path of the file that marks a dataset whose preparation is unfinished.

    An object store cannot rename a folder in one step, so a kill can leave half of one in place.
    """
    return f"{builder.data_dir}.preparing"


def _is_whole(builder: "DatasetBuilder") -> bool:
    return bool(builder.is_prepared()) and not files.exists(_mark(builder))


def _named_builder(library: types.ModuleType, name: str, data_dir: str | None) -> "DatasetBuilder":
    if os.path.isabs(name) or name.startswith(".") or files.is_remote(name) or os.path.isdir(name):
        raise UsageError(
            f"{name} is not a prepared TFDS dataset. Name the directory that holds "
            "dataset_info.json, such as ~/tensorflow_datasets/mnist/3.0.1."
        )
    core, stem = library.core, name.split("/")[0].split(":")[0]
    # TFDS's own message for an unknown name lists community datasets, over the network.
    known = set(library.list_builders(with_community_datasets=False))
    for root in core.utils.file_utils.list_data_dirs(data_dir):
        known.update(files.listdir(os.fspath(root)))
    if stem not in known:
        raise UsageError(f"TFDS has no dataset {stem!r}. {suggest(stem, known)[:300]}")
    try:
        return library.builder(name, data_dir=data_dir)
    except (ValueError, AssertionError, core.DatasetNotFoundError) as error:
        raise UsageError(f"TFDS cannot open {name!r}: {str(error)[:500]}") from None


def _download(builder: "DatasetBuilder") -> None:
    import requests

    if _is_whole(builder):  # Another process has done it while we waited.
        return
    if builder.is_prepared():
        files.remove_tree(builder.data_dir)
    files.makedirs(os.path.dirname(builder.data_dir))
    files.touch(_mark(builder))
    console.say(f"Preparing {builder.name} in {builder.data_dir}. That is done once.")
    try:
        # It says "Downloading", even of local files.
        with contextlib.redirect_stdout(None), tfds_downloads.failing_quickly():
            builder.download_and_prepare()
    except requests.RequestException as error:
        raise UsageError(
            f"TFDS could not download {builder.name} ({error}). Prepare it on a machine with a "
            "network, and give its directory."
        ) from None
    finally:
        if not builder.is_prepared():  # Whatever is put there later is not ours.
            files.remove(_mark(builder))
    files.remove(_mark(builder))


def _decoder(info: "DatasetInfo", chosen: Features | None) -> Callable[[tf.Tensor], Nest]:
    """Returns a function from a record to the nest of features that `chosen` names."""
    import tensorflow_datasets as library

    if chosen is None:
        return lambda record: info.features.deserialize_example(record)
    chosen = tuple(chosen) if isinstance(chosen, list) else chosen
    for path in tf.nest.flatten(chosen):
        feature = info.features
        for part in path.split("/"):
            names = list(feature.keys()) if hasattr(feature, "keys") else []
            if part not in names:
                raise UsageError(f"{info.name} has no feature {path!r}. {suggest(part, names)}")
            feature = feature[part]
    roots = {path.split("/")[0] for path in tf.nest.flatten(chosen)}
    wanted = library.features.FeaturesDict({root: info.features[root] for root in roots})

    @tf.autograph.experimental.do_not_convert
    def decode(record: tf.Tensor) -> Nest:
        example = wanted.deserialize_example(record)
        return tf.nest.map_structure(
            lambda path: functools.reduce(lambda at, part: at[part], path.split("/"), example),
            chosen,
        )

    return decode


class _ArrayRecords(IndexedSource):
    """ArrayRecord files, which have random access through a Python reader."""

    def __init__(self, instructions: Sequence[FileInstruction]) -> None:
        self._instructions = instructions
        self.size = sum(instruction.take for instruction in instructions)

    @property
    def files(self) -> list[tuple[str, int, int]]:
        return [(os.fspath(each.filename), each.skip, each.take) for each in self._instructions]

    def open(self, worker: int, workers: int) -> Source:
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        opened = copy.copy(self)
        opened._reader = ArrayRecordDataSource(self._instructions)
        return opened

    def checksums(self) -> dict[str, int]:
        return checksums.of_files(self.files)

    def load(self, key: tf.Tensor) -> tf.Tensor:
        def read(rows: np.ndarray) -> np.ndarray:
            records = self._reader.__getitems__(np.ravel(rows).tolist())
            return np.array(records, dtype=object).reshape(np.shape(rows))

        return tf.ensure_shape(tf.numpy_function(read, [key], tf.string), key.shape)

    _reader: "ArrayRecordDataSource"
