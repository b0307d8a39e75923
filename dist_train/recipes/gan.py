"""A conditional GAN on the digits: two objectives, applied in order to each batch.

    dist-train train --task=gan --cpu_devices=2

docs/recipes/gan.md has the result.
"""

import keras
import tensorflow as tf

import dist_train as dt
from dist_train.recipes.builders import UciDigits


def _network(inputs: int, width: int, outputs: int, activation: str | None) -> keras.Model:
    hidden = [keras.layers.Dense(width, "leaky_relu") for _ in range(2)]
    return keras.Sequential(
        [keras.Input((inputs,)), *hidden, keras.layers.Dense(outputs, activation)]
    )


def _prepare(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.reshape(tf.cast(images, tf.float32) / 16, [-1, 64]), tf.one_hot(labels, 10)


@dt.defaults(batch_size=64, accumulation_steps=2, steps=4000, log_every=250, eval_every=1000)
def gan(noise: int = 16, width: int = 128, lr: float = 1e-3) -> dt.Task:
    generator = _network(noise + 10, width, 64, "sigmoid")
    critic = _network(64 + 10, width, 1, None)
    pixel_error = keras.metrics.MeanAbsoluteError("pixel_error")

    def imagine(labels: tf.Tensor) -> tf.Tensor:
        draws = keras.random.normal((tf.shape(labels)[0], noise))
        return tf.cast(generator(tf.concat([draws, labels], 1)), tf.float32)

    def judge(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.cast(critic(tf.concat([images, labels], 1)), tf.float32)

    def critic_loss(batch: tuple[tf.Tensor, ...]) -> tf.Tensor:
        images, labels = _prepare(*batch)
        return tf.nn.softplus(-judge(images, labels)) + tf.nn.softplus(
            judge(imagine(labels), labels)
        )

    def generator_loss(batch: tuple[tf.Tensor, ...]) -> tf.Tensor:
        images, labels = _prepare(*batch)
        made = imagine(labels)
        pixel_error.update_state(images, made)
        return tf.nn.softplus(-judge(made, labels))

    def adam() -> keras.optimizers.Optimizer:
        return keras.optimizers.Adam(lr, beta_1=0.5)

    return dt.Task(
        model={"generator": generator, "critic": critic},
        objectives=[
            dt.Objective(critic, adam(), critic_loss, name="critic"),
            dt.Objective(
                generator, adam(), generator_loss, name="generator", metrics=[pixel_error]
            ),
        ],
        train_data=dt.data.tfds(UciDigits(), "train[:80%]"),
        eval_data=dt.data.tfds(UciDigits(), "train[80%:]"),
    )
