"""A Keras optimizer, applied by each replica to gradients that are reduced already."""

from typing import Any

import keras
import tensorflow as tf

from dist_train import internals
from dist_train.config import Config
from dist_train.errors import UsageError
from dist_train.group import Group
from dist_train.model import places, solo
from dist_train.model.probe import Probe
from dist_train.model.workshop import Workshop
from dist_train.update.shards import Shards

# A loss that still overflows at this scale has diverged.
_LEAST_SCALE = 2.0**-14


class Optimizer:
    """One goal's optimizer with its loss scale.

    Attributes:
        variables: The trainable variables that the loss or a regulariser reaches. The others
            are left alone, by weight decay too.
        inner: The user's optimizer, without any `LossScaleOptimizer` around it.
        scaler: The `LossScaleOptimizer` that holds the loss scale, if there is one.
        streak: Non-finite updates in a row.
    """

    def __init__(self, probe: Probe, config: Config, workshop: Workshop, group: Group) -> None:
        given = probe.goal.objective.optimizer
        self.scaler = given if isinstance(given, keras.optimizers.LossScaleOptimizer) else None
        self.inner = given.inner_optimizer if self.scaler else given
        if any(optimizer.gradient_accumulation_steps for optimizer in self.family):
            raise UsageError(
                "The optimizer has its own gradient_accumulation_steps, which averages means "
                "and fails under a strategy. Remove it, and set accumulation_steps in the config."
            )
        reached = {id(variable) for _, variable in probe.dense + probe.sparse}
        self.variables = [
            v for v in probe.variables if id(v) in reached or getattr(v, "regularizer", None)
        ]
        if any(getattr(v, "overwrite_with_gradient", False) for v in self.variables):
            raise UsageError("float8 layers cannot be accumulated exactly. Use a mixed precision.")
        with workshop.open():
            fixed_scale = self.inner.loss_scale_factor
            if not self.scaler and (fixed_scale or config.precision == "mixed_float16"):
                self.scaler = keras.optimizers.LossScaleOptimizer(
                    self.inner, fixed_scale or 2.0**15
                )
            self.shards = (
                Shards(self.inner, self.variables, group) if config.shard_optimizer else None
            )
            self.targets = (
                self.shards.parts if self.shards else list(map(self._target, self.variables))
            )
            for optimizer in filter(None, (self.scaler, self.inner)):
                if not optimizer.built:
                    optimizer.build(self.targets)
        self.streak = workshop.variable(0, tf.int64)  # A GPU cannot hold an int32 variable.

    @property
    def family(self) -> list[Any]:
        """The optimizer, and those that it hands variables on to."""
        return [self.inner, *getattr(self.inner, "optimizers", ())]

    @property
    def is_stock(self) -> bool:
        """Whether Keras itself wrote everything that runs during `apply`."""
        parts = [*self.family, *map(internals.learning_rate_source, self.family)]
        parts += [
            getattr(v, name, None) for v in self.variables for name in ("constraint", "regularizer")
        ]
        return all(type(part).__module__.startswith("keras.") for part in parts if part is not None)

    def loss_scale(self) -> Any:
        return tf.convert_to_tensor(self.scaler.dynamic_scale) if self.scaler else 1.0

    def learning_rate(self) -> float | None:
        rate = getattr(self.inner, "learning_rate", None)
        return None if rate is None else float(tf.convert_to_tensor(rate))

    def apply(self, gradients: list[Any]) -> None:
        """In a replica: clips and applies, with no further communication."""
        with solo.Solo.here(), internals.optimizer_strategy(self.family, solo.HERE):
            if self.shards:
                self.shards.apply(gradients)
            else:
                self.inner.apply(gradients, self.targets)

    def takes_rows(self) -> bool:
        """Whether rows without a gradient stay as they are, so that only the others need work."""
        inner = self.inner
        plain = type(inner) is keras.optimizers.SGD and not inner.momentum and not self.shards
        return plain and not (inner.clipnorm or inner.global_clipnorm or inner.clipvalue)

    def record(self, finite: tf.Tensor, tried: tf.Tensor) -> tf.Tensor:
        """In a replica: moves the loss scale after an update, and returns the streak."""
        fault = ~finite
        if self.scaler:
            scale, good = self.scaler.dynamic_scale.value, self.scaler.step_counter.value
            fault &= scale <= _LEAST_SCALE
            count = tf.where(finite, good + tf.cast(tried, good.dtype), tf.zeros_like(good))
            grow = count >= self.scaler.dynamic_growth_steps
            factor = tf.where(finite, tf.where(grow, 2.0, 1.0), 0.5)
            scale.assign(tf.clip_by_value(scale * factor, _LEAST_SCALE, 2.0**100))
            good.assign(tf.where(grow, tf.zeros_like(count), count))
        streak = (self.streak + 1) * tf.cast(fault, tf.int64)
        self.streak.assign(streak)
        return streak

    def _target(self, variable: Any) -> Any:
        if isinstance(variable, keras.Variable) or not isinstance(
            self.inner, _NEED_KERAS_VARIABLES
        ):
            return variable
        name = variable.name.split(":")[0].replace("/", "_")
        return keras.Variable(places.backing(variable), name=name)


_NEED_KERAS_VARIABLES = (keras.optimizers.Muon, keras.optimizers.MultiOptimizer)
