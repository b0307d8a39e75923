"""Measures how far a task's update is from one device's on the whole batch."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from dist_train.backends import new_group
from dist_train.check import reference
from dist_train.check.findings import Findings
from dist_train.compat import draws, keras_passes
from dist_train.compat.tensor_types import Gradient, Nest, Variable
from dist_train.config import Config
from dist_train.data import checksums
from dist_train.engine import batch_norm_notes
from dist_train.engine.engine import Engine
from dist_train.engine.program import Plan, Program
from dist_train.frontend.tasks import TaskFrontend
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.model import paths
from dist_train.rewrites.sharding import split
from dist_train.rewrites.sharding.weight_shards import WeightShards
from dist_train.task.loading import TaskFunction
from dist_train.update.apply import Applier
from dist_train.update.step import ObjectiveStep
from dist_train.update.sums import Slices

# How far apart two right answers can be, by the coarsest type that they pass through.
ROUNDING = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}


def compare(
    findings: Findings,
    engine: Engine,
    function: TaskFunction,
    params: Mapping[str, object],
    config: Config,
) -> None:
    """Compares the first update's gradients with one device's on the whole batch.

    Gradients rather than weights, since Adam turns rounding near zero into whole steps.
    """
    group = engine.group
    if engine.pipeline.source.shards > 1:
        findings.note(
            "exactness", "not compared, since no worker has the whole batch of per_worker data"
        )
        return
    if not engine.program.objectives[0].trains:
        findings.ok("exactness", "train_step runs as it is written, on the whole batch")
        return
    one_device = new_group(tf.distribute.OneDeviceStrategy(group.backend.plain_device))
    alone = dataclasses.replace(
        config,
        shard_optimizer=False,
        shard_weights=False,
        self_check=False,
        trim_padding=False,
        cache_frozen=False,
    )
    if config.batch_size:
        alone = dataclasses.replace(alone, accumulation_steps=1, micro_batch_size=None)
    coarsest = [config.precision.removeprefix("mixed_"), config.reduce_dtype]
    coarsest += [layer.compute_dtype for layer in paths.layers(engine.program.task.model).values()]
    # GPUs and TPUs multiply float32 matrices in fewer bits.
    rounding = max(ROUNDING.get(name, 0) for name in [*coarsest, group.backend.matmul_dtype])
    try:
        program = TaskFrontend(function).build(params, alone, one_device, Plan())
        if checksums.of(program.train_pipeline.first) != checksums.of(engine.pipeline.first):
            findings.note(
                "exactness",
                "not compared, since the task function makes other data each time that it is "
                "called. Make its random generator inside the function",
            )
            return
        distance, worst = _distance(engine, program)
        summary = f"the gradient is {distance:.1e} from one device's on the whole batch"
        causes = _expected_causes(engine) if distance > rounding else []
        if causes:  # They must not excuse anything else.
            with contextlib.ExitStack() as stack:
                for objective in engine.program.objectives:
                    stack.enter_context(objective.without_randomness())
                distance, worst = _distance(engine, program, plain=True)
            summary += f", since {'; '.join(causes)}. Without those it is {distance:.1e}"
    except tf.errors.ResourceExhaustedError:
        findings.note(
            "exactness",
            "not compared, since the whole batch does not fit on one device. Try a smaller "
            "batch_size",
        )
        return
    if not np.isfinite(distance):
        findings.note("exactness", "not compared, since the first gradient is not finite")
    elif distance <= rounding:
        (findings.note if causes else findings.ok)("exactness", summary)
    else:
        findings.fault(
            "exactness",
            f"{summary}, most of all in {worst}. Look for a layer or loss that mixes examples",
        )


def _distance(engine: Engine, alone: Program, plain: bool = False) -> tuple[float, str]:
    """Returns the relative distance between the two gradients, and the worst variables."""
    engine.state.join()
    for weight, theirs in zip(alone.weights.values(), engine.program.weights.values(), strict=True):
        weight.assign(engine.group.parts(paths.backing(theirs))[0])
    ours = _reduced_gradients(engine)
    with contextlib.ExitStack() as stack:
        for taken_out in (draws.made_constant, keras_passes.frozen_statistics) if plain else ():
            stack.enter_context(taken_out())
        expected = _whole_batch_gradients(alone, engine)
    gaps = {name: float(np.linalg.norm(ours[name] - value)) for name, value in expected.items()}
    size = max(float(np.linalg.norm([np.linalg.norm(v) for v in expected.values()])), 1e-30)
    worst = ", ".join(sorted(gaps, key=gaps.__getitem__, reverse=True)[:3])
    return float(np.linalg.norm(list(gaps.values()))) / size, worst


def _named(
    program: Program, analysis: GraphAnalysis, variables: list[Variable], gradients: list[Gradient]
) -> dict[str, np.ndarray]:
    names = {id(variable): path for path, variable in program.weights.items()}
    prefix = f"{analysis.objective.name}: " if len(program.objectives) > 1 else ""
    return {
        prefix + names.get(id(variable), f"variable {index}"): np.asarray(
            tf.convert_to_tensor(gradient), np.float64
        )
        for index, (variable, gradient) in enumerate(zip(variables, gradients, strict=True))
    }


def _reduced_gradients(engine: Engine) -> dict[str, np.ndarray]:
    """Returns the gradients that the optimizer would get, from the code that trains."""
    assert engine.train_loop
    engine.state.split()
    found: dict[str, np.ndarray] = {}
    batch = engine.pipeline.streams.take(engine.pipeline.reader().iterator).batch
    for step in engine.train_loop.steps[: 1 if engine.program.objectives[0].logs else None]:
        reading = functools.partial(_flat_gradients, step, engine.shards)
        with tf.device(engine.group.host):
            flat = tf.function(step.reduced, autograph=False)(batch, reading)
        variables = step.context.optimizer.variables
        parts = tf.split(flat, [variable.shape.num_elements() for variable in variables])
        found |= _named(engine.program, step.context.analysis, variables, parts)
    return found


def _flat_gradients(
    step: ObjectiveStep, shards: WeightShards, buffers: list[tf.Tensor], slices: list[Slices]
) -> tf.Tensor:
    """Joins the gradients into one vector, with each sharded one gathered. Call it in a replica."""
    gradients, flat = Applier(step.context, step.packer).gradients(buffers, slices), []
    for variable, gradient in zip(step.context.optimizer.variables, gradients, strict=True):
        if variable in shards:
            gradient = split.from_rows(shards.collectives.gather(gradient), variable.shape)
        flat.append(tf.reshape(tf.cast(tf.convert_to_tensor(gradient), tf.float32), [-1]))
    return tf.concat(flat, 0)


def _whole_batch_gradients(program: Program, engine: Engine) -> dict[str, np.ndarray]:
    """Computes the same gradients with a plain tape, and no accumulator, reduce or loop."""
    pipeline = program.train_pipeline
    found: dict[str, np.ndarray] = {}
    batch = next(iter(pipeline.streams.local_dataset(0, 0)))
    pieces = [batch.micro_batch(index, pipeline.format) for index in np.flatnonzero(batch.rows)]
    if not (pipeline.format.varying or pipeline.format.kept_whole):
        pieces = [_joined(pieces)]
    if program.objectives[0].logs:  # It has a step of its own to compare with.
        return _first_apply(program, engine, pipeline.format.assemble(_joined(pieces)))
    for analysis, distributed, optimizer in zip(
        program.analyses, engine.program.analyses, engine.optimizers, strict=True
    ):
        trained = {id(variable) for variable in optimizer.variables}
        variables = [
            v
            for v, twin in zip(analysis.variables, distributed.variables, strict=True)
            if id(twin) in trained
        ]
        batches = [pipeline.format.assemble(piece) for piece in pieces]
        with program.group.strategy.scope(), tf.device(program.group.devices[0]):
            gradients = reference.gradients(program.task, analysis.objective, batches, variables)
        found |= {
            name: value.ravel()
            for name, value in _named(program, analysis, variables, gradients).items()
        }
    return found


def _joined(pieces: list[list[tf.Tensor]]) -> list[tf.Tensor]:
    """Returns the leaves of one batch. Where the lengths vary, the shorter pieces are padded."""

    def join(parts: Sequence[tf.Tensor]) -> tf.Tensor:
        if len({tuple(part.shape[1:]) for part in parts}) == 1:
            return tf.concat(parts, 0)
        ragged = [tf.RaggedTensor.from_tensor(p, ragged_rank=p.shape.rank - 1) for p in parts]
        return tf.concat(ragged, 0).to_tensor()

    return list(map(join, zip(*pieces, strict=True)))


def _first_apply(alone: Program, engine: Engine, batch: Nest) -> dict[str, np.ndarray]:
    """Returns the gradients that a compiled model's own step gives its first optimizer.

    Later calls of an optimizer depend on the first one's result, so they are not compared.
    """
    with alone.group.strategy.scope(), tf.device(alone.group.devices[0]):
        given = reference.of_first_apply(alone.task, batch)
    twins = dict(zip(map(id, engine.program.weights.values()), alone.weights.values(), strict=True))
    variables = [v for v in engine.optimizers[0].variables if id(v) in twins]
    gradients = [given[id(twins[id(variable)])] for variable in variables]
    named = _named(engine.program, engine.program.analyses[0], variables, gradients)
    return {name: value.ravel() for name, value in named.items()}


def _expected_causes(engine: Engine) -> list[str]:
    """Returns the layers that are known to depend on how a batch is cut."""
    program = engine.program
    drawn = {id(seed) for analysis in program.analyses for seed, _ in analysis.seeds}
    normalising, random, cut = [], [], batch_norm_notes.cut_norms(program, engine.pipeline)
    for path, layer in paths.layers(program.task.model).items():
        name = f"{path or 'the model'} ({type(layer).__name__})"
        if (path or layer.name) in cut:
            normalising.append(name)
        elif any(
            isinstance(v, keras.random.SeedGenerator) and id(v.state.value) in drawn
            for v in vars(layer).values()
        ):
            random.append(name)
    if not random and (drawn or any(analysis.draws_statefully for analysis in program.analyses)):
        random.append("the task's own code")
    kinds = {
        "statistics come from one micro-batch in": normalising,
        "random draws differ by micro-batch in": random,
    }
    return [
        f"{kind} {', '.join(names[:5])}{' and more' if len(names) > 5 else ''}"
        for kind, names in kinds.items()
        if names
    ]
