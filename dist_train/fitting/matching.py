"""Decides whether a call of `fit` is one that a program's workdir holds, by its content."""

import dataclasses
import enum
import math
from collections.abc import Collection, Mapping
from typing import Self

from dist_train.frontend.left_files import SAVED_WEIGHTS
from dist_train.storage import checkpoint, files
from dist_train.storage import identity as aspects
from dist_train.storage.identity import Comparison, RunIdentity, in_words
from dist_train.storage.workdir import Workdir, storage_errors
from dist_train.task import params as parameters
from dist_train.training import read_files

_RECORD = "call.json"
_OF_CALLBACKS = {
    aspects.CALLBACKS,
    "callbacks",
}  # Their digest, and their names among the settings.
_IN_A_SAVED_MODEL = {aspects.WEIGHTS, aspects.SLOTS, aspects.OTHER_VARIABLES}
Verdicts = dict[str, bool | None]  # By the name of some data, whether it gave the same batches.


class Ending(enum.StrEnum):
    INTERRUPTED = "interrupted"  # Or running now.
    FAILED = "failed"  # By an exception, which the script may have caught.
    STOPPED_EARLY = "stopped early"  # By a callback.
    FINISHED = "finished"
    REPLACED = "replaced"  # By a later call, and so never matched again.


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of `fit`, as its folder records it.

    Attributes:
        line: Tells where in the program it is made, in a way that comments do not change.
        occurrence: How many calls the process had made from that line, with this one.
        limits: Its `epochs`, and the config's `steps`. Larger ones extend it.
        index: Sets its shuffles and draws apart from those of the other calls. Until the call is
            placed, it is that of a script's first call.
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
    def place(self) -> tuple[str, int]:
        return self.line, self.occurrence

    @property
    def has_ended(self) -> bool:
        return self.ending in (Ending.FINISHED, Ending.STOPPED_EARLY)


@dataclasses.dataclass
class Placement:
    """Where a call goes, unless it is refused.

    Attributes:
        number: Of its folder.
        takes_changes: Whether the user lets the folder's run go on though it began differently.
        is_finished: Whether that run only has to be restored.
        is_new: Whether the folder holds no run yet.
        index: As in `Call`.
        to_read: The data that has to be read again and compared, before the call can be placed.
        first_rates: If the script has loaded a file that the stored call saved, the learning rates
            that the call began with, by the name of the optimizer's attribute.
        replaces: The number of a call that this one goes on from by itself, or 0.
        was_stopped: Set by the caller, if a callback has ended the call.
    """

    number: int = 0
    takes_changes: bool = False
    is_finished: bool = False
    is_new: bool = False
    index: int = 0
    to_read: list[str] = dataclasses.field(default_factory=list)
    first_rates: dict[str, float] | None = None
    replaces: int = 0
    note: str = ""
    refusal: str = ""
    was_stopped: bool = False


@dataclasses.dataclass
class _Stored:
    """A stored call, and how it compares with the one to be placed."""

    number: int
    folder: Workdir
    call: Call
    comparison: Comparison
    verdicts: Verdicts | None

    def placement(self, **fields: object) -> Placement:
        return Placement(self.number, index=self.call.index, **fields)  # type: ignore[arg-type]


def place(
    call: Call,
    program: Workdir,
    position: int,
    taken: Collection[int],
    allows_changes: bool,
    verdicts: Mapping[int, Verdicts],
) -> Placement:
    """Finds a call's folder.

    Args:
        position: How many calls have ended before it in this process.
        taken: The numbers of the folders that those have used.
        verdicts: What reading the data again has shown so far, by the folder's number.
    """
    folders = dict(enumerate(program.calls(), 1))
    if folders and len(folders) not in taken and _is_unused(folders[len(folders)]):
        folders.popitem()
    loaded = {n: Call.load(folder) for n, folder in folders.items() if n not in taken}
    stored = [
        _compared(call, n, folders[n], other, verdicts.get(n))
        for n, other in loaded.items()
        if other and other.ending is not Ending.REPLACED
    ]
    is_resuming = len(folders) in loaded and _is_unfinished(loaded[len(folders)], folders)
    last = loaded.get(len(folders))
    found = _same(call, stored, is_resuming and not (last and last.place == call.place))
    if not found and loaded.get(number := position + 1, True) is None:
        found = _by_position(call, number, folders, is_resuming, allows_changes)
    of_line = [each for each in stored if each.call.line == call.line]
    likely = [each for each in of_line if each.call.occurrence == call.occurrence]
    # A finished call whose work is the same, as when only a dated log path differs, trains again
    # with the same seed. So it abandons no later call.
    repeated = [each for each in likely if each.call.has_ended and _is_same_work(call, each)]
    for each in of_line:
        is_repeat = each.call.place == call.place and _is_same_work(call, each)
        may_go_on = not each.call.has_ended and (is_repeat or not repeated)
        if not found and may_go_on and checkpoint.names(each.folder):
            found = _changed(call, each, allows_changes)
    if found and not found.replaces:
        return found

    # A call that takes the place of one which never saved shuffles as that one would have.
    alike = repeated + [each for each in likely if not checkpoint.names(each.folder)]
    alike = [each for each in alike if aspects.SCRIPTS_SEED not in each.comparison.changes]
    index = alike[0].call.index if alike else call.index + len(folders)
    new = Placement(len(folders) + 1, is_new=True, index=index)
    new.replaces = found.replaces if found else 0
    for each in likely[-1:]:
        why = _listed(call, each) or f"{in_words(each.comparison.unknown)} cannot be compared"
        new.note = f"This call of fit trains anew. It is not {each.folder.path}:\n  {why}"
    return new


def _compared(
    call: Call, number: int, folder: Workdir, other: Call, verdicts: Verdicts | None
) -> _Stored:
    comparison = call.identity.compare(other.identity)
    if not comparison.changes and (manifest := checkpoint.latest_manifest(folder)):
        state = manifest["callbacks"]
        for path in read_files.changed(state.get("read_files", {})):
            comparison.changes[aspects.CALLBACKS] = f"{path}, which a callback has read: changed"
        if other.has_ended:  # The script may go on to use that state, which only training makes.
            comparison.unknown += dict.fromkeys([*state.get("lost", ()), *state.get("unkept", ())])
    for name, is_same in (verdicts or {}).items():
        if is_same is None:
            comparison.unknown.append(name)
        elif not is_same:
            comparison.changes[name] = f"{name}: gives other batches"
    return _Stored(number, folder, other, comparison, verdicts)


def _same(call: Call, stored: list[_Stored], has_later: bool) -> Placement | None:
    """Finds a stored call that is not known to differ, and that this one repeats or extends.

    What cannot be compared counts as the same only so that unfinished work can go on.

    Args:
        has_later: Whether another call was interrupted, which may build on this one.
    """
    alike = [each for each in reversed(stored) if not each.comparison.changes]
    equal = [each for each in alike if each.call.limits == call.limits]
    shorter = [each for each in alike if each not in equal and _extends(call, each.call)]
    shorter = [each for each in shorter if each.call.ending is not Ending.STOPPED_EARLY]

    def rank(each: _Stored) -> tuple[bool, bool]:
        is_certain = each.call.has_ended and not each.comparison.unknown
        return each.call.occurrence != call.occurrence, not is_certain

    equal.sort(key=rank)  # Of two that rank alike, the later one has replaced the earlier.
    for each in [*equal, *shorter]:
        is_finished = each.call.has_ended and each in equal
        unknown = each.comparison.unknown
        if unknown and not (each.call.place == call.place and (has_later or not is_finished)):
            continue
        if to_read := _to_read(call, each):
            return each.placement(to_read=to_read)
        if is_finished:
            note = f"This call of fit is restored from {each.folder.path}, where it has finished."
            return each.placement(is_finished=True, note=note + _unknown(unknown))
        unread = [name for name in call.identity.by_batches if name not in (each.verdicts or ())]
        unknown = unknown + [f"{name} past its first batches" for name in unread]
        said = _unknown(unknown) + _longer(call, each.call)
        has_note = said and checkpoint.names(each.folder)
        return each.placement(note=_going_on(each) + said if has_note else "")
    return None


def _to_read(call: Call, stored: _Stored) -> list[str]:
    """Names the data that has to be read again. A resume reads only what looks edited."""
    if stored.verdicts is not None:
        return []
    return list(call.identity.by_batches) if stored.call.has_ended else stored.comparison.suspects


def _changed(call: Call, stored: _Stored, allows_changes: bool) -> Placement | None:
    """Settles a call that differs from an unfinished one of the same line."""
    differing, listed = stored.comparison.changes.keys() - _OF_CALLBACKS, _listed(call, stored)
    rates = {n: v for n, v in stored.call.identity.settings.items() if n.endswith(".learning_rate")}
    has_loaded = bool(differing) and _starts_from_own_file(call, stored.folder)
    differing -= {*_IN_A_SAVED_MODEL, *rates} if has_loaded else set()
    if not differing and _extends(call, stored.call) and listed:
        if to_read := _to_read(call, stored):
            return stored.placement(to_read=to_read)
        if not has_loaded:
            return stored.placement(note=f"{_going_on(stored)} It differs, though:\n  {listed}")
        note = f"{_going_on(stored)} The weights that the script has loaded are its own."
        first = {n.partition(".")[0]: v for n, v in rates.items() if isinstance(v, float)}
        return stored.placement(first_rates=first, note=note)
    if allows_changes and stored.call.occurrence == call.occurrence:
        note = f"{_going_on(stored)} It differs, though:\n  {listed}"
        return stored.placement(takes_changes=True, note=note)
    if has_loaded and ("initial_epoch" in differing or not differing):
        return Placement(replaces=stored.number)  # The script resumes by itself.
    if stored.call.ending is Ending.INTERRUPTED and not allows_changes and listed:
        return Placement(refusal=_refusal(stored.folder.path, listed))
    return None


def _starts_from_own_file(call: Call, folder: Workdir) -> bool:
    """Returns whether a call's starting weights are those of a file that a callback has saved."""
    path = folder / SAVED_WEIGHTS
    saved = files.read(path).decode().split() if files.exists(path) else []
    return call.identity.digests[aspects.WEIGHTS] in saved


def _is_same_work(call: Call, stored: _Stored) -> bool:
    return stored.comparison.changes.keys() <= {*_OF_CALLBACKS, *(stored.verdicts or ())}


def _is_unused(folder: Workdir) -> bool:
    """Returns whether a folder is empty, as when a kill came before its record was written."""
    return all(name.endswith(".partial") for name in files.listdir(folder.path))


def _is_unfinished(last: Call | None, folders: Mapping[int, Workdir]) -> bool:
    if last is None:
        return not folders[len(folders)].last_status().get("finished")
    return last.ending is Ending.INTERRUPTED


def _by_position(
    call: Call, number: int, folders: Mapping[int, Workdir], is_resuming: bool, allows_changes: bool
) -> Placement | None:
    """Matches a stored call that has no record of its content, by its order and arguments."""
    folder, is_last = folders[number], number == len(folders)
    before = (folder.description() or {}).get("params", {})
    changes = parameters.differences(before, call.identity.settings)
    is_longer = is_last and (call.limits["epochs"] or 0) > before.get("epochs", math.inf)
    if not is_longer:
        changes += parameters.differences(before, {"epochs": call.limits["epochs"]})
    if not changes and (is_resuming or is_longer):
        note = (
            "An earlier release stored these calls of fit without their code and weights, "
            "so they are matched by their order and their arguments alone."
        )
        return Placement(number, index=number - 1, note=note)
    if not (is_last and changes):
        return None
    if allows_changes:
        return Placement(number, index=number - 1, takes_changes=True)
    return Placement(refusal=_refusal(folder.path, "\n  ".join(changes))) if is_resuming else None


def _extends(call: Call, stored: Call) -> bool:
    def most(each: Call, name: str) -> float:
        limit = each.limits[name]
        return math.inf if limit is None else limit

    return all(most(call, name) >= most(stored, name) for name in call.limits)


def _listed(call: Call, stored: _Stored) -> str:
    limits = parameters.differences(stored.call.limits, call.limits)
    return "\n  ".join([*stored.comparison.changes.values(), *limits])


def _going_on(stored: _Stored) -> str:
    return f"The call of fit in {stored.folder.path} goes on."


def _longer(call: Call, stored: Call) -> str:
    before, now = stored.limits["epochs"], call.limits["epochs"]
    if before == now or not call.identity.settings.get("callbacks"):
        return ""
    return f' Its callbacks have had params["epochs"] = {before} so far, and now get {now}.'


def _unknown(names: list[str]) -> str:
    return f" What could not be compared counts as unchanged: {in_words(names)}." if names else ""


def _refusal(path: str, listed: str) -> str:
    return (
        f"The call of fit in {path} was interrupted, and this one differs from it:\n  {listed}\n"
        "Undo the change, set allow_changes to go on from its last checkpoint, or use another "
        "workdir. If you have changed nothing, the script draws its data or its model before "
        "dist_train can seed it. Call keras.utils.set_random_seed first."
    )
