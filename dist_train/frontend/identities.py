"""Works out the `RunIdentity` of a task, of a call of `fit`, and of a sweep's function."""

import contextlib
import copy
import types
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import datasets, draws, keras_training
from dist_train.data import looks
from dist_train.data.elements import peek
from dist_train.data.pipeline import InputPipeline
from dist_train.frontend import callback_group, inputs
from dist_train.frontend.digests import MADE_WITH, Digests, without_secrets
from dist_train.frontend.fit_arguments import FitArguments
from dist_train.frontend.fit_data import TRAINING, FitData
from dist_train.model import paths
from dist_train.storage.identity import CALLBACKS, RunIdentity
from dist_train.task import Task
from dist_train.task import params as parameters

_BATCHES = 2  # That are read from a pipeline.
_ONLY_REPORT = ("History", "ProgbarLogger", "RemoteMonitor", "TensorBoard")
# A loader may change as it is read, which a restored call does not repeat. So each of its parts
# keeps its first digest until the script changes it. These are the first, and the last call's.
_loaders = weakref.WeakKeyDictionary[object, tuple[dict[str, str], dict[str, str]]]()


def of_task(task: Task, pipeline: InputPipeline) -> RunIdentity:
    """Returns a task's identity. Call it before the model is built.

    The weights do not count, since a resume replaces them.
    """
    digests, source = Digests(reads_variables=False), pipeline.source
    optimizers = {"optimizer": task.optimizer or getattr(task.model, "optimizer", None)}
    optimizers |= {f"optimizer {n}": each.optimizer for n, each in enumerate(task.objectives)}
    optimizers = {n: keras_training.inner(v) for n, v in optimizers.items() if v is not None}
    losses = [task.loss, task.loss_weights, task.class_weight]
    losses += [(each.loss, each.forward) for each in task.objectives]
    if task.is_compiled:
        given = keras_training.compile_arguments(task.model)
        losses += [given["loss"], given["loss_weights"]]
    # The precision may change on a resume, and with it any loss scale around the optimizer.
    held = [*optimizers.values(), getattr(task.model, "optimizer", None), *task.hooks]
    code = {
        "the model": digests.of(task.model, without=held),
        "the loss": digests.of(losses, without=[*held, *paths.layers(task.model).values()]),
        "the optimizer": digests.of(optimizers),
    }
    data: dict[str, str | list[float]] = {}
    if source.shards == 1:
        code["the code that makes train_data"] = digests.of(source.functions)
        data["train_data"] = digests.of(source.arrays)
        if first := _if_repeatable(pipeline.first, pipeline.again):
            data[f"the first {len(pipeline.first)} elements of train_data"] = first
    functions = tf.nest.flatten([task.loss, [each.loss for each in task.objectives]])
    shown = {
        "the loss": [_name_of(loss) for loss in functions if loss is not None],
        "the size of train_data": source.size,
    }
    return RunIdentity(shown | _settings(optimizers, digests), data, code, MADE_WITH)


def of_call(
    model: keras.Model, given: FitArguments, data: FitData | None, settings: Mapping[str, object]
) -> RunIdentity:
    """Returns the identity of a call of `fit`. Call it before any callback has run.

    `settings` are those of the call that can be shown in a message.
    """
    shapes, values = Digests(reads_variables=False), Digests(reads_variables=True)
    layers, weights = list(paths.layers(model).values()), list(paths.weights(model).values())
    optimizers = [v for v in vars(model).values() if isinstance(v, keras.optimizers.Optimizer)]
    callbacks = [
        type(each) if type(each).__name__ in _ONLY_REPORT and _is_stock(each) else each
        for each in callback_group.listed(given.callbacks)
    ]
    compiled = keras_training.compile_arguments(model)
    metrics = [metric for layer in layers for metric in keras_training.held_metrics(layer)]
    apart = [*optimizers, *weights, *metrics]
    code = {
        "the model": values.of(
            [model, [(v.regularizer, v.constraint) for v in model.weights]], apart
        ),
        "the loss": values.of([compiled["loss"], compiled["loss_weights"]], [*layers, *apart]),
        "the metrics": shapes.of([compiled["metrics"], compiled["weighted_metrics"]], layers),
        "the optimizer": shapes.of(optimizers, weights),
        CALLBACKS: values.of(callbacks, [*layers, *apart]),
    }
    slots = [
        v
        for each in optimizers
        for member_optimizer in keras_training.family(each)
        for v in member_optimizer.variables
    ]
    found: dict[str, str | list[float]] = {
        "the starting weights": values.of(weights),
        "the optimizer's state": values.of(slots),
    }
    members = data.members() if data else {TRAINING: (given.x, given.y, given.sample_weight)}
    is_certain = data is not None
    for name, member in members.items():
        (code if inputs.is_batched(member) else found)[name] = _of_data(member, values)
        if data and inputs.is_batched(member):
            first = _first_batches(member, data)
            found |= {f"the first batches of {name}": first} if first else {}
            is_certain &= bool(first) or not _is_opaque(member)
    policies = sorted({layer.dtype_policy.name for layer in layers})
    shown = {**settings, "dtype policies": policies, "validation_steps": given.validation_steps}
    shown |= {"validation_batch_size": given.validation_batch_size or given.batch_size}
    shown |= _settings({}, shapes) | _settings({}, values)
    return RunIdentity(parameters.encode(shown), found, code, MADE_WITH, is_certain)


def note_reading(data: FitData) -> None:
    """Records the loaders' state after a call of `fit`, whose changes are not the script's."""
    for member in data.members().values():
        with contextlib.suppress(TypeError, KeyError):
            _loaders[member] = _loaders[member][0], _of_loader(member, Digests(True))


def of_function(function: Callable[..., object]) -> RunIdentity:
    """Returns a task function's own code, for a sweep, whose trials have yet to call it."""
    digests = Digests(reads_variables=False)
    if isinstance(function, types.FunctionType):  # A sweep compares the defaults by itself.
        function = types.FunctionType(
            function.__code__, function.__globals__, closure=function.__closure__
        )
    code = {"the task function": digests.of(function)}
    return RunIdentity(_settings({}, digests), {}, code, MADE_WITH)


def _settings(optimizers: Mapping[str, object], digests: Digests) -> dict[str, object]:
    found = {f"the flag --{name}": value for name, value in digests.flags.items()}
    for name, optimizer in optimizers.items():
        found |= {f"{name}.{key}": v for key, v in keras_training.settings(optimizer).items()}
    return dict(parameters.encode(found))


def _of_data(member: object, digests: Digests) -> str:
    if not inputs.is_batched(member) or isinstance(member, tf.data.Dataset):
        return digests.of(member)
    first = now = _of_loader(member, digests)
    with contextlib.suppress(TypeError):  # It takes no weak reference.
        first, as_left = _loaders.get(member, (now, now))
        first = first | {
            name: digest for name, digest in now.items() if digest != as_left.get(name)
        }
        _loaders[member] = first, now
    return digests.of([first, inputs.length(member)])


def _of_loader(loader: object, digests: Digests) -> dict[str, str]:
    """Digests a loader's code, and each of its attributes or a generator's locals."""
    code: object = type(loader)
    parts = getattr(loader, "__dict__", {})
    if frame := getattr(loader, "gi_frame", None):  # As a function, it brings its globals.
        cells = tuple(types.CellType() for _ in frame.f_code.co_freevars)
        code = types.FunctionType(frame.f_code, frame.f_globals, closure=cells)
        parts = frame.f_locals
    return {
        n: digests.of(part, [loader]) for n, part in without_secrets({"": code, **parts}).items()
    }


def _first_batches(member: object, data: FitData) -> list[float] | None:
    """Returns statistics of the first batches. A generator is read only through its source."""
    if member is data.members()[TRAINING] and hasattr(member, "__next__"):
        source = data.training
    elif hasattr(member, "__next__"):
        return None
    else:
        source = inputs.of_batches(member, seed=0)
    with draws.GlobalGenerators().in_use():
        try:
            with looks.undone(source):  # Opening a loader reads from it.
                opened = copy.copy(source).open(0, 1)
            opened.draws_apart = False  # The numbers must stay those that every format has stored.
            preview = peek(opened, _BATCHES, "The data", twice=True)
            return _if_repeatable(preview.first, preview.again)
        except (ValueError, TypeError, AttributeError):  # Such data is left to Keras's own loop.
            return None


def _is_opaque(member: object) -> bool:
    """Returns whether data comes from Python code that no digest reaches."""
    is_dataset = isinstance(member, tf.data.Dataset)
    return is_dataset and any("PyFunc" in kind for kind in datasets.operations(member))


def _if_repeatable(first: Sequence[object], again: Sequence[object] | None) -> list[float] | None:
    """Returns statistics of a source's first elements, unless a second read differs."""
    if again is None:
        return None
    return found if (found := _statistics(first)) == _statistics(again) else None


def _statistics(elements: Sequence[object]) -> list[float]:
    found: list[float] = []
    for leaf in map(np.ravel, tf.nest.flatten(elements, expand_composites=True)):
        if leaf.dtype == object:
            leaf = np.array([zlib.crc32(text) / 2**32 for text in leaf])
        values = np.nan_to_num(leaf.astype(float), nan=0.5, posinf=0.25, neginf=0.75)
        by_place = np.abs(values) @ np.cos(np.arange(values.size)) ** 2
        found += map(float, (np.abs(values).sum(), by_place, np.maximum(values, 0).sum()))
    return found


def _name_of(loss: object) -> str:
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)


def _is_stock(callback: object) -> bool:
    return type(callback).__module__.startswith("keras.")
