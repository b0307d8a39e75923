"""A plain Keras script for `time_costs.py`. It prints its CPU seconds and its peak bytes."""

import json
import time

import keras
import numpy as np
from contestant import peak_bytes

COUNT = 2000


class Offsets(keras.layers.Layer):
    def build(self, shape):
        self.offsets = [self.add_weight(shape[1:], "random_normal") for _ in range(COUNT)]

    def call(self, x):
        return sum(self.offsets, x)


if __name__ == "__main__":
    rows = np.random.default_rng(0).standard_normal((8, 4), "float32")
    model = keras.Sequential([keras.Input([4]), Offsets()])
    model.compile("sgd", "mse")
    model.fit(rows, rows, 8, verbose=0)
    print(json.dumps([time.process_time(), peak_bytes()]))
