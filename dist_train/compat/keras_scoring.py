"""The private parts of Keras's `evaluate` and `predict` that reading their batches ahead needs."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from keras.src.trainers.epoch_iterator import EpochIterator
from tensorflow.python.eager import context
from tensorflow.python.ops import handle_data_util

from dist_train.compat.patching import wrapped
from dist_train.compat.tensor_types import ConcreteFunction, Nest

_TRAINER = next(kind for kind in keras.Model.__mro__ if "evaluate" in vars(kind))
_SIGNATURES = {name: inspect.signature(getattr(_TRAINER, name)) for name in ("evaluate", "predict")}
_Steps = Iterator[tuple[int, int, object]]


class Call(NamedTuple):
    """A call of `evaluate` or `predict`. `kind` is `test` or `predict`, as in callbacks' names."""

    model: keras.Model
    kind: str
    data: object
    callbacks: object


def around_calls(
    around: Callable[[Call], contextlib.AbstractContextManager[object]],
) -> contextlib.ExitStack:
    """Runs this thread's calls of Keras's own `evaluate` and `predict` inside `around(call)`."""

    def route(
        name: str, original: Callable[..., Nest], model: keras.Model, *rest: object, **named: object
    ) -> Nest:
        given = dict(zip(list(_SIGNATURES[name].parameters)[1:], rest, strict=False)) | named
        kind = "test" if name == "evaluate" else name
        with around(Call(model, kind, given.get("x"), given.get("callbacks"))):
            return original(model, *rest, **named)

    stack = contextlib.ExitStack()
    for name in _SIGNATURES:
        stack.enter_context(wrapped(_TRAINER, name, functools.partial(route, name)))
    return stack


def before_steps(
    choose: Callable[[tf.data.Iterator, int, int | None], object],
) -> contextlib.AbstractContextManager[None]:
    """Has each step of Keras's loops read from `choose(iterator, step, steps)`.

    `steps` is the most batches that Keras will ask for, if it has a limit. In place of the
    iterator, `choose` may return a Python iterator that raises `OutOfRangeError` at its end.
    """

    def steps(original: Callable[[EpochIterator], _Steps], epochs: EpochIterator) -> _Steps:
        limits = epochs.steps_per_epoch, epochs.data_adapter.num_batches
        limit = min((count for count in limits if count and count > 0), default=None)
        for first, last, iterator in original(epochs):
            is_plain = isinstance(epochs, TFEpochIterator) and isinstance(
                iterator, tf.data.Iterator
            )
            yield first, last, choose(iterator, first, limit) if is_plain else iterator

    return wrapped(EpochIterator, "_enumerate_iterator", steps)


def asks_for_xla(trace: ConcreteFunction) -> bool:
    """Returns whether a trace's own `tf.function` has `jit_compile`."""
    attributes = trace.function_def.attr
    return "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b


def operations(trace: ConcreteFunction) -> list[str]:
    """Returns the kind of each op in a trace and in what it calls, a loaded SavedModel included."""
    if "dist_train_ops" not in vars(trace):
        called = (each.cached_definition for each in trace.graph._functions.values())
        own = [op.type for op in trace.graph.get_operations()]
        vars(trace)["dist_train_ops"] = own + [node.op for f in called for node in f.node_def]
    kinds: list[str] = vars(trace)["dist_train_ops"]
    return kinds


def has_device_scope() -> bool:
    """Returns whether the caller is inside a `tf.device`."""
    return bool(context.context().device_name)


copy_handle_data = handle_data_util.copy_handle_data
