"""Traces a `train_step` once, to find its calls of optimizers and whether it can be replayed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from dist_train.compat import internals, keras_training, tapes
from dist_train.compat.tensor_types import Gradient, Nest, Optimizer, Variable
from dist_train.errors import UsageError
from dist_train.frontend.compiled.step import Pass, Step
from dist_train.inspection import blame
from dist_train.inspection.analysis import GraphAnalysis
from dist_train.inspection.graphs import among, dependents
from dist_train.inspection.levels import Uncuttable
from dist_train.model import layers, paths
from dist_train.model.variable_tracker import VariableTracker
from dist_train.step.gradients import PassResult

_CHANGED = (
    "changes or uses its gradients between the tape and the optimizer, where they are only a "
    "micro-batch's",
    "Hand them over as they are. To clip them, give the optimizer clipnorm, global_clipnorm or "
    "clipvalue",
)
_USES_STATE = (
    "uses an optimizer's state, or sets its learning rate between updates",
    "Give the optimizer a schedule, or do it in a callback",
)


@dataclasses.dataclass(frozen=True)
class Apply:
    """One call of an optimizer.

    Attributes:
        gradient: Which of the step's gradients it applies, counting from 1.
    """

    optimizer: Optimizer
    variables: list[Variable]
    gradient: int

    @property
    def changes(self) -> list[tf.Variable]:
        """Returns what the call writes and the step may read."""
        counter = keras_training.counter(keras_training.inner(self.optimizer))
        return [paths.backing(variable) for variable in [*self.variables, counter]]


class Survey(Step):
    """The step with optimizers that do nothing.

    Attributes:
        applies: The calls of optimizers, in order.
        given: What each of the step's gradients was, as a nest with `None` where there is none.
        faults: Why replaying the step would go wrong.
        written: What the step's own code writes, once it has been inspected.
        is_scaled_for: Whether the config has put the step in float16, so that it cannot be
            expected to call `scale_loss`.
    """

    is_scaled_for = False

    def run(self, *arguments: Any, **options: Any) -> PassResult:
        self.applies: list[Apply] = []
        self.given: dict[int, Gradient] = {}
        self.faults: list[Uncuttable] = []
        self._origins: dict[
            int, tuple[Gradient, int, Variable]
        ] = {}  # A gradient, its call, its variable.
        self._targets: dict[int, list[tf.Tensor]] = {}  # For each gradient outside any branch.
        self._scaled: list[tuple[tf.Tensor, Optimizer]] = []
        self._ops_before: list[int] = []  # For each call of an optimizer.

        def variables(original: Callable[[Optimizer], Nest], optimizer: Optimizer) -> Nest:
            self._fault(*_USES_STATE)  # It has no slots yet, so the graph would not show that.
            return original(optimizer)

        with keras_training.wrapped_everywhere(keras.optimizers.Optimizer, "variables", variables):
            return super().run(*arguments, **options)

    def on_gradient(
        self,
        state: Pass,
        compute: Callable[[], Nest],
        tape: tf.GradientTape,
        target: Nest,
        sources: Nest,
    ) -> Nest:
        gradients = tf.nest.map_structure(_copy, compute())
        for gradient, source in zip(*map(tf.nest.flatten, (gradients, sources)), strict=True):
            if gradient is not None:
                self._origins[id(gradient)] = gradient, state.gradients, paths.backing(source)
        self.given[state.gradients] = tf.nest.map_structure(_stand_in, gradients)
        if state.reductions.is_at_top:
            self._targets[state.gradients] = tf.nest.flatten(target)
        if state.is_seeded:
            self._fault("gives its tape output_gradients", "Fold them into the loss")
        return gradients

    def on_apply(
        self,
        state: Pass,
        optimizer: Optimizer,
        gradients: list[Gradient],
        variables: list[Variable],
    ) -> None:
        pairs = [pair for pair in zip(gradients, variables, strict=True) if pair[0] is not None]
        if not pairs:
            raise UsageError(
                f"train_step has no gradient for any of {len(variables)} variables. "
                "Check that the loss is computed inside the tape's block, from those variables."
            )
        origins = [self._origins.get(id(gradient), (None, 0, None)) for gradient, _ in pairs]
        calls = {call for _, call, _ in origins}
        if not state.reductions.is_at_top:
            self._fault(
                "calls an optimizer inside a branch or a graph loop",
                "Call it on every batch, and repeat it with a Python loop",
            )
        elif any(
            origin[2] is not paths.backing(v) for origin, (_, v) in zip(origins, pairs, strict=True)
        ):
            self._fault(*_CHANGED)
        elif len(calls) > 1:
            self._fault(
                "gives one optimizer the gradients of several losses at once",
                "Add the losses, or call an optimizer for each",
            )
        elif len({id(paths.backing(variable)) for _, variable in pairs}) < len(pairs):
            self._fault(
                "gives an optimizer the same variable twice, which is then updated twice",
                "List each variable once, also where two models share it",
            )
        self._check_scale(state, optimizer, self._targets.get(max(calls), []))
        self.applies.append(Apply(optimizer, variables, max(calls)))
        if state.reductions.is_at_top and not tf.executing_eagerly():
            self._ops_before.append(len(tf.compat.v1.get_default_graph().get_operations()))

    def inspect(self, analysis: GraphAnalysis, tracker: VariableTracker) -> bool:
        """Completes `faults`. Returns whether the step goes on to use its last update's result."""
        graph, outside = analysis.graph, tapes.captures(analysis.graph)
        operations, self.written = graph.get_operations(), analysis.written
        placeholders = functools.partial(analysis.placeholders, group=tracker.group)

        used = (getattr(gradient, "values", gradient) for gradient, *_ in self._origins.values())
        if consumers := [op for tensor in used for op in tensor.consumers()]:
            self._fault(*_CHANGED, consumers[0])

        of_metrics = placeholders([v for v in analysis.captured if tracker.is_per_replica(v)])
        if dependents(of_metrics) & {t.op for each in self._targets.values() for t in each}:
            self._fault(
                "computes its loss from a metric, of which a replica has only a part",
                "Have a callback copy the metric's result to a variable",
            )
        reported = {tensor.op for tensor in graph.outputs}
        reported |= {op for op in operations if tapes.resources(op)[1]}
        for scaled, _ in self._scaled:
            if reported & dependents([scaled.op]):
                self._fault(
                    "logs or stores a loss that scale_loss has scaled",
                    "Give the scaled loss only to the tape, and log the unscaled one",
                    scaled.op,
                )
        varying = {tensor.op for tensor in graph.inputs if tensor.op not in outside}
        varying |= of_metrics | placeholders([seed for seed, _ in analysis.seeds])
        varying = dependents(varying)
        statistics = layers.batch_norms(self.task.model).values()
        exempt = {id(v.value) for layer in statistics for v in layer.non_trainable_weights}
        guarded = placeholders([v for v in analysis.state if id(v) not in exempt])
        for op in operations:
            written = [handle.op for handle in tapes.resources(op)[1] if handle.op in guarded]
            values = (each for each in op.inputs if each.dtype != tf.resource)
            if written and any(value.op in varying for value in values):
                name = self._name(outside[written[0]], tracker)
                self._fault(
                    f"writes something that depends on the data to {name}",
                    "Keep it in a metric, whose copies can be merged",
                    op,
                )

        updated = placeholders(self.applies[-1].changes) if self.applies else set()
        after = operations[max(self._ops_before, default=0) :]
        goes_on = any(tensor.op in updated for op in after for tensor in op.inputs)
        # The real call of an optimizer comes after the pass, and a stage's writes are put back.
        first = 0 if goes_on or len(self.applies) > 1 else min(self._ops_before, default=0)
        readable, hidden = (placeholders(each) for each in self._state_of_optimizers())
        for n, op in enumerate(operations):
            reads, writes = ({handle.op for handle in each} for each in tapes.resources(op))
            if (reads | writes) & hidden or (n >= first and writes & readable):
                self._fault(*_USES_STATE, op)
        return goes_on

    def _check_scale(self, state: Pass, optimizer: Optimizer, targets: list[tf.Tensor]) -> None:
        """Notes a fault unless the step has scaled its loss by what the optimizer divides by."""
        self._scaled = state.scaled
        scalers = {id(loss): scaler for loss, scaler in state.scaled}
        expected = optimizer if keras_training.scales_loss(optimizer) else None
        if self.is_scaled_for and not (state.scaled or optimizer.loss_scale_factor):
            return
        if any(scalers.get(id(target)) is not expected for target in targets):
            self._fault(
                "does not call scale_loss on its final loss, with the optimizer that divides the "
                "gradients by that scale",
                "Take the gradient of optimizer.scale_loss(loss)",
            )

    def _state_of_optimizers(self) -> tuple[list[Variable], list[Variable]]:
        """Returns their learning rates and counters, and then all of their other variables."""
        family = [each for a in self.applies for each in keras_training.family(a.optimizer)]
        known = {id(internals.learning_rate_source(each)) for each in family}
        known |= {id(keras_training.counter(each)) for each in family}
        state = [variable for each in family for variable in internals.optimizer_state(each)]
        return (
            [paths.backing(variable) for variable in state if id(variable) in known],
            [paths.backing(variable) for variable in state if id(variable) not in known],
        )

    def _fault(self, what: str, edit: str, op: tf.Operation | None = None) -> None:
        line = blame.of_op(op) or blame.of_function(self.task.keras_model.train_step)
        self.faults.append(Uncuttable(f"train_step {what}", edit, line))

    def _name(self, handle: tf.Tensor, tracker: VariableTracker) -> str:
        is_it = among([handle], tracker.group)
        weights = paths.weights(self.task.model).items()
        return next((path for path, v in weights if is_it(paths.backing(v))), "a variable")


def _copy(gradient: Gradient | None) -> Gradient | None:
    """Returns a gradient that nothing but the user's code can consume."""
    if isinstance(gradient, tf.IndexedSlices):
        values = tf.identity(gradient.values)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return gradient if gradient is None else tf.identity(gradient)


def _stand_in(gradient: Gradient | None) -> float | None:
    return None if gradient is None else 0.0


def name_of(optimizer: Optimizer, model: keras.Model, position: int) -> str:
    """Returns what an optimizer is called in checkpoints: the model's attribute that holds it."""
    names = (name for name, value in vars(model).items() if value is optimizer)
    return next(names, f"optimizer_{position}")
