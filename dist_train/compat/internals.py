"""Single uses of private TensorFlow and Keras names. tests/compat pins each."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from tensorflow.core.framework import op_def_pb2, tensor_pb2
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import context
from tensorflow.python.framework import (
    auto_control_deps_utils,
    config,
    op_def_registry,
    ops,
)
from tensorflow.python.ops import stateful_random_ops
from tensorflow.python.util import tf_stack

from dist_train.compat.tensor_types import ConcreteFunction, Nest, Optimizer, Variable

NOT_INLINED = {"_noinline": True}  # The attributes of a function that stays a call.
SEED_STATE_NAMES = ("seed_generator_state", "StateVar")  # keras.random's, tf.random.Generator's
_extract_stack = tf_stack.extract_stack
_tracing = threading.local()
# What XLA keeps among each device's resources: their names, and their C++ types as mangled.
_XLA_CACHE = {
    "xla_device_compiler": (
        "N10tensorflow14DeviceCompilerIN3xla15LocalExecutableENS1_11LocalClientEEE"
    ),
    "device_compilation_profiler": "N10tensorflow25DeviceCompilationProfilerE",
}


def is_deterministic() -> bool:
    """Returns whether `enable_op_determinism` has been called."""
    return bool(config.is_op_determinism_enabled())


def seed_graph(seed: int) -> None:
    """Seeds the stateful random ops of the graph that is being traced, and of no other."""
    tf.compat.v1.get_default_graph().seed = seed


def get_mask(tensor: tf.Tensor) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> None:
    tensor._keras_mask = mask


def take_added_losses(layer: keras.Layer) -> dict[tuple[int, int], tf.Tensor]:
    """Returns and forgets what `add_loss` has left on a layer, by sublayer `id` and position."""
    losses = {
        (id(part), position): loss
        for part in layer._flatten_layers()
        for position, loss in enumerate(part._get_own_losses())
    }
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


def with_autograph(function: Callable[..., Nest]) -> Callable[..., Nest]:
    """Lets a user's function branch on tensors, though our own traces leave AutoGraph off."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    converted = autograph.convert(recursive=True, user_requested=False, conversion_ctx=enabled)(
        function
    )
    return lambda *args, **kwargs: (function if tf.executing_eagerly() else converted)(
        *args, **kwargs
    )


def called_graphs(graph: tf.Graph) -> list[tf.Graph]:
    """Returns the graphs of the branches, loops and functions that `graph` calls."""
    found = (getattr(function, "graph", None) for function in graph._functions.values())
    return [inner for inner in found if inner]  # A function that was imported has no graph.


def operations(graph: tf.Graph) -> Iterator[tf.Operation]:
    """Yields the ops of `graph`, and of the graphs that it calls."""
    yield from graph.get_operations()
    for inner in called_graphs(graph):
        yield from operations(inner)


def op_definition(kind: str) -> op_def_pb2.OpDef | None:
    """Returns the definition of a kind of op, or `None` for the name of a function."""
    return op_def_registry.get(kind)


def tagging(tag: str) -> contextlib.AbstractContextManager[None]:
    """Marks the ops that are made in the block, for `tag_of`. An inner block's tag wins."""
    value = tf.compat.v1.AttrValue(s=tag.encode())
    return ops.get_default_graph()._attr_scope({"_dist_train_tag": value})


def tag_of(node: tf.compat.v1.NodeDef) -> str:
    return node.attr["_dist_train_tag"].s.decode() if "_dist_train_tag" in node.attr else ""


def call_flat(function: ConcreteFunction, tensors: list[tf.Tensor]) -> list[tf.Tensor] | None:
    """Calls a concrete function. Matching an iterator to its signature would take milliseconds."""
    return function._call_flat(tensors, function.captured_inputs)


@contextlib.contextmanager
def without_grappler() -> Iterator[None]:
    """Makes this thread run functions as they were traced, with no graph rewrites."""
    runtime = context.context()
    usual = runtime.function_call_options
    settings = tf.compat.v1.ConfigProto.FromString(usual.config_proto_serialized)
    settings.graph_options.rewrite_options.disable_meta_optimizer = True
    runtime.function_call_options = context.FunctionCallOptions(usual.executor_type, settings)
    try:
        yield
    finally:
        runtime.function_call_options = usual


def distributed_variable(handle: tf.Tensor) -> tf.distribute.DistributedValues | None:
    """Returns the distributed variable that a captured handle belongs to, or `None`."""
    reference = getattr(handle, "_distributed_container", None)
    return reference() if reference else None


def call_capturing(
    function: ConcreteFunction, arguments: Sequence[Nest], captures: list[tf.Tensor]
) -> Nest:
    """Calls a concrete function with other tensors in place of those that it captured."""
    original, function._captured_inputs = function._captured_inputs, captures
    try:
        return function(*arguments)
    finally:
        function._captured_inputs = original


def stateful(operations: list[tf.Operation]) -> list[tf.Operation]:
    return [operation for operation in operations if operation._is_stateful]


def written_handles(function: ConcreteFunction) -> list[tf.Tensor]:
    """Returns the captured resources that a concrete function may change."""
    graph = function.graph
    read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    first_capture = len(graph.inputs) - len(function.captured_inputs)
    return [
        handle
        for index, handle in enumerate(function.captured_inputs, first_capture)
        if handle.dtype == tf.resource and index not in read_only
    ]


def optimized_variables(optimizer: Optimizer) -> list[Variable]:
    """Returns the variables that an optimizer was built on, in the order of its slots."""
    return list(optimizer._trainable_variables) if optimizer.built else []


def optimizer_state(optimizer: Optimizer) -> list[keras.Variable]:
    """Returns all of an optimizer's variables.

    `optimizer.variables` misses some, such as Nadam's product, if a loss scale has built it.
    """
    attributes = (value for value in vars(optimizer).values() if isinstance(value, keras.Variable))
    return list({id(v): v for v in (*optimizer.variables, *attributes)}.values())


def slot_lists(optimizer: Optimizer) -> dict[str, Sequence[Variable]]:
    """Returns the attributes of an optimizer that hold one slot for each variable."""
    count = len(optimized_variables(optimizer))
    return {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, list | tuple)
        and len(value) == count
        and name not in ("_variables", "_trainable_variables")
    }


def attributes(owner: keras.Layer | tf.Module) -> dict[str, object]:
    """Returns a layer's or module's attributes, without its library's own bookkeeping."""
    hidden = "_" if isinstance(owner, keras.Layer) else "_self_"
    return {name: value for name, value in vars(owner).items() if not name.startswith(hidden)}


def existing_value(variable: Variable) -> tf.Variable | None:
    """Returns the TensorFlow variable behind a Keras one, unless that is still to be made."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def global_seeds() -> dict[str, tf.Variable]:
    """Returns the states of Keras's and TensorFlow's global generators, where those exist."""
    of_keras = global_state.get_global_attribute("global_seed_generator")
    found = {"keras": of_keras and of_keras.state.value}
    found["tensorflow"] = (generator := stateful_random_ops.global_generator) and generator.state
    return {name: state for name, state in found.items() if state is not None}


def learning_rate_source(
    optimizer: Optimizer,
) -> keras.Variable | keras.optimizers.schedules.LearningRateSchedule:
    """Returns the variable, schedule or function behind an optimizer's learning rate."""
    return optimizer._learning_rate


def share_decay_exclusion(optimizer: Optimizer, variable: Variable, stand_in: Variable) -> None:
    """Excludes `stand_in` from weight decay if `variable` is excluded by identity."""
    excluded = getattr(optimizer, "_exclude_from_weight_decay", ())
    if optimizer._var_key(variable) in excluded:
        optimizer._exclude_from_weight_decay.add(optimizer._var_key(stand_in))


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


@contextlib.contextmanager
def one_stack_trace() -> Iterator[None]:
    """Makes the ops that this thread creates share one Python stack trace.

    XLA has TensorFlow copy each op's trace, and the copy is never freed: megabytes per program.
    """
    outer = getattr(_tracing, "stack", None)
    _tracing.stack, tf_stack.extract_stack = _extract_stack(), _shared_stack
    try:
        yield
    finally:
        _tracing.stack = outer
        if outer is None:
            tf_stack.extract_stack = _extract_stack


def _shared_stack(stacklevel: int = 1) -> object:
    shared = getattr(_tracing, "stack", None)
    return _extract_stack(stacklevel + 1) if shared is None else shared


def xla_is_in_use() -> bool:
    """Returns whether any function of this process, ours or not, can still run an XLA program."""
    if tf.config.optimizer.get_jit() or "auto_jit" in os.environ.get("TF_XLA_FLAGS", ""):
        return True
    runtime = context.context()
    for name in runtime.list_function_names():
        with contextlib.suppress(tf.errors.NotFoundError):  # It has died since it was listed.
            marks = runtime.get_function_def(name).attr
            if "_XlaMustCompile" in marks and marks["_XlaMustCompile"].b:
                return True
    return False


def drop_xla_cache() -> int:
    """Frees every program that XLA has compiled for a CPU. Returns how many resources went."""
    dropped, buckets = 0, 2**63 - 1
    with tf.device("/CPU:0"):
        host = tf.DeviceSpec.from_string(tf.zeros([1]).device)
        hashes = tf.strings.to_hash_bucket(list(_XLA_CACHE.values()), buckets).numpy().tolist()
    cpu = tf.config.list_physical_devices("CPU")[0]
    for index in range(len(tf.config.get_logical_device_configuration(cpu) or [cpu])):
        device = host.replace(device_index=index).to_string()
        # A handle names its type by a 64-bit hash, of which the op above gives a remainder.
        for (name, code), carry in itertools.product(zip(_XLA_CACHE, hashes, strict=True), (0, 1)):
            proto = tensor_pb2.TensorProto(dtype=tf.resource.as_datatype_enum)
            proto.resource_handle_val.add(
                device=device, container=host.job, name=name, hash_code=code + carry * buckets
            )
            with tf.device(device), contextlib.suppress(tf.errors.NotFoundError):
                handle = tf.io.parse_tensor(proto.SerializeToString(), tf.resource)
                tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=False)
                dropped += 1
    return dropped
