"""Learns an embedding of Fashion-MNIST without labels, from two random views of each image.

    dist-train train --task=contrastive --cpu_devices=2

docs/recipes/contrastive.md has the result.
"""

from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf

import dist_train as dt
from dist_train.recipes.builders import FashionMnistFiles


def views(image: tf.Tensor, label: tf.Tensor, seed: tf.Tensor) -> dict[str, tf.Tensor]:
    """Returns the label is only for the score."""
    padded = tf.pad(tf.cast(image, tf.float32) / 255, [[3, 3], [3, 3], [0, 0]])

    def view(seed: tf.Tensor) -> tf.Tensor:
        crop, flip, light = tf.unstack(tf.random.split(seed, 3))
        moved = tf.image.stateless_random_crop(padded, [28, 28, 1], crop)
        turned = tf.image.stateless_random_flip_left_right(moved, flip)
        return turned * tf.random.stateless_uniform([], light, 0.5, 1.5)

    first, second = tf.unstack(tf.random.split(seed, 2))
    return {"first": view(first), "second": view(second), "label": label}


@dt.defaults(batch_size=2048, micro_batch_size=64, epochs=3, log_every=10)
def contrastive(width: int = 32, lr: float = 5e-3, files: str | None = None) -> dt.Task:
    layers = keras.layers
    encoder = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(width, 3, 2, activation="relu"),
            layers.Conv2D(2 * width, 3, 2, activation="relu"),
            layers.Flatten(),
            layers.Dense(4 * width, "relu"),
            layers.Dense(width),
            layers.UnitNormalization(),
        ]
    )
    log_scale = keras.Variable(2.5, name="log_scale")
    matched = keras.metrics.Mean(name="match_accuracy")
    alike = keras.metrics.Mean(name="neighbour_accuracy")

    def embed(batch: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """Embeds both views of each image. The label is used only for the score."""
        return encoder(batch["first"]), encoder(batch["second"])

    def info_nce(batch: Mapping[str, tf.Tensor], embedded: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns the loss of picking each first view's second view out of the whole batch."""
        first, second = (tf.cast(part, tf.float32) for part in embedded)
        logits = tf.matmul(first, second, transpose_b=True) * tf.exp(log_scale)
        matching = tf.range(tf.shape(logits)[0])
        matched.update_state(tf.cast(tf.argmax(logits, 1, tf.int32) == matching, tf.float32))
        nearest_other = tf.argmax(logits - 1e4 * tf.eye(tf.size(matching)), 1)
        same = tf.gather(batch["label"], nearest_other) == batch["label"]
        alike.update_state(tf.cast(same, tf.float32))
        return tf.nn.sparse_softmax_cross_entropy_with_logits(matching, logits)

    data = FashionMnistFiles(files) if files else "fashion_mnist"
    parts = {"encoder": encoder, "log_scale": log_scale}
    optimizer = keras.optimizers.Adam(lr)
    return dt.Task(
        model=parts,
        objectives=[
            dt.Objective(parts, optimizer, info_nce, metrics=[matched, alike], forward=embed)
        ],
        train_data=dt.data.tfds(data, "train").map(views),
        eval_data=dt.data.tfds(data, "test").map(views),
    )
