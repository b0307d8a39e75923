"""Upgrades stored records as they are read. No other module knows of an older format.

Format 2 added checksums of the tensors, stores of frozen weights, and a run's `plan`. Format 3
added the digests of a task's code and data. Format 4 knows a step by its graph and Python's data
by its batches, and added to the plan how datasets are read and whether examples are padded.
docs/checkpoints.md describes the present format.
"""

import re
from typing import Any

from dist_train.errors import UsageError

FORMAT = 4
Record = dict[str, Any]

# A run keeps the data order and the batch norm that it began with, even where it had no choice.
_FIRST_PLAN = {"skips_passes": False, "has_lanes": False, "batch_norm": "local"}
_FIRST_PLAN |= {"rewrites_datasets": False, "renews_iterators": False, "draws_apart": False}


def check(stored: Record, path: str) -> Record:
    """Returns `stored`, unless a newer release has written it."""
    if stored["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {stored['format']}, and this dist_train reads up to {FORMAT}. "
            "Upgrade dist_train."
        )
    return stored


def manifest(stored: Record) -> Record:
    """Upgrades a checkpoint's manifest, whose checksum has been verified."""
    absent = dict.fromkeys(["index_sha256", "choices", "obstacle", "planned_steps", "level"])
    absent |= {"flags": {}, "data": None, "batches": {}, "outside": {}, "draws": None, "builds": []}
    stored = absent | {"frozen": {}, "hooks": {}, "callbacks": {}, "definition": {}} | stored
    # Before format 3, a task was known by its `definition` alone.
    content = stored.get("content") or {"settings": stored["definition"]}
    return stored | {"content": content, "plan": _FIRST_PLAN | stored.get("plan", {})}


def identity(stored: Record) -> Record:
    """Upgrades what a run or a call of `fit` is known by."""
    if "digests" in stored:
        return stored
    # Format 3 made its digests of code in another way, so only those of data can be compared.
    digests = {
        re.sub(r"^the first \d+ elements", "the first batches", name): digest
        for name, digest in stored.get("data", {}).items()
    }
    return {"settings": stored.get("settings", {}), "digests": digests}


def description(stored: Record, path: str) -> Record:
    """Upgrades run.json."""
    # Format 1 did not mark a save in progress, so only the status can tell of one.
    defaults = {"commit": None, "versions": {}, "level": None, "marks_saves": stored["format"] > 1}
    return defaults | {"flags": {}} | check(stored, path)


def program(stored: Record, path: str) -> Record:
    """Upgrades program.json. Another way of seeding would reorder a stored run's data."""
    return {"seeds_tensorflow": False, "keeps_chosen_seeds": False} | check(stored, path)


def sweep(stored: Record, path: str) -> Record:
    """Upgrades sweep.json."""
    stored = {"defaults": {}, "commit": None, "versions": {}} | check(stored, path)
    return {"flags": {}} | stored | {"search": {"rank_by": "last"} | stored["search"]}
