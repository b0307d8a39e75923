"""What a model adds to its loss by itself: `add_loss`, and regularisers."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence

import keras
import tensorflow as tf

from dist_train.compat import internals, keras_passes
from dist_train.compat.tensor_types import ModelParts, Variable
from dist_train.model import paths


class Penalties:
    """Counts each penalty once, whether or not the user's loss adds `model.losses` itself.

    Attributes:
        were_read: Whether the loss has ever read a layer's `losses`.
        in_the_loss: In training and out of it, the variables whose regularisers the loss holds
            already, by `id`.
    """

    def __init__(self, owners: ModelParts) -> None:
        self.were_read = False
        self.in_the_loss: dict[bool, set[int]] = {True: set(), False: set()}
        self._owners = owners
        self._names: dict[Hashable, str] = {}
        self._used: list[tf.Tensor] = []

    def take_added(self) -> dict[str, tf.Tensor]:
        """Returns and forgets what `add_loss` has left and the loss has not used, by name."""
        layers = paths.layers(self._owners).values()
        inner = {id(sublayer) for layer in layers for sublayer in internals.sublayers(layer)}
        found, used, self._used = {}, set(map(id, self._used)), []
        for layer in (layer for layer in layers if id(layer) not in inner):
            for key, loss in internals.take_added_losses(layer).items():
                number = f" {len(self._names) + 1}" if self._names else ""
                if id(loss) not in used:
                    found[self._names.setdefault(key, f"(added{number})")] = loss
        return found

    def of_weights(self, variables: Sequence[Variable], training: bool) -> tf.Tensor:
        """Returns the sum of the weight regularisers that the loss leaves to us."""
        ours = [v for v in variables if id(v) not in self.in_the_loss[training]]
        values = [variable.regularizer(variable) for variable in ours]
        return tf.add_n([tf.cast(value, tf.float32) for value in values] or [tf.zeros([])])

    @contextlib.contextmanager
    def watching(self, training: bool) -> Iterator[list[tf.Tensor]]:
        """Notes which penalties reach the tensors that the block puts in the yielded list."""
        read: list[tuple[tf.Tensor, Variable | None]] = []  # Each with its variable, if it has one.

        def seen(layer: keras.Layer, losses: list[tf.Tensor], added: int) -> list[tf.Tensor]:
            self.were_read = True
            regularised = [v for v in layer.trainable_weights if v.regularizer is not None]
            pairs = zip(losses, [None] * added + regularised, strict=False)
            read.extend(pair for pair in pairs if isinstance(pair[0], tf.Tensor))
            tape.watch([loss for loss, _ in read])
            return losses

        results: list[tf.Tensor] = []
        with (
            tf.GradientTape(watch_accessed_variables=False) as tape,
            keras_passes.on_reading_losses(seen),
        ):
            yield results
        gradients = tape.gradient(results, [loss for loss, _ in read]) if read and results else []
        for (loss, variable), gradient in zip(read, gradients, strict=False):
            if gradient is not None and variable is None:
                self._used.append(loss)
            elif gradient is not None:
                self.in_the_loss[training].add(id(variable))
