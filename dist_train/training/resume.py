"""Decides where a run starts, and refuses to resume it as something else."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from dist_train.config import Config
from dist_train.errors import UsageError
from dist_train.storage import checkpoint
from dist_train.task import loading
from dist_train.task import params as parameters
from dist_train.training.frontend import Frontend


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
        if name not in inherited or parameters.encode(value) != current.get(name)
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


def _without(names: list[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}
