"""The training and validation data of one call of `fit`, as sources."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from dist_train.compat import dataset_graphs
from dist_train.compat.tensor_types import ArrayNest
from dist_train.data import stages
from dist_train.data.python_batches import PythonBatches
from dist_train.data.sources import Source
from dist_train.errors import UsageError
from dist_train.frontend import inputs
from dist_train.frontend.fit_arguments import FitArguments

TRAINING = "the data"


class FitData:
    """Nothing is read until a source is opened.

    Attributes:
        batch_size: The examples in an update, if the data is arrays.
        steps_per_epoch: In updates, if an epoch is to end before the data does.
        batches: Keras's batches in an epoch, where that is known.
        validation: The source to validate on, if there is one that our loop can read.
        later_seed: The seed of any call but the script's first.

    Args:
        batches_per_update: The optimizer's `gradient_accumulation_steps`.
        steps_per_execution: Keras makes a whole number of executions in each epoch.
    """

    def __init__(
        self, given: FitArguments, seed: int, batches_per_update: int, steps_per_execution: int
    ) -> None:
        self._given = given
        self.later_seed: int | None = None
        self._is_read_by_keras = False
        data, held_out = _data(given.x, given.y, given.sample_weight), given.validation_data
        if held_out is not None:
            is_whole = inputs.is_batched(held_out)
            held_out = _data(
                *keras.utils.unpack_x_y_sample_weight((held_out,) if is_whole else held_out)
            )
        elif given.validation_split and inputs.is_batched(data):
            raise UsageError("validation_split needs arrays. Give validation_data instead.")
        elif given.validation_split:
            data, held_out = inputs.split(data, given.validation_split)
        self._data, self._held_out = data, held_out

        steps = _whole_executions(given.steps_per_epoch, steps_per_execution)
        self.steps_per_epoch = steps and math.ceil(steps / batches_per_update)
        self.batch_size: int | None = None
        if inputs.is_batched(data):
            self.training = inputs.of_batches(data, seed, batches_per_update)
            self.batches = given.steps_per_epoch or inputs.length(data)
        else:
            size = given.batch_size or _default_size(data, given.steps_per_epoch)
            self.batch_size = size * batches_per_update
            self.training = inputs.of_arrays(data, self.batch_size)
            self.batches = given.steps_per_epoch or math.ceil(inputs.rows(data) / size)

        self.validation: Source | None = None
        steps = _whole_executions(given.validation_steps, steps_per_execution)
        if inputs.is_batched(held_out):
            if not isinstance(held_out, Iterator):  # Where that goes on is for Keras to say.
                self.validation = inputs.of_validation_batches(held_out, seed, steps)
        elif held_out is not None and inputs.is_dense(held_out):
            size = self.validation_batch_size or _default_size(held_out, given.validation_steps)
            self.validation = inputs.of_arrays(held_out, size, steps)

    @property
    def validates(self) -> bool:
        return self._held_out is not None

    @property
    def validation_batch_size(self) -> int | None:
        return self._given.validation_batch_size or self._given.batch_size

    def members(self) -> dict[str, object]:
        """Returns the arrays or the batches, each under a name for messages."""
        return {TRAINING: self._data, "the validation data": self._held_out}

    @property
    def may_draw_globally(self) -> bool:
        """Returns whether a `Dataset` runs Python, which may draw from the global generators."""
        given = (each for each in self.members().values() if isinstance(each, tf.data.Dataset))
        return any(map(dataset_graphs.python_code, given))

    def reseed(self, seed: int) -> None:
        self.later_seed = seed
        for source in (self.training, self.validation):
            if isinstance(source, PythonBatches):
                source.reseed(seed)

    def finish(self, used: int | None, is_rerun_alike: bool, epoch_count: int) -> None:
        """Leaves generators and shuffles where Keras would, after `epoch_count` epochs.

        The other arguments are those of `PythonBatches.finish`.
        """
        if isinstance(self.training, PythonBatches):
            self.training.finish(used, is_rerun_alike)
        if self._is_read_by_keras:
            return
        given = self._given
        epochs = range(1, epoch_count + 1)
        if isinstance(self._data, tf.data.Dataset):
            if used is not None:
                _advance_shuffles(self._data, 1, reaches_end=False)
            elif given.steps_per_epoch and (length := inputs.length(self._data)):
                passes = len(epochs) // math.ceil(length / given.steps_per_epoch)
                _advance_shuffles(self._data, passes + 1, reaches_end=False)
            else:
                _advance_shuffles(self._data, len(epochs), reaches_end=True)
        if isinstance(self._held_out, tf.data.Dataset):
            passes = sum(map(given.evaluates_after, epochs))
            _advance_shuffles(self._held_out, passes, reaches_end=not given.validation_steps)

    def described(self) -> dict[str, str | None]:
        held_out = inputs.describe(self._held_out) if self.validates else None
        return {"data": inputs.describe(self._data), "validation_data": held_out}

    def validation_for_keras(self) -> tuple[object, object, object]:
        """Returns the `x`, `y` and weights to validate on."""
        members = (self._held_out,) if inputs.is_batched(self._held_out) else self._held_out
        x, y, weights = keras.utils.unpack_x_y_sample_weight(members)
        return x, y, weights

    def arguments_for_keras(self) -> FitArguments:
        """Returns the call's arguments, with any batches that we have read put back."""
        given, self._is_read_by_keras = self._given, True
        if isinstance(self.training, PythonBatches):
            given = dataclasses.replace(given, x=self.training.given_back())
        return given


def _data(x: Any, y: ArrayNest | None, weights: ArrayNest | None) -> Any:
    if not inputs.is_batched(x):
        return inputs.arrays(x, y, weights)
    if y is not None or weights is not None:
        raise UsageError(
            f"A {type(x).__name__} yields its labels and weights with its inputs, so y and "
            "sample_weight cannot be given beside it."
        )
    if isinstance(x, tf.distribute.DistributedDataset):
        raise UsageError("The dataset has been distributed already. Give fit the plain Dataset.")
    return x


def _advance_shuffles(dataset: tf.data.Dataset, passes: int, reaches_end: bool) -> None:
    """At the end of a pass of known length, Keras makes an iterator that it does not read."""
    has_spare = reaches_end and inputs.length(dataset) is not None
    stages.advance_shuffles(dataset, passes, passes if has_spare else 0)


def _default_size(columns: ArrayNest, steps: int | None) -> int:
    return math.ceil(inputs.rows(columns) / steps) if steps and steps > 0 else 32


def _whole_executions(steps: int | None, each: int) -> int | None:
    """Rounds steps up to whole executions. A negative number means all the data."""
    return -(-steps // each) * each if steps and steps > 0 else None
