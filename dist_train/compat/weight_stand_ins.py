"""Tensors that take the place of Keras weights in a trace, and get the same gradients."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf
from tensorflow.python.ops import custom_gradient

from dist_train.compat import graph_copy, tapes
from dist_train.compat.patching import wrapped
from dist_train.compat.tensor_types import Nest

_Differentiated = tuple[Nest, Callable[..., Nest]]  # A result, and the function for its gradient.


@contextlib.contextmanager
def reading_instead(
    weights: Sequence[keras.Variable], values: Sequence[tf.Tensor]
) -> Iterator[None]:
    """Makes Keras weights stand for tensors, which tapes watch as they would the weights."""
    before = [weight._value for weight in weights]
    trained = [value for weight, value in zip(weights, values, strict=True) if weight.trainable]

    def enter(original: Callable[..., tf.GradientTape], tape: tf.GradientTape) -> tf.GradientTape:
        original(tape)
        if tape._watch_accessed_variables:
            tape.watch(trained)
        return tape

    try:
        for weight, value in zip(weights, values, strict=True):
            read_value = functools.partial(tf.identity, value)
            vars(value).update(_stands_for=weight._value, read_value=read_value)
            weight._value = value
        with wrapped(tf.GradientTape, "__enter__", enter), _in_custom_gradients(trained):
            yield
    finally:
        for weight, value in zip(weights, before, strict=True):
            weight._value = value


def behind(value: tf.Variable | tf.Tensor) -> tf.Variable:
    """Returns the variable that a tensor of `reading_instead` stands for, or `value` itself."""
    return vars(value).get("_stands_for", value)


def _in_custom_gradients(trained: Sequence[tf.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Counts `trained` among the `variables` of a `tf.custom_gradient` that reads them.

    They would otherwise silently get no gradient from it, as under `tf.recompute_grad`.
    """
    known = set(map(id, trained))

    def decorate(
        original: Callable[..., Nest],
        function: Callable[..., _Differentiated],
        arguments: Nest,
        options: Nest,
    ) -> Nest:
        read: list[tf.Tensor] = []

        def watched(*given: Nest) -> _Differentiated:
            # An argument gets its gradient as such, so it must not look like a read.
            given = tf.nest.map_structure(lambda x: tf.identity(x) if id(x) in known else x, given)
            first = graph_copy.op_count()
            result, gradient = function(*given)
            accepted = inspect.getfullargspec(gradient)
            # If `gradient` takes no `variables`, any weight was read outside `function`.
            if accepted.varkw or "variables" in accepted.args + accepted.kwonlyargs:
                read.extend(x for x in _inputs_since(first) if id(x) in known)
            stack.enter_context(wrapped(custom_gradient, "_get_dependent_variables", with_read))
            return result, _in_order_of_variables(gradient) if read else gradient

        def with_read(find: Callable[..., list[tf.Variable]], **ends: Nest) -> list[tf.Variable]:
            return [*find(**ends), *read]

        with contextlib.ExitStack() as stack:
            return original(watched, arguments, options)

    return wrapped(custom_gradient, "_graph_mode_decorator", decorate)


def _inputs_since(first: int) -> Iterator[tf.Tensor]:
    """Yields the inputs of the ops from index `first` on. A capture gives its outer tensor."""
    graph = tf.compat.v1.get_default_graph()
    captured: dict[tf.Operation, tf.Tensor] = {}
    operations = graph.get_operations()[first:]
    while hasattr(graph, "outer_graph"):
        captured, graph = captured | tapes.captures(graph), graph.outer_graph
    for tensor in (tensor for op in operations for tensor in op.inputs):
        while tf.is_symbolic_tensor(tensor) and tensor.op in captured:
            tensor = captured[tensor.op]
        yield tensor


def _in_order_of_variables(gradient: Callable[..., Nest]) -> Callable[..., Nest]:
    """TensorFlow lists `variables` by name, and a user's function may count on the real names."""

    def reordered(*upstream: Nest, variables: Sequence[tf.Variable]) -> Nest:
        by_name = sorted(variables, key=lambda each: behind(each).name)
        of_inputs, of_variables = gradient(*upstream, variables=by_name)
        found = dict(zip(map(id, by_name), of_variables, strict=True))
        return of_inputs, [found[id(each)] for each in variables]

    return reordered
