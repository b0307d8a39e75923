"""Runs a model's own `train_step` or `test_step`, with its tape and its optimizers in our hands."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence

import keras
import tensorflow as tf

from dist_train.compat import collectives, internals, keras_training, tapes
from dist_train.compat.patching import wrapped
from dist_train.compat.tensor_types import Count, Gradient, Nest, Optimizer, Variable
from dist_train.errors import UsageError
from dist_train.frontend.compiled.logs import Logs
from dist_train.frontend.compiled.loss import with_class_weights
from dist_train.frontend.compiled.objective import FitObjective
from dist_train.frontend.compiled.reductions import Reductions
from dist_train.model import paths
from dist_train.model.variable_tracker import VariableTracker
from dist_train.step import terms
from dist_train.step.gradients import PassResult, differentiate
from dist_train.step.whole_loss import OutputGradients
from dist_train.task import Objective, Task


class Reached(BaseException):
    """Ends a pass that has what it came for. A user's `except Exception` does not catch it."""


class Pass:
    """What one run of the step has produced so far.

    Attributes:
        gradients: How many gradients by the model's weights the step has asked for.
        applies: How many times it has called an optimizer.
        is_seeded: Whether it has given a tape `output_gradients`.
        scaled: Each loss that it has had an optimizer scale, with that optimizer. The loss keeps
            its value, since we apply the scale ourselves.
    """

    def __init__(
        self,
        objective: "Step",
        batch: Nest,
        watched: Sequence[tf.Variable],
        scale: tf.Tensor | float,
        divisors: list[list[str]] | None,
    ) -> None:
        self._kinds, self._rows = objective.kinds, terms.rows_of(batch)
        self._by = watched, scale, divisors, objective.joins_terms
        self.reductions = Reductions(self._kinds, self._rows)
        self.gradients = self.applies = 0
        self.is_seeded = False
        self.scaled: list[tuple[tf.Tensor, Optimizer]] = []
        self.result = PassResult(self.read({"": terms.Weighted(tf.zeros([]))}), [], [])

    def read(self, values: dict[str, terms.Weighted]) -> dict[str, terms.Term]:
        return terms.read(values, None, self._rows, self._kinds, False)

    def take_loss(self, tape: tf.GradientTape, target: Nest) -> None:
        """Differentiates on the user's tape, which knows what was computed outside its block."""
        with tapes.recording(tape):
            is_nest = tf.nest.is_nested(target)
            loss = sum(map(tf.reduce_sum, tf.nest.flatten(target))) if is_nest else target
            found = self.read(self.reductions.split(loss))
        self.result = differentiate(tape, found, *self._by)


class Step(FitObjective):
    """A step that is run to its end and changes no weight, as a `test_step` does.

    Subclasses say what a gradient by the model's weights, and a call of an optimizer, stand for.
    """

    holds_penalties = draws_again = True
    trains = False
    how_to_gather = (
        "Give metrics a value per example, and move a loss that compares examples to "
        "compute_loss, which can see the whole batch"
    )

    def __init__(
        self,
        task: Task,
        name: str,
        logs: Logs,
        tracker: VariableTracker,
        variables: Sequence[Variable] = (),
        optimizer: Optimizer | None = None,
    ) -> None:
        with tracker.open():  # An update of no variables needs an optimizer, and any will do.
            optimizer = optimizer or keras.optimizers.SGD()
        definition = Objective(list(variables), optimizer, lambda _: 0.0)
        super().__init__(definition, name, task.model, tracker.seed_generator)
        self.task, self.logs = task, logs

    @property
    def variables(self) -> list[Variable]:
        return list(self.definition.variables)

    def functions(self, training: bool) -> list[Callable[..., object]]:
        return [self.task.keras_model.train_step if training else self.task.keras_model.test_step]

    @property
    def can_adjust_terms(self) -> bool:
        return False  # The step differentiates them itself.

    def score(
        self, batch: Nest, outputs: Nest, training: bool, rows: Count
    ) -> dict[str, terms.Term]:
        return self.run(batch, training).terms

    def run(
        self,
        batch: Nest,
        training: bool,
        variables: Sequence[Variable] = (),
        scale: tf.Tensor | float = 1.0,
        divisors: list[list[str]] | None = None,
        output_gradients: OutputGradients | None = None,
        adjust: Callable[[str, terms.Term], terms.Term] | None = None,
        edit: Callable[[list[tf.Tensor]], None] | None = None,
    ) -> PassResult:
        model, logged = self.task.keras_model, {}
        batch = with_class_weights(batch, self.task.class_weight if training else None)
        state = Pass(self, batch, [paths.backing(v) for v in variables], scale, divisors)

        def step() -> Mapping[str, Nest]:
            return (model.train_step if training else model.test_step)(batch) or {}

        self.penalties.take_added()
        self.summaries.take()
        with contextlib.suppress(Reached), self.users_code(), self._intercepting(state):
            logged = self.logs.collect(step, training, state.reductions)
        self.penalties.take_added()
        state.result.terms |= state.read(logged) | self.logged_scalars(terms.rows_of(batch))
        return state.result

    def on_gradient(
        self,
        state: Pass,
        compute: Callable[[], Nest],
        tape: tf.GradientTape,
        target: Nest,
        sources: Nest,
    ) -> Nest:
        return compute()

    def on_apply(
        self,
        state: Pass,
        optimizer: Optimizer,
        gradients: list[Gradient],
        variables: list[Variable],
    ) -> None:
        raise UsageError("test_step calls an optimizer. Evaluation cannot change the weights.")

    def _intercepting(self, state: Pass) -> contextlib.ExitStack:
        busy: list[tf.GradientTape] = []

        def gradient(
            original: Callable[..., Nest],
            tape: tf.GradientTape,
            target: Nest,
            sources: Nest,
            *r: object,
            **o: object,
        ) -> Nest:
            def compute() -> Nest:
                with tapes.recording(tape):
                    whole = tf.nest.map_structure(state.reductions.rejoined, target)
                return original(tape, whole, sources, *r, **o)

            if tape is state.reductions.tape or busy:
                return original(tape, target, sources, *r, **o)
            busy.append(tape)  # Our own gradients, and those that they call for, pass through.
            try:
                if not any(map(paths.is_variable, tf.nest.flatten(sources))):
                    return compute()
                state.gradients += 1
                state.is_seeded |= any(v is not None for v in [*r[:1], o.get("output_gradients")])
                return self.on_gradient(state, compute, tape, target, sources)
            finally:
                busy.clear()

        def apply(
            _: Callable[..., None],
            optimizer: Optimizer,
            grads: Sequence[Gradient],
            trainable_variables: Sequence[Variable] | None = None,
        ) -> None:
            variables = trainable_variables or internals.optimized_variables(optimizer)
            state.applies += 1
            self.on_apply(state, optimizer, list(grads), list(variables))

        def apply_gradients(
            _: Callable[..., None],
            optimizer: Optimizer,
            grads_and_vars: Iterable[tuple[Gradient, Variable]],
        ) -> tf.Variable:
            apply(_, optimizer, *zip(*grads_and_vars, strict=True))
            return keras_training.counter(optimizer)

        def scale_loss(_: Callable[..., Nest], optimizer: Optimizer, loss: tf.Tensor) -> tf.Tensor:
            if not keras_training.scales_loss(optimizer):
                return loss
            state.scaled.append((tf.identity(loss), optimizer))
            return state.scaled[-1][0]

        stack, base = contextlib.ExitStack(), keras.optimizers.Optimizer
        for part in (
            lambda: state.reductions.watching(added_losses=True),
            tapes.always_persistent,
            tapes.inlining_functions,
            lambda: wrapped(tf.GradientTape, "gradient", gradient),
            lambda: keras_training.wrapped_everywhere(base, "apply", apply),
            lambda: keras_training.wrapped_everywhere(base, "apply_gradients", apply_gradients),
            lambda: keras_training.wrapped_everywhere(base, "scale_loss", scale_loss),
        ):
            stack.enter_context(part())
        return stack


class AsWritten(Step):
    """A `train_step` that sees the whole batch, and so calls its optimizers itself."""

    writes_stay = True

    def __init__(
        self, survey: Step, optimizers: Sequence[Optimizer], tracker: VariableTracker
    ) -> None:
        super().__init__(survey.task, "train_step", survey.logs, tracker)
        self.logs.diverts = False
        self._optimizers = [member for each in optimizers for member in keras_training.family(each)]

    def _intercepting(self, state: Pass) -> contextlib.ExitStack:
        def gradient(
            original: Callable[..., Nest],
            tape: tf.GradientTape,
            target: Nest,
            *arguments: object,
            **options: object,
        ) -> Nest:
            if state.reductions.is_at_top and tf.is_tensor(target):  # For our own records.
                state.result.terms |= state.read({"": terms.Weighted(tf.reduce_sum(target))})
            return original(tape, target, *arguments, **options)

        stack = contextlib.ExitStack()
        stack.enter_context(state.reductions.tape)
        stack.enter_context(tapes.inlining_functions())
        stack.enter_context(wrapped(tf.GradientTape, "gradient", gradient))
        stack.enter_context(keras_training.scaling_locally())
        stack.enter_context(collectives.local_updates(self._optimizers))
        return stack
