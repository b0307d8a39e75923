"""Stores how a callback has compiled the model again, so that a resumed call can do the same.

A loss, a metric or an optimizer is stored by where the program holds it, or else by its config.
"""

import contextlib
import json
import types
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from dist_train.compat import internals, keras_training
from dist_train.host import user_code
from dist_train.model import paths
from dist_train.training import plain_data

_UNREADABLE = (plain_data.NotPlain, KeyError, TypeError, ValueError, NotImplementedError)


class Recompiles:
    """Make it before any callback has run.

    Args:
        held: The objects that the callbacks can reach, by a path that a rerun has too.
    """

    def __init__(self, model: keras.Model, held: Mapping[str, object]) -> None:
        self._model = model
        given = keras.tree.flatten(keras_training.compile_arguments(model))
        self._known = {**held, **_optimizers(model)}
        self._known |= {f"given {n}": value for n, value in enumerate(given)}

    def describe(self) -> dict[str, Any]:
        """Returns the model's present compilation as JSON, without what cannot be stored."""
        model, found = self._model, {}
        wanted = keras_training.compile_arguments(model) | _optimizers(model)
        for name, value in wanted.items():
            with contextlib.suppress(*_UNREADABLE):
                found[name] = json.loads(json.dumps(self._encoded(value)))
        places = {id(weight): path for path, weight in paths.weights(model).items()}
        served = {
            name: [
                places.get(id(v)) for v in internals.optimized_variables(keras_training.inner(o))
            ]
            for name, o in _optimizers(model).items()
        }
        settings = {name: getattr(model, name) for name in ("steps_per_execution", "jit_compile")}
        return {"arguments": found, "served": served, "settings": settings}

    def repeat(self, stored: Mapping[str, Any]) -> None:
        """Compiles the model as `describe` found it. An argument that cannot be made stays."""
        model = self._model
        arguments = keras_training.compile_arguments(model) | _optimizers(model)
        for name, form in stored["arguments"].items():
            with contextlib.suppress(*_UNREADABLE):
                arguments[name] = self._decoded(form)
        others = [name for name in stored["served"] if name != "optimizer" and name in arguments]
        for name in others:
            setattr(model, name, arguments.pop(name))
        keras_training.compile_plainly(model, **arguments, **stored["settings"])
        weights = paths.weights(model)
        for name, optimizer in _optimizers(model).items():
            served = stored["served"].get(name)
            if served and not optimizer.built and weights.keys() >= set(served):
                optimizer.build([weights[path] for path in served])

    def _encoded(self, value: object) -> dict[str, object]:
        if plain_data.checksum(value) is not None and not plain_data.is_record(value):
            arrays: plain_data.Tensors = {}
            if (form := plain_data.encode(value, arrays)) is None or not arrays:
                return {"plain": form}
        if label := next((label for label, known in self._known.items() if known is value), None):
            return {"known": label}
        if isinstance(value, dict):
            return {"dict": {name: self._encoded(member) for name, member in value.items()}}
        if isinstance(value, list | tuple):
            return {"list": list(map(self._encoded, value))}
        if isinstance(value, types.FunctionType) and "<locals>" in value.__code__.co_qualname:
            place = next((at for at, code, _ in self._inner_code() if code is value.__code__), None)
            cells = [self._encoded(cell.cell_contents) for cell in value.__closure__ or ()]
            return {"closure": [place, cells, self._encoded(list(value.__defaults__ or ()))]}
        if hasattr(value, "dtype") and not getattr(value, "shape", None):  # One of NumPy's numbers.
            return self._encoded(value.item() if hasattr(value, "item") else None)
        return {"config": keras.saving.serialize_keras_object(value)}

    def _decoded(self, form: Mapping[str, Any]) -> object:
        ((kind, content),) = form.items()
        if kind == "plain":
            return plain_data.decode(content, {})
        if kind == "known":
            return self._known[content]
        if kind == "dict":
            return {name: self._decoded(member) for name, member in content.items()}
        if kind == "list":
            return list(map(self._decoded, content))
        if kind == "closure":
            code, scope = {at: rest for at, *rest in self._inner_code()}[content[0]]
            cells = tuple(types.CellType(self._decoded(cell)) for cell in content[1])
            return types.FunctionType(code, scope, None, tuple(self._decoded(content[2])), cells)  # type: ignore[arg-type]
        named = (v for v in self._known.values() if isinstance(v, type | types.FunctionType))
        custom = {value.__name__: value for value in named}
        return keras.saving.deserialize_keras_object(content, custom)

    def _inner_code(self) -> Iterator[tuple[str, types.CodeType, dict[str, object]]]:
        """Yields the functions that known ones define, each with a label and its globals."""
        waiting = [
            (label, value.__code__, value.__globals__)
            for label, value in self._known.items()
            if isinstance(value, types.FunctionType)
            if not user_code.is_library(value.__code__.co_filename)
        ]
        while waiting:
            label, code, scope = waiting.pop()
            inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
            found = [(f"{label}/{n}", each, scope) for n, each in enumerate(inner)]
            waiting += found
            yield from found


def _optimizers(model: keras.Model) -> dict[str, keras.Optimizer]:
    return {name: v for name, v in vars(model).items() if isinstance(v, keras.Optimizer)}
