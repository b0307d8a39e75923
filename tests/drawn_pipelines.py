"""Draws a script with a `tf.data` pipeline from a seed, and compares what it reads under ours.

The model only counts the examples that it is trained on and validated on. Afterwards the script
reads its datasets again. All of that must be as under plain Python: in the same order where the
script has fixed one, as a multiset where it shuffles anew, and by its size where a shuffle also
chooses the examples.
"""

import collections
import contextlib
import copy
import functools
import gc
import io
import pathlib
import random
import tempfile
import time
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from against_keras import level_of, plainly, under_ours

Dataset, AUTOTUNE = tf.data.Dataset, tf.data.AUTOTUNE
IDS = 256
ORDER, MULTISET, SIZE = range(3)  # How much of a read is promised.
SCALAR = tf.TensorSpec([], tf.int64)


class Lookup(keras.Layer):
    def __init__(self):
        super().__init__()
        self.w = self.add_weight(shape=(IDS,), initializer="zeros")

    def call(self, ids):
        return tf.reduce_sum(tf.one_hot(ids, IDS) * self.w, -1)


class Raising(keras.losses.Loss):
    def call(self, ids, output):
        return -output


class IdSum(keras.metrics.Sum):
    def update_state(self, ids, output, sample_weight=None):
        super().update_state(tf.cast(ids, tf.float32) ** 2)


def counting_model():
    """SGD raises the weight of an id by its rate, each time that the id is trained on."""
    model = keras.Sequential([keras.Input((), dtype="int64"), Lookup()])
    model.compile(keras.optimizers.SGD(1.0), Raising(reduction="sum"), metrics=[IdSum(name="ids")])
    return model


@functools.cache
def prepared():
    import datasets
    import tensorflow_datasets as tfds

    folder = tempfile.TemporaryDirectory()
    with contextlib.redirect_stdout(None):
        return folder, tfds.builder_from_directory(datasets.prepare(folder.name, files=3))


def slowly(number):
    time.sleep(0.002)
    return number


class Pipeline:
    """A dataset of ids under construction.

    Attributes:
        promise: How much of a read is the same under `python` and under ours.
        calls: What the script's own Python code has noted.
    """

    def __init__(self, draw, folder, first):
        self.draw, self.folder, self.promise, self.calls = draw, folder, ORDER, []
        self.ids = first + np.arange(draw.randint(18, 40))
        self.files, self.story, self.captured = 0, [], []
        self.data = self.tell(draw.choice(SOURCES))(self)

    def tell(self, step):
        self.story.append(step.__name__)
        return step

    def path(self):
        self.files += 1
        return str(self.folder / f"{self.ids[0]}-{self.files}")

    def slices(self):
        return Dataset.from_tensor_slices(self.ids)

    def generator(self):
        def numbers():
            self.calls.append("called")
            yield from self.ids

        return Dataset.from_generator(numbers, output_signature=SCALAR)

    def generator_with_a_state(self):
        numbers = np.random.default_rng(0)
        return Dataset.from_generator(
            lambda: numbers.permutation(self.ids), output_signature=SCALAR
        )

    def generator_with_a_deque(self):
        turns = collections.deque(range(999))
        return Dataset.from_generator(
            lambda: np.roll(self.ids, turns.popleft()), output_signature=SCALAR
        )

    def cache_behind_a_generator(self):
        cached = self.slowed(self.slices()).prefetch(2).cache()
        return Dataset.from_generator(cached.as_numpy_iterator, output_signature=SCALAR)

    def records(self):
        names = [self.path() for _ in range(3)]
        for name, part in zip(names, np.array_split(self.ids, 3), strict=True):
            with tf.io.TFRecordWriter(name, "GZIP") as writer:
                for number in part:
                    writer.write(str(number))

        def read(name):
            return tf.data.TFRecordDataset(name, "GZIP").prefetch(1)

        lines = Dataset.from_tensor_slices(names).interleave(read, 2, num_parallel_calls=2)
        return lines.map(lambda line: tf.strings.to_number(line, tf.int64))

    def split(self):
        name = self.draw.choice(["train", "train[:80%]", "train[3:]", "train[:9]+train[-9:]"])
        first = int(self.ids[0])
        return prepared()[1].as_dataset(name).map(lambda example: example["id"] + first)

    def slowed(self, data):
        def slow(number):
            return tf.ensure_shape(tf.numpy_function(slowly, [number], tf.int64), [])

        return data.map(slow, num_parallel_calls=self.draw.choice([None, None, 2]))

    def slow_map(self):
        return self.slowed(self.data)

    def parallel_map(self):
        return self.data.map(lambda n: n + 0, num_parallel_calls=AUTOTUNE)

    def idle_draws(self):
        def drawing(n):
            return tf.cond(n > 3, lambda: n + tf.random.uniform([], 0, 1, tf.int64), lambda: n)

        return self.data.map(drawing).filter(lambda _: tf.random.uniform([]) < 1)

    def filter(self):
        return self.data.filter(lambda n: n % 7 != 3)

    def prefetch(self):
        return self.data.prefetch(self.draw.choice([1, 4, AUTOTUNE]))

    def reshuffle(self):
        self.promise = max(self.promise, MULTISET)
        return self.data.shuffle(self.draw.choice([5, 100]), self.draw.choice([None, 3]))

    def fixed_shuffle(self):
        return self.data.shuffle(100, self.draw.choice([None, 4]), reshuffle_each_iteration=False)

    def cache(self):
        return self.data.cache()

    def standard_cache(self):
        return self.slowed(self.data).prefetch(2).cache()

    def file_cache(self):
        return self.slowed(self.data).prefetch(2).cache(self.path())

    def snapshot(self):
        return self.data.prefetch(2).snapshot(self.path())

    def captured_cache(self):
        cached = self.standard_cache()
        self.captured.append(cached)  # Its Python functions would go when it is collected.
        if self.draw.random() < 0.5:
            return Dataset.range(1).flat_map(lambda _: cached)
        return Dataset.from_tensor_slices([cached]).interleave(lambda each: each)

    def caches_in_a_function(self):
        path, ids = self.path(), self.ids + 64

        def part(index):
            numbers = self.slowed(Dataset.from_tensor_slices(ids).shard(2, index))
            return numbers.prefetch(2).cache(tf.strings.join([path, tf.as_string(index)], "-"))

        return Dataset.range(2).flat_map(part).concatenate(self.data)

    def zip(self):
        return Dataset.zip(self.data, Dataset.range(999).prefetch(1)).map(lambda n, _: n)

    def concatenate(self):
        return self.data.concatenate(self.slowed(Dataset.from_tensor_slices(self.ids[:5] + 64)))

    def mixture(self):
        again = self.draw.random() < 0.5
        self.promise = max(self.promise, MULTISET if again else ORDER)
        other = Dataset.from_tensor_slices(self.ids[:9] + 64).prefetch(1).cache()
        parts = [self.data, other]
        return Dataset.sample_from_datasets(parts, seed=2, rerandomize_each_iteration=again)

    def cut(self, data):
        """Keeps a part of the data, which a shuffle before it would choose."""
        self.data, self.promise = data, SIZE if self.promise else ORDER

    def batched(self):
        size, data = self.draw.choice([3, 4, 6]), self.data
        if self.draw.random() < 0.2:  # With a batch, an error drops what tf.data's fusion drops.
            self.story.append("ignore_errors")
            damaged = int(self.ids[7])

            def checked(number):
                with tf.control_dependencies([tf.debugging.Assert(number != damaged, [number])]):
                    return tf.identity(number)

            if self.promise:
                data = data.map(checked).ignore_errors().batch(size)
            else:
                data = data.map(checked).batch(size).ignore_errors()
        else:
            data = data.batch(size)
        data = data.map(lambda ids: (ids, tf.cast(ids, tf.float32)))
        return data.prefetch(2) if self.draw.random() < 0.5 else data


P = Pipeline
SOURCES = [P.slices, P.slices, P.generator, P.generator_with_a_state, P.cache_behind_a_generator]
SOURCES += [P.records, P.split, P.split, P.generator_with_a_deque]
STAGES = [P.slow_map, P.parallel_map, P.filter, P.prefetch, P.reshuffle, P.reshuffle]
STAGES += [P.fixed_shuffle, P.cache, P.standard_cache, P.standard_cache, P.file_cache, P.snapshot]
STAGES += [P.captured_cache, P.caches_in_a_function, P.zip, P.concatenate, P.mixture]
STAGES += [P.idle_draws]


def drawn(draw, folder, first):
    pipeline = Pipeline(draw, folder, first)
    for _ in range(draw.randint(1, 3)):
        pipeline.data = pipeline.tell(draw.choice(STAGES))(pipeline)
    return pipeline


def is_stateful(pipeline):
    return pipeline.story[0].startswith("generator_with")


def program(seed, folder, after_fit=lambda: None):
    """Returns what the script has read, each part reduced to what is promised of it."""
    draw = random.Random(seed)
    training, model, validation = drawn(draw, folder, 0), counting_model(), None
    form = draw.choice(["none", "none", "own", "split"])
    plan = draw.choice(["epochs", "epochs", "repeat", "steps", "stop"])
    has_files = {"file_cache", "snapshot", "caches_in_a_function"} & set(training.story)
    if form == "own":
        validation = drawn(draw, folder, 128)
    elif form == "split" and not has_files:  # Two iterators cannot write one file.
        validation = copy.copy(training)
        training.cut(training.data.skip(6))
        validation.cut(validation.data.take(6))
    pipelines = [each for each in (training, validation) if each]
    datasets = [each.batched() for each in pipelines]
    options = {"validation_data": datasets[1]} if validation else {}
    if plan in ("repeat", "steps"):
        options["steps_per_epoch"] = draw.choice([5, 9]) if plan == "repeat" else 1
    if form == "own" and draw.random() < 0.3:
        options["validation_steps"] = 2

    updates = []  # Keras 3.15's own count also grows when unknown data runs out.

    def after_batch(batch, logs):
        updates.append(batch)
        model.stop_training = plan == "stop" and batch == 1
        if training.promise == ORDER:  # The rate tells the updates apart.
            model.optimizer.learning_rate = len(updates) + 1.0

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=after_batch)]
    fed = datasets[0].repeat() if plan == "repeat" else datasets[0]
    history = model.fit(fed, epochs=2, verbose=0, callbacks=callbacks, **options).history
    after_fit()

    found = {"story": [plan, *(each.story for each in pipelines)]}
    found["updates"] = updates
    if training.promise == ORDER or (training.promise == MULTISET and plan == "epochs"):
        found["trained on"] = model.get_weights()[0].tolist()
    if validation and "validation_steps" in options and is_stateful(validation):
        validation.promise = max(validation.promise, MULTISET)  # Reading ahead may fill a cache.
    if validation and validation.promise <= (ORDER if "validation_steps" in options else MULTISET):
        found["validated on"] = history["val_ids"]
    if plan == "epochs" and not validation:  # Otherwise it depends on how far each reads ahead.
        found["calls"] = list(training.calls)
    for number, (pipeline, data) in enumerate(zip(pipelines, datasets, strict=True)):
        ids = [int(n) for batch, _ in data for n in batch]
        promise = pipeline.promise
        is_read_in_part = plan != "epochs" or "validation_steps" in options
        if is_stateful(pipeline) and is_read_in_part:
            promise = max(promise, SIZE if form == "split" else MULTISET)  # Reading ahead moves it.
        found[f"read again {number}"] = [ids, sorted(ids), len(ids)][promise]
    return found


def outcome(seed):
    """`same`, and the level, if the script reads under ours what it reads under plain Python."""
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        folders = [pathlib.Path(root, name) for name in ("plain", "ours", "run")]
        folders[0].mkdir()
        folders[1].mkdir()
        with without_the_race():
            # Until it is collected, Keras's own iterator holds the lock of a cache's file.
            expected = plainly(lambda: program(seed, folders[0], gc.collect))
        settings = {"workdir": folders[2]} if seed % 2 else {}
        with contextlib.redirect_stderr(io.StringIO()) as said:
            actual = under_ours(lambda: program(seed, folders[1]), 1 + seed % 3 // 2, 1, **settings)
    for name, value in expected.items():
        assert actual[name] == value, f"{name}: {actual[name]}, not {value}, in {expected['story']}"
    return f"same, {level_of(said.getvalue())}"


def without_the_race():
    """Turns `prefetch` off, which changes no element. Keras's own stops could cut a cache short."""
    return mock.patch.object(Dataset, "prefetch", lambda data, *_, **__: data)
