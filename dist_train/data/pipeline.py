"""The input pipeline: one source, checked against the config and distributed to the replicas."""

import copy
import dataclasses
import math
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from dist_train.compat import collectives, datasets, internals
from dist_train.config import Config
from dist_train.data import batching
from dist_train.data.delivery import Delivered, Reader, delivery_for
from dist_train.data.elements import ElementFormat, has_uneven_members, looks_batched, peek
from dist_train.data.layout import BatchLayout, row_counts
from dist_train.data.order import Order, plain
from dist_train.data.samples import CHECKED_EXAMPLES, SAMPLE_SIZE
from dist_train.data.sources import DatasetSource, IndexedSource, Source, as_source
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.errors import UsageError

_DEFAULT_EVAL_BATCH = 32
_MOST_PIPELINES = 4  # Each takes a quarter of a second to start.
# An iterator's spec includes the identity of its options, so new ones would cause a trace.
_TO_DEVICE = tf.distribute.InputOptions()
_ON_HOST = tf.distribute.InputOptions(experimental_fetch_to_device=False)
_ON_HOST_APART = tf.distribute.InputOptions(
    experimental_fetch_to_device=False,
    experimental_replication_mode=tf.distribute.InputReplicationMode.PER_REPLICA,
)

BATCHED_ALREADY = (
    "{name} is batched already, so batch_size would batch it twice. Leave batch_size unset, or "
    "remove .batch() from the data. If each element really is one example, say so with "
    "dist_train.data.dataset(data, batched=False)."
)
NOT_BATCHED = "{name} holds single examples, so it needs a batch size. Set batch_size."


class InputPipeline:
    """Makes distributed iterators that start at any position, and yield one update at a time.

    Attributes:
        source: The opened source. With `per_worker` data, this process's first part.
        format: The structure and shapes of its elements.
        layout: How an update is divided.
        first: The first few elements.
        spans_epochs: Whether a reader goes on into the next pass, which it then reads ahead.
        is_brief: Whether too little will be read to repay a pipeline for each replica.
    """

    is_brief = False
    _distributed: Any  # The dataset that starts at `_start`.
    _start: tuple[int, int] | None

    def __init__(
        self,
        data: Any,
        config: Config,
        group: WorkerGroup,
        *,
        name: str,
        training: bool,
        input_rank: int | None = None,
        keep_float64: bool = False,
        skips_passes: bool = False,
        has_lanes: bool = True,
    ) -> None:
        self.name = name
        self._group, self.host = group, group.host
        self._hosts = group.size * len(group.hosts)
        self._reads_apart = False
        self._seed = config.seed
        self._sources: dict[int, Source] = {}  # By host, where each has its own data.
        peeked, count = [], CHECKED_EXAMPLES if training and config.batch_size else SAMPLE_SIZE
        for index, host in enumerate(group.hosts, group.index):
            with tf.device(host):
                own = self._sources[index] = as_source(data).open(index, self._hosts)
                own.skips_passes = skips_passes and own.infinite
                own.lanes = own.lanes if has_lanes else 1
                peeked.append(peek(own, count, name))
            if own.shards == 1:
                break
        self.source = self._sources[group.index]
        spec, self.first, is_constant = next((each for each in peeked if each.first), peeked[0])
        expected = config.batch_size is None
        if training and not self.source.joins:
            config.check_batch_size()
        seen = looks_batched(self.source, spec, next(iter(self.first), None), input_rank)
        self.batching_is_assumed = seen is None
        batched = expected if seen is None else seen
        if training and batched != expected:
            raise UsageError((BATCHED_ALREADY if batched else NOT_BATCHED).format(name=name))
        if not training and self.source.infinite:
            raise UsageError(f"{name} never ends. Remove .repeat(), or add .take(n).")
        uneven = batched and group.gather([any(map(has_uneven_members, self.first))]).any()
        self.format = ElementFormat(spec, batched, keep_float64, bool(uneven))
        self._shuffle = (
            config.shuffle and training and (not batched or self.source.shuffles_batches)
        )
        self._training = training
        is_shared = self.source.shards == 1
        self.spans_epochs = is_shared and (is_constant or (training and self.source.seekable))
        self.element_rows = self._agree_with_other_workers()
        size = self.source.batch_size or config.batch_size or _DEFAULT_EVAL_BATCH
        if uneven and self.source.joins:
            size = self.source.joins
        elif uneven:
            size = int(config.accumulation_steps) if training else group.replicas
        self._arrange(self._layout(1, None if self.format.batched else size, None))

    def arranged(
        self, micro_batches: int, batch_size: int | None = None, piece: int | None = None
    ) -> "InputPipeline":
        """The same data with each update cut into `micro_batches`, or into pieces of `piece`."""
        pipeline, size = copy.copy(self), self.layout.batch_size
        if batch_size is None:
            piece = piece or self.layout.piece
        elif size:
            size = batch_size
        pipeline._arrange(self._layout(micro_batches, size, piece))
        return pipeline

    def read_apart(self) -> "InputPipeline":
        """The same updates with their rows in another order, if hosts then read fewer files."""
        pipeline = copy.copy(self)
        shares = math.gcd(self._hosts, self.source.lanes, self.layout.stride)
        pipeline._reads_apart = shares > 1 and self._shuffle and not self.format.varying
        return pipeline.arranged(self.layout.micro_batches)

    @property
    def examples_per_update(self) -> int:
        """Exact for unbatched data, and judged by the first element for batched data."""
        return self.layout.batch_size or self.element_rows * self.layout.stride

    @property
    def updates_per_epoch(self) -> int | None:
        size = self.source.size
        return None if size is None else -(-size // self.layout.stride)

    @property
    def rows(self) -> int:
        """The most examples that a replica takes at once."""
        return self._rows_on(self._group.index)

    @property
    def most_rows(self) -> int:
        """The most that any worker's replicas take."""
        return self._rows_on(0)

    @property
    def may_grow(self) -> bool:
        """Whether a later batch may have more examples than the first."""
        if not self.format.batched or tf.nest.flatten(self.format.spec)[0].shape[0] is not None:
            return False
        if not isinstance(self.source, DatasetSource):
            return True
        return datasets.last_batch_size(self.source.dataset) != self.element_rows

    @property
    def is_bounded(self) -> bool:
        """Whether `rows` and the shapes of `specs` bound every micro-batch on every worker."""
        return self.format.is_fixed and self.source.shards == 1

    def always_full(self, position: int) -> bool:
        """Whether every micro-batch of every replica, from `position` on, has the same shape."""
        layout, size = self.layout, self.source.size
        whole = self.source.infinite or (size is not None and size % layout.stride == 0)
        if not whole or position % layout.stride or self.format.varying or self.source.shards > 1:
            return False
        if self.format.batched:
            height = tf.nest.flatten(self.format.spec)[0].shape[0]
            return height is not None and height % (layout.cuts * layout.replicas) == 0
        return layout.stride == layout.micro_batches * layout.replicas * layout.rows

    def last_row_counts(self) -> np.ndarray | None:
        """How an epoch's last update is divided, as [replica, micro-batch], if that is known."""
        size, stride = self.source.size, self.layout.stride
        if not size or self.format.batched:
            return None
        with tf.device(self._group.host):
            return row_counts(self.layout, size % stride or stride)

    def own_operations(self) -> set[str]:
        """The kinds of op in the maps that we run."""
        graph = self._epoch_function(self._own_context()).graph.as_graph_def()
        return {node.op for function in graph.library.function for node in function.node_def}

    def specs(self) -> list[tf.TensorSpec]:
        """The leaves of a full micro-batch."""
        return self.format.specs(self.rows)

    def calls_python(self) -> bool:
        """Whether reading the data needs the process that built the pipeline."""
        with tf.device(self._group.host):
            operations = datasets.operations(self.local_dataset(0, 0))
        return any("PyFunc" in kind for kind in operations)

    def reader(self, epoch: int = 0, position: int = 0) -> Reader:
        """Starts to read at `position` in `epoch`."""
        with tf.device(self._group.host):
            if self._start != (epoch, position):
                self._start, self._distributed = (
                    (epoch, position),
                    self._distribute(epoch, position),
                )
            iterator = iter(self._distributed)
            announces = self._group.policy.static_shapes
            return Reader(iterator, np.array(self.take(iterator).next_rows) if announces else None)

    def take(self, iterator: Any) -> Delivered:
        """The next update's input."""
        element, group = iterator.get_next(), self._group
        if self._has_one_iterator():
            element = tf.nest.map_structure(lambda p: group.per_replica(tf.unstack(p)), element)
        return self._delivery.unwrap(element)

    def local_dataset(
        self, epoch: int, position: int, context: tf.distribute.InputContext | None = None
    ) -> tf.data.Dataset:
        """One host's endless stream of `ReplicaBatch`es, for each of its replicas in turn."""
        make = self._epoch_function(context or self._own_context())
        start = position
        if self.source.shards > 1:
            host = (context or self._own_context()).input_pipeline_id
            start = position // self.layout.stride * self._layout_of(host).stride
        epochs = tf.data.Dataset.range(epoch, 2**28 if self.spans_epochs else epoch + 1)

        def one_pass(number: tf.Tensor) -> tf.data.Dataset:
            seeded_by = number if self._training else tf.constant(epoch, tf.int64)
            return make(seeded_by, tf.cast(number == epoch, tf.int64) * start)

        updates = epochs.flat_map(plain(one_pass))
        # A worker that has run out joins in with empty batches until all have. Never ending
        # also spares tf.distribute a collective per step to ask who has data.
        idle = tf.data.Dataset.from_tensors(batching.empty_like(updates.element_spec)).repeat()
        return updates.concatenate(idle).prefetch(2).unbatch()

    def _distribute(self, epoch: int, position: int) -> Any:
        group = self._group

        def stream(context: tf.distribute.InputContext) -> tf.data.Dataset:
            replicas = group.replicas // context.num_input_pipelines
            batches = self._delivery.wrap(self.local_dataset(epoch, position, context), replicas)
            endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
            options = tf.data.Options()
            source = self._sources.get(context.input_pipeline_id, self.source)
            if isinstance(source, DatasetSource):
                options = source.dataset.options().merge(options)
            options.deterministic = True
            options.experimental_optimization.inject_prefetch = False
            return batches.apply(endless).with_options(options)

        if self._has_one_iterator():
            return stream(tf.distribute.InputContext()).batch(group.replicas, drop_remainder=True)
        options = _TO_DEVICE if len(group.hosts) == 1 else _ON_HOST
        if group.policy.is_host:
            # Replicas that can each look up their own rows need no thread to deal them out.
            indexed = isinstance(self.source, IndexedSource) and not self.format.varying
            mirrored = isinstance(group.strategy, tf.distribute.MirroredStrategy)
            is_worth_it = group.replicas <= _MOST_PIPELINES and not self.is_brief
            is_apart = indexed and mirrored and is_worth_it
            options = _ON_HOST_APART if is_apart else _ON_HOST
        with collectives.keeping_input_devices(group.strategy):
            return group.strategy.distribute_datasets_from_function(stream, options)

    def _has_one_iterator(self) -> bool:
        """Whether a plain iterator feeds every replica. For a lone CPU replica that is cheaper.

        On a pod it is needed where the data is tied to the first host: a user's `Dataset` and
        lookup tables cannot be copied to the other hosts, and local files are not there.
        """
        if len(self._group.hosts) == 1 or self.source.shards > 1:
            return self._group.replicas == 1 and self._group.policy.is_host
        captured = self._epoch_function(self._own_context()).captured_inputs
        held = any(tensor.dtype in (tf.resource, tf.variant) for tensor in captured)
        return held or self.source.reads_local_files

    def _own_context(self) -> tf.distribute.InputContext:
        return tf.distribute.InputContext(self._hosts, self._group.index)

    def _epoch_function(self, context: tf.distribute.InputContext) -> Any:
        """A traced function from an epoch and a position to one host's updates."""
        host, each = context.input_pipeline_id, self._group.replicas // context.num_input_pipelines
        own = range(each) if self.source.shards > 1 else range(host * each, (host + 1) * each)
        source, layout = self._sources.get(host, self.source), self._layout_of(host)
        element_format, seed, shuffle = self.format, self._seed, self._shuffle

        def epoch(number: tf.Tensor, start: tf.Tensor) -> tf.data.Dataset:
            # Dataset.shuffle mixes in the global seed, which another runner may have changed.
            internals.seed_graph(seed % (2**31 - 2) + 1)
            order = Order(seed, number, shuffle)
            return batching.epoch_batches(source, element_format, layout, own, order, start)

        if (host, own) not in self._epochs:
            scalar = tf.TensorSpec([], tf.int64)
            with tf.init_scope():
                traced = tf.function(epoch, autograph=False).get_concrete_function(scalar, scalar)
            self._epochs[host, own] = traced
        return self._epochs[host, own]

    def _layout(self, micro_batches: int, size: int | None, piece: int | None) -> BatchLayout:
        replicas, joins = self._group.replicas, self.source.joins
        if size is None:
            cuts = -(-micro_batches // joins) if joins else 1
            return BatchLayout(None, cuts * (joins or micro_batches), replicas, cuts=cuts)
        if piece := 1 if self.format.kept_whole else piece and min(piece, size):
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
        self._delivery = delivery_for(self._group, self.rows)
        self._epochs: dict[tuple[int, range], Any] = {}
        self._distributed = None
        self._start = None

    def _rows_on(self, host: int) -> int:
        layout = self._layout_of(host)
        parts = layout.cuts * layout.replicas
        return -(-self.element_rows // parts) if self.format.batched else layout.rows

    def _layout_of(self, host: int) -> BatchLayout:
        """With `per_worker` data, each host fills its own part of an update."""
        hosts, size = self.source.shards, self.layout.batch_size
        if hosts == 1:
            return self.layout
        size = size and size // hosts + (host < size % hosts)
        return dataclasses.replace(
            self.layout, batch_size=size, replicas=self.layout.replicas // hosts
        )

    def _agree_with_other_workers(self) -> int:
        """Checks that the data is there and is shared. Returns the rows of one element."""
        leaves = tf.nest.flatten(self.first)
        rows = leaves[0].shape[0] if leaves and self.format.batched else len(leaves[:1])
        digest = 0
        if isinstance(self.source, DatasetSource) and self.source.shards == 1:
            for leaf in leaves:
                digest = zlib.crc32(tf.io.serialize_tensor(leaf).numpy(), digest)
        facts = self._group.gather([rows, digest, self.source.size or 0])
        if not facts[:, 0].any():
            raise UsageError(f"{self.name} is empty. Check its split, paths and filters.")
        if self.source.shards == 1 and (facts != facts[0]).any():
            raise UsageError(
                f"{self.name} differs between the workers. Give all the same data in the same "
                "order, or give each its own part with dist_train.data.per_worker."
            )
        return int(facts[:, 0].max())
