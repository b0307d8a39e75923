"""Sources: data whose order is a function of the seed, the epoch and the position."""

import copy
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import tensorflow as tf

from dist_train.compat import draws, internals
from dist_train.compat.tensor_types import Nest
from dist_train.data import agreement, columns
from dist_train.data.order import Order, no_autograph, numbered
from dist_train.data.taken import Taken
from dist_train.data.user_pipeline import UserPipeline
from dist_train.errors import UsageError

SHUFFLE_BUFFER = 10_000
KEPT = "$kept"  # The key under which members of an example travel past the model.


class Source:
    """Data to train or evaluate on.

    A source yields *keys*, which are cheap to skip and to deal out: row numbers, undecoded
    records, or at worst the elements themselves. `load` and `transform` make examples of
    them, so each worker pays only for its own.
    """

    size: int | None = None  # Elements per epoch, where that is known.
    infinite = False
    batched: bool | None = False  # None: it has to be inferred.
    seekable = True  # Whether starting in mid-epoch avoids replaying it.
    seeks_within_epochs = False  # The same, for one that cannot be read past an epoch's end.
    shards = 1  # More than 1: each worker has data of its own.
    is_per_worker = False  # Whether each would have, if there were several.
    lanes = 1  # Streams that yield a shuffled epoch's keys in turn, and can be read apart.
    reads_local_files = False
    shuffles_batches = False  # Whether batches are put in another order, as examples would be.
    may_run_out = False  # Whether an epoch may be empty, as it may in Keras.
    skips_passes = False  # Whether endless data starts in its last pass, and not in its first.
    gets_rewrites = False  # Whether tf.data optimizes a user's `Dataset`, as it does under Keras.
    renews_order = False  # Whether an iterator that cannot tell epochs apart is made to.
    draws_apart = True  # As in `Plan`.
    replays_state = True  # As in `DataOptions`.
    is_sampled = False  # Whether each evaluation draws and shuffles anew.
    keeps_seeds = False  # As in `UserPipeline`.
    batch_size: int | None = None  # For examples to evaluate on, in place of training's.
    batches_per_update: int | None = None  # If set, an update is this many batches.
    taken: Taken | None = None  # Notes the elements that are read, if the run knows it by them.
    _maps: tuple[Callable[..., Nest], ...] = ()

    def map(self, function: Callable[..., Nest]) -> Self:
        """Returns this source with `function` applied to each element, as in `tf.data`.

        If `function` has a parameter named `seed`, it gets a seed for `tf.random.stateless_*`
        that depends only on the run's seed, the epoch and the element's position in it.

        ```python
        def flip(image, label, seed):
            return tf.image.stateless_random_flip_left_right(image, seed), label

        train_data = dt.data.tfds("cifar10").map(flip)
        ```
        """
        mapped = copy.copy(self)
        mapped._maps = (*self._maps, function)
        return mapped

    @property
    def transforms(self) -> bool:
        return bool(self._maps)

    @property
    def is_at_hand(self) -> bool:
        """Returns whether the finished examples are in memory, so that no input could be faster."""
        return False

    @property
    def arrays(self) -> object:
        """Returns the examples, if they are given as arrays."""
        return None

    @property
    def functions(self) -> list[object]:
        """Returns the user's code that makes the examples."""
        return list(self._maps)

    @property
    def python_code(self) -> list[object]:
        """Returns the user's functions and loaders whose state a read may change."""
        return list(self._maps)

    @property
    def needs_constant_epoch(self) -> bool:
        """Returns whether an opened source has to be traced anew for each epoch."""
        return False

    @property
    def files(self) -> list[tuple[str, int, int]]:
        """Returns each file that it reads, with the records to skip and to take."""
        return []

    def begin_pass(self, epoch: int) -> None:
        """Tells the user's loader that a pass begins, if reading the pass would."""

    def bookmark(self) -> Callable[[], bool]:
        """Returns a function that takes our own reading back to here, and tells if it could."""
        return lambda: True

    def checksums(self) -> dict[str, int]:
        """Returns checksums of what an opened source holds, each under a name for messages.

        Workers compare them where each loads only its own rows, and so sees no others.
        """
        return {}

    def open(self, worker: int, workers: int) -> "Source":
        """Returns the source ready to read, for one worker of a group."""
        return self

    def keys(self, order: Order, start: tf.Tensor) -> tf.data.Dataset:
        """Returns the epoch's keys, from position `start` on."""
        raise NotImplementedError

    def keys_in_lanes(
        self, order: Order, start: tf.Tensor, wanted: Sequence[bool]
    ) -> tf.data.Dataset:
        """Works as `keys`, but key `n` from `start` may be blank unless `wanted[n % lanes]`."""
        return self.keys(order, start)

    def describe(self, order: Order, position: int) -> str:
        """Names the element at a position of an epoch, so that the user can find it."""
        return f"element {position} (in the order of epoch {int(order.epoch) + 1})"

    def get_state(self, epoch: int, position: int) -> dict[str, Any] | None:
        """Returns JSON that lets a resumed run seek to a position, if the source needs any."""
        return None

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes what `get_state` has returned."""

    def load(self, key: tf.Tensor) -> Nest:
        """Returns the element that a key stands for."""
        return key

    def transform(self, element: Nest, seed: tf.Tensor) -> Nest:
        graph, streams = tf.compat.v1.get_default_graph(), itertools.count(1)

        def new_key() -> tf.Tensor | None:
            return tf.add(seed, [0, next(streams) << 36]) if draws.runs_once_in(graph) else None

        for index, function in enumerate(self._maps):
            arguments = element if type(element) is tuple else (element,)
            seeded = {"seed": tf.add(seed, [0, index << 48])} if _takes_seed(function) else {}
            with draws.made_stateless(new_key):
                element = internals.with_autograph(function)(*arguments, **seeded)
            element = columns.without_absent(
                tuple(element) if isinstance(element, list) else element
            )
            element = tf.nest.map_structure(_as_tensor, element)
        return _with_lists_stacked(element)

    def elements(self, order: Order, start: tf.Tensor) -> tf.data.Dataset:
        """Returns the epoch's finished elements, from position `start` on."""

        def finish(position: tf.Tensor, key: tf.Tensor) -> Nest:
            return self.transform(self.load(key), order.key(1, position))

        threads = tf.data.AUTOTUNE if self.transforms else None
        return numbered(self.keys(order, start), start).map(
            no_autograph(finish), num_parallel_calls=threads
        )


class IndexedSource(Source):
    """A source with random access, whose keys are row numbers. `load` takes many at once."""

    size: int

    def keys(self, order: Order, start: tf.Tensor) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(order.permutation(self.size)[start:])

    def describe(self, order: Order, position: int) -> str:
        return f"example {int(order.permutation(self.size)[position])}"


class ArraySource(IndexedSource):
    """Arrays that have a row for each example. Mapped and sparse ones are never copied whole.

    Args:
        floatx: The dtype that floats of any width are read as.
    """

    _in_place: bool = False

    def __init__(self, arrays: Nest, floatx: str | None = None) -> None:
        self._columns, self._floatx = arrays, floatx

    def detach_from(self, others: Sequence[np.ndarray]) -> None:
        """Copies each column in memory that a change to one of `others` would reach."""

        def detached(column: object) -> object:
            if type(column) is np.ndarray and any(np.may_share_memory(column, o) for o in others):
                return column.copy()
            return column

        self._columns = tf.nest.map_structure(detached, self._columns)

    def read_in_place(self) -> Self:
        """Returns this source with its large arrays read by Python, and not copied to tensors."""
        source = copy.copy(self)
        source._in_place = True
        return source

    @property
    def is_at_hand(self) -> bool:
        return not self.transforms and all(
            map(columns.is_in_memory, tf.nest.flatten(self._columns))
        )

    @property
    def arrays(self) -> object:
        return self._columns

    def open(self, worker: int, workers: int) -> Source:
        opened = copy.copy(self)
        with tf.device("/CPU:0"):
            given = columns.without_absent(self._columns)
            opened._columns = columns.converted(given, self._floatx, self._in_place)
        lengths = [c.shape[0] if len(c.shape) else None for c in tf.nest.flatten(opened._columns)]
        if len(set(lengths)) != 1 or lengths[0] is None:
            raise UsageError(
                f"The arrays must have one row per example, but their lengths are {lengths}."
            )
        opened.size = lengths[0]
        return opened

    def checksums(self) -> dict[str, int]:
        found = map(columns.checksum, tf.nest.flatten(self._columns))
        return dict(zip(agreement.member_names(self._columns), found, strict=True))

    def load(self, key: tf.Tensor) -> Nest:
        return tf.nest.map_structure(lambda column: columns.rows(column, key), self._columns)


class DatasetSource(Source):
    """A user's own pipeline, which can only be read from its start."""

    seekable = False

    def __init__(
        self,
        make: Callable[[int, int], tf.data.Dataset],
        batched: bool | None,
        shuffle_buffer: int,
        sharded: bool = False,
    ) -> None:
        self._make = make
        self.shuffle_buffer = shuffle_buffer
        self.is_per_worker = sharded
        self.batched = batched

    @property
    def functions(self) -> list[object]:
        return [self.dataset, *self._maps]

    @property
    def needs_constant_epoch(self) -> bool:
        return self.pipeline.needs_constant_epoch(self.draws_apart)

    def open(self, worker: int, workers: int) -> Source:
        opened = copy.copy(self)
        opened.dataset = self._make(worker, workers)
        if not isinstance(opened.dataset, tf.data.Dataset):
            raise UsageError(f"Expected a tf.data.Dataset, not {type(opened.dataset).__name__}.")
        opened.pipeline = UserPipeline(opened.dataset, self.keeps_seeds)
        count = int(opened.dataset.cardinality())
        opened.shards = workers if self.is_per_worker else 1
        opened.infinite = count == tf.data.INFINITE_CARDINALITY
        opened.size = count if count >= 0 and opened.shards == 1 else None
        return opened

    def keys(self, order: Order, start: tf.Tensor) -> tf.data.Dataset:
        buffer, seeks = self.shuffle_buffer, self.skips_passes
        elements = self.pipeline.read(order, start, buffer, seeks, self.gets_rewrites)
        if columns.without_absent(spec := elements.element_spec) is spec:
            return elements
        return elements.map(no_autograph(lambda *element: columns.without_absent(element)))

    def elements(self, order: Order, start: tf.Tensor) -> tf.data.Dataset:
        return super().elements(order, start) if self.transforms else self.keys(order, start)

    dataset: tf.data.Dataset
    pipeline: UserPipeline


Data: TypeAlias = Source | tf.data.Dataset | Nest  # What a task's data may be.


def arrays(*columns: Nest) -> Source:
    """Makes a source of arrays that have a row for each example.

    Give `x, y` or `x, y, weight`. Each may be a dict or a tuple of arrays.

    ```python
    train_data = dt.data.arrays({"image": images, "age": ages}, labels)
    ```
    """
    return ArraySource(columns if len(columns) != 1 else columns[0])


def dataset(
    elements: tf.data.Dataset, *, batched: bool | None = None, shuffle_buffer: int = SHUFFLE_BUFFER
) -> Source:
    """Wraps a `tf.data.Dataset`, to `map` it with seeds or to say whether it is batched.

    ```python
    train_data = dt.data.dataset(examples, batched=False, shuffle_buffer=1000)
    ```
    """
    return DatasetSource(lambda worker, workers: elements, batched, shuffle_buffer)


def per_worker(
    make: Callable[[int, int], tf.data.Dataset],
    *,
    batched: bool | None = None,
    shuffle_buffer: int = SHUFFLE_BUFFER,
) -> Source:
    """Makes a source that you shard yourself: `make(worker, workers)` returns one part.

    Parts may differ in size or be empty. Which examples meet in an update then depends on
    the number of workers.

    ```python
    def part(worker: int, workers: int) -> tf.data.Dataset:
        return tf.data.TFRecordDataset(paths[worker::workers]).map(parse)

    train_data = dt.data.per_worker(part)
    ```
    """
    return DatasetSource(make, batched, shuffle_buffer, sharded=True)


def _takes_seed(function: Callable[..., Nest]) -> bool:
    return "seed" in inspect.signature(function).parameters


def _as_tensor(value: Nest) -> tf.Tensor:
    if value is None:
        raise columns.not_dense(value)
    return value if tf.is_tensor(value) else tf.convert_to_tensor(value)


def _with_lists_stacked(value: Nest) -> Nest:
    """Converts each list within an element to one tensor, as `tf.data` does."""
    if isinstance(value, list):
        return tf.convert_to_tensor(value)
    if isinstance(value, dict):
        return value | {name: _with_lists_stacked(member) for name, member in value.items()}
    return tuple(map(_with_lists_stacked, value)) if type(value) is tuple else value
