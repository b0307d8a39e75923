"""The files in which a sweep and its trials are recorded."""

from collections.abc import Mapping
from typing import Any

from dist_train.storage import files
from dist_train.storage.workdir import Workdir, check_format, storage_errors


def stored_sweep(workdir: str) -> dict[str, Any] | None:
    stored: dict[str, Any] | None = files.read_json(Workdir(workdir) / "sweep.json")
    if stored:
        check_format(stored, workdir)
    return stored


def trial_workdir(sweep: Workdir, number: int) -> Workdir:
    return Workdir(sweep / f"trials/{number:03d}")


def stored_trials(sweep: Workdir) -> list[dict[str, Any]]:
    """Each trial's `number`, swept `values` and `state`, and once over its scores or error."""
    found = (
        files.read_json(sweep / f"trials/{name}/trial.json")
        for name in files.listdir(sweep / "trials")
    )
    return sorted(filter(None, found), key=lambda trial: trial["number"])


def store_trial(sweep: Workdir, trial: Mapping[str, Any]) -> None:
    folder = trial_workdir(sweep, trial["number"])
    with storage_errors(folder.path):
        files.makedirs(folder.path)
        files.write_json(folder / "trial.json", trial)
