"""The random state that Python code draws from: `random`, `np.random`, and unseeded generators.

A generator that is made with no seed, as by `np.random.default_rng()`, asks the system for one.
Once a run has taken over, it gets a seed that depends only on the run's, on the module that asks,
and on how many that module has had. So a rerun, and every worker, make the same generators.
"""

import contextlib
import dis
import functools
import hashlib
import os
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from dist_train.host import user_code

_PATIENCE_SECONDS = 5.0
_MOST_REFILLS = 2000  # Of the state of `random`. Each is good for 624 draws.
_WORDS = 624


class Supply(NamedTuple):
    """The source of seeds, with the number that each module has had."""

    key: str
    given: dict[str, int]


class State(NamedTuple):
    of_python: tuple[object, ...]
    of_numpy: Mapping[str, object]
    supply: Supply | None


class _Here(threading.local):
    holds_lock = False
    supply: Supply | None = None  # This thread's own, in place of the process's.


lock = threading.RLock()  # Whoever swaps the state while other threads run has to hold it.
_here = _Here()
_supply: Supply | None = None
_is_lock_stuck = False


def get_state() -> State:
    import numpy as np

    supply = _supply and Supply(_supply.key, dict(_supply.given))
    return State(random.getstate(), np.random.get_state(legacy=False), supply)


def set_state(state: State) -> None:
    import numpy as np

    random.setstate(state.of_python)
    np.random.set_state(state.of_numpy)  # type: ignore[arg-type]
    set_supply(state.supply)


def set_supply(supply: Supply | None) -> None:
    global _supply
    _supply = supply and Supply(supply[0], dict(supply[1]))


class Stream:
    """A state of its own, for code whose draws must depend on nothing but `key`."""

    def __init__(self, *key: int) -> None:
        import numpy as np

        self.seed = seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        _install()
        of_numpy = np.random.RandomState(seed).get_state(legacy=False)
        self._state = State(random.Random(seed).getstate(), of_numpy, Supply(str(seed), {}))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with lock:
            self._swap()
            try:
                yield
            finally:
                self._swap()

    def _swap(self) -> None:
        state, self._state = self._state, get_state()
        set_state(state)


def supply_seeds(key: object) -> None:
    """From now on, gives each unseeded generator a seed that follows from `key`."""
    global _supply
    _install()
    _supply = Supply(str(key), {})


@contextlib.contextmanager
def supplying_this_thread(key: object) -> Iterator[None]:
    """Works as `supply_seeds` for one thread, in the block."""
    _install()
    _here.supply = Supply(str(key), {})
    try:
        yield
    finally:
        _here.supply = None


def next_seed(asker: str, bits: int) -> int | None:
    """Returns a seed of up to 512 bits, or `None` if no run has taken over."""
    if not (supply := _here.supply or _supply):
        return None
    supply.given[asker] = count = supply.given.get(asker, 0) + 1
    digest = hashlib.sha512(repr((supply.key, asker, count)).encode()).digest()
    return int.from_bytes(digest) >> (512 - bits)


def take_over(seed: int, is_final: bool) -> bool:
    """Seeds each generator that the program has not. Returns whether `random` was one of them.

    Args:
        is_final: False to let one later call seed `random` again, with the config's own seed.
    """
    import numpy as np

    global _unseeded
    if _supply is None:
        supply_seeds(seed)
    # `np.random.seed` removes the sequence that the system has seeded the generator with.
    if np.random.get_bit_generator().seed_seq is not None:  # type: ignore[attr-defined]
        np.random.seed(seed)
    if is_unseeded := _unseeded is not None and _follows(_unseeded):
        random.seed(seed)
    _unseeded = random.getstate() if is_unseeded and not is_final else None
    return is_unseeded


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Keeps the threads that read data from swapping the state while the user's code draws."""
    global _is_lock_stuck
    if _here.holds_lock or _is_lock_stuck:
        yield
        return
    # A generator may be waiting for this very code, as for a callback that fills its queue.
    _here.holds_lock = lock.acquire(timeout=_PATIENCE_SECONDS)
    _is_lock_stuck = not _here.holds_lock
    try:
        yield
    finally:
        if _here.holds_lock:
            _here.holds_lock = False
            lock.release()


@contextlib.contextmanager
def shared() -> Iterator[None]:
    """Lets data be read in the block, though it is inside an `exclusive` one."""
    if was_held := _here.holds_lock:
        _here.holds_lock = False
        lock.release()
    try:
        yield
    finally:
        _here.holds_lock = was_held and lock.acquire(timeout=_PATIENCE_SECONDS)


def _follows(earlier: tuple[object, ...]) -> bool:
    """Returns whether `random` has only been drawn from since it had the state `earlier`."""
    replay, now = random.Random(0), random.getstate()[1][:_WORDS]
    replay.setstate(earlier)
    for _ in range(_MOST_REFILLS):
        if replay.getstate()[1][:_WORDS] == now:
            return True
        replay.getrandbits(32 * _WORDS)
    return False


@functools.cache
def _install() -> None:
    import numpy.random.bit_generator as bit_generator

    from_system: Callable[[int], int] = vars(bit_generator)["randbits"]
    plain_seed = random.Random.seed

    def randbits(bits: int) -> int:
        asker = sys._getframe(1).f_globals.get("__name__", "")
        # `RandomState(0)` asks too, and our own must not count as the program's draws.
        seed = None if asker.startswith("dist_train.") else next_seed(asker, bits)
        return from_system(bits) if seed is None else seed

    def seed(generator: random.Random, a: int | None = None, version: int = 2) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        caller = next(f for f in frames if f.f_globals is not vars(random))
        # Libraries make such generators for names and ids, which have to differ between runs.
        if a is None and not user_code.is_library(caller.f_code.co_filename):
            a = next_seed(caller.f_globals.get("__name__", ""), 128)
        plain_seed(generator, a, version)

    vars(bit_generator)["randbits"] = randbits
    random.Random.seed = seed  # type: ignore[method-assign,assignment]
    random.seed = seed.__get__(random.random.__self__)  # type: ignore[attr-defined]
    os.register_at_fork(before=_count_fork, after_in_child=_part_from_parent)


def _count_fork() -> None:
    next_seed("fork", 1)


def _part_from_parent() -> None:
    """Gives a forked process seeds of its own, and a lock that no other thread holds."""
    global _supply, lock
    _supply = _supply and Supply(f"{_supply.key}/{sorted(_supply.given.items())}", {})
    lock, _here.holds_lock = threading.RLock(), False


def _program_has_seeded() -> bool:
    """Returns whether the lines that the program has run so far name anything with "seed"."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    for frame in (each for each in frames if not user_code.is_library(each.f_code.co_filename)):
        done = (step for step in dis.get_instructions(frame.f_code) if step.offset < frame.f_lasti)
        if any(step.opname.startswith("LOAD") and "seed" in step.argrepr for step in done):
            return True
    return False


def _note_new_state() -> None:
    global _unseeded
    _unseeded = random.getstate()  # Python seeds `random` from the system in a forked process.


os.register_at_fork(after_in_child=_note_new_state)
# The state of `random` when this package was imported, for as long as that is not from a seed.
_unseeded = None if _program_has_seeded() else random.getstate()
