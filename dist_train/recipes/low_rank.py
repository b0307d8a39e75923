"""A factored linear map in raw variables, whose rank an SVD lowers between epochs.

    dist-train train --task=low_rank --cpu_devices=2

docs/recipes/low_rank.md has the result.
"""

import keras
import numpy as np
import tensorflow as tf

import dist_train as dt

_SIZE = 24
_TRUE_RANK = 3


class Factored(tf.Module):
    """x ↦ x · left · right, written for one example and vectorised over the batch."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.left = tf.Variable(keras.initializers.GlorotNormal()((_SIZE, rank)))
        self.right = tf.Variable(keras.initializers.GlorotNormal()((rank, _SIZE)))

    def __call__(self, batch: tf.Tensor) -> tf.Tensor:
        def one(x: tf.Tensor) -> tf.Tensor:
            code = tf.linalg.matvec(self.left, x, transpose_a=True)
            return tf.linalg.matvec(self.right, code, transpose_a=True)

        return tf.vectorized_map(one, batch)


@dt.defaults(batch_size=64, accumulation_steps=2, epochs=8)
def low_rank(rank: int = 16, cutoff: float = 0.05, lr: float = 1e-2) -> dt.Task:
    random = np.random.default_rng(0)
    truth = random.normal(size=(_SIZE, _TRUE_RANK)) @ random.normal(size=(_TRUE_RANK, _SIZE)) / 8
    x = random.normal(size=(2560, _SIZE))
    y = x @ truth + 0.01 * random.normal(size=x.shape)
    model = Factored(rank)

    def truncate(runner: dt.Runner, event: dt.Event) -> None:
        if event.kind != "epoch":
            return
        u, values, vt = np.linalg.svd(model.left.numpy() @ model.right.numpy())
        kept = int(np.sum(values > cutoff * values[0]))
        if kept < rank:
            root = np.sqrt(values[:kept])
            runner.rebuild({"rank": kept}, [u[:, :kept] * root, root[:, None] * vt[:kept]])

    return dt.Task(
        model=model,
        optimizer=keras.optimizers.Adam(lr),
        loss="mse",
        train_data=(x[:2048], y[:2048]),
        eval_data=(x[2048:], y[2048:]),
        hooks=[truncate],
    )
