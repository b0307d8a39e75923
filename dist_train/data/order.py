"""The order of an epoch, and the seeds that go with it."""

from typing import Any, NamedTuple, Self

import tensorflow as tf

plain = tf.autograph.experimental.do_not_convert


class Order(NamedTuple):
    """The order of one epoch."""

    seed: int
    epoch: tf.Tensor
    shuffle: bool

    @classmethod
    def plain(cls) -> Self:
        """The source's own order."""
        return cls(0, tf.constant(0, tf.int64), shuffle=False)

    def key(self, purpose: int, index: Any) -> tf.Tensor:
        """A stateless seed that is different for every purpose, index, epoch and run seed."""
        first = self.seed * 2**30 + self.epoch * 4 + purpose
        return tf.stack([first + tf.zeros_like(index, tf.int64), tf.cast(index, tf.int64)], -1)

    def permutation(self, size: Any, index: Any = 0) -> tf.Tensor:
        if not self.shuffle:
            return tf.range(tf.cast(size, tf.int32))
        draws = tf.random.stateless_uniform([size], self.key(0, index), dtype=tf.float64)
        return tf.argsort(draws, stable=True)


def numbered(dataset: tf.data.Dataset, start: Any = 0) -> tf.data.Dataset:
    """`Dataset.enumerate`, without the graph rewrite that it would run at each epoch's start."""
    return tf.data.Dataset.zip(tf.data.Dataset.range(start, tf.int64.max), dataset)
