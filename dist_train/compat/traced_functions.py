"""The private parts of `tf.function` that taking over a call, and rebuilding its graph, need."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.polymorphic_function import (
    concrete_function,
    polymorphic_function,
    tf_method_target,
)
from tensorflow.python.framework import func_graph, function_def_to_graph
from tensorflow.python.ops import handle_data_util, resource_variable_ops
from tensorflow.python.trackable import autotrackable

from dist_train.compat.patching import wrapped
from dist_train.compat.tensor_types import ConcreteFunction, Nest, Variable

TfFunction: TypeAlias = polymorphic_function.Function
Trackable: TypeAlias = autotrackable.AutoTrackable
# Takes a trace, its flat arguments followed by its captures, and a function that runs it as it is.
TraceCall = Callable[[ConcreteFunction, list[tf.Tensor], Callable[[], Nest]], Nest]
# These describe the op as it was traced, and would be wrong for other shapes or devices.
_STALE = ("_class", "_output_shapes")
_DIFFERENTIATES = "_dist_train_differentiates"
_variables_made = 0


def is_top_level() -> bool:
    """Returns whether a call is eager, and outside any tape and any strategy of the user's."""
    is_eager = tf.executing_eagerly() and not tf.config.functions_run_eagerly()
    return bool(is_eager and not (record.could_possibly_record() or tf.distribute.has_strategy()))


def running_traces(call: TraceCall) -> contextlib.AbstractContextManager[None]:
    """Calls `call` in place of each trace that this thread runs eagerly."""

    def call_flat(
        original: Callable[..., Nest],
        trace: ConcreteFunction,
        tensor_inputs: list[tf.Tensor],
        captured_inputs: list[tf.Tensor],
    ) -> Nest:
        plain = functools.partial(original, trace, tensor_inputs, captured_inputs)
        if not tf.executing_eagerly():
            return plain()
        return call(trace, [*tensor_inputs, *captured_inputs], plain)

    return wrapped(concrete_function.ConcreteFunction, "_call_flat", call_flat)


def taking_over(function: TfFunction, call: TraceCall) -> contextlib.AbstractContextManager[None]:
    """Lets `function` bind its arguments and trace as always, and has `call` run the trace."""

    def run(trace: ConcreteFunction, inputs: list[tf.Tensor], plain: Callable[[], Nest]) -> Nest:
        return call(trace, inputs, plain) if trace.graph.name == function._name else plain()

    return running_traces(run)


def run_flat(
    trace: ConcreteFunction, inputs: Sequence[tf.Tensor], captured: Sequence[tf.Tensor] = ()
) -> Nest:
    """Runs a trace on its flat arguments, without checking their types in Python."""
    return trace._call_flat(list(inputs), list(captured or trace.captured_inputs))


def keep_alive(function: TfFunction | ConcreteFunction) -> None:
    """Ties a function to the graph that is being traced.

    Its own graph, and the Python functions that its ops call, would go with it.
    """
    graph = tf.compat.v1.get_default_graph()
    graph._py_funcs_used_in_graph = [*getattr(graph, "_py_funcs_used_in_graph", []), function]


def packed(trace: ConcreteFunction, results: Sequence[tf.Tensor]) -> Nest:
    """Gives the flat results of a trace the structure that its Python function returns."""
    return trace.function_type.pack_output(list(results))


def on_running(note: Callable[[ConcreteFunction], None]) -> contextlib.AbstractContextManager[None]:
    """Calls `note` before this thread runs a trace."""

    def call_flat(
        original: Callable[..., Nest], trace: ConcreteFunction, *rest: object, **named: object
    ) -> Nest:
        if tf.executing_eagerly() and not tf.inside_function():
            note(trace)
        return original(trace, *rest, **named)

    return wrapped(concrete_function.ConcreteFunction, "_call_flat", call_flat)


def options_of(function: TfFunction) -> dict[str, object]:
    """Returns the arguments that `tf.function` was given."""
    return {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
        "experimental_autograph_options": function._experimental_autograph_options,
    }


def instance_of(method: object) -> Callable[[], object] | None:
    """Returns a function that gives a bound method's object, without keeping that alive."""
    for each in (method, getattr(method, "__wrapped__", None)):
        if isinstance(owner := getattr(each, "__self__", None), tf_method_target.TfMethodTarget):
            return lambda: owner.target
        if inspect.ismethod(each):
            return lambda: owner
    return None


def state_of(owner: object) -> list[Variable]:
    """Returns the variables of an optimizer, a generator, a moving average or a checkpoint."""
    if isinstance(owner, keras.random.SeedGenerator | tf.random.Generator):
        return [owner.state]
    if isinstance(owner, tf.train.ExponentialMovingAverage):
        return list(owner._averages.values())
    if isinstance(owner, keras.optimizers.Optimizer):
        return list(owner.variables)
    found = tf.train.TrackableView(owner).descendants()
    return [each for each in found if isinstance(each, tf.Variable | keras.Variable)]


def served_by(owner: object) -> list[Variable]:
    """Returns the variables that an optimizer or a moving average has been built for."""
    if isinstance(owner, tf.train.ExponentialMovingAverage):
        return [reference.deref() for reference in owner._averages]
    if isinstance(owner, keras.optimizers.Optimizer) and owner.built:
        return list(getattr(owner, "inner_optimizer", owner)._trainable_variables)
    return []


def is_made(variable: tf.Variable) -> bool:
    """Returns False for a variable that is still being made, and for the result of a write."""
    return "_handle" in vars(variable) and not isinstance(
        variable, resource_variable_ops._UnreadVariable
    )


def is_compiled(graph: tf.Graph) -> bool:
    """Returns whether a graph calls a function that XLA has to compile."""
    calls = (op.node_def.attr for op in graph.get_operations() if op.type.endswith("Call"))
    return any("_XlaMustCompile" in each and each["_XlaMustCompile"].b for each in calls)


def noting_gradients() -> contextlib.AbstractContextManager[None]:
    """Marks each graph in which a tape is asked for a variable's gradient, for `differentiates`."""

    def gradient(
        original: Callable[..., Nest],
        tape: tf.GradientTape,
        target: Nest,
        sources: Nest,
        *rest: object,
        **named: object,
    ) -> Nest:
        graph = tf.compat.v1.get_default_graph()
        if any(isinstance(each, tf.Variable | keras.Variable) for each in tf.nest.flatten(sources)):
            while isinstance(graph, func_graph.FuncGraph):
                setattr(graph, _DIFFERENTIATES, True)
                graph = graph.outer_graph
        return original(tape, target, sources, *rest, **named)

    return wrapped(tf.GradientTape, "gradient", gradient)


def differentiates(graph: tf.Graph) -> bool:
    return hasattr(graph, _DIFFERENTIATES)


def callee(op: tf.Operation, function: tf.compat.v1.NameAttrList) -> tf.Graph:
    """Returns the graph of a function that `op` calls.

    Python's own graph knows more shapes, and the lines of the user's code. But it may have been
    dismantled, or have got more inputs and results for a gradient.
    """
    known = op.graph._get_function(function.name)
    definition = known.cached_definition if known else context.get_function_def(function.name)
    graph, signature = getattr(known, "graph", None), definition.signature
    sizes = len(getattr(graph, "inputs", ())), len(getattr(graph, "outputs", ()))
    if hasattr(graph, "inputs") and sizes == (len(signature.input_arg), len(signature.output_arg)):
        return graph
    with op.graph.as_default():
        return function_def_to_graph.function_def_to_graph(definition)


def recreate(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """Adds an op like `op` to the graph that is being traced. Its shapes follow from `inputs`."""
    graph = tf.compat.v1.get_default_graph()
    attributes = {name: value for name, value in op.node_def.attr.items() if name not in _STALE}
    for value in attributes.values():
        for name in filter(None, (each.name for each in (value.func, *value.list.func))):
            known = op.graph._get_function(name)
            if known and not graph._is_function(name):
                graph._add_function_recursive(known)
    dtypes = [tensor.dtype for tensor in op.outputs]
    new = graph._create_op_internal(
        op.type, list(inputs), dtypes, name=op.name, attrs=attributes, op_def=op.op_def
    )
    for ours, theirs in zip(new.outputs, op.outputs, strict=True):
        if ours.dtype == tf.resource:
            handle_data_util.copy_handle_data(theirs, ours)
    return new


def scratch_graph() -> tf.Graph:
    return func_graph.FuncGraph("scratch")


def placeholder_like(tensor: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """Returns a placeholder. One for a variable's handle knows the variable's shape."""
    placeholder = tf.compat.v1.placeholder(tensor.dtype, shape)
    if tensor.dtype == tf.resource:
        handle_data_util.copy_handle_data(tensor, placeholder)
    return placeholder


def evaluate(op: tf.Operation, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs an op that has no state now, on the host."""
    names = (each.name for each in op.op_def.attr if each.name in op.node_def.attr)
    attributes = tuple(part for name in names for part in (name, op.get_attr(name)))
    with context.eager_mode(), tf.device("/CPU:0"):
        given = [tf.constant(v, t.dtype) for v, t in zip(inputs, op.inputs, strict=True)]
        results = execute.execute(
            op.type.encode(), len(op.outputs), given, attributes, context.context()
        )
        return [np.asarray(result) for result in results]


def seeding() -> object:
    """Returns an object that is replaced whenever the program calls `tf.random.set_seed`."""
    return getattr(context.context(), "_rng", None)


def variables_made() -> int:
    """Returns a number that grows whenever the process creates a variable."""
    _count_variables()
    return _variables_made


@functools.cache
def _count_variables() -> None:
    base = resource_variable_ops.BaseResourceVariable
    original = base.__init__

    @functools.wraps(original)
    def create(variable: tf.Variable, *arguments: object, **options: object) -> None:
        global _variables_made
        original(variable, *arguments, **options)
        if not isinstance(variable, resource_variable_ops._UnreadVariable):  # A write's result.
            _variables_made += 1

    base.__init__ = create
