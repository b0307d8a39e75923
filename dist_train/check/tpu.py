"""Checks a task for a TPU that is not here."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from dist_train import loading
from dist_train.check import compiler
from dist_train.check.findings import Findings, size
from dist_train.check.tpu_trace import made_up_tpu, replica_program
from dist_train.config import Config
from dist_train.data.feed import Feed
from dist_train.engine import Engine
from dist_train.group import group_of
from dist_train.model.probe import nodes
from dist_train.model.program import Program
from dist_train.params import complete
from dist_train.progress import Cursor

_MOST_TRACED = 8  # A replica's program is the same on a larger slice.
_CALLS_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_Compile = Callable[[str], dict[str, Any]]


def check(
    task: Any, params: Mapping[str, Any], config: Config, target: compiler.Target
) -> Findings:
    findings = Findings()
    function = loading.load(task)
    params = complete(function, params)
    traced = min(target.replicas, _MOST_TRACED)
    if config.batch_size:
        config = dataclasses.replace(
            config, batch_size=-(-config.batch_size * traced // target.replicas)
        )
    if config.accumulation_steps == "auto":
        config = dataclasses.replace(config, accumulation_steps=1)
    group = group_of(made_up_tpu(traced))
    engine = Engine(Program(function, params, config, group))
    feeds = {"training": engine.feed}
    if engine.program.eval_feed:
        feeds["evaluation"] = engine.evaluator.arrange(engine.program.eval_feed, engine.feed)
    findings.ok(
        "target",
        (
            f"{target.name}: {target.replicas} replicas with {size(target.memory)} each, in "
            f"{config.precision}"
        ),
    )
    for feed in feeds.values():
        _check_data(findings, feed, target)
    _check_operations(findings, engine)
    if findings.faults:
        return findings.conclude()

    engine.prepare(Cursor(), 0)
    loops = {
        n: engine.train_loop if n == "training" else engine.evaluator.loop(f, f.iterator())
        for n, f in feeds.items()
    }
    findings.ok("trace", f"{' and '.join(loops)} trace under TPUStrategy")
    if not compiler.is_installed():
        findings.note(
            "compiler",
            "not installed, so memory is unchecked. Run `dist-train check --install_compiler`",
        )
        return findings.conclude()
    with compiler.started(target) as compile_program:
        answers = {}
        for name, loop in loops.items():
            assert loop
            answers[name] = compile_program(replica_program(engine, feeds[name], list(loop.stages)))
            _judge(findings, name, answers[name], feeds[name].rows, target)
        if not engine.feed.form.batched and (needed := _bytes(answers["training"])):
            _largest_micro_batch(findings, engine, compile_program, target, needed)
    return findings.conclude()


def _check_data(findings: Findings, feed: Feed, target: compiler.Target) -> None:
    specs = tf.nest.flatten(feed.form.spec)
    if any(spec.dtype == tf.string for spec in specs):
        findings.fault(
            "strings",
            (
                f"{feed.name} holds strings, which a TPU cannot take. Turn them into numbers in "
                "its map step"
            ),
        )
    if feed.form.varying:
        shapes = ", ".join(str(specs[index].shape) for index in feed.form.varying)
        findings.fault(
            "shapes",
            (
                f"{feed.name} has dynamic shapes: {shapes}. Pad them to a fixed length, and "
                "mask the padding"
            ),
        )
    elif feed.form.batched and specs[0].shape[0] is None:
        findings.fault(
            "shapes",
            (
                f"{feed.name} has a dynamic batch size. Batch it with drop_remainder=True, or "
                "leave it unbatched and set batch_size"
            ),
        )
    if target.is_pod and feed.calls_python():
        findings.fault(
            "callbacks",
            (
                f"{feed.name} calls Python, which the hosts of a pod slice cannot. Use TFDS's "
                "tfrecord format or pure tf.data ops"
            ),
        )


def _check_operations(findings: Findings, engine: Engine) -> None:
    for probe in engine.program.probes:
        if found := probe.operations & _CALLS_PYTHON:
            findings.fault(
                "operations",
                (
                    f"the model or loss calls Python ({', '.join(found)}), which a TPU cannot. "
                    "Write it in TensorFlow ops"
                ),
            )
        elif objection := probe.xla_objection():
            findings.fault(
                "operations",
                (
                    "a TPU lacks an op that the model or loss uses. Move it into the data's "
                    f"map step, or replace it. {objection}"
                ),
            )
        elif any(
            node.attr["T"].type == tf.float64
            for node in nodes(probe.function.graph)
            if "T" in node.attr
        ):
            findings.note("operations", "the model computes in float64, which a TPU only emulates")


def _bytes(answer: Mapping[str, Any]) -> float | None:
    """The memory that a program needs, which the compiler also tells when it refuses one."""
    if "bytes" in answer:
        return float(answer["bytes"])
    error = answer["error"]
    if "RESOURCE_EXHAUSTED" not in error:
        return None
    stated = re.search(r"(?:Used|required for HLO temporaries \(|size=)\s*([\d.]+)([KMGT]?)", error)
    return float(stated[1]) * 1024 ** " KMGT".index(stated[2] or " ") if stated else float("inf")


def _fits(answer: Mapping[str, Any], target: compiler.Target) -> bool:
    return bool(answer.get("bytes", target.memory + 1) <= target.memory)


def _judge(
    findings: Findings, name: str, answer: Mapping[str, Any], rows: int, target: compiler.Target
) -> None:
    needed = _bytes(answer)
    if needed is None:
        findings.fault(
            name, f"the TPU compiler rejects it: {answer['error'].strip().splitlines()[0][:500]}"
        )
    elif _fits(answer, target):
        findings.ok(
            name, f"compiles, and fits: {size(needed)} per chip with micro-batches of {rows}"
        )
    else:
        amount = "more" if needed == float("inf") else f"at least {size(needed)}"
        findings.fault(
            name,
            (
                f"does not fit: micro-batches of {rows} need {amount} per chip, which has "
                f"{size(target.memory)}"
            ),
        )


def _largest_micro_batch(
    findings: Findings,
    engine: Engine,
    compile_program: _Compile,
    target: compiler.Target,
    needed: float,
) -> None:
    """Searches up to a replica's whole share, since no micro-batch can be larger."""
    replicas = engine.group.replicas
    share = -(-engine.feed.examples_per_update // replicas)

    def fits(rows: int) -> bool:
        feed = engine.feed.arranged(
            2 if rows < share else 1, (2 if rows < share else 1) * rows * replicas
        )
        stages = engine.stages.build(feed, engine.program.probes, False, always_full=True)
        return _fits(compile_program(replica_program(engine, feed, stages)), target)

    rows = engine.feed.rows
    good, bad = (rows, share + 1) if needed <= target.memory else (0, rows)
    trial = share if good else min(max(1, int(rows * target.memory / needed)), rows - 1)
    while good < trial < bad:
        good, bad = (trial, bad) if fits(trial) else (good, trial)
        trial = (good + bad) // 2 if bad - good > good // 16 else 0
    if not good:
        findings.note(
            "largest", "not even one example fits. Use a smaller model, bfloat16 or a larger chip"
        )
    elif good == share:
        findings.ok(
            "largest", f"a replica's whole share of {share} examples fits in one micro-batch"
        )
    else:
        findings.note(
            "largest",
            f"the largest micro-batch that fits is about {good}: set --micro_batch_size={good}",
        )
