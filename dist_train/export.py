"""Writes a trained model in forms that load without dist_train."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from dist_train.engine import ema as averages
from dist_train.errors import UsageError, suggest
from dist_train.model import paths
from dist_train.model.supervised import takes_training
from dist_train.runner import Runner
from dist_train.storage import files
from dist_train.storage.workdir import storage_errors


def export(runner: Runner, to: str, *, ema: bool = False, part: str | None = None) -> None:
    """Writes a `.keras` file, or a SavedModel folder for any other name.

    With `ema`, the weights' moving averages are written. The runner keeps its live weights.
    """
    model = _choose(runner.task.model, part)
    with averages.swapped_in(runner.engine.state) if ema else contextlib.nullcontext():
        _write(runner, model, to)


def _write(runner: Runner, model: Any, to: str) -> None:
    to = files.absolute(to)
    with storage_errors(to):
        files.makedirs(to.rpartition("/")[0] or "/")
    if not to.endswith(".keras"):
        _saved_model(model, _input_spec(runner, model), to)
        return
    if not isinstance(model, keras.Model):
        raise UsageError(
            f"A {type(model).__name__} is not a keras.Model, so it has no .keras form. Leave "
            "that ending off --to, for a SavedModel."
        )
    with tempfile.TemporaryDirectory() as folder, storage_errors(to):
        model.save(os.path.join(folder, "model.keras"))
        files.write(to, files.read(os.path.join(folder, "model.keras")))


def _choose(model: Any, part: str | None) -> Any:
    parts = {p: v for p, v in paths.walk(model) if p and callable(v) and not paths.is_variable(v)}
    if part is not None:
        if part not in parts:
            raise UsageError(f"The model has no part {part!r}. {suggest(part, parts)}")
        return parts[part]
    if isinstance(model, Mapping) or not callable(model):
        raise UsageError(
            "Say which part of the model to export: "
            f"--part={'|'.join(p for p in parts if '/' not in p)}."
        )
    return model


def _input_spec(runner: Runner, model: Any) -> Any:
    """The form of `x` in the data, or the declared input of a model that objectives call."""
    format = runner.engine.pipeline.format
    if runner.task.objectives or model is not runner.task.model:
        declared = getattr(model, "inputs", None)
        if declared:
            inputs = declared[0] if len(declared) == 1 else model.input
            return tf.nest.map_structure(lambda i: tf.TensorSpec(i.shape, i.dtype), inputs)
    batch = tf.nest.pack_sequence_as(
        format.spec, runner.engine.pipeline.specs()[: len(tf.nest.flatten(format.spec))]
    )
    inputs = batch[0] if isinstance(batch, tuple) else batch
    return tf.nest.map_structure(lambda s: tf.TensorSpec([None, *s.shape[1:]], s.dtype), inputs)


def _saved_model(model: Any, spec: Any, to: str) -> None:
    if os.path.isfile(to):
        raise UsageError(f"{to} is a file. Name a new folder for a SavedModel, or a .keras file.")
    if files.listdir(to) and not files.exists(files.join(to, "saved_model.pb")):
        raise UsageError(f"{to} holds other files. Name a new folder, or a .keras file.")
    options = {"training": False} if takes_training(model) else {}
    archive = tf.Module()
    archive.serve = tf.function(lambda inputs: model(inputs, **options), input_signature=[spec])
    archive.__call__ = archive.serve
    traced = archive.serve.get_concrete_function()
    archive.held = list(traced.variables)
    # Lookup tables are resources that no variable list holds.
    archive.tables = [
        value
        for layer in paths.layers(model).values()
        for value in vars(layer).values()
        if isinstance(value, tf.saved_model.experimental.TrackableResource)
    ]
    is_new = not files.listdir(to)
    with storage_errors(to):
        try:
            with files.tensorflow_errors(to):
                tf.saved_model.save(archive, to, signatures=traced)
        except OSError:
            if is_new:  # Half an export would be taken for someone else's files next time.
                files.remove_tree(to)
            raise
