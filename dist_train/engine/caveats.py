"""Says which examples batch norm takes its statistics from, once a run's layout is settled."""

from dist_train.data.pipeline import InputPipeline
from dist_train.engine.program import Program
from dist_train.model import layers


def of_batch_norm(program: Program, pipeline: InputPipeline) -> list[str]:
    layout, norms = pipeline.layout, layers.batch_norms(program.task.model)
    moved = {id(variable) for analysis in program.analyses for variable in analysis.state}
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
