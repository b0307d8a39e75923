"""A plain Keras script with two calls of `fit`. See stored_features.py before you edit it.

It stops itself in the second call if the current folder has a file named `stop`.
"""

import json
import os
import signal

import keras
import numpy as np
import tensorflow as tf

x = np.random.default_rng(0).integers(-8, 8, (22, 3)).astype("float32") / 4
y = x[:, :1] - x[:, 1:2] * x[:, 2:]


def stop_if_asked(batch, logs):
    if int(model.optimizer.iterations) == 4 and os.path.exists("stop"):
        signal.raise_signal(signal.SIGTERM)


layers = keras.layers.Dense(4, "tanh"), keras.layers.Dropout(0.25), keras.layers.Dense(1)
model = keras.Sequential([keras.Input((3,)), *layers])
model.compile("adam", "mse", metrics=["mae"])
first = model.fit(x, y, batch_size=8, epochs=2, verbose=0)

layers[0].trainable = False
model.compile(keras.optimizers.SGD(0.1, 0.5), "mae")
data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(22).batch(8)
stopper = keras.callbacks.LambdaCallback(on_train_batch_end=stop_if_asked)
second = model.fit(data, epochs=3, validation_data=(x, y), callbacks=[stopper], verbose=0)

result = {
    "first": first.history["loss"],
    "second": second.history["loss"],
    "validation": second.history["val_loss"],
    "weights": np.concatenate([np.ravel(array) for array in model.get_weights()]).tolist(),
}
with open("result.json", "w") as file:
    json.dump(result, file)
