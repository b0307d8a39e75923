"""The input pipeline: one source, checked against the run's settings and cut into updates."""

import contextlib
import copy
import dataclasses
import math
import weakref
import zlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from dist_train.compat import datasets
from dist_train.compat.tensor_types import Nest
from dist_train.data import agreement, batching, checksums, generators, looks
from dist_train.data.delivery import Reader
from dist_train.data.elements import ElementFormat, has_uneven_members, looks_batched, peek
from dist_train.data.layout import BatchLayout, row_counts
from dist_train.data.padding import Padding
from dist_train.data.sources import DatasetSource, Source
from dist_train.data.streams import Streams
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError

SAMPLE_SIZE = 2  # The elements that a model is built with.
CHECKED_EXAMPLES = 8  # The examples that the self-check runs on.
_DEFAULT_EVAL_BATCH = 32

BATCHED_ALREADY = (
    "{name} is batched already, so batch_size would batch it twice. Leave batch_size unset, or "
    "remove .batch() from the data. If each element really is one example, say so with "
    "dist_train.data.dataset(data, batched=False)."
)
NOT_BATCHED = "{name} holds single examples, so it needs a batch size. Set batch_size."


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The settings that reading data depends on. `Config` and `Plan` describe most of them.

    Attributes:
        input_rank: The rank of the model's only input, if the model declares it.
        keep_float64: Whether float64 data stays so, and is not cast to float32.
        replays_state: Whether a resume replays all that Python code with a state has yielded.
        checks_order: Whether the start of the data is read twice, to see that it repeats.
    """

    seed: int
    batch_size: int | None
    shuffle: bool
    accumulation_steps: int | str = 1
    input_rank: int | None = None
    keep_float64: bool = False
    skips_passes: bool = False
    has_lanes: bool = True
    rewrites_datasets: bool = True
    renews_iterators: bool = True
    draws_apart: bool = True
    replays_state: bool = True
    checks_order: bool = False


@dataclasses.dataclass
class _Contents:
    """The data itself, which all arrangements of one pipeline share."""

    seed: int = 0
    sources: dict[int, Source] = dataclasses.field(default_factory=dict)  # By host.
    first: list[Nest] = dataclasses.field(default_factory=list)
    again: list[Nest] | None = None
    is_looked_at: bool = False
    as_given: "InputPipeline | None" = None
    # By `is_looked_at`, for each arrangement.
    streams: weakref.WeakKeyDictionary["InputPipeline", dict[bool, Streams]] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )


class InputPipeline:
    """Describes a source's elements and how an update is cut. Its `streams` read them.

    Attributes:
        format: The structure and shapes of its elements.
        layout: How an update is divided.
        spans_epochs: Whether a reader goes on into the next pass, which it then reads ahead.
        is_brief: Whether too little will be read to repay a pipeline for each replica.
        stream_check: Compares the updates that several workers read, if each reads them whole.
    """

    is_brief = False

    def __init__(
        self, source: Source, options: DataOptions, group: WorkerGroup, *, name: str, training: bool
    ) -> None:
        self.name = name
        self._group, self.host = group, group.host
        self._hosts = group.size * len(group.hosts)
        self._reads_apart = False
        self._contents = contents = _Contents(options.seed)
        peeked, count = [], CHECKED_EXAMPLES if training and options.batch_size else SAMPLE_SIZE
        for index, host in enumerate(group.hosts, group.index):
            with tf.device(host):
                opened = contents.sources[index] = source.open(index, self._hosts)
                opened.skips_passes = options.skips_passes and opened.infinite
                opened.lanes = opened.lanes if options.has_lanes else 1
                opened.gets_rewrites = options.rewrites_datasets
                opened.renews_order = options.renews_iterators
                opened.draws_apart = options.draws_apart
                opened.replays_state = options.replays_state
                twice = group.size > 1 or (training and options.checks_order)
                passes = generators.of(opened.dataset) if isinstance(opened, DatasetSource) else []
                for each in passes if training else ():
                    each.compare_afresh()
                peeked.append(peek(opened, count, name, twice))
                if options.replays_state and any(each.was_kept for each in passes):
                    opened.skips_passes = False  # Each pass goes on from the state of the last.
            if opened.shards == 1:
                break
        preview = next((each for each in peeked if each.first), peeked[0])
        spec, contents.first, contents.again, is_constant, reads_variables = preview
        expected = options.batch_size is None
        seen = looks_batched(self.source, spec, next(iter(self.first), None), options.input_rank)
        self.batching_is_assumed = seen is None
        batched = expected if seen is None else seen
        if training and batched != expected:
            raise UsageError((BATCHED_ALREADY if batched else NOT_BATCHED).format(name=name))
        if not training and self.source.infinite:
            raise UsageError(f"{name} never ends. Remove .repeat(), or add .take(n).")
        uneven = batched and group.gather([any(map(has_uneven_members, self.first))]).any()
        self.format = ElementFormat(spec, batched, options.keep_float64, bool(uneven))
        can_shuffle = not batched or self.source.shuffles_batches
        self._shuffle = options.shuffle and training and can_shuffle
        self._training = training
        is_shared = self.source.shards == 1
        is_constant &= not (self.source.is_sampled or self.source.needs_constant_epoch)
        is_unknown = self.source.size is None and not self.source.infinite
        self._may_end_apart = is_unknown and group.size > 1 and group.backend.runs_ahead
        goes_on = is_constant or (training and self.source.seekable and not reads_variables)
        self.spans_epochs = is_shared and goes_on and not self._may_end_apart
        self.element_rows = self._rows_of_an_element()
        self.stream_check = self._compare_workers() if is_shared and group.size > 1 else None
        size = self.source.batch_size or options.batch_size or _DEFAULT_EVAL_BATCH
        if uneven and self.source.batches_per_update:
            size = self.source.batches_per_update
        elif uneven:
            size = int(options.accumulation_steps) if training else group.replicas
        self._arrange(self._layout(1, None if self.format.batched else size, None))

    @property
    def source(self) -> Source:
        """Returns the opened source. With `per_worker` data, that is this process's first part."""
        return self._contents.sources[self._group.index]

    @property
    def group(self) -> WorkerGroup:
        return self._group

    @property
    def first(self) -> list[Nest]:
        """Returns the first few elements."""
        return self._contents.first

    @property
    def again(self) -> list[Nest] | None:
        """Returns the same elements as a second pass gives them, if they were read twice."""
        return self._contents.again

    @property
    def as_given(self) -> "InputPipeline":
        """Returns the data from before any map that only these devices need."""
        return self._contents.as_given or self

    @as_given.setter
    def as_given(self, pipeline: "InputPipeline") -> None:
        self._contents.as_given = pipeline

    @property
    def streams(self) -> Streams:
        contents = self._contents
        own, is_look = contents.streams.setdefault(self, {}), contents.is_looked_at
        if is_look not in own:
            may_grow = self.may_grow and self.source.shards == 1
            own[is_look] = Streams(
                group=self._group,
                sources=contents.sources,
                format=self.format,
                layout=self.layout,
                delivery=self._group.backend.delivery(self.rows, may_grow),
                seed=contents.seed,
                shuffle=self._shuffle,
                spans_epochs=self.spans_epochs,
                may_end_apart=self._may_end_apart,
                reshuffles=self._training,
                is_look=is_look,
            )
        return own[is_look]

    @contextlib.contextmanager
    def looked_at(self) -> Iterator[None]:
        """Yields the time in which readers, of any arrangement, leave no trace in the data."""
        # Only a user's own pipeline is read in another way by a look, which takes a new trace.
        self._contents.is_looked_at = isinstance(self.source, DatasetSource)
        try:
            with looks.undone(self.source):
                yield
        finally:
            self._contents.is_looked_at = False

    def signature(self) -> tuple[object, ...]:
        """Returns a value that is equal for pipelines which one traced loop can read."""
        source, size = self.source, self.source.size
        if size and not self._group.backend.compiles_steps:
            size = size % self.layout.stride == 0
        elements = repr(self.format.spec), self.format.batched, self.element_rows, self.may_grow
        order = self._shuffle, self.spans_epochs, source.infinite
        return type(source), size, self.layout, elements, order

    def refill(self, other: "InputPipeline | None") -> None:
        """Gives every arrangement of this pipeline the data of `other`, or no data at all."""
        vars(self._contents).update(vars(other._contents if other else _Contents()))

    def within_data(self) -> "InputPipeline":
        """Returns the same cut, with no room in a batch for more examples than there are."""
        size, batch_size = self.source.size, self.layout.batch_size
        if not (size and batch_size and size < batch_size):
            return self
        count = -(-size * self.layout.micro_batches // batch_size)
        return self.arranged(count, size, self.layout.piece)

    def arranged(
        self, micro_batches: int, batch_size: int | None = None, piece: int | None = None
    ) -> "InputPipeline":
        """Returns the same data with each update cut into `micro_batches`.

        With `piece`, replicas take that many examples at a time.
        """
        pipeline, size = copy.copy(self), self.layout.batch_size
        if batch_size is None:
            piece = piece or self.layout.piece
        elif size:
            size = batch_size
        pipeline._arrange(self._layout(micro_batches, size, piece))
        return pipeline

    def trimming(self, padding: Padding | None) -> "InputPipeline":
        """Returns the same data with `padding` trimmed from each micro-batch, or with none."""
        pipeline = copy.copy(self)
        pipeline.format = copy.copy(self.format)
        pipeline.format.padding = padding
        return pipeline.arranged(self.layout.micro_batches)

    def unpadded(self) -> "InputPipeline":
        """Returns the same data with each example in a micro-batch of its own, and of its shape."""
        pipeline = copy.copy(self)
        pipeline.format = copy.copy(self.format)
        pipeline.format.is_unpadded = True
        return pipeline.arranged(self.layout.micro_batches)

    def read_apart(self) -> "InputPipeline":
        """Reorders the rows within each update, if that lets each host read fewer files."""
        pipeline = copy.copy(self)
        common_lanes = math.gcd(self._hosts, self.source.lanes, self.layout.stride)
        pipeline._reads_apart = common_lanes > 1 and self._shuffle and not self.format.varying
        return pipeline.arranged(self.layout.micro_batches)

    @property
    def examples_per_update(self) -> int:
        """Returns the size of an update. For batched data it is judged by the first element."""
        return self.layout.batch_size or self.element_rows * self.layout.stride

    @property
    def updates_per_epoch(self) -> int | None:
        size = self.source.size
        return None if size is None else -(-size // self.layout.stride)

    @property
    def rows(self) -> int:
        """Returns the most examples that a replica takes at once."""
        return self._rows_on(self._group.index)

    @property
    def most_rows(self) -> int:
        """Returns the most that any worker's replicas take."""
        return self._rows_on(0)

    @property
    def may_grow(self) -> bool:
        """Returns whether a later batch may have more examples than the first."""
        if not self.format.batched or tf.nest.flatten(self.format.spec)[0].shape[0] is not None:
            return False
        if not isinstance(self.source, DatasetSource):
            return True
        return datasets.last_batch_size(self.source.dataset) != self.element_rows

    @property
    def can_note_elements(self) -> bool:
        """Returns whether this process sees every element, and its pipeline may call Python."""
        sees_all = self._group.size == 1 or not batching.loads_own_rows(self.source, self.format)
        return sees_all and len(self._group.hosts) == 1

    @property
    def is_bounded(self) -> bool:
        """Returns whether `specs` bounds the shape of every micro-batch on every worker."""
        return self.format.is_fixed and self.source.shards == 1

    def always_full(self, position: int) -> bool:
        """Returns whether every micro-batch from `position` on has the same shape."""
        layout, size = self.layout, self.source.size
        whole = self.source.infinite or (size is not None and size % layout.stride == 0)
        is_uneven = self.format.lengths_vary or self.source.shards > 1
        if not whole or position % layout.stride or is_uneven:
            return False
        if self.format.batched:
            height = tf.nest.flatten(self.format.spec)[0].shape[0]
            return height is not None and height % (layout.cuts * layout.replicas) == 0
        return layout.stride == layout.micro_batches * layout.replicas * layout.rows

    @property
    def shares_evenly(self) -> bool:
        """Returns whether each micro-batch is known to give all replicas the same rows."""
        layout, source = self.layout, self.source
        if source.shards > 1 and not source.infinite:
            return False
        if self.format.batched:
            height = tf.nest.flatten(self.format.spec)[0].shape[0]
            return height is not None and height % (layout.cuts * layout.replicas) == 0
        if not (source.infinite or source.size):
            return False
        sizes = {
            min(source.size or layout.stride, layout.stride),
            (source.size or 0) % layout.stride,
        }
        with tf.device(self.host):
            counts = [row_counts(layout, size) for size in sizes - {0}]
        return all((each == each[0]).all() for each in counts)

    def last_row_counts(self) -> np.ndarray | None:
        """Returns the rows of an epoch's last update as [replica, micro-batch], if known."""
        size, stride = self.source.size, self.layout.stride
        if not size or self.format.batched:
            return None
        with tf.device(self._group.host):
            return row_counts(self.layout, size % stride or stride)

    def specs(self) -> list[tf.TensorSpec]:
        """Returns the leaves of a full micro-batch."""
        return self.format.specs(self.rows)

    def reader(self, epoch: int = 0, position: int = 0) -> Reader:
        """Starts to read at `position` in `epoch`."""
        return self.streams.reader(epoch, position, self.is_brief)

    def _layout(self, micro_batches: int, size: int | None, piece: int | None) -> BatchLayout:
        replicas, batches_per_update = self._group.replicas, self.source.batches_per_update
        if size is None:
            cuts = -(-micro_batches // batches_per_update) if batches_per_update else 1
            return BatchLayout(
                None, cuts * (batches_per_update or micro_batches), replicas, cuts=cuts
            )
        is_one_by_one = self.format.kept_whole or self.format.is_unpadded
        if piece := 1 if is_one_by_one else piece and min(piece, size):
            share = -(-size // self.source.shards) * self.source.shards
            return BatchLayout(size, -(-share // (piece * replicas)), replicas, piece)
        hosts = self._hosts if self._reads_apart else None
        return BatchLayout(size, min(micro_batches, size), replicas, hosts=hosts)

    def _arrange(self, layout: BatchLayout) -> None:
        if layout.batch_size is not None and layout.batch_size < self.source.shards:
            raise UsageError(
                f"per_worker data needs a batch_size of at least {self.source.shards}."
            )
        self.layout = layout

    def _rows_on(self, host: int) -> int:
        layout = self.layout.on_host(host, self.source.shards)
        parts = layout.cuts * layout.replicas
        return -(-self.element_rows // parts) if self.format.batched else layout.rows

    def _rows_of_an_element(self) -> int:
        """Returns the most rows in any worker's first element. Refuses data that none has."""
        leaves = tf.nest.flatten(self.first)
        rows = leaves[0].shape[0] if leaves and self.format.batched else len(leaves[:1])
        if not (most := int(self._group.gather([rows]).max())):
            raise UsageError(f"{self.name} is empty. Check its split, paths and filters.")
        return most

    def _compare_workers(self) -> agreement.StreamCheck | None:
        """Refuses data that differs between the workers. Returns the check for later updates."""
        source, group, names = self.source, self._group, agreement.member_names(self.format.spec)
        spec = zlib.crc32(repr(self.format.spec).encode())
        shape = {"its length": source.size or 0, "its shapes or types": spec}
        with tf.device(self.host), looks.undone(source):
            agreement.check_data(group, self.name, shape | source.checksums())

        once, again = (
            _checksums(each, len(names)) for each in (self.first, self.again or self.first)
        )
        # A member that a map augments from a state may differ, while the examples are the same.
        repeats = np.flatnonzero(group.gather(np.equal(once, again)).all(0)).tolist()
        at_start = range(len(names)) if isinstance(source, DatasetSource) else repeats
        agreement.check_data(group, self.name, {names[n]: once[n] for n in at_start})
        if batching.loads_own_rows(source, self.format) or source.is_at_hand:
            return None
        self.format.compared = repeats or list(at_start)
        compared = [names[n] for n in self.format.compared]
        return agreement.StreamCheck(group, self.name, compared) if compared else None


def _checksums(elements: list[Nest], leaves: int) -> list[int]:
    """Returns a checksum of each leaf, over all of `elements`."""
    rows = [tf.nest.flatten(element) for element in elements]
    return [checksums.of([row[n] for row in rows]) for n in range(leaves)]
