"""Samples, trials and readers that stop part way leave the user's data as it was."""

import os
import random
import time

import drawn_pipelines
import keras
import numpy as np
import pytest
import tensorflow as tf
from against_keras import line, plainly, under_ours
from data.feeds import feed_of, updates
from helpers import config, scalar_task, trained, w

import dist_train as dt
from dist_train.compat import datasets
from dist_train.data import caches, looks
from dist_train.data.elements import peek
from dist_train.data.order import Order

Dataset, ROWS, NUMBER = tf.data.Dataset, 60, tf.TensorSpec([], tf.int64)


def slow(rows=None):
    """Ends in a prefetch, as every TFDS split does, whose buffer is empty most of the time."""

    def wait(number):
        time.sleep(0.002)
        return number

    rows = Dataset.range(ROWS) if rows is None else rows
    return rows.map(lambda n: tf.reshape(tf.numpy_function(wait, [n], tf.int64), [])).prefetch(2)


def captured(path):
    cached = slow().cache()
    return Dataset.range(1).flat_map(lambda _: cached)


def captured_after_a_shuffle(path):
    cached = slow().cache()
    return Dataset.range(1).shuffle(1).interleave(lambda _: cached)


CACHED = {
    "memory": lambda path: slow().cache(),
    "file": lambda path: slow().cache(path),
    "snapshot": lambda path: slow().snapshot(path),
    "captured": captured,
    "captured after a shuffle": captured_after_a_shuffle,
    "elements": lambda path: Dataset.from_tensor_slices([slow().cache()]).flat_map(lambda d: d),
    "in a function": lambda path: Dataset.range(1).flat_map(lambda _: slow().cache(path)),
    "zipped": lambda path: Dataset.zip(slow().cache(), Dataset.range(ROWS)).map(lambda n, _: n),
    "mixed": lambda path: Dataset.sample_from_datasets([slow().cache(), Dataset.range(0)], seed=1),
}


def drop_readers(source, is_look):
    """Drops iterators while their threads read, which spoils an unguarded cache most times."""
    zero = tf.constant(0, tf.int64)
    for _ in range(4):
        next(iter(source.keys(Order(0, zero, False, is_look), zero).batch(4).take(3)))


@pytest.mark.parametrize("kind", [*CACHED, "behind a generator"])
def test_a_cache_is_whole_after_a_sample_and_a_dropped_reader(kind, tmp_path):
    if kind in CACHED:
        data = CACHED[kind](str(tmp_path / "cache"))
    else:
        cached = slow().cache()
        data = Dataset.from_generator(
            lambda: cached.batch(4).take(99).unbatch(), output_signature=NUMBER
        )
    source = dt.data.dataset(data).open(0, 1)
    with looks.undone(source):
        drop_readers(source, is_look=True)
    assert set(os.listdir(tmp_path)) <= {"cache.dist-train"}  # Our claim on the file.
    if kind in CACHED:
        drop_readers(source, is_look=False)
    assert [int(n) for n in data] == list(range(ROWS))


def test_training_fills_the_users_own_cache_once():
    calls, counted = [], tf.Variable(0)

    def rows():
        calls.append("called")
        yield from range(ROWS)

    def count(number):
        counted.assign_add(1)
        return number

    data = slow(Dataset.from_generator(rows, output_signature=NUMBER).map(count)).cache()
    feed = feed_of(data, 1, 1, shuffle=False)
    assert (calls, int(counted)) == ([], 0)
    assert updates(feed) == updates(feed, 1) == np.arange(ROWS).reshape(-1, 5).tolist()
    assert len(list(data)) == ROWS and (calls, int(counted)) == (["called"], ROWS)


def test_a_large_cache_that_is_read_in_part_is_not_filled(monkeypatch):
    monkeypatch.setattr(caches, "_FILLED_BYTES", 10_000)
    read = tf.Variable(0, dtype=tf.int64)
    data = Dataset.range(10**9).map(lambda _: read.assign_add(1)).shuffle(50, seed=1).cache()
    feed = feed_of(data.take(10), 1, 1, shuffle=False)
    assert len(np.ravel(updates(feed))) == 10 and int(read) < 1000


def test_a_look_leaves_generators_and_random_layers_as_they_were():
    numbers, order, once = np.random.default_rng(0), np.arange(9), iter(range(9))
    layer = keras.layers.GaussianNoise(1.0, seed=1)

    def rows():
        numbers.shuffle(order)
        yield from order + np.random.randint(9) + random.randint(0, 9)

    def state():
        of_layer = layer.seed_generator.state.numpy().tolist()
        globally = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        return numbers.bit_generator.state, order.tolist(), of_layer, globally

    data = Dataset.from_generator(rows, output_signature=NUMBER)
    data = data.map(lambda n: layer(tf.cast(n, tf.float32), training=True))
    before = state()
    preview = peek(dt.data.dataset(data).open(0, 1), 3, "data", twice=True)
    assert state() == before and preview.first != preview.again

    data = Dataset.from_generator(lambda: once, output_signature=NUMBER)
    peek(dt.data.dataset(data).open(0, 1), 3, "data")
    assert [int(n) for n in data] == list(range(9))


def test_opening_a_generator_function_leaves_its_cache_and_its_state():
    cached, calls = slow().cache().batch(2).prefetch(ROWS), []

    def batches():
        calls.append("called")
        yield from cached

    feed_of(batches, 1, 1, batch_size=None)
    assert not calls and len(list(cached)) == ROWS // 2


class Drawing(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.numbers, self.reads = np.random.default_rng(0), 0

    def __len__(self):
        return 3

    def __getitem__(self, index):
        self.reads += 1
        return self.numbers.random((4, 1), "float32"), np.zeros((4, 1), "float32")

    def on_epoch_end(self):
        self.numbers.random()


@pytest.mark.slow
def test_a_pydataset_is_read_as_often_as_keras_reads_it(tmp_path):
    def program():
        model, data = line(), Drawing()
        model.fit(data, epochs=2, shuffle=False, verbose=0)
        return model.get_weights()[0].item(), data.reads, data.numbers.random()

    ours = under_ours(program, 1, "auto", workdir=tmp_path)
    assert ours == pytest.approx(plainly(program), rel=1e-5)


@pytest.mark.slow
def test_a_later_fit_does_not_repeat_a_generators_global_draws(tmp_path):
    def batches():
        yield np.random.rand(4, 1) + random.random(), np.zeros((4, 1))

    def program():
        data = Dataset.from_generator(batches, output_signature=(tf.TensorSpec([4, 1]),) * 2)
        models = [line(), line()]
        for model in models:
            model.fit(data, shuffle=False, verbose=0)
        return [model.get_weights()[0].item() for model in models] + [np.random.rand()]

    expected = plainly(program)
    assert under_ours(program, 1, 1) == pytest.approx(expected, rel=1e-5)
    first, second, _ = under_ours(program, 1, 1, workdir=tmp_path)
    assert first == pytest.approx(expected[0], rel=1e-5) and second != first


@pytest.mark.slow
@pytest.mark.parametrize("member", ["train_data", "eval_data"])
def test_an_epoch_that_ends_short_is_an_error(member, tmp_path):
    def cached(rows):
        return Dataset.from_tensor_slices(([1.0] * rows,) * 2).cache(str(tmp_path / "stale"))

    def task():
        return dt.Task(**vars(scalar_task([1] * 4)()) | {member: cached(20)})

    assert len(list(cached(18))) == 18
    runner = dt.Runner(task, config(1, batch_size=4, epochs=2))
    with pytest.raises(dt.UsageError, match=f"{member} should have 20 .* has only 18.*cache"):
        runner.train()
    assert runner.epoch == (member == "eval_data")


def test_a_pipeline_gets_the_rewrites_that_an_iterator_of_its_own_gets():
    def checked(number):
        with tf.control_dependencies([tf.debugging.Assert(number != 7, [number])]):
            return tf.identity(number)

    data = Dataset.range(23).map(checked).batch(6).ignore_errors()
    expected = [batch.numpy().tolist() for batch in data]
    assert len(expected) == 3
    assert updates(feed_of(data, 1, 1, batch_size=None)) == expected

    source = feed_of(Dataset.range(9999).shuffle(9).map(lambda n: n + 1)).source
    order = Order(0, tf.constant(1, tf.int64), shuffle=False)
    kinds = datasets.operations(source.keys(order, tf.constant(0, tf.int64)))
    assert "ParallelMapDatasetV2" in kinds


def test_a_mixture_that_draws_anew_has_one_order_for_each_epoch():
    parts = [Dataset.range(20), Dataset.range(20, 40)]
    data = Dataset.sample_from_datasets(
        parts, seed=1, stop_on_empty_dataset=True, rerandomize_each_iteration=True
    )
    feed = feed_of(data, shuffle=False)
    first, second = updates(feed), updates(feed, 1)
    assert first != second and updates(feed_of(data, 1, 1, shuffle=False), 1, 10) == second[2:]


@pytest.mark.slow
def test_the_order_is_checked_without_the_self_check(tmp_path):
    def data():
        rows = Dataset.from_generator(
            lambda: np.random.default_rng().permutation(24), output_signature=tf.TensorSpec([])
        )
        return rows.map(lambda x: (x, x))

    settings = config(1, batch_size=4, steps=1, workdir=tmp_path, self_check=False)
    assert "not the same each time" in trained(scalar_task(data), settings)._run._disorder


@pytest.mark.parametrize(
    "data",
    [
        lambda x: Dataset.from_tensor_slices(x).map(lambda x: (x, x, None)),
        lambda x: (x, x, None),
        lambda x: dt.data.arrays(x).map(lambda x: (x, x, None)),
    ],
)
def test_weights_of_none_are_no_weights(data):
    assert tf.nest.flatten(feed_of(data(np.float32([1, 3]))).format.spec) == [tf.TensorSpec([])] * 2


@pytest.mark.slow
def test_a_dataset_with_weights_of_none_trains():
    rows = Dataset.from_tensor_slices([[1.0], [1.0]]).map(lambda x: (x, 0 * x, None))
    assert w(trained(scalar_task(lambda: rows), config(1, batch_size=2))) == -1
    model = line()
    with dt.scope(config(2, fallback=False)):
        dt.fit(model, rows.batch(2), verbose=0)
    assert model.get_weights()[0].item() == pytest.approx(0.8)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [9, 11, 19, 26])
def test_a_drawn_pipeline_gives_the_elements_that_it_gives_under_python(seed):
    assert drawn_pipelines.outcome(seed) == "same, cut"
