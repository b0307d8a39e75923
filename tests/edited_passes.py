"""Compares a script with plain Keras, with every edit of the graph applied to small models too."""

import keras
import pytest
from helpers import assert_close, config

import dist_train as dt
from dist_train.backends.base import Backend
from dist_train.backends.cpu import CpuBackend
from dist_train.rewrites import chunked_loss, low_rank, onednn
from dist_train.rewrites.frozen_cache import rewrite as frozen_cache
from dist_train.rewrites.positions import rewrite as positions

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def lower_thresholds(set_value=setattr):
    for owner, name in (
        *((Backend, "least_packed_work"), (CpuBackend, "least_packed_work")),
        *((positions, "LEAST_WEIGHTS"), (low_rank, "LEAST_WEIGHTS"), (onednn, "LEAST_KERNEL")),
        *((frozen_cache, "LEAST_WORK"), (frozen_cache, "LEAST_WORK_PER_BYTE")),
    ):
        set_value(owner, name, 1)
    set_value(chunked_loss, "LEAST_WORDS", 9)
    set_value(chunked_loss, "BLOCK_VALUES", 50)


def trained_like_keras(build, data, settings=None, loss=LOSS, metrics=("accuracy",), **options):
    """Trains and validates for two epochs. Returns the runner, if it gave what Keras does."""

    def compiled():
        keras.utils.set_random_seed(0)
        model = build()
        optimizer = keras.optimizers.SGD(0.03)
        model.compile(optimizer, loss, weighted_metrics=list(metrics), jit_compile=False)
        return model

    def task():
        model = compiled()
        model.set_weights(start)
        return dt.Task(model=model, train_data=data, eval_data=data)

    plain = compiled()
    start, settings = plain.get_weights(), settings or config(2, 2, batch_size=12, epochs=2)
    common = {"batch_size": settings.batch_size, "epochs": settings.epochs, "shuffle": False}
    plain.fit(*data[:2], sample_weight=data[2] if data[2:] else None, verbose=0, **common)
    scores = plain.evaluate(*data[:2], settings.batch_size, 0, *data[2:], return_dict=True)
    runner = dt.Runner(task, settings, **options)
    runner.train()
    assert_close(runner.task.model.get_weights(), plain.get_weights())
    assert runner.evaluate() == pytest.approx(scores, 1e-4)
    return runner
