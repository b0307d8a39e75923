"""What the parts of one objective's update are built from."""

import dataclasses
from typing import Any

import numpy as np

from dist_train.config import Config
from dist_train.data.pipeline import InputPipeline
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.model.analysis import GraphAnalysis
from dist_train.model.variable_tracker import VariableTracker
from dist_train.update.clock import Clock
from dist_train.update.optimizer import Optimizer
from dist_train.update.rollback import StateRollback


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateContext:
    """One objective, on one cut of the data.

    Attributes:
        analysis: What the objective does to a micro-batch.
        index: The objective's position in the task.
        is_last: Whether the update is whole once this objective has been applied.
        jit: Whether XLA compiles the forward and backward pass.
        always_full: Whether every micro-batch is known to have `pipeline.rows` examples.
        row_counts: For a device with static shapes, the examples in each [replica, micro-batch].
        selects: Whether to compute an update that may be discarded, instead of branching.
    """

    config: Config
    group: WorkerGroup
    tracker: VariableTracker
    pipeline: InputPipeline
    clock: Clock
    rollback: StateRollback
    analysis: GraphAnalysis
    optimizer: Optimizer
    index: int
    is_last: bool
    jit: bool
    always_full: bool
    row_counts: np.ndarray | None
    selects: bool

    def loss_factor(self) -> Any:
        """The factor on the loss while accumulating: the loss scale, and a prescale.

        Sums grow with the batch. Dividing by a power of two near its size is exact, and keeps
        16-bit gradients in the range that a mean would have.
        """
        if not self.analysis.training:
            return 1.0
        prescale = 2.0 ** -(self.pipeline.examples_per_update - 1).bit_length()
        return self.optimizer.loss_scale() * prescale
