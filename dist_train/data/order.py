"""The order of an epoch, and the seeds that go with it."""

import zlib
from typing import NamedTuple, Self

import tensorflow as tf

from dist_train.compat.tensor_types import Count

no_autograph = tf.autograph.experimental.do_not_convert


class Order(NamedTuple):
    """The order of one epoch.

    Attributes:
        is_look: Whether the read is a sample or a trial, which must leave the data as it is.
        draws_apart: As in `Plan`.
        keeps_seeded_shuffles: Whether those take their own next order, as in a script's loop.
        resumes: Whether the read may start after the epoch's first element.
    """

    seed: int
    epoch: tf.Tensor
    shuffle: bool
    is_look: bool = False
    draws_apart: bool = True
    resumes: bool = False
    keeps_seeded_shuffles: bool = False

    @classmethod
    def of_look(cls) -> Self:
        """Returns the source's own order, for a sample."""
        return cls(0, tf.constant(0, tf.int64), shuffle=False, is_look=True)

    def key(self, purpose: int, index: Count) -> tf.Tensor:
        """Returns a seed of shape [..., 2] that differs by purpose, index, epoch and run."""
        first = self.seed * 2**30 + self.epoch * 4 + purpose
        return tf.stack([first + tf.zeros_like(index, tf.int64), tf.cast(index, tf.int64)], -1)

    def permutation(self, size: Count, index: Count = 0) -> tf.Tensor:
        if not self.shuffle:
            return tf.range(tf.cast(size, tf.int32))
        draws = tf.random.stateless_uniform([size], self.key(0, index), dtype=tf.float64)
        return tf.argsort(draws, stable=True)


def seed_for(seed: int, role: str) -> int:
    """Returns the seed of data that must not repeat the training data's draws."""
    return zlib.crc32(f"{seed} {role}".encode())


def numbered(dataset: tf.data.Dataset, start: Count = 0) -> tf.data.Dataset:
    """Works as `Dataset.enumerate`, without the graph rewrite that it runs for each epoch."""
    return tf.data.Dataset.zip(tf.data.Dataset.range(start, tf.int64.max), dataset)
