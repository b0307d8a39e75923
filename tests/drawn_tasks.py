"""Draws a task and a layout from a seed, and compares the run with plain Keras on one device."""

import contextlib
import io
import random

import keras
import numpy as np
import tensorflow as tf

import dist_train as dt

layers, losses, metrics = keras.layers, keras.losses, keras.metrics
STEPS = 3  # Of each sequence.


def squares(y, output):
    return tf.reduce_mean((y - output) ** 2, -1)


def wrapped(loss):
    return lambda y, output: loss(y, output)


# For each kind of output: losses with a value per example, losses with one number, and metrics.
KINDS = {
    "values": (
        [losses.MeanSquaredError, losses.Huber, losses.LogCosh, lambda: squares],
        [
            lambda: wrapped(losses.MeanSquaredError()),
            lambda: lambda y, out: 0.1 * tf.reduce_sum(squares(y, out)),
            lambda: lambda y, out: tf.sqrt(tf.reduce_mean(squares(y, out))),
            lambda: lambda y, out: tf.reduce_mean(tf.nn.softplus((out - tf.roll(out, 1, 0)) * y)),
        ],
        [metrics.MeanAbsoluteError, metrics.RootMeanSquaredError, metrics.CosineSimilarity],
    ),
    "flags": (
        [losses.BinaryCrossentropy, losses.BinaryFocalCrossentropy],
        [losses.Dice, losses.Tversky],
        [metrics.BinaryAccuracy, metrics.BinaryCrossentropy],
    ),
    "classes": (
        [losses.SparseCategoricalCrossentropy],
        [lambda: wrapped(losses.SparseCategoricalCrossentropy())],
        [metrics.SparseCategoricalAccuracy, metrics.SparseCategoricalCrossentropy],
    ),
    "tokens": ([losses.SparseCategoricalCrossentropy], [], [metrics.SparseCategoricalCrossentropy]),
}
PENALTIES = [
    None,
    None,
    lambda x: 0.1 * keras.ops.mean(x**2),
    lambda x: 0.02 * keras.ops.sum(x**2, axis=-1),
    lambda x: 0.02 * keras.ops.sum(x**2),
]
OPTIMIZERS = [
    lambda: keras.optimizers.SGD(0.1, momentum=0.9),
    lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.2, 4), clipnorm=0.3),
    lambda: keras.optimizers.AdamW(0.02, 0.1, epsilon=1e-3, global_clipnorm=0.5),
    lambda: keras.optimizers.RMSprop(0.01, epsilon=1e-3),
]


class Penalty(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        if self.function:
            self.add_loss(self.function(x))
        return x


class WeightedMean(losses.Loss):
    """Has Keras divide by the sum of the weights, which is what a task's loss means."""

    def __init__(self, loss):
        super().__init__(reduction="mean_with_sample_weight")
        self.call = getattr(loss, "call", loss)


class Drawn:
    def __init__(self, seed):
        draw, numbers = random.Random(seed), np.random.default_rng(seed)
        count, self.has_tokens = draw.randint(5, 14), draw.random() < 0.3
        kinds = [kind for kind in KINDS if kind != "tokens" or self.has_tokens]
        self.kinds = dict(zip("ab", draw.choices(kinds, k=draw.choice([1, 1, 2])), strict=False))
        self.form = draw.choice([dict, list]) if len(self.kinds) > 1 else None
        weighted = draw.random() < 0.4
        self.losses, self.metrics = {}, {}
        for name, kind in self.kinds.items():
            each, whole, known = KINDS[kind]
            self.losses[name] = draw.choice(each if weighted else each + whole)
            self.metrics[name] = draw.sample(known, draw.randint(0, 1))
        self.factors = {name: draw.choice([1.0, 0.3]) for name in self.kinds}
        self.penalty, self.optimizer = draw.choice(PENALTIES), draw.choice(OPTIMIZERS)
        regularisers = [{}, {"kernel_regularizer": "l2"}, {"activity_regularizer": "l2"}]
        self.regulariser = draw.choice(regularisers)

        x = numbers.normal(size=(count, 3)).astype("float32")
        if self.has_tokens:
            is_real = np.arange(STEPS) < numbers.integers(1, STEPS + 1, (count, 1))
            x = numbers.integers(1, 6, (count, STEPS)) * is_real
        labels = {
            "values": numbers.normal(size=(count, 2)).astype("float32"),
            "flags": numbers.integers(0, 2, (count, 2)).astype("float32"),
            "classes": numbers.integers(0, 3, count),
            "tokens": numbers.integers(0, 3, (count, STEPS)),
        }
        self.data = x, self._shaped({name: labels[kind] for name, kind in self.kinds.items()})
        if weighted:
            own = {
                name: numbers.uniform(0.1, 3, (count, STEPS)[: 1 + (kind == "tokens")])
                for name, kind in self.kinds.items()
            }
            self.data += (self._shaped({name: np.float32(v) for name, v in own.items()}),)
        cut = draw.choice(["accumulation_steps", "accumulation_steps", "micro_batch_size"])
        self.config = dt.Config(
            **{cut: draw.randint(1, 3)},
            cpu_devices=draw.choice([1, 2, 2, 3]),
            batch_size=draw.randint(3, 9),
            jit_compile=draw.random() < 0.05,
            shard_optimizer=draw.random() < 0.1 and self.optimizer is OPTIMIZERS[0],
            shuffle=False,
            quiet=True,
        )

    def model(self):
        x = steps = keras.Input((3,), dtype="int64" if self.has_tokens else "float32")
        hidden = x
        if self.has_tokens:
            steps = layers.Embedding(6, 4, mask_zero=True)(x)
            hidden = layers.GlobalAveragePooling1D()(steps)
        hidden = Penalty(self.penalty)(layers.Dense(4, "tanh", **self.regulariser)(hidden))
        ends = {"values": (2, None), "flags": (2, "sigmoid")}
        outputs = {
            name: layers.Dense(*ends.get(kind, (3, "softmax")), name=name)(
                steps + hidden[:, None] if kind == "tokens" else hidden
            )
            for name, kind in self.kinds.items()
        }
        return keras.Model(x, self._shaped(outputs))

    def task(self):
        return dt.Task(
            model=self.model(),
            optimizer=self.optimizer(),
            loss=self._shaped({name: make() for name, make in self.losses.items()}),
            loss_weights=self._shaped(self.factors),
            metrics=self._metrics(),
            train_data=self.data,
        )

    def in_keras(self, start):
        """The weights after each whole batch in turn, and the metrics on all the data before."""
        model, size = self.model(), self.config.batch_size
        model.set_weights(start)
        model.compile(
            self.optimizer(),
            self._shaped({name: WeightedMean(make()) for name, make in self.losses.items()}),
            self._shaped(self.factors),
            weighted_metrics=self._metrics(),
            run_eagerly=True,
        )
        # Keras's optimizers square and clip a repeated row's slices apart, which is not the rule.
        apply = model.optimizer.apply
        model.optimizer.apply = lambda slopes, own: apply([*map(tf.convert_to_tensor, slopes)], own)
        data = tf.nest.map_structure(tf.constant, self.data)
        scores = model.test_step(data)
        for at in range(0, len(self.data[0]), size):
            model.train_step(tf.nest.map_structure(lambda part, at=at: part[at : at + size], data))
        return model.get_weights(), {n: float(v) for n, v in scores.items() if "loss" not in n}

    def _metrics(self):
        made = {name: [make(name="score") for make in own] for name, own in self.metrics.items()}
        return made if self.form else made["a"]

    def _shaped(self, members):
        if self.form is None:
            return members["a"]
        return members if self.form is dict else tuple(members.values())


def outcome(seed):
    """`same`, or what went otherwise. Every drawn task is sound, so a warning is a false one."""
    drawn = Drawn(seed)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        runner = dt.Runner(drawn.task, drawn.config)
        weights, scores = drawn.in_keras(runner.task.model.get_weights())
        # Keras weighs a sequence's score by its weights' mean, where we count each token.
        if scores and "tokens" not in drawn.kinds.values():
            found = runner.evaluate(drawn.data)
            if not np.allclose([found[name] for name in scores], [*scores.values()], 1e-4, 1e-5):
                return f"different scores: {found} for {scores}"
        runner.train()
    pairs = zip(runner.task.model.get_weights(), weights, strict=True)
    if not all(np.allclose(ours, theirs, 1e-4, 1e-5) for ours, theirs in pairs):
        return "different weights"
    return said.getvalue() if "warning:" in said.getvalue() else "same"
