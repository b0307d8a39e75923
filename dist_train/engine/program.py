"""What an engine trains: a task or a call of `fit`, built, inspected and ready to be compiled."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from dist_train.data.pipeline import InputPipeline
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.engine.reporter import Reporter
from dist_train.inspection.analysis import GraphAnalysis, analyse
from dist_train.inspection.levels import Level
from dist_train.model.variable_tracker import VariableTracker
from dist_train.rewrites.spread_ops import Spreading
from dist_train.step.objective import BoundObjective
from dist_train.storage.identity import RunIdentity
from dist_train.task import Task
from dist_train.task.planned import Length
from dist_train.update.options import UpdateOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions(UpdateOptions):
    """The fields of `Config` that the engine reads, besides those of an update.

    Attributes:
        finds_micro_batches: Whether `accumulation_steps` is `auto`.
        bounds_rows: Whether `micro_batch_size` limits the rows of a micro-batch.
        cache_bytes: The limit of `cache_frozen`, or 0 if that is off.
        layout: Describes the devices, batch size and precision that tuned settings hold for.
    """

    shard_optimizer: bool
    disable_rewrites: Sequence[str]
    finds_micro_batches: bool
    bounds_rows: bool
    trim_padding: bool | str
    cache_bytes: int
    steps_per_loop: int | str
    layout: str


@dataclasses.dataclass
class Plan:
    """The choices that a run keeps when it resumes.

    Attributes:
        whole: By objective, whether its loss has taken the whole batch.
        skips_passes: Whether endless data is shuffled pass by pass, so that it can seek.
        has_lanes: Whether streamed files are shuffled in lanes, which hosts can read apart.
        rewrites_datasets: Whether a user's `Dataset` gets tf.data's rewrites. They decide what
            `ignore_errors` drops.
        renews_iterators: Whether a Grain `IterDataset` is shuffled anew in each epoch.
        draws_apart: Whether a `Dataset`'s unseeded draws are independent at any depth and in each
            pass of a `repeat`, whether evaluation data has seeds of its own, and whether a resume
            replays a generator that keeps state.
        runs_unpadded: Whether examples of different shapes run one by one, since padding them
            could change the result.
        batch_norm: As in `Config`. `None` until a program has been built.
        seeds: What told apart the random layers of a model that was made before the run.
        updates_per_pass: Of the training data. It spares `total_steps` a second call of the task.
    """

    whole: dict[str, bool] = dataclasses.field(default_factory=dict)
    skips_passes: bool = True
    has_lanes: bool = True
    rewrites_datasets: bool = True
    renews_iterators: bool = True
    draws_apart: bool = True
    runs_unpadded: bool = False
    batch_norm: str | None = None
    seeds: list[int] = dataclasses.field(default_factory=list)
    updates_per_pass: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Program:
    """Every variable of its model exists, and has the value that it was given.

    Attributes:
        task: As the user described it, for its model and its hooks.
        tracker: The variables, and the devices that hold them.
        length: What `total_steps` answers.
        weights: The model's variables by path, in the model's order.
        metrics: The metrics to report, by name. `prepare_evaluation` may add to them.
        analyses: What each objective does in training, in order.
        evaluated: What an evaluation does.
        applied: The objectives whose optimizers a `train_step` calls itself.
        eval_pipelines: The evaluation data by name. `eval_data`'s name is empty.
        batches_per_update: How many of the user's batches one update joins.
        prefers_xla: Whether XLA is to be used wherever it can be, without a trial.
        preprocesses: Whether `open` runs the model's own preprocessor.
        notes: What has been done to keep the result exact, where it has a cost.
        fallback: Why the update is built for one device though the run has more, as a message.
        spreading: The other devices that such a run's pass is spread over, op by op.
        why_untrimmed: Why the training data's padding is not trimmed, if it is not.
        given_rates: Learning rates as they were before a callback set them, by the variable's `id`.
        identity: Of a task that has a workdir.
        open: Opens more data to evaluate or predict, under a name for messages.
        prepare_evaluation: Builds a step that only evaluation uses, after calling its second
            argument, since that runs the model eagerly. Returns whether it had to.
        tracing: Every trace goes in this block, so that the graphs die with the program.
    """

    task: Task
    options: EngineOptions
    tracker: VariableTracker
    plan: Plan
    length: Length
    level: Level
    weights: Mapping[str, keras.Variable | tf.Variable]
    metrics: Mapping[str, keras.Metric]
    reporter: Reporter
    analyses: list[GraphAnalysis]
    evaluated: list[BoundObjective]
    applied: list[BoundObjective]
    train_pipeline: InputPipeline
    eval_pipelines: Mapping[str, InputPipeline]
    batches_per_update: int
    prefers_xla: bool
    preprocesses: bool
    notes: list[str]
    fallback: str | None = None
    spreading: Spreading | None = None
    why_untrimmed: str | None = None
    given_rates: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)
    identity: RunIdentity | None = None
    open: Callable[[object, str], InputPipeline]
    prepare_evaluation: Callable[[InputPipeline, Callable[[], None]], bool]
    tracing: Callable[[], contextlib.AbstractContextManager[None]]

    @property
    def group(self) -> WorkerGroup:
        return self.tracker.group

    @property
    def objectives(self) -> list[BoundObjective]:
        """Returns what an update does, in order."""
        return [analysis.objective for analysis in self.analyses]

    def analyse_evaluation(self, pipeline: InputPipeline) -> list[GraphAnalysis]:
        return [analyse(each, pipeline, False, self.tracker) for each in self.evaluated]
