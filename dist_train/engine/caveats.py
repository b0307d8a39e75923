"""Says which examples batch norm takes its statistics from, once a run's layout is settled."""

from dist_train.data.pipeline import InputPipeline
from dist_train.engine.program import Program
from dist_train.model import layers


def cut_norms(program: Program, pipeline: InputPipeline) -> dict[str, int]:
    """The examples that each batch norm layer sees at once, if that is not the whole batch."""
    layout, pools = pipeline.layout, program.tracker.pools_statistics
    moved = {id(variable) for analysis in program.analyses for variable in analysis.state}
    micro_batch = -(-pipeline.examples_per_update // layout.micro_batches)
    return {
        path: micro_batch if pools(layer) else pipeline.rows
        for path, layer in layers.batch_norms(program.task.model).items()
        if layer.built and id(layer.moving_mean.value) in moved
        if layout.micro_batches > 1 or (layout.replicas > 1 and not pools(layer))
    }


def of_batch_norm(program: Program, pipeline: InputPipeline) -> list[str]:
    said, choice = [], program.plan.batch_norm
    if choice != program.config.batch_norm and layers.batch_norms(program.task.model):
        said.append(f"The run keeps batch_norm={choice}, which it began with.")
    if cut := cut_norms(program, pipeline):
        said.append(
            f"Batch norm in {next(iter(cut))}{' and others' * (len(cut) > 1)} takes its statistics "
            f"from {min(cut.values())} of an update's {pipeline.examples_per_update} examples at "
            "a time."
        )
    return said
