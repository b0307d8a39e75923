"""Checkpoints: TensorFlow's tensor bundle, and a manifest that is written last to commit it."""

import concurrent.futures
import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from dist_train.errors import UsageError
from dist_train.host import console
from dist_train.storage import files
from dist_train.storage.workdir import FORMAT, METRICS, Workdir, check_format, storage_errors

_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")
_MANIFEST = "manifest.json"
_DAMAGED = "DAMAGED"


class DamagedError(Exception):
    """A checkpoint is not what was written."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: str
    manifest: dict[str, Any]
    tensors: dict[str, np.ndarray]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def order(name: str) -> tuple[int, int]:
    """A checkpoint's step, and its rank among those saved at that step."""
    match = _NAME.fullmatch(name)
    assert match
    return int(match[1]), int(match[2] or 0)


def _all_names(workdir: Workdir) -> list[str]:
    return sorted(filter(_NAME.fullmatch, files.listdir(workdir / "checkpoints")), key=order)


def names(workdir: Workdir) -> list[str]:
    """The committed checkpoints that are not known to be damaged, oldest first."""
    listed = {name: files.listdir(workdir / f"checkpoints/{name}") for name in _all_names(workdir)}
    return [
        name for name, inside in listed.items() if _MANIFEST in inside and _DAMAGED not in inside
    ]


def _digest(manifest: Mapping[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _read_manifest(path: str) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(files.read(files.join(path, _MANIFEST)))
        check_format(manifest, path)
        if manifest["sha256"] != _digest(manifest):
            raise DamagedError("its manifest does not match its checksum")
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
        raise DamagedError(f"its manifest is unreadable: {error}") from None
    return manifest


def read(path: str) -> Checkpoint:
    """Loads one checkpoint. TensorFlow checks each tensor against its CRC as it reads."""
    import tensorflow as tf

    manifest = _read_manifest(path)
    try:
        reader = tf.train.load_checkpoint(files.join(path, "tensors"))
        tensors = {name: np.asarray(reader.get_tensor(name)) for name in manifest["tensors"]}
    except (tf.errors.UnavailableError, tf.errors.PermissionDeniedError):
        raise
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        raise DamagedError(str(error).splitlines()[0]) from None
    return Checkpoint(path, manifest, tensors)


def latest(workdir: Workdir, set_aside: bool = False) -> Checkpoint | None:
    """The newest whole checkpoint. With `set_aside`, damaged ones are marked and left out."""
    damaged = []
    committed = names(workdir)
    for name in reversed(_all_names(workdir)):
        path = workdir / f"checkpoints/{name}"
        if name not in committed:
            if set_aside and not files.exists(files.join(path, _DAMAGED)):
                console.warn(f"checkpoint {name} is half-written, so the one before it is used")
            continue
        try:
            found = read(path)
        except DamagedError as error:
            console.warn(f"checkpoint {name} is damaged ({error}), so the one before it is used")
            damaged.append(path)
            continue
        for path in damaged if set_aside else ():
            files.write(files.join(path, _DAMAGED), b"")
        return found
    if damaged:
        raise UsageError(
            f"Every checkpoint in {workdir.path} is damaged. Restore one from a copy, or delete "
            "the checkpoints folder to start again."
        )
    return None


def choose(workdir: Workdir, which: str) -> Checkpoint:
    """The `latest` or `best` checkpoint, or one by step or name."""
    available = names(workdir)
    if which not in ("latest", "best"):
        name = [n for n in available if which in (n, str(order(n)[0]))][-1:]
    elif (newest := latest(workdir)) is None:
        raise UsageError(f"{workdir.path} has no checkpoint yet. Train first, or check the path.")
    elif which == "latest":
        return newest
    elif best := newest.manifest["progress"]["best"]:
        name = [best["checkpoint"]]
    else:
        raise UsageError(
            "The run has no best checkpoint, since it was never evaluated. Use latest."
        )
    if not name:
        raise UsageError(
            f"No checkpoint is named {which!r}. Choose latest, best or one of {available}."
        )
    try:
        return read(workdir / f"checkpoints/{name[0]}")
    except DamagedError as error:
        raise UsageError(f"Checkpoint {name[0]} is damaged ({error}). Choose another.") from None


def find(path: str) -> Checkpoint:
    """The checkpoint at `path`, or the latest in the workdir at `path`."""
    parent, _, name = files.absolute(path).rpartition("/checkpoints/")
    if _NAME.fullmatch(name):
        return choose(Workdir(parent), name)
    return choose(Workdir(path), "latest")


class Writer:
    """Writes checkpoints on a thread of its own, one at a time, and prunes old ones."""

    def __init__(self, workdir: Workdir, keep: int) -> None:
        self._workdir = workdir
        self._keep = keep
        self._saving: concurrent.futures.Future[None] | None = None

    def next_name(self, step: int) -> str:
        """A new name. A step can be saved twice, and the first save must outlive the second's."""
        self.wait()
        taken = [rank for at, rank in map(order, _all_names(self._workdir)) if at == step]
        return f"step-{step:09d}" + (f".{max(taken) + 1}" if taken else "")

    def save(self, name: str, tensors: Mapping[str, Any], manifest: Mapping[str, Any]) -> None:
        """Starts a save, after the one before has ended. The arguments must not change."""
        self.wait()
        pool = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._saving = pool.submit(self._write, name, tensors, manifest)
        pool.shutdown(wait=False)

    def wait(self) -> None:
        """Waits for the save in flight, and raises its error."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def poll(self) -> None:
        """Raises the last save's error as soon as there is one."""
        if self._saving and self._saving.done():
            self.wait()

    def _write(self, name: str, tensors: Mapping[str, Any], manifest: Mapping[str, Any]) -> None:
        path = self._workdir / f"checkpoints/{name}"
        whole = {"format": FORMAT, **manifest, "tensors": list(tensors)}
        with storage_errors(self._workdir.path):
            try:
                files.makedirs(path)
                _save_bundle(files.join(path, "tensors"), tensors)
                # The records that this checkpoint counts must be as lasting as it is.
                written = [files.join(path, file) for file in files.listdir(path)]
                for file in [*written, self._workdir / "checkpoints", self._workdir / METRICS]:
                    if files.exists(file):
                        files.sync(file)
                files.write_json(files.join(path, _MANIFEST), whole | {"sha256": _digest(whole)})
            except OSError:
                files.remove_tree(path)
                raise
            self._prune()

    def _prune(self) -> None:
        by_step = {order(name)[0]: name for name in names(self._workdir)}
        kept = set(list(by_step.values())[-self._keep :])
        # Each kept checkpoint's best stays too, in case the run has to fall back to it.
        for name in list(kept):
            try:
                best = _read_manifest(self._workdir / f"checkpoints/{name}")["progress"]["best"]
            except DamagedError:
                continue
            kept |= {best["checkpoint"]} if best else set()
        for name in set(_all_names(self._workdir)) - kept:
            path = self._workdir / f"checkpoints/{name}"
            if not files.exists(files.join(path, _DAMAGED)):
                files.remove(files.join(path, _MANIFEST))
                files.remove_tree(path)


def _save_bundle(prefix: str, tensors: Mapping[str, Any]) -> None:
    import tensorflow as tf

    try:
        with tf.device("/CPU:0"):
            tf.raw_ops.SaveV2(
                prefix=prefix,
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=[tf.convert_to_tensor(value) for value in tensors.values()],
            )
    except tf.errors.OpError as error:
        raise OSError(re.sub(r"\{\{.*?\}\} |\s*\[Op:.*", "", error.message)) from None
