"""Makes a user's `Dataset` a function of the run's seed and the epoch.

Left alone, a shuffle's order depends on how often the dataset has been iterated, a parallel map
may race, and `tf.random` in a map draws the same numbers in every epoch. So from the first such
stage on, the pipeline is made again for each epoch. The stages before it are used as they are.
So is a cache, or a shuffle that keeps its order, with all that comes before it: the user may have
split that one order into training and held-out examples.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from dist_train.compat import datasets, draws
from dist_train.compat.tensor_types import Count
from dist_train.data import file_caches
from dist_train.data.order import Order, no_autograph, numbered
from dist_train.host import signals

_ONE_FOR_ONE = ("Map", "Prefetch", "Options", "Restructured")
_MOST_PASSES = 2**28
_filled = weakref.WeakSet[tf.data.Dataset]()


class UserPipeline:
    """A user's dataset, to be read from any position of any epoch.

    Attributes:
        obstacle: Why the dataset has to be used as it is, if it has to.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset
        self._stages = list(datasets.stages(dataset))
        self._as_they_are = [
            each for stage in self._stages if _is_fixed(stage) for each in datasets.stages(stage)
        ]
        for stage in filter(_is_fixed, self._stages):
            if path := datasets.cache_file(stage):
                file_caches.claim(path)
            _fill(stage)
        self.obstacle: str | None = None
        try:
            self._remade(dataset, Order.unshuffled())
        except (TypeError, ValueError, AttributeError) as error:
            self.obstacle = f"one of its stages cannot be given a seed for each epoch ({error})"

    def read(self, order: Order, start: Count, buffer: int, seeks: bool) -> tf.data.Dataset:
        """Returns the epoch from `start` on.

        Args:
            buffer: The size of our own shuffle, if the order asks for one.
            seeks: Whether endless data is shuffled pass by pass, which lets it skip whole passes.
        """
        buffers = [buffer] if order.shuffle else []
        if seeks and not self.obstacle and not tf.executing_eagerly():
            return self._seek(self._dataset, order, start, buffers)
        elements = self._dataset if self.obstacle else self._remade(self._dataset, order)
        return _shuffled(elements, order, buffers).skip(start)

    def stateful_operations(self) -> set[str]:
        """Returns the kinds of op in its functions, without those that `read` replaces."""
        kinds = set()
        for stage in self._stages:
            for function in datasets.functions(stage):
                is_kept = self.obstacle or any(stage is each for each in self._as_they_are)
                graph, replaced = function.graph.as_graph_def(), _draws(stage) and not is_kept
                kinds |= {n.op for n in graph.node if not (replaced and n.op in draws.STATELESS)}
                kinds |= {n.op for inner in graph.library.function for n in inner.node_def}
        return kinds

    def _remade(self, stage: tf.data.Dataset, order: Order) -> tf.data.Dataset:
        """Rebuilds `stage` for one epoch. A stage with nothing random in or before it is kept."""
        if _is_fixed(stage):
            return stage
        return self._on(
            stage, [self._remade(each, order) for each in datasets.inputs(stage)], order
        )

    def _on(
        self, stage: tf.data.Dataset, sources: list[tf.data.Dataset], order: Order, start: Count = 0
    ) -> tf.data.Dataset:
        """Applies `stage`'s transformation to `sources`, which begin at position `start`."""
        number = next(n for n, each in enumerate(self._stages) if each is stage)
        if _reshuffles(stage):
            # Shuffles with one seed, as of images and of their masks, must stay in step.
            seeds = datasets.shuffle_seeds(stage)
            key = order.key(3, -1 - hash(seeds if any(seeds) else number) % 2**31)
            seed = tf.random.stateless_uniform([], key, 1, 2**31, tf.int64)
            return datasets.remade(stage, sources, seed=seed)
        if _draws(stage):
            function = datasets.with_stateless_draws(stage, number)
            return numbered(sources[0], start).map(
                no_autograph(lambda position, element: function(order.key(3, position), element)),
                num_parallel_calls=datasets.argument(stage, "num_parallel_calls"),
            )
        same = all(new is old for new, old in zip(sources, datasets.inputs(stage), strict=True))
        return stage if same and not datasets.races(stage) else datasets.remade(stage, sources)

    def _seek(
        self, stage: tf.data.Dataset, order: Order, start: Count, buffers: Sequence[Count]
    ) -> Any:
        """Endless `stage` from `start` on. The shuffles in `buffers` move up to its `repeat`."""
        kind, before = datasets.kind(stage), datasets.inputs(stage)
        if kind == "Repeat" and not _is_endless(before[0]):
            return self._passes(before[0], order, start, buffers)
        if _reshuffles(stage):
            size = datasets.argument(stage, "buffer_size")
            return self._seek(before[0], order, start, [size, *buffers])
        if kind in _ONE_FOR_ONE or (kind in ("Batch", "PaddedBatch") and not buffers):
            each = 1 if kind in _ONE_FOR_ONE else datasets.argument(stage, "batch_size")
            source = self._seek(before[0], order, start * each, buffers)
            return self._on(stage, [source], order, start)
        return _shuffled(self._remade(stage, order), order, buffers).skip(start)

    def _passes(
        self, repeated: tf.data.Dataset, order: Order, start: Count, buffers: Sequence[Count]
    ) -> Any:
        def one_pass(number: tf.Tensor) -> tf.data.Dataset:
            of_pass = order._replace(epoch=number)
            return _shuffled(self._remade(repeated, of_pass), of_pass, buffers)

        with tf.init_scope():
            size = int(repeated.cardinality())
        if size < 0:  # Counting stops at `start`, so it never costs more than replaying would.
            size = repeated.take(start + 1).reduce(tf.constant(0, tf.int64), lambda n, _: n + 1)
        passes = tf.data.Dataset.range(start // size, _MOST_PASSES)
        return passes.flat_map(no_autograph(one_pass)).skip(start % size)


def _shuffled(elements: tf.data.Dataset, order: Order, buffers: Sequence[Count]) -> tf.data.Dataset:
    for number, size in enumerate(buffers):
        seed = tf.random.stateless_uniform([], order.key(2, number), 1, 2**31, tf.int64)
        elements = elements.shuffle(size, seed, reshuffle_each_iteration=False)
    return elements


def _is_endless(stage: tf.data.Dataset) -> bool:
    with tf.init_scope():
        return bool(stage.cardinality() == tf.data.INFINITE_CARDINALITY)


def _is_fixed(stage: tf.data.Dataset) -> bool:
    """Returns whether a stage gives its elements in one order, however often it is read."""
    kind = datasets.kind(stage)
    return kind in ("Cache", "Snapshot") or (kind == "Shuffle" and not _reshuffles(stage))


def _fill(stage: tf.data.Dataset) -> None:
    """Reads a cache of shuffled data to its end, since it forgets an order that is read in part."""
    is_shuffled = any(map(_reshuffles, datasets.stages(stage)))
    if datasets.kind(stage) == "Shuffle" or not is_shuffled or stage in _filled:
        return
    for _ in () if _is_endless(stage) else stage.map(no_autograph(lambda *_: 0)).batch(256):
        signals.note_progress()
    _filled.add(stage)


def _reshuffles(stage: tf.data.Dataset) -> bool:
    is_shuffle = datasets.kind(stage) == "Shuffle"
    return is_shuffle and datasets.argument(stage, "reshuffle_each_iteration") is not False


def _draws(stage: tf.data.Dataset) -> bool:
    functions = datasets.functions(stage) if datasets.kind(stage) == "Map" else []
    return any(op.type in draws.STATELESS for f in functions for op in f.graph.get_operations())
