"""Writes a trained model in forms that load without dist_train."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping

import keras
import tensorflow as tf

from dist_train.compat import keras_passes, variables
from dist_train.compat.tensor_types import ModelParts, Nest, SpecNest
from dist_train.data.conversion import as_source
from dist_train.engine import ema as averages
from dist_train.errors import UsageError, suggest
from dist_train.frontend import preprocessing
from dist_train.model import paths, signatures
from dist_train.model.signatures import named_outputs
from dist_train.runner import Runner
from dist_train.step.objective import takes_training
from dist_train.storage import files
from dist_train.storage.workdir import storage_errors

_ADAPTER, _WEIGHTS = ".lora.h5", ".weights.h5"
_LORA_FACTORS = {"kernel": "lora_kernel_b", "embeddings": "lora_embeddings_b"}


_OTHER_FORMATS = {".h5", ".hdf5", ".keras", ".npz", ".onnx", ".pb", ".pkl", ".pt", ".safetensors"}
_OTHER_FORMATS |= {".ckpt", ".json", ".tflite", ".zip"}


def export(
    runner: Runner,
    to: str,
    *,
    ema: bool = False,
    part: str | None = None,
    trainable_only: bool = False,
    with_preprocessing: bool = False,
    for_transformers: bool = False,
) -> None:
    """Writes a `.keras` or `.weights.h5` file, or a SavedModel folder for any other name.

    ```python
    export(dt.Runner.open("runs/a", "best"), "model.keras")
    ```

    Args:
        ema: Write the weights' moving averages. The runner keeps its live weights.
        part: The path of a part of the model, to write in place of the whole.
        trainable_only: Write only the layers that train, to `.weights.h5`, or a KerasHub
            backbone's LoRA adapter, to `.lora.h5`.
        with_preprocessing: Have a SavedModel take raw input through the model's preprocessor.
        for_transformers: Write a KerasHub model as a folder that Hugging Face Transformers loads,
            with its weights as safetensors and any LoRA adapter merged into them.
    """
    model, to = _choose(runner.task.model, part), files.absolute(to)
    is_file = to.endswith((".keras", _WEIGHTS, _ADAPTER))
    ending = os.path.splitext(to)[1].lower()
    if for_transformers and (ending in _OTHER_FORMATS or trainable_only):
        raise UsageError(
            "for_transformers writes the whole model to a folder. Name one with --to, and leave "
            "out trainable_only."
        )
    if ending == ".safetensors":
        raise UsageError("For safetensors, name a folder with --to, and add --for_transformers.")
    if not is_file and ending in _OTHER_FORMATS:
        raise UsageError(
            f"export does not write {ending} files. End --to in .keras or {_WEIGHTS}, or name a "
            "folder for a SavedModel, which converters to other formats take."
        )
    if is_file and not isinstance(model, keras.Model):
        raise UsageError(
            f"A {type(model).__name__} is not a keras.Model, so Keras has no file for it. Leave "
            "that ending off --to, for a SavedModel."
        )
    if trainable_only and not to.endswith((_WEIGHTS, _ADAPTER)):
        raise UsageError(f"trainable_only writes a file that ends in {_ADAPTER} or {_WEIGHTS}.")
    if with_preprocessing and not preprocessing.of(model):
        raise UsageError(
            "with_preprocessing needs a model with a preprocessor, as KerasHub's have."
        )
    with averages.swapped_in(runner.engine.state) if ema else contextlib.nullcontext():
        if for_transformers:
            _transformers_folder(model, to)
        elif not is_file:
            _saved_model(runner, model, to, with_preprocessing)
        else:
            with storage_errors(to), files.replacing(to) as path:
                _keras_file(model, path, trainable_only)


def _keras_file(model: keras.Model, path: str, trainable_only: bool) -> None:
    if path.endswith(".keras"):
        model.save(path)
    elif path.endswith(_ADAPTER):
        backbone = getattr(model, "backbone", model)
        adapted = [v for v in paths.layers(backbone).values() if getattr(v, "lora_enabled", False)]
        if not (adapted and hasattr(backbone, "save_lora_weights")):
            raise UsageError(
                f"Only a KerasHub backbone with LoRA has a {_ADAPTER}. Use {_WEIGHTS}."
            )
        if others := [v.path for v in model.trainable_weights if "lora_kernel" not in v.name]:
            raise UsageError(
                f"{others[0]} trains too, and an adapter's file cannot hold it. Use {_WEIGHTS}, "
                "or freeze all but the adapter before training."
            )
        backbone.save_lora_weights(path)
    else:
        layers = paths.layers(model).values() if trainable_only else ()
        skipped = [layer for layer in layers if not layer.trainable_weights]
        skipped += [v for v in vars(model).values() if isinstance(v, keras.optimizers.Optimizer)]
        keras.saving.save_weights(model, path, objects_to_skip=skipped)


def _transformers_folder(model: keras.Model, to: str) -> None:
    """Writes what KerasHub's own exporter gives for the model with its LoRA merged."""
    if not hasattr(model, "export_to_transformers"):
        raise UsageError(
            "for_transformers needs a KerasHub language model or backbone, and not a "
            f"{type(model).__name__}."
        )
    with storage_errors(to), tempfile.TemporaryDirectory() as folder:
        with _lora_merged(model):
            try:
                model.export_to_transformers(folder)
            except ValueError as error:
                raise UsageError(f"KerasHub cannot export this model: {error}.") from None
        names = os.listdir(folder)
        # Transformers would prefer another model's tokenizer.json to the files that we write.
        if os.path.isfile(to) or set(files.listdir(to)) - set(names):
            raise UsageError(f"{to} is a file, or holds other files. Name a new folder.")
        for name in names:
            with files.replacing(files.join(to, name)) as path:
                shutil.copyfile(os.path.join(folder, name), path)


@contextlib.contextmanager
def _lora_merged(model: keras.Model) -> Iterator[None]:
    """Moves each LoRA update into its frozen weight, and afterwards puts both back exactly.

    Some of KerasHub's exporters, such as Gemma's, read only the frozen weight.
    """
    with contextlib.ExitStack() as stack:
        for layer in paths.layers(model).values():
            if not getattr(layer, "lora_enabled", False):
                continue
            own = {weight.name: weight for weight in layer.weights}
            name = "kernel" if "kernel" in own else "embeddings"
            frozen, factor = own[name], own[_LORA_FACTORS[name]]
            if not keras.backend.is_float_dtype(frozen.dtype):
                raise UsageError(f"{frozen.path} is quantized, so LoRA cannot be merged into it.")
            for weight in (frozen, factor):
                stack.callback(weight.assign, weight.numpy())
            frozen.assign(getattr(layer, name))  # The property adds the update.
            factor.assign(keras.ops.zeros_like(factor))
        yield


def _choose(model: ModelParts, part: str | None) -> keras.Layer | tf.Module:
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


def _input_spec(runner: Runner, model: keras.Layer | tf.Module) -> SpecNest:
    """Returns the spec of `x` in the data, with the names and sizes that the model declares."""
    pipeline, declared = runner.engine.pipeline.as_given, getattr(model, "inputs", None) or []
    if declared and (runner.task.objectives or model is not runner.task.model):
        inputs = declared[0] if len(declared) == 1 else model.input
        specs = tf.nest.map_structure(lambda i: tf.TensorSpec(i.shape, i.dtype), inputs)
    else:
        form = pipeline.format.spec
        batch = tf.nest.pack_sequence_as(form, pipeline.specs()[: len(tf.nest.flatten(form))])
        specs = batch[0] if isinstance(batch, tuple) else batch

    # A Sequential may have inferred its input from the data, with a type that is only a guess.
    is_declared = not isinstance(model, keras.Sequential) or bool(signatures.input_names(model))
    if isinstance(specs, Mapping) and (names := signatures.input_names(model)) <= specs.keys():
        specs = {name: specs[name] for name in names} or specs

    def finish(path: tuple[str | int, ...], spec: tf.TensorSpec) -> tf.TensorSpec:
        shape, name = tf.TensorShape([None, *spec.shape[1:]]), None
        if path and isinstance(path[-1], str):
            name = "_".join(map(str, path))
            declared_input = next((each for each in declared if each.name == path[-1]), None)
        else:
            declared_input = (
                declared[int(path[0]) if path else 0]
                if len(declared) == len(tf.nest.flatten(specs))
                else None
            )
            if declared_input is not None and not re.fullmatch(
                r"(keras_tensor|input_layer)(_\d+)?", declared_input.name
            ):
                name = declared_input.name
        if declared_input is not None and is_declared:
            return tf.TensorSpec([None, *declared_input.shape[1:]], declared_input.dtype, name)
        if declared_input is not None and shape.is_compatible_with(declared_input.shape):
            shape = shape.most_specific_compatible_shape(declared_input.shape)
        return tf.TensorSpec(shape, spec.dtype, name)

    flat = keras.tree.flatten_with_path(specs)
    return keras.tree.pack_sequence_as(specs, [finish(*pair) for pair in flat])


def _raw_spec(runner: Runner, model: keras.Layer | tf.Module) -> SpecNest:
    """Returns the form of `x` before the preprocessor. Text is a string for each example."""
    x = preprocessing.raw_input(as_source(runner.task.train_data), "train_data")
    is_preprocessed_by_us = runner.task.is_compiled and model is runner.task.model
    if not (is_preprocessed_by_us or preprocessing.is_raw(x)):  # The task has prepared its data.
        if preprocessing.takes_only_text(model):
            return tf.TensorSpec([None], tf.string)
        raise UsageError(
            "train_data is preprocessed already, so the form of a raw input is not known. Leave "
            "out with_preprocessing, or give the task raw text or uint8 pixels."
        )
    batched = runner.engine.pipeline.format.batched

    def free(spec: tf.TensorSpec) -> tf.TensorSpec:
        return tf.TensorSpec([None, *spec.shape[batched:]], spec.dtype)

    return tf.nest.map_structure(free, x)


def _saved_model(
    runner: Runner, model: keras.Layer | tf.Module, to: str, with_preprocessing: bool
) -> None:
    if os.path.isfile(to):
        raise UsageError(f"{to} is a file. Name a new folder for a SavedModel, or a .keras file.")
    if files.listdir(to) and not files.exists(files.join(to, "saved_model.pb")):
        raise UsageError(f"{to} holds other files. Name a new folder, or a .keras file.")
    options = {"training": False} if takes_training(model) else {}

    def serve(inputs: Nest) -> Nest:
        if with_preprocessing:
            inputs = keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(inputs))[0]
        with keras_passes.without_cudnn():  # So that it serves on any device.
            return model(inputs, **options)

    def named(inputs: Nest) -> dict[str, tf.Tensor]:
        return named_outputs(model, archive.serve(inputs))

    archive = tf.Module()
    spec = _raw_spec(runner, model) if with_preprocessing else _input_spec(runner, model)
    archive.serve = archive.__call__ = tf.function(serve, input_signature=[spec])
    # Saving traces it again, and only that trace can take a TPU's variables.
    signature = tf.function(named, input_signature=[spec], autograph=False)
    archive.held = variables.used_by(signature.get_concrete_function().graph)
    archive.held += [paths.backing(weight) for weight in paths.weights(model).values()]
    archive.tables = _resources([model, getattr(model, "preprocessor", None)])
    is_new = not files.listdir(to)
    with storage_errors(to):
        files.makedirs(to.rpartition("/")[0] or "/")
        try:
            with files.staged(to) as folder:
                tf.saved_model.save(archive, folder, signatures=signature)
        except OSError:
            if is_new:  # Half an export would be taken for someone else's files next time.
                files.remove_tree(to)
            raise


def _resources(roots: list[ModelParts]) -> list[object]:
    """Finds lookup tables and other resources, which no list of variables holds."""
    found = {}
    for _, part in paths.walk(roots):
        for value in () if paths.is_variable(part) else _leaves(vars(part)):
            is_resource = isinstance(value, tf.saved_model.experimental.TrackableResource)
            below = (
                tf.train.TrackableView(value).descendants() if isinstance(value, tf.Module) else ()
            )
            for each in ([value] if is_resource else []) + list(below):
                if isinstance(each, tf.saved_model.experimental.TrackableResource):
                    found[id(each)] = each
    return list(found.values())


def _leaves(value: object) -> Iterator[object]:
    """Flattens a nest. `tf.nest` would sort each dict, and Keras keys some by layers."""
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(each)
    else:
        yield value
