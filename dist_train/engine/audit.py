"""Compares a rewritten pass with the plain one, before the first update trusts it.

A few real examples go through the accumulation that training uses, with its rewrites, and through
the objective alone on one device. Random draws and batch statistics are taken out of both. If the
losses or the gradients differ, the rewrites are put back one at a time, and any that makes the
difference is dropped. So is every rewrite that cannot be compared. An evaluation has no gradients,
and its metrics are compared in their place.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from dist_train.compat.variables import restoring
from dist_train.engine.audit_passes import AuditPasses, Result
from dist_train.errors import Error, UsageError
from dist_train.host import console
from dist_train.inspection import self_check
from dist_train.rewrites.row_masks import RowMasks
from dist_train.rewrites.sharding.split import SplitVariables
from dist_train.rewrites.sharding.weight_shards import WeightShards
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import Rewrite

# The relative errors allowed in a loss, its weight, a gradient and a metric. The last two are
# larger, since a difference in rounding can switch a ReLU on or off.
_IN_FLOAT32, _IN_FEWER_BITS = (1e-3, 1e-3, 1e-2, 1e-2), (3e-2, 3e-2, 2e-1, 2e-1)
# What is tried until the plain pass is finite: several examples, and then each of these alone with
# no loss scale. One example may fit where several do not, and a scale may overflow.
_EXAMPLES = None, 0, 3, 7
_FLOOR = 0.1  # A smaller value may be mostly rounding, so it counts as this share of the largest.


class Audit:
    """The audit of one engine's rewrites. Every worker must make the same calls.

    Attributes:
        dropped: The rewrites that the engine must not use.
    """

    def __init__(self, shards: WeightShards) -> None:
        self.dropped: set[type[Rewrite]] = set()
        self._shards = shards
        self._seen: set[tuple[int, Rewrite]] = set()

    def drops_any(self, contexts: Sequence[UpdateContext]) -> bool:
        """Audits what is new in an update's objectives. Returns whether `dropped` has grown."""
        before = len(self.dropped)
        for index, context in enumerate(contexts):
            rewrites = [r for r in context.rewrites if r.is_audited and type(r) not in self.dropped]
            if new := {(index, each) for each in rewrites} - self._seen:
                self._seen |= new
                with _leaving_no_trace(context, self._shards.variables):
                    rewrites = self._audit_masks(context, contexts[:index], rewrites)
                    if rewrites:
                        self._audit(context, contexts[:index], rewrites)
        return len(self.dropped) > before

    def _audit_masks(
        self, context: UpdateContext, earlier: Sequence[UpdateContext], rewrites: list[Rewrite]
    ) -> list[Rewrite]:
        """Audits any `RowMasks` on the host, whose rounding hides less than a TPU's.

        Returns:
            The rewrites that remain to be audited together, which costs a TPU a compilation.
        """
        others = [each for each in rewrites if not isinstance(each, RowMasks)]
        if others == rewrites or context.analysis.outputs:
            return rewrites
        tolerances = _IN_FEWER_BITS if context.analysis.has_16_bit_floats else _IN_FLOAT32
        for example in _EXAMPLES:
            passes = AuditPasses(context, self._shards, earlier, example)
            with _unscaled(context):
                masked, plain = passes.with_and_without_masks()
            if _are_close(plain, masked, tolerances):
                return rewrites if others else []
            if _are_close(plain, plain, tolerances):
                _warn_of_fault(context, RowMasks.name)
                break
        self.dropped.add(RowMasks)
        return others

    def _audit(
        self, context: UpdateContext, earlier: Sequence[UpdateContext], rewrites: list[Rewrite]
    ) -> None:
        agree = functools.partial(_agree, context)
        # A trial undoes each call of such code, and so would hide a rewrite that calls it twice.
        has_state = context.analysis.objective.calls_python_with_state
        for example in () if has_state else _EXAMPLES:
            passes = AuditPasses(context, self._shards, earlier, example)
            with contextlib.nullcontext() if example is None else _unscaled(context):
                plain = passes.plain()
                if not agree(plain, plain):  # It fails, or is not finite.
                    continue
                if agree(plain, passes.rewritten(rewrites)):
                    return
                if agree(plain, passes.plain()):
                    self._drop_faulty(context, passes, plain, rewrites)
                    return
                break  # It does not repeat, and would not on other examples.
        self._drop_unchecked(context, rewrites)

    def _drop_unchecked(self, context: UpdateContext, rewrites: list[Rewrite]) -> None:
        cause = (
            "cannot be checked, since the step gives no finite result that it repeats on a few "
            "examples, even with its random draws taken out"
        )
        edit = "Check the data for NaN, and draw with keras.random and not in Python"
        for rewrite in (each for each in rewrites if each.is_essential):
            raise UsageError(f"{rewrite.name} {cause}. {edit}, or unset {rewrite.name}.")
        self.dropped.update(map(type, rewrites))
        for rewrite in rewrites:
            if rewrite.is_asked_for and context.group.is_chief:
                console.warn(f"{rewrite.name} {cause}, so the run goes on without it. {edit}")

    def _drop_faulty(
        self,
        context: UpdateContext,
        passes: AuditPasses,
        plain: Result | None,
        rewrites: list[Rewrite],
    ) -> None:
        agree = functools.partial(_agree, context)
        kept = [each for each in rewrites if each.is_essential]
        baseline = passes.rewritten(kept)
        if kept and not agree(plain, baseline):
            raise Error(
                f"{kept[0].name} changes this model's {_results(context)}, which is a fault in "
                f"dist_train. No result has come from it. Unset {kept[0].name}, and please "
                "report it."
            )
        for rewrite in (each for each in rewrites if not each.is_essential):
            trial = [each for each in rewrites if each in kept or each is rewrite]
            if agree(baseline, passes.rewritten(trial)):
                kept = trial
                continue
            self.dropped.add(type(rewrite))
            _warn_of_fault(context, rewrite.name)


def _results(context: UpdateContext) -> str:
    return "loss or gradients" if context.analysis.training else "scores in evaluation"


def _warn_of_fault(context: UpdateContext, name: str) -> None:
    if context.group.is_chief:
        console.warn(
            f"{name} changes this model's {_results(context)}, so the run goes on without it. That "
            "is a fault in dist_train: please report it"
        )


@contextlib.contextmanager
def _leaving_no_trace(context: UpdateContext, shards: SplitVariables) -> Iterator[None]:
    """Sets the model up for a comparison, and puts back all that the passes write."""
    analysis, group = context.analysis, context.group
    copies = [copy for variable in analysis.written for copy in group.parts(variable)]
    shards.join()
    with (
        restoring(copies),
        analysis.objective.without_randomness(),
        self_check.away_from_zero(analysis, group),
    ):
        yield
        shards.join()
    shards.split()


@contextlib.contextmanager
def _unscaled(context: UpdateContext) -> Iterator[None]:
    """Sets any loss scale to 1 for the block."""
    scaler = context.optimizer.scaler
    copies = context.group.parts(scaler.dynamic_scale.value) if scaler else ()
    with restoring(copies):
        for copy in copies:
            copy.assign(1.0)
        yield


def _agree(context: UpdateContext, expected: Result | None, found: Result | None) -> bool:
    """Returns the verdict of the first worker, which has the examples."""
    return bool(context.group.gather([_are_close(expected, found, _tolerances(context))])[0, 0])


def _tolerances(context: UpdateContext) -> Sequence[float]:
    is_narrowed = context.options.reduce_dtype != "float32" and context.group.replicas > 1
    is_coarse = (
        context.analysis.has_16_bit_floats or context.group.backend.matmul_dtype != "float32"
    )
    return _IN_FEWER_BITS if is_coarse or is_narrowed else _IN_FLOAT32


def _are_close(expected: Result | None, found: Result | None, tolerances: Sequence[float]) -> bool:
    """Compares each kind of result on its own scale."""
    if expected is None or found is None:
        return False
    for ours, theirs, tolerance in zip(found, expected, tolerances, strict=True):
        sizes = np.array([np.linalg.norm(each) for each in theirs])
        gaps = np.array([np.linalg.norm(a - b) for a, b in zip(ours, theirs, strict=True)])
        allowed = tolerance * np.maximum(sizes, _FLOOR * sizes.max(initial=0))
        if not (np.isfinite(sizes).all() and (gaps <= allowed).all()):
            return False
    return True
