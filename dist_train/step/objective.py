"""An objective bound to its model: the terms of a micro-batch, and their gradients."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import keras
import tensorflow as tf

from dist_train.compat import custom_gradients, draws, internals, keras_passes, tapes
from dist_train.compat import variables as lending
from dist_train.compat.tensor_types import Count, Gradient, ModelParts, Nest, Optimizer, Variable
from dist_train.data import looks
from dist_train.distribute.strategy import device_type
from dist_train.errors import UsageError
from dist_train.model import layers, marks, paths
from dist_train.step import lookups, terms
from dist_train.step import outputs as output_forms
from dist_train.step.gradients import PassResult, differentiate
from dist_train.step.penalties import Penalties
from dist_train.step.random_draws import RandomDraws
from dist_train.step.squeezes import Squeezes
from dist_train.step.summaries import Summaries
from dist_train.step.terms import Role, Term
from dist_train.step.whole_loss import OutputGradients, surrogate_terms
from dist_train.task import Objective


class BatchLogs(Protocol):
    """The logs that are given each term's value on the whole batch, once in each update."""

    def record(
        self,
        training: bool,
        values: Mapping[str, tf.Tensor],
        examples: tf.Tensor,
        full: int,
        is_real: tf.Tensor,
    ) -> None: ...


class LossAdapter(Protocol):
    """One way of describing a loss. `terms.read` says what `score` may return.

    Attributes:
        splits: Whether the model runs in `forward`, apart from the loss.
        kinds: How each scalar term adds up, as `terms.read` takes it.
        reads_training: Whether the user's own functions are told if this is training.
    """

    metrics: dict[str, keras.Metric]
    kinds: dict[str, str]
    splits: bool
    reads_training: bool

    def forward(self, batch: Nest, training: bool) -> Nest: ...

    def score(self, batch: Nest, outputs: Nest, training: bool) -> Nest: ...


class FunctionLoss:
    """The functions of a user's `Objective`."""

    def __init__(self, definition: Objective) -> None:
        self.metrics = {metric.name: metric for metric in definition.metrics}
        self.kinds: dict[str, str] = {}
        self.splits = definition.forward is not None
        functions = filter(None, (definition.forward, definition.loss))
        self.reads_training = any(map(takes_training, functions))
        self._forward = _with_training(definition.forward or (lambda batch: ()))
        self._loss = _with_training(definition.loss)

    def forward(self, batch: Nest, training: bool) -> Nest:
        return self._forward(training, batch)

    def score(self, batch: Nest, outputs: Nest, training: bool) -> Nest:
        return self._loss(training, batch, *([outputs] if self.splits else []))


class BoundObjective:
    """One objective of a task, with the model that its loss calls.

    Attributes:
        gathers_outputs: Whether the loss is computed once, on the outputs of the whole batch.
        kinds: How each scalar term adds up, as `terms.read` takes it.
        parts: The layers, modules and variables that the loss may use.
        is_sharded: Tells the weights that are whole only inside a pass, and so are penalised there.
        weighs: Whether a batch's third member, if it has one, holds weights.
        calls_python_with_state: Whether a `tf.numpy_function` in it changes Python's state.
        is_without_randomness: Whether random draws are replaced by constants.
        is_without_statistics: Whether batch norm uses its moving statistics, even in training.
        joins_terms: Whether the backward pass must start from the loss itself, in its true scale,
            because a custom gradient is not linear. The pass then sees the whole batch's loss.
        needs_whole_batch: Whether the loss or a metric fails on a piece of a batch.
        keeps_rows_apart: Whether the step is proven to treat each example on its own.
        pads_empty_text: Whether a piece of a batch may get no tokens from `TextVectorization`.
        taking_numbers: Gives a block in which the model skips the layers that the pipeline has run.
    """

    # Subclasses differ in these.
    logs: BatchLogs | None = None
    holds_penalties = False  # Whether the loss is whole as it is, so that nothing is added.
    draws_again = False  # Whether it must draw what the first objective drew.
    put_back: frozenset[int] = frozenset()  # The variables that it writes and restores, by `id`.
    writes_stay = False  # Whether all of its writes are left as they are, with no reduce.
    keeps_evaluation_writes = False  # Whether an evaluation may change variables besides metrics.
    trains = True
    how_to_gather = (  # The advice for a loss that does not add up, and cannot be gathered.
        "Return a value per example or token, or (values, weights). For a loss that compares "
        "examples, run the model in the Objective's forward function"
    )

    def __init__(
        self,
        definition: Objective,
        name: str,
        model: ModelParts,
        seed_generator: keras.random.SeedGenerator,
        loss: LossAdapter | None = None,
    ) -> None:
        self.name = name
        self.definition = definition
        self.gathers_outputs = self.weighs = self.is_without_randomness = False
        self.calls_python_with_state = False
        self.is_without_statistics = self.joins_terms = self.needs_whole_batch = False
        self.keeps_rows_apart = self.pads_empty_text = False
        self.taking_numbers: Callable[[], contextlib.AbstractContextManager[None]]
        self.taking_numbers = contextlib.nullcontext
        self.summaries = Summaries()
        self.loss = loss or FunctionLoss(definition)
        self.kinds = self.loss.kinds
        self.is_sharded: Callable[[Variable], bool] = lambda variable: False
        self._roles: dict[str, Role] = {}
        self.parts = [model, definition.variables]
        self.penalties = Penalties(self.parts)
        self.draws = RandomDraws(self, self.parts, seed_generator)
        self.squeezes = Squeezes(self)
        self._seed_generator = seed_generator

    @property
    def variables(self) -> list[Variable]:
        found = paths.weights(self.definition.variables).values()
        return [variable for variable in found if variable.trainable]

    @property
    def regularised(self) -> list[Variable]:
        """Returns the variables whose regularisers may be left to the update."""
        return [variable for variable in self._with_regularizers() if not self.is_sharded(variable)]

    @property
    def named_variables(self) -> Mapping[str, Variable]:
        """Returns the variables that a checkpoint names after this objective, by their paths."""
        return paths.weights(self.definition.variables)

    @property
    def optimizer_variables(self) -> list[Variable]:
        """Returns the optimizer's own variables, if the pass may use them."""
        return []

    def needs_loss_scale(self, is_asked_for: bool) -> bool:
        """Returns whether an optimizer that has no loss scale is to be given a dynamic one."""
        return is_asked_for or layers.computes_in_float16(self.parts)

    def with_slots(self, trained: list[Variable]) -> list[Variable]:
        """Returns the variables to build the optimizer on, given those that it will update."""
        return trained

    def apply_gradients(
        self, optimizer: Optimizer, gradients: list[Gradient], variables: list[Variable]
    ) -> None:
        optimizer.apply(gradients, variables)

    def functions(self, training: bool) -> list[Callable[..., object]]:
        """Returns the functions that make up the step, to name the user's own in a message."""
        return [self.definition.loss]

    def _with_regularizers(self) -> list[Variable]:
        candidates = [] if self.holds_penalties else self.variables
        return [variable for variable in candidates if getattr(variable, "regularizer", None)]

    def before_apply(self) -> None:
        """Runs in a replica, once in each update."""

    def after_apply(self) -> None:
        """Runs in a replica, once in each update, whether or not that was skipped."""

    def without_randomness(self) -> contextlib.AbstractContextManager[None]:
        """Takes out random draws and batch statistics, so that two passes can be compared."""
        return self._trying("is_without_randomness", "is_without_statistics")

    def without_statistics(self) -> contextlib.AbstractContextManager[None]:
        return self._trying("is_without_statistics")

    def gathering_outputs(self) -> contextlib.AbstractContextManager[None]:
        return self._trying("gathers_outputs")

    @contextlib.contextmanager
    def _trying(self, *flags: str) -> Iterator[None]:
        before = {name: vars(self)[name] for name in flags}
        vars(self).update(dict.fromkeys(flags, True))
        try:
            yield
        finally:
            vars(self).update(before)

    def forward(self, batch: Nest, training: bool) -> Nest:
        self.penalties.take_added()
        self.summaries.take()
        with self.users_code():
            return self.loss.forward(batch, training)

    def result(self, batch: Nest, outputs: Nest, training: bool) -> Nest:
        """Returns what the loss returns."""
        with self.users_code():
            return self.loss.score(batch, outputs, training)

    def score(self, batch: Nest, outputs: Nest, training: bool, rows: Count) -> dict[str, Term]:
        """Returns the terms of the loss, and then those that the model has added."""
        with self.penalties.watching(training) as totals:
            result = self.result(batch, outputs, training)
            found = terms.read(result, batch, rows, self.kinds, self.weighs)
            totals += [term.total for term in found.values()]
        found |= self._added(rows) | self.logged_scalars(rows)
        self._roles |= {name: term.role for name, term in found.items()}
        return found

    @property
    def can_adjust_terms(self) -> bool:
        return True

    def run(
        self,
        batch: Nest,
        training: bool,
        variables: Sequence[Variable] = (),
        scale: tf.Tensor | float = 1.0,
        divisors: list[list[str]] | None = None,
        output_gradients: OutputGradients | None = None,
        adjust: Callable[[str, Term], Term] = lambda name, term: term,
        edit: Callable[[list[tf.Tensor]], None] | None = None,
    ) -> PassResult:
        """Runs the loss on a micro-batch, and differentiates `scale` times its totals.

        Args:
            divisors: The terms that share one, from a trace in which all sizes were known.
            output_gradients: Stands in for a whole-batch loss.
            adjust: Changes each term before it is differentiated.
            edit: Is called under the tape when the forward pass has been traced, with its results.
        """
        rows, watched = terms.rows_of(batch), [paths.backing(v) for v in variables]
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(watched)
            outputs = self.forward(batch, training)
            if output_gradients is None:
                found = self.score(batch, outputs, training, rows)
            else:
                found, (flat, form) = self._added(rows), output_forms.flatten(outputs, rows)
            logged = self.logged_scalars(rows)
        if output_gradients is not None:
            by_output, parts = output_gradients(flat, form)
            if found and self.penalties.were_read:
                raise UsageError(
                    "A whole-batch loss cannot read the model's losses, which come from one "
                    "micro-batch at a time. Leave them out: they are added for you."
                )
            with tape:
                divisor = terms.SUM if self.joins_terms else terms.PER_EXAMPLE
                pulled = surrogate_terms(
                    flat, by_output, parts, self._roles, watched, rows, divisor
                )
                found = pulled | found | logged
        with tape:
            found = {name: adjust(name, term) for name, term in found.items()}
            found |= self._of_sharded_weights(training, rows)
            if edit:
                edit([part for term in found.values() for part in (term.total, term.weight)])
        with self.users_code():  # Custom gradients run the user's code too.
            result = differentiate(tape, found, watched, scale, divisors, self.joins_terms)
        result.terms |= self.logged_scalars(rows)
        return result

    def logged_scalars(self, rows: Count) -> dict[str, Term]:
        """Returns the terms of what has been given to `tf.summary.scalar` since the last call."""
        return terms.read(self.summaries.take(), None, rows, self.kinds, False)

    def penalty(self, training: bool) -> tf.Tensor:
        return self.penalties.of_weights(self.regularised, training)

    def _of_sharded_weights(self, training: bool, rows: Count) -> dict[str, Term]:
        if not (sharded := list(filter(self.is_sharded, self._with_regularizers()))):
            return {}
        penalty = terms.Weighted(self.penalties.of_weights(sharded, training), role=Role.PENALTY)
        return terms.read({"(sharded)": penalty}, None, rows, {}, False)

    def _added(self, rows: Count) -> dict[str, Term]:
        """Returns what `add_loss` was given, as terms. As in Keras, a tensor counts by its sum."""
        added = self.penalties.take_added()
        if self.holds_penalties and not (self.gathers_outputs and self.penalties.were_read):
            return {}
        for name, loss in added.items():
            self.kinds.setdefault(name, terms.kind_of_sum(loss, rows))
        sums = {
            name: terms.Weighted(tf.reduce_sum(loss), role=Role.PENALTY)
            for name, loss in added.items()
        }
        return terms.read(sums, None, rows, self.kinds, False)

    @contextlib.contextmanager
    def users_code(self) -> Iterator[None]:
        """Sets up random draws, variables and the strategy for the user's model and loss."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(internals.default_seed_generator(self._seed_generator))
            stack.enter_context(keras_passes.one_replica())
            stack.enter_context(lending.on_local_copies())
            stack.enter_context(custom_gradients.as_in_a_graph())
            stack.enter_context(lending.averaging_locally())
            stack.enter_context(lookups.as_gathers())
            stack.enter_context(self.taking_numbers())
            stack.enter_context(self.summaries.collecting(is_trial=self.is_without_statistics))
            stack.enter_context(self.squeezes.pinned(learns=False))
            if not _is_for_gpus():
                stack.enter_context(keras_passes.without_cudnn())
            if self.is_without_statistics:
                stack.enter_context(keras_passes.frozen_statistics())
            stack.enter_context(self.draws.repeatable(self.gathers_outputs or self.draws_again))
            if self.is_without_randomness:
                stack.enter_context(draws.made_constant())
                stack.enter_context(tapes.inlining_functions())  # Their traces would outlive us.
                stack.enter_context(looks.python_calls_undone(in_graphs=True))
            if self.pads_empty_text:
                stack.enter_context(marks.padding_empty_text())
            yield


def _is_for_gpus() -> bool:
    return not tf.distribute.has_strategy() or device_type(tf.distribute.get_strategy()) == "GPU"


def _with_training(function: Callable[..., Nest]) -> Callable[..., Nest]:
    converted = internals.with_autograph(function)
    if takes_training(function):
        return lambda training, *arguments: converted(*arguments, training=training)
    return lambda _, *arguments: converted(*arguments)


def takes_training(function: Callable[..., object]) -> bool:
    return isinstance(function, keras.Layer) or "training" in inspect.signature(function).parameters
