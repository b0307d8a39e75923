"""Checks a task on the devices that are here."""

import contextlib
import time
from collections.abc import Mapping

import tensorflow as tf

from dist_train.backends import group_of
from dist_train.check import exactness
from dist_train.check.findings import Findings, size
from dist_train.check.memory import report_estimates
from dist_train.config import Config
from dist_train.data import repeatability
from dist_train.distribute import strategy as strategies
from dist_train.engine import autotune, batch_norm_notes
from dist_train.engine.engine import Engine
from dist_train.engine.program import Plan
from dist_train.frontend.tasks import TaskFrontend
from dist_train.host import hardware
from dist_train.storage.progress import Cursor, Window
from dist_train.task import loading
from dist_train.task.params import complete

_TIMED_SECONDS = 2.0


def check(
    task: str | loading.TaskFunction, params: Mapping[str, object], config: Config
) -> Findings:
    findings = Findings()
    function = loading.load(task)
    params = complete(function, params)
    group = group_of(strategies.create(config))
    engine = Engine(TaskFrontend(function).build(params, config, group, Plan()))
    cursor = Cursor()
    engine.prepare(cursor)
    pipeline = engine.pipeline
    findings.ok(
        "devices",
        (
            f"{strategies.describe(engine.group.strategy)}, {pipeline.layout.micro_batches} "
            f"micro-batches of up to {pipeline.rows} examples"
        ),
    )

    program = engine.program
    if program.fallback:
        findings.fault("task", program.fallback)
    for text in program.notes + batch_norm_notes.describe(program, pipeline):
        findings.note("task", text)
    if disorder := repeatability.disorder(pipeline):
        findings.fault("data", f"{disorder}. {repeatability.FIX}")
    why = program.why_untrimmed
    findings.ok("padding", f"not trimmed, since {why}" if why else "trimmed, with the same update")
    exactness.compare(findings, engine, function, params, config)
    _run(findings, engine, cursor)
    findings.ok("rewrites", ", ".join(engine.rewrites_in_use()) or "none apply")
    report_estimates(findings, engine)
    if not group.backend.compiles_steps:
        if obstacle := autotune.xla_obstacle(engine.program.analyses):
            findings.note("XLA", f"not usable: {obstacle}")
        else:
            findings.ok(
                "XLA",
                (
                    f"compiles; it is {'on' if engine.tuned.jit else 'off'} here: "
                    f"{engine.tuned.reason}"
                ),
            )
    return findings.conclude()


def _run(findings: Findings, engine: Engine, cursor: Cursor) -> None:
    """Makes some updates and an evaluation, and reports on what they took."""
    group, window = engine.group, Window()
    with contextlib.suppress(ValueError):
        tf.config.experimental.reset_memory_stats(group.devices[0])
    calls = [engine.advance(cursor, 1, window) for _ in range(3)]
    seconds = waited = examples = 0.0
    while seconds < _TIMED_SECONDS and cursor.step < 2000 and not calls[-1].diverged:
        began = time.perf_counter()
        calls.append(engine.advance(cursor, engine.tuned.updates_per_call("auto"), window))
        took = float(group.gather([time.perf_counter() - began]).max())
        engine.tuned.observe(calls[-1].updates, took)
        seconds, waited, examples = (
            seconds + took,
            waited + engine.seconds_waited(),
            examples + calls[-1].examples,
        )

    skipped = int(sum(stats.skipped for stats in calls))
    if skipped and (skipped == cursor.step or not engine.optimizers[0].scaler):
        findings.fault(
            "updates",
            (f"{skipped} of {cursor.step} were not finite. {''.join(engine.faults[:1])}"),
        )
    else:
        findings.ok(
            "updates", f"{cursor.step} made, with a mean loss of {window.losses()['loss']:.4g}"
        )
    if engine.can_evaluate:
        engine.evaluate(None, should_stop=lambda: True)
    assert engine.train_loop
    traces = [
        loop.function.experimental_get_tracing_count()
        for loop in (engine.train_loop, *engine.evaluator.loops.values())
    ]
    (findings.ok if set(traces) == {1} else findings.fault)(
        "traces",
        " and ".join(
            f"{count} of {name}"
            for count, name in zip(traces, ("training", "evaluation"), strict=False)
        ),
    )
    if seconds:
        share = waited / seconds
        (findings.note if share > 0.3 else findings.ok)(
            "speed",
            f"{examples / seconds:,.0f} examples/s; the bottleneck is "
            f"{'input' if share > 0.3 else 'compute'} "
            f"({share:.0%} of the time goes to waiting for input)",
        )
    peak = f"{size(hardware.peak_memory())} peak in this process"
    if not group.backend.uses_host_memory and (on_device := group.backend.peak_memory()):
        peak += f", {size(on_device)} on a device"
    findings.ok("memory", peak)
