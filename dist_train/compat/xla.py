"""Functions that XLA compiles, and whether it can."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util

from dist_train.compat import internals, programs
from dist_train.compat.tensor_types import ConcreteFunction, Nest, SpecNest

_PURPOSES = "training", "evaluation"
_traced = collections.Counter[str]()
_recorders: list[list[ConcreteFunction]] = []


def function(
    body: Callable[..., Nest],
    signature: Sequence[SpecNest] | None = None,
    first: Callable[[], object] = lambda: None,
) -> tf.types.experimental.PolymorphicFunction:
    """Wraps `body` so that XLA compiles it as one program. `first` adds ops at its top level."""

    def traced(*arguments: Nest) -> Nest:
        with internals.one_stack_trace():
            first()
            with recording():  # Functions within this one are part of its program.
                inner = tf.function(body, autograph=False).get_concrete_function(*arguments)
            if _recorders:
                _recorders[-1].append(inner)
            return _call_by_name(inner, arguments)

    traced.__name__ = body.__name__  # Profiles and errors go by it.
    return tf.function(traced, signature, autograph=False, jit_compile=True)


def is_being_traced() -> bool:
    """Returns whether the ops that are made now go into a function that XLA compiles."""
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


@contextlib.contextmanager
def recording() -> Iterator[list[ConcreteFunction]]:
    """Collects the concrete function of each XLA program that is traced meanwhile."""
    _recorders.append([])
    try:
        yield _recorders[-1]
    finally:
        _recorders.pop()


@contextlib.contextmanager
def stable_names(purpose: str) -> Iterator[None]:
    """Gives the functions that are traced meanwhile the names that they had in the last start.

    The names are part of the key in XLA's cache on disk. TensorFlow numbers them from a counter
    that every tensor moves, so each trace here gets a range of its own, far beyond that counter.
    """
    _traced[purpose] += 1
    first = (_traced[purpose] * len(_PURPOSES) + _PURPOSES.index(purpose)) * 10**12
    original, ops.uid = ops.uid, itertools.count(first).__next__
    try:
        yield
    finally:
        ops.uid = original


def _call_by_name(inner: ConcreteFunction, arguments: Nest) -> Nest:
    """Calls a concrete function as an op of its own.

    TensorFlow searches an XLA function for inputs to compile in as constants. It keeps a copy of
    every branch, loop and ordinary call that it searches for good, and after `tf.vectorized_map`
    it takes the data for a constant and compiles again for every batch. It skips this kind of call.
    """
    graph = tf.compat.v1.get_default_graph()
    inner.add_to_graph(graph)
    inputs = [part for part in tf.nest.flatten(arguments) if tf.is_tensor(part)]
    call = graph.create_op(
        inner.name.decode(),
        inputs + inner.captured_inputs,
        [output.dtype for output in inner.outputs],
        name="call",
        op_def=inner.function_def.signature,
    )
    for output, inner_output in zip(call.outputs, inner.outputs, strict=True):
        output.set_shape(inner_output.shape)
    if inner.structured_outputs is None:
        return None
    return tf.nest.pack_sequence_as(inner.structured_outputs, call.outputs)


@functools.cache
def is_available(device: str) -> bool:
    """Returns whether XLA can compile for a device.

    It cannot for the CPU in the tensorflow-tpu package, or for most plugins' devices. On a GPU a
    trial program is run, since XLA notices only then that ptxas or libdevice is missing.
    """
    try:
        trivial = tf.function(lambda x: -x, jit_compile=True, autograph=False)
        programs.lower(trivial, [tf.TensorSpec([])], device, "hlo")
        if "GPU" in device:
            with tf.init_scope(), tf.device(device):
                power = tf.function(lambda x: x**x, jit_compile=True, autograph=False)
                power(tf.constant(2.0)).numpy()
    except (ValueError, tf.errors.OpError):
        return False
    return True


@contextlib.contextmanager
def functions_run_eagerly() -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def objection(body: Callable[..., Nest], specs: Sequence[tf.TensorSpec]) -> str | None:
    """Returns why XLA cannot compile a function of tensors, or `None` if it can."""
    try:
        with recording() as traced:
            function(body).get_concrete_function(*specs)
        programs.XlaProgram.of_function(traced[-1]).lower("hlo")
    except (ValueError, TypeError, tf.errors.OpError) as error:
        return str(error).strip().splitlines()[0][:400]
    return None
