"""The traced forward pass of a micro-batch, open to edits until its tape differentiates it."""

from collections.abc import Sequence

import tensorflow as tf

from dist_train.compat import graph_copy, tapes

_ONLY_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}


class ForwardGraph:
    """The ops that have been traced since it was made. An edit makes new ops, under the same tape.

    Attributes:
        leaves: The micro-batch's flat tensors, each of shape [rows, ...].
        results: What the pass returns besides its gradients. An edit must keep these values, and
            what the pass writes. Any other tensor may change where nothing reads it.
    """

    def __init__(self, leaves: Sequence[tf.Tensor]) -> None:
        self.leaves, self.results = list(leaves), list[tf.Tensor]()
        self._graph, self._first = tf.compat.v1.get_default_graph(), graph_copy.op_count()
        self._substitutes: list[tuple[tf.Tensor, tf.Tensor]] = []

    @property
    def substitutions(self) -> int:
        return len(self._substitutes)

    def operations(self) -> list[tf.Operation]:
        """Returns the ops that will run, each after those that it needs."""
        ours = self._graph.get_operations()[self._first :]
        effects = [op for op in ours if op.op_def.is_stateful and op.type not in _ONLY_READS]
        roots = [*(tensor.op for tensor in self.results), *effects]
        return graph_copy.needed_for(roots, set(ours).__contains__)

    def substitute(self, old: tf.Tensor, new: tf.Tensor) -> None:
        """Gives `new` to the ops that read `old`, and sends their gradients to it."""
        if tapes.is_watched(old):
            tapes.record_op([old], [new], lambda gradient: [gradient])
        graph_copy.replace([old], [new])
        self._substitutes.append((old, new))

    def finish(self) -> None:
        """Substitutes in the backward pass too, for which the tape has kept the old tensors."""
        for old, new in self._substitutes:
            graph_copy.replace([old], [new])
