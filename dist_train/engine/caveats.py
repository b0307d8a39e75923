"""What will differ on other devices or after a resume, once a run's layout is settled."""

from dist_train.data import repeatability
from dist_train.data.pipeline import InputPipeline
from dist_train.model import layers
from dist_train.model.built_task import BuiltTask


def of_batch_norm(built: BuiltTask, pipeline: InputPipeline) -> list[str]:
    layout, norms = pipeline.layout, layers.batch_norms(built.task.model)
    moved = {id(variable) for analysis in built.analyses for variable in analysis.state}
    cut = {
        path: pipeline.rows * (layout.replicas if layer.synchronized else 1)
        for path, layer in norms.items()
        if layer.built and id(layer.moving_mean.value) in moved
        if layout.micro_batches > 1 or (layout.replicas > 1 and not layer.synchronized)
    }
    if not cut:
        return []
    fix = (
        "The result depends on micro_batch_size alone"
        if layout.piece
        else "Without synchronized=True, a micro_batch_size gives the same result on any devices"
    )
    return [
        f"batch norm in {next(iter(cut))}{' and others' * (len(cut) > 1)} takes its statistics "
        f"from {min(cut.values())} examples at a time, not from the whole batch of "
        f"{pipeline.examples_per_update}. {fix}"
    ]


def of_resuming(built: BuiltTask, pipeline: InputPipeline) -> list[str]:
    """Also what workers would disagree on, since each of them reads the data for itself."""
    if not built.config.workdir and built.group.size == 1:
        return []
    found = repeatability.warnings(pipeline, reads_twice=built.config.self_check)
    if built.config.workdir and any(analysis.draws_statefully for analysis in built.analyses):
        found.append(
            "the task draws from tf.random, whose state cannot be saved, so a resumed run will "
            "draw differently. keras.random resumes exactly"
        )
    return found
