"""The arguments of one call of `Model.fit`."""

import dataclasses
import math
import operator
import warnings
from collections.abc import Mapping
from typing import Any, Self

import keras

from dist_train.compat.tensor_types import ArrayNest
from dist_train.config import Config
from dist_train.errors import UsageError

_COUNTS = ["batch_size", "epochs", "initial_epoch", "steps_per_epoch"]
_COUNTS += ["validation_batch_size", "validation_steps"]


@dataclasses.dataclass(frozen=True, eq=False)
class FitArguments:
    """They have the names, the order and the defaults of Keras's."""

    x: object = None
    y: ArrayNest | None = None
    batch_size: int | None = None
    epochs: int = 1
    verbose: int | str = "auto"
    callbacks: object = None
    validation_split: float = 0.0
    validation_data: Any = None
    shuffle: bool | str = True
    class_weight: Mapping[int, float] | None = None
    sample_weight: ArrayNest | None = None
    initial_epoch: int = 0
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    validation_batch_size: int | None = None
    validation_freq: int | list[int] = 1

    def under(self, config: Config) -> Self:
        """Returns the arguments with the config's values and Keras's limits applied."""
        given = {name: getattr(self, name) for name in _COUNTS}
        found: dict[str, Any] = {
            name: v if v is None else operator.index(v) for name, v in given.items()
        }
        for name, default in (("batch_size", None), ("steps_per_epoch", None), ("epochs", 1)):
            if (configured := getattr(config, name)) is not None:
                if found[name] not in (default, configured):
                    raise UsageError(
                        f"fit is given {name}={found[name]}, and the config has {configured}. "
                        "Keep one."
                    )
                found[name] = configured
        most_steps = keras.config.max_steps_per_epoch()
        limits = {"epochs": keras.config.max_epochs(), "steps_per_epoch": most_steps}
        for name, most in (limits | {"validation_steps": most_steps}).items():
            if most and most < (math.inf if found[name] is None else found[name]):
                found[name] = most
                if name in limits:
                    warnings.warn(f"Limiting {name} to {most}", stacklevel=2)
        return dataclasses.replace(self, shuffle=config.shuffle and self.shuffle, **found)

    def evaluates_after(self, epochs: int) -> bool:
        """Returns whether to validate once this call has finished so many epochs."""
        number, chosen = self.initial_epoch + epochs, self.validation_freq
        return number in chosen if isinstance(chosen, list) else number % chosen == 0
