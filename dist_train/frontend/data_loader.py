"""Opens a task's data as input pipelines, and cuts its updates as the config asks."""

import dataclasses

from dist_train.config import Config
from dist_train.data.conversion import as_source
from dist_train.data.order import seed_for
from dist_train.data.pipeline import DataOptions, InputPipeline
from dist_train.data.python_batches import PythonBatches
from dist_train.distribute.worker_group import WorkerGroup
from dist_train.engine.program import Plan
from dist_train.frontend import preprocessing
from dist_train.model import layers, paths
from dist_train.task import Task


@dataclasses.dataclass(frozen=True)
class DataLoader:
    """Opens any of one task's data.

    Attributes:
        is_prepared: Whether the data is to reach the model exactly as it is, as in `fit`.
    """

    task: Task
    config: Config
    group: WorkerGroup
    plan: Plan
    is_prepared: bool

    def open(self, data: object, name: str, training: bool = False) -> InputPipeline:
        """Opens `data`, which messages call `name`, with one micro-batch in each update."""
        task, config, backend = self.task, self.config, self.group.backend
        source, seed = as_source(data, config.seed), config.seed
        if self.plan.draws_apart and not training:
            seed = seed_for(seed, name if name.startswith("eval_sets") else "eval_data")
            if isinstance(source, PythonBatches):
                source.reseed(seed)
        source = backend.adapt_source(source)
        if training and not source.batches_per_update:
            config.check_batch_size()
        is_wide = any(v.dtype == "float64" for v in paths.weights(task.model).values())
        inputs = None if task.objectives else getattr(task.model, "inputs", None)
        has_one_input = isinstance(inputs, list) and len(inputs) == 1
        options = DataOptions(
            seed=seed,
            batch_size=config.batch_size,
            shuffle=config.shuffle,
            accumulation_steps=config.accumulation_steps,
            input_rank=len(inputs[0].shape) if inputs and has_one_input else None,
            keep_float64=is_wide or (self.is_prepared and backend.widest_float.size == 8),
            skips_passes=self.plan.skips_passes,
            has_lanes=self.plan.has_lanes,
            rewrites_datasets=self.plan.rewrites_datasets,
            renews_iterators=self.plan.renews_iterators,
            draws_apart=self.plan.draws_apart,
            replays_state=self.plan.draws_apart,  # Runs of format 4 have both, and others neither.
            checks_order=bool(config.workdir),
        )
        source = source if self.is_prepared else preprocessing.applied(task, source, name)
        pipeline = InputPipeline(source, options, self.group, name=name, training=training)
        if mapped := preprocessing.without_strings(task, source, pipeline):
            given = pipeline
            pipeline = InputPipeline(mapped, options, self.group, name=name, training=training)
            pipeline.as_given = given
        backend.check_data(pipeline)
        return pipeline

    def open_training(self, batches_per_update: int) -> InputPipeline:
        """Opens `train_data`, cut into micro-batches. `accumulation_steps=auto` starts with one."""
        config, pipeline = self.config, self.open(self.task.train_data, "train_data", training=True)
        if self.plan.runs_unpadded and pipeline.format.padded_leaves:
            pipeline = pipeline.unpadded()
        elif size := config.micro_batch_size:
            count = -(-pipeline.examples_per_update // (size * self.group.replicas))
            # With pieces of a fixed size, batch norm meets the same examples on any devices.
            norms = layers.batch_norms(self.task.model).values()
            is_local = self.plan.batch_norm == "local"
            has_pieces = any(not (is_local and norm.synchronized) for norm in norms)
            pipeline = pipeline.arranged(count, piece=size if has_pieces else None)
        else:
            steps = 1 if isinstance(config.accumulation_steps, str) else config.accumulation_steps
            pipeline = pipeline.arranged(batches_per_update * steps)
        return pipeline.within_data() if batches_per_update == 1 else pipeline
