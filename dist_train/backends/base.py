"""What the rest of the package asks of a kind of device."""

import abc
import contextlib
from collections.abc import Callable, Sequence, Set
from typing import ClassVar, TypeVar

import numpy as np
import tensorflow as tf

from dist_train.backends.accumulators import EagerAccumulator, LoopAccumulator, UnrolledAccumulator
from dist_train.compat import keras_passes
from dist_train.data import checksums
from dist_train.data.delivery import Delivery
from dist_train.data.pipeline import InputPipeline
from dist_train.data.sources import ArraySource, Source
from dist_train.distribute import strategy as strategies
from dist_train.distribute.collectives import Collectives
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.inspection.analysis import SparseForm
from dist_train.update.accumulate import Accumulator
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import Rewrite
from dist_train.update.stats import UpdateStats

_Traced = TypeVar("_Traced")


class Backend(abc.ABC):
    """The devices of one `WorkerGroup`. The defaults suit an accelerator that runs op by op.

    Attributes:
        name: TensorFlow's device type.
        matmul_dtype: The coarsest precision in which float32 matrices may be multiplied.
        half_dtype: The 16-bit type that its collectives take.
        widest_float: The widest type that it computes in.
        pack_megabytes: The default size of a reduce buffer.
        short_run_updates: A run of a small model with fewer updates is not worth compiling.
        busy_matrix_size: The side of a matrix whose product keeps a device busy.
        least_packed_work: The multiplications that repay waiting for a count of live positions.
        drift: How far two replicas' `signature` of a weight may differ by rounding alone.
        compiles_steps: Whether the strategy compiles every step whole, for fixed shapes.
        runs_ahead: Whether the host only queues work, and so does not know how an update ended.
        uses_host_memory: Whether the replicas share their memory with Python.
        kernels_check_indices: Whether an op fails on an index that is out of range.
        takes_strings: Whether a step may read strings.
        why_indivisible: Why a run cannot use just one of the devices, or `None`.
    """

    matmul_dtype: ClassVar[str] = "float32"
    half_dtype: ClassVar[str] = "float16"
    widest_float: ClassVar[tf.DType] = tf.float64
    pack_megabytes: ClassVar[float] = 1.0
    short_run_updates: ClassVar[int] = 0
    busy_matrix_size: ClassVar[int] = 2048
    least_packed_work: ClassVar[int] = 2**34
    drift: ClassVar[float] = 1e-3  # Atomic additions, as in a sparse update, come in any order.
    compiles_steps: ClassVar[bool] = False
    runs_ahead: ClassVar[bool] = False
    uses_host_memory: ClassVar[bool] = False
    kernels_check_indices: ClassVar[bool] = False
    takes_strings: ClassVar[bool] = True
    why_indivisible: ClassVar[str | None] = None

    def __init__(self, group: WorkerGroup) -> None:
        self._group, self.name = group, strategies.device_type(group.strategy)

    # Input.

    @abc.abstractmethod
    def delivery(self, rows: int, may_grow: bool) -> Delivery:
        """Returns how batches reach the replicas. The arguments are those of `Delivery`."""

    def adapt_source(self, source: Source) -> Source:
        """Returns the form of a source that the devices' hosts read best."""
        return source.read_in_place() if isinstance(source, ArraySource) else source

    def check_data(self, pipeline: InputPipeline) -> None:  # noqa: B027
        """Raises `UsageError` for data that the devices cannot take."""

    def check_inputs(self, leaves: Sequence[tf.Tensor], pipeline: InputPipeline) -> None:  # noqa: B027
        """Raises `UsageError` if a traced pass reads one of `leaves` that the devices lack."""

    # The update.

    def accumulator_class(self, context: UpdateContext) -> type[Accumulator]:
        """Returns what cuts a replica's batch into micro-batches, and feeds them to the loop."""
        if context.tracker.runs_eagerly:
            return EagerAccumulator
        return UnrolledAccumulator if context.analysis.syncs else self._loop_class(context)

    def _loop_class(self, context: UpdateContext) -> type[Accumulator]:
        return LoopAccumulator

    def rewrites(self, general: Sequence[Rewrite]) -> list[Rewrite]:
        """Puts its own rewrites among those for every device, from the innermost outwards."""
        return list(general)

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """Replaces the ops that the devices lack, in each program that the block traces."""
        return contextlib.nullcontext()

    def collectives(self) -> Collectives:
        return Collectives(self._group.strategy, self._group.first_replica)

    @property
    def overlaps(self) -> bool:
        """Returns whether a reduce uses a link that is free while the replicas compute."""
        return self.runs_ahead or self._group.size > 1

    @property
    def traces_per_run(self) -> int:
        """Returns how many times `strategy.run` traces its function in this process."""
        return len(self._group.devices)

    def sparse_form(self, is_bounded: bool) -> SparseForm:
        """Returns how a large table's gradient is kept, given whether all shapes have a bound."""
        return SparseForm.PADDED if self._group.size > 1 else SparseForm.RAGGED

    def fixed_row_counts(self, counts: np.ndarray) -> np.ndarray | None:
        """Returns `UpdateContext.row_counts` for these rows in each [replica, micro-batch]."""
        return None

    # Halting.

    def selects(self, is_trial: bool) -> bool:
        """Returns `UpdateContext.selects`. A trial must not skip the optimizer's use of memory."""
        return is_trial

    def goes_on(self, vector: tf.Tensor) -> tf.Tensor | bool:
        """Returns whether the loop starts another update, after one with these `UpdateStats`."""
        stats = UpdateStats.of(vector)
        return stats.ended + stats.halted == 0

    # XLA and Grappler.

    def jit_setting(self, asked: bool | str) -> bool | str:
        """Returns whether we compile with XLA ourselves, given `Config.jit_compile`."""
        return asked

    def why_xla_is_slower(self, operations: Set[str], weights: int, may_try: bool) -> str | None:
        """Returns a reason not to compile a pass that has these op types, or `None`.

        Args:
            weights: The number of values in the model's weights.
            may_try: Whether the ops are so small or the run so long that a trial could pay.
        """
        return None

    def running_once(self) -> contextlib.AbstractContextManager[None]:
        """Skips as much optimization as the devices allow, for a graph that runs only once."""
        return contextlib.nullcontext()

    # Code that runs outside the compiled loop.

    @property
    def plain_device(self) -> str:
        """Returns the device on which plain Keras would keep a model and run it eagerly."""
        return self._group.devices[0]

    def running_eagerly(self, device: str) -> contextlib.AbstractContextManager[object]:
        """Keeps eager code on `device`, which may be the host of an accelerator."""
        is_host = device == self._group.host
        return keras_passes.without_cudnn() if is_host else contextlib.nullcontext()

    def on_first_replica(self, trace: Callable[[], _Traced]) -> _Traced:
        """Calls a function that traces user code, where the first replica would trace it."""
        with self._group.strategy.scope(), tf.device(self._group.devices[0]):
            return trace()

    def handles(self, variable: tf.Variable) -> list[tf.Tensor]:
        """Returns the handles through which a trace may reach a variable."""
        return [part.handle for part in self._group.parts(variable)]

    def is_kept_on_host(self, variable: tf.Variable) -> bool:
        """Returns whether TensorFlow has left a replicated variable off its device."""
        return False

    def checksums(self, value: tf.Tensor) -> list[tf.Tensor]:
        """Returns small tensors that change when `value` does, computed on its own device."""
        width = {2: tf.int16, 4: tf.int32, 8: tf.int64}.get(value.dtype.size, tf.int8)
        table = tf.reshape(tf.cast(tf.bitcast(value, width), tf.int64), [-1, *value.shape[-1:]])
        return [tf.reduce_sum(table, axis) for axis in (0, -1)]

    def signature(self, variable: tf.Variable) -> float:
        """Returns a number by which the copies of a weight are compared."""
        if not variable.dtype.is_floating:
            return float(checksums.of([variable.numpy()]))
        with tf.device(variable.device):
            return float(tf.reduce_sum(tf.abs(tf.cast(variable, tf.float32))))

    # Measures.

    def model_name(self, uses_16_bits: bool) -> str:
        """Returns the maker's name for the devices if their 16-bit peak applies, or else ""."""
        return ""

    def peak_memory(self) -> int | None:
        """Returns the most bytes that any replica has used so far, if that is counted."""
        with contextlib.suppress(ValueError):  # A pod's chips are on other hosts.
            infos = map(tf.config.experimental.get_memory_info, self._group.devices)
            return int(max(info["peak"] for info in infos))
        return None
