"""Runs a KerasHub model's preprocessor in the input pipeline, as its own `fit` does."""

from collections.abc import Callable

import keras
import tensorflow as tf

from dist_train.compat.tensor_types import ModelParts, Nest, SpecNest
from dist_train.data.elements import peek
from dist_train.data.order import no_autograph
from dist_train.data.sources import KEPT, Source
from dist_train.errors import UsageError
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
