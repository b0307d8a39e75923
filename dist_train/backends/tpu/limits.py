"""Refuses, by name and before anything is compiled, what a TPU cannot train."""

from collections.abc import Sequence

import tensorflow as tf

from dist_train.data import agreement
from dist_train.data.pipeline import InputPipeline
from dist_train.errors import UsageError
from dist_train.inspection.graphs import is_used


class TpuLimitError(UsageError):
    """A task that cannot run on a TPU. `topic` is the heading under which `check` reports it."""

    def __init__(self, topic: str, message: str) -> None:
        super().__init__(message)
        self.topic = topic


def check_data(pipeline: InputPipeline, on_pod: bool) -> None:
    format = pipeline.format
    if format.varying and (format.kept_whole or (on_pod and pipeline.source.is_per_worker)):
        shapes = ", ".join(str(format.shapes[index]) for index in format.varying)
        why = "is per_worker data" if not format.kept_whole else "has members of other lengths"
        raise TpuLimitError(
            "shapes",
            f"{pipeline.name} {why}, and its shapes vary: {shapes}. A TPU's replicas need one. Pad "
            "them to a fixed length, and mask the padding.",
        )
    if on_pod and pipeline.source.is_per_worker and pipeline.streams.calls_python():
        raise TpuLimitError(
            "callbacks",
            f"{pipeline.name} is per_worker data that calls Python, which only the first host of "
            "a pod slice can. Give it as one dataset, or use pure tf.data ops.",
        )


def check_strings(leaves: Sequence[tf.Tensor], pipeline: InputPipeline) -> None:
    """Refuses a traced pass that reads any of its strings. Others stay on the host."""
    for name, leaf in zip(agreement.member_names(pipeline.format.spec), leaves, strict=False):
        if leaf.dtype == tf.string and is_used(leaf):
            raise TpuLimitError(
                "strings",
                f"The step reads strings, which a TPU cannot: {name} of {pipeline.name}. Turn them "
                "into numbers in the data's map step, or in the first layer of a Sequential or "
                "Functional model. A TextVectorization there needs an output_sequence_length.",
            )


def check_even_shares(pipeline: InputPipeline, what: str, why: str) -> None:
    """Refuses data that could give the replicas other row counts, and so other branches.

    Args:
        what: Names the part of the step in which the replicas meet.
        why: The reason why short micro-batches are not padded.
    """
    if not pipeline.shares_evenly:
        raise TpuLimitError(
            "shapes",
            f"{what} synchronises between replicas, and short batches cannot be padded, since "
            f"{why}. So on a TPU every micro-batch of {pipeline.name} must divide evenly among the "
            f"{pipeline.group.replicas} replicas. Choose such a batch size, and leave out the "
            "examples that would make a short last batch, as drop_remainder=True does.",
        )
