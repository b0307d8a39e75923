"""Data for the programs. 23 examples in batches of 10 leave a last batch of 3."""

import numpy as np

COUNT = 23
PLAIN = {"batch_size": 10, "epochs": 2, "shuffle": False, "verbose": 0}


def normal(*shape, count=COUNT, seed=0):
    return np.random.default_rng(seed).normal(size=(count, *shape)).astype("float32")


def classes(number, *shape, count=COUNT, seed=1):
    return np.random.default_rng(seed).integers(0, number, (count, *shape))


def sentences(length=6, words=12, count=COUNT, seed=2):
    """Word ids, padded with zeros after one to `length` of them."""
    ids = 1 + classes(words - 1, length, count=count, seed=seed)
    return ids * (np.arange(length) <= classes(length, 1, count=count, seed=seed + 1))
