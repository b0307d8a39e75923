"""Puts a program's probes and optimizers together as the stages of a compiled loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dist_train import xla
from dist_train.data.feed import Feed
from dist_train.model.probe import Probe
from dist_train.model.program import Program
from dist_train.model.solo import Solo
from dist_train.step import Stage
from dist_train.update.accumulate import Accumulator
from dist_train.update.apply import Applier, Undo, evaluated
from dist_train.update.optimizer import Optimizer
from dist_train.update.sums import Packer


class Stages:
    """Makes stages for training, for evaluation and for rehearsals, on any cut of the data."""

    def __init__(self, program: Program, optimizers: Sequence[Optimizer]) -> None:
        self._program = program
        self._config = program.config
        self._group = program.group
        self._optimizers = optimizers
        self.undo = Undo(program.probes, program.workshop, program.group)

    def build(
        self, feed: Feed, probes: Sequence[Probe], jit: bool, always_full: bool
    ) -> list[Stage]:
        stages = []
        for index, (probe, optimizer) in enumerate(zip(probes, self._optimizers, strict=True)):
            packer = Packer(probe, self._config, self._group.replicas)
            applier = None
            if probe.training:
                applier = Applier(
                    probe,
                    packer,
                    optimizer,
                    self.undo,
                    self._program.workshop,
                    examples=feed.examples_per_update,
                    max_nonfinite=self._config.max_nonfinite,
                    jit=self._config.jit_compile is not False and self._group.device_type != "TPU",
                )
                applier.jit = applier.jit and (
                    optimizer.is_stock or self._compiles(applier, packer, probe)
                )
            accumulate = Accumulator(
                probe,
                feed,
                self._program.workshop,
                self._group,
                scale=applier.scale if applier else lambda: 1.0,
                packer=packer,
                seed=(self._config.seed, 2 * index + probe.training),
                jit=jit,
                always_full=always_full,
            )
            stages.append(
                Stage(accumulate, packer, applier or functools.partial(evaluated, probe, packer))
            )
        return stages

    def rehearsal(self, feed: Feed, jit: bool) -> Callable[[], None]:
        """Returns a function that accumulates the first update and throws the result away."""
        strategy = self._group.strategy
        stages = self.build(feed, self._program.probes, jit, feed.always_full(0))
        share = feed.iterator().get_next()

        @tf.function(autograph=False)
        def accumulate(share: Any, step: tf.Tensor) -> Any:
            return [
                s.accumulate.lockstep(share, step)
                if s.accumulate.in_lockstep
                else strategy.run(s.accumulate, (share, step))
                for s in stages
            ]

        commit = tf.function(lambda: strategy.run(self.undo.commit), autograph=False)

        def rehearse() -> None:
            commit()
            try:
                for buffers, _ in accumulate(share, tf.constant(0, tf.int64)):
                    np.asarray(self._group.parts(buffers[0])[0])  # Waits for the device.
            finally:
                self.undo.roll_back_all()

        return rehearse

    def _compiles(self, applier: Applier, packer: Packer, probe: Probe) -> bool:
        def apply() -> tf.Tensor:
            tables = [tf.zeros(variable.shape, variable.dtype) for _, variable in probe.sparse]
            zeros = tf.nest.map_structure(lambda s: tf.zeros(s.shape, s.dtype), packer.specs)
            with Solo(self._group.strategy, self._group.first_replica):
                return applier.apply_update(packer.pack(zeros, tf.zeros([])), tables, tf.zeros([]))

        with self._group.strategy.scope():
            return xla.objection(apply, [], self._group.devices[0]) is None
