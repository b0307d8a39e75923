"""Sources of examples. A task may also give a tuple of arrays or a `tf.data.Dataset` as is."""

from dist_train.data.sources import Source, arrays, dataset, per_worker
from dist_train.data.tfds_source import tfds
from dist_train.data.tfrecord_source import tfrecords

__all__ = ["Source", "arrays", "dataset", "per_worker", "tfds", "tfrecords"]
