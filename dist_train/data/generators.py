"""Stands between `Dataset.from_generator` and the user's generator function.

Where a look cannot be undone, the pass that it has begun is kept, and training goes on with it. The
start of each pass is also compared with the first, since a resume replays a pass of a new process.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator

import tensorflow as tf

from dist_train.compat import dataset_graphs, datasets
from dist_train.data import checksums
from dist_train.data.python_state import copied

_COMPARED = 8  # The items at the start of a pass.
_MOST_STARTS = 2**16
_Generator = Callable[..., Iterable[object]]


class _Begun:
    """A pass that keeps its items, so that it can be read from its start again."""

    def __init__(self, arguments: int, items: Iterator[object]) -> None:
        self.arguments, self._rest = arguments, items
        self._taken: list[object] = []
        self._error: Exception | None = None

    def replayed(self) -> Iterator[object]:
        for index in itertools.count():
            if index == len(self._taken) and not self._error:
                try:
                    self._taken.append(tf.nest.map_structure(copied, next(self._rest)))
                except StopIteration:
                    return
                except Exception as error:
                    self._error = error
            if index == len(self._taken) and self._error:
                raise self._error
            yield self._taken[index]

    def continued(self) -> Iterator[object]:
        yield from self._taken
        if self._error:
            raise self._error
        yield from self._rest


class Passes:
    """Calls one generator function for each pass.

    Attributes:
        vary: Whether two passes have begun with different items.
        was_kept: Whether a look at it could not be undone.
    """

    def __init__(self, function: _Generator) -> None:
        self.function = function
        self.vary = self.was_kept = False
        self._starts: dict[tuple[int, int], int] = {}
        self._kept: list[_Begun] = []
        self._can_undo: Callable[[], bool] | None = None  # It is set during a look.

    def __call__(self, *arguments: object) -> Iterator[object]:
        key = checksums.of(arguments)
        begun = next((each for each in self._kept if each.arguments == key), None)
        if not self._can_undo:
            if begun:
                self._kept.remove(begun)
            return begun.continued() if begun else self._watched(key, arguments)
        if not begun or (not self.was_kept and self._can_undo()):
            self._kept.append(begun := _Begun(key, self._watched(key, arguments)))
        return begun.replayed()

    @contextlib.contextmanager
    def looked_at(self, can_undo: Callable[[], bool]) -> Iterator[None]:
        outer, self._can_undo, earlier = self._can_undo, can_undo, len(self._kept)
        try:
            yield
        finally:
            self._can_undo = outer
            if can_undo():
                del self._kept[earlier:]
            self.was_kept |= bool(self._kept)

    def compare_afresh(self) -> None:
        self.vary, self._starts = False, {}

    def _watched(self, key: int, arguments: tuple[object, ...]) -> Iterator[object]:
        items = iter(self.function(*arguments))
        for index, item in enumerate(itertools.islice(items, _COMPARED)):
            if not self.vary and len(self._starts) < _MOST_STARTS:
                found = checksums.of(item)
                self.vary = self._starts.setdefault((key, index), found) != found
            yield item
        yield from items


def of(dataset: tf.data.Dataset) -> list[Passes]:
    """Returns the passes of each generator function of the user's that a dataset calls."""
    found = []
    for holder in dataset_graphs.generator_holders(dataset):
        function = holder.function
        if not (getattr(function, "__module__", None) or "").startswith("dist_train."):
            holder.function = _stand_in(Passes(function))
        if passes := getattr(holder.function, "dist_train_passes", None):
            found.append(passes)
    return list(dict.fromkeys(found))


def code_of(data: object) -> list[object]:
    """Returns the Python code behind a loader or a `Dataset`, and the variables that it writes."""
    if not isinstance(data, tf.data.Dataset):
        return [data]
    stages = datasets.stages(data)
    return users_functions(data) + [v for each in stages for v in datasets.written_variables(each)]


def users_functions(dataset: tf.data.Dataset) -> list[object]:
    """Returns the user's generators and other Python functions that a dataset calls.

    They are in the same order in every process, though TensorFlow lists them in any.
    """
    found = [holder.function for holder in dataset_graphs.generator_holders(dataset)]
    found += [each for each in dataset_graphs.python_code(dataset) if callable(each)]

    def is_users(function: object) -> bool:
        module = getattr(function, "__module__", None) or ""
        return not module.startswith(("tensorflow.", "dist_train."))

    def place(function: object) -> tuple[str, int]:
        line = getattr(getattr(function, "__code__", None), "co_firstlineno", 0)
        return getattr(function, "__qualname__", type(function).__name__), line

    return sorted(filter(is_users, map(inspect.unwrap, found)), key=place)


def _stand_in(passes: Passes) -> _Generator:
    def generate(*arguments: object) -> Iterator[object]:
        return passes(*arguments)

    vars(generate).update(dist_train_passes=passes, __wrapped__=passes.function)
    return generate
