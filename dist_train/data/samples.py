"""A few of a pipeline's examples, to build a model with and to check its losses on."""

import numpy as np
import tensorflow as tf

from dist_train.data.batching import empty_like
from dist_train.data.pipeline import CHECKED_EXAMPLES, SAMPLE_SIZE, InputPipeline
from dist_train.data.sources import IndexedSource


def micro_batch(pipeline: InputPipeline, rows: int) -> tuple[tf.Tensor, ...]:
    """Returns the leaves of a micro-batch made of the first elements."""
    with tf.device(pipeline.host):
        first = pipeline.first[:SAMPLE_SIZE] or [empty_like(pipeline.format.spec)]
        return pipeline.format.sample(first, rows)


def examples(pipeline: InputPipeline) -> tuple[tf.Tensor, ...]:
    """Returns the leaves of a few examples, from all over the data where that is cheap."""
    source, first = pipeline.source, pipeline.first
    with tf.device(pipeline.host):
        if isinstance(source, IndexedSource) and not source.transforms:
            keys = np.unique(np.linspace(0, source.size - 1, CHECKED_EXAMPLES, dtype=int))
            rows = tf.nest.flatten(source.load(tf.constant(keys)))
            leaves = tuple(map(pipeline.format.narrow, rows))
        else:
            leaves = pipeline.format.joined(first) if first else micro_batch(pipeline, 1)
        return tuple(leaf[:CHECKED_EXAMPLES] for leaf in leaves)
