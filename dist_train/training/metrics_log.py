"""Writes a run's records to metrics.jsonl and TensorBoard."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from dist_train.storage import files
from dist_train.storage.records import finite, scores
from dist_train.storage.workdir import METRICS, Workdir, storage_errors


class MetricsLog:
    """Writes records to a workdir, starting after the first `records` that it holds."""

    def __init__(self, workdir: Workdir, records: int) -> None:
        self._workdir = workdir
        self._writers: dict[str, Any] = {}
        # Records made after the checkpoint are about to be made again.
        with storage_errors(workdir.path), contextlib.suppress(FileNotFoundError):
            lines = files.read(workdir / METRICS).splitlines(keepends=True)
            if len(lines) > records:
                files.write(workdir / METRICS, b"".join(lines[:records]))

    def record(self, record: dict[str, Any]) -> None:
        self._workdir.add_line(METRICS, finite(record))
        split = record["split"]
        with self._tensorboard():
            if split not in self._writers:
                self._writers[split] = tf.summary.create_file_writer(
                    self._workdir / f"tensorboard/{split}"
                )
            with self._writers[split].as_default(record["step"]):
                for name, value in scores(record).items():
                    if isinstance(value, float | int):
                        tf.summary.scalar(name, value)
            self._writers[split].flush()

    def close(self) -> None:
        while self._writers:
            with contextlib.suppress(tf.errors.OpError):  # Every record was flushed already.
                self._writers.popitem()[1].close()

    @contextlib.contextmanager
    def _tensorboard(self) -> Iterator[None]:
        with storage_errors(self._workdir.path), tf.device("/CPU:0"):
            try:
                yield
            except tf.errors.OpError as error:
                raise OSError(error.message) from None
