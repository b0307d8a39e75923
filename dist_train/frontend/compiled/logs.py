"""The logs of a compiled model, as `fit` would give them from whole batches.

A metric that is given a value for each example needs no help. A `Mean` that is given one number
for the batch would count micro-batches. So that number becomes a term, which is reduced with the
loss, and the metric gets its value on the whole batch, once in each update.
"""

import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import keras_training, tapes
from dist_train.compat.patching import wrapped
from dist_train.compat.tensor_types import Nest
from dist_train.errors import UsageError
from dist_train.frontend.compiled.reductions import Reductions
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.inspection.graphs import dependents, sources
from dist_train.inspection.levels import Uncuttable
from dist_train.model.variable_tracker import VariableTracker
from dist_train.step import terms
from dist_train.step.objective import BoundObjective

# What a batch's value counts for. Keras weights an output's loss by the output's leading size only
# where it has traced that size. If that size follows the batch's, Keras has traced it for the first
# batch and not for a shorter one.
ONCE, BY_EXAMPLES, BY_EXAMPLES_IF_FULL, AS_THE_LAST = range(4)


class _Tally(NamedTuple):
    metric: keras.metrics.Mean
    names: list[str] | None  # The terms that add up to the value. `None`: those of the loss.
    counts: int


class Logs:
    """Collects a step's logs in a pass, records them in the update, and reads them in Python.

    Attributes:
        diverts: Whether a batch's one number becomes a term. If not, the step updates each `Mean`
            itself, which is right only where it sees the whole batch.
    """

    def __init__(self, model: keras.Model) -> None:
        # For each traced pass, what it gives to a `Mean`: the log's name, and the tensor's.
        self._logged: MutableMapping[tf.Graph, list[tuple[str, str]]] = weakref.WeakKeyDictionary()
        self._not_scalar: list[str] = []
        self._model, self.diverts = model, True
        self._weighs_loss_by_examples = True  # Until a pass shows another weight.
        self._tallies: dict[bool, list[_Tally]] = {}
        # Each log's metric, and its key in that metric's result. `None`: the model's own results.
        self._sources: dict[bool, dict[str, tuple[keras.Metric, str | None]] | None] = {}
        self._last: dict[tuple[bool, str], keras.metrics.Mean] = {}
        # By the `id` of an output's tracker: the batch's size and the output's leading size in each
        # pass so far. `None` stands for a size that the trace does not know.
        self._leading_sizes: dict[int, set[tuple[int | None, int | None]]] = {}

    @property
    def metrics(self) -> list[keras.Metric]:
        """Returns the metrics that the logs use, which the model need not hold."""
        tallied = [tally.metric for group in self._tallies.values() for tally in group]
        read = [metric for group in self._sources.values() for metric, _ in (group or {}).values()]
        return [*tallied, *(m for m in read if not hasattr(m, "metrics")), *self._last.values()]

    def from_metrics(self, analysis: GraphAnalysis, tracker: VariableTracker) -> list[str]:
        """Returns the logs that a pass computes from a metric's state, or whose state it reads."""
        logged = self._logged.get(analysis.graph, [])
        graph, group = analysis.graph, tracker.group
        of_all = analysis.placeholders(filter(tracker.is_per_replica, analysis.captured), group)
        readers = dependents(of_all)
        found = [name for name, value in logged if graph.get_tensor_by_name(value).op in readers]
        # A tally is made after the pass, so a write or a loss that reads it would be out of date.
        writes = [op for op in graph.get_operations() if tapes.resources(op)[1]]
        values = [t for op in writes for t in op.inputs if t.dtype != tf.resource]
        read = set(sources([*values, *graph.outputs], lambda _: True))
        read -= {handle.op for op in writes for handle in tapes.resources(op)[1]}
        for metric, *_ in self._tallies[analysis.training]:
            if read & analysis.placeholders((v.value for v in metric.variables), group):
                found.append(metric.name)
        return found

    def has_last_values(self, training: bool) -> bool:
        """Returns whether the step returns a plain number, of which `fit` reports the last."""
        return any(when == training for when, _ in self._last)

    def check(self) -> None:
        for name in self._not_scalar:
            raise UsageError(
                f"The step's log {name!r} is not one number. Return its mean, or update a metric."
            )

    def check_cut(self, analysis: GraphAnalysis, tracker: VariableTracker) -> None:
        """Refuses the logs that would not be what `fit` gives on one device."""
        for name in self.from_metrics(analysis, tracker):
            raise Uncuttable(
                f"the step computes a log or its loss from a metric's result ({name!r}), of which "
                "a replica has only a part",
                "Compute a log in a metric's own result(), and read that after its last update. "
                "For a loss, have a callback copy the result to a variable",
                analysis.line,
            )

    def collect(
        self,
        step: Callable[[], Mapping[str, Nest] | None],
        training: bool,
        reductions: Reductions,
        *,
        losses: Sequence[tf.Tensor] | None = None,
    ) -> dict[str, terms.Weighted]:
        """Runs `step`, which returns logs or `None`. Returns the terms that they need.

        Args:
            losses: Holds the step's loss once it has run, if the loss's tracker is left to us.
        """
        model, found = self._model, {}
        tallies: list[_Tally] = []

        def note(metric: keras.metrics.Mean, value: tf.Tensor) -> None:
            if tf.is_symbolic_tensor(value):
                self._logged.setdefault(value.graph, []).append((metric.name, value.name))

        def tally(metric: keras.metrics.Mean, value: tf.Tensor, counts: int) -> None:
            note(metric, value)
            earlier = sum(part_of.metric.name == metric.name for part_of in tallies)
            part_of = reductions.split(value, terms.log_term(metric.name, earlier))
            for name, term in part_of.items():
                total = None if term.total is None else tf.stop_gradient(term.total)
                found[name] = term._replace(
                    values=tf.stop_gradient(term.values), total=total, role=terms.Role.LOG
                )
            tallies.append(_Tally(metric, list(part_of), counts))

        def update(
            original: Callable[..., Nest],
            metric: keras.metrics.Mean,
            values: tf.Tensor,
            sample_weight: tf.Tensor | None = None,
        ) -> object:
            counts = ONCE if sample_weight is None else None
            if any(metric is part_of for part_of in keras_training.output_trackers(model)):
                counts = BY_EXAMPLES_IF_FULL if keras_training.KNOWS_FULL_BATCHES else ONCE
                sizes = _static(reductions.rows), _static(sample_weight)
                self._leading_sizes.setdefault(id(metric), set()).add(sizes)
            elif metric is keras_training.loss_tracker(model) and sample_weight is not None:
                if (rows := _static(reductions.rows)) is not None:
                    weight = tf.get_static_value(tf.convert_to_tensor(sample_weight))
                    self._weighs_loss_by_examples &= np.array_equal(weight, rows)
                counts = BY_EXAMPLES if self._weighs_loss_by_examples else None
            is_scalar = tf.convert_to_tensor(values).shape.rank == 0
            if counts is None or not (self.diverts and is_scalar and reductions.is_at_top):
                note(metric, values)
                return original(metric, values, sample_weight)
            tally(metric, values, counts)
            return None

        with wrapped(keras.metrics.Mean, "update_state", update):
            returned = step() if training in self._sources else self._learn(step, training)
        if losses:
            loss, tracker = losses[-1], keras_training.loss_tracker(model)
            if loss.shape.rank == 0:
                tallies.insert(0, _Tally(tracker, None, BY_EXAMPLES))
            else:  # Keras trains on the sum of its values, and logs their mean.
                tally(tracker, tf.reduce_mean(loss), BY_EXAMPLES)
        for (when, name), metric in self._last.items():
            if when == training:
                tally(
                    metric,
                    tf.reduce_mean(tf.cast(_flat(returned or {})[name], tf.float32)),
                    AS_THE_LAST,
                )
        self._tallies[training] = tallies
        return found

    def record(
        self,
        training: bool,
        values: Mapping[str, tf.Tensor],
        examples: tf.Tensor,
        full: int,
        is_real: tf.Tensor,
    ) -> None:
        """Updates the logs with each term's value on the batch. Call it in a replica.

        `full` is the number of examples in a full batch.
        """
        logged = {name for tally in self._tallies[training] for name in tally.names or ()}
        of_loss = [name for name in values if name not in logged]
        for metric, names, counts in self._tallies[training]:
            value = tf.cast(tf.add_n([values[name] for name in names or of_loss]), metric.dtype)
            size = examples if counts == BY_EXAMPLES else 1
            if counts == BY_EXAMPLES_IF_FULL:
                leading = full * _rows_for_each_example(self._leading_sizes[id(metric)])
                size = tf.where(examples == full, leading or 1, 1)
            weight = tf.cast(size, metric.dtype)
            for variable, part in ((metric.total, value * weight), (metric.count, weight)):
                new = part if counts == AS_THE_LAST else variable + part
                variable.assign(tf.where(is_real, new, variable))

    def read(self, training: bool) -> dict[str, tf.Tensor]:
        """Returns the logs, while the metrics hold their values over all replicas."""
        if (sources := self._sources.get(training)) is None:
            return _flat(self._model.get_metrics_result())
        results = {name: (metric.result(), key) for name, (metric, key) in sources.items()}
        return {
            name: result if key is None else result[key] for name, (result, key) in results.items()
        }

    def _learn(
        self, step: Callable[[], Mapping[str, Nest] | None], training: bool
    ) -> Mapping[str, Nest] | None:
        """Runs the step for the first time, eagerly, and sees where each log comes from."""
        results: dict[int, tuple[Nest, keras.Metric, str | None]] = {}

        def result(original: Callable[..., Nest], metric: keras.Metric) -> Nest:
            found = original(metric)
            for key, value in found.items() if isinstance(found, Mapping) else [(None, found)]:
                results[id(value)] = value, metric, key
            return found

        def update(
            original: Callable[..., Nest], metric: keras.Metric, *a: Nest, **o: Nest
        ) -> Nest:
            for key in [key for key, (_, each, _) in results.items() if each is metric]:
                results.pop(key)  # That result is not the metric's last.
            return original(metric, *a, **o)

        with (
            keras_training.wrapped_everywhere(keras.Metric, "result", result),
            keras_training.wrapped_everywhere(keras.Metric, "update_state", update),
        ):
            returned = step()
        # `fit` reports the metrics at an epoch's end, unless the step's keys are not theirs.
        if returned is None or returned.keys() == self._model.get_metrics_result().keys():
            self._sources[training] = None
            return returned
        sources = self._sources[training] = {}
        for name, value in _flat(returned).items():
            if id(value) in results:
                sources[name] = results[id(value)][1:]
                continue
            sources[name] = self._last.setdefault((training, name), keras.metrics.Mean(name)), None
            if tf.convert_to_tensor(value).shape.num_elements() != 1:
                self._not_scalar.append(name)
        return returned


def logs_of(objective: BoundObjective) -> Logs:
    """Returns the logs of one of a compiled model's objectives."""
    assert isinstance(objective.logs, Logs)
    return objective.logs


def _static(size: tf.Tensor | int | None) -> int | None:
    value = None if size is None else tf.get_static_value(size)
    return None if value is None else int(value)


def _rows_for_each_example(sizes: set[tuple[int | None, int | None]]) -> int:
    """Returns an output's leading size over the batch's, or 0 if the two do not go together.

    Args:
        sizes: The batch's size and the output's leading size, in each pass that has been seen.
    """
    if any(rows is None and leading is not None for rows, leading in sizes):
        return 0
    ratios = {leading / rows for rows, leading in sizes if rows and leading is not None} or {1.0}
    ratio, *others = ratios
    return int(ratio) if ratio.is_integer() and not others else 0


def _flat(logs: Mapping[str, Nest]) -> dict[str, tf.Tensor]:
    """Flattens nested logs, which Keras shows by their inner keys."""
    parts = (_flat(v) if isinstance(v, Mapping) else {name: v} for name, v in logs.items())
    return {name: value for part in parts for name, value in part.items()}
