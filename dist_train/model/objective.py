"""An objective bound to its model: the terms of a micro-batch, and their gradients."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import keras
import tensorflow as tf

from dist_train.compat import draws, internals, keras_passes
from dist_train.errors import UsageError
from dist_train.model import outputs as output_forms
from dist_train.model import paths, terms
from dist_train.model.outputs import OutputForm
from dist_train.model.penalties import Penalties
from dist_train.model.supervised import Supervised, takes_training
from dist_train.model.terms import Term
from dist_train.task import Objective, Task

if TYPE_CHECKING:
    from dist_train.model.compiled.logs import Logs

_PULLED = "(pulled)"  # A term whose value is 0, and whose gradient is a whole-batch loss's.


@dataclasses.dataclass
class PassResult:
    """The result of one forward and backward pass over a micro-batch.

    Attributes:
        terms: The means that make up the loss, by name.
        divisors: For each divisor, the names of the terms that share it.
        gradients: For each divisor, the gradient of its terms' totals by each variable, or `None`.
    """

    terms: dict[str, Term]
    divisors: list[list[str]]
    gradients: list[list[Any]]


class Shares(NamedTuple):
    """What each example carries of a whole-batch loss, so that it adds up like any other.

    Attributes:
        terms: The total and the weight of each term.
        gradients: Of the loss by the variables that it reads itself, by their position.
        changes: What it did to each variable of `GraphAnalysis.state`.
    """

    terms: dict[str, tuple[tf.Tensor, tf.Tensor]]
    gradients: dict[int, tf.Tensor]
    changes: Sequence[tf.Tensor] = ()


# From a micro-batch's flat outputs to the slope of the batch's summed loss by each, and `Shares`.
Pull = Callable[[list[tf.Tensor], OutputForm], tuple[Sequence[tf.Tensor], Shares]]


class LossAdapter(Protocol):
    """One way of describing a loss. `terms.read` says what `score` may return.

    Attributes:
        splits: Whether the model runs in `forward`, apart from the loss.
    """

    metrics: dict[str, keras.Metric]
    splits: bool

    def forward(self, batch: Any, training: bool) -> Any: ...

    def score(self, batch: Any, outputs: Any, training: bool) -> Any: ...


class FunctionLoss:
    """The functions of a user's `Objective`."""

    def __init__(self, definition: Objective) -> None:
        self.metrics = {metric.name: metric for metric in definition.metrics}
        self.splits = definition.forward is not None
        self._forward = _with_training(definition.forward or (lambda batch: ()))
        self._loss = _with_training(definition.loss)

    def forward(self, batch: Any, training: bool) -> Any:
        return self._forward(training, batch)

    def score(self, batch: Any, outputs: Any, training: bool) -> Any:
        return self._loss(training, batch, *[outputs] * self.splits)


class BoundObjective:
    """One objective of a task, with the model that its loss calls.

    Attributes:
        whole: Whether the loss is computed once, on the outputs of the whole batch.
        kinds: How each scalar term adds up, as `terms.read` takes it.
        parts: The layers, modules and variables that the loss may use.
        weighs: Whether a batch's third member, if it has one, holds weights.
        is_plain: Whether random draws and batch statistics are taken out, for a comparison.
    """

    # A compiled model's objectives differ in these.
    logs: "Logs | None" = None
    holds_penalties = False  # Whether the loss is whole as it is, so that nothing is added.
    draws_again = False  # Whether it must draw what the first objective drew.
    put_back: frozenset[int] = frozenset()  # The variables that it writes and restores, by `id`.
    writes_stay = False  # Whether all of its writes are left as they are, with no reduce.
    trains = True
    unless_a_mean: str | None = None  # The refusal of a loss that does not add up.

    def __init__(self, definition: Objective, name: str, model: Any, seed_generator: Any) -> None:
        self.name = name
        self.definition = definition
        self.whole = self.weighs = self.is_plain = False
        self.kinds: dict[str, str] = {}
        self.parts = [model, definition.variables]
        self.penalties = Penalties(self.parts)
        self._seed_generator = seed_generator
        loss = definition.loss
        self.loss: LossAdapter = loss if isinstance(loss, Supervised) else FunctionLoss(definition)

    @property
    def variables(self) -> list[Any]:
        found = paths.weights(self.definition.variables).values()
        return [variable for variable in found if variable.trainable]

    @property
    def regularised(self) -> list[Any]:
        """The variables whose regularisers may be left to the update."""
        own = [] if self.holds_penalties else self.variables
        return [variable for variable in own if getattr(variable, "regularizer", None)]

    def before_apply(self) -> None:
        """Runs in a replica, once in each update."""

    def after_apply(self) -> None:
        """Runs in a replica, once in each update, whether or not that was skipped."""

    @contextlib.contextmanager
    def plain(self) -> Iterator[None]:
        self.is_plain = True
        try:
            yield
        finally:
            self.is_plain = False

    def forward(self, batch: Any, training: bool) -> Any:
        self.penalties.take_added()
        with self.users_code():
            return self.loss.forward(batch, training)

    def result(self, batch: Any, outputs: Any, training: bool) -> Any:
        """What the loss returns."""
        with self.users_code():
            return self.loss.score(batch, outputs, training)

    def score(self, batch: Any, outputs: Any, training: bool, rows: Any) -> dict[str, Term]:
        """The terms of the loss, and then those that the model has added."""
        with self.penalties.watching(training) as totals:
            result = self.result(batch, outputs, training)
            found = terms.read(result, batch, rows, self.kinds, self.weighs)
            totals += [term.total for term in found.values()]
        return found | self._added(rows)

    def run(
        self,
        batch: Any,
        training: bool,
        variables: Sequence[Any] = (),
        scale: Any = 1.0,
        divisors: list[list[str]] | None = None,
        pull: Pull | None = None,
    ) -> PassResult:
        """Runs the loss on a micro-batch, and differentiates `scale` times its totals.

        Args:
            divisors: The terms that share one, from a trace in which all sizes were known.
            pull: Stands in for a whole-batch loss.
        """
        rows, watched = terms.rows_of(batch), [paths.backing(v) for v in variables]
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(watched)
            outputs = self.forward(batch, training)
            if pull is None:
                found = self.score(batch, outputs, training, rows)
            else:
                found, (flat, form) = self._added(rows), output_forms.flatten(outputs, rows)
        if pull is not None:
            slopes, shares = pull(flat, form)
            if found and self.penalties.were_read:
                raise UsageError(
                    "A whole-batch loss cannot read the model's losses, which come from one "
                    "micro-batch at a time. Leave them out: they are added for you."
                )
            with tape:
                found = _pulled(flat, slopes, shares, watched, rows) | found
        return differentiate(tape, found, watched, scale, divisors)

    def score_whole(
        self,
        batch: Any,
        flat: Sequence[tf.Tensor],
        form: OutputForm,
        training: bool,
        variables: Sequence[Any],
        scale: Any = 1.0,
    ) -> tuple[list[tf.Tensor], Shares]:
        """A `Pull` for the outputs of the whole batch. `scale` keeps 16-bit slopes in range."""
        rows, watched = terms.rows_of(flat), [paths.backing(v) for v in variables]
        count = tf.cast(rows, tf.float32)
        flat = [tf.cast(output, output_forms.wide(output.dtype)) for output in flat]
        floats = [output for output in flat if output.dtype.is_floating and watched]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([*floats, *watched])
            found = self.score(batch, form.rebuild(flat), training, rows)
            means = [
                term.total if term.divisor == terms.SUM else tf.math.divide_no_nan(*term[:2])
                for term in found.values()
            ]
            loss = tf.add_n([tf.zeros([]), *(tf.cast(mean, tf.float32) for mean in means)]) * scale
        slopes, gradients = tape.gradient(loss, [floats, watched]) if watched else ([], [])

        def per_example(term: Term) -> tuple[tf.Tensor, tf.Tensor]:
            total, weight = (tf.cast(part, tf.float32) for part in term[:2])
            return total if term.divisor == terms.SUM else total / count, weight / count

        def unscaled(slope: Any, factor: Any = 1.0) -> tf.Tensor:
            return tf.convert_to_tensor(slope) * tf.cast(factor / scale, slope.dtype)

        by_output = dict(zip(map(id, floats), slopes, strict=True))
        return [
            () if by_output.get(id(output)) is None else unscaled(by_output[id(output)], count)
            for output in flat
        ], Shares(
            {name: per_example(term) for name, term in found.items()},
            {n: unscaled(slope) for n, slope in enumerate(gradients) if slope is not None},
        )

    def penalty(self, training: bool) -> tf.Tensor:
        return self.penalties.of_weights(self.regularised, training)

    def _added(self, rows: Any) -> dict[str, Term]:
        """As in Keras, a tensor that is given to `add_loss` counts by its sum."""
        added = self.penalties.take_added()
        if self.holds_penalties and not (self.whole and self.penalties.were_read):
            return {}
        for name, loss in added.items():
            self.kinds.setdefault(name, terms.kind_of_sum(loss, rows))
        sums = {name: terms.Weighted(tf.reduce_sum(loss)) for name, loss in added.items()}
        return terms.read(sums, None, rows, self.kinds, False)

    @contextlib.contextmanager
    def users_code(self) -> Iterator[None]:
        """The conditions under which the model and the loss run."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(internals.default_seed_generator(self._seed_generator))
            stack.enter_context(keras_passes.one_replica())
            if self.is_plain:
                stack.enter_context(draws.made_constant())
                stack.enter_context(keras_passes.frozen_statistics())
            elif self.whole or self.draws_again:  # Every pass must draw the same numbers.
                stack.enter_context(draws.made_stateless(self._seed_generator.next))
            yield


def _with_training(function: Callable[..., Any]) -> Callable[..., Any]:
    converted = internals.with_autograph(function)
    if takes_training(function):
        return lambda training, *arguments: converted(*arguments, training=training)
    return lambda _, *arguments: converted(*arguments)


def differentiate(
    tape: Any, found: dict[str, Term], watched: Sequence[Any], scale: Any, divisors: Any
) -> PassResult:
    """One backward pass over a persistent tape for each divisor."""
    divisors = divisors or _by_divisor(found)
    own = ([found[name] for name in names] for names in divisors if watched)
    return PassResult(found, divisors, [_gradients(tape, t, watched, scale) for t in own])


def _by_divisor(found: Mapping[str, Term]) -> list[list[str]]:
    names: dict[Any, list[str]] = {}
    for name, term in found.items():
        if term.divisor is not None and not name.startswith(terms.LOG):
            names.setdefault(term.divisor, []).append(name)
    return list(names.values())


def _gradients(tape: Any, shared: Sequence[Term], watched: Sequence[Any], scale: Any) -> list[Any]:
    totals, first = [term.total for term in shared], shared[0]
    gradients = tape.gradient(totals, watched, [tf.cast(scale, total.dtype) for total in totals])
    is_scalar = first.values is not None and first.values.shape.rank == 0
    if not is_scalar or first.divisor in (terms.PER_EXAMPLE, terms.SUM):
        return list(gradients)

    def unless_empty(gradient: Any) -> Any:
        """A user's own weighted mean is 0 / 0 on a micro-batch that has no weight."""
        if isinstance(gradient, tf.IndexedSlices):
            values = unless_empty(gradient.values)
            return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
        return tf.where(first.weight == 0, tf.zeros_like(gradient), gradient)

    return [gradient if gradient is None else unless_empty(gradient) for gradient in gradients]


def _pulled(
    flat: Sequence[tf.Tensor], slopes: Sequence[Any], shares: Shares, watched: Any, rows: Any
) -> dict[str, Term]:
    """A micro-batch's part of a whole-batch loss."""
    count = tf.cast(rows, tf.float32)
    pairs = [pair for pair in zip(flat, slopes, strict=True) if watched and tf.is_tensor(pair[1])]
    pairs = [(output, slope) for output, slope in pairs if output.dtype.is_floating]
    pairs += [(watched[n], g * tf.cast(count, g.dtype)) for n, g in shares.gradients.items()]
    products = (tf.reduce_sum(tf.cast(value, slope.dtype) * slope) for value, slope in pairs)
    pulled = tf.add_n([tf.zeros([]), *(tf.cast(product, tf.float32) for product in products)])
    found = {name: Term(t * count, w * count, None) for name, (t, w) in shares.terms.items()}
    return found | {_PULLED: Term(pulled - tf.stop_gradient(pulled), count, terms.PER_EXAMPLE)}


def bind_objectives(task: Task, seed_generator: Any) -> list[BoundObjective]:
    objectives = list(task.objectives)
    if objectives and task.metrics:
        raise UsageError("With objectives, give each Objective the metrics that its loss updates.")
    if not objectives:
        objectives = [Objective(task.model, task.optimizer, Supervised(task))]
    names = [objective.name or f"objective_{n}" for n, objective in enumerate(objectives)]
    if len(set(names)) < len(names):
        raise UsageError(f"Objectives need different names, not {names}.")
    if len({id(objective.optimizer) for objective in objectives}) < len(objectives):
        raise UsageError("Two objectives share an optimizer. Give each its own.")
    return [
        BoundObjective(o, name, task.model, seed_generator)
        for o, name in zip(objectives, names, strict=True)
    ]
