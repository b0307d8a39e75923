"""Runs a sweep's trials, in this process or side by side."""

import dataclasses
import itertools
import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dist_train import hooks, runtime
from dist_train.config import Config
from dist_train.errors import UsageError
from dist_train.host import console, hardware, program_flags, signals
from dist_train.report import sweep_results
from dist_train.storage import files, sweep_files
from dist_train.storage.migrate import FORMAT
from dist_train.storage.workdir import Workdir, storage_errors
from dist_train.sweeps import parallel, plan, search
from dist_train.sweeps import trial as trials
from dist_train.task import loading
from dist_train.task import params as parameters

# A sweep may be resumed with other values of these. Any other change would mix two studies.
_FREE_FIELDS = {
    "workdir",
    "strategy",
    "tpu",
    "cpu_devices",
    "gpus",
    "collective",
    "pack_megabytes",
    "quiet",
    "trackers",
    "allow_changes",
}
_FREE_FIELDS |= {"checkpoint_every", "checkpoint_seconds", "keep_checkpoints", "profile_steps"}


def sweep(
    task: str | loading.TaskFunction,
    config: Config,
    grid: Mapping[str, Any],
    *,
    params: Mapping[str, object] | None = None,
    **how: Any,
) -> list[dict[str, Any]]:
    """Trains a task once for each setting, or resumes the sweep in `config.workdir`.

    ```python
    config = dt.Config(batch_size=512, workdir="runs/s")
    best, *others = dt.sweep(classifier, config, {"width": [64, 128, 256]})
    ```

    Args:
        task: The task function or its name.
        config: What the trials share. `monitor` names the score that ranks them.
        grid: For each task parameter or config field, a list of values. A random or Bayesian
            search also takes a `dist_train.Range`.
        params: Task parameters that the trials share.
        **how: `search`, `trials`, `prune`, `parallel`, `rank_by` and `retry_failed`, as in
            docs/sweeps.md.

    Returns:
        The trials, best first. Each has its `number`, `values`, `state` and `workdir`, and
        either `score`, `scores` and `best` or an `error`.
    """
    return _Sweep(task, config, grid, params or {}, plan.Search(**how)).run()


class _Sweep:
    def __init__(
        self,
        task: str | loading.TaskFunction,
        config: Config,
        space: Mapping[str, Any],
        params: Mapping[str, object],
        how: plan.Search,
    ) -> None:
        if not config.workdir:
            raise UsageError("A sweep needs a workdir, to hold its trials and results.")
        if hardware.worker_count() > 1:
            raise UsageError("A sweep runs on one host. Unset TF_CONFIG, and use parallel.")
        self._task, self._function = task, loading.load(task)
        self._config, self._params, self._how = config, params, how
        self._folder = Workdir(config.workdir)
        self._space = {name: self._checked(name, values) for name, values in space.items()}
        if not self._space:
            raise UsageError("There is nothing to sweep. Give --grid=name=1,2,3 or --space.")
        size = math.prod(map(len, self._space.values())) if how.search == "grid" else 0
        if size > plan.MOST_TRIALS:
            raise UsageError(
                f"The grid has {size:,} trials, and the limit is {plan.MOST_TRIALS:,}. Use fewer "
                "values, or search=random."
            )
        self._stored_space = plan.encode_space(self._space)
        if how.search != "grid" or how.prune:
            search.optuna()
        # Every value is tried against the config now, so that none fails hours from now.
        ends = {
            n: [v.low, v.high] if isinstance(v, plan.Range) else v for n, v in self._space.items()
        }
        first = {name: values[0] for name, values in ends.items()}
        configs = [self._settings(first | {n: v})[1] for n, values in ends.items() for v in values]
        self._most_cpus = max(config.cpu_devices or 0 for config in configs)
        if how.parallel > 1:
            loading.check(loading.reference(task))
            if parameters.is_opaque(
                parameters.encode([dict(params), self._stored_space])
            ) or not loading.is_plain(task):
                raise UsageError(
                    "Parallel trials need an importable task function and plain parameters."
                )

    def run(self) -> list[dict[str, Any]]:
        folder = self._folder
        folder.check_available("sweep", lambda: bool(sweep_files.stored_trials(folder)))
        description, abandoned = self._describe()
        with signals.deferred(), folder.locked():
            with storage_errors(folder.path):
                for trial in abandoned:
                    sweep_files.remove_untrained(folder, trial["number"])
                files.write_json(folder / "sweep.json", description)
            with folder.running(signals.stop_requested.set):
                if self._how.parallel > 1:
                    parallel.run(self._announced(), folder, self._config, self._how.parallel)
                else:
                    self._run_here()
                ranked = sweep_results.write(folder)
                folder.status = {"finished": True}
        if not self._config.quiet:
            console.say(
                sweep_results.table(ranked, self._config.monitor, self._how.rank_by), sys.stdout
            )
            console.say(f"Wrote results.csv and results.png to {folder.path}.")
        return [trial | {"values": self._values(trial)} for trial in ranked]

    def _checked(self, name: str, values: Any) -> Any:
        plan.config_field(self._function, name)
        if isinstance(values, plan.Range):
            if self._how.search == "grid":
                raise UsageError(f"{name} is a range, which needs search=random or bayesian.")
            return values
        if (
            isinstance(values, str | Mapping)
            or not hasattr(values, "__iter__")
            or not (listed := list(values))
        ):
            raise UsageError(f"The sweep needs a list of values for {name}, not {values!r}.")
        stored = [json.dumps(parameters.encode(value)) for value in listed]
        if len(set(stored)) < len(stored):
            raise UsageError(
                f"The values of {name} repeat, or cannot be told apart: {', '.join(stored)}."
            )
        return listed

    def _values(self, trial: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a stored trial's values as the caller gave them, objects included."""
        return {
            name: self._space[name][self._stored_space[name].index(value)]
            if parameters.is_opaque(value) and value in self._stored_space[name]
            else parameters.decode(value)
            for name, value in trial["values"].items()
        }

    def _settings(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], Config]:
        return plan.apply(self._function, values, self._params, self._config)

    def _describe(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Returns the sweep's record, and the trials to forget. Refuses to mix two studies."""
        now = {
            "format": FORMAT,
            "task": loading.reference(self._task),
            "params": parameters.encode(dict(self._params)),
            "config": dataclasses.asdict(self._config),
            "flags": program_flags.recorded(),
            "space": self._stored_space,
            "defaults": parameters.defaults(self._function),
            "search": dataclasses.asdict(self._how) | {"retry_failed": False},
        }
        known = sweep_files.stored_trials(self._folder)
        runs = [sweep_files.trial_workdir(self._folder, t["number"]).description() for t in known]
        # Until a trial has trained, whatever was wrong with the settings may be put right.
        if not any(runs) and not any(trial["state"] in ("finished", "pruned") for trial in known):
            return now, known
        if was := sweep_files.stored_sweep(self._folder.path):
            changes = parameters.differences(self._identity(was), self._identity(now))
            if was["format"] < FORMAT:  # Its trials cannot show what a flag does to them.
                changes += program_flags.differences(was["flags"], program_flags.recorded())
            if not changes and not self._config.allow_changes:
                self._check_edits(known)
        else:  # The record is lost, but each trial has its own.
            changes = [
                f"trial {trial['number']}: {change}"
                for trial, run in zip(known, runs, strict=True)
                for change in (self._changes_of(trial, run) if run else ())
            ]
        if changes:
            listed = "\n  ".join(changes[:10])
            raise UsageError(
                f"The sweep in {self._folder.path} was started differently:\n  "
                f"{listed}\nUse another workdir."
            )
        return now, []

    def _check_edits(self, known: Sequence[Mapping[str, Any]]) -> None:
        """Refuses code or data that are not those of the trials on record.

        An edit may reach only some of them, so each is built again and compared.
        """
        for trial in (each for each in known if each["state"] in ("finished", "pruned")):
            if self._how.parallel > 1:
                parallel.check(self._folder, trial)
            else:
                self._set_up_cpus()
                trials.check(self._task, *self._settings(self._values(trial)), trial)

    def _changes_of(self, trial: Mapping[str, Any], run: Mapping[str, Any]) -> list[str]:
        if trial["values"].keys() != self._space.keys():
            return [f"it sweeps {', '.join(trial['values'])}"]
        params, config = self._settings(self._values(trial))
        fixed = {n: v for n, v in dataclasses.asdict(config).items() if n not in _FREE_FIELDS}
        changes = parameters.differences(run["params"], parameters.encode(params))
        return changes + parameters.differences(run["config"], fixed)

    def _identity(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        fixed = {n: v for n, v in stored["config"].items() if n not in _FREE_FIELDS}
        # A grid may grow, since its trials do not depend on one another.
        space = sorted(stored["space"]) if self._how.search == "grid" else stored["space"]
        method = stored["search"]["search"]
        given = stored["space"].keys() | stored["params"].keys()
        fixed |= {
            f"the default of {name}": value
            for name, value in stored["defaults"].items()
            if name not in given
        }
        return fixed | {
            "task": loading.identity(stored["task"]),
            "params": stored["params"],
            "space": space,
            "search": method,
        }

    def _to_run(self) -> Iterator[dict[str, Any]]:
        """Yields the unfinished trials and then new ones, recording each before it starts."""
        how, known = self._how, sweep_files.stored_trials(self._folder)
        for trial in known:
            if trial["state"] not in plan.OVER or (how.retry_failed and trial["state"] == "failed"):
                sweep_files.store_trial(self._folder, trial := trial | {"state": "running"})
                yield trial
        taken = {json.dumps(trial["values"], sort_keys=True) for trial in known}
        fresh = (
            [v for v in plan.grid(self._stored_space) if json.dumps(v, sort_keys=True) not in taken]
            if not how.trials
            else []
        )
        count = how.trials - len(known) if how.trials else len(fresh)
        for number in itertools.islice(sweep_files.free_numbers(self._folder), max(0, count)):
            if how.trials:
                sign = hooks.sign(self._config.monitor, self._config.monitor_mode)
                values = search.suggest(
                    self._stored_space,
                    how.search,
                    self._config.seed,
                    [
                        sweep_results.by_choice(trial, how.rank_by)
                        for trial in sweep_files.stored_trials(self._folder)
                    ],
                    sign,
                )
            else:
                values = fresh.pop(0)
            sweep_files.store_trial(
                self._folder, trial := {"number": number, "values": values, "state": "running"}
            )
            yield trial

    def _announced(self) -> Iterator[dict[str, Any]]:
        for trial in self._to_run():
            if signals.stop_requested.is_set():
                return
            if not self._config.quiet:
                console.say(f"trial {trial['number']}: {sweep_results.label(trial)}")
            yield trial

    def _set_up_cpus(self) -> None:
        from dist_train.distribute import strategy

        if self._most_cpus:
            strategy.logical_cpus(self._most_cpus)

    def _run_here(self) -> None:
        from dist_train.compat import cleanup, shared_loads

        self._set_up_cpus()
        cleanup.collect()  # Earlier models could not be freed in the block.
        loads = shared_loads.SharedLoads()
        with runtime.collecting_only_new():
            for trial in self._announced():
                params, config = self._settings(self._values(trial))
                with loads.run():
                    trials.run(self._task, params, config, trial, self._how.prune)
        signals.raise_if_asked_to_stop()
