"""The private parts of Keras's objects that tell their settings from their history."""

import functools
import io

import keras
from keras.src.backend.common import global_state
from keras.src.models.functional import Functional
from keras.src.utils import naming

from dist_train.compat import internals

# Private attributes that are settings.
_SETTINGS = {"_fn", "_fn_kwargs", "_layers", "_learning_rate", "_trainable", "_object"}
_SETTINGS |= {"_exclude_from_weight_decay_pattern"}
# Public attributes that are names, or a record of what has happened to the object.
_HISTORY = {"name", "built", "compiled", "history", "params", "output_names", "input_spec"}
_HISTORY |= {"train_function", "test_function", "predict_function", "seed_generator"}
_HISTORY |= {"stop_training", "stop_evaluating", "stop_predicting", "monitor_op", "best_weights"}
_HISTORY |= {"build", "quantize"}  # Each layer wraps its own methods of these names.
_OF_COMPILE = {"loss", "optimizer", "compiled_metrics", "compiled_loss"}


def attributes(part: object, is_users: bool) -> dict[str, object]:
    """Returns the attributes of a layer, loss, optimizer or the like that say what it does."""
    found = {
        name: value
        for name, value in vars(part).items()
        if name not in _HISTORY
        if value is not None and not isinstance(value, io.IOBase)  # A file comes and goes.
        if name[0] != "_" or name in _SETTINGS or (is_users and not _is_bookkeeping(name))
    }
    if "monitor_op" in vars(part) and "min_delta" in found:  # Keras negates it on first use.
        found["min_delta"] = abs(vars(part)["min_delta"])
    if isinstance(part, keras.Layer) and part.built:  # These have made its weights already.
        found = {n: v for n, v in found.items() if not isinstance(v, keras.Initializer)}
    return found


def own_attributes(layer: keras.Layer) -> list[str]:
    """Returns the names of the attributes that a user may set on a layer or a model."""
    names = [name for name in vars(layer) if name not in _HISTORY | _OF_COMPILE]
    if isinstance(layer, keras.Model) or not type(layer).__module__.startswith("keras."):
        return [name for name in names if not _is_bookkeeping(name)]
    return [n for n in names if n[0] != "_" and isinstance(vars(layer)[n], int | float)]


def only_readers(model: keras.Model) -> list[tuple[keras.KerasTensor, keras.Operation | None]]:
    """Lists a Sequential or Functional model's inputs, each with its only user if it has one.

    A subclass has none, since its `call` may do anything.
    """
    graph = model._functional if type(model) is keras.Sequential else model
    if type(graph) is not Functional:
        return []
    nodes = [node for level in graph._nodes_by_depth.values() for node in level]

    def reader(given: keras.KerasTensor) -> keras.Operation | None:
        users = [node for node in nodes if any(each is given for each in node.input_tensors)]
        if len(users) != 1 or any(each is given for each in graph.outputs):
            return None
        arguments = users[0].arguments.args
        return users[0].operation if arguments and arguments[0] is given else None

    return [(given, reader(given)) for given in graph.inputs]


def has_named_layers() -> bool:
    """Returns whether Keras has made up a name for anything yet, as it does for a new layer."""
    return bool(global_state.get_global_attribute("object_name_uids"))


def other_attributes(part: object) -> dict[str, object]:
    """Returns the attributes of any other object, without the name that a `tf.Module` has."""
    found = internals.attributes(part) if hasattr(part, "__dict__") else {}
    return {name: value for name, value in found.items() if name not in ("_name", "_name_scope")}


def number_metrics_afresh() -> None:
    """Resets Keras's name counters for metrics, so that the next `AUC` is named `auc`."""
    counts = global_state.get_global_attribute("object_name_uids") or {}
    waiting = [keras.Metric]
    while waiting:
        kind = waiting.pop()
        counts.pop(naming.to_snake_case(kind.__name__), None)
        waiting += kind.__subclasses__()


def _is_bookkeeping(name: str) -> bool:
    return name in _bookkeeping() or is_of_tracking(name)


def is_of_tracking(name: str) -> bool:
    """Returns whether TensorFlow keeps an attribute of this name to follow an object's parts."""
    return name.startswith("_self_")


@functools.cache
def _bookkeeping() -> set[str]:
    """Returns the private attributes that Keras gives the objects of a user's subclass."""
    parts = keras.Model(name="bookkeeping"), keras.Metric(name="m"), keras.Loss(name="l")
    found = {name for part in parts for name in vars(part)}
    found |= {"_model", "_compile_config", "_compile_loss", "_compile_metrics", "_loss_tracker"}
    found |= {"_compiled_trainable_state", "_eval_epoch_iterator", "_initial_epoch", "_path"}
    found |= {"_nodes", "_nodes_by_depth", "_operations", "_operations_by_depth", "_inputs"}
    found |= {"_inputs_struct", "_outputs", "_outputs_struct", "_build_shapes_dict", "_functional"}
    return found | {"_auto_config", "_parent_path"}
