"""Replicas on the CPU that also runs Python and the input pipeline."""

import contextlib
from collections.abc import Mapping, Sequence, Set

import tensorflow as tf

from dist_train.backends.accumulators import LoopAccumulator
from dist_train.backends.base import Backend
from dist_train.compat import collectives, internals
from dist_train.data import checksums
from dist_train.data.delivery import Delivery
from dist_train.distribute.collectives import Collectives
from dist_train.host import hardware
from dist_train.rewrites.deferred_matmuls import DeferredMatmuls
from dist_train.rewrites.onednn import SmallMapGradients, UnfusedBias
from dist_train.update.accumulate import Accumulator
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import Rewrite

# With weights of more values than this, a CPU spends its time in matrix products, which XLA runs no
# faster. Timing it would double the wait for the first update.
_MATMUL_BOUND = 2**25


class CpuBackend(Backend):
    short_run_updates = 1000
    busy_matrix_size = 384
    least_packed_work = 2**24
    drift = 0.0
    uses_host_memory = kernels_check_indices = True

    def delivery(self, rows: int, may_grow: bool) -> Delivery:
        return Delivery(self._group, rows, may_grow)

    def _loop_class(self, context: UpdateContext) -> type[Accumulator]:
        return _CpuAccumulator

    def rewrites(self, general: Sequence[Rewrite]) -> list[Rewrite]:
        return [SmallMapGradients(), *general, UnfusedBias(), DeferredMatmuls()]

    def collectives(self) -> Collectives:
        strategy = self._group.strategy
        kind = Collectives if collectives.group_key(strategy) else _Copies
        return kind(strategy, self._group.first_replica)

    def why_xla_is_slower(self, operations: Set[str], weights: int, may_try: bool) -> str | None:
        if any("Conv" in kind or "Pool" in kind for kind in operations):
            return "XLA's convolutions are slow on a CPU"
        if not may_try:
            return "the run is too short to try it"
        return "XLA does not speed up a large model on a CPU" if weights > _MATMUL_BOUND else None

    def running_once(self) -> contextlib.AbstractContextManager[None]:
        return internals.without_grappler()

    def running_eagerly(self, device: str) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def checksums(self, value: tf.Tensor) -> list[tf.Tensor]:
        return [tf.fingerprint(tf.reshape(value, [1, -1]))]  # Only a CPU has this op.

    def signature(self, variable: tf.Variable) -> float:
        return float(checksums.of([variable.numpy()]))

    def peak_memory(self) -> int | None:
        return hardware.peak_memory()


class _CpuAccumulator(LoopAccumulator):
    def _attributes(self) -> Mapping[str, bool]:
        """Keeps a pass with max pooling from being inlined.

        In a graph with a loop, TensorFlow picks oneDNN's pooling gradient only by chance, and its
        own is several times slower. A function that is not inlined has no loop around it.
        """
        return internals.NOT_INLINED if "MaxPoolGrad" in self._analysis.operations else {}


class _Copies(Collectives):
    """One process's CPUs gather by copying. A failed step then leaves no collective to abort."""

    def _concat_each(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        sent = list(map(collectives.sendable, tensors))
        joined = tf.distribute.get_replica_context().all_gather(sent, axis=0)
        return [tf.cast(new, old.dtype) for new, old in zip(joined, tensors, strict=True)]
