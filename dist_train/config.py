"""The settings of a run. The command line's flags are generated from this class."""

import dataclasses
import numbers
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from dist_train.errors import UsageError, suggest

_Function = TypeVar("_Function", bound=Callable[..., Any])
TRUTH = {"true": True, "on": True, "yes": True, "1": True}
TRUTH |= {"false": False, "off": False, "no": False, "0": False}


@dataclasses.dataclass(frozen=True)
class Kind:
    """What a setting accepts: values of one type, some words, or both."""

    holds: type | None = None
    least: float = 1
    most: float = 2**62
    words: tuple[str, ...] = ()
    optional: bool = False
    pattern: str = ".+"

    def describe(self) -> str:
        plain = {
            int: f"a whole number from {self.least:g} up",
            float: f"a number from {self.least:g} up",
            bool: "true, false",
            str: "text",
        }
        return ", ".join([*([plain[self.holds]] if self.holds else []), *self.words])

    def check(self, name: str, value: Any) -> Any:
        """Returns the value in its plain Python form, or raises `UsageError`."""
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if (value is None and self.optional) or (isinstance(value, str) and value in self.words):
            return value
        if self.holds is bool and isinstance(value, bool | str) and str(value).lower() in TRUTH:
            return TRUTH[str(value).lower()]
        if self.holds is str and isinstance(value, str):
            if re.fullmatch(self.pattern, value, re.DOTALL):
                return value
        elif self.holds in (int, float) and not isinstance(value, bool):
            family = numbers.Integral if self.holds is int else numbers.Real
            number: Any = value
            if isinstance(value, family) and self.holds is int and number > self.most:
                raise UsageError(f"{name}={value!r} is too large. The limit is {self.most:,}.")
            if isinstance(value, family) and number >= self.least:
                return self.holds(number)
        raise UsageError(f"{name}={value!r} is not valid. It takes: {self.describe()}.")

    def parse(self, name: str, text: str) -> Any:
        """Reads a value as it is typed in a flag."""
        if self.optional and text.lower() in ("", "none"):
            return None
        value: Any = text
        if self.holds in (int, float) and text not in self.words:
            try:
                number = float(text)
                value = int(number) if number.is_integer() else number
                value = int(text) if text.isdigit() else value
            except ValueError:
                pass
        return self.check(name, value)


def setting(default: Any, help: str, holds: type | None = None, **kind: Any) -> Any:
    """Declares a dataclass field that is checked, and that becomes a flag."""
    about = {"help": help, "kind": Kind(holds, optional=default is None, **kind)}
    return dataclasses.field(default=default, metadata=about)


def check_settings(settings: Any) -> None:
    """Checks and normalises every `setting` of a frozen dataclass."""
    for field in dataclasses.fields(settings):
        if "kind" in field.metadata:
            try:
                value = field.metadata["kind"].check(field.name, getattr(settings, field.name))
            except UsageError as error:
                raise UsageError(f"{error} ({field.metadata['help']})") from None
            object.__setattr__(settings, field.name, value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """How to train a task. docs/configuration.md describes every field."""

    batch_size: int | None = setting(
        None,
        "Examples per update, over all devices. Unset: the data is batched already",
        int,
        most=2**26,
    )
    accumulation_steps: int | str = setting(
        1,
        "Micro-batches per update; auto finds what fits in memory",
        int,
        words=("auto",),
        most=2**20,
    )
    micro_batch_size: int | None = setting(
        None, "Instead of accumulation_steps: the most examples a replica takes at once", int
    )
    steps: int | None = setting(None, "End after this many updates", int, least=0)
    epochs: int | None = setting(None, "End after this many passes over the data", int, least=0)
    steps_per_epoch: int | None = setting(
        None, "End an epoch after this many updates, and go on in the data", int
    )
    shuffle: bool = setting(True, "Reshuffle unbatched data every epoch", bool)
    seed: int = setting(0, "The seed of all randomness", int, least=0)

    strategy: str = setting(
        "auto",
        "How to distribute",
        words=("auto", "one_device", "mirrored", "multi_worker", "tpu"),
    )
    tpu: str | None = setting(None, "The TPU's name, or local", str)
    cpu_devices: int | None = setting(
        None, "Train on this many logical CPU replicas", int, most=1024
    )
    gpus: str | None = setting(
        None, "The GPUs to use, as in 0,2. Unset: all", str, pattern=r"\d+(,\d+)*"
    )
    collective: str = setting(
        "auto", "How GPUs reduce; auto is nccl", words=("auto", "nccl", "ring", "hierarchical")
    )
    pack_megabytes: float | str = setting(
        "auto",
        "Gradients share reduce buffers of about this size; auto is 25 on GPUs, else 1",
        float,
        least=0,
        words=("auto",),
    )
    reduce_dtype: str = setting(
        "float32", "The type gradients travel in", words=("float32", "bfloat16", "float16")
    )
    shard_optimizer: bool = setting(
        False, "Divide the optimizer's state and work among the replicas", bool
    )
    precision: str = setting(
        "float32", "The Keras dtype policy", words=("float32", "mixed_bfloat16", "mixed_float16")
    )
    batch_norm: str = setting(
        "synchronized",
        "Whether batch norm sees a micro-batch on all replicas, or on its own, which is faster",
        words=("synchronized", "local"),
    )
    jit_compile: bool | str = setting("auto", "Compile with XLA", bool, words=("auto",))
    steps_per_loop: int | str = setting(
        "auto", "The most updates per call of the compiled loop", int, words=("auto",)
    )

    workdir: str | None = setting(None, "Where the run lives. Unset: nothing is written", str)
    log_every: int = setting(100, "Updates between training records", int)
    eval_every: int | None = setting(None, "Updates between evaluations. Unset: each epoch", int)
    checkpoint_every: int | None = setting(None, "Updates between checkpoints", int)
    checkpoint_seconds: float = setting(
        300.0, "The most seconds between checkpoints", float, least=0
    )
    keep_checkpoints: int = setting(3, "Recent checkpoints to keep, besides the best", int)
    monitor: str = setting("loss", "The evaluation score that defines the best", str)
    monitor_mode: str = setting(
        "auto", "Whether a low or a high score is better", words=("auto", "min", "max")
    )
    patience: int | None = setting(None, "Stop after this many evaluations with no gain", int)
    max_nonfinite: int = setting(5, "Non-finite updates in a row that end the run", int)
    init_from: str | None = setting(None, "Start from this workdir's or checkpoint's weights", str)
    allow_changes: bool = setting(
        False, "Resume even if the task, parameters, seed or batch size differ", bool
    )
    profile_steps: str | None = setting(
        None, "Profile from one step to another, as in 10,20", str, pattern=r"\d+,\d+"
    )
    self_check: bool = setting(
        True, "Show that the model, losses and metrics survive cutting a batch", bool
    )
    fallback: bool = setting(
        True, "Train on one device what cannot be cut, instead of refusing it", bool
    )
    trackers: str | None = setting(
        None,
        "Where records also go: mlflow, wandb, or mlflow,wandb",
        str,
        pattern=r"\s*(mlflow|wandb)(\s*,\s*(mlflow|wandb))?\s*",
    )
    quiet: bool = setting(False, "Print warnings only", bool)

    def __post_init__(self) -> None:
        if isinstance(self.trackers, list | tuple | set):
            object.__setattr__(self, "trackers", ",".join(map(str, self.trackers)) or None)
        check_settings(self)
        if self.seed >= 2**32:
            raise UsageError(f"seed={self.seed} is too large. Use one below 2**32.")
        if self.micro_batch_size and self.accumulation_steps != 1:
            raise UsageError("Set accumulation_steps or micro_batch_size, not both.")
        hardware = [name for name in ("tpu", "cpu_devices", "gpus") if getattr(self, name)]
        if len(hardware) > 1:
            raise UsageError(f"{' and '.join(hardware)} name different hardware. Set only one.")
        if hardware and self.strategy != "auto" and (self.strategy == "tpu") != bool(self.tpu):
            raise UsageError(f"strategy={self.strategy} cannot use {hardware[0]}. Unset one.")
        if self.profile_window and self.profile_window[0] >= self.profile_window[1]:
            raise UsageError("profile_steps is a first step and a later one, as in 10,20.")

    def check_batch_size(self) -> None:
        """Refuses settings that need a `batch_size` if there is none.

        This applies to tasks alone, since `dist_train.fit` learns its batch size from the call.
        """
        if self.batch_size is None and (self.micro_batch_size or self.accumulation_steps == "auto"):
            raise UsageError(
                "micro_batch_size and accumulation_steps=auto divide up a batch_size, and none "
                "is set. Set batch_size, or give accumulation_steps a number for batched data."
            )

    @property
    def profile_window(self) -> tuple[int, ...]:
        return tuple(map(int, self.profile_steps.split(","))) if self.profile_steps else ()


FIELDS = {field.name: field for field in dataclasses.fields(Config)}
HARDWARE = ("strategy", "tpu", "cpu_devices", "gpus")
_ALTERNATIVES = (("steps", "epochs"), ("accumulation_steps", "micro_batch_size"), HARDWARE)


def merge(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Lays settings over others. Giving `steps` displaces `epochs`, and so on."""
    displaced = {name for names in _ALTERNATIVES if given.keys() & set(names) for name in names}
    return {name: value for name, value in base.items() if name not in displaced} | dict(given)


def defaults(**settings: Any) -> Callable[[_Function], _Function]:
    """Gives a task function the settings that the command line uses when no flag says."""
    for name in settings.keys() - FIELDS.keys():
        raise UsageError(f"{name!r} is not a Config field. {suggest(name, FIELDS)}")

    def attach(function: _Function) -> _Function:
        function.config_defaults = settings  # type: ignore[attr-defined]
        return function

    return attach
