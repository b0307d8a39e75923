"""What decides a run's result, in the form in which a workdir keeps and compares it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

from dist_train.task import params as parameters

CALLBACKS = "the callbacks"


@dataclasses.dataclass(frozen=True)
class RunIdentity:
    """Each dict is keyed by a phrase for messages, such as "the loss".

    Attributes:
        settings: Values that are short enough to show.
        data: Digests of data, or lists of statistics for data that is computed in floats.
        code: Digests of code and of the objects that it defines.
        made_with: The versions that `code` depends on. It cannot be compared across them.
        is_certain: Whether all that decides the result could be seen.
    """

    settings: dict[str, object] = dataclasses.field(default_factory=dict)
    data: dict[str, str | list[float]] = dataclasses.field(default_factory=dict)
    code: dict[str, str] = dataclasses.field(default_factory=dict)
    made_with: str = ""
    is_certain: bool = True

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**stored)

    def diff(self, stored: "RunIdentity") -> dict[str, str]:
        """Returns what is known to differ from a stored run: a line for each aspect, by its key."""
        found = {
            name: line
            for name, value in self.settings.items()
            for line in parameters.differences(stored.settings, {name: value})
        }
        changed = [
            n for n, digest in self.data.items() if not _agree(digest, stored.data.get(n, digest))
        ]
        if self.made_with == stored.made_with:
            changed += [
                n for n, digest in self.code.items() if digest != stored.code.get(n, digest)
            ]
        return {name: f"{name}: changed" for name in changed} | found

    def is_comparable(self, stored: "RunIdentity") -> bool:
        """Returns whether an empty `diff` shows that two runs are the same."""
        has_same_aspects = self.data.keys() == stored.data.keys()
        return self.is_certain and self.made_with == stored.made_with and has_same_aspects


def _agree(one: str | list[float], other: str | list[float]) -> bool:
    if isinstance(one, str) or isinstance(other, str) or len(one) != len(other):
        return one == other
    # Another processor may round the data's transformations differently.
    return all(
        math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-6) for a, b in zip(one, other, strict=True)
    )
