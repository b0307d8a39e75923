"""Works out the `RunIdentity` of a task, and of a call of `fit`."""

import contextlib
import dataclasses
import types
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import datasets, draws, keras_passes, keras_training, variables
from dist_train.compat.tensor_types import ModelParts, Nest, SpecNest
from dist_train.config import Config
from dist_train.data import generators, looks
from dist_train.data.elements import Preview, peek
from dist_train.data.pipeline import InputPipeline
from dist_train.data.sources import DatasetSource, Source
from dist_train.engine.program import Program
from dist_train.errors import UsageError
from dist_train.frontend import callback_group, inputs
from dist_train.frontend.fit_arguments import FitArguments
from dist_train.frontend.fit_data import TRAINING, FitData
from dist_train.frontend.identity import data as datas
from dist_train.frontend.identity import steps
from dist_train.frontend.identity.python import VERSIONS, Digests, of_weights
from dist_train.hooks import Hook
from dist_train.host import hardware, user_code
from dist_train.model import layers, paths
from dist_train.storage import identity as aspects
from dist_train.storage.identity import RunIdentity
from dist_train.task import params as parameters
from dist_train.training import init_from

_BATCHES = 2  # That are read from a pipeline.
_PARTS = keras.Layer | keras.Optimizer | keras.Metric
_BETWEEN_STEPS = "reset_state", "finalize_variable_values"
_ONLY_REPORT = ("History", "ProgbarLogger", "RemoteMonitor", "TensorBoard", "TqdmCallback")


def of_task(program: Program, config: Config, hooks: Sequence[Hook]) -> RunIdentity:
    """Returns the identity of a task that has been built, and has its starting weights.

    Args:
        hooks: Those that the runner has besides the task's own.
    """
    task, pipeline = program.task, program.train_pipeline
    named = {"optimizer": task.optimizer or getattr(task.model, "optimizer", None)}
    named |= {f"optimizer {n}": each.optimizer for n, each in enumerate(task.objectives)}
    optimizers = {name: keras_training.inner(v) for name, v in named.items() if v is not None}
    losses = tf.nest.flatten([task.loss, [each.loss for each in task.objectives]])
    # A stored run keeps the kind of batch norm that it began with.
    config = dataclasses.replace(config, batch_norm=program.plan.batch_norm or config.batch_norm)
    settings = {
        "the loss": [_name_of(loss) for loss in losses if loss is not None],
        "class_weight": {str(key): float(v) for key, v in (task.class_weight or {}).items()},
        **norm_groups(task.model, config, program.group.replicas),
    }
    for name, optimizer in optimizers.items():
        settings |= {f"{name}.{key}": v for key, v in keras_training.settings(optimizer).items()}
    if pipeline.source.shards == 1:
        settings["the size of train_data"] = pipeline.source.size
    if isinstance(pipeline.source, DatasetSource) and pipeline.streams.shuffle:
        settings["shuffle_buffer"] = pipeline.source.shuffle_buffer
    if config.init_from:
        with contextlib.suppress(UsageError):  # A run that has begun no longer needs it.
            settings["init_from"] = init_from.fingerprint(config.init_from)
    identity = RunIdentity(dict(parameters.encode(settings)))

    with _or_unknown(identity, aspects.STEP):
        if config.run_eagerly:
            raise UsageError("A step that is being debugged is not traced.")
        _add_built_step(identity, program, f"{VERSIONS}, {config.precision}")
        if program.eval_pipelines:
            with _or_unknown(identity, aspects.EVALUATION):
                _add_built_evaluation(identity, program, f"{VERSIONS}, {config.precision}")
    identity.add(aspects.WEIGHTS, of_weights(program.weights.values()), _made_on())
    rates = (v for each in optimizers.values() for v in each.variables if v.name == "learning_rate")
    identity.add(aspects.SLOTS, of_weights(rates))

    for each in (pipeline, *program.eval_pipelines.values()):
        _add_pipeline(identity, each)
    own = [hook for hook in hooks if not type(hook).__module__.startswith("dist_train.sweeps")]
    listeners = [*task.hooks, *own, *_deciding(task.callbacks)]
    apart = [task, *_parts_of(task.model), *named.values()]
    reached = [part for part in apart if isinstance(part, _PARTS)]
    listeners += _untraced_methods(reached)
    for name, is_lenient in ((aspects.HOOKS, True), (aspects.HOOKS_VALUES, False)):
        digests = Digests(True, is_lenient=is_lenient, of_dataset=datas.of_held_dataset)
        identity.add(name, digests.of(listeners, apart, reached), VERSIONS)
    identity.unknown += [] if digests.is_complete else [aspects.HOOKS]
    if config.patience or _any_decides(listeners):
        log_every = config.log_every if task.hooks or own else None
        events = log_every, config.eval_every, getattr(task.model, "steps_per_execution", 1)
        identity.add(aspects.EVENTS, repr(events))
    return identity


def of_call(
    model: keras.Model,
    given: FitArguments,
    data: FitData | None,
    settings: Mapping[str, object],
    origin: str = "",
    make: variables.Creator = tf.Variable,
) -> RunIdentity:
    """Returns the identity of a call of `fit`, and builds its model. No callback has run yet.

    Args:
        settings: Those of the call that can be shown in a message.
        origin: The basis of the starting weights, if another run may have drawn others.
        make: Makes a variable for a layer or a metric that builds late.
    """
    policies = sorted({layer.dtype_policy.name for layer in paths.layers(model).values()})
    shown = {**settings, "dtype policies": policies, "validation_steps": given.validation_steps}
    shown |= {"validation_batch_size": given.validation_batch_size or given.batch_size}
    identity = RunIdentity(parameters.encode(shown))
    optimizers = keras_training.held_optimizers(model)
    slots = _slots_of(optimizers)
    identity.add(aspects.WEIGHTS, of_weights(paths.weights(model).values()), origin)
    # As format 3 has it, that digest leaves out an optimizer that is in a list or a dict.
    named = [each for each in optimizers if any(each is value for value in vars(model).values())]
    identity.add(aspects.SLOTS, of_weights(_slots_of(named)))
    if len(named) < len(optimizers):
        identity.add("the state of the other optimizers", of_weights(slots))

    specs: dict[str, list[SpecNest]] = {}
    if not data:
        identity.unknown.append(TRAINING)
    for name, member in data.members().items() if data else ():
        assert data
        specs[name] = _add_member(identity, name, member, data)
    if model.run_eagerly or tf.config.functions_run_eagerly() or not specs.get(TRAINING):
        identity.unknown.append(aspects.STEP)
    else:
        known = [paths.backing(v) for v in (*model.variables, *model.metrics_variables, *slots)]
        tracer = steps.Tracer(model, known, make)
        with _or_unknown(identity, aspects.STEP), tracer.in_use(optimizers):
            _add_steps(identity, tracer, model, specs, bool(data and data.validates))
            identity.add(aspects.OTHER_VARIABLES, of_weights(tracer.other_variables), origin)
    # A checkpoint holds the weights by these.
    identity.settings["the layers' names"] = zlib.crc32(" ".join(paths.weights(model)).encode())
    if keras_training.has_own_train_function(model):
        identity.unknown.append("the model's train_function")
    if identity.unknown:  # Its code shows most edits, which is enough to refuse a resume.
        code = [type(model), model.loss, list(map(type, paths.layers(model).values()))]
        identity.add("the model's code", Digests(reads_variables=False).of(code), VERSIONS)

    digests = Digests(reads_variables=True, of_dataset=datas.of_held_dataset)
    apart = [*_parts_of(model), *optimizers, *(data.members().values() if data else ())]
    overridden = keras_passes.overrides(model, "evaluate", "reset_metrics", "get_metrics_result")
    python = [_deciding(given.callbacks), [getattr(type(model), name) for name in overridden]]
    if given.steps_per_epoch or _any_decides(python[0]):
        python.append([model.steps_per_execution])
    reached = [part for part in apart if isinstance(part, _PARTS)]
    if untraced := _untraced_methods(reached):
        python.append(untraced)
    digest = digests.of(python, apart, reached)
    # Reading a loader again, without the callbacks, does not show what they make it do.
    for member in filter(inputs.is_batched, data.members().values() if data else ()):
        of_loader = Digests(reads_variables=True)
        of_code = of_loader.of(generators.code_of(member), _parts_of(model))
        digest += of_code if digests.may_steer(of_loader) else ""
    identity.add(aspects.CALLBACKS, digest, VERSIONS)
    identity.unknown += [] if digests.is_complete else [aspects.CALLBACKS]
    return identity


def step_digests(program: Program) -> dict[str, str]:
    """Returns the digests of a built step by aspect, and under "basis" what they depend on."""
    identity = RunIdentity()
    with _or_unknown(identity, aspects.STEP):
        _add_built_step(identity, program, VERSIONS)
    wanted = (aspects.STEP, aspects.METRICS, aspects.OPTIMIZER)
    return {"basis": VERSIONS} | {name: str(identity.digests.get(name)) for name in wanted}


def norm_groups(model: ModelParts, config: Config, replicas: int) -> dict[str, object]:
    """Returns the setting that says how an update is divided for batch norm, if it has any."""
    if not layers.batch_norms(model):
        return {}
    count = config.accumulation_steps
    groups = f"{count} in each update"
    if config.micro_batch_size:
        groups = f"{config.micro_batch_size} examples each"
    elif config.batch_norm == "local" and not isinstance(count, str):
        groups = f"{count * replicas} in each update"
    return {"batch norm's groups": groups}


def _add_built_step(identity: RunIdentity, program: Program, basis: str) -> None:
    task, pipeline, tracker = program.task, program.train_pipeline, program.tracker
    tracer = steps.Tracer(task.model, [*tracker.made, *(state for state, _ in tracker.seeds)])
    step = tracer.objective_step(program.objectives)
    if task.is_compiled:
        step = tracer.training_step(task.model)
    with tracer.in_use(keras_training.held_optimizers(task.model) if task.is_compiled else ()):
        found = tracer.of_step(_narrowing(step, pipeline), _specs_of(pipeline), _rest(task.model))
        identity.add(aspects.STEP, found.learned, basis, found.clues)
        identity.add(aspects.METRICS, found.of_metrics, basis)
        length = program.length.steps if program.length.was_asked else None
        identity.add(aspects.OPTIMIZER, tracer.of_optimizers(), f"{basis}, {length} steps")
        # The trial has moved the random generators on, each by as many calls as it needed.
        seeds = {id(state): seed for state, seed in tracker.seeds}
        others = [seeds.get(id(variable), variable) for variable in tracer.other_variables]
        identity.add(aspects.OTHER_VARIABLES, Digests(reads_variables=True).of(others), _made_on())


def _add_built_evaluation(identity: RunIdentity, program: Program, basis: str) -> None:
    task, tracker = program.task, program.tracker
    tracer = steps.Tracer(task.model, [*tracker.made, *(state for state, _ in tracker.seeds)])
    step = steps.scoring_step(program.objectives)
    if task.is_compiled:
        step = steps.test_step(task.model)
    with tracer.in_use(()):
        found = [
            tracer.of_step(_narrowing(step, pipeline), _specs_of(pipeline), _rest(task.model))
            for pipeline in program.eval_pipelines.values()
        ]
    digest = " ".join(each.learned + each.of_metrics for each in found)
    identity.add(aspects.EVALUATION, digest, basis)


def _add_steps(
    identity: RunIdentity,
    tracer: steps.Tracer,
    model: keras.Model,
    specs: Mapping[str, list[SpecNest]],
    validates: bool,
) -> None:
    training, held_out = specs.values()
    found = tracer.of_step(tracer.training_step(model), training, _rest(model))
    identity.add(aspects.STEP, found.learned, VERSIONS, found.clues)
    identity.add(aspects.METRICS, found.of_metrics, VERSIONS)
    identity.add(aspects.OPTIMIZER, tracer.of_optimizers(), VERSIONS)
    if validates:
        step = steps.test_step(model)
        found = tracer.of_step(step, held_out or training, _rest(model))
        identity.add(aspects.EVALUATION, found.learned + found.of_metrics, VERSIONS)


def _add_member(identity: RunIdentity, name: str, member: Nest, data: FitData) -> list[SpecNest]:
    """Adds the training or validation data of a call. Returns the specs to try for its batches."""
    if not inputs.is_batched(member):
        datas.add_arrays(identity, name, member)
        if member is None:
            return []
        size = data.batch_size if name == TRAINING else data.validation_batch_size
        rows = min(size or data.batch_size or 32, inputs.rows(member))
        return [_with_rows(tf.nest.map_structure(_row_of, member), n) for n in (None, rows)]
    if isinstance(member, tf.data.Dataset):
        datas.add_dataset(identity, name, member)
    else:
        datas.add_python(identity, name, member)
    if hasattr(member, "__next__") and name != TRAINING:  # Only Keras reads that.
        return []
    source = data.training if hasattr(member, "__next__") else inputs.of_batches(member, seed=0)
    if not (preview := _first_batches(source)):
        return [member.element_spec] if isinstance(member, tf.data.Dataset) else []
    datas.add_first_batches(identity, name, preview.first, preview.again)
    return [preview.spec, *(tf.nest.map_structure(tf.type_spec_from_value, preview.first[:1]))]


def _first_batches(source: Source) -> Preview | None:
    with draws.GlobalGenerators().in_use():
        try:
            with looks.undone(source):  # Opening a loader reads from it.
                opened = source.open(0, 1)
            opened.draws_apart = False  # The numbers must stay those that every format has stored.
            return peek(opened, _BATCHES, "The data", twice=True)
        except (ValueError, TypeError, AttributeError):  # Such data is left to Keras's own loop.
            return None


def _add_pipeline(identity: RunIdentity, pipeline: InputPipeline) -> None:
    if pipeline.source.shards > 1:  # Only the first worker's part could be put on record.
        identity.unknown.append(pipeline.name)
        return
    with tf.device(pipeline.host), draws.GlobalGenerators().in_use():
        datas.add_source(identity, pipeline.name, pipeline.source)
    datas.add_first_batches(identity, pipeline.name, pipeline.first, pipeline.again)


def _specs_of(pipeline: InputPipeline) -> list[SpecNest]:
    spec, rows = pipeline.format.spec, pipeline.layout.batch_size or pipeline.element_rows
    if pipeline.format.batched:
        return [spec, tf.nest.map_structure(tf.type_spec_from_value, pipeline.first[0])]
    return [_with_rows(spec, None), _with_rows(spec, rows)]


def _narrowing(step: steps.Step, pipeline: InputPipeline) -> steps.Step:
    return lambda batch: step(tf.nest.map_structure(pipeline.format.narrow, batch))


def _row_of(column: np.ndarray | tf.RaggedTensor | tf.SparseTensor | None) -> tf.TypeSpec | None:
    """Returns the spec of one row of an array, as Keras hands it to a model."""
    if column is None:
        return None
    if isinstance(column, tf.RaggedTensor | tf.SparseTensor):
        return tf.data.Dataset.from_tensor_slices(column).element_spec
    kind = column.dtype.kind
    dtype = keras.config.floatx() if kind == "f" else tf.string if kind in "OSU" else column.dtype
    return tf.TensorSpec(column.shape[1:], dtype)


def _with_rows(spec: SpecNest, rows: int | None) -> SpecNest:
    return tf.nest.map_structure(lambda leaf: leaf and datasets.batched_spec(leaf, rows), spec)


@contextlib.contextmanager
def _or_unknown(identity: RunIdentity, aspect: str) -> Iterator[None]:
    """Counts an aspect as unknown if the block fails. A fault of the user's shows again later."""
    try:
        yield
    except Exception:
        identity.unknown.append(aspect)


def _deciding(callbacks: object) -> list[object]:
    """Lists callbacks, with only the class of each that cannot change a result."""

    def only_reports(callback: object) -> bool:
        kind = type(callback)
        return kind.__name__ in _ONLY_REPORT and kind.__module__.startswith(("keras.", "tqdm."))

    return [type(c) if only_reports(c) else c for c in callback_group.listed(callbacks)]


def _untraced_methods(parts: Sequence[object]) -> list[object]:
    """Returns the user's methods that Keras calls between steps."""
    found = (getattr(type(part), name, None) for part in parts for name in _BETWEEN_STEPS)
    functions = (each for each in found if isinstance(each, types.FunctionType))
    return [each for each in functions if not user_code.is_library(each.__code__.co_filename)]


def _slots_of(optimizers: Sequence[keras.Optimizer]) -> list[keras.Variable]:
    return [v for each in optimizers for m in keras_training.family(each) for v in m.variables]


def _any_decides(listeners: Sequence[object]) -> bool:
    return not all(isinstance(each, type) for each in listeners)


def _parts_of(model: ModelParts) -> list[object]:
    """Returns the objects that the step's graph and the starting weights stand for."""
    found = list(paths.layers(model).values())
    metrics = [metric for layer in found for metric in keras_training.held_metrics(layer)]
    return [model, *found, *metrics, *paths.weights(model).values()]


def _rest(model: ModelParts) -> str:
    """Names the ops of a step that are in no layer."""
    if keras_passes.overrides(model, "train_step"):
        return "train_step or the loss"
    return "the loss" if paths.layers(model) else "the model or the loss"


def _made_on() -> str:
    """Returns the basis of values that initializers compute, whose last bits may depend on it."""
    return f"{VERSIONS}, {hardware.processor()}"


def _name_of(loss: str | Callable[..., object]) -> str:
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
