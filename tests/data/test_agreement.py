"""The digests by which workers compare their data. distribute/test_workers.py has real workers."""

import numpy as np
import pytest
import tensorflow as tf
from data.feeds import feed_of

from dist_train.data import agreement
from dist_train.data.delivery import Delivery, WithHostHeader


@pytest.mark.parametrize("kind", [Delivery, WithHostHeader])
def test_each_updates_digests_reach_the_host_on_any_device(kind):
    x, y = np.arange(10, dtype="float32"), np.array(list("abcdefghij"))
    feed = feed_of(tf.data.Dataset.from_tensor_slices((x, y)), 1, 1, shuffle=False)
    feed.format.compared = [0, 1]
    delivery = kind(feed.streams.group, feed.rows)
    elements = iter(delivery.wrap(feed.streams.local_dataset(0, 0), 1))
    for rows in (slice(5), slice(5, 10)):
        delivered = delivery.unwrap(next(elements))
        expected = agreement.of_update([tf.constant(x[rows]), tf.constant(y[rows])])
        assert delivered.digests.numpy().tolist() == expected.numpy().tolist()
        assert delivered.batch.digests == ()
