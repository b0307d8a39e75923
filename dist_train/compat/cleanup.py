"""Frees what finished models leave behind, so that a process can train any number of them."""

import gc
import weakref

from dist_train import runtime
from dist_train.compat import internals
from dist_train.host import hardware

_abandoned: list[None] = []  # An entry for each owner let go of since the last collection.
_resident = [0]  # The process's resident bytes after the last collection.
_TOLERATED_BYTES = 2**26


def watch(owner: object) -> None:
    """Makes the first `collect` after `owner` is gone do its work."""
    weakref.finalize(owner, _abandoned.append, None)


def memory_has_grown() -> bool:
    """Returns whether the host's memory has grown enough to repay a collection."""
    return hardware.resident_memory() > _resident[0] + _TOLERATED_BYTES


def collect() -> None:
    if not _abandoned:
        return
    gc.collect()  # Graphs hold cycles, and Python cannot see how much they weigh.
    _abandoned.clear()
    # TensorFlow never evicts a compiled program. Its cache can only go as a whole, and not
    # while another thread might be running something from it.
    if not internals.xla_is_in_use():
        internals.drop_xla_cache()
    runtime.release_memory()
    _resident[0] = hardware.resident_memory()
