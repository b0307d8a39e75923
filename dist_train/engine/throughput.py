"""Measures of a run's speed and memory, besides its examples per second."""

import functools
import re

import keras
import tensorflow as tf

from dist_train.compat import internals
from dist_train.engine.program import Program
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.inspection.graphs import sources
from dist_train.inspection.products import multiplications
from dist_train.model import paths

# The makers' figures for dense 16-bit matrix products, in TFLOP/s for one TensorFlow device.
_PEAKS = {
    r"H100 (PCIe)": 756,
    r"H100 NVL|H200 NVL": 835,
    r"H[12]00": 989,
    r"\bA100\b": 312,
    r"V100": 125,
    r"\bL4\b": 121,
    r"\bT4\b": 65,
    r"^v4-": 275,
    r"^v5(litepod|e)-": 197,
    r"^v5p-": 459,
    r"^v6e-": 918,
}


class Throughput:
    """Converts examples per second into other units, from the shapes in a program's graph."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def of(self, examples_per_second: float, skips_work: bool) -> dict[str, float]:
        """Returns those of `tokens_per_second`, `flops_per_second` and `mfu` that apply.

        Args:
            skips_work: Whether a rewrite leaves out some of the products that the graph shows.
        """
        found = {}
        if self._tokens_per_example:
            found["tokens_per_second"] = examples_per_second * self._tokens_per_example
        if not skips_work and self._flops_per_example:
            found["flops_per_second"] = examples_per_second * self._flops_per_example
            if self._peak_flops:
                found["mfu"] = found["flops_per_second"] / self._peak_flops
        return found

    @functools.cached_property
    def _tokens_per_example(self) -> int | None:
        """Returns the length of the first input of shape [rows, length] that feeds an embedding."""
        layers = paths.layers(self._program.task.model).values()
        if not any(isinstance(layer, keras.layers.Embedding) for layer in layers):
            return None
        pipeline = self._program.train_pipeline
        inputs = keras.utils.unpack_x_y_sample_weight(pipeline.format.spec)[0]
        shapes = pipeline.format.shapes[: len(tf.nest.flatten(inputs))]
        specs = zip(tf.nest.flatten(inputs), shapes, strict=True)
        return next(
            (shape[0] for spec, shape in specs if spec.dtype.is_integer and shape.rank == 1), None
        )

    @functools.cached_property
    def _flops_per_example(self) -> float | None:
        if self._program.train_pipeline.format.padding:  # The graph is that of the full length.
            return None
        counts = [flops(analysis) for analysis in self._program.analyses]
        return (
            None
            if None in counts
            else sum(filter(None, counts)) / self._program.train_pipeline.rows
        )

    @functools.cached_property
    def _peak_flops(self) -> float | None:
        group, layers = self._program.group, paths.layers(self._program.task.model).values()
        uses_16_bits = any(layer.compute_dtype.endswith("float16") for layer in layers)
        peak = peak_teraflops(group.backend.model_name(uses_16_bits))
        return peak and peak * 1e12 * group.replicas


def peak_teraflops(name: str) -> int | None:
    """Returns the peak of a GPU or a TPU type, or `None` if it is unknown or a slice of a card."""
    if "MIG" in name.split():
        return None
    return next((peak for pattern, peak in _PEAKS.items() if re.search(pattern, name)), None)


def flops(analysis: GraphAnalysis) -> int | None:
    """Counts the products and convolutions of one micro-batch's forward and backward pass.

    Returns `None` if a size is unknown, or if any lies in a loop, a branch or another function.
    """
    graph = analysis.graph
    inner = (op for called in internals.called_graphs(graph) for op in internals.operations(called))
    if any(multiplications(op) != 0 for op in inner):
        return None
    counts = [multiplications(op) for op in set(sources(graph.outputs, lambda _: True))]
    return None if None in counts else 2 * sum(filter(None, counts))
