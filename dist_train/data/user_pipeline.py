"""Makes a user's `Dataset` a function of the run's seed and the epoch.

Left alone, a shuffle's order depends on how often the dataset has been iterated, a parallel map
may race, and `tf.random` in a map draws the same numbers in every epoch. So from the first such
stage on, the pipeline is made again for each epoch. The stages before it are used as they are.
So is a cache, or a shuffle that keeps its order, with all that comes before it: the user may have
split that one order into training and held-out examples.

An unseeded draw gets a key for each element where it can (`keyed_draws`). A stage with any other
is copied for each epoch, with new seeds (`reseeding`).

A resume skips elements before they are decoded, where the stages allow that (`skipping`).
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from dist_train.compat import datasets, draws, keyed_draws, reseeding
from dist_train.compat.dataset_graphs import DatasetCopy
from dist_train.compat.tensor_types import Count, Nest
from dist_train.data import skipping, stages
from dist_train.data.caches import Caches
from dist_train.data.order import Order, no_autograph, numbered, seed_for

_KEYED = ("Map", "Filter", "FlatMap", "Interleave")
# Stages whose length follows from their inputs' lengths, and those that treat each element alone.
_COUNT_FROM_COUNT = "Batch", "PaddedBatch", "Shuffle", "Take", "Skip", "Zip", "Concatenate"
_BY_ELEMENT = "Filter", "FlatMap", "Interleave", "Unbatch", "IgnoreErrors"
_MOST_PASSES = 2**28
# In values computed. Starting the threads of a rewritten pass takes longer than computing these.
_LITTLE_WORK = 2**22


class _Place(NamedTuple):
    """Where a pipeline uses a stage.

    Attributes:
        branch: The input that leads to it, at each later stage that has several.
        is_repeated: Whether one epoch may read it more than once.
    """

    branch: tuple[int, ...] = ()
    is_repeated: bool = False


_LAST = _Place()


class _Draws(enum.Enum):
    """What is done about the random draws of one stage."""

    KEPT = enum.auto()
    KEYED = enum.auto()
    RESEEDED = enum.auto()


class UserPipeline:
    """A user's dataset, to be read from any position of any epoch.

    Attributes:
        obstacle: Why the dataset has to be used as it is, if it has to.
        caches: Gives the form of a stage that is safe to stop reading part way.
        has_state: Whether each pass goes on from the state that the last has left, so that a resume
            of endless data has to read them all again.

    Args:
        keeps_seeds: Whether a draw that the user has seeded gives the numbers that it gives under
            Keras, which are the same in each epoch. It always does if a `filter` could be
            splitting the data by them. It never does where Keras's numbers go to the elements in
            no fixed order, or where a resume would have to replay endless data for them.
    """

    def __init__(self, dataset: tf.data.Dataset, keeps_seeds: bool = False) -> None:
        self._dataset, self._options = dataset, dataset.options()
        self._stages = list(datasets.stages(dataset))
        self._as_they_are = [
            each
            for stage in self._stages
            if stages.is_fixed(stage)
            for each in datasets.stages(stage)
        ]
        seeded = list(filter(keyed_draws.seeds_of, self._stages))
        filters = (stage for stage in self._stages if datasets.kind(stage) == "Filter")
        keeps_seeds |= any(stage in seeded for each in filters for stage in datasets.stages(each))
        is_parallel = (datasets.argument(s, "num_parallel_calls") is not None for s in seeded)
        if not keeps_seeds or any(is_parallel) or stages.is_endless(dataset):
            seeded = self._as_they_are
        self._kept_seeds = {seeds for each in seeded for seeds in keyed_draws.seeds_of(each)}
        self._treatments: dict[tuple[int, bool], _Draws] = {}
        self._rewritten: dict[int, tf.data.Dataset] = {}
        self.caches = Caches(dataset)
        self.caches.prepare()
        self.obstacle: str | None = None
        self.has_state = False
        try:
            self._remade(dataset, Order.of_look())
        except (TypeError, ValueError, AttributeError) as error:
            self.obstacle = f"one of its stages cannot be given a seed for each epoch ({error})"

    def read(
        self, order: Order, start: Count, buffer: int, seeks: bool, rewrites: bool
    ) -> tf.data.Dataset:
        """Returns the epoch from `start` on.

        Args:
            buffer: The size of our own shuffle, if the order asks for one.
            seeks: Whether endless data is shuffled pass by pass, which lets it skip whole passes.
            rewrites: Whether the user's stages get tf.data's graph rewrites. tf.data applies them
                only to the outermost pipeline, and we read the user's inside a `flat_map`.
        """
        buffers = [buffer] if order.shuffle else []
        seeks = seeks and not self.needs_constant_epoch(order.draws_apart)
        if seeks and not self.obstacle and not tf.executing_eagerly():
            if self.has_state or self._has_streams(self._dataset, order):
                whole = self._seek(self._dataset, order, start * 0, buffers, rewrites)
                elements = whole.skip(start)
            else:
                elements = self._seek(self._dataset, order, start, buffers, rewrites)
            return datasets.rewritten(elements, self._options) if rewrites else elements
        return self._pass_from(self._dataset, order, start, buffers, rewrites)

    def needs_constant_epoch(self, draws_apart: bool) -> bool:
        """Returns whether `read` has to know its epoch while it is traced."""
        if self.obstacle:
            return draws_apart and stages.draws_freely(self._dataset)
        found = (self._draws(stage, draws_apart) for stage, _ in stages.uses(self._dataset))
        return _Draws.RESEEDED in found

    def for_a_loop(self, order: Order) -> tf.data.Dataset:
        """Returns the dataset with the draws of one epoch, and with its own options."""
        made = self._reseeded if self.obstacle else self._remade
        order = order._replace(keeps_seeded_shuffles=True)
        return made(self._dataset, order).with_options(self._options)

    def stateful_operations(self) -> set[str]:
        """Returns the kinds of op in its functions, without those that `read` replaces."""
        return {kind for stage in self._stages for kind in self._operations(stage, True)}

    def _operations(self, stage: tf.data.Dataset, without_keyed: bool) -> set[str]:
        """Returns the kinds of op in a stage's functions, with or without its keyed draws."""
        kinds = set()
        for function in datasets.functions(stage):
            is_kept = self.obstacle or any(stage is each for each in self._as_they_are)
            graph = function.graph.as_graph_def()
            replaced = without_keyed and self._draws(stage, True) is _Draws.KEYED and not is_kept
            kinds |= {n.op for n in graph.node if not (replaced and n.op in draws.STATELESS)}
            inner = {n.op for each in graph.library.function for n in each.node_def}
            is_free = replaced and reseeding.has_free_draws(stage)
            kinds |= inner - {*draws.STATELESS} if is_free else inner
        return kinds

    def _shortcut(
        self, stage: tf.data.Dataset, order: Order, buffers: Sequence[Count]
    ) -> skipping.Shortcut | None:
        """Returns the order of stages in which a resume runs fewer maps, if there is one."""
        is_rebuilt = order.draws_apart and not (self.obstacle or self.needs_constant_epoch(True))
        # Maps that a moved shuffle leaves side by side would be fused, and so round differently.
        fuses_maps = self._options.experimental_optimization.map_fusion
        if not (order.resumes and is_rebuilt) or fuses_maps:
            return None
        return skipping.shortcut(
            stage, buffers, self._operations, lambda each: self._remade(each, Order.of_look())
        )

    def _pass_from(
        self,
        stage: tf.data.Dataset,
        order: Order,
        start: Count,
        buffers: Sequence[Count],
        rewrites: bool,
    ) -> tf.data.Dataset:
        """Returns one pass over `stage`, without its first `start` elements."""
        if not (shortcut := self._shortcut(stage, order, buffers)):
            return self._one_pass(stage, order, buffers, rewrites).skip(start)
        elements = self._one_pass(shortcut.source, order, [], rewrites=False)
        for shuffle in shortcut.shuffles:
            elements = self._on(shuffle, [elements], order)
        elements = _shuffled(elements, order, buffers).skip(start * shortcut.elements_per_result())
        for index, later in enumerate(shortcut.later):
            position = start * shortcut.elements_per_result(index)
            elements = self._on(later, [elements], order, position)
        rewrites = rewrites and stages.work(stage) > _LITTLE_WORK
        return datasets.rewritten(elements, self._options) if rewrites else elements

    def _one_pass(
        self, stage: tf.data.Dataset, order: Order, buffers: Sequence[Count], rewrites: bool
    ) -> tf.data.Dataset:
        """Returns one pass over `stage`, which fails if it does not have its known length."""
        rewrites = rewrites and stages.work(stage) > _LITTLE_WORK
        if self.obstacle:
            varies = self.needs_constant_epoch(order.draws_apart)
        else:
            varies = self._varies(stage, order)
        if not varies:
            elements = self._steady(stage, order, rewrites)
        else:
            elements = (self._reseeded if self.obstacle else self._remade)(stage, order)
            elements = datasets.rewritten(elements, self._options) if rewrites else elements
        if not order.is_look and (length := stages.certain_length(stage)):
            elements = elements.apply(tf.data.experimental.assert_cardinality(length))
        return _shuffled(elements, order, buffers)

    def _steady(self, stage: tf.data.Dataset, order: Order, rewrites: bool) -> tf.data.Dataset:
        """Returns a stage that every epoch reads alike. It is rewritten once, not in each epoch."""
        safe = self.caches.safe(stage, order.is_look, order.draws_apart)
        if rewrites and id(safe) not in self._rewritten:
            with datasets.eagerly_beside(stage):
                self._rewritten[id(safe)] = datasets.rewritten(safe, self._options)
        return self._rewritten[id(safe)] if rewrites else safe

    def _remade(
        self, stage: tf.data.Dataset, order: Order, place: _Place = _LAST
    ) -> tf.data.Dataset:
        """Rebuilds `stage` for one epoch. A stage with nothing random in or before it is kept."""
        if not self._varies(stage, order):
            return self.caches.safe(stage, order.is_look, order.draws_apart)
        before = [] if stages.is_fixed(stage) else datasets.inputs(stage)
        is_repeated = place.is_repeated or datasets.kind(stage) == "Repeat"
        sources = [
            self._remade(each, order, _Place(place.branch + (n,) * (len(before) > 1), is_repeated))
            for n, each in enumerate(before)
        ]
        return self._on(stage, sources, order, place=place)

    def _varies(self, stage: tf.data.Dataset, order: Order) -> bool:
        """Returns whether a stage has to be made again for each epoch."""
        is_random = self._draws(stage, order.draws_apart) is not _Draws.KEPT
        if stages.is_fixed(stage):
            return is_random
        is_random |= datasets.is_reseeded(stage) and not _keeps_its_orders(stage, order)
        before = (self._varies(each, order) for each in datasets.inputs(stage))
        return is_random or datasets.races(stage) or any(before)

    def _draws(self, stage: tf.data.Dataset, draws_apart: bool) -> _Draws:
        if (key := (id(stage), draws_apart)) not in self._treatments:
            self._treatments[key] = self._treatment(stage, draws_apart)
        return self._treatments[key]

    def _treatment(self, stage: tf.data.Dataset, draws_apart: bool) -> _Draws:
        if stages.is_fixed(stage):
            return _Draws.RESEEDED if draws_apart and stages.draws_freely(stage) else _Draws.KEPT
        is_kept = draws_apart and bool(keyed_draws.seeds_of(stage) & self._kept_seeds)
        if draws_apart and reseeding.has_free_draws(stage):
            # A stage that hides a cache is read through a copy, which takes no key.
            is_keyed = datasets.kind(stage) in _KEYED and reseeding.takes_keys(stage)
            is_keyed = is_keyed and not is_kept and not self.caches.is_at_risk(stage, is_look=True)
            return _Draws.KEYED if is_keyed else _Draws.RESEEDED
        functions = datasets.functions(stage) if datasets.kind(stage) == "Map" else []
        found = (op.type in draws.STATELESS for f in functions for op in f.graph.get_operations())
        return _Draws.KEYED if any(found) and not is_kept else _Draws.KEPT

    def _on(
        self,
        stage: tf.data.Dataset,
        sources: list[tf.data.Dataset],
        order: Order,
        start: Count = 0,
        place: _Place = _LAST,
    ) -> tf.data.Dataset:
        """Applies `stage`'s transformation to `sources`, which begin at position `start`."""
        number = next(n for n, each in enumerate(self._stages) if each is stage)
        is_kept = _keeps_its_orders(stage, order)  # It may be paired with one that we leave alone.
        if is_kept and (copy := DatasetCopy(stage, False, False).made(sources)) is not None:
            return copy
        if datasets.is_reseeded(stage):
            # Shuffles with one seed, as of images and of their masks, must stay in step.
            seeds = datasets.shuffle_seeds(stage)
            name = hash(seeds if any(seeds) else number)
            # Each use of one shuffle takes another order from it.
            uses = [branch for each, branch in stages.uses(self._dataset) if each is stage]
            name += uses.index(place.branch) if order.draws_apart else 0
            key = order.key(3, -1 - name % 2**31)
            seed = tf.random.stateless_uniform([], key, 1, 2**31, tf.int64)
            return datasets.remade(stage, sources, seed=seed)
        treatment = self._draws(stage, order.draws_apart)
        if treatment is _Draws.KEYED:
            return _keyed(stage, number, numbered(sources[0], start), order, place)
        if treatment is _Draws.RESEEDED:
            return self._reseeded(stage, order, sources, (number, *place.branch))
        safe = self.caches.safe_on(stage, sources, order.is_look)
        return datasets.remade(stage, sources) if safe is None else safe

    def _reseeded(
        self,
        stage: tf.data.Dataset,
        order: Order,
        sources: Sequence[tf.data.Dataset] = (),
        use: tuple[int, ...] = (),
    ) -> tf.data.Dataset:
        seed = seed_for(order.seed, f"epoch {tf.get_static_value(order.epoch)} of {use}")
        return self.caches.reseeded(stage, sources, order.is_look, seed)

    def _seek(
        self,
        stage: tf.data.Dataset,
        order: Order,
        start: Count,
        buffers: Sequence[Count],
        rewrites: bool,
    ) -> tf.data.Dataset:
        """Endless `stage` from `start` on. The shuffles in `buffers` move up to its `repeat`."""
        kind, before = datasets.kind(stage), datasets.inputs(stage)
        if kind == "Repeat" and not stages.is_endless(before[0]):
            return self._passes(before[0], order, start, buffers, rewrites)
        if kind == "Shuffle" and datasets.is_reseeded(stage):
            size = datasets.argument(stage, "buffer_size")
            return self._seek(before[0], order, start, [size, *buffers], rewrites)
        if kind in stages.ONE_FOR_ONE or (kind in ("Batch", "PaddedBatch") and not buffers):
            each = 1 if kind in stages.ONE_FOR_ONE else datasets.argument(stage, "batch_size")
            source = self._seek(before[0], order, start * each, buffers, rewrites)
            return self._on(stage, [source], order, start)
        return self._pass_from(stage, order, start, buffers, rewrites)

    def _passes(
        self,
        repeated: tf.data.Dataset,
        order: Order,
        start: Count,
        buffers: Sequence[Count],
        rewrites: bool,
    ) -> tf.data.Dataset:
        def one_pass(number: tf.Tensor) -> tf.data.Dataset:
            return self._one_pass(repeated, order._replace(epoch=number), buffers, rewrites)

        def passes_from(number: Count) -> tf.data.Dataset:
            return tf.data.Dataset.range(number, _MOST_PASSES).flat_map(no_autograph(one_pass))

        if self._length_varies(repeated, order):
            return passes_from(0).skip(start)
        size: Count = datasets.length(repeated)
        if size < 0:  # Counting stops at `start`, so it never costs more than replaying would.
            shortcut = self._shortcut(repeated, order, [])
            counted = self._one_pass(shortcut.source if shortcut else repeated, order, [], rewrites)
            counted = shortcut.placeholders(counted) if shortcut else counted
            counted = counted.take(start + tf.sign(start))
            size = counted.reduce(tf.constant(0, tf.int64), lambda n, _: n + 1)
            size = tf.maximum(size, 1)
        first, within = start // size, start % size
        if not self._shortcut(repeated, order, buffers):
            return passes_from(first).skip(within)
        resumed = order._replace(epoch=tf.cast(first, tf.int64))
        rest = self._pass_from(repeated, resumed, within, buffers, rewrites)
        return rest.concatenate(passes_from(first + 1))

    def _has_streams(self, stage: tf.data.Dataset, order: Order) -> bool:
        """Returns whether a seeded op goes on with its stream of numbers from pass to pass."""
        kind = datasets.kind(stage)
        if kind in ("Cache", "Snapshot"):
            return False
        is_keyed = kind == "Map" and self._draws(stage, order.draws_apart) is _Draws.KEYED
        is_keyed &= not any(stage is each for each in self._as_they_are)
        before = (self._has_streams(each, order) for each in datasets.inputs(stage))
        return reseeding.has_seeded_draws(stage, only_nested=is_keyed) or any(before)

    def _length_varies(self, stage: tf.data.Dataset, order: Order) -> bool:
        """Returns whether two passes over a stage may have different numbers of elements."""
        if datasets.length(stage) >= 0:
            return False
        kind, before = datasets.kind(stage), datasets.inputs(stage)
        if kind in (*stages.ONE_FOR_ONE, *_COUNT_FROM_COUNT) and not stages.is_fixed(stage):
            return any(self._length_varies(each, order) for each in before)
        if any(
            self._draws(each, order.draws_apart) is not _Draws.KEPT
            for each, _ in stages.uses(stage)
        ):
            return True
        if kind in _BY_ELEMENT:
            return any(map(stages.differs_by_pass, before))
        return stages.differs_by_pass(stage, order_counts=True)


def _keyed(
    stage: tf.data.Dataset, number: int, elements: tf.data.Dataset, order: Order, place: _Place
) -> tf.data.Dataset:
    """Applies a stage that draws to numbered `elements`, with a key for each of them."""
    function = keyed_draws.keyed(stage, number, place.branch if order.draws_apart else None)
    if is_salted := place.is_repeated and order.draws_apart:  # Positions restart in each pass.
        seed = tf.random.stateless_uniform([], order.key(2, -1), 1, 2**31, tf.int64)
        salts = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
        elements = tf.data.Dataset.zip(salts, elements)

    @no_autograph
    def call(*parts: Nest) -> Nest:
        position, element = parts[1] if is_salted else parts
        key = order.key(3, position)
        return function(keyed_draws.mixed(key, parts[0]) if is_salted else key, element)

    kind, threads = datasets.kind(stage), datasets.argument(stage, "num_parallel_calls")
    if kind == "Map":
        return elements.map(call, num_parallel_calls=threads)
    if kind == "Filter":
        return elements.filter(call).map(no_autograph(lambda _, x: x[1] if is_salted else x))
    if kind == "FlatMap":
        return elements.flat_map(call)
    lengths = (datasets.argument(stage, name) for name in ("cycle_length", "block_length"))
    return elements.interleave(call, *lengths, threads, None if threads is None else True)


def _shuffled(elements: tf.data.Dataset, order: Order, buffers: Sequence[Count]) -> tf.data.Dataset:
    for number, size in enumerate(buffers):
        seed = tf.random.stateless_uniform([], order.key(2, number), 1, 2**31, tf.int64)
        elements = elements.shuffle(size, seed, reshuffle_each_iteration=False)
    return elements


def _keeps_its_orders(stage: tf.data.Dataset, order: Order) -> bool:
    return (
        order.keeps_seeded_shuffles and datasets.is_reseeded(stage) and keyed_draws.is_seeded(stage)
    )
