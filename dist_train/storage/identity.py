"""What decides a run's result, in the form in which a workdir keeps and compares it."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from dist_train.storage import migrate
from dist_train.task import params as parameters

STEP, OPTIMIZER = "the training step", "the optimizer"
WEIGHTS, SLOTS = "the starting weights", "the optimizer's state"
OTHER_VARIABLES = "the starting values of the step's other variables"
CALLBACKS, HOOKS, HOOKS_VALUES = "the callbacks", "the hooks", "the text and lists that hooks hold"
EVENTS = "the steps at which hooks and callbacks are called"
METRICS, EVALUATION = "the metrics", "the validation step"
SCRIPTS_SEED = "the seed that the script sets"
_SHOWN = 3  # The most clues in one line of a message.

Digest = str | list[float]  # A list holds statistics, for data that is computed in floats.


@dataclasses.dataclass
class Comparison:
    """How a run differs from a stored one. Each aspect is named by a phrase such as "the data".

    Attributes:
        changes: A line for a message, for each aspect that is known to differ.
        unknown: The aspects that cannot be compared.
        suspects: The data that Python makes, and whose code or values differ. Only reading it
            again shows whether its batches differ.
    """

    changes: dict[str, str] = dataclasses.field(default_factory=dict)
    unknown: list[str] = dataclasses.field(default_factory=list)
    suspects: list[str] = dataclasses.field(default_factory=list)

    def without(self, aspects: Collection[str]) -> "Comparison":
        return Comparison(
            {name: line for name, line in self.changes.items() if name not in aspects},
            [name for name in self.unknown if name not in aspects],
            [name for name in self.suspects if name not in aspects],
        )


@dataclasses.dataclass
class RunIdentity:
    """Each dict is keyed by the name of an aspect.

    Attributes:
        settings: Values that are short enough to show.
        digests: Digests of graphs, code, weights and data.
        bases: What a digest depends on besides the work, such as the version of TensorFlow. Two
            digests that differ show a change only if they have the same basis.
        clues: Digests of an aspect's parts. They decide nothing, and only tell where it differs.
        by_batches: The data that is known by the batches it gave, with a digest of its code.
        unknown: The aspects that could not be seen.
    """

    settings: dict[str, object] = dataclasses.field(default_factory=dict)
    digests: dict[str, Digest] = dataclasses.field(default_factory=dict)
    bases: dict[str, str] = dataclasses.field(default_factory=dict)
    clues: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    by_batches: dict[str, str] = dataclasses.field(default_factory=dict)
    unknown: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**migrate.identity(dict(stored)))

    def add(
        self, name: str, digest: Digest, basis: str = "", clues: Mapping[str, str] | None = None
    ) -> None:
        self.digests[name] = digest
        self.bases |= {name: basis} if basis else {}
        self.clues |= {name: dict(clues)} if clues else {}

    def compare(self, stored: "RunIdentity") -> Comparison:
        """Compares every aspect. One that only one of the two runs has is unknown."""
        found = Comparison()
        for name, value in self.settings.items():
            for line in parameters.differences(stored.settings, {name: value}):
                found.changes[name] = line
        unknown = [*self.unknown, *stored.unknown]
        for name, digest in self.digests.items():
            if name in stored.digests and _agree(digest, stored.digests[name]):
                continue
            if name in stored.digests and self.bases.get(name) == stored.bases.get(name):
                found.changes[name] = f"{name}: changed{self._where(name, stored)}"
            else:
                unknown.append(name)
        if STEP in found.changes:  # The rest follows from that.
            found = found.without([METRICS, EVALUATION, OTHER_VARIABLES])
        if not unknown:  # An earlier format has other aspects, and the reader needs only ours.
            unknown += [name for name in stored.digests if name not in self.digests]
        found.unknown = list(dict.fromkeys(unknown))
        found.suspects = [
            name
            for name, code in self.by_batches.items()
            if code != stored.by_batches.get(name, code)
        ]
        return found

    def _where(self, name: str, stored: "RunIdentity") -> str:
        now, before = self.clues.get(name, {}), stored.clues.get(name, {})
        parts = [part for part in now | before if now.get(part) != before.get(part)]
        more = ["more"] * (len(parts) > _SHOWN)
        return f", in {in_words([*parts[:_SHOWN], *more])}" if parts else ""


def first_batches_of(data: str) -> str:
    """Names the aspect that holds statistics of some data's first elements."""
    return f"the first batches of {data}"


def in_words(names: Sequence[str]) -> str:
    """Joins names as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _agree(one: Digest, other: Digest) -> bool:
    if isinstance(one, str) or isinstance(other, str) or len(one) != len(other):
        return one == other
    # Another processor may round the data's transformations differently.
    return all(
        math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-6) for a, b in zip(one, other, strict=True)
    )
