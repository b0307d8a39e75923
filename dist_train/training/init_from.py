"""Reads a new run's first weights from another run, a Keras file or a `tf.train.Checkpoint`."""

import contextlib
import hashlib
import os
import re
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import checkpoints, keras_training
from dist_train.compat.tensor_types import ModelParts, Variable
from dist_train.engine.named_variables import WEIGHTS, NamedVariables
from dist_train.errors import UsageError
from dist_train.model import paths
from dist_train.storage import checkpoint, files
from dist_train.training.notices import Notices

_KERAS = (".keras", ".h5", ".hdf5")
_FACTOR = re.compile(r"lora_(\w+)_[ab]")  # One of the two factors of a LoRA adapter.
_ById = dict[int, np.ndarray]  # Values by the `id` of the variable that they belong to.


def loader(path: str, notices: Notices) -> Callable[[NamedVariables], dict[str, np.ndarray]]:
    """Checks `path`, and returns a function that reads the weights which fit a built model."""
    foreign = _foreign_files(path)
    ours = None if foreign else checkpoint.find(path).tensors

    def load(state: NamedVariables) -> dict[str, np.ndarray]:
        names = [name for name in state.variables if name.startswith(WEIGHTS)]
        values = ours or {}
        if foreign:
            by_id = _read_foreign(foreign, state.model)
            values = {n: by_id[id(v)] for n, v in state.variables.items() if id(v) in by_id}
        fitting = {n: values[n] for n in names if n in values and values[n].shape == state.shape(n)}
        if not fitting:
            raise UsageError(f"No weight in {path} fits this model. Check init_from.")
        _check_adapters(path, values, fitting)
        notices.note(f"init_from loaded {len(fitting)} of {len(names)} weights from {path}.")
        if left := [name for name in names if name not in fitting]:
            notices.warn(f"init_from has nothing that fits {', '.join(left)}, so they start fresh")
        return fitting

    return load


def _check_adapters(path: str, stored: Collection[str], fitting: Collection[str]) -> None:
    """Refuses to load a weight without the adapter that holds what the stored run has learned."""
    for name in stored:
        layer, _, own = name.rpartition("/")
        factor = _FACTOR.fullmatch(own)
        if factor and name not in fitting and f"{layer}/{factor[1]}" in fitting:
            raise UsageError(
                f"init_from={path} has trained a LoRA adapter in {layer}, and this model has none "
                "of the same rank there, so that training would be lost. Enable the same adapter, "
                "or merge it with `dist-train export --to=FILE.weights.h5` and start from there."
            )


def fingerprint(path: str) -> str:
    """Returns a short digest of the weights at `path`."""
    if not (foreign := _foreign_files(path)):
        return str(checkpoint.find(path).manifest["sha256"][:12])
    digest = hashlib.sha256()
    for chunk in files.chunks(foreign[0]):  # A bundle's index holds every tensor's checksum.
        digest.update(chunk)
    return digest.hexdigest()[:12]


def _foreign_files(path: str) -> list[str]:
    """Returns a Keras file, or a TensorFlow checkpoint's index and data. Ours gives none."""
    path = files.absolute(path).removesuffix(".index")
    if path.endswith(_KERAS):
        if not files.exists(path):
            raise UsageError(f"init_from={path} does not exist. Check the path.")
        return [path]
    if files.exists(pointer := files.join(path, "checkpoint")):  # A `CheckpointManager`'s folder.
        latest = checkpoints.latest_prefix(files.read(pointer))
        path = files.join(path, latest.rpartition("/")[2])
    if not files.exists(f"{path}.index"):
        if os.path.isfile(path) or os.path.isfile(files.join(path, "saved_model.pb")):
            raise UsageError(
                f"init_from cannot read {path}. Give a workdir, a TensorFlow checkpoint, or a "
                f"Keras file that ends in {', '.join(_KERAS)}."
            )
        return []
    folder, _, name = path.rpartition("/")
    data = (each for each in files.listdir(folder) if each.startswith(f"{name}.data-"))
    return [f"{path}.index", *(files.join(folder, each) for each in data)]


def _read_foreign(found: list[str], model: ModelParts) -> _ById:
    """Matches the stored weights with the model, or with the part of it that takes the most."""
    parts = [v for _, v in paths.walk(model) if isinstance(v, keras.Model) or v is model]
    parts += [v for _, v in paths.walk(model) if isinstance(v, tf.Module)]
    try:
        with files.local_copies(found) as local, contextlib.ExitStack() as stack:
            if local[0].endswith(_KERAS):
                weights = stack.enter_context(_weights_file(local[0]))
                models = (part for part in parts if isinstance(part, keras.Model))
                matches = [_from_keras(weights, part) for part in models]
            else:
                matches = _from_tensorflow(local[0].removesuffix(".index"), parts)
    except (OSError, KeyError, zipfile.BadZipFile, tf.errors.OpError) as error:
        raise UsageError(f"init_from={found[0]} cannot be read: {error}") from None
    return max(matches, key=lambda match: sum(v.size for v in match.values()), default={})


@contextlib.contextmanager
def _weights_file(path: str) -> Iterator[str]:
    """Yields an HDF5 file of weights. Nothing else in a .keras archive is read, or run."""
    with tempfile.TemporaryDirectory() as folder:
        if path.endswith(".keras"):
            with zipfile.ZipFile(path) as archive:
                path = archive.extract("model.weights.h5", folder)
        yield path


def _from_keras(path: str, model: keras.Model) -> _ById:
    """Lets Keras match the weights, and collects what it would have assigned."""
    found: _ById = {}

    def assign(_: Callable[..., None], variable: keras.Variable, value: np.ndarray) -> None:
        if tuple(variable.shape) != tuple(np.shape(value)):
            raise ValueError("The shapes differ.")
        # A Keras file holds an adapter merged into its weight. Keras then zeroes both factors,
        # which could never learn. Values from the file are arrays, and those zeros are a tensor.
        if not (_FACTOR.fullmatch(variable.name) and tf.is_tensor(value) and not np.any(value)):
            found[id(variable.value)] = np.array(value)

    # A vocabulary or an optimizer's state would be loaded only now, and not again on a resume.
    skipped = [layer for layer in paths.layers(model).values() if not layer.weights]
    skipped += [v for v in vars(model).values() if isinstance(v, keras.optimizers.Optimizer)]
    options = {"objects_to_skip": skipped} if path.endswith(".weights.h5") else {}
    with (
        keras_training.wrapped_everywhere(keras.Variable, "assign", assign),
        warnings.catch_warnings(action="ignore"),
        contextlib.suppress(ValueError),  # An older .h5 file has to have as many layers.
    ):
        keras.saving.load_weights(model, os.fspath(path), skip_mismatch=True, **options)
    return found


def _from_tensorflow(prefix: str, parts: list[keras.Model | tf.Module]) -> list[_ById]:
    """Matches each part with the checkpoint's root, and with each object under the root."""
    reader = tf.train.load_checkpoint(prefix)
    shapes = reader.get_variable_to_shape_map()

    def read(keys: Mapping[str, Variable]) -> _ById:
        fitting = {key: v for key, v in keys.items() if shapes.get(key) == list(v.shape)}
        return {id(paths.backing(v)): np.asarray(reader.get_tensor(k)) for k, v in fitting.items()}

    return [read(keys) for part in parts for keys in checkpoints.matches(prefix, part)]
