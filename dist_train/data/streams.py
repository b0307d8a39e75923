"""Builds the `tf.data` streams of an input pipeline, and distributes them to the replicas."""

import dataclasses
from collections.abc import Iterator, Mapping

import tensorflow as tf

from dist_train.compat import collectives, datasets, internals
from dist_train.compat.tensor_types import ConcreteFunction, Nest
from dist_train.data import batching, looks, own_loops
from dist_train.data.delivery import Delivered, Delivery, Reader, UpdateShape
from dist_train.data.elements import ElementFormat
from dist_train.data.layout import BatchLayout
from dist_train.data.order import Order, no_autograph
from dist_train.data.sources import DatasetSource, IndexedSource, Source
from dist_train.distribute.worker_group import WorkerGroup


@dataclasses.dataclass(kw_only=True, eq=False)
class Streams:
    """Makes iterators that start at any position of any epoch, and yield one update at a time.

    Attributes:
        sources: The opened source of each host that has data of its own, and of this one.
        spans_epochs: Whether an iterator goes on into the next epoch, which it then reads ahead.
        may_end_apart: Whether one worker's data could end before another's. Its loop must then
            not stop on its own, since the others would wait for it in their next collective.
        reshuffles: Whether each epoch has its own order and random draws, as in training.
        is_look: Whether the iterators are for trials, as in `Order`.
    """

    group: WorkerGroup
    sources: Mapping[int, Source]
    format: ElementFormat
    layout: BatchLayout
    delivery: Delivery
    seed: int
    shuffle: bool
    spans_epochs: bool
    may_end_apart: bool
    reshuffles: bool
    is_look: bool

    def __post_init__(self) -> None:
        group = self.group
        self._source = self.sources[group.index]
        self._context = tf.distribute.InputContext(group.size * len(group.hosts), group.index)
        self._epochs: dict[tuple[int, range, bool], tuple[int | None, ConcreteFunction]] = {}
        self._calls_python: bool | None = None
        self._latest: dict[tuple[int, int], tf.distribute.DistributedDataset] = {}

    def reader(self, epoch: int, position: int, is_brief: bool) -> Reader:
        """Starts to read at `position` in `epoch`.

        Args:
            is_brief: Whether too little will be read to repay a pipeline for each replica.
        """
        with tf.device(self.group.host), own_loops.left_alone():
            if (epoch, position) not in self._latest:
                self._latest = {(epoch, position): self._distribute(epoch, position, is_brief)}
            iterator = iter(self._latest[epoch, position])
            return Reader(iterator, self.delivery.first_shape(lambda: self.take(iterator)))

    def take(
        self, iterator: tf.distribute.DistributedIterator, shape: UpdateShape | None = None
    ) -> Delivered:
        """Returns the next update's input. A TPU's trace has to be told the update's `shape`."""
        element, group = iterator.get_next(), self.group
        if isinstance(iterator, tf.data.Iterator):
            element = tf.nest.map_structure(lambda p: group.per_replica(tf.unstack(p)), element)
        delivered = self.delivery.unwrap(element, shape)
        return delivered._replace(more=None) if self.may_end_apart else delivered

    def local_dataset(
        self, epoch: int, position: int, context: tf.distribute.InputContext | None = None
    ) -> tf.data.Dataset:
        """Returns one host's endless stream of `ReplicaBatch`es, for its replicas in turn."""
        context = context or self._context
        make = self._epoch_function(context, epoch, resumes=position > 0)
        start, _ = self._start_on_host(context.input_pipeline_id, position)
        epochs = tf.data.Dataset.range(epoch, 2**28 if self.spans_epochs else epoch + 1)

        def one_epoch(number: tf.Tensor) -> tf.data.Dataset:
            seeded_by = number if self.reshuffles else tf.constant(epoch, tf.int64)
            return make(seeded_by, tf.cast(number == epoch, tf.int64) * start)

        updates = epochs.flat_map(no_autograph(one_epoch))
        # A worker that has run out joins in with empty batches until all have. Never ending
        # also spares tf.distribute a collective per step to ask who has data.
        idle = tf.data.Dataset.from_tensors(batching.empty_like(updates.element_spec)).repeat()
        return updates.concatenate(idle).prefetch(2).unbatch()

    def elements_of_update(self, epoch: int, position: int) -> list[Nest]:
        """Reads the source's elements for one update again, as they were before any batching."""
        start, layout = self._start_on_host(self.group.index, position)

        @tf.function(autograph=False)
        def read() -> tf.data.Dataset:
            order = self._order(tf.constant(epoch, tf.int64))._replace(is_look=True)
            return self._source.elements(order, tf.constant(start, tf.int64)).take(layout.stride)

        with tf.device(self.group.host), looks.undone(self._source):
            return list(read())

    def checksums(self, epoch: int) -> Iterator[int]:
        """Yields each element's checksum, as `Taken` notes it, and reads none ahead."""

        @tf.function(autograph=False)  # It owns the source's Python ops, so it outlives the loop.
        def read() -> tf.data.Dataset:
            order, start = self._order(tf.constant(epoch, tf.int64)), tf.constant(0, tf.int64)
            of_element = no_autograph(lambda *parts: batching.checksums(self.format, parts, 1))
            return self._source.elements(order, start).map(of_element)

        options = tf.data.Options()
        options.deterministic = True
        options.experimental_optimization.inject_prefetch = False
        options.experimental_optimization.map_parallelization = False
        for checksum in read().with_options(options).as_numpy_iterator():
            yield int(checksum[0])

    def describe(self, epoch: int, position: int, offset: int) -> str:
        """Names element `offset` of the update that begins at `position`."""
        order = Order(self.seed, tf.constant(epoch, tf.int64), self.shuffle)
        start, _ = self._start_on_host(self.group.index, position)
        with tf.device(self.group.host):
            return self._source.describe(order, start + offset)

    def map_operations(self) -> set[str]:
        """Returns the kinds of op in the maps that we run."""
        graph = self._epoch_function(self._context).graph.as_graph_def()
        return {node.op for function in graph.library.function for node in function.node_def}

    def calls_python(self) -> bool:
        """Returns whether reading the data needs the process that built the pipeline."""
        if self._calls_python is None:
            with tf.device(self.group.host):
                self._calls_python = datasets.calls_python(self.local_dataset(0, 0))
        return self._calls_python

    def _distribute(
        self, epoch: int, position: int, is_brief: bool
    ) -> tf.distribute.DistributedDataset:
        group = self.group

        def stream(context: tf.distribute.InputContext) -> tf.data.Dataset:
            replicas = group.replicas // context.num_input_pipelines
            batches = self.delivery.wrap(self.local_dataset(epoch, position, context), replicas)
            endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
            options = tf.data.Options()
            source = self.sources.get(context.input_pipeline_id, self._source)
            if isinstance(source, DatasetSource):
                options = source.dataset.options().merge(options)
            else:
                # The tuner's thread can miss its cancellation, and closing the iterator then waits
                # for up to a minute. Without it, a parallel map takes one call for each core.
                options.autotune.enabled = False
            options.deterministic = True
            options.experimental_optimization.inject_prefetch = False
            return batches.apply(endless).with_options(options)

        if self._has_one_iterator(is_brief):
            return stream(tf.distribute.InputContext()).batch(group.replicas, drop_remainder=True)
        has_strings = any(leaf.dtype == tf.string for leaf in tf.nest.flatten(self.format.spec))
        is_indexed = isinstance(self._source, IndexedSource) and not self.format.lengths_vary
        options = self.delivery.options(has_strings, may_divide=is_indexed and not is_brief)
        with collectives.keeping_input_devices(group.strategy):
            return group.strategy.distribute_datasets_from_function(stream, options)

    def _start_on_host(self, host: int, position: int) -> tuple[int, BatchLayout]:
        """Converts a position to one in a host's own data, and returns that host's layout too."""
        layout = self.layout.on_host(host, self._source.shards)
        if self._source.shards == 1:
            return position, layout
        return position // self.layout.stride * layout.stride, layout

    def _order(self, epoch: tf.Tensor) -> Order:
        """Returns an epoch's order, and seeds the graph that is being traced."""
        # Dataset.shuffle mixes in the global seed, which another runner may have changed.
        internals.seed_graph(self.seed % (2**31 - 2) + 1)
        return Order(self.seed, epoch, self.shuffle, self.is_look, self._source.draws_apart)

    def _has_one_iterator(self, is_brief: bool) -> bool:
        """Returns whether a plain iterator feeds every replica, as is cheaper for one on a CPU.

        On a pod it is needed where the data is tied to the first host: a user's `Dataset` and
        lookup tables cannot be copied to the other hosts, and local files are not there.
        """
        if len(self.group.hosts) == 1 or self._source.shards > 1:
            return self.delivery.takes_plain_iterator(is_brief)
        captured = self._epoch_function(self._context).captured_inputs
        holds_resources = any(tensor.dtype in (tf.resource, tf.variant) for tensor in captured)
        return holds_resources or self._source.reads_local_files or self.calls_python()

    def _epoch_function(
        self, context: tf.distribute.InputContext, only: int | None = None, resumes: bool = False
    ) -> ConcreteFunction:
        """Returns a traced function from an epoch and a position to one host's updates.

        Args:
            only: The epoch that it will be called with, for a source that has to know that.
            resumes: As in `Order`.
        """
        host, each = context.input_pipeline_id, self.group.replicas // context.num_input_pipelines
        shards = self._source.shards
        replicas = range(each) if shards > 1 else range(host * each, (host + 1) * each)
        source, layout = self.sources.get(host, self._source), self.layout.on_host(host, shards)

        def epoch(number: tf.Tensor, start: tf.Tensor) -> tf.data.Dataset:
            order = self._order(number if only is None else tf.constant(only, tf.int64))
            order = order._replace(resumes=resumes)
            return batching.epoch_batches(source, self.format, layout, replicas, order, start)

        resumes &= isinstance(source, DatasetSource)  # No other source's trace depends on it.
        traced_for, traced = self._epochs.get((host, replicas, resumes), (None, None))
        if not source.needs_constant_epoch:
            only = None
        elif only is None:
            only = traced_for or 0
        if traced is None or traced_for != only:
            scalar = tf.TensorSpec([], tf.int64)
            with tf.init_scope():
                traced = tf.function(epoch, autograph=False).get_concrete_function(scalar, scalar)
            self._epochs[host, replicas, resumes] = only, traced
        return traced
