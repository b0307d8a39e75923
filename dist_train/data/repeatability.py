"""Finds what a resumed run, or another worker, would read differently."""

import numpy as np
import tensorflow as tf

from dist_train.compat import draws
from dist_train.data.elements import peek
from dist_train.data.pipeline import InputPipeline
from dist_train.data.sources import DatasetSource

_STATE = {*draws.STATEFUL, "AssignVariableOp", "AssignAddVariableOp", "RngReadAndSkip"}


def warnings(pipeline: InputPipeline, reads_twice: bool) -> list[str]:
    source, name, found = pipeline.source, pipeline.name, []
    operations = pipeline.own_operations()
    disorder = None
    if isinstance(source, DatasetSource):
        operations |= source.pipeline.stateful_operations()
        disorder = source.pipeline.obstacle
        if reads_twice and not operations & _STATE and not disorder and _changes(pipeline):
            disorder = "two reads of its start gave different elements"
    if operations & _STATE:
        found.append(
            f"{name} draws from a state that is not saved, as Keras's random layers do in a map. "
            "A resumed run will draw differently. Move such layers into the model, or use the "
            "seed that dist_train.data's map gives"
        )
    if disorder:
        found.append(
            f"{name} is not the same each time: {disorder}. If its order varies, a run that is "
            "resumed in mid-epoch, or shared among workers, will repeat some examples of that "
            "epoch and miss others. Have it yield a fixed order, and leave shuffling to the run"
        )
    return found


def _changes(pipeline: InputPipeline) -> bool:
    with tf.device(pipeline.host):
        again = peek(pipeline.source, len(pipeline.first), pipeline.name).first
    before, now = (tf.nest.flatten(elements) for elements in (pipeline.first, again))
    return len(before) != len(now) or not all(
        np.array_equal(one, other, equal_nan=one.dtype.is_floating)
        for one, other in zip(before, now, strict=True)
    )
