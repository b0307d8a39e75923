"""What each kind of source feeds the replicas, and in what order."""

import numpy as np
import pytest
import tensorflow as tf
from data.feeds import feed_of, updates
from datasets import COUNT
from helpers import config, regression, scalar_task, trained, w

import dist_train as dt
from dist_train.data import record_files


@pytest.fixture(
    params=["arrays", "mapped", "dataset", "generator", "cached", "streamed", "array_record"]
)
def data(request, prepared, monkeypatch):
    # Small enough that the stream has several windows and several groups of files.
    monkeypatch.setattr(record_files, "SHUFFLE_BUFFER", 6)
    monkeypatch.setattr(record_files, "_FILES_AT_ONCE", 2)
    ids = np.arange(COUNT)
    return {
        "arrays": lambda: (ids, ids),
        "mapped": lambda: dt.data.arrays(ids - 1).map(lambda n: (n + 1, n)),
        "dataset": lambda: tf.data.Dataset.from_tensor_slices((ids, ids)),
        "generator": lambda: tf.data.Dataset.from_generator(
            lambda: zip(ids, ids, strict=True), output_signature=(tf.TensorSpec([], tf.int64),) * 2
        ),
        "cached": lambda: dt.data.tfds(prepared["tfrecord"]),
        "streamed": lambda: dt.data.tfds(prepared["tfrecord"], cache=False),
        "array_record": lambda: dt.data.tfds(prepared["array_record"]),
    }[request.param]()


@pytest.mark.slow
@pytest.mark.sampled(2)
def test_order_is_a_function_of_seed_epoch_and_position(data):
    feed = feed_of(data)
    first, second = updates(feed), updates(feed, epoch=1)
    for epoch in (first, second):
        assert list(map(len, epoch)) == [5, 5, 5, 5, 3]
        assert sorted(np.concatenate(epoch)) == list(range(COUNT))
    assert first != second
    assert updates(feed_of(data, seed=1)) != first
    tf.random.set_seed(99)
    other_layout = feed_of(data, replicas=3, k=4)
    for done in range(5):
        assert updates(other_layout, epoch=1, position=5 * done) == second[done:]


def test_augmentation_seeds_differ_by_example_and_epoch_but_not_by_layout():
    source = dt.data.arrays(np.zeros(COUNT)).map(
        lambda x, seed: tf.random.stateless_uniform([], seed)
    )
    feed = feed_of(source)
    first = updates(feed)
    assert len({*np.concatenate(first), *np.concatenate(updates(feed, epoch=1))}) == 2 * COUNT
    assert updates(feed_of(source, replicas=1, k=1), position=10) == first[2:]


def test_a_list_within_a_mapped_element_is_one_tensor():
    source = dt.data.arrays(np.arange(2)).map(lambda n: ({"pair": [n, n + 5]}, [0.5]))
    assert updates(feed_of(source, shuffle=False)) == [[[0, 5], [1, 6]]]


def test_tfds_by_name_with_slices_and_features(prepared):
    root = prepared["tfrecord"].removesuffix("/numbers/1.0.0")
    features = ({"picture": "image"}, "more/twice")
    halves = [
        feed_of(dt.data.tfds("numbers", split, features=features, data_dir=root))
        for split in ("train[:10]", "train[10:]")
    ]
    assert halves[0].format.spec[0]["picture"].shape == (2, 2, 1)
    values = [np.concatenate(updates(feed, leaf=1)) for feed in halves]
    assert len(values[0]) == 10
    assert sorted(np.concatenate(values)) == list(range(0, 2 * COUNT, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "fashion_mnst"}, "Did you mean 'fashion_mnist'"),
        ({"name": "someone:else"}, "no dataset 'someone'"),
        ({"name": "/no/such/folder"}, "dataset_info.json"),
        ({"split": "tset"}, "no split 'tset'"),
        ({"features": ("id", "lable")}, "no feature 'lable'"),
    ],
)
def test_tfds_mistakes_are_named(prepared, arguments, message):
    with pytest.raises(dt.UsageError, match=message):
        dt.data.tfds(**{"name": prepared["tfrecord"]} | arguments)


def test_infinite_data_trains_for_steps_and_finite_data_repeats_to_fill_them():
    def endless():
        return tf.data.Dataset.from_tensors((1.0, 1.0)).repeat()

    assert w(trained(scalar_task(endless), config(batch_size=4, steps=7))) == -7
    runner = trained(scalar_task([1, 1, 4]), config(batch_size=2, steps=5))
    assert (w(runner), runner.epoch) == (-11, 2)


def slices(*shapes):
    return tf.data.Dataset.from_tensor_slices(
        tuple(np.ones((8, *shape), "float32") for shape in shapes)
    )


def test_an_explicit_word_settles_whether_data_is_batched():
    task = scalar_task(lambda: dt.data.dataset(slices((), ()).batch(2), batched=False))
    assert trained(task, config(batch_size=2)).step == 2


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (lambda: (np.ones((0, 3)), np.ones((0, 2))), {}, "is empty"),
        (lambda: slices((3,), (2,)).filter(lambda *_: False), {}, "is empty"),
        (lambda: (np.ones((5, 3)), np.ones((4, 2))), {}, r"lengths are \[5, 4\]"),
        (lambda: ([[1], [1, 2]], [1, 2]), {}, "not a rectangular array"),
        (lambda: slices((3,), (2,)).batch(2).prefetch(1), {}, "batched already"),
        (lambda: slices((3,), (2,)), {"batch_size": None}, "needs a batch size"),
        (lambda: slices((2,), (2,)), {"batch_size": None}, "needs a batch size"),
        (lambda: (np.ones((5, 3)), np.ones((5, 2))), {"batch_size": None}, "needs a batch size"),
        (lambda: slices((3,), (2,)).repeat(), {"epochs": 2}, "never ends"),
        (lambda: slices((3,), (2,)).repeat(), {}, "never ends"),
        (lambda: slices((3,), (2,)).map(lambda x, y: {"x": x}), {}, r"must be a tuple \(x, y\)"),
        (lambda: (n for n in range(3)), {}, "from_generator"),
        (
            lambda: (
                slices((3,), (2,))
                .ragged_batch(2)
                .map(lambda x, y: (tf.RaggedTensor.from_tensor(x), y))
            ),
            {"batch_size": None},
            "Ragged",
        ),
    ],
)
def test_bad_data_is_named(data, settings, message):
    def task():
        return dt.Task(**vars(regression()) | {"train_data": data()})

    with pytest.raises(dt.UsageError, match=message):
        trained(task, config(**{"batch_size": 4} | settings))


def test_a_generator_that_cannot_restart_is_named():
    once = iter([(1.0, 1.0)] * 9)
    task = scalar_task(
        lambda: tf.data.Dataset.from_generator(
            lambda: once, output_signature=(tf.TensorSpec([]),) * 2
        )
    )
    with pytest.raises(dt.UsageError, match="start afresh"):
        trained(task, config(batch_size=4, epochs=3))
