"""Small tasks of each kind that the accelerator gates must carry. No size divides another."""

import keras
import numpy as np
import tensorflow as tf

import dist_train as dt
from dist_train.selftest import sample_models

layers = keras.layers


def classifier(stack, x, optimizer=None, **fields):
    y = np.random.default_rng(1).integers(0, 3, len(x)).astype("int32")
    return dt.Task(
        **{
            "model": keras.Sequential([*stack, layers.Dense(3)]),
            "optimizer": optimizer or keras.optimizers.SGD(0.1, momentum=0.9),
            "loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            "metrics": ["accuracy"],
            "train_data": (x, y),
            "eval_data": (x[:5], y[:5]),
        }
        | fields
    )


def normal(*shape, count=19):
    return np.random.default_rng(0).normal(size=(count, *shape)).astype("float32")


def dense(width=5, count=19):
    stack = [layers.Dense(width, "tanh", kernel_regularizer="l2")]
    adam = keras.optimizers.AdamW(0.01, global_clipnorm=0.5, use_ema=True)
    return classifier(stack, normal(4, count=count), adam)


def bare():
    """No metric and no state, so nothing but the loop itself ties it to a device."""
    return classifier([], normal(4), metrics=())


def cnn(count=19):
    norm = layers.BatchNormalization()
    stack = [layers.Conv2D(2, 3, use_bias=False), norm, layers.MaxPooling2D(), layers.Flatten()]
    return classifier(stack, normal(6, 6, 1, count=count))


def lstm():
    tokens = np.random.default_rng(0).integers(1, 9, (19, 4)) * np.tri(19, 4, dtype=int)
    return classifier([layers.Embedding(9, 3, mask_zero=True), layers.LSTM(3)], tokens)


def transformer():
    x = keras.Input((3, 4))
    attended = x + layers.MultiHeadAttention(2, 2, use_bias=False)(x, x, use_causal_mask=True)
    block = keras.Model(x, layers.Flatten()(layers.LayerNormalization()(attended)))
    return classifier([block], normal(3, 4, count=20))


def padded(count=19):
    tokens = np.random.default_rng(0).integers(1, 9, (count, 16)) * np.tri(count, 16, dtype=int)
    stack = [layers.Embedding(9, 3, mask_zero=True), layers.GlobalAveragePooling1D()]
    return classifier(stack, tokens)


def answers(count=19):
    """Has padding, a frozen layer with LoRA, and a loss on every other token."""
    tokens = np.random.default_rng(0).integers(1, 9, (count, 16)) * np.tri(count, 16, dtype=int)
    stack = [layers.Embedding(9, 8), layers.Dense(8, "tanh", lora_rank=2), layers.Dense(9)]
    return dt.Task(
        model=keras.Sequential(stack),
        optimizer=keras.optimizers.SGD(0.1),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        train_data=(tokens, tokens, np.float32(tokens > 0) * (np.arange(16) % 2 == 0)),
    )


def frozen_start(count=19):
    stack = [layers.Conv2D(3, 3, trainable=False), layers.BatchNormalization(trainable=False)]
    return classifier([*stack, layers.Flatten()], normal(4, 4, 2, count=count))


def text(count=19):
    """Its ids, its seeds and its accuracy all pass through int32."""
    tokens = np.random.default_rng(0).integers(1, 9, (count, 4)) * np.tri(count, 4, dtype=int)
    stack = [layers.Embedding(9, 3, mask_zero=True), layers.Dropout(0.2)]
    stack += [layers.GlobalAveragePooling1D(), layers.BatchNormalization()]
    rate = keras.optimizers.schedules.CosineDecay(0.0, 9, warmup_target=0.01, warmup_steps=2)
    metrics = ["accuracy", "sparse_top_k_categorical_accuracy"]
    return classifier(stack, tokens, keras.optimizers.AdamW(rate), metrics=metrics)


def wide(count=19):
    """Has weights that are large enough to be sharded."""
    return classifier([layers.Dense(257, "tanh") for _ in range(3)], normal(4, count=count))


def large_table(count=19):
    tokens = np.random.default_rng(0).integers(0, 9, (count, 3))
    stack = [layers.Embedding(2**18, 4), layers.Flatten()]
    return classifier(stack, tokens, keras.optimizers.SGD(0.1))


def narrow():
    return sample_models.task_of(sample_models.narrow, 19)()


class Counting(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight((), "zeros", "int32", trainable=False, name="calls")

    def call(self, x):
        self.calls.assign_add(1)
        return x


def counting():
    return classifier([Counting()], normal(4), metrics=())


def dropout():
    return classifier([layers.Dense(8), layers.Dropout(0.5)], normal(4))


def across_rows():
    """Each of these ops gives a wrong answer, or none, on XLA's dynamic dimensions."""

    def loss(y, out):
        shifted = tf.concat([out[1:], out[:1]], 0)
        first, _ = tf.split(tf.concat([out, out], 0), 2)
        return tf.reduce_sum(tf.roll(out, 1, 0) * out[::-1] + shifted * first, -1)

    return classifier([], normal(4), loss=loss, whole_batch=False)


def uneven_batches():
    """Batched by the user, with a size that only the data tells."""
    made = dense()
    batched = tf.data.Dataset.from_tensor_slices(made.train_data).batch(4).filter(lambda *_: True)
    return dt.Task(**vars(made) | {"train_data": batched, "eval_data": batched.take(2)})


def growing(width=3):
    def grow(runner, event):
        if event.kind == "epoch" and width == 3:
            runner.rebuild({"width": 4})

    return dt.Task(**vars(dense(width, count=16)) | {"hooks": [grow], "eval_data": None})


def two_objectives():
    first, second = layers.Dense(4), layers.Dense(1)
    error = keras.metrics.Mean(name="error")

    def judged(batch):
        error.update_state(tf.abs(second(first(batch[0]))))
        return (second(first(batch[0])) - 1) ** 2

    objectives = [
        dt.Objective(first, keras.optimizers.SGD(0.1), lambda b: (first(b[0]) - b[0]) ** 2),
        dt.Objective(second, keras.optimizers.SGD(0.1), judged, metrics=[error]),
    ]
    data = (normal(4),)
    return dt.Task(model=[first, second], objectives=objectives, train_data=data, eval_data=data)


def info_nce(first, second, log_scale):
    logits = tf.matmul(first, second, transpose_b=True) * tf.exp(log_scale)
    own = tf.range(tf.shape(logits)[0])
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(own, logits))


class Checked(layers.Layer):
    """Has an assert, which TensorFlow orders against those of the other replicas."""

    def call(self, x):
        with tf.control_dependencies([tf.Assert(tf.reduce_sum(x) < 1e9, [x])]):
            return tf.identity(x)


class Towers(keras.Model):
    def __init__(self, normalized=False):
        super().__init__()
        norms = [Checked(), layers.BatchNormalization(), Checked()] if normalized else []
        self.tower = keras.Sequential([keras.Input((4,)), layers.Dense(3, "tanh"), *norms])
        self.log_scale = self.add_weight((), "ones", name="log_scale")
        self.calls = self.add_weight((), "zeros", trainable=False, name="calls")


def contrastive(count=19, normalized=False):
    """Its loss has a variable, a counter and a metric of its own."""
    model, seen = Towers(normalized), keras.metrics.Mean(name="batch_loss")

    def loss(_, outputs):
        model.calls.assign_add(1)
        value = info_nce(*outputs, model.log_scale)
        seen.update_state(value)
        return value

    def forward(batch):
        return [model.tower(view) for view in batch]

    objective = dt.Objective(
        model, keras.optimizers.SGD(0.1), loss, metrics=[seen], forward=forward
    )
    x = normal(4, count=count)
    data = x, x + x[::-1] / 2
    return dt.Task(model=model, objectives=[objective], train_data=data, eval_data=data)
