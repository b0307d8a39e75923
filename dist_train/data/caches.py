"""Keeps the caches and seeds in a user's `Dataset` sound, wherever an iterator of ours stops."""

import collections
import functools
import weakref
from collections.abc import Iterator, Sequence

import tensorflow as tf

from dist_train.compat import dataset_graphs, datasets, keyed_draws, reseeding
from dist_train.compat.dataset_graphs import CACHES, PREFETCH, RESEEDED, DatasetCopy
from dist_train.compat.tensor_types import Nest
from dist_train.data import file_caches
from dist_train.data.order import no_autograph
from dist_train.errors import DataError
from dist_train.host import heartbeat

_FILLED_BYTES = 2**28  # The most that is read into a cache which training might never fill.
_BYTES_PER_TENSOR = 128  # What a cache needs besides a tensor's values.
_HELD_STATE = {*RESEEDED, "AssignVariableOp", "AssignAddVariableOp", "RngReadAndSkip"}
_NOT_COPIED = (
    "The dataset has unseeded random draws that would repeat one another, and it cannot be copied "
    "to give them seeds, as when it holds over 1 GiB of tensors. Move the draws into a map that "
    "comes after any cache, or give each a seed of its own."
)
_filled = weakref.WeakSet[tf.data.Dataset]()
_too_large = weakref.WeakSet[tf.data.Dataset]()


class Caches:
    """Gives each stage of one dataset in a form that may be dropped part way.

    Most stages are safe as they are. The others are replaced by a `DatasetCopy`. A *look* is a read
    that plain Keras would not make. It must also leave no file, and advance no shuffle's seed.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset
        self._copies: dict[tuple[int, bool, bool], tf.data.Dataset] = {}
        self._graphs: dict[tuple[int, bool], DatasetCopy] = {}

    def prepare(self) -> None:
        """Claims the caches' files, and fills the caches of shuffled data.

        Such a cache forgets an order that is read in part, so a split by `take` and `skip` would
        not hold. A large one is filled only if it is skipped through and read to its end anyway.
        """
        for stage, readers in _with_readers(self._dataset, ()):
            if path := datasets.cache_file(stage):
                file_caches.claim(path)
            if _is_cache(stage) and any(map(datasets.is_reseeded, _unsettled(stage))):
                self._fill(stage, is_bounded="Take" in readers or "Skip" not in readers)

    def safe(
        self, stage: tf.data.Dataset, is_look: bool, draws_apart: bool = True
    ) -> tf.data.Dataset:
        """Returns `stage`, or a copy of it and of all that comes before it.

        Args:
            draws_apart: As in `Plan`. Without it, the functions before a cache may draw alike.
        """
        key = id(stage), is_look, draws_apart
        if key not in self._copies:
            made, is_alike = None, fills_with_like_draws(stage)
            with datasets.eagerly_beside(stage):
                if is_alike and draws_apart:
                    made = self.reseeded(stage, (), is_look, None)
                elif is_alike and is_look:  # The cache is for other draws than these.
                    made = DatasetCopy(stage, True, False, dataset_graphs.leave_out_caches).made()
                elif _freezes(stage) or any(self.is_at_risk(s, is_look) for s in _unsettled(stage)):
                    made = DatasetCopy(stage, is_look, _freezes(stage)).made()
            self._copies[key] = stage if made is None else made
        return self._copies[key]

    def reseeded(
        self,
        stage: tf.data.Dataset,
        sources: Sequence[tf.data.Dataset],
        is_look: bool,
        seed: int | None,
    ) -> tf.data.Dataset:
        """Returns a safe copy of `stage` whose unseeded draws are as `reseeding.reseed` makes them.

        Args:
            sources: What the copy reads. With none, all that comes before `stage` is copied too.
        """
        edit = functools.partial(reseeding.reseed, self._traced, seed, _salt(stage))
        if (made := DatasetCopy(stage, is_look, _freezes(stage), edit).made(sources)) is None:
            raise DataError(_NOT_COPIED)
        return made

    def safe_on(
        self, stage: tf.data.Dataset, sources: Sequence[tf.data.Dataset], is_look: bool
    ) -> tf.data.Dataset | None:
        """Returns a copy of `stage` that reads `sources`, if its functions hide a risk."""
        key = id(stage), is_look
        if not self.is_at_risk(stage, is_look):
            return None
        if key not in self._graphs:
            self._graphs[key] = DatasetCopy(stage, is_look, freezes=False)
        return self._graphs[key].made(sources)

    def is_at_risk(self, stage: tf.data.Dataset, is_look: bool) -> bool:
        """Returns whether a read that stops part way could change the stage's own state."""
        hidden, held = _operations(stage)
        if is_look:
            writes = datasets.kind(stage) == "Snapshot" or datasets.cache_file(stage)
            if writes or hidden & CACHES or held & _HELD_STATE or datasets.is_reseeded(stage):
                return True
        if hidden & CACHES:
            return PREFETCH in hidden
        return _is_cache(stage) and any(
            datasets.kind(each) == "Prefetch" or PREFETCH in _operations(each)[0]
            for each in _unsettled(stage)
        )

    @functools.cached_property
    def _traced(self) -> dict[str, tf.Graph]:
        return reseeding.traced_graphs(self._dataset)

    def _fill(self, stage: tf.data.Dataset, is_bounded: bool) -> None:
        count = datasets.length(stage)
        if count == tf.data.INFINITE_CARDINALITY or (is_bounded and stage in _too_large):
            return
        specs = tf.nest.flatten(stage.element_spec)
        dense = (s for s in specs if isinstance(s, tf.TensorSpec) and s.dtype.is_numeric)
        least = sum((s.shape.num_elements() or 0) * s.dtype.size + _BYTES_PER_TENSOR for s in dense)
        if is_bounded and count * least > _FILLED_BYTES:
            _too_large.add(stage)
            return
        _too_large.discard(stage)
        total = 0
        for sizes in self.safe(stage, is_look=False).map(no_autograph(bytes_of)).batch(256):
            heartbeat.note_progress()
            total += int(sizes.numpy().sum())
            if is_bounded and total > _FILLED_BYTES:
                _too_large.add(stage)
                break
        else:
            _filled.add(stage)
        self._copies.clear()


def fills_with_like_draws(dataset: tf.data.Dataset) -> bool:
    """Returns whether unseeded draws before a cache would be like others before a cache."""
    caches = filter(_is_cache, datasets.stages(dataset))
    before = (stage for cache in caches for stage in datasets.stages(cache))
    return _salt(dataset) > 0 or _draws_twice(dataset) or reseeding.draw_alike(before)


def _draws_twice(dataset: tf.data.Dataset) -> bool:
    """Returns whether a cache reads one stage with unseeded draws in two places."""
    if not keyed_draws.is_seed_default():
        return False
    for cache in filter(_is_cache, datasets.stages(dataset)):
        uses = collections.Counter(datasets.stages(cache))
        if any(count > 1 and reseeding.has_free_draws(stage) for stage, count in uses.items()):
            return True
    return False


def _salt(dataset: tf.data.Dataset) -> int:
    """Returns a number that sets the draws before its caches apart from another dataset's."""
    if (seed := keyed_draws.default_seed()) is None:
        return 0
    caches = filter(_is_cache, datasets.stages(dataset))
    drawn = (each for each in caches if any(map(reseeding.has_free_draws, datasets.stages(each))))
    return max(map(seed.rank, drawn), default=0)


def _freezes(stage: tf.data.Dataset) -> bool:
    return any(each in _too_large for each in _unsettled(stage))


def _operations(stage: tf.data.Dataset) -> tuple[set[str], set[str]]:
    """Returns the kinds of op that a stage hides, and those in the datasets that it holds."""
    called, held = ({node.op for node in nodes} for nodes in dataset_graphs.hidden_in(stage))
    return called | held, held


def _is_cache(stage: tf.data.Dataset) -> bool:
    return datasets.kind(stage) in ("Cache", "Snapshot")


def _unsettled(stage: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """Yields `stage` and those before it, but no cache that is known to be full, nor its input."""
    path = datasets.cache_file(stage)
    if stage not in _filled and not (path and dataset_graphs.is_written(path, is_snapshot=False)):
        yield stage
        for each in datasets.inputs(stage):
            yield from _unsettled(each)


def _with_readers(
    stage: tf.data.Dataset, readers: tuple[str, ...]
) -> Iterator[tuple[tf.data.Dataset, tuple[str, ...]]]:
    """Yields each stage after its inputs, with the kinds of stage that come after it."""
    for each in datasets.inputs(stage):
        yield from _with_readers(each, (*readers, datasets.kind(stage)))
    yield stage, readers


def bytes_of(*element: Nest) -> tf.Tensor:
    """Returns the memory that a cache or a buffer needs for one element."""
    total = tf.constant(0, tf.int64)
    for leaf in filter(tf.is_tensor, tf.nest.flatten(element, expand_composites=True)):
        if leaf.dtype == tf.string:
            total += tf.reduce_sum(tf.cast(tf.strings.length(leaf), tf.int64))
        elif leaf.dtype.is_numeric or leaf.dtype.is_bool:
            total += tf.size(leaf, tf.int64) * leaf.dtype.size
        total += _BYTES_PER_TENSOR
    return total
