"""`dist-train run`: an unchanged Keras script, inside the scope."""

import contextlib
from collections.abc import Iterator, Sequence

import keras

from dist_train.compat import keras_training
from dist_train.config import Config
from dist_train.fitting import call
from dist_train.fitting.scope import Scope
from dist_train.frontend import saving
from dist_train.host import console, hardware, launcher, scripts


def run(script: str, arguments: Sequence[str], config: Config) -> None:
    """Runs a script as `python script arguments` would, with `Model.fit` routed to ours."""
    trained: list[object] = []
    with routed(config), launcher.watching_runners(lambda task, *_: trained.append(task)):
        # Every worker, and every rerun, must split and shuffle its data alike.
        keras.utils.set_random_seed(config.seed)
        scripts.run_as_main([script, *arguments])
    if not trained and hardware.is_chief():
        console.warn(
            f"{script} never called Model.fit, so it ran on one device and no checkpoint was "
            "saved. To distribute a loop of your own, describe its loss with dist_train.Objective"
        )


@contextlib.contextmanager
def routed(config: Config) -> Iterator[Scope]:
    """Yields the time in which this thread's calls of `Model.fit` are ours."""
    scope = Scope(config)
    with (
        scope.calls.held(),
        scope.entered(),
        keras_training.routing_fit(call.in_place_of_keras),
        saving.atomic_among(hardware.worker_count()),
    ):
        yield scope
