"""Checks a task on the devices that are here."""

import resource
import time
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dist_train import loading, tuning
from dist_train import strategy as strategies
from dist_train.check import exactness
from dist_train.check.findings import Findings, size
from dist_train.config import Config
from dist_train.engine import Engine
from dist_train.group import group_of
from dist_train.model.program import Program
from dist_train.params import complete
from dist_train.progress import Cursor, Window

_TIMED_SECONDS = 2.0


def check(task: Any, params: Mapping[str, Any], config: Config) -> Findings:
    findings = Findings()
    function = loading.load(task)
    params = complete(function, params)
    group = group_of(strategies.create(config))
    engine = Engine(Program(function, params, config, group))
    cursor = Cursor()
    engine.prepare(cursor, 0)
    feed = engine.feed
    findings.ok(
        "devices",
        (
            f"{strategies.describe(group.strategy)}, {feed.layout.micro_batches} micro-batches "
            f"of up to {feed.rows} examples"
        ),
    )

    exactness.compare(findings, engine, function, params)
    _run(findings, engine, cursor)
    if group.device_type != "TPU":
        if obstacle := tuning.xla_obstacle(engine.program.probes):
            findings.note("XLA", f"not usable: {obstacle}")
        else:
            findings.ok(
                "XLA",
                (
                    f"compiles; it is {'on' if engine.choices.jit else 'off'} here: "
                    f"{engine.choices.reason}"
                ),
            )
    return findings.conclude()


def _run(findings: Findings, engine: Engine, cursor: Cursor) -> None:
    """Makes some updates and an evaluation, and reports on what they took."""
    group, window = engine.group, Window()
    if group.device_type == "GPU":
        tf.config.experimental.reset_memory_stats(group.devices[0])
    tallies = [engine.advance(cursor, 1, window) for _ in range(3)]
    seconds = waited = examples = 0.0
    while seconds < _TIMED_SECONDS and cursor.step < 2000 and not tallies[-1].diverged:
        began = time.perf_counter()
        tallies.append(engine.advance(cursor, engine.choices.updates_per_call("auto"), window))
        took = float(group.gather([time.perf_counter() - began]).max())
        engine.choices.observe(tallies[-1].updates, took)
        seconds, waited, examples = (
            seconds + took,
            waited + engine.seconds_waited(),
            examples + tallies[-1].rows,
        )

    skipped = int(sum(tally.skipped for tally in tallies))
    if skipped and (skipped == cursor.step or not engine.optimizers[0].scaler):
        findings.fault(
            "updates",
            (
                f"{skipped} of {cursor.step} were not finite. Look for NaNs in the data, or "
                "lower the learning rate"
            ),
        )
    else:
        findings.ok(
            "updates", f"{cursor.step} made, with a mean loss of {window.losses()['loss']:.4g}"
        )
    if engine.program.eval_feed:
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
    peak = f"{size(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)} peak in this process"
    if group.device_type != "CPU":
        peak += (
            f", {size(tf.config.experimental.get_memory_info(group.devices[0])['peak'])} on the "
            "first device"
        )
    findings.ok("memory", peak)
