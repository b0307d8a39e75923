"""What a run shows as it goes: a progress bar, metrics.jsonl and TensorBoard events."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
from tqdm import tqdm

from dist_train import console, files
from dist_train.workdir import METRICS, Workdir, storage_errors

_PLACE = ("step", "epoch", "split", "time")
_LINE_SECONDS = 30


def scores(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in _PLACE}


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as null."""
    if isinstance(value, dict):
        return {name: finite(member) for name, member in value.items()}
    if isinstance(value, list):
        return [finite(member) for member in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Display:
    """A progress bar on a terminal, and plain lines elsewhere."""

    def __init__(self, step: int, last_step: int | None, quiet: bool) -> None:
        self._quiet = quiet
        self._last_step = last_step
        self._on_terminal = sys.stderr.isatty()
        self._shown = time.monotonic()
        self._pace = ""
        self._bar = tqdm(
            initial=step,
            total=last_step,
            disable=quiet or not self._on_terminal,
            bar_format="{percentage:3.0f}%|{bar}| {n}/{total} {desc}"
            if last_step
            else "step {n} {desc}",
            dynamic_ncols=True,
            leave=False,
        )

    def advance(
        self, step: int, loss: float, examples_per_second: float, updates_per_second: float
    ) -> None:
        self._pace = f"{examples_per_second:,.0f} examples/s"
        if self._last_step and step < self._last_step:
            self._pace += (
                f", {tqdm.format_interval((self._last_step - step) / updates_per_second)} left"
            )
        self._bar.set_description_str(f"loss {loss:.4g}, {self._pace}", refresh=False)
        self._bar.update(step - self._bar.n)
        if not self._on_terminal and time.monotonic() - self._shown > _LINE_SECONDS:
            self._line(step, f"train  loss {loss:.4g}  {self._pace}")

    def record(self, record: Mapping[str, Any]) -> None:
        shown = {n: v for n, v in scores(record).items() if isinstance(v, float | int)}
        shown.pop("examples_per_second", None)
        text = "  ".join(f"{name} {value:.4g}" for name, value in shown.items())
        if record["split"] == "eval":
            self._line(record["step"], f"eval   {text}")
        elif not self._on_terminal:
            self._line(record["step"], f"train  {text}  {self._pace}")

    def say(self, message: str) -> None:
        if not self._quiet:
            console.say(message)

    def close(self) -> None:
        self._bar.close()

    def _line(self, step: int, text: str) -> None:
        self._shown = time.monotonic()
        self.say(f"step {step}{f'/{self._last_step}' if self._last_step else ''}  {text}")


class Log:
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


class Meter:
    """Times the compiled loop: its speed since the last record, and its wait for input."""

    def __init__(self) -> None:
        self._examples = self._seconds = 0.0
        self._watched = self._waited = 0.0
        self._warned = False

    def add(self, examples: float, seconds: float, waited: float) -> None:
        self._examples += examples
        self._seconds += seconds
        self._watched += seconds
        self._waited += waited
        if self._watched > 5:
            share, self._watched, self._waited = self._waited / self._watched, 0.0, 0.0
            if share > 0.3 and not self._warned:
                self._warned = True
                console.warn(
                    f"the devices spend {share:.0%} of their time waiting for input. Cache the "
                    "data, map it in parallel, or move preprocessing into the model."
                )

    def take(self) -> dict[str, float]:
        speed = (
            {"examples_per_second": round(self._examples / self._seconds, 1)}
            if self._seconds
            else {}
        )
        self._examples = self._seconds = 0.0
        return speed
