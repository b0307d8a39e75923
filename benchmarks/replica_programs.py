"""Runs dist_train's GPU programs on a host that has JAX and no TensorFlow.

    python benchmarks/replica_programs.py export FOLDER    # Where dist_train is installed.
    python benchmarks/replica_programs.py run FOLDER       # On the GPU host.

`export` writes what one GPU replica compiles for each workload, with the losses that dist_train
reaches on a CPU. `run` executes the programs on JAX's default device and compares the losses. It
then times them beside the same model in JAX, and in PyTorch if that is installed.
"""

import argparse
import importlib.util
import json
import pathlib
import re
import runpy
import statistics
import sys
import time

import numpy as np
import workloads

COMPARED_UPDATES = 4
TOLERANCE = 5e-3  # GPUs multiply float32 matrices in TensorFloat-32.
COMPILER = pathlib.Path(__file__).parents[1] / "dist_train/compat/jax_compiler.py"


def export(workload, folder):
    from peers import ours

    from dist_train.check import compiler, tracing
    from dist_train.compat import xla
    from dist_train.compat.programs import Program
    from dist_train.runner import Runner
    from dist_train.storage.progress import Cursor

    config = ours.config(workload, cpu_devices=1, jit_compile=False, log_every=1)
    records = Runner(lambda: ours.task(workload), config).train(COMPARED_UPDATES)
    engine = tracing.build(lambda: ours.task(workload), {}, config, compiler.Target.parse("h100"))
    with xla.recording() as functions:
        engine.prepare(Cursor())
    clock = engine.train_loop.steps[0].context.clock
    clock.start(0, 2**40)
    state, programs = {}, []
    for function in functions:
        variables = {id(variable.handle): variable for variable in function.variables}
        names = [f"v{key}" for key in map(id, function.captured_inputs)]
        state |= {f"v{key}": variable.numpy() for key, variable in variables.items()}
        programs.append({"text": Program.of_function(function).lower(), "variables": names})
    np.savez(folder / f"{workload.name}.npz", **state)
    about = {"programs": programs, "losses": [record["loss"] for record in records]}
    (folder / f"{workload.name}.json").write_text(json.dumps(about))


def exported(workload, folder, batches):
    """Returns a function that makes the next update, and returns a function to read its loss."""
    import jax

    load = runpy.run_path(str(COMPILER))["load"]
    state = dict(jax.device_put(dict(np.load(folder / f"{workload.name}.npz"))))

    def callable_of(program):
        executable, names = load(program["text"], jax.devices()[:1]), program["variables"]
        written = [int(n) for n in re.findall(r"parameter_number = (\d+)", program["text"])]

        def call(*values):
            results = executable.execute([*values, *map(state.get, names)])
            own = len(results) - len(written)
            state.update(zip((names[n - len(values)] for n in written), results[own:], strict=True))
            return results[:own]

        return call

    about = json.loads((folder / f"{workload.name}.json").read_text())
    accumulate, apply = map(callable_of, about["programs"])
    more, step, replica, is_first = jax.device_put(
        (np.float32(1), np.int64(0), np.int32(0), np.True_)
    )

    def update(number):
        # The step and the replica only seed random draws, which these models do not make.
        (stats,) = apply(*accumulate(*batches[number], more, step, replica), is_first)
        return lambda: float(np.divide(*np.asarray(stats)[-2:]))

    return update, about["losses"]


def run(workload, folder, rounds):
    import jax
    from peers import plain_jax

    shape = (-1, workload.micro_batches, workload.micro_batch)
    stacked = [array.reshape(*shape, *array.shape[1:]) for array in workload.data()]
    batches = jax.device_put(list(zip(*stacked, strict=True)))
    with jax.enable_x64():  # Step counts are int64, and int32 data reaches a GPU as int64.
        wide = [array.astype("int64") if array.dtype == np.int32 else array for array in stacked]
        own = jax.device_put(list(zip(*wide, strict=True)))
        update, expected = exported(workload, folder, own)
    contestants = {"dist_train": update, "JAX": plain_jax.updater(workload, batches)}
    if importlib.util.find_spec("torch"):
        from peers import plain_torch

        contestants["PyTorch"] = plain_torch.updater(workload, stacked)
    gaps = {}
    for name, update in contestants.items():
        losses = [update(number)() for number in range(COMPARED_UPDATES)]
        gaps[name] = np.abs(np.divide(losses, expected) - 1).max()
    times = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, update in contestants.items():
            began = time.perf_counter()
            [update(number) for number in range(workload.updates)][-1]()
            times[name].append((time.perf_counter() - began) / workload.updates)
    for name, own in times.items():
        device, milliseconds = jax.devices()[0].device_kind, 1e3 * statistics.median(own)
        print(f"| {workload.name} | {name} | {device} | {milliseconds:.3g} ms | {gaps[name]:.1e} |")
    return max(gaps.values()) < TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["export", "run"])
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--workloads", nargs="+", default=["cnn", "transformer"])
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    chosen = [workloads.WORKLOADS[name] for name in given.workloads]
    if given.action == "export":
        given.folder.mkdir(parents=True, exist_ok=True)
        for workload in chosen:
            export(workload, given.folder)
        return
    print("| Workload | Contestant | Device | Per update | Losses' gap from the CPU's |")
    agreed = [run(workload, given.folder, given.rounds) for workload in chosen]
    if not all(agreed):
        sys.exit("The losses differ from the CPU's.")


if __name__ == "__main__":
    main()
