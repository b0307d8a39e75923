"""A vocabulary's loss in blocks of rows, against plain Keras on one device."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from edited_passes import LOSS, trained_like_keras
from helpers import config
from keras import layers, ops

from dist_train.compat import internals
from dist_train.inspection.graphs import sources

pytestmark = pytest.mark.usefixtures("small_edits")
WORDS, LENGTH = 11, 7


class Tied(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.hidden = layers.Embedding(WORDS, 4), layers.Dense(4, "tanh")
        self(np.zeros((1, LENGTH), "int32"))

    def call(self, tokens):
        return ops.matmul(self.hidden(self.table(tokens)), ops.transpose(self.table.embeddings))


def with_head(**options):
    tokens = keras.Input((LENGTH,), dtype="int32")
    return keras.Model(tokens, layers.Dense(WORDS, **options)(layers.Embedding(WORDS, 4)(tokens)))


@pytest.mark.parametrize(
    ("build", "is_weighted", "jit"),
    [
        pytest.param(with_head, True, False, marks=pytest.mark.core),
        (Tied, False, False),
        pytest.param(lambda: with_head(trainable=False), True, True, marks=pytest.mark.slow),
    ],
)
def test_the_logits_exist_one_block_at_a_time(build, is_weighted, jit):
    random = np.random.default_rng(0)
    x, y = random.integers(0, WORDS, (2, 19, LENGTH), "int32")
    data = (x, y, np.float32(random.integers(0, 3, x.shape)))[: 2 + is_weighted]
    settings = config(2, batch_size=12, epochs=1, recompute=True, jit_compile=jit)
    loss = type(LOSS)(from_logits=True, ignore_class=2 if build is Tied else None)
    runner = trained_like_keras(build, data, settings, loss)
    assert ("live_positions" in runner.engine.rewrites_in_use()) == (is_weighted and not jit)
    graphs = internals.called_graphs(runner.engine.train_loop.update_graph)
    live = [op for graph in graphs for op in sources(graph.outputs, lambda _: True)]
    logits = [
        op.outputs[0] for op in live if op.type == "MatMul" and op.outputs[0].shape[1] == WORDS
    ]
    assert logits and all(tensor.shape[0] == 4 for tensor in logits)


def test_logits_that_a_metric_reads_whole_are_left_alone():
    x = np.random.default_rng(0).integers(0, WORDS, (19, LENGTH), "int32")
    settings, metrics = (
        config(2, batch_size=12, epochs=1, recompute=True),
        ["sparse_top_k_categorical_accuracy"],
    )
    runner = trained_like_keras(with_head, (x, x), settings, metrics=metrics)
    assert "chunked_loss" not in runner.engine.rewrites_in_use()


def test_labels_that_come_from_the_logits_leave_them_whole():
    def on_own_guess(_, logits):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.argmax(logits, -1), logits)

    x = np.random.default_rng(0).integers(0, WORDS, (19, LENGTH), "int32")
    settings = config(1, batch_size=12, epochs=1, recompute=True)
    trained_like_keras(with_head, (x, x), settings, on_own_guess, ())
