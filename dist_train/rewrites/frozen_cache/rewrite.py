"""Computes the outputs of a frozen first part once for each example, and then looks them up.

An example is found by a fingerprint of its content. Every pass also takes a checksum of the frozen
weights, so an entry is never used after anything has changed one of them.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Collection, Sequence

import numpy as np
import tensorflow as tf

from dist_train.compat import tapes
from dist_train.data.pipeline import InputPipeline
from dist_train.inspection import products
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.inspection.graphs import dependents
from dist_train.model import paths
from dist_train.partition.constants import Misfit
from dist_train.rewrites.frozen_cache.prefix import FrozenPrefix
from dist_train.rewrites.frozen_cache.store import OutputStore, Use
from dist_train.rewrites.pass_axes import PassAxes
from dist_train.step.forward_graph import ForwardGraph
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import GraphEdit

LEAST_WORK = 2**22  # The multiplications for each example that repay a lookup.
LEAST_WORK_PER_BYTE = 100  # And those that repay copying a byte of the outputs.
_LEAST_SHARE = 0.15  # Of a pass's multiplications.
_CHECKSUM_WIDTH = 1024


class FrozenCache(GraphEdit):
    """The rewrite for `Config.cache_frozen`.

    Args:
        training: What each objective does in training, which tells the variables that change.
        limit: The most bytes to store.
        evaluated: The data that the run evaluates on.
    """

    name = "cache_frozen"
    remembers = True

    def __init__(
        self, training: Sequence[GraphAnalysis], limit: int, evaluated: Collection[InputPipeline]
    ) -> None:
        self.store = OutputStore(limit)
        # Sets of one form share their graph. They are counted now, while they hold their data.
        counts = [_examples(pipeline) for pipeline in evaluated]
        self._evaluated_examples = None if None in counts else sum(filter(None, counts))
        changed = (v for each in training for v in (*each.variables, *each.written))
        self._changed = {id(paths.backing(variable)) for variable in changed}

    def suits(self, context: UpdateContext) -> bool:
        if context.has_fixed_shapes or context.pipeline.format.padding:
            return False
        # A lookup makes the host wait for a GPU, which only data that is sure to come back repays.
        if context.group.backend.runs_ahead and not context.pipeline.source.is_at_hand:
            return False
        return self.share(context.analysis) >= _LEAST_SHARE

    def share(self, analysis: GraphAnalysis) -> float:
        """Estimates the share of a pass's multiplications that the cache could save."""
        if analysis.gathers_weights or not self._frozen(analysis):
            return 0.0
        frozen, total = self._work(analysis)
        return frozen / total if frozen >= LEAST_WORK else 0.0

    def edit(self, context: UpdateContext, forward: ForwardGraph) -> None:
        backend = context.group.backend
        handles = (handle for v in self._frozen(context.analysis) for handle in backend.handles(v))
        with contextlib.suppress(Misfit):
            axes = PassAxes(forward, context.pipeline.rows)
            prefix = FrozenPrefix(forward, axes, set(map(id, handles)))
            shapes = [axes.shape(tensor) for tensor in prefix.outputs]
            specs = [
                tf.TensorSpec([(shape[0] or 0) // axes.rows, *shape[1:]], tensor.dtype)
                for shape, tensor in zip(shapes, prefix.outputs, strict=True)
            ]
            size = sum(math.prod(spec.shape) * spec.dtype.size for spec in specs)
            read = [*prefix.outputs, *(op.inputs[0] for op in prefix.shape_readers)]
            is_storable = all(axes.row_axis(tensor) == 0 for tensor in read)
            pays = size * LEAST_WORK_PER_BYTE <= self._work(context.analysis)[0]
            if prefix.outputs and prefix.leaves and is_storable and pays:
                training = context.analysis.training
                examples = _examples(context.pipeline) if training else self._evaluated_examples
                use = Use(prefix.digest(), training, examples)
                with tapes.paused():
                    found = _Lookup(prefix, specs, self.store, use, backend.checksums).outputs()
                _substitute(forward, axes, prefix, found)

    def _frozen(self, analysis: GraphAnalysis) -> list[tf.Variable]:
        changed = self._changed | set(map(id, analysis.written))
        return [v for v in analysis.captured if id(v) not in changed and v.dtype.is_numeric]

    def _work(self, analysis: GraphAnalysis) -> tuple[int, int]:
        """Estimates the multiplications for one example in the frozen part, and in all the pass."""
        operations, frozen = analysis.graph.get_operations(), set(map(id, self._frozen(analysis)))
        changed = (variable for variable in analysis.captured if id(variable) not in frozen)
        moving = dependents(analysis.placeholders(changed, analysis.pipeline.group))
        work = {op: products.multiplications(op) or 0 for op in operations}
        fixed = sum(count for op, count in work.items() if op not in moving)
        return fixed // analysis.pipeline.rows, sum(work.values()) // analysis.pipeline.rows


def _examples(pipeline: InputPipeline) -> int | None:
    """Returns about how many examples one pass over the data has, if that is known."""
    size = pipeline.source.size
    return size and size * pipeline.examples_per_update // pipeline.layout.stride


def _substitute(
    forward: ForwardGraph, axes: PassAxes, prefix: FrozenPrefix, found: Sequence[tf.Tensor]
) -> None:
    rows = tf.shape(prefix.leaves[0])[0]
    for op in prefix.shape_readers:
        first, *others = axes.shape(op.inputs[0])
        shape = tf.stack([rows * ((first or 0) // axes.rows), *others])
        forward.substitute(op.outputs[0], tf.cast(shape, op.outputs[0].dtype))
    for old, new in zip(prefix.outputs, found, strict=True):
        forward.substitute(old, tf.reshape(new, [-1, *axes.shape(old)[1:]]))


class _Lookup:
    """Builds the ops that take a prefix's outputs from the store, and compute the missing ones.

    Args:
        specs: Of each output's part for one example.
    """

    def __init__(
        self,
        prefix: FrozenPrefix,
        specs: Sequence[tf.TensorSpec],
        store: OutputStore,
        use: Use,
        checksums: Callable[[tf.Tensor], list[tf.Tensor]],
    ) -> None:
        self._prefix, self._specs, self._checksums = prefix, specs, checksums
        # TensorFlow may keep a graph's Python functions for good, and they must not hold the store.
        self._known = weakref.proxy(store), use
        self._rows = tf.shape(prefix.leaves[0])[0]

    def outputs(self) -> list[tf.Tensor]:
        """Returns each output as [rows, ...spec]."""
        is_on = _on_host(functools.partial(_is_on, *self._known), [self._rows], [tf.bool])[0]
        nothing = tf.zeros([0], tf.uint8), tf.zeros([self._rows, 0], tf.uint8)
        weights, keys = tf.cond(tf.reshape(is_on, []), self._fingerprints, lambda: nothing)
        blanks = [np.zeros(spec.shape, spec.dtype.as_numpy_dtype) for spec in self._specs]
        find, dtypes = (
            functools.partial(_find, *self._known, blanks),
            [s.dtype for s in self._specs],
        )
        missing, *found = _on_host(find, [weights, keys], [tf.int64, *dtypes])
        missing.set_shape([None])

        def completed() -> list[tf.Tensor]:
            leaves = self._prefix.leaves
            # A graph for a fixed number of rows has to compute them all.
            is_partial = leaves[0].shape[0] is None
            rows = missing if is_partial else tf.range(leaves[0].shape[0], dtype=tf.int64)
            given = {x.name: tf.gather(x, rows) if is_partial else x for x in leaves}
            new = [
                tf.reshape(output, [-1, *spec.shape])
                for output, spec in zip(self._prefix.computed(given), self._specs, strict=True)
            ]
            keep = functools.partial(_keep, *self._known)
            places = _on_host(keep, [weights, keys, rows, *new], [tf.int64])[0]
            places = tf.reshape(places, [-1, 1])
            return [
                tf.tensor_scatter_nd_update(a, places, b) for a, b in zip(found, new, strict=True)
            ]

        return tf.nest.flatten(tf.cond(tf.size(missing) > 0, completed, lambda: list(found)))

    def _fingerprints(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns bytes for the weights, and a row of them for each example."""
        values = [tapes.value_of(each) for each in self._prefix.weights]
        sums = [tf.zeros([1])]
        for dtype in dict.fromkeys(value.dtype for value in values):
            flat = tf.concat([tf.reshape(v, [-1]) for v in values if v.dtype == dtype], 0)
            flat = tf.pad(flat, [[0, -tf.size(flat) % _CHECKSUM_WIDTH]])
            sums += self._checksums(tf.reshape(flat, [-1, _CHECKSUM_WIDTH]))
        weights = tf.concat([tf.fingerprint(tf.reshape(each, [1, -1]))[0] for each in sums], 0)
        return weights, tf.concat(list(map(tf.fingerprint, self._prefix.leaves)), 1)


def _on_host(
    function: Callable[..., object], inputs: Sequence[tf.Tensor], dtypes: Sequence[tf.DType]
) -> list[tf.Tensor]:
    """Calls Python in an op without state, which the replicas then need not run in turn."""
    return tf.nest.flatten(tf.numpy_function(function, list(inputs), list(dtypes), stateful=False))


def _is_on(store: OutputStore, use: Use, _: np.ndarray) -> np.bool_:
    return np.bool_(store.is_on(use))


def _find(
    store: OutputStore, use: Use, blanks: list[np.ndarray], weights: np.ndarray, keys: np.ndarray
) -> list[np.ndarray]:
    """Returns the rows that are missing, and then each output with zeros in those rows."""
    entries = store.find(use, weights.tobytes(), [key.tobytes() for key in keys])
    missing = np.array([n for n, entry in enumerate(entries) if entry is None], np.int64)
    outputs = [np.zeros((len(keys), *blank.shape), blank.dtype) for blank in blanks]
    for n, entry in enumerate(entries):
        for output, value in zip(outputs, entry or (), strict=False):
            output[n] = value
    return [missing, *outputs]


def _keep(
    store: OutputStore,
    use: Use,
    weights: np.ndarray,
    keys: np.ndarray,
    rows: np.ndarray,
    *outputs: np.ndarray,
) -> np.ndarray:
    store.keep(use, weights.tobytes(), [key.tobytes() for key in keys[rows]], outputs)
    return rows.copy()
