"""Every private TensorFlow and Keras name that we use. tests/test_internals.py pins each."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.framework import auto_control_deps_utils, ops


def get_mask(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: Any, mask: Any) -> None:
    tensor._keras_mask = mask


def take_added_losses(layer: keras.Layer) -> list[Any]:
    """Returns and forgets what `add_loss` and activity regularisers have left on a layer."""
    losses = [loss for part in layer._flatten_layers() for loss in part._get_own_losses()]
    layer._clear_losses()
    return losses


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


@contextlib.contextmanager
def default_seed_generator(generator: keras.random.SeedGenerator) -> Iterator[None]:
    """Makes unseeded `keras.random` calls on this thread draw from `generator`.

    Keras would otherwise create a variable for each replica's thread, inside the trace.
    """
    before = global_state.get_global_attribute("global_seed_generator")
    global_state.set_global_attribute("global_seed_generator", generator)
    try:
        yield
    finally:
        global_state.set_global_attribute("global_seed_generator", before)


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a user's function branch on tensors, though our own traces leave AutoGraph off."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    converted = autograph.convert(recursive=True, user_requested=False, conversion_ctx=enabled)(
        function
    )
    return lambda *args, **kwargs: (function if tf.executing_eagerly() else converted)(
        *args, **kwargs
    )


def written_handles(function: Any) -> list[tf.Tensor]:
    """The captured resources that a concrete function may change."""
    graph = function.graph
    read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    first_capture = len(graph.inputs) - len(function.captured_inputs)
    return [
        handle
        for index, handle in enumerate(function.captured_inputs, first_capture)
        if handle.dtype == tf.resource and index not in read_only
    ]


@contextlib.contextmanager
def optimizer_strategy(optimizers: list[Any], strategy: Any) -> Iterator[None]:
    """Makes optimizers send their variable updates through `strategy` for a while."""
    before = [optimizer._distribution_strategy for optimizer in optimizers]
    for optimizer in optimizers:
        optimizer._distribution_strategy = strategy
    try:
        yield
    finally:
        for optimizer, original in zip(optimizers, before, strict=True):
            optimizer._distribution_strategy = original


def optimized_variables(optimizer: Any) -> list[Any]:
    """The variables that an optimizer was built on, in the order of its slots."""
    return list(optimizer._trainable_variables) if optimizer.built else []


def learning_rate_source(optimizer: Any) -> Any:
    """The variable, schedule or function behind an optimizer's learning rate."""
    return optimizer._learning_rate


def share_decay_exclusion(optimizer: Any, variable: Any, stand_in: Any) -> None:
    """Excludes `stand_in` from weight decay if `variable` is excluded by identity."""
    excluded = getattr(optimizer, "_exclude_from_weight_decay", ())
    if optimizer._var_key(variable) in excluded:
        optimizer._exclude_from_weight_decay.add(optimizer._var_key(stand_in))


def ends_in_batch(dataset: tf.data.Dataset) -> bool:
    """Whether a dataset's last change of grouping was to batch it."""
    while True:
        kind = type(dataset).__name__.lower()
        if "batch" in kind:
            return "unbatch" not in kind
        if "groupbywindow" in kind:  # As in bucket_by_sequence_length.
            return True
        inputs = dataset._inputs()
        if not inputs or any(word in kind for word in ("flatmap", "interleave", "window")):
            return False
        dataset = inputs[0]


def dataset_operations(dataset: tf.data.Dataset) -> set[str]:
    """The kinds of op in a pipeline, in the pipelines that it captures too."""
    serialized = dataset._as_serialized_graph(
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE
    )
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    return {
        node.op
        for nodes in (graph.node, *(f.node_def for f in graph.library.function))
        for node in nodes
    }


@contextlib.contextmanager
def recording_custom_gradients(names: list[str]) -> Iterator[None]:
    """Adds to `names` the gradients that a trace registers, each of which pins its graph."""
    before = set(ops._gradient_registry.list())
    try:
        yield
    finally:
        added = set(ops._gradient_registry.list()) - before
        names.extend(name for name in added if name.startswith("CustomGradient"))


def forget_custom_gradients(names: list[str]) -> None:
    while names:
        ops._gradient_registry._registry.pop(names.pop(), None)


def unpack_variables(strategy: tf.distribute.TPUStrategy) -> None:
    """Keeps TPU variables as one handle per core, so that none needs a real device."""
    strategy._enable_packed_variable_in_eager_mode = False
