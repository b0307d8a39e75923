"""Tells where in the user's code an op is being made, in a way that holds from trace to trace."""

import contextlib
import inspect
import itertools
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.ops import control_flow_v2_func_graphs, gen_array_ops

from dist_train.compat import patching

Site = tuple[Hashable, ...]
_NOT_PART_OF_A_SITE = ("tensorflow.", "dist_train.", "contextlib")


def site(outermost: object, layers: Collection[int] = ()) -> Site:
    """Identifies the running code by the calls that led to it, from a method of `outermost` on.

    Args:
        layers: The `id` of each layer that outlives a trace. Two of one class get different sites.
    """
    calls: list[Hashable] = []
    for frame in _frames():
        module, owner = frame.f_globals.get("__name__", ""), frame.f_locals.get("self")
        # `tf.recompute_grad` calls its function again from the backward pass.
        if owner is outermost or module.endswith("ops.custom_gradient"):
            break
        if not module.startswith(_NOT_PART_OF_A_SITE) or module.startswith("dist_train.recipes"):
            place = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
            layer = id(owner) if id(owner) in layers else None
            calls.append((frame.f_code.co_filename, place, layer))
    return tuple(calls)


def is_vectorized() -> bool:
    """Returns whether `tf.vectorized_map` is tracing. It makes a draw for each row."""
    return any(frame.f_code.co_name == "_pfor_impl" for frame in _frames())


def squeezing(
    choose: Callable[[Sequence[int | None]], list[int] | None],
) -> contextlib.AbstractContextManager[None]:
    """Has `tf.squeeze` without an axis remove the axes `choose(shape)`, unless that is `None`."""
    graph = tf.compat.v1.get_default_graph()

    def squeeze(
        original: Callable[..., tf.Tensor],
        input: tf.Tensor,
        axis: Sequence[int] | None = None,
        name: str | None = None,
    ) -> tf.Tensor:
        input = tf.convert_to_tensor(input)
        is_open = not axis and input.shape.rank is not None and is_part_of(graph)
        if not is_open or (chosen := choose(input.shape.as_list())) is None:
            return original(input, axis, name)
        return original(input, chosen, name) if chosen else tf.identity(input)

    return patching.wrapped(gen_array_ops, "squeeze", squeeze)


def is_part_of(graph: tf.Graph) -> bool:
    """Returns whether `graph`, or one of its branches or loops, is being traced as it is written.

    A `tf.function` keeps its trace for later callers, so its ops must be left alone.
    """
    here = tf.compat.v1.get_default_graph()
    while here is not graph and isinstance(here, control_flow_v2_func_graphs.ControlFlowFuncGraph):
        here = here.outer_graph
    return here is graph and not is_vectorized()


def _frames() -> Iterator[types.FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
