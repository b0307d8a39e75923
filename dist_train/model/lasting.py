"""Creates distributed variables, and remembers those that outlive a run, as a scope's do."""

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dist_train.compat import collectives, internals
from dist_train.distribute.worker_group import WorkerGroup

_DECLARED = {
    tf.VariableAggregation.MEAN: "average",
    tf.VariableAggregation.ONLY_FIRST_REPLICA: "first",
}


@dataclasses.dataclass(frozen=True)
class Facts:
    """What was asked of a variable.

    Attributes:
        merge: As in `VariableTracker.merges`.
        per_replica: Whether its copies may differ until they are read.
        seed: For the state of a random generator, a number that tells it from the others.
        scope: The `dist_train.scope` that it was made for, if any.
    """

    group: WorkerGroup
    merge: str | None
    per_replica: bool
    seed: int | None
    scope: Any = None


_lasting: dict[int, tuple["weakref.ref[tf.Variable]", Facts]] = {}  # In the order of creation.


def create(
    make: Any, options: Mapping[str, Any], group: WorkerGroup, scope: Any = None
) -> tuple[tf.Variable, Facts]:
    """Makes a variable, under the strategy's scope, with what a variable creator was given."""
    given = dict(options)
    if scope:  # Then plain Keras, as in `evaluate`, can write all copies of a metric at once.
        given["synchronization"] = tf.VariableSynchronization.AUTO
    if given.get("synchronization") != tf.VariableSynchronization.ON_READ:
        # A write then stays on its replica. The update's one reduce reconciles them.
        given["aggregation"] = tf.VariableAggregation.NONE
    if callable(given.get("initial_value")):
        # Each kind of device draws other numbers from a seed, so the host draws for all.
        with tf.init_scope(), tf.device(group.host):
            given["initial_value"] = given["initial_value"]()
    variable = make(**given)
    collectives.make_a_number(variable)
    facts = dataclasses.replace(facts_of(variable, options, group), scope=scope)
    if scope:
        key = id(variable)
        _lasting[key] = weakref.ref(variable, lambda _: _lasting.pop(key, None)), facts
    return variable, facts


def facts_of(variable: tf.Variable, options: Mapping[str, Any], group: WorkerGroup) -> Facts:
    aggregation, seed = options.get("aggregation"), None
    per_replica = options.get("synchronization") == tf.VariableSynchronization.ON_READ
    merge = _DECLARED.get(aggregation) if per_replica else None
    if options.get("name") in internals.SEED_STATE_NAMES:
        with tf.init_scope():
            seed = int(np.ravel(group.parts(variable)[0].read_value())[0])
    is_summed = aggregation == tf.VariableAggregation.SUM
    return Facts(group, "sum" if is_summed else merge, per_replica, seed)


def on(group: WorkerGroup) -> list[tuple[tf.Variable, Facts]]:
    """The lasting variables on a group's devices."""
    alive = [(reference(), facts) for reference, facts in list(_lasting.values())]
    return [(v, facts) for v, facts in alive if v is not None and facts.group is group]


def find(variable: tf.Variable) -> Facts | None:
    return _lasting[id(variable)][1] if id(variable) in _lasting else None
