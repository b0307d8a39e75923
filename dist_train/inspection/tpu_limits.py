"""Refuses, by name and before anything is compiled, what a TPU cannot train."""

import numpy as np
import tensorflow as tf

from dist_train.data.pipeline import InputPipeline
from dist_train.errors import UsageError
from dist_train.inspection.analysis import GraphAnalysis


class TpuLimitError(UsageError):
    """A task that cannot run on a TPU. `topic` is the heading under which `check` reports it."""

    def __init__(self, topic: str, message: str) -> None:
        super().__init__(message)
        self.topic = topic


def check_data(pipeline: InputPipeline, on_pod: bool) -> None:
    specs = tf.nest.flatten(pipeline.format.spec)
    if any(spec.dtype == tf.string for spec in specs):
        raise TpuLimitError(
            "strings",
            f"{pipeline.name} holds strings, which a TPU cannot take. Turn them into numbers in "
            "its map step.",
        )
    if pipeline.format.varying:
        shapes = ", ".join(str(specs[index].shape) for index in pipeline.format.varying)
        raise TpuLimitError(
            "shapes",
            f"{pipeline.name} has dynamic shapes, which a TPU cannot take: {shapes}. Pad them to "
            "a fixed length, and mask the padding.",
        )
    if on_pod and pipeline.streams.calls_python():
        raise TpuLimitError(
            "callbacks",
            f"{pipeline.name} calls Python, which the hosts of a pod slice cannot. Use TFDS's "
            "tfrecord format or pure tf.data ops.",
        )


def check_epoch(analysis: GraphAnalysis, pipeline: InputPipeline) -> None:
    """Checks an epoch's last update before training, where the data's size is known."""
    if (last := pipeline.last_row_counts()) is not None:
        check_row_counts(analysis, last)


def check_row_counts(analysis: GraphAnalysis, row_counts: np.ndarray) -> None:
    """Refuses uneven row counts if replicas must meet, since they would take other branches."""
    if (analysis.syncs or analysis.pooled) and (row_counts != row_counts[0]).any():
        what = "The model" if analysis.syncs else "Batch norm"
        or_else = "" if analysis.syncs else " Or set micro_batch_size, or batch_norm=local."
        raise TpuLimitError(
            "shapes",
            f"{what} synchronises between replicas, so on a TPU every micro-batch must divide "
            f"evenly among the {len(row_counts)} of them, and an update of {row_counts.sum()} "
            f"examples does not. Change batch_size, or drop the epoch's last examples.{or_else}",
        )
