"""The commands that train a task or use what it learned."""

import collections
import dataclasses
import functools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dist_train import errors
from dist_train.cli import options, preparation, running
from dist_train.config import FIELDS, HARDWARE, Config
from dist_train.errors import UsageError
from dist_train.host import console, hardware, heartbeat, launcher, platforms, scripts, signals
from dist_train.settings import SettingKind
from dist_train.storage import files, sweep_files
from dist_train.storage.workdir import Workdir
from dist_train.sweeps.plan import Search
from dist_train.task import loading
from dist_train.task import params as parameters

_TASK = {
    "task": options.text("file.py:function, module:function or a recipe's name"),
    "set": options.Option("An argument of the task function, as name=value"),
}
_STORED = {
    "workdir": options.text("The run"),
    "checkpoint": options.text("latest, best or a step", "latest"),
    **_TASK,
}
_SCORING = (
    *HARDWARE,
    "batch_size",
    "accumulation_steps",
    "micro_batch_size",
    "precision",
    "jit_compile",
)
if TYPE_CHECKING:
    from dist_train.check.compiler import CompilerTarget

_SELFTEST_REPORT = "dist-train-selftest.txt"

TRAIN = _TASK | options.of_fields(Config)
RUN = options.of_fields(Config)
EVAL = _STORED | options.of_fields(Config, _SCORING)
EVAL["ema"] = options.switch("Use the optimizer's moving averages of the weights")
PREDICT = EVAL | {
    "to": options.text("A .npz, .csv or .jsonl file"),
    "keep": options.Option("A member of each example, such as its id, to write beside the outputs"),
    "eval_set": options.text("One of the task's eval_sets, or eval_data. Unset: its predict_data"),
}
EXPORT = _STORED | {
    "to": options.text("A .keras, .weights.h5 or .lora.h5 file, or a folder for a SavedModel"),
    "ema": options.switch("Write the optimizer's moving averages of the weights"),
    "part": options.text("Write this part of the model, such as generator"),
    "trainable_only": options.switch("Write only what was trained, such as LoRA's adapter"),
    "with_preprocessing": options.switch("Have a SavedModel take raw text or images"),
    "for_transformers": options.switch("Write a folder of safetensors, with LoRA merged"),
}
SWEEP = TRAIN | {
    "grid": options.Option("A parameter or config field and its values, as name=1,2,3"),
    "space": options.Option("A range to search, as name=LOW:HIGH or name=LOW:HIGH:log"),
    **options.of_fields(Search),
}
CHECK = TRAIN | {
    "target": options.text(
        "Compile for this TPU or GPU, such as v5e-8 or h100, instead of running here"
    ),
    "install_compiler": options.switch("Set up the target's compiler in an environment of its own"),
    "compile": options.Option("With --target: also run the compiler", SettingKind(bool), True),
}
SELFTEST = options.of_fields(Config, (*HARDWARE, "collective", "jit_compile")) | {
    "to": options.text("The report", _SELFTEST_REPORT)
}
REPORT = {
    "workdir": options.Option("The run or sweep. Several runs, or their parent, are compared"),
    "to": options.text("The page. Unset: report.html in the workdir"),
}


def train(given: dict[str, Any]) -> None:
    given = _on_platform(given)
    if platforms.cluster().other_role == platforms.EVALUATOR:
        from dist_train.cli import evaluating  # It loads NumPy.

        return evaluating.follow(given, {n: v for n, v in given.items() if n in _SCORING})
    preparation.start_worker()
    task, params, config = preparation.task_and_config(given, preparation.earlier_run(given))
    if not config.workdir and hardware.is_chief():
        console.say("There is no --workdir, so neither the model nor its records will be kept.")
    from dist_train.runner import Runner

    runner = Runner(task, config, params)
    signals.defer()
    runner.train()
    if (folder := platforms.model_folder()) and config.workdir and runner.is_chief:
        # In a process of its own, since this one's model belongs to the whole group.
        command = "-m", "dist_train", "export", f"--workdir={config.workdir}", f"--to={folder}"
        alone = platforms.environment_alone() | {"PYTHONPATH": os.pathsep.join(sys.path)}
        if subprocess.call([sys.executable, *command], env=alone):
            console.warn(f"the model is only in {config.workdir}. Use `dist-train export` on that")


def _on_platform(given: dict[str, Any]) -> dict[str, Any]:
    """Makes a managed platform's folder the default workdir."""
    folder = platforms.workdir()
    return {"workdir": folder} | given if folder else given


def run(given: dict[str, Any]) -> None:
    script, *arguments = script_of(given.pop("command"))
    given = _with_absolute_paths(_on_platform(given))
    config = Config(**given)
    if config.workdir:
        Workdir(config.workdir).check_writable()
    preparation.start_worker()
    preparation.choose_plugin(given)
    with launcher.handing_down(given):
        running.run(script, arguments, config)


def execute(given: dict[str, Any]) -> None:
    """Replaces this process with a program, whose runners and scopes then take `given`."""
    command = program_of(given.pop("command"))
    Config(**(given := _on_platform(given)))
    platforms.leave_if_unused()
    preparation.choose_plugin(given)
    os.environ[launcher.FLAGS_VARIABLE] = json.dumps(
        {"workdir": None} | _with_absolute_paths(given)
    )
    program = sys.executable if scripts.is_python(command[0]) else command[0]
    os.execvp(program, [program, *command[1:]])


def _with_absolute_paths(given: dict[str, Any]) -> dict[str, Any]:
    """Resolves the flags' paths in the current folder, which the user's program may leave."""
    paths = (name for name in ("workdir", "init_from") if given.get(name))
    return given | {name: files.absolute(given[name]) for name in paths}


def program_of(command: list[str]) -> list[str]:
    """Checks what follows `--`, and returns it with `python` before a bare script."""
    if not command:
        raise UsageError("End the line with the program: -- python app.py --its=flags")
    command = ["python", *command] if command[0].endswith(".py") else command
    if not scripts.is_python(command[0]) and not shutil.which(command[0]):
        raise UsageError(f"The program {command[0]} does not exist, or is not executable.")
    if scripts.is_python(command[0]) and not "".join(command[1:2]).startswith("-"):
        script_of(command)
    return command


def script_of(command: list[str]) -> list[str]:
    """Returns the script and its arguments, from what follows `--`."""
    if command and scripts.is_python(command[0]):
        command = command[1:]
    if not command or command[0].startswith("-"):
        raise UsageError(
            "End the line with the script: dist-train run ... -- script.py --its=flags"
        )
    if not os.path.isfile(command[0]):
        raise UsageError(f"The script {command[0]} does not exist. Check the path.")
    return command


def evaluate(given: dict[str, Any]) -> None:
    runner = preparation.open_run(
        given, {name: value for name, value in given.items() if name in _SCORING}
    )
    from dist_train.storage.records import finite

    scores = {"step": runner.step, **runner.evaluate(ema=given.get("ema", False))}
    if hardware.worker_index() == 0:
        print(json.dumps(finite(scores)))


def predict(given: dict[str, Any]) -> None:
    options.require(given, "to")
    from dist_train.storage import predictions

    predictions.check_name(given["to"])
    runner = preparation.open_run(
        given, {name: value for name, value in given.items() if name in _SCORING}
    )
    from dist_train.model.signatures import named_outputs

    task, name = runner.task, given.get("eval_set")
    sets = {
        n: v for n, v in {"eval_data": task.eval_data, **task.eval_sets}.items() if v is not None
    }
    if (name is None and task.predict_data is None) or (name and name not in sets):
        cause = f"The task has no set {name!r}" if name else "The task has no predict_data"
        raise UsageError(f"{cause}. Name a set with --eval_set. {errors.suggest(name or '', sets)}")
    keep = [member for listed in given.get("keep", ()) for member in listed.split(",")]
    parts = runner.predictions(sets.get(name), ema=given.get("ema", False), keep=keep)
    if runner.is_chief:
        count = predictions.write(
            given["to"], (part if keep else named_outputs(task.model, part) for part in parts)
        )
        console.say(f"Wrote {count:,} predictions of step {runner.step} to {given['to']}.")
    else:
        collections.deque(parts, maxlen=0)


def export(given: dict[str, Any]) -> None:
    options.require(given, "to")
    runner = preparation.open_run(given, {"cpu_devices": 1, "quiet": True})
    from dist_train.export import export as write

    how = given.keys() & {"ema", "part", "trainable_only", "with_preprocessing", "for_transformers"}
    write(runner, given["to"], **{name: given[name] for name in how})
    console.say(f"Wrote step {runner.step} to {given['to']}.")


def sweep(given: dict[str, Any]) -> int:
    from dist_train.sweeps import driver, plan

    options.require(given, "workdir")
    earlier = preparation.stored(given, sweep_files.stored_sweep)
    task, params, config = preparation.task_and_config(given, earlier)
    function = loading.load(task)
    space: dict[str, Any] = {}
    for name, values in options.pairs("grid", given.get("grid", ()), join=True).items():
        space[name] = [
            plan.parse_value(function, name, value) for value in parameters.split(values)
        ]
    for name, span in options.pairs("space", given.get("space", ())).items():
        if name in space:
            raise UsageError(f"{name} is in both --grid and --space. Keep one.")
        space[name] = plan.Range.parse(function, name, span)
    for name in space.keys() & options.pairs("set", given.get("set", ())).keys():
        raise UsageError(f"{name} is both swept and fixed by --set. Keep one.")
    search = {f.name: given[f.name] for f in dataclasses.fields(Search) if f.name in given}
    if earlier:
        params = parameters.revive(earlier["params"]) | params
        space, search = space or plan.decode_space(earlier["space"]), earlier["search"] | search
    trials = driver.sweep(task, config, space, params=params, **search)
    return errors.DONE if any(trial["state"] == "finished" for trial in trials) else errors.CRASHED


def check(given: dict[str, Any]) -> int:
    from dist_train.check import compiler

    target = compiler.CompilerTarget.parse(given["target"]) if "target" in given else None
    if given.get("install_compiler"):
        compiler.install(target.platform if target else "tpu")
        if "task" not in given and not given["command"]:
            return errors.DONE
    task: Any
    if command := given.pop("command"):
        task, params, config = _first_training(command, given, target)
    else:
        task, params, config = preparation.task_and_config(given, preparation.earlier_run(given))
    from dist_train.check import local, offline
    from dist_train.fitting.call import Unstarted
    from dist_train.loops import checking, steps

    config = dataclasses.replace(config, workdir=None, profile_steps=None, quiet=True)
    compiles = given.get("compile", True)
    if isinstance(task, steps.FirstCall):
        findings = checking.check(task, target)
    elif isinstance(task, Unstarted):
        if not target:
            raise UsageError("A call of fit can be checked only with a --target, such as v5e-8.")
        findings = offline.check_engine(task.engine, config, target, compiles)
    elif target:
        findings = offline.check(task, params, config, target, compiles)
    else:
        findings = local.check(task, params, config)
    return errors.CRASHED if findings.faults else errors.DONE


def _first_training(
    command: list[str], given: dict[str, Any], target: "CompilerTarget | None"
) -> tuple[object, Mapping[str, object], Config]:
    """Runs a bare script as `run` would, and a program after `python` as `exec` would."""
    from dist_train.check import program

    preparation.choose_plugin(given)
    flags = {name: value for name, value in given.items() if name in FIELDS}
    if not scripts.is_python((whole := program_of(command))[0]):
        raise UsageError(f"Only a Python program can be checked, and {whole[0]} is not one.")
    if whole == command:
        return program.first_training(lambda: scripts.run_as_main(whole[1:]), flags)
    flags.pop("workdir", None)
    if target and target.platform != "tpu":  # CPUs stand in, and must be there from the start.
        flags["cpu_devices"] = min(target.replicas, 8)
    start = functools.partial(running.run, command[0], command[1:], Config(**flags))
    return program.first_training(start, flags)


def selftest(given: dict[str, Any]) -> int:
    path = files.absolute(given.pop("to", _SELFTEST_REPORT))
    if not os.path.isdir(os.path.dirname(path)) or os.path.exists(path):
        raise UsageError(
            f"The report cannot go to {path}. Give --to a new file in an existing folder."
        )
    preparation.choose_plugin(given)
    heartbeat.start()
    from dist_train.selftest import driver

    findings = driver.run(Config(**given, quiet=True))
    if hardware.worker_index() == 0:
        files.write(path, "\n".join([*findings.lines, ""]).encode())
        console.say(f"Wrote {path}.")
    return errors.CRASHED if findings.faults else errors.DONE


def report(given: dict[str, Any]) -> None:
    from dist_train.report import html as reports

    options.require(given, "workdir")
    print(reports.write(given["workdir"], given.get("to")))
