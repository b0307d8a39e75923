"""Matches the variables of a model with the keys of a `tf.train.Checkpoint`."""

from collections.abc import Iterator

import keras
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import trackable_object_graph_pb2
from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState

from dist_train.compat.tensor_types import Variable

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def latest_prefix(state: bytes) -> str:
    """Returns the newest checkpoint that a `CheckpointManager`'s state file names."""
    return str(text_format.Parse(state, CheckpointState()).model_checkpoint_path)


def matches(prefix: str, model: keras.Model | tf.Module) -> Iterator[dict[str, Variable]]:
    """Yields the model's variables by key, for each place where the checkpoint may hold it."""
    stored = tf.train.load_variable(prefix, "_CHECKPOINTABLE_OBJECT_GRAPH")
    nodes = trackable_object_graph_pb2.TrackableObjectGraph.FromString(stored).nodes
    for name in ["", *(child.local_name for child in nodes[0].children)]:
        root = tf.__internal__.tracking.AutoTrackable() if name else model
        if name:
            setattr(root, name, model)
        found = tf.train.CheckpointView(prefix).match(root).items()
        variables = {n: v for n, v in found if isinstance(v, Variable) and nodes[n].attributes}
        yield {nodes[n].attributes[0].checkpoint_key: v for n, v in variables.items()}
        if isinstance(model, keras.Model):
            yield dict(_keras_2_keys(model, f"{name}/".lstrip("/")))


def _keras_2_keys(model: keras.Model, prefix: str) -> Iterator[tuple[str, Variable]]:
    """Yields the keys of Keras 2, which numbered the layers that have weights."""
    for number, layer in enumerate(layer for layer in model.layers if layer.weights):
        start = f"{prefix}layer_with_weights-{number}/"
        if isinstance(layer, keras.Model):
            yield from _keras_2_keys(layer, start)
        elif len({weight.name for weight in layer.weights}) == len(layer.weights):
            yield from ((start + weight.name + _VALUE, weight) for weight in layer.weights)
