"""Names for ops, by which a traced step tells its inspection what the graph alone would not."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import keras
import tensorflow as tf

from dist_train.compat import keras_training

HELD = "held_part"  # A part of a loss that has been taken out as a term of its own.
ROW_BY_ROW = "row_by_row"  # Its first input has a row for each row of its other inputs.

PADDED_TEXT = f"{ROW_BY_ROW}.padded_text"  # The same, but for padding to the longest row.
STEPS = "recurrent_steps"  # Its first input is a recurrent layer's output for its other inputs.
MASKED_STEPS = f"{STEPS}_masked"  # The same, where the layer skips steps by its last input.

_ANY_LENGTH = 7
_LAYERS = keras.layers
_RECURRENT = (_LAYERS.LSTM, _LAYERS.GRU, _LAYERS.SimpleRNN)
_ON_IMAGES = [kind for name, kind in vars(_LAYERS).items() if name.startswith("Random")]
_BATCHED_RANK = {_LAYERS.MelSpectrogram: 2} | dict.fromkeys([*_ON_IMAGES, _LAYERS.AutoContrast], 4)
KNOWN = (
    *(*_RECURRENT, *_BATCHED_RANK),
    *(_LAYERS.TextVectorization, _LAYERS.StringLookup, _LAYERS.IntegerLookup, _LAYERS.Hashing),
    *(_LAYERS.HashedCrossing, _LAYERS.CategoryEncoding, _LAYERS.Discretization),
)


@contextlib.contextmanager
def known_layers() -> Iterator[None]:
    """Marks the outputs of the stock layers that treat each example on its own.

    Their graphs go through ragged tensors, or check a whole batch to choose a faster kernel.
    """
    with keras_training.around_calls(_marked_call):
        yield


def _marked_call(layer: keras.Layer, call: Callable[[], object], arguments: object) -> object:
    outputs = call()
    # Decibels are cut off below the loudest value in the whole batch.
    if type(layer) not in KNOWN or getattr(layer, "power_to_db", False):
        return outputs
    inputs = [each for each in tf.nest.flatten(arguments) if isinstance(each, tf.Tensor)]
    if not any((each.shape.rank or 0) >= _BATCHED_RANK.get(type(layer), 0) for each in inputs):
        return outputs  # The layer takes the whole batch for one image or one clip.
    batch = inputs[0].shape[:1] if inputs and inputs[0].shape.rank else None

    def mark(output: object) -> object:
        if batch is None or not isinstance(output, tf.Tensor) or not output.shape.rank:
            return output
        if pads_to_longest(layer, output):
            marked = _marked(output, inputs, PADDED_TEXT)
            marked.set_shape(batch.concatenate([_ANY_LENGTH]))
            return marked
        # Any other length that only the data tells may depend on the whole batch.
        if not (output.shape[1:].is_fully_defined() and batch.is_compatible_with(output.shape[:1])):
            return output
        marked = _marked(output, inputs, ROW_BY_ROW)
        marked.set_shape(batch.concatenate(output.shape[1:]))
        return marked

    return tf.nest.map_structure(mark, outputs)


def pads_to_longest(layer: keras.Layer, output: object) -> bool:
    is_tokens = type(layer) is _LAYERS.TextVectorization and isinstance(output, tf.Tensor)
    return is_tokens and cast(tf.Tensor, output).shape[1:].as_list() == [None]


def padding_empty_text() -> contextlib.AbstractContextManager[None]:
    """Gives a piece of a batch that has only empty texts one position, which layers need."""

    def padded(layer: keras.Layer, call: Callable[[], tf.Tensor], _: object) -> object:
        if pads_to_longest(layer, output := call()):
            return tf.pad(output, [[0, 0], [0, tf.cast(tf.shape(output)[1] == 0, tf.int32)]])
        return output

    return keras_training.around_calls(padded)


def recurrent_layers() -> contextlib.AbstractContextManager[None]:
    """Marks each output of a stock recurrent layer that the padded steps cannot reach."""
    return keras_training.around_calls(_marked_steps)


def _marked_steps(
    layer: keras.Layer,
    call: Callable[[], object],
    arguments: tuple[Sequence[object], Mapping[str, object]],
) -> object:
    outputs, is_two_way = call(), type(layer) is _LAYERS.Bidirectional
    parts = [layer.forward_layer, layer.backward_layer] if is_two_way else [layer]
    if not all(type(part) in _RECURRENT and not part.stateful for part in parts):
        return outputs
    mask = arguments[1].get("mask")
    inputs = [t for t in tf.nest.flatten(arguments) if isinstance(t, tf.Tensor) and t is not mask]
    is_masked, first = isinstance(mask, tf.Tensor), parts[0]

    def mark(output: tf.Tensor) -> tf.Tensor:
        if output.shape.rank == 3:  # A layer that goes backwards returns the padding first.
            is_known = not first.go_backwards and (is_masked or not is_two_way)
        else:
            is_known = is_masked and (first.return_sequences or not first.zero_output_for_mask)
        name, given = (MASKED_STEPS, [*inputs, mask]) if is_masked else (STEPS, inputs)
        return _marked(output, given, name) if is_known else output

    return tf.nest.map_structure(mark, outputs)


def _marked(output: tf.Tensor, inputs: Sequence[tf.Tensor], name: str) -> tf.Tensor:
    marked = tf.identity_n([output, *inputs], name=name)[0]
    vars(marked).update({key: value for key, value in vars(output).items() if "keras" in key})
    return marked
