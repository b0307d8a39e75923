"""Decides where a run starts, and refuses to resume it as something else."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from dist_train.config import Config
from dist_train.engine.program import Plan, Program
from dist_train.errors import UsageError
from dist_train.storage import checkpoint
from dist_train.storage.identity import RunIdentity
from dist_train.task import loading
from dist_train.task import params as parameters
from dist_train.training.frontend import Frontend
from dist_train.training.notices import Notices


@dataclasses.dataclass(frozen=True)
class Start:
    """What a runner is built from.

    Attributes:
        first_params: The parameters that the run began with.
        params: The parameters now, which rebuilds may have changed.
        changes: What the user has knowingly changed since the checkpoint.
    """

    first_params: dict[str, Any]
    params: dict[str, Any]
    changes: tuple[str, ...] = ()


def identity(frontend: Frontend, params: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """The settings that decide what a run learns, as opposed to how fast."""
    facts = {
        "task": loading.identity(frontend.name),
        "seed": config.seed,
        "batch_size": config.batch_size,
    }
    facts["steps_per_epoch"] = config.steps_per_epoch
    if config.batch_size is None and not frontend.has_own_batches:
        facts["accumulation_steps"] = config.accumulation_steps  # It sets the size of an update.
    else:
        facts["shuffle"] = config.shuffle
    return facts | {"params": parameters.encode(dict(params))}


def plan(
    frontend: Frontend,
    given: Mapping[str, Any],
    config: Config,
    stored: checkpoint.Checkpoint | None,
) -> Start:
    function = frontend.function
    if stored is None:
        params = parameters.complete(function, given)
        return Start(params, params)
    was, current = stored.manifest["identity"], stored.manifest["params"]
    same_task = was["task"] == loading.identity(frontend.name)
    removed = parameters.unknown(function, {**was["params"], **current}) if same_task else []
    inherited = _without(removed, parameters.revive(was["params"])) if same_task else {}
    # Naming a value that a rebuild has since set is no change.
    asked = {
        name: value
        for name, value in given.items()
        if name not in inherited or parameters.encode(value, name) != current.get(name)
    }
    first = parameters.complete(function, inherited | asked)
    now = identity(frontend, first, config)
    changed = {n: first[n] for n, v in now["params"].items() if was["params"].get(n, v) != v}
    changes = parameters.differences(was["params"], now["params"])
    changes += parameters.differences(_without(["params"], was), now)
    changes += [f"{name}: a parameter before, and none now" for name in removed]
    if changes and not config.allow_changes:
        raise UsageError(
            f"The run in {config.workdir} was started differently:\n  "
            + "\n  ".join(changes)
            + "\nUse another workdir, or set allow_changes to go on with the new settings."
        )
    rebuilt = _without(removed, parameters.revive(current)) if same_task else {}
    return Start(first, first | rebuilt | changed, tuple(changes))


def kept_plan(manifest: Mapping[str, Any]) -> Plan:
    """The choices of a stored run. One that it does not name is as it was before it could."""
    first = {"skips_passes": False, "has_lanes": False, "batch_norm": "local"}
    return Plan(**first | manifest.get("plan", {})) if manifest else Plan()


def content(program: Program, function: loading.TaskFunction) -> dict[str, object]:
    """The part of a manifest by which `check_edits` knows the task."""
    return {
        "content": program.identity and dataclasses.asdict(program.identity),
        "definition": _defaults(function),
        "planned_steps": program.length.steps if program.length.was_asked else None,
    }


def check_edits(
    manifest: Mapping[str, Any], program: Program, function: loading.TaskFunction, notices: Notices
) -> None:
    """Refuses to go on with a task whose code, flags or data are not those of a checkpoint."""
    if not (now := program.identity):
        return
    definition = manifest.get("definition", {})
    if manifest.get("content"):
        stored = RunIdentity.from_json(manifest["content"])
    else:
        stored = RunIdentity(definition)
    if stored.made_with != now.made_with:
        notices.note("The run was stored by other versions, so edits to its code cannot be seen.")
    edits = now.diff(stored)
    planned = manifest.get("planned_steps"), program.length.steps
    if planned[0] and planned[0] != planned[1]:
        edits = {name: line for name, line in edits.items() if "optimizer" not in name}
        notices.warn(
            f"total_steps() was {planned[0]} and is now {planned[1]}, so a schedule that uses it "
            "is stretched, and its rate jumps here"
        )
    if edits and not program.config.allow_changes:
        listed = "\n  ".join(edits.values())
        raise UsageError(
            f"The task has been edited since the last checkpoint:\n  {listed}\n"
            "Undo that, use another workdir, or set allow_changes to go on with the edited task."
        )
    if defaults := parameters.differences(definition, _defaults(function)):
        listed = "\n  ".join(defaults)
        notices.note(f"The run keeps the parameters that it began with, though:\n  {listed}")


def _defaults(function: loading.TaskFunction) -> dict[str, object]:
    return {f"the default of {n}": value for n, value in parameters.defaults(function).items()}


def _without(names: list[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}
