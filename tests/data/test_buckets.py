"""Lengths that vary are padded to a few, for a TPU."""

import tensorflow as tf

from dist_train.data.buckets import Buckets


def test_a_short_input_is_not_padded_past_its_table_because_another_is_long():
    leaves = Buckets([0, 1], limits=[12]).padded([tf.ones([2, 30]), tf.ones([2, 10])])
    assert [leaf.shape[1] for leaf in leaves] == [32, 12]
