"""Bundles of frozen weights, which lie beside a run's checkpoints and are shared by them.

A manifest's `frozen` maps each store that it needs to the checksum of that store's index, and to
the fingerprint of each tensor that it takes from there. A store never changes once it is written.
"""

import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dist_train.storage import files
from dist_train.storage.checkpoint import DATA

NAME = re.compile("frozen-[0-9a-f]{32}")
Stores = dict[str, dict[str, Any]]


class Frozen(NamedTuple):
    """A weight that is read only if no store has it yet."""

    fingerprint: str
    read: Callable[[], Any]


def divide(
    frozen: Mapping[str, Frozen], trusted: Stores, folder: str
) -> tuple[Stores, dict[str, Frozen]]:
    """Splits frozen weights into those that trusted stores already hold, and the rest."""
    kept: Stores = {}
    for store, entry in trusted.items():
        same = {
            name: fingerprint
            for name, fingerprint in entry["tensors"].items()
            if name in frozen and frozen[name].fingerprint == fingerprint
        }
        if same and files.exists(files.join(folder, store, DATA)):
            kept[store] = entry | {"tensors": same}
    taken = {name for entry in kept.values() for name in entry["tensors"]}
    return kept, {name: weight for name, weight in frozen.items() if name not in taken}


def new_name() -> str:
    return f"frozen-{uuid.uuid4().hex}"
