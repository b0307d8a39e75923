"""Says which examples batch norm takes its statistics from, once a run's layout is settled."""

from dist_train.data.pipeline import InputPipeline
from dist_train.engine.program import Program
from dist_train.model import layers


def cut_norms(program: Program, pipeline: InputPipeline) -> dict[str, int]:
    """Returns how many examples each batch norm layer sees, if that is not the batch."""
    layout, pools = pipeline.layout, program.tracker.pools_statistics
    moved = {id(variable) for analysis in program.analyses for variable in analysis.state}
    micro_batch = -(-pipeline.examples_per_update // layout.micro_batches)
    return {
        path: micro_batch if pools(layer) else pipeline.rows
        for path, layer in layers.batch_norms(program.task.model).items()
        if layer.built and id(layer.moving_mean.value) in moved
        if layout.micro_batches > 1 or (layout.replicas > 1 and not pools(layer))
    }


def describe(program: Program, pipeline: InputPipeline) -> list[str]:
    """Returns a note for the user if batch norm sees less than the whole batch."""
    if not (cut := cut_norms(program, pipeline)):
        return []
    others = " and others" if len(cut) > 1 else ""
    return [
        f"Batch norm in {next(iter(cut))}{others} takes its statistics from {min(cut.values())} "
        f"of an update's {pipeline.examples_per_update} examples at a time."
    ]
