"""Names for ops, by which a traced step tells its inspection what the graph alone would not."""

import contextlib
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from dist_train.compat import keras_training

HELD = "held_part"  # A part of a loss that has been taken out as a term of its own.
ROW_BY_ROW = "row_by_row"  # Its first input has a row for each row of its other inputs.

_LAYERS = keras.layers
_KNOWN = (
    *(_LAYERS.LSTM, _LAYERS.GRU, _LAYERS.SimpleRNN, _LAYERS.MelSpectrogram),
    *(_LAYERS.TextVectorization, _LAYERS.StringLookup, _LAYERS.IntegerLookup, _LAYERS.Hashing),
    *(_LAYERS.HashedCrossing, _LAYERS.CategoryEncoding, _LAYERS.Discretization),
    *(_LAYERS.AugMix, _LAYERS.AutoContrast, _LAYERS.Equalization, _LAYERS.RandAugment),
    *(kind for name, kind in vars(_LAYERS).items() if name.startswith("Random")),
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
    if type(layer) not in _KNOWN:
        return outputs
    inputs = [each for each in tf.nest.flatten(arguments) if isinstance(each, tf.Tensor)]
    batch = inputs[0].shape[:1] if inputs and inputs[0].shape.rank else None

    def mark(output: object) -> object:
        if batch is None or not isinstance(output, tf.Tensor) or not output.shape.rank:
            return output
        # A length that only the data tells, as of unpadded text, depends on the whole batch.
        if not (output.shape[1:].is_fully_defined() and batch.is_compatible_with(output.shape[:1])):
            return output
        marked = tf.identity_n([output, *inputs], name=ROW_BY_ROW)[0]
        marked.set_shape(batch.concatenate(output.shape[1:]))
        vars(marked).update({name: v for name, v in vars(output).items() if "keras" in name})
        return marked

    return tf.nest.map_structure(mark, outputs)
