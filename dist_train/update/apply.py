"""Apply: unscale, divide, check for finiteness, clip, and update the variables once."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from dist_train.compat import branches, internals, xla
from dist_train.compat.tensor_types import Gradient, Variable
from dist_train.distribute.local_context import LocalReplicaContext
from dist_train.model import paths
from dist_train.step import summaries
from dist_train.step.terms import Role
from dist_train.update.context import UpdateContext
from dist_train.update.reduce import GradientPacker
from dist_train.update.shared_trace import SharedTrace
from dist_train.update.stats import UpdateStats
from dist_train.update.sums import Slices, Sums, squared_norm


class Applier:
    """Builds the graph that turns reduced sums into one update of one objective's variables.

    Every replica has the same sums, so all make the same decision and the same change.
    """

    def __init__(self, context: UpdateContext, packer: GradientPacker) -> None:
        self._context = context
        self._analysis = context.analysis
        self._optimizer = context.optimizer
        self._packer = packer
        self._by_rows = bool(self._analysis.sparse) and self._optimizer.takes_rows(context.selects)
        self._compiles_parts = False  # `_should_compile` traces an update, which reads this.
        compiles = context.may_compile and self._should_compile()
        self._compiles_parts = compiles and self._optimizer.compiles_in_parts
        self._jit = compiles and not self._compiles_parts
        self._apply: Callable[..., tf.Tensor] = self.apply_update
        can_share = context.group.backend.traces_per_run > 1 and not self._analysis.syncs
        # XLA would copy a table to change a row.
        if (self._jit or can_share) and not self._by_rows:
            self._apply = SharedTrace(self._apply, context.group, self._jit)

    def __call__(self, buffers: list[tf.Tensor], slices: list[Slices]) -> tf.Tensor:
        """Makes the update in a replica, and returns its `UpdateStats` as a vector.

        `buffers` hold the sums over all replicas, and `slices` the sparse gradients of all
        replicas.
        """
        with tf.name_scope("apply_update"):
            if not self._by_rows:  # Slices vary in number, and XLA would compile again for each.
                tables = (variable for _, variable in self._analysis.sparse)
                slices = list(map(_table, slices, tables))
            squares = self._optimizer.shared_squares(lambda: self.gradients(buffers, slices))
            # Made outside `applying`: TensorFlow omits the control edge of a call that has an input
            # from inside. The inlined optimizer would then count a step after a failed pass.
            is_first = _is_first()
            # The marks stay outside XLA. A program that fails to start may still have freed the
            # variables that it was to write, and marks of its own would show nothing.
            with self._context.clock.applying([*buffers, *squares.values()]):
                stats = self._apply(buffers, slices, is_first, squares)
                if self._optimizer.write_back(self._jit):
                    self._context.rollback.commit()
            return stats

    def apply_update(
        self,
        buffers: list[tf.Tensor],
        sparse: list[Slices | tf.Tensor],
        is_first: tf.Tensor,
        known: Mapping[int, tf.Tensor],
    ) -> tf.Tensor:
        """Turns the sums into gradients, and applies them if they are all finite.

        Args:
            known: The result of `Optimizer.shared_squares`.
        """
        context, analysis, optimizer = self._context, self._analysis, self._optimizer
        sums, more = self._packer.unpack(buffers)
        penalty, penalty_gradients = self._penalty()
        analysis.objective.before_apply()

        # A sum is finite only if all of its parts are, and takes one pass to find.
        gradients = enumerate(self._gradients(sums, sparse, penalty_gradients))
        each_squares = [known[n] if n in known else squared_norm(g) for n, g in gradients]
        squares = _total(each_squares)
        of_loss = [role is not Role.LOG for role in analysis.roles]
        totals = sums.totals if all(of_loss) else tf.where(of_loss, sums.totals, 0.0)
        others = [penalty, totals, sums.weights, *sums.changes]
        finite = tf.math.is_finite(squares + _total(others))
        from_data = [n for n, role in enumerate(analysis.roles) if role is Role.LOSS]
        has_weight = tf.reduce_any(tf.gather(sums.weights, from_data or [0]) != 0)
        running = context.clock.is_running()
        counted = finite & has_weight & running

        def apply() -> None:
            for variable, change in zip(analysis.state, sums.changes, strict=True):
                _change(context, variable, change, sums.examples, is_first)
            optimizer.note_writes(analysis.state, counted)
            # Dividing here lets XLA fuse the division into the optimizer's own pass.
            gradients = list(self._gradients(sums, sparse, penalty_gradients))
            keep = counted if context.selects else None
            optimizer.apply(gradients, each_squares, keep, self._compiles_parts)
            if context.selects:
                context.rollback.roll_back(unless=counted)
            _log(context, sums, penalty, counted & is_first)
            context.rollback.commit()

        optimizer.begin()
        if context.selects:
            apply()
        elif context.uses_grappler:
            tf.cond(counted, apply, context.rollback.roll_back)
        else:
            branches.unlowered_cond(counted, apply, context.rollback.roll_back, self._is_local)
        analysis.objective.after_apply()
        streak = optimizer.record(finite, has_weight, running)
        # Under loss scaling, only the gradients overflow in the ordinary way, and not the loss.
        is_fault = (streak > 0) | ~tf.math.is_finite(tf.reduce_sum(totals))
        diverged = streak >= context.options.max_nonfinite
        halted = diverged | (is_fault & context.clock.stops_at_fault())
        ended = more == 0
        context.clock.tick(ended | halted, context.is_last)
        reported = penalty, tf.sqrt(squares), _totals(context, sums), sums.weights
        losses = (tf.where(counted, v, tf.zeros_like(v)) for v in reported)
        stats = UpdateStats(1, sums.examples, ~finite, ended, halted, diverged, counted, *losses)
        return stats.vector(running)

    def gradients(self, buffers: list[tf.Tensor], slices: list[Slices]) -> Iterator[Gradient]:
        """Yields the gradients that the optimizer would get, in the order of its variables."""
        return self._gradients(self._packer.unpack(buffers)[0], slices, self._penalty()[1])

    def _is_local(self, handle: tf.Tensor) -> bool:
        """Returns whether every replica has its own copy of a captured resource."""
        return (
            len(self._context.group.devices) == 1
            or internals.distributed_variable(handle) is not None
        )

    def _divisors(self, sums: Sums) -> list[tf.Tensor]:
        firsts, summed = (shared[0] for shared in self._analysis.divisors), self._analysis.summed
        weights = [tf.ones([]) if term in summed else sums.weights[term] for term in firsts]
        # As in Keras, a mean whose weights add up to 0 has no gradient.
        return [tf.where(w == 0, math.inf, w) * self._context.loss_factor() for w in weights]

    def _penalty(self) -> tuple[tf.Tensor, dict[int, tf.Tensor]]:
        """Returns the weight penalty, and its gradient for each regularised variable, by `id`."""
        regularised = {id(v): paths.backing(v) for v in self._analysis.objective.regularised}
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(regularised)
            penalty = self._analysis.objective.penalty(training=True)
        return penalty, tape.gradient(penalty, regularised, unconnected_gradients="zero")

    def _gradients(
        self, sums: Sums, sparse: list[Slices | tf.Tensor], penalties: dict[int, tf.Tensor]
    ) -> Iterator[Gradient]:
        """Yields each variable's gradient of the whole objective, in the variable's shape."""
        analysis, divisors = self._analysis, self._divisors(sums)

        @functools.cache
        def reciprocal(divisor: int, dtype: tf.DType) -> tf.Tensor:
            # XLA fuses a product into each of the optimizer's passes, but writes a quotient out.
            return 1 / tf.cast(divisors[divisor], dtype)

        totals: dict[int, list[tuple[int, Slices | tf.Tensor]]] = {}
        for (divisor, variable), total in zip(
            [*analysis.dense, *analysis.sparse], sums.gradients + sparse, strict=True
        ):
            totals.setdefault(id(variable), []).append((divisor, total))
        for variable in self._optimizer.variables:
            own = totals.get(id(variable), ())
            parts = [
                _mean(total, functools.partial(reciprocal, divisor), variable)
                for divisor, total in own
            ]
            parts += [penalties[id(variable)]] if id(variable) in penalties else []
            yield parts[0] if len(parts) == 1 else tf.add_n(parts)

    def _should_compile(self) -> bool:
        group, wanted = self._context.group, self._context.options.jit_compile
        if wanted is False:
            return False
        if wanted == "auto" and not xla.is_available(group.devices[0]):
            return False
        if self._context.tracker.kept_on_host():
            return False

        def apply() -> tf.Tensor:
            tables = [tf.zeros(v.shape, v.dtype) for _, v in self._analysis.sparse]
            buffers = self._packer.pack(self._packer.zeros(), tf.zeros([]))
            with group.strategy.scope(), LocalReplicaContext(group.strategy, group.first_replica):
                return self.apply_update(buffers, tables, tf.constant(True), {})

        return self._optimizer.is_stock or xla.objection(apply, []) is None


def report_only(
    context: UpdateContext, packer: GradientPacker, buffers: list[tf.Tensor], _: list[Slices]
) -> tf.Tensor:
    """Returns the `UpdateStats` of one evaluation batch as a vector. Call it in a replica."""
    sums, more = packer.unpack(buffers)
    running, penalty = context.clock.is_running(), context.analysis.objective.penalty(False)
    is_real, is_first = running & (sums.examples > 0), _is_first()
    _log(context, sums, penalty, is_real & is_first)
    for variable, change in zip(context.analysis.state, sums.changes, strict=True):
        is_metric = context.tracker.is_per_replica(variable)  # It takes the batch's own mean.
        if is_metric or context.analysis.objective.keeps_evaluation_writes:
            change = tf.where(is_real, change, tf.zeros_like(change))
            _change(context, variable, change, tf.maximum(sums.examples, 1), is_first)
    context.clock.tick(more == 0, context.is_last)
    losses = penalty, 0, _totals(context, sums), sums.weights
    return UpdateStats(1, sums.examples, 0, more == 0, 0, 0, 1, *losses).vector(running)


def _mean(
    total: Slices | tf.Tensor, reciprocal: Callable[[tf.DType], tf.Tensor], variable: Variable
) -> Gradient:
    indices, values = total if isinstance(total, tuple) else (None, total)
    mean = tf.cast(values * reciprocal(values.dtype), variable.dtype)
    if indices is None:
        return mean
    return tf.IndexedSlices(mean, indices, tf.constant(list(variable.shape), tf.int64))


def _is_first() -> tf.Tensor:
    return tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)


def _log(context: UpdateContext, sums: Sums, penalty: tf.Tensor, is_real: tf.Tensor) -> None:
    """Gives the objective's logs, if it keeps any, the value of each term on the whole batch."""
    analysis = context.analysis
    if context.is_last and (logs := analysis.objective.logs):
        means = tf.math.divide_no_nan(_totals(context, sums), sums.weights)
        values = dict(zip(analysis.terms, tf.unstack(means), strict=True)) | {"(penalty)": penalty}
        values = {name: value for name, value in values.items() if not summaries.is_summary(name)}
        full = context.pipeline.examples_per_update
        logs.record(analysis.training, values, sums.examples, full, is_real)


def _totals(context: UpdateContext, sums: Sums) -> tf.Tensor:
    """Returns the totals to report. As in Keras, a sum counts by its batch's size."""
    if not (summed := context.analysis.summed):
        return sums.totals
    is_summed = [n in summed for n in range(len(context.analysis.terms))]
    return tf.where(is_summed, sums.totals * sums.weights, sums.totals)


def _change(
    context: UpdateContext,
    variable: Variable,
    change: tf.Tensor,
    examples: tf.Tensor,
    is_first: tf.Tensor,
) -> None:
    if not context.tracker.is_summed(variable):
        change /= tf.cast(examples, change.dtype)
    if context.tracker.is_per_replica(variable):  # The copies are added when they are read.
        change = tf.where(is_first, change, tf.zeros_like(change))
    if variable.dtype == tf.bool:
        variable.assign(tf.cast(variable, change.dtype) + change > 0.5)
    else:
        rounded = change if variable.dtype.is_floating else tf.round(change)
        variable.assign_add(tf.cast(rounded, variable.dtype))


def _total(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    scalars = (t if t.shape.rank == 0 else tf.reduce_sum(t) for t in tensors)
    return tf.add_n([tf.zeros([]), *(tf.cast(scalar, tf.float32) for scalar in scalars)])


def _table(slices: tuple[tf.Tensor, tf.Tensor], variable: Variable) -> tf.Tensor:
    """Merges repeated rows before the optimizer can square them apart."""
    indices, values = slices
    merged = tf.math.unsorted_segment_sum(values, indices, variable.shape[0])
    return tf.ensure_shape(merged, variable.shape)
