"""Keras's own `train_step` and `test_step`, as an objective."""

import contextlib
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

from dist_train.compat import keras_passes, keras_training, variables
from dist_train.compat.tensor_types import Nest
from dist_train.errors import UsageError
from dist_train.frontend.compiled.logs import Logs
from dist_train.frontend.compiled.objective import FitObjective
from dist_train.frontend.compiled.reductions import Reductions
from dist_train.model import paths
from dist_train.step import terms
from dist_train.task import Objective, Task


class NeedsKerasStep(Exception):
    """The result depends on the order of things in Keras's `train_step`, so that has to be run."""


class CompiledObjective(FitObjective):
    """Calls the model, its `compute_loss` and its `compute_metrics`."""

    def __init__(self, task: Task, name: str, seed_generator: keras.random.SeedGenerator) -> None:
        loss = _CompiledLoss(task)
        definition = Objective(task.model, task.keras_model.optimizer, loss.score)
        super().__init__(definition, name, task.model, seed_generator, loss)
        self.logs, self.holds_penalties = loss.logs, loss.holds_penalties
        self._model, self._compiled = task.keras_model, loss

    def check_order(self) -> None:
        """Raises `NeedsKerasStep` if a pass has shown that our order would give another result.

        We add the penalties after the loss, and compute the metrics before the update.
        """
        counter = keras_training.counter(keras_training.inner(self._model.optimizer))
        updated = {id(paths.backing(variable)) for variable in (*self.variables, counter)}
        if self._compiled.reads_penalties or updated & self._compiled.read_by_metrics:
            raise NeedsKerasStep

    def functions(self, training: bool) -> list[Callable[..., object]]:
        return [self._model.compute_loss, self._model.compute_metrics]


class _CompiledLoss:
    splits = True

    def __init__(self, task: Task) -> None:
        self._task, self._model = task, task.keras_model
        self.metrics: dict[str, keras.Metric] = {}
        self.kinds: dict[str, str] = {}
        self.logs = Logs(task.model)
        self.holds_penalties = bool(keras_passes.overrides(task.model, "compute_loss"))
        self.reads_training = self.holds_penalties
        self.reads_penalties = False
        self.read_by_metrics: set[int] = set()  # Variables, by `id`.

    def forward(self, batch: Nest, training: bool) -> Nest:
        x = keras.utils.unpack_x_y_sample_weight(batch)[0]
        return keras_training.call(self._model, x, training)

    def score(self, batch: Nest, outputs: Nest, training: bool) -> dict[str, terms.Weighted]:
        model, found, losses = self._model, {}, []
        batch = with_class_weights(batch, self._task.class_weight if training else None)
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        reductions = Reductions(self.kinds, terms.rows_of(batch))

        def step() -> Mapping[str, Nest] | None:
            with self._penalties_left_to_us():
                loss = keras_training.compute_loss(model, x, y, outputs, weights, training=training)
            losses.append(tf.convert_to_tensor(loss))
            found.update(reductions.split(loss))
            with (
                variables.watching(self._note_read)
                if tf.executing_eagerly()
                else contextlib.nullcontext()
            ):
                if keras_passes.overrides(model, "compute_metrics"):
                    return model.compute_metrics(x, y, outputs, sample_weight=weights)
                keras_training.update_compiled_metrics(model, y, outputs, weights)
            return None

        with reductions.watching(added_losses=self.holds_penalties):
            logged = self.logs.collect(step, training, reductions, losses=losses)
        return found | logged

    def _note_read(self, variable: tf.Variable) -> None:
        self.read_by_metrics.add(id(variables.whole(variable)))

    def _note_penalties(self) -> None:
        self.reads_penalties = True

    def _penalties_left_to_us(self) -> contextlib.AbstractContextManager[None]:
        """Hides the penalties from Keras's own `compute_loss`, since the update adds them once."""
        if self.holds_penalties:
            return contextlib.nullcontext()
        is_only_loss = self._model.loss is None  # Keras would find none at all.
        return keras_passes.added_losses_replaced(
            [tf.zeros([])] if is_only_loss else [], self._note_penalties
        )


def with_class_weights(batch: Nest, class_weight: Mapping[int, float] | None) -> Nest:
    """Adds each label's weight to the batch. An unlisted class weighs 1."""
    if not class_weight:
        return batch
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    if weights is not None:
        raise UsageError("class_weight cannot go with sample weights. Multiply the two yourself.")
    if not tf.is_tensor(y):
        raise UsageError("class_weight needs labels for one output. Give sample weights instead.")
    try:
        given = {int(label): float(weight) for label, weight in class_weight.items()}
    except (AttributeError, TypeError, ValueError):
        raise UsageError(
            f"class_weight is a dict from a class's number to its weight, not {class_weight!r}."
        ) from None
    table = np.array([given.get(label, 1.0) for label in range(max(given) + 2)], "float32")
    given_labels = y
    if y.shape.rank > 1:
        y = y[..., 0] if y.shape[-1] == 1 else tf.argmax(y, -1)
    labels = tf.cast(tf.round(tf.cast(y, tf.float32)), tf.int64)
    unlisted = (labels < 0) | (labels > max(given))
    return x, given_labels, tf.gather(table, tf.where(unlisted, np.int64(len(table) - 1), labels))
