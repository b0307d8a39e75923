"""Compares a rewritten pass with the plain one, before the first update trusts it.

A few real examples go through the accumulation that training uses, with its rewrites, and through
the objective alone on one device. Random draws and batch statistics are taken out of both. If the
losses or the gradients differ, the rewrites are put back one at a time, and any that makes the
difference is dropped.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from dist_train.engine.audit_passes import Passes, Result
from dist_train.errors import Error
from dist_train.host import console
from dist_train.inspection import self_check
from dist_train.update.context import UpdateContext
from dist_train.update.rewrite import Rewrite

# The relative errors allowed in a loss, in its weight and in a gradient. A gradient's is larger,
# since a difference in rounding can switch a ReLU on or off.
_IN_FLOAT32, _IN_FEWER_BITS = (1e-3, 1e-3, 1e-2), (3e-2, 3e-2, 2e-1)
_FLOOR = 0.1  # A smaller value may be mostly rounding, so it counts as this share of the largest.


class Audit:
    """The audit of one engine's rewrites. Every worker must make the same calls.

    Attributes:
        dropped: The rewrites that the engine must not use.
    """

    def __init__(self) -> None:
        self.dropped: set[Rewrite] = set()
        self._seen: set[tuple[int, Rewrite]] = set()

    def drops_any(self, contexts: Sequence[UpdateContext]) -> bool:
        """Audits what is new in an update's objectives. Returns whether `dropped` has grown."""
        before = len(self.dropped)
        for index, context in enumerate(contexts):
            rewrites = [each for each in context.pass_rewrites if each not in self.dropped]
            if new := {(index, each) for each in rewrites} - self._seen:
                self._seen |= new
                with _leaving_no_trace(context):
                    self._audit(Passes(context, contexts[:index]), context, rewrites)
        return len(self.dropped) > before

    def _audit(self, passes: Passes, context: UpdateContext, rewrites: list[Rewrite]) -> None:
        group, tolerances = context.group, _tolerances(context)

        def agree(expected: Result | None, found: Result | None) -> bool:
            """Returns the verdict of the first worker, which has the examples."""
            return bool(group.gather([_are_close(expected, found, tolerances)])[0, 0])

        plain = passes.plain()
        if agree(plain, plain) and agree(plain, passes.rewritten(rewrites)):
            return
        if not agree(plain, passes.plain()):  # It fails, is not finite, or does not repeat.
            self.dropped.update(each for each in rewrites if not each.is_asked_for)
            for each in rewrites if group.is_chief else ():
                if each.is_asked_for:
                    console.warn(
                        f"{each.name} was not compared with the plain pass, which gave no finite "
                        "result that it could repeat on a few examples"
                    )
            return
        kept = [each for each in rewrites if each.is_essential]
        baseline = passes.rewritten(kept)
        if kept and not agree(plain, baseline):
            raise Error(
                f"{kept[0].name} changes this model's loss or gradients, which is a fault in "
                f"dist_train. Nothing has been trained. Unset {kept[0].name}, and please report it."
            )
        for rewrite in (each for each in rewrites if not each.is_essential):
            trial = [each for each in rewrites if each in kept or each is rewrite]
            if agree(baseline, passes.rewritten(trial)):
                kept = trial
                continue
            self.dropped.add(rewrite)
            if group.is_chief:
                console.warn(
                    f"{rewrite.name} changes this model's loss or gradients, so the run goes on "
                    "without it. That is a fault in dist_train: please report it"
                )


@contextlib.contextmanager
def _leaving_no_trace(context: UpdateContext) -> Iterator[None]:
    """Sets the model up for a comparison, and puts back all that the passes write."""
    analysis, group, shards = context.analysis, context.group, context.shards.variables
    copies = [copy for variable in analysis.written for copy in group.parts(variable)]
    values = [copy.read_value() for copy in copies]
    shards.join()
    try:
        with analysis.objective.without_randomness(), self_check.away_from_zero(analysis, group):
            yield
            shards.join()
    finally:
        for copy, value in zip(copies, values, strict=True):
            copy.assign(value)
    shards.split()


def _tolerances(context: UpdateContext) -> Sequence[float]:
    is_narrowed = context.options.reduce_dtype != "float32" and context.group.replicas > 1
    is_coarse = context.analysis.has_16_bit_floats or not context.group.policy.is_host
    return _IN_FEWER_BITS if is_coarse or is_narrowed else _IN_FLOAT32


def _are_close(expected: Result | None, found: Result | None, tolerances: Sequence[float]) -> bool:
    """Compares the losses, the weights and the gradients, each kind on its own scale."""
    if expected is None or found is None:
        return False
    for ours, theirs, tolerance in zip(found, expected, tolerances, strict=True):
        sizes = np.array([np.linalg.norm(each) for each in theirs])
        gaps = np.array([np.linalg.norm(a - b) for a, b in zip(ours, theirs, strict=True)])
        allowed = tolerance * np.maximum(sizes, _FLOOR * sizes.max(initial=0))
        if not (np.isfinite(sizes).all() and (gaps <= allowed).all()):
            return False
    return True
