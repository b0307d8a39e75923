"""The first call of a task's objectives, which is eager and creates the model's variables."""

import itertools
import re
from collections.abc import Sequence

import tensorflow as tf

from dist_train.data import looks, samples
from dist_train.data.pipeline import BATCHED_ALREADY, NOT_BATCHED, InputPipeline
from dist_train.errors import UsageError
from dist_train.frontend import third_member
from dist_train.inspection import decision
from dist_train.model.variable_tracker import VariableTracker
from dist_train.step import terms
from dist_train.step.objective import BoundObjective, FunctionLoss

_WRONG_RANK = re.compile(
    r"expected (min_|max_)?ndim|is not a matrix|Shape must be (at least )?rank"
)


def call_once(
    objectives: Sequence[BoundObjective],
    pipeline: InputPipeline,
    training: bool,
    tracker: VariableTracker,
    whole_rows: int,
) -> str:
    """Runs the objectives on as few examples as they take. Returns the device that they ran on.

    Two examples on the host cost least. Some models need a whole micro-batch, or a GPU.

    Raises:
        Uncuttable: If a model runs only on the `whole_rows` examples of a whole batch.
    """
    group = tracker.group
    devices = list(dict.fromkeys([group.host, group.backend.plain_device]))
    sizes = sorted({min(pipeline.rows, 2), pipeline.rows})
    attempts = [*itertools.product(devices, sizes)]
    if whole_rows > pipeline.rows:
        attempts.append((devices[-1], whole_rows))
    failure: Exception | None = None
    for device, rows in attempts:
        try:
            with tracker.borrowing_what_is_used(), tracker.eagerly(device):
                for objective in objectives:
                    with looks.python_calls_undone(in_graphs=False) as with_state:
                        _call(objective, pipeline, rows, training)
                    objective.calls_python_with_state |= bool(with_state)
        except (UsageError, tf.errors.ResourceExhaustedError):
            if rows <= pipeline.rows:
                raise
        except Exception as error:
            failure = failure if rows > pipeline.rows else error
        else:
            if failure and rows > pipeline.rows:
                with tracker.eagerly(device):
                    for objective in objectives:
                        _leave_to_whole_batch(objective, pipeline, training, failure)
            return device
    assert failure
    if not (pipeline.batching_is_assumed and _WRONG_RANK.search(str(failure))):
        raise failure
    guess = NOT_BATCHED if pipeline.format.batched else BATCHED_ALREADY
    raise UsageError(
        f"The model rejects the number of axes in its input: {failure}\n"
        f"Most likely {guess.format(name=pipeline.name)}"
    ) from failure


def _leave_to_whole_batch(
    objective: BoundObjective, pipeline: InputPipeline, training: bool, failure: Exception
) -> None:
    """Notes that a loss needs the whole batch, unless the model itself fails on a piece."""
    batch = pipeline.format.assemble(samples.micro_batch(pipeline, pipeline.rows))
    if not objective.loss.splits:
        raise decision.fails_on_a_piece(failure) from failure
    try:
        objective.forward(batch, training)
    except Exception as error:
        raise decision.fails_on_a_piece(error) from error
    objective.needs_whole_batch = True


def _call(objective: BoundObjective, pipeline: InputPipeline, rows: int, training: bool) -> None:
    batch = pipeline.format.assemble(samples.micro_batch(pipeline, rows))
    objective.weighs = terms.example_weights(batch) is None
    objective.run(batch, training)
    is_users = isinstance(objective.loss, FunctionLoss) and not objective.logs
    if is_users and third_member.has_one(batch):
        few = pipeline.format.assemble(samples.examples(pipeline)) if rows <= 2 else batch
        third_member.detect_weights(objective, tuple(few))
