"""Draws for which the user has chosen no seed are independent, and the same in each run."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_keras import ZEROS, assert_alike, fitted, line, plainly, under_ours
from helpers import config

import dist_train as dt
from dist_train.compat import internals, keyed_draws
from dist_train.data import sources
from dist_train.data.order import Order
from dist_train.fitting import script

Dataset = tf.data.Dataset


@pytest.fixture(autouse=True)
def default_seed():
    keyed_draws.seed_by_default(0)
    yield
    keras.utils.set_random_seed(0)


def draw(_=None):
    return tf.random.uniform([])


def in_a_branch(number):
    return tf.cond(number >= 0, draw, lambda: 0.0)


def in_a_loop(_):
    return tf.map_fn(draw, tf.zeros([3]))


def crop(_):
    size, boxes = [10**4, 10**4, 3], tf.zeros([1, 0, 4])
    begin, size, _ = tf.image.sample_distorted_bounding_box(
        size, boxes, use_image_if_no_bounding_boxes=True
    )
    return begin[0] * 10**4 + size[1]


def twice():
    views = Dataset.range(3).map(draw)
    return Dataset.zip(views, views)


def holding(inner, function=tf.identity):
    return Dataset.range(2).flat_map(lambda _: inner.map(function))


def some(rows):
    return rows.map(lambda n: 2.0 ** tf.cast(n, tf.float32)).batch(99).map(tf.reduce_sum)


INDEPENDENT = {
    "branch": lambda: Dataset.range(3).map(in_a_branch),
    "loop": lambda: Dataset.range(3).map(in_a_loop),
    "two maps": lambda: Dataset.range(3).map(draw).map(lambda x: (x, draw())),
    "two views": twice,
    "crop": lambda: Dataset.range(3).map(crop),
    "inner crop": lambda: Dataset.range(2).flat_map(lambda _: Dataset.range(2).map(crop)),
    "repeat": lambda: Dataset.range(2).map(draw).repeat(3),
    "mixture": lambda: Dataset.sample_from_datasets(
        [Dataset.range(2).map(draw).repeat() for _ in range(2)]
    ).take(9),
    "filter": lambda: some(Dataset.range(20).filter(lambda _: draw() < 0.5)).repeat(2),
    "inner shuffle": lambda: Dataset.range(2).flat_map(
        lambda _: some(Dataset.range(20).shuffle(20).take(9))
    ),
    "sampler": lambda: Dataset.range(3).map(
        lambda _: tf.random.uniform_candidate_sampler([[0]], 1, 1, True, 10**6)[0]
    ),
    "scan": lambda: Dataset.range(3).scan(0.0, lambda state, _: (state, draw())),
    "inner filter": lambda: Dataset.range(2).flat_map(
        lambda _: some(Dataset.range(20).filter(lambda _: draw() < 0.5))
    ),
    "captured": lambda: holding(Dataset.range(2).map(draw)),
    "datasets as elements": lambda: Dataset.from_tensor_slices(
        [Dataset.range(2).map(draw) for _ in range(2)]
    ).flat_map(lambda each: each),
    "hidden cache": lambda: holding(Dataset.range(2).prefetch(1).cache(), draw),
    "fixed shuffle": lambda: Dataset.range(2).map(draw).shuffle(2, reshuffle_each_iteration=False),
    "windows": lambda: Dataset.range(40).group_by_window(
        lambda n: n % 2, lambda _, rows: some(rows.map(lambda n: n // 2).shuffle(20).take(9)), 20
    ),
    "one shuffle twice": lambda: Dataset.zip(*[some(Dataset.range(20).shuffle(20).take(9))] * 2),
    "inner map": lambda: Dataset.range(2).interleave(
        lambda n: Dataset.range(2).map(lambda m: in_a_branch(m + n)).repeat(2),
        num_parallel_calls=2,
    ),
}


def values(dataset):
    return [float(x) for each in dataset for leaf in tf.nest.flatten(each) for x in np.ravel(leaf)]


def epochs(dataset):
    source, zero = sources.dataset(dataset).open(0, 1), tf.constant(0, tf.int64)
    assert not source.pipeline.obstacle

    @tf.function(autograph=False)
    def read(epoch):
        internals.seed_graph(1)
        return source.keys(Order(0, tf.cast(epoch, tf.int64), False), zero)

    return [values(read(n if source.needs_constant_epoch else zero + n)) for n in range(2)]


@pytest.mark.parametrize("kind", INDEPENDENT)
def test_no_draw_comes_twice_and_another_run_agrees(kind):
    first, second = epochs(INDEPENDENT[kind]())
    assert len(set(first + second)) == len(first + second) >= 4
    keyed_draws.seed_by_default(0)
    assert epochs(INDEPENDENT[kind]()) == [first, second]


def test_draws_that_the_user_has_paired_stay_paired():
    def seeded():
        return Dataset.range(3).map(lambda _: tf.random.uniform([], seed=1))

    for other in (seeded(), seeded().cache()):
        for epoch in epochs(Dataset.zip(seeded(), other)):
            assert epoch[::2] == epoch[1::2]
    keras.utils.set_random_seed(0)  # Under the script's own seed, TensorFlow pairs these too.
    for epoch in epochs(INDEPENDENT["two maps"]()):
        assert epoch[::2] == epoch[1::2]


def test_a_seeded_filter_keeps_its_split():
    first, second = epochs(Dataset.range(20).filter(lambda _: tf.random.uniform([], seed=1) < 0.5))
    assert first == second


def test_two_maps_before_a_cache_draw_apart_whoever_fills_it():
    first, second = epochs(INDEPENDENT["two maps"]().cache())
    assert first == second and len(set(first)) == 6
    keyed_draws.seed_by_default(0)
    with script.routed(config(1)):
        assert values(INDEPENDENT["two maps"]().cache()) == first


def test_two_datasets_fill_their_caches_with_other_draws():
    def pair():
        keyed_draws.seed_by_default(0)
        return [Dataset.range(3).map(draw).cache() for _ in range(2)]

    found = [epochs(each)[0] for each in pair()]
    assert len(set(found[0] + found[1])) == 6
    with script.routed(config(1)):
        assert [values(each) for each in pair()] == found


@pytest.mark.parametrize(
    "kept", [Dataset.cache, lambda d: d.shuffle(3, reshuffle_each_iteration=False)]
)
def test_two_uses_of_one_map_draw_apart_before_a_stage_that_keeps_its_order(kept):
    assert len(set(epochs(kept(twice()))[0])) == 6


def test_seeded_shuffles_give_the_orders_that_they_give_under_python():
    def passes():
        shuffled = [Dataset.range(8, output_type=tf.float32).shuffle(8, seed=1) for _ in range(2)]
        noisy = Dataset.range(8).map(lambda n: tf.cast(n, tf.float32) + draw() / 2).shuffle(8, 1)
        found = *shuffled[:1], shuffled[1].map(lambda n: n + draw() / 2), noisy
        return [list(map(int, values(each))) for each in found for _ in range(2)]

    tf.random.set_seed(None)
    expected = passes()
    keyed_draws.seed_by_default(0)
    with script.routed(config(1)):
        assert passes() == expected


def test_a_scripts_own_strategy_draws_anew_in_each_epoch():
    with script.routed(config(1)):
        strategy, data = tf.distribute.MirroredStrategy(["/CPU:0"]), Dataset.range(4).map(draw)
        whole = strategy.experimental_distribute_dataset(data.batch(2))
        made = strategy.distribute_datasets_from_function(lambda _: data.batch(2))
        assert len({value for each in [whole, made] * 2 for value in values(each)}) == 16


def test_a_look_leaves_nothing_in_a_table():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def visits(number):
        count = table.lookup(number)
        table.insert(number, count + 1)
        return count

    with script.routed(config(1)):
        history, _ = fitted(line(), pairs(Dataset.range(4).map(visits)), epochs=1)
    assert history["loss"] == [0]


def test_a_captured_draw_with_the_seed_0_is_the_users():
    first, second = epochs(holding(Dataset.range(2).map(lambda _: tf.random.uniform([], seed=0))))
    assert first == second


def test_a_split_by_seeded_draws_holds():
    marked = Dataset.range(20).map(lambda n: (n, tf.random.uniform([], seed=3) < 0.5))
    training = marked.filter(lambda _, is_in: is_in).map(lambda n, _: n)
    assert epochs(training) == [values(training)] * 2
    augmented = (
        Dataset.range(2).filter(lambda n: n >= 0).map(lambda _: tf.random.uniform([], seed=3))
    )
    first, second = epochs(augmented)
    assert first != second


def pairs(dataset):
    return dataset.map(lambda x: (tf.cast(x, tf.float32)[None], [0.0])).batch(2)


def test_fit_keeps_seeded_draws_and_leaves_shuffles_where_keras_does():
    def program():
        drawn = pairs(Dataset.range(4).map(lambda _: tf.random.uniform([], seed=3)))
        shuffled, other = (pairs(Dataset.range(8).shuffle(8, seed)) for seed in (1, 2))
        _, weights = fitted(line(), drawn, validation_data=shuffled)
        fitted(line(), other.filter(lambda x, y: True))
        return weights, values(shuffled), values(other)

    assert_alike(under_ours(program, 1, 1), plainly(program))


class Noise(keras.utils.PyDataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return np.random.rand(2, 1), np.zeros((2, 1))


@pytest.mark.parametrize("make", [Noise, lambda: pairs(INDEPENDENT["scan"]())])
def test_validation_data_of_fit_draws_anew(make):
    with script.routed(config(1)):
        history, _ = fitted(line(), ZEROS, ZEROS, validation_data=make(), epochs=3)
    assert len(set(history["val_loss"])) == 3


@pytest.mark.parametrize("kind", ["repeat", "one shuffle twice", "scan"])
@pytest.mark.parametrize("is_argument", [False, True])
def test_a_traced_loop_and_reduce_draw_anew(kind, is_argument):
    def add(total, each):
        return total + tf.nest.flatten(each)[0]

    def totals():
        keyed_draws.seed_by_default(0)
        closed_over = INDEPENDENT[kind]()
        arguments = [closed_over] if is_argument else []

        @tf.function
        def two_passes(*given):
            data, found = given[0] if given else closed_over, tf.TensorArray(tf.float32, 2)
            for number in tf.range(2):
                total = 0.0
                for each in data:
                    total = add(total, each)
                found = found.write(number, total)
            return found.stack(), data.cardinality()

        with script.routed(config(1)):
            (first, length), (second, _) = two_passes(*arguments), two_passes(*arguments)
            assert length == closed_over.cardinality()
            reduced = [closed_over.reduce(0.0, add) for _ in range(2)]
        return values([first, second, reduced])

    found = totals()
    assert len(set(found)) == 6 and totals() == found


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_scripts_own_seed_decides_its_order_and_its_loaders_draws(is_stored, tmp_path):
    def weights(seed):
        with script.routed(config(1, shuffle=True, workdir=tmp_path if is_stored else None)):
            keras.utils.set_random_seed(seed)
            x = np.linspace(0, 2, 8)[:, None]
            shuffled = fitted(line(), x, x**2, batch_size=2, shuffle=True)
            return np.ravel([shuffled[1], fitted(line(), Noise())[1]])

    first = weights(1)
    assert all(first != weights(2)) and all(first == weights(1))


def test_a_scripts_own_loop_draws_anew():
    def passes():
        with script.routed(config(1)):
            data = Dataset.range(3).map(in_a_branch).batch(2)
            return values(data) + values(data.as_numpy_iterator())

    found = passes()
    assert len(set(found)) == 6
    assert passes() == found


def test_a_task_draws_anew_in_a_branch():
    seen = []

    def task():
        def example(number):
            x = tf.numpy_function(lambda x: seen.append(x) or x, [in_a_branch(number)], tf.float32)
            return tf.reshape(x, [1]), [0.0]

        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        data = Dataset.range(4).map(example)
        return dt.Task(model=model, optimizer=keras.optimizers.SGD(), loss="mse", train_data=data)

    keras.utils.set_random_seed(0)
    dt.Runner(task, config(1, batch_size=4, epochs=3)).train()
    assert len(set(seen)) >= 12


def test_a_stored_call_is_known_by_the_same_draws_as_in_format_3(tmp_path):
    """There, the seed that `run` sets counted as the script's own."""

    def stored(seed, workdir):
        seed(0)
        data = Dataset.range(8).map(lambda _: (draw()[None], [0.0])).batch(4)
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        with dt.scope(config(1, workdir=workdir)):
            dt.fit(model, data, verbose=0)
        identity = json.loads((workdir / "fit-001/call.json").read_text())["identity"]
        return identity["digests"]["the first batches of the data"]

    assert stored(keras.utils.set_random_seed, tmp_path / "a") == stored(
        script.seed, tmp_path / "b"
    )
