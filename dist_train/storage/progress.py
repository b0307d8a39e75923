"""Where a run stands: everything besides tensors that it needs to go on. All of it is JSON."""

import dataclasses
from collections.abc import Mapping
from ctypes import c_float
from typing import Any, NotRequired, TypedDict


class Best(TypedDict):
    """A run's best evaluation, and the checkpoint that holds its weights."""

    step: int
    monitor: str
    score: float
    checkpoint: NotRequired[str]


@dataclasses.dataclass
class Cursor:
    """The place in the data. `position` counts the source's elements within the epoch."""

    step: int = 0
    epoch: int = 0
    position: int = 0

    def move(self, updates: int, stride: int, ended: bool) -> None:
        self.step += updates
        self.epoch += ended
        self.position = 0 if ended else self.position + updates * stride


@dataclasses.dataclass
class Window:
    """The sums behind the next record's losses: `[total, weight]` by objective and term.

    A term whose name is in brackets is a penalty, which is not reported on its own.
    """

    sums: dict[str, dict[str, list[float]]] = dataclasses.field(default_factory=dict)
    updates: int = 0
    skipped: int = 0
    norm_sums: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def add_norms(self, objective: str, total: float, count: float) -> None:
        before = self.norm_sums.get(objective, [0.0, 0.0])
        self.norm_sums[objective] = [before[0] + float(total), before[1] + float(count)]

    def norms(self) -> dict[str, float]:
        """Returns the mean norm of each objective's gradient over the applied updates."""
        return {
            (f"{name}_" if len(self.norm_sums) > 1 else "") + "gradient_norm": c_float(
                total / count
            ).value
            for name, (total, count) in self.norm_sums.items()
            if count
        }

    def add(self, objective: str, terms: Mapping[str, tuple[float, float]]) -> None:
        for name, (total, weight) in terms.items():
            sums = self.sums.setdefault(objective, {}).setdefault(name, [0.0, 0.0])
            sums[0] += float(total)
            sums[1] += float(weight)

    def losses(self) -> dict[str, float]:
        """Returns `loss`, and its parts where there are several."""
        parts, whole = {}, 0.0
        for objective, terms in self.sums.items():
            means = {
                name: total / weight if weight else 0.0 for name, (total, weight) in terms.items()
            }
            whole += sum(means.values())
            prefix = f"{objective}_" if len(self.sums) > 1 else ""
            if prefix:
                parts[f"{prefix}loss"] = sum(means.values())
            parts |= {
                f"{prefix}{name}_loss": v for name, v in means.items() if name and name[0] != "("
            }
        if self.skipped and self.skipped == self.updates:
            whole = float("nan")
        # The sums came from float32, and further digits would only show how calls were cut.
        return {name: c_float(value).value for name, value in ({"loss": whole} | parts).items()}


@dataclasses.dataclass
class Progress:
    """A run's place, and what it still owes at that place.

    Attributes:
        pending: The events that are due at this step and have not happened yet.
        firing: The event whose hooks are being called: its `kind`, its `metrics`, and how many
            hooks have returned as `done`.
        evaluated_at: The step of the last evaluation.
        stopped_under: The `[steps, epochs]` in force when a hook stopped the run.
        stopped_by: Why it did.
        records: The lines of metrics.jsonl that belong to this point.
        epochs_cut: The epochs that ended before the data did, as by `steps_per_epoch`.
        epoch_began: The step at which the present epoch began.
    """

    cursor: Cursor = dataclasses.field(default_factory=Cursor)
    window: Window = dataclasses.field(default_factory=Window)
    pending: list[str] = dataclasses.field(default_factory=list)
    firing: dict[str, Any] | None = None
    evaluated_at: int | None = None
    best: Best | None = None
    stopped_under: list[int | None] | None = None
    records: int = 0
    stopped_by: str | None = None
    epochs_cut: int = 0
    epoch_began: int = 0

    @property
    def epoch(self) -> int:
        """Returns the number of finished epochs. The cursor counts only passes over the data."""
        return self.cursor.epoch + self.epochs_cut

    def end_epoch(self, with_the_data: bool) -> None:
        self.epochs_cut += not with_the_data
        self.epoch_began = self.cursor.step

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Progress":
        nested = {"cursor": Cursor(**stored["cursor"]), "window": Window(**stored["window"])}
        return cls(**{**stored, **nested})
