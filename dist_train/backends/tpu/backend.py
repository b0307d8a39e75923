"""The backend for TPUs. Gradients are always dense there, and strings cannot be input."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf

from dist_train.backends.base import Backend
from dist_train.backends.tpu import limits, warps
from dist_train.backends.tpu.accumulator import TpuAccumulator
from dist_train.backends.tpu.collectives import TpuCollectives
from dist_train.backends.tpu.delivery import WithNextShape
from dist_train.compat import xla
from dist_train.data.delivery import Delivery
from dist_train.data.pipeline import InputPipeline
from dist_train.data.sources import Source
from dist_train.distribute.collectives import Collectives
from dist_train.inspection.analysis import SparseForm
from dist_train.rewrites.row_masks import RowMasks
from dist_train.update.accumulate import Accumulator
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import Rewrite

_Traced = TypeVar("_Traced")


class TpuBackend(Backend):
    matmul_dtype = half_dtype = "bfloat16"
    widest_float = tf.float32
    compiles_steps = True
    takes_strings = False
    why_indivisible = "the TPU would stay idle"
    _is_inspecting = False

    def delivery(self, rows: int, may_grow: bool) -> Delivery:
        return WithNextShape(self._group, rows, may_grow)

    def adapt_source(self, source: Source) -> Source:
        return source  # A pod's hosts cannot read an array in place, since that calls Python.

    def check_data(self, pipeline: InputPipeline) -> None:
        limits.check_data(pipeline, on_pod=len(self._group.hosts) > 1)

    def check_inputs(self, leaves: Sequence[tf.Tensor], pipeline: InputPipeline) -> None:
        limits.check_strings(leaves, pipeline)

    def accumulator_class(self, context: UpdateContext) -> type[Accumulator]:
        return TpuAccumulator

    def rewrites(self, general: Sequence[Rewrite]) -> list[Rewrite]:
        return [RowMasks(), *general]

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        # The inspection keeps the op itself, for which it has a rule.
        return warps.as_gathers(lambda: xla.is_being_traced() and not self._is_inspecting)

    def collectives(self) -> Collectives:
        return TpuCollectives(self._group.strategy, self._group.first_replica)

    @property
    def traces_per_run(self) -> int:
        return 1

    def sparse_form(self, is_bounded: bool) -> SparseForm:
        return SparseForm.DENSE

    def fixed_row_counts(self, counts: np.ndarray) -> np.ndarray | None:
        return counts

    def selects(self, is_trial: bool) -> bool:
        return False  # The compiler allots the memory of both branches.

    def jit_setting(self, asked: bool | str) -> bool | str:
        return False

    @property
    def plain_device(self) -> str:
        return self._group.host

    def running_eagerly(self, device: str) -> contextlib.AbstractContextManager[object]:
        stack = contextlib.ExitStack()
        stack.enter_context(super().running_eagerly(device))
        # Keras compiles a grouped convolution, and a TPU VM's TensorFlow has no XLA for its CPU.
        if not xla.is_available(device):
            stack.enter_context(xla.functions_run_eagerly())
        return stack

    def on_first_replica(self, trace: Callable[[], _Traced]) -> _Traced:
        # Outside its strategy's `run`, a TPU variable is read in a way that no tape can follow.
        found = []

        def analysis() -> None:
            self._group.strategy.run(lambda: found.append(trace()))

        before, self._is_inspecting = self._is_inspecting, True
        try:
            tf.function(analysis, autograph=False).get_concrete_function()
        finally:
            self._is_inspecting = before
        return found[0]

    def handles(self, variable: tf.Variable) -> list[tf.Tensor]:
        return [variable.handle]  # In a TPU program, one stands for all copies.

    def model_name(self, uses_16_bits: bool) -> str:
        return os.environ.get("TPU_ACCELERATOR_TYPE", "")  # It multiplies in bfloat16 anyway.
