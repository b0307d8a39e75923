"""Decides whether `Config.trim_padding` applies to training, an evaluation or a prediction."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from dist_train.compat import draws
from dist_train.compat.tensor_types import Nest
from dist_train.data import padding as paddings
from dist_train.data import samples
from dist_train.data.padding import Padding
from dist_train.data.pipeline import InputPipeline
from dist_train.engine import bucketing
from dist_train.engine.program import Program
from dist_train.errors import UsageError
from dist_train.inspection import length_proof, proof
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.inspection.decision import TRACING_ERRORS
from dist_train.inspection.length_flow import LengthPowers
from dist_train.inspection.length_proof import Untrimmable
from dist_train.inspection.levels import Level, Uncuttable
from dist_train.inspection.self_check import NO_RULE
from dist_train.model import layers
from dist_train.rewrites.positions.rewrite import is_worthwhile

_LEAST_LENGTH = 16
_LEAST_SAVING = 0.25  # Less would not repay a pass of varying shapes.


def for_training(program: Program) -> Program:
    """Returns the program with its padding trimmed, or else with the reason why it is not."""
    wish = program.options.trim_padding
    try:
        if not wish:
            raise Untrimmable("trim_padding is off")
        pipeline, analyses = _trimmed(program, program.train_pipeline, program.analyses)
    except Untrimmable as reason:
        if wish is True:
            raise UsageError(
                f"trim_padding could change the result, since {reason}. Leave it unset, or mask "
                "the padding in the model, the loss and the metrics."
            ) from None
        return dataclasses.replace(program, why_untrimmed=str(reason))
    return dataclasses.replace(program, train_pipeline=pipeline, analyses=analyses)


def for_evaluation(
    program: Program, pipeline: InputPipeline, analyses: list[GraphAnalysis]
) -> tuple[InputPipeline, list[GraphAnalysis]]:
    """Returns both trimmed, or else as they are. The weights must be whole."""
    try:
        return _trimmed(program, pipeline, analyses)
    except Untrimmable:
        return pipeline, analyses


def for_prediction(
    program: Program, pipeline: InputPipeline, call: Callable[[Sequence[tf.Tensor]], Nest]
) -> Padding | None:
    """Returns the padding that `call`'s outputs do not depend on. The weights must be whole."""

    def outputs(leaves: Sequence[tf.Tensor]) -> dict[Hashable, tuple[str, tf.Tensor]]:
        with program.objectives[0].without_statistics():
            return {n: ("an output", x) for n, x in enumerate(tf.nest.flatten(call(leaves)))}

    try:
        sample, padding = _find(pipeline)
        shown = length_proof.prove(outputs, sample, padding, program.tracker)
    except Untrimmable:
        return None
    if not (padding.length and shown.was_compared and shown.powers == LengthPowers({}, [])):
        return None
    return dataclasses.replace(padding, checks=[shown.mask_check] if shown.mask_check else [])


def _trimmed(
    program: Program, pipeline: InputPipeline, analyses: list[GraphAnalysis]
) -> tuple[InputPipeline, list[GraphAnalysis]]:
    options, (sample, padding) = program.options, _find(pipeline)
    if analyses[0].training and options.trim_padding == "auto":
        with tf.device(program.group.host):
            _check_saving(sample, padding)
    _check_program(program, pipeline, analyses)
    proven, checks, joins_lengths = [], [], pipeline.format.batched and not padding.length
    for analysis in analyses:
        compute = functools.partial(length_proof.of_terms, analysis)
        with program.tracing():
            powers, mask_check, was_compared = length_proof.prove(
                compute, sample, padding, program.tracker, joins_lengths
            )
        checks += [mask_check] if mask_check else []
        if not (was_compared or analysis.training):  # The audit compares a training pass.
            raise Untrimmable("the step draws random numbers")
        if (powers.results or powers.variables) and not padding.length:
            raise Untrimmable("the loss or a metric depends on each batch's padded length")
        if powers.results and not analysis.objective.can_adjust_terms:
            raise Untrimmable("the train_step's own loss is a mean over padded positions")
        if _gains_from_packing(program, analysis):
            with program.tracing(), draws.GlobalGenerators().in_use():
                analysis.objective.keeps_rows_apart = _keeps_rows_apart(program, analysis, sample)
        proven.append(dataclasses.replace(analysis, length_powers=powers))
    is_static = program.group.backend.compiles_steps or options.jit_compile is True
    is_static |= program.prefers_xla and options.jit_compile == "auto"
    is_bounded = options.bounds_rows or any(a.sparse and a.pads_slices for a in analyses)
    padding = dataclasses.replace(
        padding, is_static=is_static, keeps_rows=is_static or is_bounded, checks=checks
    )
    return pipeline.trimming(padding), proven


def _gains_from_packing(program: Program, analysis: GraphAnalysis) -> bool:
    """Returns whether an uncut step, which has needed no proof, should get one to be packed."""
    is_unproven = analysis.training and program.level is Level.UNCUT
    return is_unproven and is_worthwhile(analysis, program.group.backend.least_packed_work)


def _keeps_rows_apart(
    program: Program, analysis: GraphAnalysis, sample: Sequence[tf.Tensor]
) -> bool:
    try:
        proofs = [proof.prove(analysis, program.tracker, sample, each) for each in (True, False)]
    except (Uncuttable, *TRACING_ERRORS):
        return False  # The step names its batch size.
    findings = (
        finding for each in proofs for finding in (each.outputs, *each.terms, *each.variables)
    )
    return all(finding.rule != NO_RULE for finding in findings)


def _find(pipeline: InputPipeline) -> tuple[Sequence[tf.Tensor], Padding]:
    if pipeline.source.shards > 1 or pipeline.format.kept_whole:
        raise Untrimmable("the data is per_worker, or its batches cannot be cut into examples")
    if bucketing.applies(pipeline):
        raise Untrimmable("a TPU takes lengths that vary in buckets")
    sample = samples.examples(pipeline)
    if not (padding := paddings.find(sample, pipeline.specs(), pipeline.format.input_leaves)):
        raise Untrimmable("the inputs are not sequences of one padded length")
    return sample, padding


def _check_saving(sample: Sequence[tf.Tensor], padding: Padding) -> None:
    length = sample[next(iter(padding.values))].shape[1]
    if (
        length < _LEAST_LENGTH
        or np.mean(padding.real_lengths(sample)) > (1 - _LEAST_SAVING) * length
    ):
        raise Untrimmable("a sample of the data has little padding")


def _check_program(
    program: Program, pipeline: InputPipeline, analyses: Sequence[GraphAnalysis]
) -> None:
    if program.tracker.runs_eagerly:
        raise Untrimmable("the step runs eagerly")
    if program.batches_per_update > 1:
        raise Untrimmable("the optimizer's gradient_accumulation_steps scores each batch apart")
    for analysis in analyses:
        if analysis.outputs or analysis.syncs:
            raise Untrimmable("the loss needs the whole batch")
        if analysis.gathers_weights and program.group.backend.compiles_steps:
            raise Untrimmable("a TPU's replicas must gather sharded weights in the same branch")
        if analysis.objective.writes_stay:
            raise Untrimmable("the step runs as it is written, on the whole batch")
        moved = {id(variable) for variable in analysis.written}
        for path, norm in layers.batch_norms(analysis.objective.parts).items():
            if norm.built and id(norm.moving_mean.value) in moved:
                raise Untrimmable(f"the batch norm {path} depends on which examples meet in it")
