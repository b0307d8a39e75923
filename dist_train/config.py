"""The settings of a run. The command line's flags are generated from this class."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

from absl import flags

from dist_train import runtime
from dist_train.errors import UsageError, suggest
from dist_train.host import hardware, launcher, program_flags
from dist_train.settings import as_flag, check_settings, setting

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """How to train a task. docs/configuration.md describes every field.

    ```python
    config = dt.Config(batch_size=512, accumulation_steps=4, epochs=3, workdir="runs/a")
    ```
    """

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
    shard_weights: bool = setting(
        False, "Divide large weights, their gradients and the optimizer among the replicas", bool
    )
    recompute: bool | str = setting(
        False,
        "Recompute activations in the backward pass; text names the layers that are the blocks",
        bool,
        or_text=True,
    )
    trim_padding: bool | str = setting(
        "auto",
        "Skip the padding of sequences; auto does so where it is exact",
        bool,
        words=("auto",),
    )
    cache_frozen: bool = setting(
        True, "Compute the outputs of a model's frozen first part once for each example", bool
    )
    cache_megabytes: float | str = setting(
        "auto",
        "The limit of that cache; auto is 2,048, or an eighth of the host's memory if that is less",
        float,
        words=("auto",),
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
    disable_rewrites: str | None = setting(
        None, "Optimizations to switch off, as in flat_products,host_copies", str
    )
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
    init_from: str | None = setting(
        None, "Start from the weights of a workdir, a checkpoint or a Keras file", str
    )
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
    run_eagerly: bool = setting(False, "Run a task's step eagerly on one device, to debug it", bool)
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
        named = [name for name in ("tpu", "cpu_devices", "gpus") if getattr(self, name)]
        if len(named) > 1:
            raise UsageError(f"{' and '.join(named)} name different hardware. Set only one.")
        if named and self.strategy != "auto" and (self.strategy == "tpu") != bool(self.tpu):
            raise UsageError(f"strategy={self.strategy} cannot use {named[0]}. Unset one.")
        if self.profile_window and self.profile_window[0] >= self.profile_window[1]:
            raise UsageError("profile_steps is a first step and a later one, as in 10,20.")

    @classmethod
    def from_flags(cls, **overrides: Any) -> Self:
        """Builds a config from the absl flags that are named like its fields.

        Those are the flags of `define_flags`, and any that the program has defined itself. From
        here on, the program's other flags are recorded with a run and compared on a resume, and
        an error of ours ends the program with the exit code that `dist-train` would give.

        Args:
            **overrides: Fields to set whatever the flags say.
        """
        launcher.use_exit_codes()
        program_flags.record_all_but(FIELDS)
        _check_names(overrides)
        if not flags.FLAGS.is_parsed():
            raise UsageError(
                "The flags are not parsed yet. Call from_flags in main, under app.run."
            )
        defined = [flags.FLAGS[name] for name in FIELDS if name in flags.FLAGS]
        defined = [flag for flag in defined if flag.value is not None or flag.present]
        unchanged = {flag.name: flag.value for flag in defined if flag.using_default_value}
        given = {flag.name: flag.value for flag in defined if flag.name not in unchanged}
        config = cls(**merge(merge(unchanged, given), overrides))
        if tpu := config.tpu or ("local" if config.strategy == "tpu" else None):
            runtime.prepare_for_tpu_in_time(tpu)
        return config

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
    def cache_bytes(self) -> int:
        """Returns the limit of `cache_frozen`, or 0 if that is off."""
        if not self.cache_frozen:
            return 0
        if isinstance(self.cache_megabytes, str):
            return min(2**31, hardware.memory() // 8)
        return int(self.cache_megabytes * 2**20)

    @property
    def accumulates(self) -> bool:
        return self.accumulation_steps != 1 or bool(self.micro_batch_size)

    def micro_batches(self, replicas: int, examples: int) -> int:
        """Returns how many a batch is cut into. `auto` has not been tuned here, and gives 1."""
        if self.micro_batch_size:
            return -(-examples // (self.micro_batch_size * replicas))
        return self.accumulation_steps if isinstance(self.accumulation_steps, int) else 1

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


def under_launcher(config: Config, workdir: Callable[[], str | None]) -> Config:
    """Applies the flags of the `dist-train` command that has started this program, if one has.

    Args:
        workdir: Returns the workdir to use if `config` has none.
    """
    if not (given := launcher.flags()):
        return config
    given["workdir"] = config.workdir or workdir()
    return Config(**merge(dataclasses.asdict(config), given))


def define_flags(**defaults: Any) -> None:
    """Defines an absl flag for each `Config` field that the program has not defined itself.

    ```python
    dt.define_flags(batch_size=512)

    def main(argv):
        dt.Runner(task, dt.Config.from_flags()).train()
    ```

    Args:
        **defaults: Defaults for some of the flags, in place of `Config`'s own.
    """
    _check_names(defaults)
    program_flags.record_all_but(FIELDS)
    caller = inspect.stack(0)[1].frame.f_globals["__name__"]
    module = sys.argv[0] if caller == "__main__" else caller  # --help lists the flags by module.
    for name, field in FIELDS.items():
        if name not in flags.FLAGS:
            kind, default = field.metadata["kind"], defaults.get(name, field.default)
            flag = as_flag(name, kind, kind.check(name, default), field.metadata["help"])
            flags.DEFINE_flag(flag, flags.FLAGS, module)


def _check_names(settings: Iterable[str]) -> None:
    for name in set(settings) - FIELDS.keys():
        raise UsageError(f"{name!r} is not a Config field. {suggest(name, FIELDS)}")


def defaults(**settings: Any) -> Callable[[_Function], _Function]:
    """Gives a task function the settings that the command line uses when no flag says.

    ```python
    @dt.defaults(batch_size=512, epochs=3)
    def classifier() -> dt.Task: ...
    ```
    """
    _check_names(settings)

    def attach(function: _Function) -> _Function:
        function.config_defaults = settings  # type: ignore[attr-defined]
        return function

    return attach
