"""A resume gives the elements of an unbroken pass, and decodes only those where it can."""

import numpy as np
import pytest
import tensorflow as tf
from data.feeds import feed_of, updates

from dist_train.compat import internals
from dist_train.data import skipping
from dist_train.data.order import Order
from dist_train.data.user_pipeline import UserPipeline

COUNT, START = 22, 3


@pytest.fixture
def decode(tmp_path):
    """Reads a number from its own file. So a row whose file is gone fails if it is decoded."""
    for number in range(COUNT):
        (tmp_path / str(number)).write_text(str(number))

    def read(number):
        text = tf.io.read_file(tf.strings.join([f"{tmp_path}/", tf.strings.as_string(number)]))
        return tf.strings.to_number(text)

    return read


def numbers():
    return tf.data.Dataset.range(COUNT)


def unknown():
    return numbers().filter(lambda n: n != 5)


def jitter(x):
    return x + tf.random.uniform(tf.shape(x), 0, 0.5)


def reader(dataset, start, resumes, shuffle=False):
    """Returns a function that reads some elements of epoch 1 from `start` on."""
    pipeline = UserPipeline(dataset)
    is_endless = dataset.cardinality() == tf.data.INFINITE_CARDINALITY

    @tf.function(autograph=False)
    def read(epoch, first):
        internals.seed_graph(7)
        order = Order(7, epoch, shuffle, resumes=resumes)
        return pipeline.read(order, first, 6, seeks=bool(is_endless), rewrites=True)

    position = tf.constant(1, tf.int64), tf.constant(start, tf.int64)
    read.get_concrete_function(*position)
    return lambda count: [each.numpy().tolist() for each in read(*position).take(count)]


SKIPPED = {
    "map, batch": lambda f: numbers().map(f).batch(4).prefetch(1),
    "racing map, shuffle": lambda f: numbers().map(f, 2, deterministic=False).shuffle(8).batch(4),
    "draws": lambda f: unknown().shuffle(8).map(f).map(jitter).batch(2).map(jitter).batch(2, True),
    "our own shuffle": lambda f: numbers().cache().map(f).shuffle(3).map(tf.identity),
    "repeat, batch": lambda f: numbers().map(f).shuffle(8).repeat().batch(4),
}


@pytest.mark.parametrize("name", SKIPPED)
def test_a_resume_does_not_decode_the_rows_that_it_skips(name, decode, tmp_path):
    dataset, shuffle = SKIPPED[name](decode), name == "our own shuffle"
    whole = reader(dataset, 0, False, shuffle)(30)
    assert reader(dataset, START, True, shuffle)(30 - START) == whole[START:]
    for number in np.ravel(whole[:START]):
        (tmp_path / str(int(number))).unlink()
    assert reader(dataset, START, True, shuffle)(2) == whole[START : START + 2]
    with pytest.raises(tf.errors.NotFoundError):
        reader(dataset, START, False, shuffle)(2)


@pytest.mark.parametrize("drops", [False, True])
def test_endless_data_of_unknown_length_is_counted_without_decoding(drops, decode, tmp_path):
    dataset = unknown().map(decode).batch(4, drops).repeat()
    whole, start = reader(dataset, 0, False)(20), 13
    assert reader(dataset, start, True)(7) == whole[start:]
    (tmp_path / "0").unlink()
    assert reader(dataset, start, True)(1) == [whole[start]]


def is_even(n):
    return n % 2 == 0


@pytest.mark.parametrize(
    "drawn",
    [
        lambda: numbers().filter(lambda _: tf.random.uniform([]) < 0.6),
        lambda: numbers().shuffle(COUNT).take(8).filter(is_even),
        lambda: numbers().shuffle(COUNT).batch(4, True).unbatch().filter(is_even),
    ],
)
def test_endless_data_whose_passes_differ_in_length_resumes_at_its_place(drawn, decode):
    dataset = drawn().map(decode).repeat()
    whole = reader(dataset, 0, False)(90)
    assert all(reader(dataset, start, True)(9) == whole[start : start + 9] for start in (4, 47, 80))


def chosen(_=None):
    return tf.random.uniform([], seed=1)


@pytest.mark.parametrize(
    "endless",
    [
        lambda: numbers().filter(lambda _: chosen() < 0.6).repeat(),
        lambda: numbers().map(lambda n: tf.cond(n > 1, chosen, lambda: 0.0)).repeat(),
        lambda: numbers().repeat().map(lambda n: tf.cond(n > 1, chosen, lambda: 0.0)),
        lambda: numbers().flat_map(lambda _: tf.data.Dataset.range(1).map(chosen)).repeat(),
        lambda: numbers().map(chosen).shuffle(4, reshuffle_each_iteration=False).repeat(),
    ],
)
def test_endless_data_goes_on_with_the_streams_of_seeded_draws(endless):
    dataset = endless()
    whole = reader(dataset, 0, False)(60)
    assert all(reader(dataset, start, True)(9) == whole[start : start + 9] for start in (4, 47))


def test_shuffled_files_that_are_augmented_still_skip_whole_passes():
    files = numbers().shuffle(COUNT).interleave(tf.data.Dataset.range).map(lambda n: jitter(0.0))
    assert not UserPipeline(files.repeat())._length_varies(files, Order.of_look())


def test_a_pipeline_may_set_its_own_optimizations(decode):
    options = tf.data.Options()
    options.experimental_optimization.map_fusion = True
    dataset = numbers().map(lambda n: decode(n) * 0.3).shuffle(9).map(lambda x: x * 1.7)
    whole = reader(dataset.with_options(options), 0, False)(COUNT)
    assert reader(dataset.with_options(options), START, True)(COUNT) == whole[START:]


def test_a_shuffle_stays_after_a_map_that_reads_what_its_source_writes():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)

    def note(n):
        table.insert(n, n)
        return n

    dataset = numbers().map(note).map(lambda n: n + table.lookup(n + 1)).shuffle(8)
    whole = reader(dataset, 0, False)(COUNT)
    table.remove(np.arange(COUNT))
    assert reader(dataset, START, True)(COUNT) == whole[START:]


def counted(x):
    return x + 100 * counted.calls.assign_add(1.0)


def seeded(x):
    return tf.cond(x >= 0, lambda: x + tf.random.uniform([], seed=1), lambda: x)


REPLAYED = {
    "state": lambda f: numbers().map(f).map(counted).batch(4),
    "filter": lambda f: numbers().map(f).filter(lambda x: x % 3 > 0).map(tf.identity).batch(4),
    "errors": lambda f: numbers().map(lambda n: f(n * 2)).ignore_errors().batch(2),
    "cache": lambda f: numbers().map(f).cache().batch(4),
    "draws, shuffle": lambda f: numbers().map(f).map(jitter).shuffle(8).map(tf.identity).batch(4),
    "batch, shuffle": lambda f: numbers().map(f).batch(4).map(tf.identity).shuffle(3),
    "seeded branch": lambda f: numbers().map(f).map(seeded).map(tf.identity).batch(4).repeat(),
    "fixed shuffle": lambda f: numbers().map(f).shuffle(8, 1, False).batch(4),
}


@pytest.mark.parametrize("name", REPLAYED)
def test_stages_that_depend_on_the_skipped_rows_still_get_them(name, decode):
    counted.calls, found = tf.Variable(0.0), []
    dataset = REPLAYED[name](decode)
    for start in (0, START):
        counted.calls.assign(0.0)
        found.append(reader(dataset, start, start > 0)(30 - start))
    assert found[1] == found[0][START:] and found[1]


@pytest.mark.parametrize("size, moves", [(2**10, True), (2**20, False)])
def test_a_shuffle_is_not_moved_in_front_of_a_map_that_shrinks_large_elements(size, moves):
    large = tf.data.Dataset.from_tensors(tf.zeros([size])).repeat(1000)
    dataset = large.map(tf.reduce_sum).shuffle(1000)
    assert bool(skipping.shortcut(dataset, [], lambda *_: set(), lambda stage: stage)) == moves


def test_a_run_that_starts_within_an_epoch_takes_the_shortcut(decode, tmp_path):
    feed = feed_of(numbers().map(lambda n: (decode(n), 0.0)))
    whole, later = updates(feed), updates(feed, epoch=1)
    assert updates(feed, epoch=1, position=10) == later[2:] != whole[2:]
    for number in np.ravel(whole[:2]):
        (tmp_path / str(int(number))).unlink()
    assert updates(feed, position=10) == whole[2:]
