"""The places at which an update can be changed from outside."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, TypeVar

import tensorflow as tf

from dist_train.compat.tensor_types import Gradient, Nest
from dist_train.host import console
from dist_train.inspection import levels
from dist_train.step.forward_graph import ForwardGraph
from dist_train.step.gradients import PassResult
from dist_train.step.terms import Term
from dist_train.step.whole_loss import WholeBatchLoss

if TYPE_CHECKING:
    from dist_train.update.accumulate import AccumulationLoop
    from dist_train.update.context import UpdateContext
    from dist_train.update.sums import GradientSum

# Takes a micro-batch's leaves, and a function that changes each term before it is differentiated.
StepFunction = Callable[[Sequence[tf.Tensor], Callable[[str, Term], Term]], PassResult]
# Takes the whole batch and the model's outputs on it. Gives the gradients by those, and the loss.
LossFunction = Callable[[Nest, list[tf.Tensor]], tuple[list[Gradient], WholeBatchLoss]]
Pass = TypeVar("Pass", bound=Callable[..., object])  # It has the signature of `MicroBatch.add`.


class Rewrite(abc.ABC):
    """A change to how an update is computed. Each hook leaves things as they are by default.

    engine/step_builder.py lists the rewrites. engine/audit.py compares each with the plain pass
    before the first update, and drops one that changes the result.

    Attributes:
        name: The name in messages, and in the setting that switches the rewrite.
        is_audited: False for a rewrite that is meant to change the result.
        is_asked_for: Whether the user has switched it on in order to save memory.
        remembers: Whether a pass uses what an earlier one has left, so that an audit runs it twice.
        is_essential: Whether the run cannot go on without it, once it has been set up.
    """

    name: ClassVar[str]
    is_audited: ClassVar[bool] = True
    is_asked_for: ClassVar[bool] = False
    remembers: ClassVar[bool] = False
    is_essential: ClassVar[bool] = False

    @abc.abstractmethod
    def applies(self, context: UpdateContext) -> bool:
        """Returns whether the rewrite is exact and worthwhile for an update.

        `context.rewrites` holds those that come before it in the list, and apply.
        """

    def wrap_step(self, context: UpdateContext, step: StepFunction) -> StepFunction:
        """Wraps the user's forward and backward pass over one micro-batch."""
        return step

    def wrap_pass(self, context: UpdateContext, add: Pass) -> Pass:
        """Wraps the function that runs a micro-batch and adds its results to the sums."""
        return add

    def wrap_loop(self, context: UpdateContext, loop: AccumulationLoop) -> AccumulationLoop:
        """Wraps the graph loop over a replica's micro-batches."""
        return loop

    def wrap_loss(self, context: UpdateContext, loss: LossFunction) -> LossFunction:
        """Wraps a loss that is computed once, on the outputs of the whole batch."""
        return loss

    def gradient_sum(
        self, context: UpdateContext, position: int, so_far: GradientSum
    ) -> GradientSum:
        """Returns how to add up the gradient at `position` in `GraphAnalysis.dense`."""
        return so_far

    def check(self, graph: tf.Graph) -> None:  # noqa: B027
        """Raises `UsageError` if the finished graph of a loop would give a wrong result."""


class GraphEdit(Rewrite):
    """A rewrite that edits the traced forward pass. The backward pass then follows from the edit.

    Attributes:
        skips_work: Whether it leaves out matrix products or convolutions.
        has_edited: Whether it has found anything to change, in any trace of training so far.
    """

    skips_work: ClassVar[bool] = True
    has_edited = False

    def applies(self, context: UpdateContext) -> bool:
        analysis = context.analysis
        is_plain = not (analysis.outputs or analysis.syncs or analysis.has_custom_gradients)
        is_ours = analysis.objective.can_adjust_terms and not context.tracker.runs_eagerly
        has_rows = not context.pipeline.format.kept_whole
        return is_plain and is_ours and has_rows and self.suits(context)

    def try_edit(self, context: UpdateContext, forward: ForwardGraph) -> None:
        """Calls `edit`. A failure leaves the pass right, since each substitution does."""
        before = forward.substitutions
        try:
            self.edit(context, forward)
        except (ValueError, TypeError, LookupError, tf.errors.OpError) as error:
            if context.group.is_chief:
                console.warn(
                    f"{self.name} cannot follow this model ({levels.summary(error)}), so the run "
                    "goes on without it. That is a fault in dist_train: please report it"
                )
        self.has_edited |= context.analysis.training and forward.substitutions > before

    @abc.abstractmethod
    def suits(self, context: UpdateContext) -> bool:
        """Returns whether the pass may have something to gain."""

    @abc.abstractmethod
    def edit(self, context: UpdateContext, forward: ForwardGraph) -> None:
        """Substitutes tensors of the pass, or leaves it as it is."""
