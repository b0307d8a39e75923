"""Finds the places in which a callback, a hook or a loader can keep state.

Those are its attributes, those of its helper objects, and the variables that its functions name.
"""

import collections
import functools
import random
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import keras_structure, keras_training
from dist_train.compat.tensor_types import ModelParts
from dist_train.host import user_code
from dist_train.model import paths
from dist_train.training import plain_data

_LONGEST_SEARCHED = 1000  # The members of a longer list are taken to be data, and not helpers.


class Place(NamedTuple):
    """An attribute, a closure's cell, a global, or a member of a list or a dict."""

    value: object
    rebind: Callable[[Any], None]
    is_copy: bool = False  # Whether a change to `value` takes effect only through `rebind`.


class OfMetric(NamedTuple):
    """Stands for the attributes of a user's metric."""

    metric: keras.Metric


class OfModel(NamedTuple):
    """Stands for what a callback can set on a model: attributes, and which parts train."""

    model: ModelParts


def of_steps(model: keras.Model) -> tuple[object, ...]:
    """Returns the roots from which a step that runs in Python can reach its state."""
    layers = list(paths.layers(model).values())
    metrics = [metric for layer in layers for metric in keras_training.held_metrics(layer)]
    metrics += tf.nest.flatten(keras_training.compile_arguments(model))
    metrics = [m for m in metrics if isinstance(m, keras.Metric) and user_code.is_users(type(m))]
    classes = map(type, (*layers, *metrics, *keras_training.held_optimizers(model)))
    losses = tf.nest.flatten(getattr(model, "loss", None))
    return *filter(user_code.is_users, classes), *map(OfMetric, metrics), *losses


def within(root: object, skipped: Collection[object]) -> Iterator[tuple[str, Place]]:
    """Yields each place under `root` with its path. A holder comes before what it holds."""
    visited = {id(each) for each in skipped}
    waiting = collections.deque([("", root)])
    while waiting:
        path, holder = waiting.popleft()
        for name, place in _inside(holder):
            if id(value := place.value) in visited:
                continue
            yield (full_path := f"{path}{name}".removeprefix(".")), place
            if is_holder(value):
                visited.add(id(value))
                waiting.append((full_path, value))


def is_holder(value: object) -> bool:
    """Returns whether a value has places of its own."""
    if isinstance(value, OfMetric):
        return True
    if isinstance(value, list | tuple | dict):
        members = value.values() if isinstance(value, dict) else value
        is_short = len(value) <= _LONGEST_SEARCHED
        return is_short and any(map(is_holder, members)) and plain_data.checksum(value) is None
    functions = types.FunctionType | types.MethodType | functools.partial
    generators = np.random.Generator | np.random.RandomState | random.Random | tf.random.Generator
    of_keras = keras.Layer | keras.Metric | keras.Optimizer | keras.random.SeedGenerator
    is_wrapper = isinstance(value, tf.types.experimental.PolymorphicFunction | keras.Variable)
    if is_wrapper or isinstance(value, functions | generators | of_keras | plain_data.NAMESPACES):
        return not isinstance(value, random.SystemRandom)
    if isinstance(value, types.ModuleType | type):
        return user_code.is_users(value)
    return isinstance(value, keras.callbacks.Callback) or user_code.is_users(type(value))


def _attribute(owner: object, name: str) -> tuple[str, Place]:
    return f".{name}", Place(getattr(owner, name), functools.partial(setattr, owner, name))


def _fixed(*values: object) -> Iterator[tuple[str, Place]]:
    return ((f":{n}", Place(value, lambda _: None)) for n, value in enumerate(values))


def _inside(holder: object) -> Iterator[tuple[str, Place]]:
    """Yields the places in one object, each with the end of its path."""
    if isinstance(holder, OfModel):
        yield from _of_model(holder.model)
    elif isinstance(holder, OfMetric):
        own = keras_structure.attributes(holder.metric, is_users=True)
        yield from (_attribute(holder.metric, name) for name in own)
    elif isinstance(holder, types.FunctionType):
        yield from _of_function(holder)
    elif isinstance(holder, types.MethodType):
        yield from _fixed(holder.__self__, holder.__func__)
    elif isinstance(holder, functools.partial):
        yield from _fixed(holder.func, *holder.args, *holder.keywords.values())
    elif isinstance(holder, tf.types.experimental.PolymorphicFunction):
        yield from _fixed(holder.python_function)
    elif isinstance(holder, keras.Variable):
        yield from _fixed(holder.value)
    elif isinstance(holder, keras.Layer | keras.Metric | keras.Optimizer):
        yield from _fixed(*holder.variables)
        if isinstance(optimizer := getattr(holder, "optimizer", None), keras.Optimizer):
            yield ":optimizer", Place(optimizer, lambda _: None)
    elif isinstance(holder, tf.random.Generator | keras.random.SeedGenerator):
        yield from _fixed(holder.state)
    elif isinstance(holder, np.random.Generator):
        yield ".state", _attribute(holder.bit_generator, "state")[1]._replace(is_copy=True)
    elif isinstance(holder, np.random.RandomState):
        yield ":state", Place(holder.get_state(legacy=False), holder.set_state, True)
    elif isinstance(holder, random.Random):
        yield ":state", Place(holder.getstate(), holder.setstate, True)
    elif isinstance(holder, tuple):
        yield from _fixed(*holder)
    elif isinstance(holder, list | dict):
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            if isinstance(key, str | int):
                yield f":{key}", Place(holder[key], functools.partial(holder.__setitem__, key))  # type: ignore[index]
    elif isinstance(holder, type):
        yield from _of_class(holder)
    elif not isinstance(holder, types.ModuleType):  # A function follows the members that it names.
        # Keras negates `min_delta` on first use in each process, when it sets `monitor_op`.
        skipped = {"_model", "params", *(["min_delta"] if hasattr(holder, "monitor_op") else [])}
        names = (name for name in plain_data.attributes(holder) if name not in skipped)
        yield from (
            _attribute(holder, name) for name in names if not keras_structure.is_of_tracking(name)
        )
        yield from _of_class(type(holder))


def _of_function(function: types.FunctionType) -> Iterator[tuple[str, Place]]:
    if user_code.is_library(function.__code__.co_filename):
        yield from _fixed(*filter(None, [getattr(function, "__wrapped__", None)]))
        return
    names, cells = user_code.names(function.__code__), user_code.cells(function)

    def named_in(scope: dict[str, object], outer: list[object]) -> Iterator[tuple[str, Place]]:
        for name in (name for name in names if name in scope):
            yield (
                f":{name}",
                Place(value := scope[name], functools.partial(scope.__setitem__, name)),
            )
            is_module = isinstance(value, types.ModuleType) and user_code.is_users(value)
            if is_module and value not in outer:
                inner = named_in(vars(value), [*outer, value])
                yield from ((f":{name}{path}", place) for path, place in inner)

    yield from named_in(function.__globals__, [])
    yield from ((f":{n}", _attribute(cell, "cell_contents")[1]) for n, cell in cells.items())
    yield from (_attribute(function, name) for name in list(vars(function)))
    yield from _fixed(*function.__defaults__ or ())


def _of_class(kind: type) -> Iterator[tuple[str, Place]]:
    for each in filter(user_code.is_users, kind.__mro__):
        for name, member in list(vars(each).items()):
            member = getattr(member, "__func__", member)  # A static method or a class method.
            is_data = not (name.startswith(("__", "_abc_")) or hasattr(type(member), "__get__"))
            if is_data or isinstance(member, types.FunctionType):
                yield f":{name}", Place(member, functools.partial(setattr, each, name))


def _of_model(model: ModelParts) -> Iterator[tuple[str, Place]]:
    layers = paths.layers(model)
    parts = [
        *layers.values(),
        *(v for v in paths.weights(model).values() if isinstance(v, keras.Variable)),
    ]

    def set_flags(flags: list[bool]) -> None:
        for part, flag in zip(parts, flags, strict=False):
            part.trainable = flag

    yield ":trainable", Place([bool(part.trainable) for part in parts], set_flags, True)
    owners = [
        (path, layer, keras_structure.own_attributes(layer)) for path, layer in layers.items()
    ]
    for path, module in paths.walk(model):
        if isinstance(module, tf.Module) and not isinstance(module, keras.Layer):
            owners.append((path, module, list(keras_structure.other_attributes(module))))
    for path, value in getattr(model, "__dict__", {}).items():
        if isinstance(value, keras.Optimizer):
            settings = keras_training.settings(inner := keras_training.inner(value))
            owners.append((path, inner, [name for name in settings if name in vars(inner)]))
    losses = (
        x for x in tf.nest.flatten(getattr(model, "loss", None)) if user_code.is_users(type(x))
    )
    yield from ((f":loss{end}", place) for end, place in _fixed(*losses))
    for path, owner, names in owners:
        for name in names:
            end, place = _attribute(owner, name)
            yield f".{path}{end}" if path else end, place
