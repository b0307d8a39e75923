"""Routes an unchanged script's calls of `Model.fit` to ours, for `dist-train run`."""

import contextlib
from collections.abc import Iterator

from dist_train.compat import draws, keras_training, keyed_draws
from dist_train.config import Config
from dist_train.fitting import call, seeding
from dist_train.fitting.scope import Scope
from dist_train.frontend import saving
from dist_train.host import hardware


@contextlib.contextmanager
def routed(config: Config) -> Iterator[Scope]:
    """Yields the time in which this thread's calls of `Model.fit` are ours."""
    scope = Scope(config, is_seeded=True)
    draws.seed_unseeded_generators()
    with (
        scope.calls.held(),
        scope.entered(),
        keras_training.routing_fit(call.in_place_of_keras),
        seeding.as_if_unseeded(config.seed, scope.calls.seeding, lambda: scope.is_fitting),
        saving.atomic_among(hardware.worker_count()),
    ):
        yield scope


seed = keyed_draws.seed_by_default
