"""The backend for GPUs. The loop takes its decisions from the input alone."""

from collections.abc import Sequence

import tensorflow as tf

from dist_train.backends.base import Backend
from dist_train.backends.gpu.accumulator import GpuAccumulator, XlaPoolingAccumulator
from dist_train.backends.gpu.delivery import WithHostHeader
from dist_train.data.delivery import Delivery
from dist_train.inspection.analysis import SparseForm
from dist_train.rewrites.host_copies import HostCopies
from dist_train.update.accumulate import Accumulator
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import Rewrite


class GpuBackend(Backend):
    matmul_dtype = "float16"
    pack_megabytes = 25.0
    runs_ahead = True

    def delivery(self, rows: int, may_grow: bool) -> Delivery:
        return WithHostHeader(self._group, rows, may_grow)

    def _loop_class(self, context: UpdateContext) -> type[Accumulator]:
        return XlaPoolingAccumulator if context.jit and context.analysis.pooled else GpuAccumulator

    def rewrites(self, general: Sequence[Rewrite]) -> list[Rewrite]:
        return [*general, HostCopies()]

    def sparse_form(self, is_bounded: bool) -> SparseForm:
        # The host would have to wait for a size that only the GPU knows.
        return SparseForm.PADDED if self._group.replicas > 1 or is_bounded else SparseForm.RAGGED

    def selects(self, is_trial: bool) -> bool:
        return True  # A branch on the update's result would stall the host.

    def goes_on(self, vector: tf.Tensor) -> tf.Tensor | bool:
        return True  # The clock halts the run on the device.

    def is_kept_on_host(self, variable: tf.Variable) -> bool:
        placed = self._group.parts(variable)[0].device
        return _type_of(placed) != _type_of(self._group.devices[0])

    def model_name(self, uses_16_bits: bool) -> str:
        cards = tf.config.get_visible_devices("GPU")
        if not (cards and uses_16_bits):
            return ""
        return str(tf.config.experimental.get_device_details(cards[0]).get("device_name", ""))


def _type_of(device: str) -> str:
    return str(tf.DeviceSpec.from_string(device).device_type)
