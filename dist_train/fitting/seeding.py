"""Seeds whatever a program has left unseeded, so that a rerun and every worker draw alike."""

import contextlib
import secrets
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tensorflow as tf

from dist_train.compat import draws, keras_structure, keyed_draws
from dist_train.data import own_loops
from dist_train.host import launcher, python_draws

_for_good = contextlib.ExitStack()
_origin = ""


class Seeding(NamedTuple):
    """How a program is seeded. Only workdirs of earlier formats differ from the defaults.

    Attributes:
        seeds_tensorflow: Whether a scope seeds TensorFlow's generator.
        keeps_chosen_seeds: As in `keyed_draws.keeping_chosen_seeds`.
    """

    seeds_tensorflow: bool = True
    keeps_chosen_seeds: bool = True


@contextlib.contextmanager
def as_if_unseeded(seed: int, seeding: Seeding, is_fitting: Callable[[], bool]) -> Iterator[None]:
    """Keeps the global seed that we have set from showing in the program's own draws."""
    with contextlib.ExitStack() as stack:
        if seeding.keeps_chosen_seeds:
            stack.enter_context(keyed_draws.keeping_chosen_seeds())
        stack.enter_context(own_loops.drawing_anew(seed, is_fitting))
        yield


def take_over(seed: int, seeding: Seeding, is_fitting: Callable[[], bool]) -> None:
    """Leaves alone each generator that the program, or an earlier call, has seeded."""
    global _origin
    was_unseeded = python_draws.take_over(seed, is_final=True) and not launcher.flags()
    if was_unseeded and keras_structure.has_named_layers():
        _origin = f"unseeded {secrets.token_hex(8)}"
    draws.seed_unseeded_generators()
    if seeding.seeds_tensorflow and draws.global_seed() is None:
        tf.random.set_seed(keyed_draws.DefaultSeed(seed))
        _for_good.enter_context(as_if_unseeded(seed, seeding, is_fitting))


def chosen_seed() -> int | None:
    """Returns the seed that the program has given to Keras or TensorFlow, if it has."""
    return None if keyed_draws.is_seed_default() else draws.global_seed()


def first_index() -> int:
    """Returns the `Call.index` of a first call, so that a script's own seed changes its order."""
    return zlib.crc32(str(seed).encode()) if (seed := chosen_seed()) else 0


def origin() -> str:
    """Returns a text that no other process has, if layers were made before anything was seeded.

    The starting weights of this process can then not be compared with those of another.
    """
    return _origin
