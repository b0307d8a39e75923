"""Computes a model's outputs on all replicas, and hands them over in the data's order."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import internals
from dist_train.compat.tensor_types import ArrayNest, ConcreteFunction, Nest, SpecNest
from dist_train.data.batching import ReplicaBatch
from dist_train.data.conversion import as_source
from dist_train.data.delivery import Reader
from dist_train.data.elements import peek
from dist_train.data.pipeline import InputPipeline
from dist_train.data.sources import Data
from dist_train.distribute.local_context import LocalReplicaContext
from dist_train.engine import bucketing, kept_members, own_padding, predictions, trimming
from dist_train.engine.metric_state import MetricState
from dist_train.engine.program import Program
from dist_train.errors import UsageError
from dist_train.host import heartbeat
from dist_train.model import signatures
from dist_train.rewrites.index_guard import IndexGuard
from dist_train.rewrites.sharding.weight_shards import WeightShards
from dist_train.step.objective import takes_training


class Predictor:
    """Each replica takes one of training's micro-batches at a time.

    The model sees the rows that fill up a short batch too, so that every call has one shape, as a
    TPU needs. Their outputs are dropped on the host.
    """

    def __init__(
        self, program: Program, metrics: MetricState, shards: WeightShards, guard: IndexGuard
    ) -> None:
        self._shards, self._guard = shards, guard
        self._program, self._group, self._metrics = program, program.group, metrics
        self._guards = not program.group.backend.kernels_check_indices
        self._functions: dict[Hashable, tuple[ConcreteFunction, list[SpecNest]]] = {}

    def stream(
        self, data: Data, training: InputPipeline, keep: Sequence[str]
    ) -> Iterator[ArrayNest]:
        """Yields nests of arrays. An output whose length varies is an array of arrays."""
        group, model = self._group, self._program.task.model
        if not callable(model):
            raise UsageError(
                f"The task's model is a {type(model).__name__}, which cannot be called, so it has "
                "no predictions. Make it a Keras model whose call gives them."
            )
        pipeline, followed = self._open(data, training, keep)
        reader, held = pipeline.reader(), self._metrics.values()
        more = True
        try:
            while more:
                key = (
                    reader.spec,
                    repr(pipeline.format.spec),
                    pipeline.layout,
                    reader.shape_key(False),
                )
                if key not in self._functions:
                    self._functions[key] = self._trace(pipeline, reader, bool(keep))
                function, forms = self._functions[key]
                self._shards.variables.split()
                with tf.device(group.host):
                    flat, kept, rows, more, next_shape = function(reader.iterator)
                reader.announce(next_shape)
                if self._guards:
                    self._guard.explain(pipeline.name)
                heartbeat.note_progress()
                rows = group.gather(np.ravel(rows)).ravel().astype(int)
                outputs = predictions.real_rows(
                    flat, rows, forms[0], pipeline.format.kept_whole, followed
                )
                members = {name: kept_members.joined(kept[name], rows, group) for name in keep}
                named = signatures.named_outputs(model, outputs) if keep else {}
                for name in members.keys() & named.keys():
                    raise UsageError(
                        f"{name!r} names both an output and a kept member. Rename one."
                    )
                yield members | named if keep else outputs
        finally:
            if not more or group.size == 1:  # After a failure, the other workers may be gone.
                self._shards.variables.join()
            self._metrics.put(held)  # A layer may update a metric whenever it is called.

    def _open(
        self, data: Data, training: InputPipeline, keep: Sequence[str]
    ) -> tuple[InputPipeline, predictions.Followed]:
        """Returns the data's pipeline, and the inputs whose padding is cut from each output."""
        source, x = as_source(data), keras.utils.unpack_x_y_sample_weight(training.format.spec)[0]
        if keep:
            declared = signatures.input_names(self._program.task.model)
            inputs = (declared & x.keys() or x.keys()) if isinstance(x, dict) else ()
            source = kept_members.set_apart(
                source, keep, () if self._program.preprocesses else inputs
            )
        elif isinstance(x, tuple) and not self._program.preprocesses:
            given = peek(source.open(0, 1), 1, "The data").spec
            if _structure(given) == _structure(x):  # Several inputs, and not inputs and labels.
                source = source.map(lambda *inputs: (inputs,))
        pipeline = self._program.open(source, "The data")
        if pipeline.source.shards > 1:
            raise UsageError(
                "per_worker data has no order to keep. Give all workers the same data."
            )
        whole = pipeline.format.kept_whole
        pipeline = pipeline.arranged(1, self._group.replicas * (1 if whole else training.most_rows))
        if not pipeline.format.padded_leaves:
            return pipeline, None
        self._shards.variables.join()
        call = functools.partial(self._outputs, pipeline)
        if own_padding.counts_in_prediction(self._program, pipeline, call):
            return pipeline.arranged(1, 1), None
        if bucketing.applies(pipeline):
            bucketing.settle_prediction(self._program, pipeline)
        return pipeline, predictions.followed_inputs(self._program, pipeline, call)

    def _outputs(self, pipeline: InputPipeline, leaves: Sequence[tf.Tensor]) -> Nest:
        objective, element = self._program.objectives[0], pipeline.format.assemble(leaves)
        with objective.users_code():
            outputs = _call(self._program.task.model, element)
        self._group.backend.check_inputs(tf.nest.flatten(element), pipeline)
        objective.penalties.take_added()
        return outputs

    def _trace(
        self, pipeline: InputPipeline, reader: Reader, keeps: bool
    ) -> tuple[ConcreteFunction, list[SpecNest]]:
        program, group, shape = self._program, self._group, reader.next_shape
        forms: list[SpecNest] = []
        call = functools.partial(self._outputs, pipeline)
        padding = None
        if program.train_pipeline.format.padding and not shape:
            self._shards.variables.join()
            padding = trimming.for_prediction(program, pipeline, call)

        def forward(batch: ReplicaBatch) -> list[tf.Tensor]:
            leaves = [leaf[0] for leaf in batch.leaves]
            if shape:  # So that an output whose length varies is known as one.
                leaves = pipeline.format.with_unknown_lengths(leaves)
            if padding:
                longest = padding.rounded(tf.reduce_max(padding.real_lengths(leaves)), leaves)
                leaves = padding.trimmed(leaves, longest)
            with (
                LocalReplicaContext.here(),
                self._guard.watching() if self._guards else contextlib.nullcontext(),
            ):
                outputs = call(leaves)
            flat = list(map(tf.convert_to_tensor, tf.nest.flatten(outputs)))
            forms.append(tf.nest.map_structure(tf.TensorSpec.from_tensor, outputs))
            return [*flat, predictions.lengths(pipeline.format, leaves)]

        def predict(iterator: tf.distribute.DistributedIterator) -> Nest:
            delivered = pipeline.streams.take(iterator, shape)
            batch, leaves = delivered.batch, (delivered.as_read or delivered.batch).leaves
            flat = group.strategy.run(self._shards.gathering(forward), (batch,))
            kept = kept_members.parts_of(leaves, pipeline.format.spec, group) if keeps else {}
            return (
                list(map(self._from_all, flat)),
                kept,
                group.parts(batch.rows),
                group.parts(batch.more)[0],
                delivered.next_shape or (),
            )

        function = tf.function(predict, input_signature=[reader.spec], autograph=False)
        with program.tracing(), program.tracker.closed(), tf.device(group.host):
            function.get_concrete_function()
        return function, forms

    def _from_all(self, output: tf.distribute.DistributedValues) -> list[tf.Tensor]:
        """Returns each replica's tensor, from other workers too."""
        group, parts = self._group, self._group.parts(output)
        if group.size == 1:
            return list(parts)
        if parts[0].dtype == tf.string:
            raise UsageError(
                "Workers cannot exchange outputs that are text. Predict on one worker."
            )
        return list(
            tf.unstack(group.collectives.join([part[None] for part in parts]), group.replicas)
        )


def joined(parts: Sequence[ArrayNest]) -> ArrayNest:
    return tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *parts)


def _call(model: keras.Layer | tf.Module, element: Nest) -> Nest:
    if isinstance(model, keras.Model):
        return model.predict_step(element)
    x = element[0] if isinstance(element, tuple) else element
    call = model if isinstance(model, keras.Layer) else internals.with_autograph(model)
    return call(x, training=False) if takes_training(model) else call(x)


def _structure(nest: SpecNest) -> object:
    return tf.nest.map_structure(lambda _: None, nest)
