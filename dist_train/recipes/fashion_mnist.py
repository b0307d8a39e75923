"""A two-convolution network on Fashion-MNIST.

    dist-train train --task=fashion_mnist --cpu_devices=2

TFDS downloads the data, unless `--set=files=FOLDER` names a folder of its four files.
docs/recipes/fashion_mnist.md has the result.
"""

import keras

import dist_train as dt
from dist_train.recipes.builders import FashionMnistFiles

_UPDATES = 8 * 469  # Eight epochs of 60,000 examples in batches of 128.


@dt.defaults(batch_size=128, accumulation_steps=4, epochs=8, monitor="accuracy")
def fashion_mnist(files: str | None = None, lr: float = 2e-3, dropout: float = 0.3) -> dt.Task:
    dataset = FashionMnistFiles(files) if files else "fashion_mnist"
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(64, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dropout(dropout),
            keras.layers.Dense(128, "relu"),
            keras.layers.Dense(10),
        ]
    )
    rate = keras.optimizers.schedules.CosineDecay(lr, _UPDATES, 0.01)
    return dt.Task(
        model=model,
        optimizer=keras.optimizers.AdamW(rate, weight_decay=0.05),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        train_data=dt.data.tfds(dataset, "train"),
        eval_data=dt.data.tfds(dataset, "test"),
    )
