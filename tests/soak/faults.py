"""Injects a fault at each storage operation in turn, and checks that nothing is lost.

    tests/offline python tests/soak/faults.py [local] [gs] [frozen]

The work is a sweep that resumes one trial and starts another, and so saves and prunes too. A kill
leaves the store as it was before some operation, so those states are copied from one clean run.
Every distinct state that a fault leaves is then run to its end. With `frozen`, the model has
enough frozen weights to get a store of them.
"""

import contextlib
import errno
import gc
import io
import itertools
import json
import os
import pathlib
import re
import shutil
import sys
import tempfile
import threading

import dist_train as dt  # isort: skip
import keras
import numpy as np
import tqdm
from stand_ins import gcs

from dist_train.errors import Error
from dist_train.host import signals
from dist_train.storage import checkpoint, checkpoint_writer, sweep_files
from dist_train.storage.workdir import Workdir

stop_at = None


def task():
    def interrupt(runner, event):
        if event.step == stop_at:
            signals.stop_requested.set()

    x = np.arange(1, 5, dtype="float32")[:, None]
    model, optimizer = keras.layers.Dense(1, use_bias=False), keras.optimizers.SGD(0.01)
    if "frozen" in sys.argv:
        model.table = model.add_weight((2**18,), "ones", trainable=False, name="table")
    return dt.Task(
        model=model, optimizer=optimizer, loss="mse", train_data=(x, x), hooks=[interrupt]
    )


def sweep(store):
    saving = {"checkpoint_every": 1, "keep_checkpoints": 1, "log_every": 1}
    config = dt.Config(workdir=store.path, batch_size=2, jit_compile=False, quiet=True, **saving)
    with contextlib.redirect_stderr(io.StringIO()):
        dt.sweep(task, config, {"steps": [2, 1]})


def outcome(store):
    """Each trial's state, weights and losses."""
    folder, found = Workdir(store.path), []
    for trial in sweep_files.stored_trials(folder):
        own = sweep_files.trial_workdir(folder, trial["number"])
        tensors = {n: v.tobytes() for n, v in checkpoint.choose(own, "latest").tensors.items()}
        found.append((trial["state"], tensors, [(r["step"], r["loss"]) for r in own.records()]))
    return found


class Local:
    """A folder. Python's audit events show each use of it, and `before` may fail one."""

    def __init__(self, folder):
        self.path, self.before = f"{folder}/sweep", None
        self.faults = {"error": errno.EIO, "full disk": errno.ENOSPC}
        self._lock = threading.RLock()
        sys.addaudithook(self._heard)
        for owner, name in ((checkpoint_writer, "_save_bundle"), (os, "fsync")):
            setattr(owner, name, self._audited(getattr(owner, name)))

    def _audited(self, function):
        def call(*arguments):
            self._heard("os.write", [self.path])
            return function(*arguments)

        return call

    def _heard(self, event, arguments):
        uses_files = event == "open" or event.startswith("os.")
        if uses_files and arguments and str(arguments[0]).startswith(self.path):
            writes = event in ("os.write", "os.mkdir") or (
                event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            )
            with self._lock:
                before, self.before = self.before, None  # `state` is heard too.
                try:
                    fault = before and before(bool(writes))
                finally:
                    self.before = before
            if fault:
                raise OSError(fault, os.strerror(fault))

    def state(self):
        found = {}
        for path in pathlib.Path(self.path).rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                found[str(path)] = None if path.is_dir() else path.read_bytes()
        return found

    def set(self, state):
        shutil.rmtree(self.path)
        for name, content in state.items():
            os.makedirs(name if content is None else os.path.dirname(name), exist_ok=True)
            if content is not None:
                pathlib.Path(name).write_bytes(content)


class Cloud:
    """The emulator, with the client's own retries off so that every error reaches us."""

    def __init__(self, bucket):
        self.path, self.before, self._bucket = "gs://b/sweep", None, bucket
        self.faults = {"error": 503}  # A bucket cannot fill up. The tests cover lasting refusals.
        bucket.fault = lambda r: self.before and self.before(r.verb in ("write", "copy"))
        os.environ.update(bucket.environment, GCS_RETRY_CONFIG_MAX_RETRIES="0")

    def state(self):
        return dict(self._bucket.objects)

    def set(self, state):
        """Also lets enough time pass for a killed run's status to count as silent."""
        self._bucket.objects = {
            name: json.dumps(json.loads(content) | {"updated": 0}).encode()
            if name.endswith("status.json")
            else content
            for name, content in state.items()
        }


def signature(state):
    """Equal for states that differ only in times, random names and what nothing reads."""
    kept = (name for name in state if not re.search(r"tensorboard|status\.json|results\.", name))
    random = r"\w+\.partial|tempstate\d+|(?<=frozen-)\w+"
    return frozenset(
        (re.sub(random, "", name), len((state[name] or b"").splitlines())) for name in kept
    )


def newest_steps(state):
    """For each trial, the step of its newest committed checkpoint."""
    found = (re.search(r"trials/(\d+)/checkpoints/step-(\d+).*/manifest.json$", n) for n in state)
    return dict(sorted((match[1], int(match[2])) for match in found if match))


def try_all(store):
    global stop_at
    stop_at = 1
    with contextlib.suppress(dt.Interrupted):
        sweep(store)
    stop_at, start = None, store.state()
    operations = []
    store.before = lambda writes: operations.append((writes, store.state()))
    sweep(store)
    store.before = None
    expected, lost = outcome(store), []
    left = {signature(state): ("kill", state) for _, state in operations}
    for (_, earlier), (_, later) in itertools.pairwise(operations):
        lost += ["kill"] * _went_back(earlier, later)

    injected = len(operations)
    for kind, fault in store.faults.items():
        only_writes = kind == "full disk"
        count = sum(writes or not only_writes for writes, _ in operations)
        for position in tqdm.trange(count, desc=kind, mininterval=10):
            store.set(start)
            gc.collect()
            gc.freeze()  # Spares later collections a walk over what TensorFlow never frees.
            numbers, then = itertools.count(), []

            def before(writes, position=position, numbers=numbers, then=then, kind=kind, f=fault):
                if (writes or kind != "full disk") and next(numbers) == position:
                    then.append(store.state())
                return f if then and (writes if kind == "full disk" else _once(then)) else None

            store.before = before
            try:
                sweep(store)
            except Error:
                pass
            except Exception as error:
                lost.append(f"{kind} {position}: a traceback, {error!r}")
            store.before, injected = None, injected + 1
            lost += [f"{kind} {position}"] * _went_back((then or [start])[0], store.state())
            left.setdefault(signature(store.state()), (f"{kind} {position}", store.state()))

    for cause, state in left.values():
        store.set(state)
        try:
            sweep(store)
            lost += [f"{cause}: another result"] * (outcome(store) != expected)
        except Error as error:
            lost.append(f"{cause}: {error}")
    print(
        f"{store.path}: {len(operations)} operations, {injected} faults, {len(left)} distinct "
        f"states, {len(lost)} losses",
        *lost,
        sep="\n  ",
        flush=True,
    )
    return not lost


def _once(then):
    then.append(None)
    return len(then) == 2


def _went_back(earlier, later):
    after = newest_steps(later)
    return any(after.get(trial, -1) < step for trial, step in newest_steps(earlier).items())


def main():
    chosen, whole = {"local", "gs"} & set(sys.argv) or {"local", "gs"}, True
    if "gs" in chosen:
        with gcs.serving() as bucket:
            whole &= try_all(Cloud(bucket))
    if "local" in chosen:
        with tempfile.TemporaryDirectory() as folder:
            whole &= try_all(Local(folder))
    return not whole


if __name__ == "__main__":
    sys.exit(main())
