"""A fault at each storage operation in turn, through saves and prunes, loses no checkpoint."""

import errno
import itertools
import os

import numpy as np
import pytest

from dist_train.errors import StorageError
from dist_train.storage import checkpoint, checkpoint_writer, files, records
from dist_train.storage.workdir import Workdir

OPERATIONS = [
    *((os, name) for name in ("listdir", "replace", "remove", "fsync", "mkdir", "rmdir", "stat")),
    (checkpoint_writer, "_save_bundle"),
    (files, "chunks"),
]


class Killed(BaseException):
    """After it, no operation has any effect, as in a process that has gone."""


def save(workdir, steps, committed):
    writer = checkpoint_writer.Writer(workdir, keep=2)
    for step in steps:
        manifest = {"progress": {"best": {"checkpoint": "step-000000001"}}, "step": step}
        writer.save(writer.next_name(step), {"w": np.float32(step)}, manifest)
        writer.wait()
        committed.append(step)


@pytest.mark.parametrize("fault", [errno.EIO, errno.ENOSPC, errno.EACCES, "kill"])
def test_no_committed_checkpoint_is_lost(tmp_path, monkeypatch, fault):
    for position in itertools.count():
        workdir, committed, calls = Workdir(str(tmp_path / str(position))), [], itertools.count()
        save(workdir, [1, 2, 3], committed)

        def failing(real, position=position, calls=calls):
            def operation(*arguments, **options):
                number = next(calls)
                if fault == "kill" and number >= position:
                    raise Killed
                if number == position:
                    raise OSError(fault, os.strerror(fault))
                return real(*arguments, **options)

            return operation

        with monkeypatch.context() as patch:
            for owner, name in OPERATIONS:
                patch.setattr(owner, name, failing(getattr(owner, name)))
            with pytest.raises((Killed, StorageError, Done)):
                save(workdir, [4], committed)
                raise Done
        newest = checkpoint.latest(workdir)
        assert newest.tensors["w"] == newest.manifest["step"] >= committed[-1]
        assert not newest.damaged and checkpoint.choose(workdir, "best").tensors["w"] == 1
        save(workdir, [5, 6], committed)
        held = [name for name, inside in checkpoint.folders(workdir).items() if inside]
        assert held == [f"step-00000000{step}" for step in (1, 5, 6)], position
        if next(calls) <= position:
            break
    assert position > 20


class Done(Exception):
    pass


def test_a_checkpoint_that_cannot_be_read_is_not_called_damaged(tmp_path, monkeypatch):
    workdir = Workdir(str(tmp_path))
    save(workdir, [1, 2], [])
    chunks = files.chunks

    def forbidden(path):
        if path.endswith(checkpoint.INDEX):
            raise PermissionError(errno.EACCES, "Permission denied")
        return chunks(path)

    monkeypatch.setattr(files, "chunks", forbidden)
    with pytest.raises(StorageError, match="Get permission"):
        checkpoint.latest(workdir)


def test_tensors_of_another_step_are_refused(tmp_path):
    workdir = Workdir(str(tmp_path))
    save(workdir, [1, 2], [])
    first, second = sorted((tmp_path / "checkpoints").iterdir())
    for name in (checkpoint.INDEX, checkpoint.DATA):
        (second / name).write_bytes((first / name).read_bytes())
    assert checkpoint.latest(workdir).manifest["step"] == 1


def test_a_save_reads_no_more_with_many_checkpoints_than_with_few(tmp_path, monkeypatch):
    writer, calls = checkpoint_writer.Writer(Workdir(str(tmp_path)), keep=500), []
    for name in ("chunks", "listdir"):
        real = getattr(files, name)
        monkeypatch.setattr(files, name, lambda path, real=real: calls.append(path) or real(path))
    for step in range(30):
        calls.clear()
        writer.save(writer.next_name(step), {"w": np.float32(0)}, {"progress": {"best": None}})
        writer.wait()
    assert len(calls) == 1


def test_a_cut_line_a_foreign_line_and_segments(tmp_path):
    made = [{"step": step, "split": "train"} for step in range(6)]
    lines = [*map(records.as_line, made[:2]), b"[1]\n", b'{"step": 2, "spl']
    (tmp_path / records.METRICS).write_bytes(b"".join(lines))
    records.write_segment(str(tmp_path), 1, made[1:4])
    records.write_segment(str(tmp_path), 4, made[4:])
    assert records.read(str(tmp_path)) == made
    assert records.truncate(str(tmp_path), 5) == 5
    assert records.read(str(tmp_path)) == made[:5]
    assert b"[1]\n" in (tmp_path / records.METRICS).read_bytes()
    assert records.truncate(str(tmp_path), 9) == 5
