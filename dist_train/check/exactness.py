"""Measures how far a task's update is from one device's on the whole batch."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dist_train.check.findings import Findings
from dist_train.engine import Engine
from dist_train.group import Group
from dist_train.model import places
from dist_train.model.probe import Probe
from dist_train.model.program import Program

# How far apart two right answers can be, by the coarsest type that they pass through.
_ROUNDING = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}


def compare(findings: Findings, engine: Engine, function: Any, params: Mapping[str, Any]) -> None:
    """Compares the first update's gradients with one device's on the whole batch.

    Gradients rather than weights, since Adam turns rounding near zero into whole steps.
    """
    config, group = engine.config, engine.group
    if engine.feed.source.shards > 1:
        findings.note(
            "exactness", "not compared, since no worker has the whole batch of per_worker data"
        )
        return
    ours = _reduced_gradients(engine)
    device = "/CPU:0" if group.device_type == "TPU" else group.devices[0]
    alone = dataclasses.replace(
        config, accumulation_steps=1, micro_batch_size=None, shard_optimizer=False
    )
    alone = alone if config.batch_size else config
    try:
        program = Program(function, params, alone, Group(tf.distribute.OneDeviceStrategy(device)))
        for own, theirs in zip(
            program.weights.values(), engine.program.weights.values(), strict=True
        ):
            own.assign(group.parts(places.backing(theirs))[0])
        expected = _whole_batch_gradients(program, engine)
    except tf.errors.ResourceExhaustedError:
        findings.note(
            "exactness",
            (
                "not compared, since the whole batch does not fit on one device. Try a "
                "smaller batch_size"
            ),
        )
        return

    gaps = {name: float(np.linalg.norm(ours[name] - value)) for name, value in expected.items()}
    distance = np.linalg.norm(list(gaps.values())) / max(
        float(np.linalg.norm([np.linalg.norm(v) for v in expected.values()])), 1e-30
    )
    coarsest = [config.precision.removeprefix("mixed_"), config.reduce_dtype]
    # GPUs and TPUs multiply float32 matrices in fewer bits.
    coarsest.append({"GPU": "float16", "TPU": "bfloat16"}.get(group.device_type, "float32"))
    summary = f"the gradient is {distance:.1e} from one device's on the whole batch"
    if not np.isfinite(distance):
        findings.note("exactness", "not compared, since the first gradient is not finite")
    elif distance <= max(_ROUNDING[name] for name in coarsest):
        findings.ok("exactness", summary)
    elif causes := _expected_causes(engine):
        findings.note("exactness", f"{summary}. That is expected: {'; '.join(causes)}")
    else:
        worst = ", ".join(sorted(gaps, key=gaps.__getitem__, reverse=True)[:3])
        findings.fault(
            "exactness",
            (
                f"{summary}, most of all in {worst}. Look for a layer or loss that mixes "
                "examples, or sums over them"
            ),
        )


def _named(
    program: Program, probe: Probe, variables: list[Any], gradients: list[Any]
) -> dict[str, np.ndarray]:
    names = {id(variable): place for place, variable in program.weights.items()}
    prefix = f"{probe.goal.name}: " if len(program.goals) > 1 else ""
    return {
        prefix + names.get(id(variable), f"variable {index}"): np.asarray(
            tf.convert_to_tensor(gradient), np.float64
        )
        for index, (variable, gradient) in enumerate(zip(variables, gradients, strict=True))
    }


def _reduced_gradients(engine: Engine) -> dict[str, np.ndarray]:
    """What the optimizer would be given, by the very stages that train."""
    assert engine.train_loop
    strategy = engine.group.strategy
    found: dict[str, np.ndarray] = {}
    share = engine.feed.iterator().get_next()
    for stage, optimizer in zip(engine.train_loop.stages, engine.optimizers, strict=True):
        reading = dataclasses.replace(stage, finish=stage.finish.flat_gradients)  # type: ignore[attr-defined]
        flat = tf.function(reading.run, autograph=False)(strategy, share, tf.constant(0, tf.int64))
        parts = tf.split(flat, [variable.shape.num_elements() for variable in optimizer.variables])
        found |= _named(engine.program, stage.accumulate.probe, optimizer.variables, parts)
    return found


def _whole_batch_gradients(program: Program, engine: Engine) -> dict[str, np.ndarray]:
    """The same from a plain gradient tape: no accumulator, reduce or compiled loop."""
    feed = program.train_feed
    found: dict[str, np.ndarray] = {}
    share = next(iter(feed.local_dataset(0, 0)))
    pieces = [feed.cut(share, index) for index in np.flatnonzero(share.rows)]
    if not feed.form.varying:
        pieces = [[tf.concat(column, 0) for column in zip(*pieces, strict=True)]]
    for probe, own, optimizer in zip(
        program.probes, engine.program.probes, engine.optimizers, strict=True
    ):
        trained = {id(variable) for variable in optimizer.variables}
        variables = [
            v for v, twin in zip(probe.variables, own.variables, strict=True) if id(twin) in trained
        ]
        with (
            program.group.strategy.scope(),
            tf.device(program.group.devices[0]),
            tf.GradientTape() as tape,
        ):
            passes = [probe.goal.run(feed.form.assemble(piece), True).terms for piece in pieces]
            loss = probe.goal.penalty()
            for name in probe.terms:
                total, weight = (
                    tf.add_n([terms[name][part] for terms in passes]) for part in (0, 1)
                )
                loss += tf.cast(tf.math.divide_no_nan(total, weight), tf.float32)
        gradients = tape.gradient(
            loss, [places.backing(v) for v in variables], unconnected_gradients="zero"
        )
        found |= {
            name: value.ravel()
            for name, value in _named(program, probe, variables, gradients).items()
        }
    return found


def _expected_causes(engine: Engine) -> list[str]:
    """The layers that are known to depend on how a batch is cut."""
    program = engine.program
    drawn = {id(seed) for probe in program.probes for seed, _ in probe.seeds}
    normalising, random = [], []
    for place, layer in places.layers(program.task.model).items():
        name = f"{place or 'the model'} ({type(layer).__name__})"
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
            if not layer.synchronized or engine.feed.layout.micro_batches > 1:
                normalising.append(name)
        elif any(
            isinstance(v, keras.random.SeedGenerator) and id(v.state.value) in drawn
            for v in vars(layer).values()
        ):
            random.append(name)
    if not random and (drawn or any(probe.draws_statefully for probe in program.probes)):
        random.append("the task's own code")
    kinds = {
        "statistics come from one micro-batch in": normalising,
        "random draws differ by micro-batch in": random,
    }
    return [
        f"{kind} {', '.join(names[:5])}{' and more' * (len(names) > 5)}"
        for kind, names in kinds.items()
        if names
    ]
