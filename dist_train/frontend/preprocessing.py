"""Runs a model's preprocessing in the input pipeline.

That is a KerasHub model's preprocessor, as in its own `fit`. On devices that take no strings, it is
also the layers that turn them into numbers.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from dist_train.compat.tensor_types import ModelParts, Nest, SpecNest
from dist_train.data.elements import peek
from dist_train.data.order import no_autograph
from dist_train.data.pipeline import InputPipeline
from dist_train.data.sources import KEPT, Source
from dist_train.engine.program import Program
from dist_train.errors import UsageError
from dist_train.frontend import text_layers
from dist_train.task import Task


def of(model: ModelParts) -> Callable[..., Nest] | None:
    """Returns the model's function that preprocesses `x`, `y` and weights, if any."""
    has_one = getattr(model, "preprocessor", None) is not None
    return getattr(model, "preprocess_samples", None) if has_one else None


def raw_input(source: Source, name: str) -> Nest:
    """Returns the spec of `x` in a source's elements."""
    return keras.utils.unpack_x_y_sample_weight(peek(source.open(0, 1), 1, name).spec)[0]


def is_raw(x: SpecNest) -> bool:
    """Returns whether an input holds text or bytes, which no preprocessor would have left."""
    return any(spec.dtype in (tf.string, tf.uint8) for spec in tf.nest.flatten(x))


def takes_only_text(model: ModelParts) -> bool:
    """Returns whether the model's preprocessor has a tokenizer, and converts no image or sound."""
    preprocessor = getattr(model, "preprocessor", None)
    parts = "tokenizer", "image_converter", "audio_converter"
    return [name for name in parts if getattr(preprocessor, name, None)] == ["tokenizer"]


def applied(task: Task, source: Source, name: str) -> Source:
    """Maps the model's preprocessor over `source`, if the data is raw.

    A compiled model's data always is. A task with a loss of its own may have prepared its data,
    so only text and bytes count as raw there.
    """
    prepare = of(task.model)
    if prepare is None or task.objectives:
        return source
    if not task.is_compiled:
        x = raw_input(source, name)
        if not is_raw(x):
            if all(spec.dtype.is_floating for spec in tf.nest.flatten(x)):
                raise UsageError(
                    f"The model has a preprocessor, and {name} holds floats, which may or may not "
                    "be prepared already. Give raw pixels as uint8. For prepared ones, set "
                    "model.preprocessor = None."
                )
            return source

    def prepared(*element: Nest) -> Nest:
        if isinstance(element[-1], dict) and KEPT in element[-1]:  # It is no label.
            return keras.utils.unpack_x_y_sample_weight(prepare(element[0]))[0], element[-1]
        return prepare(*element)

    return source.map(no_autograph(prepared))


def without_strings(task: Task, source: Source, pipeline: InputPipeline) -> Source | None:
    """Maps the model's text layers over the source of `pipeline`, if its devices need that."""
    format, found = pipeline.format, _text_layers(task, pipeline)
    places = text_layers.placed(task.model, found, _x(format.spec)) if found else {}
    specs = tf.nest.flatten(format.spec)  # Those of `x` come first.
    for n in (n for n in places if specs[n].dtype != tf.string):
        raise UsageError(f"The model takes strings, and {pipeline.name} has {specs[n].dtype.name}.")
    if not places or format.kept_whole:
        return None

    def prepared(*parts: Nest) -> Nest:
        element = parts if type(format.spec) is tuple else parts[0]
        leaves = tf.nest.flatten(element)
        for n, layer in places.items():
            leaves[n] = layer.numbers(tf.ensure_shape(leaves[n], specs[n].shape), format.batched)
        return tf.nest.pack_sequence_as(element, leaves)

    mapped = source.map(no_autograph(prepared))
    mapped.batched = format.batched  # The model's input no longer tells.
    return mapped


def taking_numbers(
    task: Task, pipeline: InputPipeline
) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Returns a block in which the model takes what `without_strings` has made."""
    found = _text_layers(task, pipeline.as_given)
    if not found:
        return contextlib.nullcontext
    return functools.partial(text_layers.skipped, task.model, found)


def as_given(program: Program) -> Program:
    """Returns a program with its data's strings, so that it is known as the same on any devices."""
    evaluated = {name: each.as_given for name, each in program.eval_pipelines.items()}
    trained = program.train_pipeline.as_given
    return dataclasses.replace(program, train_pipeline=trained, eval_pipelines=evaluated)


def _text_layers(task: Task, pipeline: InputPipeline) -> list[text_layers.TextLayer]:
    if pipeline.group.backend.takes_strings or task.objectives:  # Those may do anything with `x`.
        return []
    if not isinstance(task.model, keras.Model):
        return []
    with tf.device(pipeline.host):
        return text_layers.find(task.model, _x(pipeline.format.spec), pipeline.format.batched)


def _x(spec: SpecNest) -> SpecNest:
    return spec[0] if isinstance(spec, tuple) else spec
