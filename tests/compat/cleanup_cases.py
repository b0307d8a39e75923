"""Counts XLA's resources by dropping them, at points where they should and should not be there."""

import json

import dist_train as dt  # isort: skip
import tensorflow as tf
from helpers import config, scalar_task

from dist_train.compat import internals


def train(jit):
    runner = dt.Runner(scalar_task([1, 2]), config(batch_size=2, jit_compile=jit))
    runner.train()
    return runner


def main():
    runner = train(True)
    found = {"in use by a live runner": internals.xla_is_in_use()}
    runner = dt.Runner(scalar_task([1, 2]), config(batch_size=2))  # The first still lives here.
    runner.train()
    found["left after a runner"] = internals.drop_xla_cache()

    own = tf.function(tf.sin, jit_compile=True)
    own(tf.ones([]))
    train(True)
    train(False)
    found["left beside the user's function"] = internals.drop_xla_cache()
    print(json.dumps(found))


if __name__ == "__main__":
    main()
