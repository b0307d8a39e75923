"""Stage three: unscale, divide, check for finiteness, clip, and apply once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from dist_train import xla
from dist_train.group import Group
from dist_train.model import places
from dist_train.model.goal import ADDED
from dist_train.model.probe import Probe
from dist_train.model.workshop import Workshop
from dist_train.update.optimizer import Optimizer
from dist_train.update.sums import Packer, Sums


class Tally(NamedTuple):
    """What one goal reports of one update, or of several added up."""

    updates: Any
    rows: Any
    skipped: Any  # Not finite.
    ended: Any  # The last of its epoch.
    diverged: Any
    counted: Any  # Part of the reported loss.
    penalty: Any
    totals: Any
    weights: Any

    def vector(self) -> tf.Tensor:
        scalars = tf.stack([tf.cast(value, tf.float32) for value in self[:-2]])
        return tf.concat([scalars, self.totals, self.weights], 0)

    @classmethod
    def of(cls, vector: Any) -> "Tally":
        scalars = len(cls._fields) - 2
        middle = (vector.shape[0] + scalars) // 2
        return cls._make(
            [*(vector[n] for n in range(scalars)), vector[scalars:middle], vector[middle:]]
        )

    @classmethod
    def size(cls, terms: int) -> int:
        return len(cls._fields) - 2 + 2 * terms


class Undo:
    """Copies of what the forward pass writes, as the last whole update left it."""

    def __init__(self, probes: Sequence[Probe], workshop: Workshop, group: Group) -> None:
        written = {id(v): v for probe in probes for v in probe.state + probe.tallies}.values()
        self._pairs = [(v, workshop.variable(tf.zeros(v.shape, v.dtype), v.dtype)) for v in written]
        self._group = group

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def commit(self) -> None:
        """In a replica: the present values become the ones to go back to."""
        for variable, saved in self._pairs:
            saved.assign(variable)

    def roll_back(self) -> None:
        """In a replica: goes back."""
        for variable, saved in self._pairs:
            variable.assign(saved)

    def roll_back_all(self) -> None:
        for variable, saved in self._pairs:
            for part, value in zip(
                self._group.parts(variable), self._group.parts(saved), strict=True
            ):
                part.assign(value)


class Applier:
    """Builds the graph that turns reduced sums into one update of one goal's variables.

    Every replica has the same sums, so all make the same decision and the same change.
    """

    def __init__(
        self,
        probe: Probe,
        packer: Packer,
        optimizer: Optimizer,
        undo: Undo,
        workshop: Workshop,
        *,
        examples: int,
        max_nonfinite: int,
        jit: bool,
    ) -> None:
        self._probe = probe
        self._packer = packer
        self._optimizer = optimizer
        self._undo = undo
        self._workshop = workshop
        self._max_nonfinite = max_nonfinite
        self.jit = jit
        # Sums grow with the batch. Dividing by a power of two near its size is exact, and
        # keeps 16-bit gradients in the range that a mean would have.
        self._headroom = 2.0 ** -(examples - 1).bit_length()

    def scale(self) -> Any:
        """The factor on the loss while accumulating."""
        return self._optimizer.loss_scale() * self._headroom

    def __call__(self, buffers: list[tf.Tensor], rows: list[Any]) -> tf.Tensor:
        """In a replica: makes the update, and returns its tally."""
        shards = self._optimizer.shards
        rows_sum = _total([values for _, values in rows])
        if self._optimizer.takes_rows() and rows:
            # XLA would copy a whole table to change a few of its rows.
            return self.apply_update(buffers, rows, rows_sum)
        with tf.name_scope("apply_update"):
            # Rows vary in number, and XLA would compile again for each.
            tables = [
                _table(pair, v) for pair, (_, v) in zip(rows, self._probe.sparse, strict=True)
            ]
            tally = self._compiled(self.apply_update)(buffers, tables, rows_sum)
            if shards:
                self._compiled(shards.store)(shards.exchange())
                self._undo.commit()
            return tally

    def apply_update(
        self, buffers: list[tf.Tensor], sparse: list[Any], rows_sum: tf.Tensor
    ) -> tf.Tensor:
        probe, optimizer = self._probe, self._optimizer
        sums, more = self._packer.unpack(buffers)
        penalty, pulls = self._penalty()

        # A sum is finite only if all of its parts are, and takes one pass to find.
        unscaled = (_total(sums.gradients) + rows_sum) / tf.reduce_min(tf.abs(self._divisors(sums)))
        others = [penalty, *pulls.values(), sums.totals, sums.weights, *sums.changes]
        finite = tf.math.is_finite(unscaled + _total(others))
        from_data = [index for index, name in enumerate(probe.terms) if name != ADDED]
        has_weight = tf.reduce_any(tf.gather(sums.weights, from_data) != 0)

        def apply() -> None:
            for variable, change in zip(probe.state, sums.changes, strict=True):
                self._change(variable, change, sums.rows)
            # Dividing here lets XLA fuse it into the optimizer's own pass.
            optimizer.apply(self._gradients(sums, sparse, pulls))
            self._undo.commit()

        if optimizer.shards:
            optimizer.shards.load()
        counted = finite & has_weight
        tf.cond(counted, apply, self._undo.roll_back)
        diverged = optimizer.record(finite, has_weight) >= self._max_nonfinite
        reported = (
            tf.where(counted, v, tf.zeros_like(v)) for v in (penalty, sums.totals, sums.weights)
        )
        return Tally(1, sums.rows, ~finite, more == 0, diverged, counted, *reported).vector()

    def flat_gradients(self, buffers: list[tf.Tensor], rows: list[Any]) -> tf.Tensor:
        """In a replica: what the optimizer would be given, end to end."""
        gradients = self._gradients(self._packer.unpack(buffers)[0], rows, self._penalty()[1])
        dense = (tf.cast(tf.convert_to_tensor(gradient), tf.float32) for gradient in gradients)
        return tf.concat([tf.reshape(gradient, [-1]) for gradient in dense], 0)

    def _divisors(self, sums: Sums) -> list[tf.Tensor]:
        weights = [sums.weights[terms[0]] for terms in self._probe.groups]
        return [tf.where(weight == 0, 1.0, weight) * self.scale() for weight in weights]

    def _penalty(self) -> tuple[tf.Tensor, dict[int, tf.Tensor]]:
        """The weight penalty, and its gradient for each regularised variable, by `id`."""
        regularised = {
            id(variable): places.backing(variable)
            for variable in self._optimizer.variables
            if getattr(variable, "regularizer", None)
        }
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(regularised)
            penalty = self._probe.goal.penalty()
        return penalty, tape.gradient(penalty, regularised, unconnected_gradients="zero")

    def _gradients(self, sums: Sums, sparse: list[Any], pulls: dict[int, tf.Tensor]) -> list[Any]:
        """Each variable's gradient of the whole objective."""
        probe, divisors = self._probe, self._divisors(sums)
        parts: dict[int, list[Any]] = {id(v): [] for v in self._optimizer.variables}
        for (group, variable), total in zip(
            probe.dense + probe.sparse, sums.gradients + sparse, strict=True
        ):
            indices, values = total if isinstance(total, tuple) else (None, total)
            # XLA fuses a product into each of the optimizer's passes, but writes a quotient out.
            mean = tf.cast(values * (1 / tf.cast(divisors[group], values.dtype)), variable.dtype)
            shape = tf.constant(list(variable.shape), tf.int64)
            parts[id(variable)].append(
                mean if indices is None else tf.IndexedSlices(mean, indices, shape)
            )
        for key, pull in pulls.items():
            parts[key].append(pull)
        return [own[0] if len(own) == 1 else tf.add_n(own) for own in parts.values()]

    def _change(self, variable: tf.Variable, change: tf.Tensor, rows: tf.Tensor) -> None:
        if not self._workshop.is_summed(variable):
            change /= tf.cast(rows, change.dtype)
        if variable.dtype == tf.bool:
            variable.assign(tf.cast(variable, change.dtype) + change > 0.5)
        else:
            whole = change if variable.dtype.is_floating else tf.round(change)
            variable.assign_add(tf.cast(whole, variable.dtype))

    def _compiled(self, function: Any) -> Any:
        # A new wrapper each time: each replica's trace captures that replica's variables.
        return xla.function(function) if self.jit else function


def evaluated(probe: Probe, packer: Packer, buffers: list[tf.Tensor], _: Any) -> tf.Tensor:
    """The tally of one evaluation batch."""
    sums, more = packer.unpack(buffers)
    penalty = probe.goal.penalty()
    return Tally(1, sums.rows, 0, more == 0, 0, 1, penalty, sums.totals, sums.weights).vector()


def _total(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.add_n([tf.zeros([]), *(tf.cast(tf.reduce_sum(t), tf.float32) for t in tensors)])


def _table(rows: tuple[tf.Tensor, tf.Tensor], variable: Any) -> tf.Tensor:
    """Merges repeated rows before the optimizer can square them apart."""
    indices, values = rows
    merged = tf.math.unsorted_segment_sum(values, indices, variable.shape[0])
    return tf.ensure_shape(merged, variable.shape)
