"""Decides whether a call of `fit` is one that a program's workdir holds, by its content."""

import dataclasses
import enum
import math
from collections.abc import Collection, Mapping
from typing import Self

from dist_train.storage import checkpoint, files
from dist_train.storage.identity import CALLBACKS, RunIdentity
from dist_train.storage.workdir import Workdir, storage_errors
from dist_train.task import params as parameters

_RECORD = "call.json"
_OF_CALLBACKS = {CALLBACKS, "callbacks"}  # Their digest, and their names among the settings.
_UNSEEN = "These calls of fit were stored by other versions, so edits to their code cannot be seen."


class Ending(enum.StrEnum):
    INTERRUPTED = "interrupted"  # Or running now.
    FAILED = "failed"  # By an exception, which the script may have caught.
    STOPPED_EARLY = "stopped early"  # By a callback.
    FINISHED = "finished"


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of `fit`, as its folder records it.

    Attributes:
        line: Tells where in the program it is made, in a way that comments do not change.
        occurrence: How many calls the process had made from that line, with this one.
        limits: Its `epochs`, and the config's `steps`. Larger ones extend it.
        index: Sets its shuffles and draws apart from those of the other calls.
    """

    identity: RunIdentity
    line: str
    limits: dict[str, int | None]
    occurrence: int = 0
    index: int = 0
    ending: Ending = Ending.INTERRUPTED

    @classmethod
    def load(cls, workdir: Workdir) -> Self | None:
        if (stored := files.read_json(workdir / _RECORD)) is None:
            return None
        identity, ending = RunIdentity.from_json(stored["identity"]), Ending(stored["ending"])
        return cls(**stored | {"identity": identity, "ending": ending})

    def store(self, workdir: Workdir) -> None:
        with storage_errors(workdir.path):
            files.makedirs(workdir.path)
            files.write_json(workdir / _RECORD, dataclasses.asdict(self))

    @property
    def has_ended(self) -> bool:
        return self.ending in (Ending.FINISHED, Ending.STOPPED_EARLY)


@dataclasses.dataclass
class Placement:
    """Where a call goes, unless it is refused.

    Attributes:
        number: Of its folder.
        index: As in `Call`.
        takes_changes: Whether the folder's run is to go on though it was started differently.
        is_finished: Whether that run only has to be restored.
        was_stopped: Set by the caller, if a callback has ended the call.
    """

    number: int = 0
    takes_changes: bool = False
    is_finished: bool = False
    index: int = 0
    note: str = ""
    refusal: str = ""
    was_stopped: bool = False


def place(
    call: Call, program: Workdir, position: int, taken: Collection[int], allows_changes: bool
) -> Placement:
    """Finds a call's folder.

    Args:
        position: How many calls have ended before it in this process.
        taken: The numbers of the folders that those have used.
    """
    folders = dict(enumerate(program.calls(), 1))
    if folders and len(folders) not in taken and _is_unused(folders[len(folders)]):
        folders.popitem()
    loaded = {n: Call.load(other) for n, other in folders.items() if n not in taken}
    stored = {number: other for number, other in loaded.items() if other}
    changes = {number: call.identity.diff(other.identity) for number, other in stored.items()}
    found = _same(call, stored, changes)
    if not found and (number := position + 1) in loaded.keys() - stored.keys():
        found = _by_position(call, number, folders[number], number == len(folders), allows_changes)
    of_line = {number: other for number, other in stored.items() if other.line == call.line}
    likely = [number for number, other in of_line.items() if other.occurrence == call.occurrence]
    # Such a call is repeated as it was, as when a path holds the date, and abandons no later one.
    repeated = [n for n in likely if stored[n].has_ended and changes[n].keys() <= _OF_CALLBACKS]
    for number, other in of_line.items():
        if not (found or repeated or other.has_ended) and checkpoint.names(folders[number]):
            found = _changed(call, other, number, folders[number], allows_changes)
    if found:
        found.index = stored[found.number].index if found.number in stored else found.number - 1
        return found

    # A call that takes the place of one which never saved shuffles as that one would have.
    alike = repeated + [number for number in likely if not checkpoint.names(folders[number])]
    found = Placement(len(folders) + 1, index=stored[alike[0]].index if alike else len(folders))
    for number in likely[-1:]:
        why = _listed(call, stored[number]) or "it cannot be told whether their data is the same"
        found.note = f"This call of fit trains anew. It is not {folders[number].path}:\n  {why}"
    return found


def _changed(
    call: Call, stored: Call, number: int, folder: Workdir, allows_changes: bool
) -> Placement | None:
    """Settles a call that differs from an unfinished one of the same line."""
    is_mended = call.identity.diff(stored.identity).keys() <= _OF_CALLBACKS
    is_allowed = allows_changes and stored.occurrence == call.occurrence
    if is_allowed or (is_mended and _extends(call, stored)):
        note = f"The call in {folder.path} goes on, though:\n  {_listed(call, stored)}"
        return Placement(number, takes_changes=True, note=note)
    if stored.ending is Ending.INTERRUPTED and not allows_changes:
        return Placement(refusal=_refusal(folder.path, _listed(call, stored)))
    return None


def _is_unused(folder: Workdir) -> bool:
    """Returns whether a folder is empty, as when a kill came before its record was written."""
    return all(name.endswith(".partial") for name in files.listdir(folder.path))


def _same(
    call: Call, stored: Mapping[int, Call], changes: Mapping[int, Mapping[str, str]]
) -> Placement | None:
    is_resuming = any(other.ending is Ending.INTERRUPTED for other in stored.values())

    def is_alike(other: Call) -> bool:
        """Returns whether the calls count as the same. In doubt they do, only to finish a run."""
        is_upgrade = call.identity.made_with != other.identity.made_with
        is_needed = not other.has_ended or (is_resuming and is_upgrade)
        return call.identity.is_comparable(other.identity) or (
            is_needed and other.line == call.line
        )

    alike = {n: other for n, other in stored.items() if not changes[n] and is_alike(other)}
    for number, other in alike.items():
        if other.limits == call.limits:
            note = _UNSEEN if call.identity.made_with != other.identity.made_with else ""
            return Placement(number, is_finished=other.has_ended, note=note)
    for number, other in alike.items():
        if _extends(call, other) and other.ending is not Ending.STOPPED_EARLY:
            return Placement(number)
    return None


def _by_position(
    call: Call, number: int, folder: Workdir, is_last: bool, allows_changes: bool
) -> Placement | None:
    """Matches a stored call that has no record of its content, by its order and arguments."""
    before = (folder.description() or {}).get("params", {})
    changes = parameters.differences(before, call.identity.settings)
    if not (is_last and (call.limits["epochs"] or 0) > before.get("epochs", 0)):
        changes += parameters.differences(before, {"epochs": call.limits["epochs"]})
    if not changes:
        return Placement(
            number,
            note="An earlier release stored these calls of fit without their code and weights, "
            "so they are matched by their order and their arguments alone.",
        )
    if not is_last:
        return None
    if allows_changes:
        return Placement(number, takes_changes=True)
    is_finished = folder.last_status().get("finished")
    return None if is_finished else Placement(refusal=_refusal(folder.path, "\n  ".join(changes)))


def _extends(call: Call, stored: Call) -> bool:
    def most(each: Call, name: str) -> float:
        limit = each.limits[name]
        return math.inf if limit is None else limit

    return all(most(call, name) >= most(stored, name) for name in call.limits)


def _listed(call: Call, stored: Call) -> str:
    changes = call.identity.diff(stored.identity).values()
    return "\n  ".join([*changes, *parameters.differences(stored.limits, call.limits)])


def _refusal(path: str, listed: str) -> str:
    return (
        f"The call of fit in {path} was interrupted, and this one differs from it:\n  {listed}\n"
        "Undo the change, set allow_changes to go on from its last checkpoint, or use another "
        "workdir. If you have changed nothing, seed the script with keras.utils.set_random_seed "
        "before it makes its data and its model."
    )
