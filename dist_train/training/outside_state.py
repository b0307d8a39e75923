"""The state of a run that lies in the user's Python: its hooks, its loader and its random draws."""

import collections
import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dist_train.compat import draws
from dist_train.data import generators
from dist_train.data.python_batches import PythonBatches
from dist_train.data.sources import DatasetSource, Source
from dist_train.engine.engine import Engine
from dist_train.hooks import Hook
from dist_train.host import python_draws
from dist_train.model import paths
from dist_train.storage.progress import Progress
from dist_train.training import plain_data
from dist_train.training.places import OfModel
from dist_train.training.reachable_state import ReachableState, shown
from dist_train.training.read_files import ReadFiles


class OutsideState:
    """Saves that state with each checkpoint, and puts it back on a resume.

    Data is read ahead, and a resume replays the pass that it stopped in. So the state of the code
    that makes the data is stored as it was when that pass began.

    Attributes:
        lost: Names what has changed and cannot be stored, or could not be put back.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._hooks: dict[str, tuple[Hook, ReachableState]] = {}
        self._data: ReachableState | None = None
        self._model: ReachableState | None = None
        self._read = ReadFiles({})
        self._held_out: dict[str, ReachableState] = {}
        self._data_draws = self._may_draw = False
        self._pass: int | None = None
        self._first_draws: int | None = None
        self._at_pass: dict[str, Any] = {}
        self._pass_tensors: plain_data.Tensors = {}
        self.lost: list[str] = []

    def follow(self, engine: Engine, hooks: Sequence[Hook]) -> None:
        """Follows a new engine's hooks and data. A hook with `get_state` stores its own state."""
        self._engine, source = engine, engine.pipeline.source
        if self._first_draws is None:
            self._first_draws = _position()
        earlier = {id(hook): state for hook, state in self._hooks.values()}
        counts, self._hooks = collections.Counter[str](), {}
        for hook in hooks:
            if _is_users(hook) and not hasattr(hook, "get_state"):
                kind = getattr(hook, "__name__", type(hook).__name__)
                state = earlier.get(id(hook)) or ReachableState(hook, self._saved_elsewhere)
                self._hooks[f"{kind}.{counts[kind]}"] = hook, state
                counts[kind] += 1
        model, has_hooks = engine.program.task.model, any(map(_is_users, hooks))
        self._model = ReachableState(OfModel(model), self._saved_elsewhere) if has_hooks else None
        self._data = self._state_of(source)
        self._may_draw = isinstance(source, DatasetSource) and not isinstance(source, PythonBatches)
        self._may_draw &= self._data is not None
        sets = engine.program.eval_pipelines.values()
        self._held_out = {p.name: found for p in sets if (found := self._state_of(p.source))}

    @contextlib.contextmanager
    def calling_a_hook(self) -> Iterator[None]:
        with (
            python_draws.exclusive(),
            self._read.watching() if self._model else contextlib.nullcontext(),
        ):
            yield

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Surrounds each call of the compiled loop."""
        cursor = self._progress.cursor
        if self._data and not cursor.position and self._pass != cursor.epoch:
            self._engine.pipeline.source.begin_pass(cursor.epoch)
            self._pass, self._pass_tensors = cursor.epoch, {}
            self._at_pass = self._of_data(self._pass_tensors)
        before = draws.position() if self._may_draw and not self._data_draws else None
        try:
            yield
        finally:
            self._data_draws |= before is not None and before != draws.position()

    def save(self, tensors: plain_data.Tensors) -> dict[str, Any]:
        """Returns the state as JSON, and adds its arrays to `tensors`, which must hold none yet."""
        if self._progress.cursor.position:
            stored = dict(self._at_pass)
            tensors |= self._pass_tensors
            has_changed = self._data is not None and any(self._data.save({}))
            stored["has_state"] = has_changed or self._data_draws
        else:
            stored = self._of_data(tensors)
        if not self._data_draws:  # Callbacks and hooks have the generators to themselves.
            stored["draws"] = self._of_draws(tensors)
        self.lost = list(stored.pop("lost", ()))
        for kind, name, owner, state in self._others():
            values, lost = state.save(tensors)
            stored.setdefault(kind, {})[name] = values
            self.lost += [f"{shown(path)} in {owner}" for path in lost]
        return stored | {
            "lost": self.lost,
            "data_draws": self._data_draws,
            "read_files": self._read.to_json(),
        }

    def prepare_data(self, stored: Mapping[str, Any]) -> None:
        """Has endless data whose code keeps state read from its start. Call it before any read."""
        source = self._engine.pipeline.source
        if isinstance(source, DatasetSource):
            source.pipeline.has_state = bool(stored.get("has_state"))

    def load(self, stored: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
        """Takes what `save` has returned."""
        cursor, self.lost = self._progress.cursor, list(stored.get("lost", ()))
        for kind, name, owner, state in self._others():
            state.load(stored.get(kind, {}).get(name, {}), tensors)
            self.lost += [f"{shown(path)} in {owner}" for path in state.unplaced]
        # A loader has heard of the epochs that began after its pass did, and must not forget them.
        if self._data and "data" in stored and not (cursor.position and self._progress.epochs_cut):
            self._engine.pipeline.source.begin_pass(max(cursor.epoch - (not cursor.position), 0))
            self._data.load(stored["data"], tensors)
            self.lost += [f"{shown(path)} in the training data" for path in self._data.unplaced]
        if stored.get("draws"):
            with python_draws.exclusive():
                draws.set_plain_state(plain_data.decode(stored["draws"], tensors))
        self._data_draws = stored.get("data_draws", False)
        self._read = ReadFiles(stored.get("read_files", {}))
        if self._data and cursor.position:
            self._pass, self._pass_tensors = cursor.epoch, {}
            self._at_pass = self._of_data(self._pass_tensors)

    def _others(self) -> Iterator[tuple[str, str, str, ReachableState]]:
        """Yields the states of the hooks and the evaluation data, with their keys and a name."""
        for key, (_, state) in self._hooks.items():
            yield "hooks", key, f"the hook {key.rpartition('.')[0]}", state
        if self._model:
            yield "hooks", "model", "the model", self._model
        for name, state in self._held_out.items():
            yield "held_out", name, name, state

    def _state_of(self, source: Source) -> ReachableState | None:
        """Follows the Python code that makes a source's elements, if there is any."""
        code = list(source.python_code) if isinstance(source, PythonBatches) else []
        if isinstance(source, DatasetSource) and not isinstance(source, PythonBatches):
            code = generators.code_of(source.dataset)
        return ReachableState(tuple(code), self._saved_elsewhere, True) if code else None

    def _of_data(self, tensors: plain_data.Tensors) -> dict[str, Any]:
        found = {"draws": self._of_draws(tensors)}
        if self._data:
            found["data"], lost = self._data.save(tensors)
            found["lost"] = [f"{shown(path)} in the training data" for path in lost]
        return found

    def _of_draws(self, tensors: plain_data.Tensors) -> object:
        """Returns the state of the global generators, or `None` if nothing has drawn from them."""
        with python_draws.exclusive():
            is_used = draws.position() != self._first_draws
            return plain_data.encode(draws.plain_state(), tensors) if is_used else None

    def _saved_elsewhere(self) -> Collection[object]:
        program, state = self._engine.program, self._engine.state
        optimizers = [member for each in self._engine.all_optimizers for member in each.family]
        parts = (part for _, part in paths.walk(program.task.model))
        named = [*program.metrics.values(), *state.variables.values()]
        return [program.task, program.task.model, *parts, *optimizers, *named]


def _is_users(hook: Hook) -> bool:
    return not type(hook).__module__.startswith(("dist_train.hooks", "dist_train.sweeps"))


def _position() -> int:
    with python_draws.exclusive():
        return draws.position()
