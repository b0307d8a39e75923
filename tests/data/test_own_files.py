"""A user's own data: Grain datasets, TFRecord files, and batches from Python code."""

import itertools
import shutil

import grain
import keras
import numpy as np
import pytest
import tensorflow as tf
from data.feeds import feed_of, updates
from helpers import config, scalar_task, trained, w
from processes import need
from stand_ins import gcs

import dist_train as dt
from dist_train.data import failures, record_files


def twice(n):
    return np.float32(n), np.float32(n)


def flat(feed, *place):
    return [n for update in updates(feed, *place) for n in update]


def test_a_map_dataset_keeps_grains_order_on_any_devices_and_seeks():
    read = []
    data = grain.MapDataset.range(23).shuffle(seed=1).map(lambda n: read.append(n) or twice(n))
    expected = [data[n][0] for n in range(46)]
    assert flat(feed_of(data, 1, 1)) + flat(feed_of(data, 3, 2), 1) == expected
    assert sorted(expected[:23]) == list(range(23)) and expected[:23] != expected[23:]

    feed = feed_of(data.repeat())
    read.clear()
    late = next(iter(feed.streams.local_dataset(0, 23 * 10**6)))
    assert late.leaves[0][0, 0] == data[23 * 10**6][0] and len(read) < 40


def test_an_iter_dataset_resumes_on_another_layout_without_replaying(tmp_path):
    read = []

    def data():
        numbers = grain.MapDataset.range(2000).map(lambda n: read.append(n) or n)
        kept = numbers.filter(lambda n: n % 2).map(twice)
        return kept.to_iter_dataset(grain.ReadOptions(0, 0))

    settings = {"batch_size": 100, "workdir": tmp_path, "self_check": False}
    dt.Runner(scalar_task(data), config(2, 2, **settings)).train(steps=7)
    read.clear()
    resumed = trained(scalar_task(data), config(1, **settings))
    assert (resumed.step, w(resumed)) == (10, -(1000**2) / 100)
    assert not set(read) & set(range(100, 1200))


def test_an_iter_dataset_is_shuffled_anew_in_each_epoch_and_seeks_there():
    shuffled = grain.MapDataset.range(300).shuffle(seed=1).map(twice)
    feed, expected = feed_of(shuffled.to_iter_dataset(), 1, 1), [shuffled[n][0] for n in range(600)]
    assert flat(feed) + flat(feed, 1) == expected
    resumed = feed_of(shuffled.to_iter_dataset(), 1, 1)
    resumed.source.set_state(feed.source.get_state(1, 200))
    assert flat(resumed, 1, 200) == expected[500:]


@pytest.mark.parametrize("prepare", [lambda data: data, lambda data: data.to_iter_dataset()])
def test_grains_last_batch_may_be_short(prepare):
    data = prepare(grain.MapDataset.range(70).map(twice)).batch(8)
    expected = [list(range(first, min(first + 8, 70))) for first in range(0, 70, 8)]
    assert updates(feed_of(data, 2, 1, batch_size=None)) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.filter(lambda pair: pair[0] != 15), "no element 15.*to_iter_dataset"),
        (lambda data: data.map(lambda p: (np.ones(2), p[1]) if p[0] == 15 else p), r"shape \(2,\)"),
    ],
)
def test_an_element_that_cannot_be_batched_is_explained(change, message):
    task = scalar_task(lambda: change(grain.MapDataset.range(20).map(twice)))
    with pytest.raises(dt.UsageError, match=message):
        trained(task, config(1, batch_size=4))


@pytest.fixture
def shards(tmp_path, monkeypatch):
    """Four files of unequal sizes, which hold the numbers below 46."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    numbers, paths = itertools.count(), [tmp_path / f"a-0000{n}-of-00004" for n in range(4)]
    for path, count in zip(paths, (10, 3, 20, 13), strict=True):
        with tf.io.TFRecordWriter(str(path)) as writer:
            for n in itertools.islice(numbers, count):
                writer.write(f"{n:4}")
    return paths


def numbers_in(shards):
    return dt.data.tfrecords(shards[0].parent / "a-*", lambda r: (tf.strings.to_number(r),) * 2)


def test_tfrecords_have_one_order_on_any_devices_from_any_position(shards):
    order = flat(feed_of(numbers_in(shards), 1, 1), 1)
    assert sorted(order) == list(range(46)) != order
    assert flat(feed_of(numbers_in(shards), 3, 2), 1, 25) == order[25:]


@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-7]), "damaged or truncated"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"  30", b"  31")), "damaged"),
        (lambda path: path.write_bytes(b""), "no records|has 0 records"),
    ],
)
def test_a_bad_file_is_named(shards, when, spoil, message):
    def task():
        source = numbers_in(shards) if when == "during" else None
        spoil(shards[2])
        return scalar_task(lambda: source or numbers_in(shards))()

    with pytest.raises(dt.UsageError, match=rf"a-00002-of-00004 .*({message})"):
        trained(task, config(1, batch_size=8))


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_a_compressed_file_is_refused_wherever_it_is_cut(compression, tmp_path):
    path = tmp_path / "records"
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for number in range(8):
            writer.write(f"{number}")
    whole = path.read_bytes()
    assert record_files.count_records(str(path), compression) == 8
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(dt.UsageError, match="damaged or truncated"):
            record_files.count_records(str(path), compression)


@pytest.mark.parametrize("cache", [True, False])
def test_a_tfds_file_that_has_lost_whole_records_is_named(prepared, cache, tmp_path):
    path = sorted(shutil.copytree(prepared["tfrecord"], tmp_path / "copy").glob("*.tfrecord*"))[3]
    records = list(tf.data.TFRecordDataset(str(path)).as_numpy_iterator())
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records[:-1]:
            writer.write(record)
    message = f"{path.name} has {len(records) - 1} records"
    with pytest.raises(dt.UsageError, match=message), failures.explained():
        updates(feed_of(dt.data.tfds(path.parent, cache=cache)))


def test_a_task_takes_a_pydataset_and_a_generator_function():
    class Halving(keras.utils.PyDataset):
        value = 16.0

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return twice([self.value] * 2)

        def on_epoch_end(self):  # As in Keras, it also comes before the first epoch.
            self.value /= 2

    def batches():
        yield from (twice([n, n]) for n in (1, 2))

    assert w(trained(scalar_task(Halving), config(1, epochs=2))) == -2 * (8 + 4)
    assert w(trained(scalar_task(lambda: batches), config(1, epochs=2))) == -2 * (1 + 2)
    with pytest.raises(dt.UsageError, match="Give the generator's function"):
        trained(scalar_task(batches), config(1))


def test_tfds_without_a_network_says_so_within_a_few_retries(tmp_path):
    need(gcs.is_isolated(), "a network of its own: run it under unshare --net")
    with pytest.raises(dt.UsageError, match="could not download fashion_mnist"):
        dt.data.tfds("fashion_mnist", data_dir=tmp_path)
