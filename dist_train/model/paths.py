"""Names variables by their path in the model, so that names hold from one build to the next.

Keras's generated names (`dense_7`) depend on what else the process has built. A path is made
of attribute names, names that the user chose, and otherwise a layer's kind and its rank among
the unnamed layers of that kind. Checkpoints store paths: changing them is a format change.
"""

import collections
import re
from collections.abc import Iterator, Mapping

import keras
import tensorflow as tf

from dist_train.compat import internals
from dist_train.compat.tensor_types import ModelParts, Optimizer, Variable


def is_variable(value: ModelParts) -> bool:
    return isinstance(value, keras.Variable | tf.Variable)


def backing(variable: Variable) -> tf.Variable:
    """Returns the TensorFlow variable behind a Keras one, or the variable itself."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def walk(root: ModelParts) -> Iterator[tuple[str, ModelParts]]:
    """Yields each layer, module and variable under `root` once, in the order of its weights."""
    seen: set[int] = set()

    def visit(path: str, value: ModelParts) -> Iterator[tuple[str, ModelParts]]:
        if id(value) not in seen:
            seen.add(id(value))
            yield path, value
            for name, child in _children(value):
                yield from visit(f"{path}/{name}".lstrip("/"), child)

    for name, member in _members("", root):
        yield from visit(name, member)


def weights(root: ModelParts) -> dict[str, Variable]:
    return {path: value for path, value in walk(root) if is_variable(value)}


def layers(root: ModelParts) -> dict[str, keras.Layer]:
    return {path: value for path, value in walk(root) if isinstance(value, keras.Layer)}


def is_named(part: keras.Layer | Variable) -> bool:
    """Returns whether the user chose a layer's or weight's name, and Keras did not generate it."""
    stem = re.sub(r"_\d+$", "", part.name)
    return stem.replace("_", "") != type(part).__name__.lower().replace("_", "")


def metric_variables(metric: keras.Metric) -> list[tf.Variable]:
    """Returns a metric's state. Keras does not list the raw `tf.Variable`s that it holds."""
    found = list(map(backing, metric.variables))
    for value in tf.nest.flatten(list(vars(metric).values())):
        if isinstance(value, keras.Metric):
            found += metric_variables(value)
        elif isinstance(value, tf.Variable):
            found.append(value)
    return list({id(variable): variable for variable in found}.values())


def resets_itself(metric: keras.Metric) -> bool:
    return not type(metric).reset_state.__module__.startswith("keras.")


def optimizer_variables(
    optimizer: Optimizer, owners: Mapping[int, str]
) -> dict[str, tuple[Variable, str | None]]:
    """Names an optimizer's variables, each with the path of the weight that it serves.

    Args:
        optimizer: A built optimizer.
        owners: Each optimized variable's path, by its `id`.
    """
    served = internals.optimized_variables(optimizer)
    unnamed = {id(variable): variable for variable in internals.optimizer_state(optimizer)}
    for inner in getattr(optimizer, "optimizers", ()):
        for variable in inner.variables:
            unnamed.pop(id(variable), None)
    named: dict[str, tuple[Variable, str | None]] = {}
    for attribute, slots in internals.slot_lists(optimizer).items():
        for slot, owner in zip(slots, served, strict=True):
            if id(slot) in unnamed:
                prefix = re.sub("[/:]", "_", getattr(owner, "path", owner.name)) + "_"
                kind = slot.name.removeprefix(prefix) if slot.name.startswith(prefix) else attribute
                path = owners[id(owner)]
                named[f"{kind.strip('_')}/{path}"] = (unnamed.pop(id(slot)), path)
    counts: collections.Counter[str] = collections.Counter()
    for variable in unnamed.values():
        named[_numbered(re.sub(r"_\d+$", "", variable.name), counts)] = (variable, None)
    return named


def _numbered(name: str, counts: collections.Counter[str]) -> str:
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}.{counts[name] - 1}"


def _members(name: str, value: object) -> Iterator[tuple[str, ModelParts]]:
    """Yields the layers, modules and variables in a value that may be a nest of lists and dicts."""
    if is_variable(value) or isinstance(value, keras.Layer | tf.Module):
        yield name, value
    elif _is_a_table(value):
        return
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _members(f"{name}/{key}".lstrip("/"), value[key])
    elif isinstance(value, list | tuple):
        for index, member in enumerate(value):
            yield from _members(f"{name}/{index}".lstrip("/"), member)


def _is_a_table(value: object) -> bool:
    """Returns whether a value is a long run of numbers or text, such as a vocabulary."""
    if not isinstance(value, Mapping | list | tuple) or len(value) < 1000:
        return False
    first = next(iter(value.values() if isinstance(value, Mapping) else value))
    return isinstance(first, str | bytes | int | float)


def _attributes(value: keras.Layer | tf.Module) -> list[tuple[str, ModelParts]]:
    return list(_members("", internals.attributes(value)))


def _children(value: ModelParts) -> list[tuple[str, ModelParts]]:
    if isinstance(value, keras.Layer):
        return _layer_children(value)
    if isinstance(value, tf.Module):
        # The order of tf.Module.variables: a module's own, by name, then its submodules'.
        return sorted(_attributes(value), key=lambda pair: not is_variable(pair[1]))
    return []


def _layer_children(layer: keras.Layer) -> list[tuple[str, ModelParts]]:
    attributes = _attributes(layer)
    attribute_of = {id(value): name for name, value in reversed(attributes)}
    sublayers = internals.sublayers(layer)
    inherited = {id(weight) for sublayer in sublayers for weight in sublayer.weights}
    counts: collections.Counter[str] = collections.Counter()
    children = []
    for child in [w for w in layer.weights if id(w) not in inherited] + sublayers:
        stem = re.sub(r"_\d+$", "", child.name)
        generated = not is_named(child)
        chosen = stem if generated else child.name.removeprefix(f"{layer.name}_")
        # A weight's own name is steadier than its attribute; a layer's is the other way round.
        by_attribute = generated or not is_variable(child)
        name = attribute_of.get(id(child), chosen) if by_attribute else chosen
        children.append((_numbered(name, counts), child))
    untracked = [pair for pair in attributes if isinstance(pair[1], tf.Variable | tf.Module)]
    return children + untracked
