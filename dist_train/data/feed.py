"""A feed: one source, checked against the config and distributed to the replicas."""

import copy
import dataclasses
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from dist_train import internals
from dist_train.config import Config
from dist_train.data import shares
from dist_train.data.elements import Form, looks_batched, peek
from dist_train.data.shares import Layout, Share
from dist_train.data.sources import DatasetSource, IndexedSource, Order, as_source
from dist_train.errors import UsageError
from dist_train.group import Group

_SAMPLE_SIZE = 2
_DEFAULT_EVAL_BATCH = 32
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


class Feed:
    """Makes distributed iterators that start at any position and yield a `Share` per update."""

    _distributed: Any
    _start: tuple[int, int]

    def __init__(
        self,
        data: Any,
        config: Config,
        group: Group,
        *,
        name: str,
        training: bool,
        input_rank: int | None = None,
        keep_float64: bool = False,
    ) -> None:
        self.name = name
        self.source = as_source(data).open(group.index, group.size)
        self._group = group
        self._seed = config.seed
        spec, self._first = peek(self.source, _SAMPLE_SIZE, name)
        expected = config.batch_size is None
        seen = looks_batched(self.source, spec, next(iter(self._first), None), input_rank)
        self.batching_is_assumed = seen is None
        batched = expected if seen is None else seen
        if training and batched != expected:
            raise UsageError((BATCHED_ALREADY if batched else NOT_BATCHED).format(name=name))
        if not training and self.source.infinite:
            raise UsageError(f"{name} never ends. Remove .repeat(), or add .take(n).")
        self.form = Form(spec, batched, keep_float64)
        self._shuffle = config.shuffle and training and not batched
        # Sources that can seek run on from one epoch to the next without a new iterator.
        self.spans_epochs = training and self.source.seekable
        self.element_rows = self._agree_with_other_workers()
        self._arrange(Layout(None if batched else config.batch_size or _DEFAULT_EVAL_BATCH, 1, 1))

    def arranged(self, micro_batches: int, batch_size: int | None = None) -> "Feed":
        """The same data with each update cut into `micro_batches`."""
        feed = copy.copy(self)
        size = None if self.form.batched else batch_size or self.layout.batch_size
        count = min(micro_batches, size or micro_batches)
        feed._arrange(Layout(size, count, self._group.replicas))
        return feed

    @property
    def examples_per_update(self) -> int:
        """Exact for unbatched data, and judged by the first element for batched data."""
        return self.layout.batch_size or self.element_rows * self.layout.micro_batches

    @property
    def updates_per_epoch(self) -> int | None:
        size = self.source.size
        return None if size is None else -(-size // self.layout.stride)

    @property
    def rows(self) -> int:
        """The most examples that a replica takes at once."""
        if self.form.batched:
            return -(-self.element_rows // self._own_layout.replicas)
        return self._own_layout.rows

    @property
    def is_bounded(self) -> bool:
        """Whether `rows` and the shapes of `specs` bound every micro-batch on every worker."""
        known = all(leaf.shape.is_fully_defined() for leaf in tf.nest.flatten(self.form.spec))
        return known and self.source.shards == 1

    def always_full(self, position: int) -> bool:
        """Whether every micro-batch of every replica, from `position` on, has the same shape."""
        layout, size = self.layout, self.source.size
        whole = self.source.infinite or (size is not None and size % layout.stride == 0)
        if not whole or position % layout.stride or self.form.varying or self.source.shards > 1:
            return False
        if self.form.batched:
            height = tf.nest.flatten(self.form.spec)[0].shape[0]
            return height is not None and height % layout.replicas == 0
        return layout.stride % (layout.micro_batches * layout.replicas) == 0

    def sample(self, rows: int) -> tuple[tf.Tensor, ...]:
        """The leaves of a micro-batch, made of the first elements, to build and probe with."""
        first = self._first or [shares.empty_like(self.form.spec)]
        if self.form.varying or self.form.batched:
            first = first[:1]
        columns = zip(*map(self.form.flatten, first), strict=True)
        leaves = [column[0] if self.form.batched else tf.stack(column) for column in columns]
        return tuple(tf.gather(leaf, np.arange(rows) % leaf.shape[0]) for leaf in leaves)

    def specs(self) -> list[tf.TensorSpec]:
        """The leaves of a full micro-batch."""
        example = tf.function(self.form.flatten, autograph=False).get_concrete_function(
            self.form.spec
        )
        shapes = [leaf.shape[1:] if self.form.batched else leaf.shape for leaf in example.outputs]
        return [
            tf.TensorSpec([self.rows, *shape], leaf.dtype)
            for leaf, shape in zip(example.outputs, shapes, strict=True)
        ]

    def cut(self, share: Share, index: Any) -> list[tf.Tensor]:
        """The leaves of one micro-batch of a share, at their real sizes."""
        leaves = [leaf[index][: share.rows[index]] for leaf in share.leaves]
        for position, extent in zip(self.form.varying, share.extents, strict=False):
            leaf = leaves[position]
            size = tf.concat([[share.rows[index]], extent[index]], 0)
            static = [None, *self.form.shapes[position]]
            leaves[position] = tf.ensure_shape(tf.slice(leaf, tf.zeros_like(size), size), static)
        return leaves

    def calls_python(self) -> bool:
        """Whether reading the data needs the process that built the pipeline."""
        return any(
            "PyFunc" in kind for kind in internals.dataset_operations(self.local_dataset(0, 0))
        )

    def iterator(self, epoch: int = 0, position: int = 0) -> Any:
        if self._distributed is None or self._start != (epoch, position):
            self._start = (epoch, position)
            self._distributed = self._group.strategy.distribute_datasets_from_function(
                lambda context: self.local_dataset(epoch, position, context),
                self._input_options(),
            )
        return iter(self._distributed)

    def local_dataset(
        self, epoch: int, position: int, context: tf.distribute.InputContext | None = None
    ) -> tf.data.Dataset:
        """One host's endless stream of shares, replica by replica."""
        hosts = context.num_input_pipelines if context else self._group.size
        host = context.input_pipeline_id if context else self._group.index
        each = self._group.replicas // hosts
        own = range(each) if self.source.shards > 1 else range(host * each, (host + 1) * each)
        if own not in self._epochs:
            self._epochs[own] = self._trace_epoch(own)
        make = self._epochs[own]
        stride = self.layout.stride
        start = position // stride * self._own_layout.stride if self.source.shards > 1 else position
        epochs = tf.data.Dataset.range(epoch, 2**28 if self.spans_epochs else epoch + 1)
        updates = epochs.flat_map(
            tf.autograph.experimental.do_not_convert(
                lambda number: make(number, tf.cast(number == epoch, tf.int64) * start)
            )
        )
        # A worker that has run out joins in with empty shares until all have. Never ending
        # also spares tf.distribute a collective per step to ask who has data.
        idle = tf.data.Dataset.from_tensors(shares.empty_like(updates.element_spec)).repeat()
        stream = updates.concatenate(idle).prefetch(2).unbatch()
        stream = stream.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
        options = tf.data.Options()
        if isinstance(self.source, DatasetSource):
            options = self.source.dataset.options().merge(options)
        options.deterministic = True
        options.experimental_optimization.inject_prefetch = False
        return stream.with_options(options)

    def _input_options(self) -> tf.distribute.InputOptions:
        group = self._group
        if group.device_type != "CPU" and group.has_devices:
            return _TO_DEVICE
        # Replicas that can each look up their own rows need no thread to deal them out.
        indexed = isinstance(self.source, IndexedSource) and not self.form.varying
        mirrored = isinstance(group.strategy, tf.distribute.MirroredStrategy)
        return _ON_HOST_APART if indexed and mirrored else _ON_HOST

    def _trace_epoch(self, own: range) -> Any:
        source, form, layout = self.source, self.form, self._own_layout
        seed, shuffle = self._seed, self._shuffle

        def epoch(number: tf.Tensor, start: tf.Tensor) -> tf.data.Dataset:
            # Dataset.shuffle mixes in the global seed, which another runner may have changed.
            tf.compat.v1.get_default_graph().seed = seed % (2**31 - 2) + 1
            return shares.epoch_shares(
                source, form, layout, own, Order(seed, number, shuffle), start
            )

        scalar = tf.TensorSpec([], tf.int64)
        return tf.function(epoch, autograph=False).get_concrete_function(scalar, scalar)

    def _arrange(self, layout: Layout) -> None:
        self.layout = self._own_layout = layout
        self._epochs: dict[range, Any] = {}
        self._distributed = None
        self._start = (0, 0)
        workers = self.source.shards
        if workers > 1:
            size = layout.batch_size
            if size is not None:
                if size < workers:
                    raise UsageError(f"per_worker data needs a batch_size of at least {workers}.")
                size = size // workers + (self._group.index < size % workers)
            replicas = len(self._group.devices)
            self._own_layout = dataclasses.replace(layout, batch_size=size, replicas=replicas)

    def _agree_with_other_workers(self) -> int:
        """Checks that the data is there and is shared. Returns the rows of one element."""
        leaves = tf.nest.flatten(self._first)
        rows = leaves[0].shape[0] if leaves and self.form.batched else len(leaves[:1])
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
