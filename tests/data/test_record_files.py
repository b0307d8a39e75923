"""Streamed files: hosts read them apart, and the updates stay the same."""

import dataclasses

import datasets
import numpy as np
import pytest
import tensorflow as tf
from data.feeds import feed_of, updates
from datasets import COUNT

import dist_train as dt
from dist_train.data import batching, record_files
from dist_train.data.layout import BatchLayout
from dist_train.data.order import Order


def streamed(folder, files, split="train"):
    return dt.data.tfds(datasets.prepare(folder, files), split, cache=False)


def micro_batches(feed, layout, hosts, start):
    """The ids in each micro-batch of the rest of an epoch, when each host reads for itself."""
    source, each = feed.source.open(0, hosts), layout.replicas // hosts
    order, start = Order(0, tf.constant(1, tf.int64), True), tf.constant(start, tf.int64)
    parts = [
        batching.epoch_batches(source, feed.format, layout, range(n, n + each), order, start)
        for n in range(0, layout.replicas, each)
    ]
    return [
        sorted(
            int(n)
            for batch in update
            for ids, rows in zip(batch.leaves[0], batch.rows, strict=True)
            for n in ids[turn, : rows[turn]]
        )
        for update in zip(*parts, strict=True)
        for turn in range(layout.micro_batches)
    ]


@pytest.mark.parametrize(
    ("files", "split", "lanes", "hosts", "replicas", "size", "start"),
    [
        (8, "train", 8, 4, 4, 4, 0),
        (8, "train", 8, 2, 6, 10, 3),
        (11, "train[1:22]", 2, 4, 4, 6, 6),
    ],
)
@pytest.mark.slow
def test_hosts_that_read_apart_make_the_same_micro_batches(
    tmp_path, monkeypatch, files, split, lanes, hosts, replicas, size, start
):
    monkeypatch.setattr(record_files, "SHUFFLE_BUFFER", 2 * lanes)
    feed = feed_of(streamed(tmp_path, files, split), batch_size=size)
    assert feed.source.lanes == lanes
    epoch = np.concatenate(updates(feed, epoch=1)).tolist()
    assert sorted(epoch) == sorted(np.concatenate(updates(feed_of(feed.source, shuffle=False))))

    together = BatchLayout(size, 3, replicas)
    apart = dataclasses.replace(together, hosts=hosts)
    found = micro_batches(feed, apart, hosts, start)
    assert found == micro_batches(feed, together, 1, start)
    assert sorted(n for ids in found for n in ids) == sorted(epoch[start:])

    wanted = apart.wanted_lanes(range(replicas // hosts), lanes)
    assert sum(wanted) == lanes // min(hosts, lanes)
    order, zero = Order(0, tf.constant(1, tf.int64), True), tf.constant(0, tf.int64)
    was_read = [key != b"" for key in feed.source.keys_in_lanes(order, zero, wanted)]
    assert was_read == [wanted[n % lanes] for n in range(len(epoch))]


def test_a_run_of_format_1_keeps_its_order(tmp_path):
    feed = feed_of(streamed(tmp_path, 8), batch_size=COUNT, has_lanes=False)
    released = [3, 22, 4, 16, 1, 15, 11, 18, 10, 6, 17, 13, 5, 12, 20, 14, 8, 19, 21, 2, 0, 7, 9]
    assert updates(feed, epoch=1) == [released]
