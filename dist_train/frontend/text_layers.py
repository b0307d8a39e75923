"""Finds the layers with which a model turns its strings into numbers, and runs them apart from it.

The model is not changed. It is called on stand-ins for the strings, and each of those layers
answers with the numbers that the input pipeline has made.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import tensorflow as tf

from dist_train.compat import keras_structure
from dist_train.compat.patching import wrapped
from dist_train.compat.tensor_types import ConcreteFunction, Nest, SpecNest
from dist_train.errors import Error

_KINDS = keras.layers.TextVectorization, keras.layers.StringLookup, keras.layers.Hashing


@dataclasses.dataclass(frozen=True)
class TextLayer:
    """The only layer that reads one of a model's inputs. It gives each example one shape.

    Attributes:
        index: The input's position among the model's.
        shape: That of one example's strings.
        function: The layer, traced for any number of rows.
    """

    layer: keras.Layer
    index: int
    shape: tuple[int, ...]
    function: ConcreteFunction

    def numbers(self, strings: tf.Tensor, batched: bool) -> tf.Tensor:
        """Runs the layer. As in Keras, a last axis of size 1 may be missing or spare."""
        rows = strings if batched else strings[None]
        if rows.shape[1:] == (*self.shape, 1):
            rows = tf.squeeze(rows, -1)
        elif rows.shape.rank == len(self.shape) and self.shape[-1:] == (1,):
            rows = rows[..., None]
        result = self.function(tf.ensure_shape(rows, [None, *self.shape]))
        result = tf.ensure_shape(result, [rows.shape[0], *self.function.outputs[0].shape[1:]])
        return result if batched else result[0]


def find(model: keras.Model, x: SpecNest, batched: bool) -> list[TextLayer]:
    """Returns the layers that can run apart. `x` stands in for an input that is not declared."""
    readers = keras_structure.only_readers(model)
    if type(model) is keras.Sequential and not model.built and isinstance(x, tf.TensorSpec):
        given = tf.TensorSpec([None, *x.shape[batched:]], x.dtype)
        readers = [(given, layer) for layer in model.layers[:1]]
    found = []
    for index, (given, layer) in enumerate(readers):
        shape = tuple(given.shape[1:])
        if given.dtype != tf.string or None in shape or type(layer) not in _KINDS:
            continue
        assert layer
        if not layer.activity_regularizer and (function := _traced(layer, shape)):
            found.append(TextLayer(layer, index, shape, function))
    return found


def placed(model: keras.Model, found: Sequence[TextLayer], x: Nest) -> dict[int, TextLayer]:
    """Returns the layers by the position of their input in `tf.nest.flatten(x)`."""
    inputs = getattr(model, "inputs", None) or []
    keyed = getattr(model, "input", None) if inputs else None
    members = list(x.values() if isinstance(x, Mapping) else x) if tf.nest.is_nested(x) else [x]
    if any(map(tf.nest.is_nested, members)):
        return {}
    if isinstance(x, Mapping):
        named = keyed if isinstance(keyed, Mapping) else {each.name: each for each in inputs}
        taken = [named.get(name) for name in sorted(x)]
        return {n: f for n, each in enumerate(taken) for f in found if each is inputs[f.index]}
    return {each.index: each for each in found} if len(members) == (len(inputs) or 1) else {}


@contextlib.contextmanager
def skipped(model: keras.Model, found: Sequence[TextLayer]) -> Iterator[None]:
    """Lets the block call `model` with those layers' numbers in the place of their strings."""
    waiting: dict[tuple[int, int], tf.Tensor] = {}  # By the ids of a layer and of its stand-in.

    def call(
        original: Callable[..., Nest], layer: keras.Layer, *given: Nest, **named: object
    ) -> Nest:
        if given and (key := (id(layer), id(given[0]))) in waiting:
            return waiting.pop(key)
        if layer is not model or not given:
            return original(layer, *given, **named)
        leaves = tf.nest.flatten(given[0])
        for n, each in placed(model, found, given[0]).items():
            if (numbers := leaves[n]).dtype != tf.string:
                leaves[n] = tf.constant("", shape=[numbers.shape[0] or 1, *each.shape])
                waiting[id(each.layer), id(leaves[n])] = numbers
        result = original(layer, tf.nest.pack_sequence_as(given[0], leaves), *given[1:], **named)
        if waiting:
            raise Error(
                "The model did not take the numbers that were made of its strings. That is a "
                "fault in dist_train: please report it, and make them in the data's map step."
            )
        return result

    with wrapped(keras.Layer, "__call__", call):
        yield


def _traced(layer: keras.Layer, shape: tuple[int, ...]) -> ConcreteFunction | None:
    """Traces a layer, unless it joins the rows or its output's shape depends on the batch."""

    def call(strings: tf.Tensor) -> Nest:
        return layer(strings)

    function = tf.function(call).get_concrete_function(tf.TensorSpec([None, *shape], tf.string))
    output = function.structured_outputs
    if not isinstance(output, tf.Tensor) or output.dtype == tf.string or not output.shape.rank:
        return None
    return function if output.shape[0] is None and output.shape[1:].is_fully_defined() else None
