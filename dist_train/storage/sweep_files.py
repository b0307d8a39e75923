"""The files in which a sweep and its trials are recorded."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from dist_train.storage import files, migrate
from dist_train.storage.workdir import Workdir, storage_errors


def stored_sweep(workdir: str) -> dict[str, Any] | None:
    stored = files.read_json(Workdir(workdir) / "sweep.json")
    return migrate.sweep(stored, workdir) if stored else None


def trial_workdir(sweep: Workdir, number: int) -> Workdir:
    return Workdir(sweep / f"trials/{number:03d}")


def stored_trials(sweep: Workdir) -> list[dict[str, Any]]:
    """Returns each trial's `number`, `values` and `state`, and its scores or error."""
    with files.explained("list", sweep / "trials"):
        names = files.listdir(sweep / "trials")
    found = (files.read_json(sweep / f"trials/{name}/trial.json") for name in names)
    ours = (t for t in found if isinstance(t, dict) and t.keys() >= {"number", "values", "state"})
    return sorted(ours, key=lambda trial: trial["number"])


def free_numbers(sweep: Workdir) -> Iterator[int]:
    """Yields the numbers whose folders are absent or empty, lowest first."""
    for number in itertools.count():
        with files.explained("list", path := trial_workdir(sweep, number).path):
            is_free = not files.listdir(path)
        if is_free:
            yield number


def store_trial(sweep: Workdir, trial: Mapping[str, Any]) -> None:
    folder = trial_workdir(sweep, trial["number"])
    with storage_errors(folder.path):
        files.makedirs(folder.path)
        files.write_json(folder / "trial.json", trial)


def remove_untrained(sweep: Workdir, number: int) -> None:
    """Forgets a trial that never began to train, and leaves any file that is not ours."""
    folder = trial_workdir(sweep, number)
    for name in ("error.txt", "log.txt", "lock", "trial.json"):
        files.remove(folder / name)
    if not files.listdir(folder.path):
        files.remove_empty_folder(folder.path)
