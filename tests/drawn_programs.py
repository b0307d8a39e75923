"""Draws a Keras script from a seed: its layers, loss, mask, weights, metrics, callbacks and input.

Each list holds what a batch may be cut for, beside what only looks as if it could be.
"""

import contextlib
import io
import random

import keras
import numpy as np
import tensorflow as tf
from against_keras import assert_alike, level_of, plainly, under_ours

layers, losses, metrics, ops = keras.layers, keras.losses, keras.metrics, keras.ops
STEPS, CLASSES = 4, 3


class Penalised(layers.Layer):
    def __init__(self, penalty):
        super().__init__()
        self.penalty, self.supports_masking = penalty, True

    def call(self, x):
        self.add_loss(0.05 * self.penalty(x))
        return x


class Attending(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention, self.supports_masking = layers.MultiHeadAttention(1, 2), True

    def call(self, x):
        return self.attention(x, x)


class Largest(keras.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.most = self.add_variable((), "zeros")

    def update_state(self, y, output, sample_weight=None):
        self.most.assign(ops.maximum(self.most, ops.max(output)))

    def result(self):
        return 1.0 * self.most  # Keras would read the variable itself only after the validation.


class Summing(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight) + 0.01 * ops.sum(y_pred**2)


class Stepping(keras.Model):
    clips = False

    def train_step(self, data):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            output = self(x, training=True)
            loss = self.compute_loss(x, y, output, weights)
        gradients = tape.gradient(loss, self.trainable_weights)
        gradients = tf.clip_by_global_norm(gradients, 0.3)[0] if self.clips else gradients
        self.optimizer.apply(gradients, self.trainable_weights)
        self.metrics[0].update_state(loss)
        return self.compute_metrics(x, y, output, weights)


class Clipping(Stepping):
    clips = True


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]

    def on_epoch_end(self):
        self.batches = self.batches[1:] + self.batches[:1]


def late_mask(y, output):
    """Only the last examples have labels of 0 in their first class."""
    mask = ops.cast(y[..., 0] > 0, "float32")
    return ops.sum(ops.sum((y - output) ** 2, -1) * mask) / (ops.sum(mask) + 1e-7)


def spread(y, output):
    return ops.std(y - output)


def shrink(model):
    def on_epoch_end(*_):
        model.layers[-1].bias.assign(0.5 * model.layers[-1].bias)

    return keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)


def stop_at_the_second_batch(model):
    def on_train_batch_end(batch, logs):
        model.stop_training = batch == 1 and int(model.optimizer.iterations.numpy()) > 2

    return keras.callbacks.LambdaCallback(on_train_batch_end=on_train_batch_end)


LAYERS = [
    lambda: layers.Dense(4, "tanh", kernel_regularizer="l2"),
    lambda: layers.Dense(4, "elu", activity_regularizer="l2", kernel_constraint="max_norm"),
    lambda: layers.LayerNormalization(),
    lambda: layers.SimpleRNN(3, return_sequences=True),
    lambda: layers.Conv1D(3, 2, padding="same"),
    Attending,
    lambda: layers.Dense(4, trainable=False),
    lambda: Penalised(lambda x: ops.sum(x**2, (1, 2))),
    lambda: Penalised(lambda x: ops.mean(ops.abs(x))),
    lambda: Penalised(lambda x: ops.sum(ops.mean(x, 0) ** 2)),
    lambda: layers.Lambda(lambda x: x / ops.maximum(1.0, ops.max(x))),
]
LOSSES = [
    lambda: "mse",
    lambda: "categorical_crossentropy",
    lambda: losses.Huber(0.1, reduction="sum"),
    lambda: losses.BinaryCrossentropy(reduction="mean_with_sample_weight"),
    lambda: losses.KLDivergence(),
    lambda: lambda y, output: ops.mean(ops.abs(y - output)),
    lambda: losses.Dice(),
    lambda: late_mask,
    lambda: spread,
]
METRICS = [
    lambda: "mae",
    lambda: metrics.CategoricalAccuracy(),
    lambda: metrics.RootMeanSquaredError(),
    lambda: metrics.CosineSimilarity(),
    Largest,
    lambda: spread,
]
CALLBACKS = [
    lambda _: keras.callbacks.LearningRateScheduler(lambda _, rate: 0.7 * rate),
    lambda _: keras.callbacks.EarlyStopping("loss", 9, 1, mode="min", restore_best_weights=True),
    lambda _: keras.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=9),
    lambda _: keras.callbacks.TerminateOnNaN(),
    shrink,
    stop_at_the_second_batch,
]
OPTIMIZERS = [
    lambda: keras.optimizers.SGD(0.05, 0.5),
    lambda: keras.optimizers.SGD(0.05, global_clipnorm=0.2, use_ema=True),
    lambda: keras.optimizers.AdamW(0.01, epsilon=1e-2),
    lambda: keras.optimizers.RMSprop(0.01, epsilon=1e-2),
]


def program(seed):
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    count, size = draw.randint(14, 22), draw.choice([6, 8, 9])
    is_masked, is_per_step = draw.random() < 0.4, draw.random() < 0.5
    x = numbers.normal(size=(count, STEPS, 3)).astype("float32")
    x[8:, 2:] *= numbers.random((count - 8, 1, 1)) < 0.5  # The first examples have no padding.
    y = numbers.dirichlet([1] * CLASSES, (count, STEPS) if is_per_step else count).astype("float32")
    y[10::2, ..., 0] = 0

    inputs = keras.Input((STEPS, 3))
    hidden = layers.Masking()(inputs) if is_masked else inputs
    for make in draw.sample(LAYERS, draw.randint(1, 2)):
        hidden = make()(hidden)
    hidden = hidden if is_per_step else layers.GlobalAveragePooling1D()(hidden)
    kind = draw.choice([keras.Model] * 4 + [Summing, Stepping, Stepping, Clipping])
    model = kind(inputs, layers.Dense(CLASSES, "softmax")(hidden))
    chosen = [make() for make in draw.sample(METRICS, draw.randint(0, 2))]
    argument = draw.choice(["metrics", "weighted_metrics"])
    if (
        is_masked and is_per_step
    ) or argument == "weighted_metrics":  # Keras cannot weigh a scalar.
        chosen = [metric for metric in chosen if metric is not spread]
    model.compile(
        draw.choice(OPTIMIZERS)(),
        draw.choice(LOSSES)(),
        **{argument: chosen or None},
        steps_per_execution=draw.choice([1, 1, 1, 2]),
    )

    options = {"callbacks": [make(model) for make in draw.sample(CALLBACKS, draw.randint(0, 2))]}
    form, weighting = draw.choice(["arrays", "dataset", "py", "generator"]), draw.random()
    data = (
        (x, y, numbers.uniform(0, 2, y.shape[:-1]).astype("float32")) if weighting < 0.3 else (x, y)
    )
    if weighting > 0.8 and not is_per_step and form != "generator":
        options["class_weight"] = {0: 2.0, 1: 1.0, 2: 0.5}
    if draw.random() < 0.4:
        options["validation_data"] = tuple(member[5:] for member in data)
        options["validation_batch_size"] = size
    batches = [tuple(member[n : n + size] for member in data) for n in range(0, count, size)]
    if form == "arrays":
        options |= dict(zip(("x", "y", "sample_weight"), data, strict=False), batch_size=size)
    elif form == "dataset":
        options["x"] = tf.data.Dataset.from_tensor_slices(data).batch(size)
    elif form == "py":
        options["x"] = Batches(batches)
    else:
        options |= {"x": (batch for _ in range(99) for batch in batches), "steps_per_epoch": 2}
    history = model.fit(epochs=draw.randint(2, 3), shuffle=False, verbose=0, **options)
    return history.history, model.get_weights()


def outcome(seed):
    """`same`, and the level, if the script gives plain Keras's history and weights under ours."""
    expected = plainly(lambda: program(seed))
    with contextlib.redirect_stderr(io.StringIO()) as said:
        actual = under_ours(lambda: program(seed), 2, 2 + seed % 2)
    assert_alike(actual, expected, 1e-4)
    return f"same, {level_of(said.getvalue())}"
