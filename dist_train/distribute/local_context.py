"""A replica context in which a replica talks to no other."""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import tensorflow as tf

from dist_train.compat.collectives import LOCAL_STRATEGY
from dist_train.compat.tensor_types import Count, Nest


class LocalReplicaContext(tf.distribute.ReplicaContext):
    """Keeps a replica on its own variables, and makes every synchronisation point local.

    In this context an optimizer applies the gradients that it is given rather than summing
    them again, and may do so within a loop, a branch or an XLA function.

    Attributes:
        replica: The replica's number. Reading it here does not count as asking.
        asked_to_sync: Whether any code in the context tried to reach the other replicas.
        asked_which: Whether any code in the context asked which replica it is on.
    """

    def __init__(
        self, strategy: tf.distribute.Strategy, replica: Count, outer: Self | None = None
    ) -> None:
        super().__init__(strategy, replica)
        self.replica, self._outer = replica, outer
        self.asked_to_sync = self.asked_which = False

    @classmethod
    def here(cls) -> Self:
        """Returns the local context of the replica that is running now."""
        context = tf.distribute.get_replica_context()
        if isinstance(context, LocalReplicaContext):
            return cls(context.strategy, context.replica, context)
        replica = context.replica_id_in_sync_group
        known = tf.get_static_value(replica)
        return cls(context.strategy, replica if known is None else int(known))

    @property
    def replica_id_in_sync_group(self) -> tf.Tensor:
        self.note_asked_which()
        return super().replica_id_in_sync_group

    def note_asked_which(self) -> None:
        self.asked_which = True
        if self._outer:
            self._outer.note_asked_which()

    def all_reduce(
        self,
        reduce_op: tf.distribute.ReduceOp | str,
        value: Nest,
        options: tf.distribute.experimental.CommunicationOptions | None = None,
    ) -> Nest:
        self.asked_to_sync = True
        return value

    def all_gather(
        self,
        value: Nest,
        axis: int,
        options: tf.distribute.experimental.CommunicationOptions | None = None,
    ) -> Nest:
        self.asked_to_sync = True
        copies = self.num_replicas_in_sync
        return tf.nest.map_structure(lambda part: tf.concat([part] * copies, axis), value)

    def merge_call(
        self,
        merge_fn: Callable[..., Nest],
        args: Sequence[Nest] = (),
        kwargs: Mapping[str, Nest] | None = None,
    ) -> Nest:
        self.asked_to_sync = True
        return merge_fn(LOCAL_STRATEGY, *args, **(kwargs or {}))
